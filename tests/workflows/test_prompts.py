"""`step.prompt`: a typed answer, or an error that says why there is none."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator

from perdure import Agent, ModelError, ModelReply, PromptError, PromptTimeout, Step, WaitTimeout, workflow
from perdure.testing import ScriptedModel
from perdure_shared import limits
from perdure_shared.domain.address import Address
from rig.waiting import Gate, reaches, refused, until


class Draft(BaseModel):
    title: str

    @field_validator("title")
    @classmethod
    def polite(cls, title):
        if "damn" in title:
            raise ValueError("mind your language")
        return title


def writer(script):
    return Agent("writer", model=ScriptedModel(script))


@workflow(agent="writer")
async def draft(step: Step, options: dict) -> object:
    try:
        answer = await step.prompt("draft", "Write.", output=Draft, **options)
    except PromptError as error:
        answer = [type(error).__name__, error.code, str(error)]
    await step.do("after", lambda: None)
    return answer if isinstance(answer, list) else f"{type(answer).__name__} {answer.title}"


async def submission_of(client, run):
    async def asked():
        return next((step.asked for step in (await run.status()).steps), None)

    conversation = Address.parse(await until(asked))
    return client.conversation("writer", conversation.id).submission(conversation.id)


async def test_the_answer_comes_back_as_its_class_or_as_text(rig):
    @workflow(agent="writer")
    async def plain(step: Step) -> str:
        return await step.prompt("ask", "Hi")

    client = await rig.serve(writer(lambda it: Draft(title="Hi") if it.output_schema else "Hello."), draft, plain)

    assert await (await client.start(draft, {})).result() == "Draft Hi"
    assert await (await client.start(plain)).result() == "Hello."


async def test_each_use_of_a_name_gets_its_own_submission_also_after_a_restart(rig):
    answers = iter(range(100))

    @workflow(agent="writer")
    async def loop(step: Step) -> list[str]:
        return [await step.prompt("ask", "Same words", key=key) for key in (None, None, "a", "b", "a")]

    client = await rig.serve(writer(lambda request: str(next(answers))), loop)
    run = await client.start(loop)
    assert await run.result() == ["0", "1", "2", "3", "4"]
    assert [step.id for step in (await run.status()).steps] == ["ask", "ask#2", "ask[a]", "ask[b]", "ask[a]#2"]

    await run.restart()

    assert await run.result() == ["5", "6", "7", "8", "9"]


async def test_a_prompt_has_a_fresh_conversation_unless_it_names_one(rig):
    @workflow(agent="writer")
    async def chat(step: Step) -> list[str]:
        return [await step.prompt("ask", "Hi", conversation=name) for name in (None, "c", None, "c")]

    client = await rig.serve(writer(lambda request: str(len(request.messages))), chat)

    assert await (await client.start(chat)).result() == ["1", "1", "1", "3"]


@pytest.mark.parametrize(
    ("reply", "kind", "code", "says"),
    [
        ({"title": "damn"}, "PromptInvalid", "invalid_output", "mind your language"),
        ({"title": 7}, "PromptInvalid", "invalid_output", "$.title"),
        (ModelReply([], "refusal"), "PromptFailed", "refusal", "refused"),
        (ModelError("no credit", code="billing"), "PromptFailed", "billing", "no credit"),
    ],
)
async def test_a_prompt_without_a_valid_answer_says_why(rig, reply, kind, code, says):
    client = await rig.serve(writer(lambda request: reply), draft)

    result = await (await client.start(draft, {})).result()

    assert result[:2] == [kind, code] and says in result[2]


async def test_a_default_made_by_a_factory_is_the_same_on_every_replay(rig):
    class Stamped(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    @workflow(agent="writer")
    async def stamp(step: Step, params: Stamped) -> bool:
        answer = await step.prompt("ask", "Hi", output=Stamped)
        return await step.do("keep", lambda: f"{params.id} {answer.id}") == f"{params.id} {answer.id}"

    client = await rig.serve(writer([{}]), stamp)

    assert await (await client.start("stamp", {})).result() is True


@pytest.mark.parametrize(("cancel", "fate"), [(True, "aborted"), (False, "completed")])
async def test_a_timeout_cancels_the_submission_unless_told_not_to(rig, cancel, fate):
    gate = Gate()

    async def slow(request):
        await gate.wait()
        return Draft(title="late")

    client = await rig.serve(writer(slow), draft)
    run = await client.start(draft, {"timeout": 0.3, "cancel_on_timeout": cancel})

    assert (await run.result())[:2] == ["PromptTimeout", "timeout"]
    submission = await submission_of(client, run)
    if not cancel:
        gate.open()
    await reaches(submission, fate)
    await rig.bare.drained()
    assert (await run.result())[0] == "PromptTimeout" and issubclass(PromptTimeout, WaitTimeout)


async def test_cancelling_and_clearing_reach_the_run(rig):
    gate = Gate()
    client = await rig.serve(writer(lambda request: gate.wait()), draft)
    cancelled = await client.start(draft, {})
    await gate.reached()
    await (await submission_of(client, cancelled)).cancel("changed my mind")
    conversation = client.conversation("writer", "c")
    await conversation.run_turn("In the way", "submit")
    skipped = await client.start(draft, {"conversation": "c"})
    await rig.bare.sees("agent.writer.c", "submitted", 2)

    await conversation.clear()

    assert await cancelled.result() == ["PromptAborted", "aborted", "prompt 'draft': changed my mind"]
    assert (await skipped.result())[0] == "PromptSkipped"


async def test_a_refused_submit_reaches_the_run_at_once(rig, monkeypatch):
    client = await rig.serve(writer([]), draft)
    await rig.bare.js.publish(f"{rig.namespace}.log.agent.writer.bad", b"{", headers={"Perdure-Version": "1"})

    corrupt = await (await client.start(draft, {"conversation": "bad", "timeout": "3 days"})).result()
    monkeypatch.setattr(limits, "PENDING_SUBMISSIONS", 0)
    full = await (await client.start(draft, {"timeout": "3 days"})).result()

    assert (corrupt[:2], full[:2]) == (["PromptFailed", "corrupt"], ["PromptFailed", "too_large"])


async def test_metadata_that_imitates_control_data_is_just_metadata(rig):
    gate = Gate()

    async def script(request):
        return await gate.wait() if request.output_schema else "forged"

    client = await rig.serve(writer(script), draft)
    run = await client.start(draft, {}, id="r")
    ref = (await submission_of(client, run)).id
    forged = {"reply_to": {"kind": "workflow", "name": "draft", "id": "r", "ref": ref}, "stored": {"sha256": "0"}}

    result = await client.conversation("writer").run_turn("Hi", metadata=forged)
    await rig.bare.sees("agent.>", "completed")

    assert (result.output, result.metadata) == ("forged", forged)
    assert (await run.status()).status == "waiting"
    assert not await rig.bare.events("agent.>", "notified")


@pytest.mark.parametrize(
    ("options", "named"), [({"timeout": "3 moons"}, "timeout: '3 moons'"), ({"agent": "a b"}, "agent name")]
)
async def test_a_bad_argument_errors_the_run_by_name(rig, options, named):
    client = await rig.serve(writer([]), draft)

    await refused((await client.start(draft, options)).result(), "invalid", named)

"""One way in: submissions are durable, idempotent, and run one at a time in order."""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import Agent, PromptAborted, PromptFailed, PromptSkipped, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared import limits
from rig.messages_api import Reply, results, said, text, use
from rig.waiting import Gate, refused, until


class Answer(BaseModel):
    n: int


@pytest.fixture
async def chat(rig, api):
    return (await rig.serve(Agent("helper"), services=["agent"])).conversation("helper", "c")


async def test_every_mode_takes_an_output_a_key_and_metadata(chat, api):
    api.respond = lambda request: text({"n": 1})
    options = {"output": Answer, "metadata": {"ticket": 7}}

    waited = await chat.run_turn("a", idempotency_key="a", **options)
    handle = await chat.run_turn("b", mode="submit", idempotency_key="b", **options)
    stream = chat.run_turn("c", mode="stream", idempotency_key="c", **options)
    streamed = "".join([chunk.text async for chunk in stream if chunk.type == "text"])

    for result in (waited, await handle.result(), await stream.result()):
        assert (result.output, result.metadata, result.usage.total_tokens) == (Answer(n=1), {"ticket": 7}, 15)
    assert streamed == '{"n": 1}'


async def test_a_key_gives_the_same_submission_and_with_another_payload_a_conflict(chat, api):
    first = await chat.run_turn("Hi", idempotency_key="k")
    again = await chat.run_turn("Hi", "submit", idempotency_key="k")

    assert (again.id, again.duplicate, len(api.requests)) == (first.submission_id, True, 1)
    await refused(chat.run_turn("Bye", idempotency_key="k"), "conflict", "idempotency_key")
    await refused(chat.run_turn("Hi", idempotency_key="k", output=Answer), "conflict")


async def test_images_and_documents_reach_the_model(chat, api):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Hi"}}

    await chat.run_turn([{"role": "user", "content": [image, document, text("What are these?")]}])

    assert api.requests[0]["messages"][0]["content"][:2] == [image, document]


async def test_input_that_the_provider_cannot_read_does_not_spoil_later_turns(chat, api):
    api.script("Fine.")

    with pytest.raises(PromptFailed, match="A file cannot be used"):
        await chat.run_turn([{"role": "user", "content": [{"type": "image", "source": {}}]}])

    assert (await chat.run_turn("And now?")).output == "Fine."


async def test_turns_run_in_order_and_messages_enter_the_history_only_when_theirs_starts(rig, chat, api):
    gate = Gate()
    api.respond = lambda it: Reply([text(f"re {said(it)[-1]}")], midway=gate.wait if said(it) == ["0"] else None)
    handles = [await chat.run_turn(str(n), "submit") for n in range(3)]
    await gate.reached()

    assert (await rig.client.conversation("helper").run_turn("elsewhere")).output == "re elsewhere"
    assert [(await handle.status()).status for handle in handles] == ["running", "pending", "pending"]
    assert [message.text for message in await chat.history()] == ["0"]
    gate.open()
    await handles[-1].result()
    assert [message.text for message in await chat.history()] == ["0", "re 0", "1", "re 1", "2", "re 2"]


async def test_cancel_closes_the_request_in_flight_and_the_next_turn_runs(chat, api):
    gate = Gate()
    api.script(Reply([text("Once upon")], midway=gate.wait), "Next.")
    handle = await chat.run_turn("A story", "submit")
    await gate.reached()

    await handle.cancel("enough")

    with pytest.raises(PromptAborted, match="enough"):
        await handle.result()
    await until(lambda: api.hang_ups)
    assert (await chat.run_turn("Another")).output == "Next."


async def test_a_cancel_that_lands_as_the_turn_completes_leaves_one_terminal_event(rig):
    agent = Agent("quick", model=ScriptedModel(["Done."]))
    client = await rig.serve(agent, services=["agent", "agent"])

    async def race(n):
        handle = await client.conversation(agent, f"c{n}").run_turn("Go", "submit")
        await asyncio.sleep(n % 10 * 0.01)
        receipt = await rig.bare.command("agent.quick.cancel", {"conversation": f"c{n}", "submission_id": handle.id})
        return handle, receipt["status"]

    raced = await asyncio.gather(*map(race, range(30)))
    await rig.bare.drained()

    for n, (handle, told) in enumerate(raced):
        terminal = [type for type in await rig.bare.types(f"agent.quick.c{n}") if type in ("completed", "aborted")]
        assert terminal == [told] == [(await handle.status()).status]


async def test_a_submit_that_comes_after_its_cancel_never_runs(rig, chat, api):
    ids = {"conversation": "c", "submission_id": "s"}

    await rig.bare.command("agent.helper.cancel", ids)
    assert (await rig.bare.command("agent.helper.submit", ids | {"prompt": "Hi"}))["ok"]

    await rig.bare.drained()
    assert ((await chat.submission("s").status()).status, api.requests) == ("aborted", [])


async def test_clear_skips_the_pending_aborts_the_running_and_begins_afresh(chat, api):
    gate = Gate()
    api.script(Reply([text("...")], midway=gate.wait), "Fresh.")
    running, pending = await chat.run_turn("a", "submit"), await chat.run_turn("b", "submit")
    await gate.reached()

    await chat.clear()

    with pytest.raises(PromptAborted):
        await running.result()
    with pytest.raises(PromptSkipped):
        await pending.result()
    await chat.run_turn("c")
    assert said(api.requests[-1]) == ["c"]


async def test_added_messages_start_no_turn_and_never_land_inside_one(rig, api):
    gate = Gate()
    agent = Agent("helper")
    agent.tool(name="wait")(gate.wait)
    chat = (await rig.serve(agent, services=["agent"])).conversation(agent)
    api.script(use("wait"), "Done.", "Noted.")
    for _ in range(2):
        await chat.add_messages([{"role": "assistant", "content": "Welcome."}], idempotency_key="k")
    assert not api.requests
    handle = await chat.run_turn("Wait", "submit")
    await gate.reached()

    await chat.add_messages([{"role": "user", "content": "By the way"}])
    gate.open()
    await handle.result()
    await chat.run_turn("Well?")

    assert said(api.requests[-1])[1:] == ["Welcome.", "Wait", "Done.", "By the way", "Well?"]
    await refused(chat.add_messages([{"role": "assistant", "content": [use("wait")]}]), "invalid", "no tool_result")
    await refused(chat.add_messages([{"role": "user", "content": "x"}], idempotency_key="k"), "conflict")


async def test_waiting_on_ones_own_conversation_is_an_error_not_a_deadlock(rig, api):
    agent = Agent("helper")

    @agent.tool
    async def again(mode: str) -> str:
        handle = await rig.client.conversation(agent, "c").run_turn("Again", mode)
        return await handle.result()

    chat = (await rig.serve(agent, services=["agent"])).conversation(agent, "c")
    api.script([use("again", mode="wait"), use("again", mode="submit")], "Oh.", "Hi.")

    await chat.run_turn("Go")

    assert ["cannot wait on its own" in result for result in results(api.requests[1])] == [True, True]


async def test_each_submission_records_what_began_it(rig):
    inner = Agent("inner", model=ScriptedModel(["Hi"]))
    outer = Agent("outer", model=ScriptedModel([tool_call("inner", prompt="Hi"), "Done"]), tools=[inner])

    @workflow(agent=inner)
    async def ask(step: Step) -> str:
        return await step.prompt("ask", "Hi")

    client = await rig.serve(inner, outer, ask)
    await (await client.start(ask)).result()
    await client.conversation(outer).run_turn("Go")

    submitted = await rig.bare.events(type="submitted")
    assert [(it["source"], it["principal"]) for it in submitted] == [
        ("workflow", "ana"),
        ("client", "ana"),
        ("agent", "ana"),
    ]


async def test_a_conversation_takes_a_thousand_pending_submissions_and_then_refuses(rig):
    gate = Gate()
    agent = Agent("slow", model=ScriptedModel(lambda request: gate.wait()))
    chat = (await rig.serve(agent, services=["agent"])).conversation(agent, "c")
    await chat.run_turn("first", "submit")
    await gate.reached()
    for _ in range(10):
        await asyncio.gather(*(chat.run_turn("more", "submit") for _ in range(limits.PENDING_SUBMISSIONS // 10)))

    await refused(chat.run_turn("one too many", "submit"), "too_large", "1,000 pending")

    assert (await rig.bare.command("agent.slow.clear", {"conversation": "c"}))["skipped"] == 1000

"""Provider failures, stop reasons, thinking and caching, through the real SDK."""

import asyncio
from datetime import datetime

import anthropic
import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Claude, PromptFailed, Retry, Step, TurnConfig, workflow
from perdure_shared import limits
from rig.messages_api import Error, MessagesApi, Reply, blocks, results, said, text, thinking, use
from rig.waiting import Gate, reaches, refused, until
from turns.conftest import chat_with

QUICK = Retry(retries=2, delay=0.01)


class Answer(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Error(429, "rate_limit_error"), "rate_limited"),
        (Error(529, "overloaded_error"), "overloaded"),
        (Error(500, "api_error"), "provider_error"),
        (Reply([text("Half a re")], fault="overloaded_error"), "overloaded"),
        (Reply([text("Half a re")], fault="throttlingException"), "rate_limited"),
        (Reply([text("Half a re")], fault="modelStreamErrorException"), "provider_error"),
        (Reply([use("pay", amount=100)], fault="end"), "connection"),
        (Reply([text("Half a re")], fault="drop"), "connection"),
        (Reply([text("Half a re")], midway=lambda: asyncio.Event().wait()), "stalled"),
    ],
)
async def test_a_transient_failure_is_retried_durably(rig, api, failure, code):
    model = Claude("claude-test", stall_timeout=1.5 if code == "stalled" else 60)
    api.script(failure, "Whole.")

    result = await (await chat_with(rig, Agent("a", model=model, retry=QUICK))).run_turn("Go")

    assert result.output == "Whole." and api.requests[0] == api.requests[1]
    assert [event["error"]["code"] for event in await rig.bare.events(type="model_failed")] == [code]
    assert result.usage.input_tokens == (20 if isinstance(failure, Reply) else 10)


async def test_retry_after_is_honoured_and_holds_no_slot(rig, api):
    api.script(Error(429, "rate_limit_error", headers={"retry-after": "3600"}), "Meanwhile.")
    waiting = await (await chat_with(rig, Agent("a", retry=QUICK), concurrency=1)).run_turn("Go", "submit")
    await reaches(waiting, "waiting")

    assert (await rig.client.conversation("a").run_turn("Me next")).output == "Meanwhile."
    (commit,) = [it for it in await rig.bare.commits() if it["events"][0]["type"] == "model_failed"]
    pause = datetime.fromisoformat(commit["events"][0]["retry_at"]) - datetime.fromisoformat(commit["at"])
    assert 3590 < pause.total_seconds() <= 3600
    await rig.bare.drained()


async def test_when_retries_run_out_the_fallback_takes_over_and_then_the_turn_fails(rig, api):
    agent = Agent("a", model="claude-main", fallback="claude-spare", retry=QUICK)
    agent.tool(name="look")(lambda: "seen")
    chat = await chat_with(rig, agent)
    overloaded = Error(529, "overloaded_error")
    api.script([thinking(), use("look")], overloaded, overloaded, overloaded, "Spare.")

    assert (await chat.run_turn("Go")).output == "Spare."
    assert [request["model"] for request in api.requests] == ["claude-main"] * 4 + ["claude-spare"]

    api.respond = lambda request: overloaded
    await refused(chat.run_turn("Again"), "overloaded")
    assert len(api.requests) == 5 + 6


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (Error(401, "authentication_error", "the cause"), "authentication"),
        (Error(402, "billing_error", "the cause"), "billing"),
        (Error(404, "not_found_error", "the cause"), "model_not_found"),
        (Error(400, "invalid_request_error", "the cause"), "invalid_request"),
    ],
)
async def test_a_permanent_error_ends_the_turn_at_once_and_names_the_cause(rig, api, error, code):
    api.script(error)

    await refused((await chat_with(rig, Agent("a", fallback="claude-spare"))).run_turn("Go"), code, "the cause")

    assert len(api.requests) == 1


@pytest.mark.parametrize(
    ("stop", "code"), [("max_tokens", "max_tokens"), ("refusal", "refusal"), ("new", "provider_error")]
)
async def test_a_reply_that_was_cut_off_is_its_own_error_runs_no_tool_and_is_counted(rig, api, stop, code):
    agent, paid = Agent("a"), []
    agent.tool(name="pay")(lambda amount: paid.append(amount))
    chat = await chat_with(rig, agent)
    api.script(Reply([use("pay", amount=1)], stop=stop), "Fine.")
    handle = await chat.run_turn("Go", "submit", output=Answer)

    with pytest.raises(PromptFailed) as caught:
        await handle.result()

    assert (caught.value.code, paid, (await handle.status()).usage.total_tokens) == (code, [], 15)
    assert (await chat.run_turn("And now?")).output == "Fine."


async def test_a_paused_turn_is_continued_and_a_stop_sequence_ends_one(rig, api):
    api.script(Reply([text("Searching.")], stop="pause_turn"), Reply([text("Found.")], stop="stop_sequence"))

    result = await (await chat_with(rig, Agent("a"))).run_turn("Go")

    assert (result.output, result.stop_reason) == ("Found.", "stop_sequence")
    assert api.requests[1]["messages"][-1] == {"role": "assistant", "content": api.replies[0]}


async def test_an_empty_reply_does_not_spoil_the_history(rig, api):
    chat = await chat_with(rig, Agent("a"))
    api.script(Reply([]), Reply([text("")]), "Here.")

    assert [(await chat.run_turn("Hello?")).output for _ in range(3)] == ["", "", "Here."]


async def test_thinking_goes_back_unchanged_until_what_precedes_it_changes(rig, api):
    def version(instructions):
        agent = Agent("a", instructions=instructions)
        agent.tool(name="look")(lambda: "seen")
        return agent

    redacted = {"type": "redacted_thinking", "data": "opaque"}
    api.respond = lambda it: [thinking(), text("Ok.")] if results(it) else [thinking(""), redacted, use("look")]
    chat = await chat_with(rig, version("Old."))
    await chat.run_turn("One")
    await chat.run_turn("Two")
    assert [block["type"] for block in api.requests[-1]["messages"][1]["content"]] == [
        "thinking",
        "redacted_thinking",
        "tool_use",
    ]
    assert len(blocks(api.requests[-1], "thinking")) == 2

    await rig.deploy(version("New."))
    await chat.run_turn("Three")
    await chat.run_turn("Four")

    assert [len(blocks(request, "thinking")) for request in api.requests[-2:]] == [0, 1]


@pytest.mark.parametrize("cache", [True, False])
async def test_prompt_caching_is_on_unless_turned_off(rig, api, cache):
    model = None if cache else Claude("claude-test", cache=False)

    await (await chat_with(rig, Agent("a", instructions="Be brief.", model=model))).run_turn("Go")

    (request,) = api.requests
    assert ["cache_control" in block for block in (request["system"][0], *blocks(request, "text"))] == [cache] * 2


async def test_a_users_own_client_is_used_without_its_own_retries(rig, api, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    client = anthropic.AsyncAnthropic(api_key="own", base_url=api.url, max_retries=5)
    agent = Agent("a", model=Claude("claude-own", client=client), fallback="claude-spare", retry=Retry(0))
    api.script(Error(500, "api_error"), "Hi.")

    await (await chat_with(rig, agent)).run_turn("Go")

    assert [request["model"] for request in api.requests] == ["claude-own", "claude-spare"]


async def test_a_client_chosen_for_one_turn_is_not_used_for_another(rig, api):
    async with MessagesApi() as tenants:
        own = Claude("big", client=anthropic.AsyncAnthropic(api_key="tenant", base_url=tenants.url))
        agent = Agent("a")
        agent.before_turn(lambda turn: TurnConfig(model=own if turn.text == "tenant" else "big"))
        chat = await chat_with(rig, agent)

        await chat.run_turn("tenant")
        await chat.run_turn("another")

    assert (len(tenants.requests), len(api.requests)) == (1, 1)


async def test_a_fallback_may_have_the_same_name_on_another_endpoint(rig, api):
    api.respond = lambda request: Error(529, "overloaded_error")
    async with MessagesApi() as spare:
        fallback = Claude("same", client=anthropic.AsyncAnthropic(api_key="spare", base_url=spare.url))
        chat = await chat_with(rig, Agent("a", model="same", fallback=fallback, retry=Retry(0)))

        assert (await chat.run_turn("Go")).output == "Hello."


async def test_replies_that_end_loosely_do_not_spoil_the_history(rig, api):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    chat = await chat_with(rig, Agent("a", max_steps=1))
    api.script([thinking()], Reply([text("Searching."), search], stop="pause_turn"), "Fine.")

    assert [(await chat.run_turn("Go")).output for _ in range(3)] == ["", "Searching.", "Fine."]


async def test_what_the_model_refuses_is_left_out_of_later_turns(rig, api):
    agent = Agent("a")
    agent.tool(name="look")(lambda: "poison")
    chat = await chat_with(rig, agent)
    api.respond = lambda it: (
        Reply([], stop="refusal") if "poison" in results(it) else "Fine." if results(it) else use("look")
    )

    await refused(chat.run_turn("One"), "refusal")
    assert (await chat.run_turn("Two")).output == "Fine."
    used = [{"role": "assistant", "content": blocks(api.requests[-1], "tool_use")}]
    await refused(chat.add_messages(used), "invalid", "already used")


async def test_a_stream_that_sends_only_pings_is_alive_but_not_for_ever(rig, api, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_SECONDS", 4)
    api.ping_seconds = 0.05
    api.script(Reply([text("Never")], midway=asyncio.Event().wait))
    chat = await chat_with(rig, Agent("a", model=Claude("claude-test", stall_timeout=2), retry=Retry(0)))

    await refused(chat.run_turn("Go"), "stalled", "did not end within 4 s")


async def test_names_that_the_provider_would_refuse_are_mapped_and_blank_instructions_left_out(rig, api):
    class Query(BaseModel):
        size: int = Field(alias="page[size]")
        filter: str = Field(alias="$filter")
        page_size: int

    agent, seen = Agent("a", instructions=" \n"), []

    @agent.tool
    def find(query: Query) -> None:
        seen.append(query.model_dump())

    def respond(request):
        names = request["tools"][0]["input_schema"]["required"]
        return "Done." if results(request) else use("find", **dict(zip(names, [1, "x", 2], strict=True)))

    api.respond = respond
    chat = await chat_with(rig, agent)
    await chat.run_turn("Go")

    assert seen == [{"size": 1, "filter": "x", "page_size": 2}] and "system" not in api.requests[0]
    assert (await chat.history())[1].content[-1]["input"] == {"page[size]": 1, "$filter": "x", "page_size": 2}
    assert api.requests[1]["messages"][1]["content"] == api.replies[0]


async def test_no_text_is_discarded_when_a_sub_agent_returns(rig, api):
    inner = Agent("inner")
    api.script([text("Asking."), use("inner", prompt="Go")], "Inner.", "Outer.")
    chat = await chat_with(rig, Agent("outer", tools=[inner]), inner)

    assert "discard" not in [it.type async for it in chat.run_turn("Go", "stream")]


async def test_a_cancelled_call_is_counted_all_the_way_up(rig, api):
    gate = Gate()
    api.script(use("inner", prompt="Go"), Reply([text("Slow")], input_tokens=5000, midway=gate.wait))
    inner = Agent("inner")

    @workflow(agent="outer")
    async def ask(step: Step) -> None:
        await step.prompt("ask", "Go")

    run = await (await rig.serve(inner, Agent("outer", tools=[inner]), ask)).start(ask)
    await gate.reached()
    await until(lambda: streamed(rig, b'"Sl"'))

    await run.cancel()

    await rig.bare.sees("workflow.>", "spent", 2)
    assert (await run.status()).usage.input_tokens == 5010


async def streamed(rig, words):
    return any(words in record.data for record in await rig.bare.records(stream="CHUNKS", prefix="chunks"))


async def test_more_turns_at_once_than_one_client_takes_all_reach_the_provider(rig, api):
    gate = Gate()

    async def respond(request):
        await gate.wait()
        return said(request)[0]

    api.respond = respond
    client = await rig.serve(Agent("a"))
    turns = asyncio.gather(*(client.conversation("a").run_turn(f"{number}.") for number in range(70)))
    await gate.reached(70)
    gate.open()

    assert [it.output for it in await turns] == [f"{number}." for number in range(70)]

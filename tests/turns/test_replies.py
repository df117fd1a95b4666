"""A reply goes back to its provider as it came: with its citations, its blanks and its server tools."""

import pytest
from pydantic import BaseModel

from perdure import Agent, PerdureError, ServerTool, TurnConfig, has_tool_call
from rig.messages_api import (
    WEB_SEARCH,
    Reply,
    blocks,
    citing_a_document,
    citing_the_web,
    found,
    said,
    search,
    text,
    thinking,
    use,
)
from rig.waiting import Gate, reaches
from turns.conftest import PDF, chat_with


class Answer(BaseModel):
    n: int


def searching(**options):
    agent = Agent("a", tools=[ServerTool(WEB_SEARCH)], **options)
    agent.tool(name="look")(lambda: "seen")
    return agent


def searched():
    return [call := search(), found(call)]


def replies_in(request):
    return [message["content"] for message in request["messages"] if message["role"] == "assistant"]


@pytest.mark.parametrize(
    "reply",
    [
        [citing_a_document("It says"), text(" "), citing_a_document("so.")],
        [thinking("First."), text(""), thinking("Second."), text("\n\n"), thinking(""), text("So.")],
        [*searched(), citing_the_web("It is news.")],
    ],
    ids=["null title", "blanks between thinking", "web search"],
)
async def test_a_reply_goes_back_as_it_came_also_after_a_restart(rig, api, replayed, reply):
    chat = await chat_with(rig, searching())
    api.script(reply, "Fine.")
    await chat.run_turn(["Read this.", PDF])
    await rig.deploy(searching())

    await chat.run_turn("Sure?")

    assert replies_in(api.requests[1]) == api.replies[:1]
    assert [it.exact for it in await replayed()] == [True, True]


async def test_a_server_tool_is_offered_and_shows_in_the_stream_and_the_history(rig, api):
    call = search("weather")
    api.script([text("Let me see."), call, found(call), citing_the_web("Sunny.")])
    chat = await chat_with(rig, searching())

    chunks = [it async for it in chat.run_turn("Go", "stream") if it.type.startswith("tool")]

    assert api.requests[0]["tools"][0] == WEB_SEARCH
    assert [(it.type, it.call_id, it.name, it.input, it.is_error) for it in chunks] == [
        ("tool_call", call["id"], "web_search", {"query": "weather"}, None),
        ("tool_result", call["id"], "web_search", None, False),
    ]
    assert (await chat.history())[1].content == api.replies[0]


async def test_a_server_tool_can_be_turned_off_for_a_turn_and_its_name_is_taken(rig, api):
    agent = searching()
    agent.before_turn(lambda turn: TurnConfig(active_tools=["look"]))

    await (await chat_with(rig, agent)).run_turn("Go")

    assert [tool["name"] for tool in api.requests[0]["tools"]] == ["look"]
    with pytest.raises(PerdureError, match="two tools named 'web_search'"):
        agent.tool(name="web_search")(lambda: None)
    with pytest.raises(PerdureError, match="ServerTool: name"):
        ServerTool({"type": "web_search_20250305"})


async def test_a_typed_answer_is_what_follows_the_search(rig, api):
    api.script([text("I will look it up."), *searched(), text({"n": 7})])

    assert (await (await chat_with(rig, searching())).run_turn("Go", output=Answer)).output == Answer(n=7)


async def test_a_notice_waits_while_a_server_tool_does(rig, api):
    agent, gate = searching(), Gate()
    agent.tool(name="slow")(gate.wait)
    chat = await chat_with(rig, agent)
    api.script([search(), use("slow")], use("look"), "Done.")
    turn = await chat.run_turn("Go", "submit")
    await gate.reached()

    await chat.notice("The bank is shut.", inform_model=True)
    gate.open()
    chunks = [(it.type, it.name) async for it in turn.stream() if it.name == "web_search"]

    assert [block["type"] for block in api.requests[1]["messages"][-1]["content"]] == ["tool_result"]
    assert "The bank is shut." in said(api.requests[2])[-1]
    assert chunks == [("tool_call", "web_search"), ("tool_result", "web_search")]


@pytest.mark.parametrize("how", ["stopped", "cancelled", "parked", "nudged"])
async def test_when_words_must_follow_the_server_tool_is_said_not_to_have_run(rig, api, how):
    agent = searching(stop_when=has_tool_call("look"))
    agent.action(name="pay", approval=True)(lambda: "paid")
    chat = await chat_with(rig, agent)
    api.script([search(), use("look" if how in ("stopped", "nudged") else "pay")], text({"n": 1}))
    first = await chat.run_turn("One", "submit", output=Answer if how == "nudged" else None)
    await reaches(first, "completed" if how in ("stopped", "nudged") else "waiting")
    if how == "cancelled":
        await first.cancel()

    if how != "nudged":
        await chat.run_turn("Two")

    _, reply, results, closing, _ = (message["content"] for message in api.requests[1]["messages"])
    assert reply == api.replies[0] and [block["type"] for block in results] == ["tool_result"]
    assert closing[0]["content"] == {"type": "web_search_tool_result_error", "error_code": "unavailable"}


@pytest.mark.parametrize("asked_for", [None, {"skills": []}])
async def test_a_container_is_sent_on_the_continuation_and_not_in_the_next_turn(rig, api, replayed, asked_for):
    code = search(name="code_execution")
    from_code = use("look") | {"caller": {"type": "code_execution_20250825", "tool_id": code["id"]}}
    tool = ServerTool({"type": "code_execution_20250825", "name": "code_execution"})
    agent = Agent("a", tools=[tool], options=asked_for and {"container": asked_for})
    agent.tool(name="look")(lambda: "seen")
    chat = await chat_with(rig, agent)
    api.script(Reply([code, from_code], container="container_1"), from_code | {"id": "toolu_2"}, "Done.", "Next.")

    await chat.run_turn("One")
    await chat.run_turn("Two")

    carried = asked_for | {"id": "container_1"} if asked_for else "container_1"
    assert [it.get("container") for it in api.requests] == [asked_for, carried, carried, asked_for]
    assert all(it.exact for it in await replayed())


async def test_searches_are_paid_for_in_full_but_compaction_goes_by_the_size_of_the_context(rig, api):
    chat = await chat_with(rig, searching(compact_at=10_000))
    api.respond = lambda it: Reply([*searched(), *searched(), *searched(), text("So.")], input_tokens=3_000)

    usage = [(await chat.run_turn("Go")).usage.input_tokens for _ in range(3)]

    assert usage == [12_000] * 3 and not await rig.bare.events(type="compacted")


async def test_a_summary_never_parts_a_server_tools_result_from_its_call(rig, api):
    chat = await chat_with(rig, searching(compact_at=1000, options={"thinking": {"type": "disabled"}}))
    api.script([search(), use("look")], Reply([citing_the_web("So."), use("look")], input_tokens=5000), "Sum.", "Done.")

    assert (await chat.run_turn("Go")).output == "Done."
    assert len(blocks(api.requests[-1], "tool_use")) == 1 and not blocks(api.requests[-1], "web_search_tool_result")

"""Tools: schemas, concurrency, and errors that the model can read."""

import asyncio
import json
from datetime import date

import pytest
from pydantic import BaseModel

from perdure import Agent, App, Context, PerdureError
from perdure_shared.limits import MIB
from rig.messages_api import blocks, results, use
from rig.waiting import Gate


class Refund(BaseModel):
    order: str


async def turn(rig, api, agent, *calls):
    """The results that the model is shown."""
    api.script(list(calls), "Done.")
    await (await rig.serve(agent, services=["agent"])).conversation(agent, "c").run_turn("Go")
    by_id = {block["tool_use_id"]: block for block in blocks(api.requests[-1], "tool_result")}
    return [by_id[call["id"]] for call in calls]


def errors(shown):
    assert all(block["is_error"] for block in shown)
    return [json.loads(block["content"])["error"] for block in shown]


async def test_the_schema_comes_from_the_signature_and_docstring(rig, api):
    agent = Agent("a")

    @agent.tool
    def lookup(ctx: Context, day: date, json: int = 3) -> dict:
        """Find orders.

        Args:
            day: When they were placed.
        """
        return {"weekday": day.strftime("%A"), "json": json, "for": ctx.principal}

    @agent.tool
    async def check(refund: Refund) -> str:
        return refund.order

    shown = await turn(rig, api, agent, use("lookup", day="2026-03-01"), use("check", order="A-1"))

    first, second = api.requests[0]["tools"]
    assert (first["description"], first["input_schema"]["required"]) == ("Find orders.", ["day"])
    assert first["input_schema"]["properties"]["day"]["description"] == "When they were placed."
    assert second["input_schema"] == Refund.model_json_schema()
    assert [block["content"] for block in shown] == ['{"weekday":"Sunday","json":3,"for":"ana"}', "A-1"]
    assert await check(Refund(order="plain call")) == "plain call"


async def test_the_calls_of_one_reply_run_concurrently(rig, api):
    barrier = asyncio.Barrier(3)
    agent = Agent("a")
    agent.tool(name="meet")(barrier.wait)

    shown = await turn(rig, api, agent, use("meet"), use("meet"), use("meet"))

    assert sorted(block["content"] for block in shown) == ["0", "1", "2"]


async def test_what_goes_wrong_goes_back_to_the_model_as_a_structured_error(rig, api):
    agent = Agent("a")

    @agent.tool(timeout=0.2)
    async def work(how: int) -> object:
        return [lambda: 1 / 0, object, lambda: "x" * 33 * MIB][how]() if how < 3 else await asyncio.Event().wait()

    calls = [use("work", how="well"), use("work", how=0, extra=1), use("wrok"), use("work", how=0), use("work", how=1)]
    found = errors(await turn(rig, api, agent, *calls, use("work", how=3)))
    found += errors(await turn(rig, api, agent, use("work", how=2)))

    codes = ["invalid_input", "invalid_input", "unknown_tool", "exception", "invalid", "tool_timeout", "too_large"]
    assert [error["code"] for error in found] == codes
    assert "input.how" in found[0]["message"] and "extra: unknown field" in found[1]["message"]
    assert found[3] == {"code": "exception", "type": "ZeroDivisionError", "message": "division by zero"}
    assert "tool 'work' is 34,603,010 bytes" in found[6]["message"]


async def test_a_long_result_is_shown_shortened_and_stored_whole(rig, api):
    agent = Agent("a")
    agent.tool(name="dump")(lambda: "start" + "x" * 5 * MIB + "end")

    (shown,) = await turn(rig, api, agent, use("dump"))

    assert len(shown["content"]) < 51_000 and "characters left out" in shown["content"]
    assert shown["content"].startswith("start") and shown["content"].endswith("end")
    await rig.deploy(agent)
    stored = (await rig.client.conversation(agent, "c").history())[2].content[0]["content"]
    assert len(stored) == 5 * MIB + 8


async def test_a_cancelled_call_is_paired_with_a_result_that_says_so(rig, api):
    gate, agent = Gate(), Agent("a")
    agent.tool(name="wait")(gate.wait)
    chat = (await rig.serve(agent, services=["agent"])).conversation(agent)
    api.script([use("wait"), use("wait")], "Sorry.")
    handle = await chat.run_turn("Go", "submit")
    await gate.reached(2)

    await handle.cancel()
    await chat.run_turn("What happened?")

    assert ["cancelled" in result for result in results(api.requests[-1])] == [True, True]
    assert gate.interrupted == 2


def test_names_that_clash_are_refused_at_start_up():
    def look() -> None: ...

    with pytest.raises(PerdureError, match="two tools named 'look'"):
        Agent("a", tools=[look, Agent("look")])
    with pytest.raises(PerdureError, match="reserved"):
        Agent("a").tool(name="perdure_output")(look)
    with pytest.raises(PerdureError, match="two are named 'a'"):
        App(agents=[Agent("a"), Agent("a")])

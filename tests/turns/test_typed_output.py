"""Typed answers, through the real SDK."""

import json
from typing import Any

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Claude, PromptInvalid
from rig.messages_api import Error, Reply, results, said, text, use


class Score(BaseModel):
    value: int = Field(ge=0, le=10)


class Tree(BaseModel):
    children: list["Tree"] = []


class Tally(BaseModel):
    counts: dict[str, int]


class Loose(BaseModel):
    anything: Any


@pytest.fixture
async def chat(rig, api):
    return (await rig.serve(Agent("judge"), services=["agent"])).conversation("judge")


def tool_names(request):
    return [tool["name"] for tool in request.get("tools", [])]


async def test_a_schema_that_the_api_can_enforce_uses_native_output(chat, api):
    api.script(text({"value": 7}))

    assert (await chat.run_turn("Score it", output=Score)).output == Score(value=7)
    assert api.requests[0]["output_config"]["format"]["type"] == "json_schema"
    assert not tool_names(api.requests[0])


@pytest.mark.parametrize(
    ("output", "input", "expected"),
    [
        (Tree, {"children": [{"children": []}]}, Tree(children=[Tree()])),
        (Tally, {"counts": {"a": 1}}, Tally(counts={"a": 1})),
        (Loose, {"anything": [1]}, Loose(anything=[1])),
        (list[Score], {"value": [{"value": 1}]}, [Score(value=1)]),
        (int | None, {"value": None}, None),
    ],
)
async def test_any_other_schema_uses_an_unforced_tool(chat, api, output, input, expected):
    api.script(use("perdure_output", **input))

    assert (await chat.run_turn("Go", output=output)).output == expected
    assert tool_names(api.requests[0]) == ["perdure_output"]
    assert not api.requests[0].keys() & {"output_config", "tool_choice"}


async def test_a_wrong_answer_is_corrected_with_its_fault_and_the_schema(chat, api):
    api.script(text({"value": 11}), "Eleven!", '```json\n{"value": 10}\n```')

    assert (await chat.run_turn("Score it", output=Score)).output == Score(value=10)
    correction = said(api.requests[1])[-1]
    assert "$.value: 11 is greater than the maximum of 10" in correction
    assert json.loads(correction.splitlines()[-1]) == Score.model_json_schema()


@pytest.mark.parametrize("output", [Score, Tally])
async def test_the_model_may_correct_itself_twice_and_no_more(chat, api, output):
    api.respond = lambda request: use("perdure_output", counts=3) if tool_names(request) else text({"value": -1})

    with pytest.raises(PromptInvalid):
        await chat.run_turn("Go", output=output)

    assert len(api.requests) == 3
    api.script("Still here.")
    assert (await chat.run_turn("Hello?")).output == "Still here."


async def test_a_model_that_ignores_the_tool_is_told_to_call_it(chat, api):
    api.script("There are two.", use("perdure_output", counts={"a": "two"}), use("perdure_output", counts={"a": 2}))

    assert (await chat.run_turn("Count", output=Tally)).output == Tally(counts={"a": 2})
    assert "Call perdure_output" in said(api.requests[1])[-1]
    assert "$.counts.a" in results(api.requests[2])[-1]


@pytest.mark.parametrize(
    "rejection",
    [
        Error(400, "invalid_request_error", "output_config.format: not supported by this model"),
        Reply([text("{")], stop="schema_enforcement_failed"),
    ],
)
async def test_an_endpoint_that_cannot_do_native_output_gets_the_tool(chat, api, rejection):
    api.script(rejection, use("perdure_output", value=3))

    assert (await chat.run_turn("Score it", output=Score)).output == Score(value=3)


@pytest.mark.parametrize("by", ["setting", "model"])
async def test_native_output_can_be_turned_off(rig, api, by):
    agent = Agent("judge", model=Claude("claude-test", native_output=by != "model"))
    client = await rig.serve(agent, services=["agent"], structured_output="tool" if by == "setting" else "auto")
    api.script(use("perdure_output", value=3))

    assert (await client.conversation(agent).run_turn("Score it", output=Score)).output == Score(value=3)
    assert "output_config" not in api.requests[0]

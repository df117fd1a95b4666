"""Hooks and stop conditions."""

import json

import pytest
from pydantic import BaseModel

from perdure import Agent, PromptFailed, TurnConfig, has_tool_call, step_count_is
from perdure.testing import ScriptedModel
from rig.messages_api import results, said, text, use
from rig.waiting import Gate, refused, until


class Answer(BaseModel):
    n: int


def adder(ran, **options):
    agent = Agent("adder", instructions="Add.", **options)

    @agent.tool
    async def add(n: int = 0) -> int:
        ran.append(n)
        return n + 1

    agent.tool(name="finish")(lambda: ran.append("finish"))
    return agent


async def chat_with(rig, agent):
    return (await rig.serve(agent, services=["agent"])).conversation(agent, "c")


async def test_hooks_run_in_order(rig, api):
    seen = []
    agent = adder(seen)
    agent.before_turn(lambda turn: seen.append(("before_turn", turn.text, turn.metadata, turn.principal)))
    agent.before_step(lambda step: seen.append(("before_step", step.number)))
    agent.before_tool_call(lambda call: seen.append(("before_tool_call", call.name)))
    agent.after_tool_call(lambda call: seen.append(("after_tool_call", call.output)))
    agent.after_step(lambda step: seen.append(("after_step", step.stop_reason)))
    agent.on_turn_end(lambda end: seen.append(("on_turn_end", end.status, end.output, end.usage.total_tokens)))
    api.script(use("add", n=1), "Two.")

    await (await chat_with(rig, agent)).run_turn("Go", metadata={"a": 1})
    await rig.bare.drained()

    assert seen == [
        ("before_turn", "Go", {"a": 1}, "ana"),
        ("before_step", 1),
        ("before_tool_call", "add"),
        1,
        ("after_tool_call", 2),
        ("after_step", "tool_use"),
        ("before_step", 2),
        ("after_step", "end_turn"),
        ("on_turn_end", "completed", "Two.", 30),
    ]


async def test_turn_config_sets_the_model_instructions_tools_limits_and_options(rig, api):
    ran = []
    agent = adder(ran, options={"metadata": {"user_id": "u"}})
    options = {"output_config": {"effort": "low"}}
    config = TurnConfig(
        model="claude-x", instructions="Hurry.", active_tools=["finish"], max_tokens=99, options=options
    )
    agent.before_turn(lambda turn: config if turn.text == "special" else None)
    chat = await chat_with(rig, agent)
    api.script(use("add"), text({"n": 1}), "Plain.")

    await chat.run_turn("special", output=Answer)
    await chat.run_turn("ordinary")

    special, _, ordinary = api.requests
    assert (special["model"], special["system"][0]["text"], special["max_tokens"]) == ("claude-x", "Hurry.", 99)
    assert (special["output_config"].keys(), special["metadata"]) == ({"effort", "format"}, {"user_id": "u"})
    assert ([tool["name"] for tool in special["tools"]], ran) == (["finish"], [])
    assert (ordinary["system"][0]["text"], len(ordinary["tools"])) == ("Add.", 2)


async def test_before_tool_call_can_allow_block_rewrite_or_substitute(rig, api):
    ran = []
    agent = adder(ran)

    @agent.before_tool_call
    async def guard(call):
        decisions = [None, call.block("not today"), call.rewrite(n=20), call.rewrite(n="x"), call.substitute(99), False]
        return decisions[call.input["n"]]

    chat = await chat_with(rig, agent)
    for n in range(7):  # one at a time, so that the results are in order
        api.script(use("add", n=n), "Done.")
        await chat.run_turn("Go")

    shown = [json.loads(result) for result in results(api.requests[-1])]
    codes = [it if isinstance(it, int) else it["error"]["code"] for it in shown]
    assert codes == [1, "blocked", 21, "invalid_input", 99, "hook_failed", "hook_failed"]
    assert (ran, shown[1]["error"]["message"]) == ([0, 20], "not today")


@pytest.mark.parametrize("hook", ["before_turn", "before_step"])
async def test_a_hook_that_decides_fails_the_turn_when_it_raises(rig, api, hook):
    agent = adder([])
    getattr(agent, hook)(lambda it: 1 / 0)

    await refused((await chat_with(rig, agent)).run_turn("Go"), "hook_failed", f"{hook}: division by zero")

    assert not api.requests


async def test_a_hook_that_only_watches_cannot_fail_the_turn(rig, api):
    agent = adder([])
    agent.after_step(lambda step: 1 / 0)
    agent.after_tool_call(lambda call: 1 / 0)
    api.script(use("add"), "Done.")

    assert (await (await chat_with(rig, agent)).run_turn("Go")).output == "Done."


async def test_on_turn_end_hears_of_a_cancel(rig):
    gate, ends = Gate(), []
    agent = Agent("slow", model=ScriptedModel(lambda request: gate.wait()))
    agent.on_turn_end(lambda end: ends.append(end.status))
    handle = await (await chat_with(rig, agent)).run_turn("Go", "submit")
    await gate.reached()

    await handle.cancel()

    assert await until(lambda: ends) == ["aborted"]


@pytest.mark.parametrize(
    ("options", "per_turn", "calls", "reason"),
    [
        ({}, None, 10, "max_steps"),
        ({"stop_when": has_tool_call("finish")}, None, 3, "stop_condition"),
        ({"stop_when": [has_tool_call("finish"), step_count_is(2)]}, None, 2, "stop_condition"),
        ({"stop_when": lambda steps: steps[-1].tool_calls[0].output == 2}, None, 2, "stop_condition"),
        ({"stop_when": step_count_is(50), "max_steps": 4}, None, 4, "max_steps"),
        ({"stop_when": step_count_is(2)}, step_count_is(5), 2, "stop_condition"),
        ({"stop_when": step_count_is(5)}, has_tool_call("finish"), 3, "stop_condition"),
    ],
)
async def test_stop_conditions_add_to_max_steps_and_the_matching_tool_runs(rig, api, options, per_turn, calls, reason):
    ran = []
    agent = adder(ran, **options)
    agent.before_turn(lambda turn: TurnConfig(stop_when=per_turn))
    api.respond = lambda it: use("finish") if len(results(it)) == 2 else use("add", n=len(results(it)))

    result = await (await chat_with(rig, agent)).run_turn("Go")

    assert (len(api.requests), len(ran), result.stop_reason) == (calls, calls, reason)


async def test_a_typed_turn_that_stops_with_no_answer_is_asked_for_it_once(rig, api):
    ran = []
    chat = await chat_with(rig, adder(ran, stop_when=has_tool_call("finish")))

    api.script(use("finish"), text({"n": 1}))
    result = await chat.run_turn("Go", output=Answer)
    assert (result.output, result.stop_reason) == (Answer(n=1), "stop_condition")
    assert "final answer" in said(api.requests[-1])[-1]

    api.script(use("finish"), use("add"))
    await refused(chat.run_turn("Go", output=Answer), "no_answer")
    assert (len(api.requests), ran) == (4, ["finish", "finish"])


async def test_a_typed_turn_with_no_step_left_is_not_asked(rig, api):
    api.script(use("finish"))

    with pytest.raises(PromptFailed, match="before the model gave its answer"):
        await (await chat_with(rig, adder([], max_steps=1))).run_turn("Go", output=Answer)


async def test_a_call_that_never_ran_stops_nothing(rig, api):
    ran = []
    api.script(use("add", n="one"), use("add", n=1))

    await (await chat_with(rig, adder(ran, stop_when=has_tool_call("add")))).run_turn("Go")

    assert ran == [1]


async def test_input_that_a_hook_rejected_does_not_reach_the_model_later(rig, api):
    agent = adder([])
    agent.before_step(lambda step: 1 / ("secret" not in step.turn.text))
    chat = await chat_with(rig, agent)

    await refused(chat.run_turn("a secret"), "hook_failed")
    await chat.run_turn("Hi")

    assert said(api.requests[0]) == ["Hi"]

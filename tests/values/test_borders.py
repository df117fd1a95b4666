"""What arrives equals what was given: as input, result, signal and child, live and on replay."""

import json
import random

import pytest

from perdure import Agent, App, Context, Step, workflow
from perdure.testing import ScriptedModel, Simulation, tool_call
from perdure_shared.values.codec import Codec, offer
from perdure_shared.values.json import Packed
from values.kinds import LEAVES, kind_of, portrait


def through_json(packed):
    return Packed(*json.loads(json.dumps(list(packed), allow_nan=False)))


@pytest.mark.parametrize("first_seed", range(0, 1_500, 250))
def test_a_value_comes_back_the_same_whether_it_was_made_here_or_sent(first_seed):
    for seed in range(first_seed, first_seed + 250):
        kind = kind_of(chance := random.Random(seed))
        value, codec = kind.make(chance), Codec(kind.annotation)
        given = portrait(value)

        made = codec.pack(value, "result")
        sent = codec.accept(through_json(offer(value, "input")), "input", trusted=False)

        for packed in (made, sent):
            assert portrait(codec.unpack(through_json(packed), "it")) == given, (seed, kind.annotation, packed)
        assert portrait(value) == given, seed


async def cross_every_border(annotation, value):
    arrived = {}

    def note(border, it):
        arrived.setdefault(border, []).append(portrait(it))
        return it

    def produce() -> annotation:
        return value

    def undo(result) -> None:
        note("undo", result)

    @workflow
    async def inner(step: Step, given: annotation) -> annotation:
        return note("child's input", given)

    @workflow
    async def outer(step: Step, given: annotation) -> annotation:
        note("input", given)
        note("step", await step.do("produce", produce, undo=undo))
        note("child's result", await step.child("inner", inner, given))
        note("child by name", await step.ask("named", "workflow", "inner", {"input": given}, output=annotation))
        payload = note("signal", await step.wait_for_signal("it", output=annotation))
        await step.wait_for_signal("end")
        return payload

    clerk = Agent("clerk", model=ScriptedModel([tool_call("act", number=1), tool_call("act", number=2), "Done."]))

    @clerk.action(lock=lambda it: "one")
    def act(number: int) -> annotation:
        return value

    @act.check
    def look_back(given, ctx: Context) -> None:
        for earlier in ctx.settled:
            note("action's result", earlier.output)

    async with Simulation(App(workflows=[inner, outer], agents=[clerk])) as sim:
        client = sim.client()
        await client.conversation(clerk).run_turn("Act twice")
        runs = [await client.start(outer, value), await client.start("outer", value)]
        for run in runs:
            await run.signal("it", value)
        await sim.restart("workflow")
        await runs[0].signal("end")
        await runs[1].cancel()
        note("result", await runs[0].result())
        await sim.check()
    return arrived


@pytest.mark.parametrize("seed", range(len(LEAVES) + 30))
async def test_a_value_crosses_every_border_unchanged(seed):
    chance = random.Random(seed)
    kind = LEAVES[seed] if seed < len(LEAVES) else kind_of(chance)
    value = max((kind.make(chance) for _ in range(4)), key=lambda it: len(repr(it)))

    arrived = await cross_every_border(kind.annotation, value)

    assert len(arrived) == 9 and len(arrived["input"]) >= 4
    assert {border: seen for border, seen in arrived.items() if any(it != portrait(value) for it in seen)} == {}

"""What belongs together is committed together, and nothing is given up for it."""

import asyncio
import itertools
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from perdure import Agent, RunFailed, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared import messages
from perdure_shared.commits import Cause, Change, by
from perdure_shared.identity import Caller
from perdure_shared.ports import Message
from perdure_shared.repository import Repository
from perdure_shared.subjects import Address
from perdure_workflow.run import Run
from perdure_workflow.service import WorkflowService
from rig.services import Tampered
from rig.waiting import reaches

ANA = Caller("ana", "ana", datetime(2026, 1, 1, tzinfo=UTC))


async def grouping(rig, key):
    return [" ".join(event["type"] for event in commit["events"]) for commit in await rig.bare.commits(key)]


async def command_elsewhere(world, address, verb):
    """As another replica would commit it."""
    repository = Repository(world, Run)
    with repository.open(address) as entry:
        await repository.refresh(entry)
        verdict = getattr(entry.aggregate, verb)(messages.Restart(id=address.id), ANA)
        await repository.commit(entry, lambda: Change(verdict.events, by("ana", "ana"), Cause(verb=verb)))


async def test_a_prompt_with_a_tool_call_and_a_step_take_ten_commits(rig):
    agent = Agent("a", model=ScriptedModel([tool_call("look"), "Fine."], usage=Usage(output_tokens=3)))
    agent.tool(name="look")(lambda: "nothing")

    @workflow(agent=agent)
    async def flow(step: Step) -> str:
        return await step.do("save", str.upper, await step.prompt("ask", "Well?"))

    run = await (await rig.serve(agent, flow)).start(flow)

    assert await run.result() == "FINE."
    await rig.bare.drained()
    assert (await run.status()).usage.output_tokens == 6
    assert await grouping(rig, "agent.>") == [
        *("submitted leased configured turn_started", "replied", "tool_returned"),
        *("replied completed idled", "notified"),
    ]
    assert await grouping(rig, "workflow.>") == [
        *("started leased", "step_started asked idled", "answered leased"),
        *("step_started", "step_completed completed idled"),
    ]


async def test_code_that_sees_a_result_early_sees_the_time_that_a_replay_will(rig):
    seen = []

    @workflow
    async def flow(step: Step) -> None:
        await step.do("first", int)
        seen.append(asyncio.get_running_loop().time())
        await step.wait_for_signal("go")

    run = await (await rig.serve(flow)).start(flow)
    await reaches(run, "waiting")
    await rig.deploy(flow)
    await run.signal("go")
    await run.result()

    assert "step_completed step_started idled" in await grouping(rig, "workflow.>")
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize(
    ("verb", "expected"),
    [
        ("pause", ["hold", "draw 1", "use 1"]),
        ("restart", ["hold", "draw 1", "hold", "draw 2", "use 2"]),
        ("cancel", ["hold", "draw 1", "undo"]),
    ],
)
async def test_a_command_that_overtakes_a_result_which_the_code_has_seen_still_counts(rig, verb, expected):
    done, numbers, overtaken = [], itertools.count(1), []

    def draw() -> int:
        done.append(f"draw {(number := next(numbers))}")
        return number

    @workflow
    async def flow(step: Step) -> None:
        await step.do("hold", done.append, "hold", undo=lambda: done.append("undo"))
        await step.do("use", done.append, f"use {await step.do('draw', draw)}")

    async def append(real, subject, after, data, headers):
        if b'"step":"use"' in data and not overtaken:
            overtaken.append(headers["Perdure-Events"])
            await command_elsewhere(elsewhere, Address("workflow", "flow", "r"), verb)
        return await real(subject, after, data, headers)

    client, elsewhere = await rig.serve(flow, services=["notifier"]), await rig.world()
    await rig.start("workflow", lambda world: replace(world, log=Tampered(world.log, append=append)))
    run = await client.start(flow, id="r")
    if verb == "pause":
        await rig.bare.sees("workflow.>", "idled")
        assert done == expected[:-1]
        await run.resume()

    with pytest.raises(RunFailed, match="cancelled") if verb == "cancel" else nullcontext():
        await run.result()
    assert (done, overtaken) == (expected, ["step_completed,step_started"])


async def test_a_long_poll_reads_the_tail_only_once_another_replica_has_spoken(rig):
    @workflow
    async def flow(step: Step) -> None:
        await step.wait_for_signal("never")

    await reaches(await (await rig.serve(flow)).start(flow, id="r"), "waiting")
    world, address, reads = await rig.world(), Address("workflow", "flow", "r"), []
    log = Tampered(world.log, last=lambda real, subject: reads.append(subject) or real(subject))
    service = WorkflowService(replace(world, log=log, clock=Tampered(world.clock, monotonic=lambda real: 0)), [flow])
    await service.load(address, ANA)

    poll = asyncio.create_task(service.load(address, ANA, 600, lambda run: not run.live))
    await command_elsewhere(world, address, "cancel")
    assert len(reads) == 1
    poll.cancel()
    await asyncio.wait([poll])
    service.repository.hear(Message("", "", {}, address.key.encode()))

    assert (await service.load(address, ANA, 600, lambda run: not run.live)).status == "cancelled"

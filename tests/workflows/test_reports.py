"""A run tells its origin how it is going."""

import asyncio
from dataclasses import replace

import pytest

from perdure import Agent, Context, Retry, RunFailed, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.services import Tampered
from rig.waiting import Gate, reaches, until

ORIGIN = {"agent": "boss", "conversation": "c"}


@pytest.fixture
def heard():
    return []


@pytest.fixture
def boss(heard):
    agent = Agent("boss", model=ScriptedModel([tool_call("delegate"), "Started."]))
    agent.on_workflow_progress(lambda it: heard.append(("progress", it.data, it.state)))
    agent.on_workflow_event(lambda it: heard.append(("event", it.data, it.state)))
    agent.on_workflow_complete(lambda it: heard.append(("complete", it.data, it.state)))
    agent.on_workflow_error(lambda it: heard.append(("error", it.error.type, it.error.message)))
    return agent


async def test_reports_arrive_in_order_and_once_however_they_are_relayed(rig, boss, heard):
    @workflow
    async def chatty(step: Step) -> str:
        await step.update_state({"a": 1, "b": 1}, mode="set")
        await step.report_progress(0.5)
        await step.update_state({"b": 2})
        await step.send_event({"found": 3})
        await step.update_state(mode="reset")
        await step.update_state({"c": 3})
        return "done"

    held = []

    async def backwards(real, subject, *args):
        if subject.endswith(".report") and len(held) < 7:
            held.append(lambda: real(subject, *args))
            for store in reversed(held) if len(held) == 7 else ():
                await store()
        else:
            await real(subject, *args)

    client = await rig.serve(boss, chatty, services=["agent", "workflow"], lease=1)
    await rig.start("notifier", lambda world: replace(world, bus=Tampered(world.bus, store=backwards)))

    await (await client.start(chatty, origin=client.conversation(boss, "c"))).result()
    await until(lambda: len(heard) == 3)
    await rig.bare.reread_log()

    assert heard == [
        ("progress", 0.5, {"a": 1, "b": 1}),
        ("event", {"found": 3}, {"a": 1, "b": 2}),
        ("complete", "done", {"c": 3}),
    ]
    assert await client.conversation(boss, "c").state() == {"c": 3}


async def raises(step):
    raise ValueError("bad")


async def raises_in_a_step(step):
    await step.do("work", raises, None, retry=Retry(0))


async def reports_and_raises(step):
    try:
        await raises(step)
    except ValueError as error:
        await step.report_error(error)
        raise


async def reports_and_goes_on(step):
    await step.report_error("a hiccup")
    await step.now()


async def reports_goes_on_and_raises(step):
    await reports_and_goes_on(step)
    await raises(step)


BAD, HICCUP = ("error", "ValueError", "bad"), ("error", None, "a hiccup")


@pytest.mark.parametrize(
    ("body", "status", "told"),
    [
        (raises, "errored", [BAD]),
        (raises_in_a_step, "errored", [BAD]),
        (reports_and_raises, "errored", [BAD]),
        (reports_and_goes_on, "completed", [HICCUP, ("complete", None, {})]),
        (reports_goes_on_and_raises, "errored", [HICCUP, BAD]),
    ],
)
async def test_an_error_halts_the_run_and_the_agent_is_told_once(rig, boss, heard, body, status, told):
    client = await rig.serve(boss, workflow(name="w")(body))

    ended = await reaches(await client.start("w", origin=ORIGIN), status)
    await rig.bare.drained()

    assert heard == told
    assert status == "completed" or (ended.error.type, ended.error.message) == ("ValueError", "bad")


async def test_a_rejected_approval_is_told_once_even_if_the_agent_was_down(rig, boss, heard):
    @workflow
    async def gated(step: Step) -> None:
        await step.wait_for_approval("pay")

    client = await rig.serve(boss, gated, services=["workflow", "notifier"])
    run = await client.start(gated, origin=ORIGIN)
    await client.reject((await reaches(run, "waiting")).approvals[0], "too much")
    with pytest.raises(RunFailed, match="ApprovalRejected"):
        await run.result()

    await rig.start("agent")
    await rig.bare.drained()

    assert heard == [("error", "ApprovalRejected", "'pay' was rejected by ana: too much")]


async def test_a_hook_that_raises_is_retried_a_bounded_number_of_times_and_changes_nothing(rig):
    agent, calls = Agent("boss", model=ScriptedModel([])), []
    agent.on_workflow_progress(lambda report: calls.append("progress") or 1 / 0)
    agent.on_workflow_complete(lambda report: calls.append("complete"))

    @workflow
    async def fine(step: Step) -> int:
        await step.report_progress(1)
        return 2

    run = await (await rig.serve(agent, fine)).start(fine, origin=ORIGIN)

    await until(lambda: "complete" in calls)
    assert (calls, await run.result()) == (["progress"] * 3 + ["complete"], 2)


async def test_a_tool_starts_a_workflow_once_however_often_it_runs(rig, boss, heard):
    gate, attempts = Gate(), []

    @workflow
    async def job(step: Step, n: int) -> int:
        return n

    @boss.tool
    async def delegate(ctx: Context) -> None:
        attempts.append((ctx.attempt, await ctx.start_workflow(job, 7), await ctx.start_workflow("job", "seven")))
        await gate.wait()

    client = await rig.serve(boss, job)
    turn = asyncio.create_task(client.conversation(boss, "c").run_turn("Go"))
    await gate.reached()
    await rig.deploy(boss, job)
    gate.open()
    await turn
    await rig.bare.drained()

    assert [attempt[0] for attempt in attempts] == [1, 2] and attempts[0][1:] == attempts[1][1:]
    assert len(await rig.bare.events("workflow.>", "started")) == 1
    assert sorted(kind for kind, *_ in heard) == ["complete", "error"]  # the second start was refused

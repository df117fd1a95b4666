"""Pause, resume, cancel and restart."""

import asyncio
from dataclasses import replace

import pytest

from perdure import Agent, Context, RunFailed, Step, WaitTimeout, workflow
from perdure.testing import ScriptedModel
from rig.services import Tampered
from rig.waiting import Gate, reaches, refused, until


async def test_pause_lets_the_running_step_finish_and_begins_no_other(rig):
    gate, ran = Gate(), []

    @workflow
    async def two(step: Step) -> None:
        await step.do("first", gate.wait)
        await step.do("second", ran.append, 1)

    run = await (await rig.serve(two)).start(two)
    await gate.reached()

    await run.pause("checking")
    gate.open()
    await rig.bare.sees(">", "idled")

    status = await run.status()
    assert (status.status, [step.status for step in status.steps], ran) == ("paused", ["completed"], [])
    with pytest.raises(WaitTimeout):
        await run.result(timeout=0.05)
    await run.resume()
    await run.result()
    assert (gate.arrivals, ran) == (1, [1])
    await refused(run.pause(), "conflict", "has ended")


async def test_a_sleep_that_ends_during_a_pause_goes_on_at_the_resume(rig):
    @workflow
    async def nap(step: Step) -> None:
        await step.sleep("nap", 1.5)

    run = await (await rig.serve(nap)).start(nap)
    await reaches(run, "waiting")
    await run.pause()
    await rig.bare.sees(">", "timer_fired")
    await rig.bare.drained()
    assert (await run.status()).status == "paused"

    await run.resume()

    await run.result()


async def test_cancel_interrupts_the_running_step_and_cascades(rig):
    gate = Gate()
    agent = Agent("slow", model=ScriptedModel(lambda request: gate.wait()))

    @workflow(agent=agent)
    async def child(step: Step) -> None:
        await step.prompt("ask", "Hi")

    @workflow(agent=agent)
    async def parent(step: Step) -> None:
        await asyncio.gather(step.do("work", gate.wait), step.prompt("ask", "Hi"), step.child("child", child))

    run = await (await rig.serve(agent, child, parent)).start(parent)
    await gate.reached(3)

    await run.cancel("no longer needed")

    with pytest.raises(RunFailed, match="no longer needed") as caught:
        await run.result()
    assert caught.value.code == "cancelled"
    await until(lambda: gate.interrupted == 3)
    await rig.bare.sees("agent.>", "aborted", 2)
    await rig.bare.sees("workflow.child.>", "cancelled")


@pytest.mark.parametrize("boundary", range(1, 6))
async def test_a_cancel_at_each_boundary_lets_no_later_step_begin(rig, boundary):
    gate, began, appends = Gate(), [], []

    @workflow
    async def child(step: Step) -> None:
        await step.wait_for_signal("never")

    @workflow
    async def parent(step: Step) -> None:
        for name in ("a", "b"):
            await step.do(name, began.append, name)
        await step.child("child", child)

    async def append(real, subject, after, data, headers):
        if ".parent." in subject and after:
            appends.append(subject)
            if len(appends) == boundary:
                await gate.wait()
        return await real(subject, after, data, headers)

    async def pull(real, queue, *args):
        await (asyncio.Event().wait() if gate.arrivals and "parent" in queue.name else real(queue, *args))

    await rig.serve(child, parent, services=["notifier"], lease=1)
    await rig.start(
        "workflow", lambda it: replace(it, log=Tampered(it.log, append=append), bus=Tampered(it.bus, pull=pull))
    )
    run = await rig.client.start(parent, id="r")
    await gate.reached()
    before = list(began)
    await rig.start("workflow")

    await run.cancel()
    gate.open()

    await rig.bare.drained()
    assert ((await run.status()).status, began) == ("cancelled", before)
    assert not await rig.bare.events("workflow.child.>")


async def test_a_cancel_that_overtakes_the_start_of_a_child(rig):
    gate, ran = Gate(), []

    @workflow
    async def child(step: Step) -> None:
        await step.do("work", ran.append, 1)

    @workflow
    async def parent(step: Step) -> None:
        await step.child("child", child)

    async def store(real, subject, *args):
        if subject.endswith(".start"):
            await gate.wait()
        await real(subject, *args)

    client = await rig.serve(child, parent, services=["workflow"])
    await rig.start("notifier", lambda world: replace(world, bus=Tampered(world.bus, store=store)))
    run = await client.start(parent)
    await gate.reached()
    await run.cancel()
    await rig.bare.sees("workflow.child.>", "cancelled")

    gate.open()
    await rig.bare.drained()

    assert (ran, await rig.bare.types("workflow.child.>")) == ([], ["cancelled"])


async def test_restart_from_a_step_keeps_earlier_results_and_from_the_top_none(rig):
    calls = []

    def work(name: str, ctx: Context) -> int:
        calls.append((name, ctx.idempotency_key))
        return len(calls)

    @workflow
    async def three(step: Step) -> list[int]:
        return [await step.do(name, work, name) for name in "abc"]

    run = await (await rig.serve(three)).start(three)
    assert await run.result() == [1, 2, 3]

    await run.restart(from_step="b")
    assert await run.result() == [1, 4, 5]
    await run.restart()
    assert await run.result() == [6, 7, 8]

    assert len(set(calls)) == 8
    await refused(run.restart(from_step="z"), "invalid", "no step 'z'")


async def test_what_belongs_to_an_older_generation_is_dropped(rig):
    gates, answers = [Gate(), Gate()], iter(["old", "new"])

    async def script(request):
        answer = next(answers)
        await gates[answer == "new"].wait()
        return answer

    @workflow(agent="slow")
    async def ask(step: Step) -> str:
        return await step.prompt("ask", "Hi")

    run = await (await rig.serve(Agent("slow", model=ScriptedModel(script)), ask)).start(ask, id="r")
    await gates[0].reached()
    await rig.stop("notifier")
    gates[0].open()
    await rig.bare.sees("agent.>", "completed")
    await run.restart()
    await rig.start("notifier")
    await gates[1].reached()
    await rig.bare.sees("agent.>", "notified")

    gates[1].open()

    assert await run.result() == "new"

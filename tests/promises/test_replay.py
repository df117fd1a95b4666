"""Ordinary asyncio code does the same on a replay, and a test is told when a run can never end."""

import asyncio
import gc
import logging
from contextlib import aclosing, asynccontextmanager

import pytest

from perdure import App, NonRetryable, RunFailed, Schedule, Step, workflow
from perdure.testing import Simulation
from rig.waiting import refused

log = logging.getLogger("shop.orders")


@pytest.mark.parametrize("waited_for", ["tasks", "gathers", "nested gathers", "shields", "futures"])
async def test_a_step_for_each_in_done_runs_once_for_each_whenever_the_code_is_replayed(simulation, waited_for):
    handled, litter = [], []

    def wrap(coroutine):
        litter.append([asyncio.Future() for _ in range(len(litter) % 7)])  # so that addresses differ between replays
        if waited_for == "gathers":
            return asyncio.gather(coroutine)
        if waited_for == "nested gathers":
            return asyncio.gather(asyncio.gather(coroutine))
        task = asyncio.create_task(coroutine)
        if waited_for == "futures":
            future = asyncio.get_running_loop().create_future()
            task.add_done_callback(lambda _: future.set_result(task.result()))
            return future
        return asyncio.shield(task) if waited_for == "shields" else task

    @workflow
    async def batch(step: Step) -> None:
        done, _ = await asyncio.wait([wrap(step.do("fetch", str, number)) for number in range(10)])
        for task in done:
            await step.do("handle", handled.append, task.result()[0][0])
            await step.sleep("breathe", 60)

    sim = simulation(App(workflows=[batch]))
    run = await sim.client().start(batch)
    for _ in range(10):
        await sim.restart("workflow")
        await sim.advance(60)

    await run.result()
    assert sorted(handled) == list("0123456789")
    await sim.check()


@pytest.mark.parametrize("id", "abcdef")
@pytest.mark.parametrize(
    ("taken_by", "change"), [("for", "reorder"), ("for", "reports"), ("pop", "reports"), ("as_completed", "reorder")]
)
async def test_no_harmless_deploy_changes_the_order_of_finished_tasks(simulation, taken_by, change, id):
    handled = []

    def app(change=None):
        @workflow
        async def batch(step: Step) -> None:
            for name in "ba" if change == "reorder" else "ab":
                await step.do(name, int)
            if change == "reports":
                await asyncio.gather(step.report_progress("begun"), step.send_event("begun"))
            done, _ = await asyncio.wait([asyncio.create_task(step.do("fetch", str, it)) for it in range(10)])
            ways = {"for": iter, "pop": lambda it: [it.pop() for _ in range(10)], "as_completed": asyncio.as_completed}
            for task in ways[taken_by](done):
                await step.do("handle", handled.append, await task)
                await step.sleep("breathe", 60)

        return App(workflows=[batch])

    sim = simulation(app())
    run = await sim.client().start("batch", id=id)
    await sim.advance("5 min")
    await sim.restart("workflow", app(change))

    await run.result()
    assert (sorted(handled) if taken_by == "as_completed" else handled) == list("0123456789")


def paging(ran, closing=lambda: None):
    async def pages(step):
        try:
            for number in range(5):
                yield await step.do("page", int, number)
        finally:
            await step.sleep("drain", 5)
            await step.do("close", lambda: ran.append("closed") or closing())

    return pages


@pytest.mark.parametrize("leaves", ["break", "return", "raise", "a cycle", "nested", "aclosing", "break, and goes on"])
async def test_a_step_in_the_finally_of_a_generator_runs_however_it_is_left(simulation, leaves):
    pages = paging(ran := [])

    async def outer(step):
        async for page in pages(step):
            yield page

    @workflow
    async def reader(step: Step) -> None:
        if leaves == "a cycle":
            cycle = [pages(step)]
            cycle.append(cycle)
            await anext(cycle[0])
            del cycle
            gc.collect()
        elif leaves == "aclosing":
            async with aclosing(pages(step)) as opened:
                await anext(opened)
        else:
            async for _ in outer(step) if leaves == "nested" else pages(step):
                if leaves == "raise":
                    raise ValueError("enough")
                if leaves == "return":
                    return
                break
        if leaves == "break, and goes on":
            await step.sleep("rest", 60)
            await step.do("after", ran.append, "after")

    sim = simulation(App(workflows=[reader]))
    run = await sim.client().start(reader)
    await sim.restart("workflow")
    await sim.advance("2 min")

    assert (await run.status()).status == ("errored" if leaves == "raise" else "completed")
    assert ran == (["closed", "after"] if leaves == "break, and goes on" else ["closed"])
    await sim.check()


async def test_a_generators_clean_up_that_fails_is_not_silent(simulation):
    def fail():
        raise NonRetryable("the cursor is gone")

    @workflow
    async def reader(step: Step) -> None:
        async for _ in paging([], fail)(step):
            break

    with pytest.raises(RunFailed, match="the cursor is gone"):
        await (await simulation(App(workflows=[reader])).client().start(reader)).result()


async def test_a_wait_that_times_out_in_a_generators_clean_up_errors_the_run(simulation):
    async def held(step):
        try:
            yield
        finally:
            await step.wait_for_signal("released", timeout=5)

    @workflow
    async def reader(step: Step) -> None:
        async for _ in held(step):
            break

    with pytest.raises(RunFailed, match="timed out"):
        await (await simulation(App(workflows=[reader])).client().start(reader)).result()


@pytest.mark.parametrize("left", ["to the loser of a race", "to a cancelled task", "in a task group", "raising"])
async def test_closing_a_generator_does_not_undo_a_run_that_succeeded(simulation, caplog, left):
    pages = paging(undone := [])

    @asynccontextmanager
    async def locked(step):
        try:
            yield
        finally:
            await step.do("unlock", int)

    async def hold(step):
        async with locked(step):
            await step.wait_for_signal("never")

    async def poll(step):
        async with aclosing(pages(step)) as opened:
            async for _ in opened:
                await step.wait_for_signal("never")

    async def finished(step):
        async with asyncio.TaskGroup() as group:
            for task in [group.create_task(step.sleep("nap", it, key=it)) for it in (1, 60)]:
                yield await task

    async def raising(step):
        try:
            yield
        finally:
            raise ValueError("no cursor")

    @workflow
    async def reader(step: Step) -> str:
        await step.do("pay", int, undo=undone.append)
        if left == "to the loser of a race":
            await step.race(hold(step), step.sleep("limit", 5))
        elif left == "to a cancelled task":
            task = asyncio.create_task(poll(step))
            await step.sleep("limit", 5)
            task.cancel()
        else:
            async for _ in finished(step) if left == "in a task group" else raising(step):
                break
        return "done"

    sim = simulation(App(workflows=[reader]))

    assert await (await sim.client().start(reader)).result() == "done"
    assert undone == []
    assert caplog.text.count("closing the generator") == (left == "raising")
    await sim.check()


def chatty(name="wait"):
    async def stamp(step, word):
        await step.now()
        log.warning(word)

    @workflow
    async def order(step: Step) -> None:
        log.warning("begun")
        await asyncio.gather(stamp(step, "one"), stamp(step, "other"))
        await step.do("work", log.warning, "in a step")
        try:
            for number in range(2):
                await step.wait_for_signal(name)
                logging.warning("signal %d", number)
        finally:
            log.warning("finally")

    return App(workflows=[order])


LINES = ["begun", "one", "other", "in a step", "signal 0", "signal 1", "finally"]


@pytest.mark.parametrize("cache_size", [0, 100])
async def test_a_line_that_workflow_code_logs_is_logged_once(rig, caplog, cache_size):
    client = await rig.serve(app=chatty(), services=["workflow"], cache_size=cache_size)
    run = await client.start("order", id="r")

    for times in (1, 2):
        await rig.bare.sees("workflow.order.r", "idled", times)
        await rig.deploy(app=chatty())
        await run.signal("wait")

    await run.result()
    assert [it.message for it in caplog.records if it.name in ("shop.orders", "root")] == LINES


async def test_a_stalled_run_does_not_log_at_each_try_and_logs_again_once_it_is_mended(simulation, caplog):
    sim = simulation(chatty())
    run = await sim.client().start("order")
    await sim.restart("workflow", chatty("another"))
    await run.signal("wait")
    await sim.advance("10 min")
    await sim.restart("workflow", chatty())
    await run.signal("wait")

    await run.result()
    await sim.check()
    assert [it.message for it in caplog.records if it.name in ("shop.orders", "root")] == LINES


def family(signal, schedules=()):
    @workflow
    async def child(step: Step) -> str:
        await step.wait_for_signal(signal)
        return "done"

    @workflow
    async def parent(step: Step) -> str:
        return await step.child("child", child)

    @workflow
    async def tick(step: Step) -> None: ...

    return App(workflows=[child, parent, tick], schedules=schedules)


@pytest.mark.parametrize("awaited", ["child", "parent", "child beside a schedule"])
async def test_a_simulation_says_at_once_that_a_stalled_run_will_have_no_result(simulation, awaited):
    schedules = [Schedule("tick", "5 min", workflow="tick")] if "schedule" in awaited else []
    sim = simulation(family("go", schedules))
    run = await sim.client().start(awaited.split()[0])
    (child,) = await sim.client().runs("child")
    await sim.restart("workflow", family("other", schedules))
    await sim.client().get_run("child", child.id).signal("go")
    began = sim.now

    await refused(run.result(), "stuck", "stalled.*step 'go' is in its history")

    assert (sim.now - began).total_seconds() < 3_600
    await sim.restart("workflow", family("go", schedules))
    assert await run.result() == "done"
    await sim.check()


async def test_a_simulation_still_waits_for_a_deploy_that_the_test_has_under_way(simulation):
    sim = simulation(family("go"))
    run = await sim.client().start("child")
    await sim.restart("workflow", family("other"))
    await run.signal("go")

    async def mend():
        await sim.advance("1 day")
        await sim.restart("workflow", family("go"))

    assert await asyncio.gather(run.result(), mend()) == ["done", None]


async def test_a_handle_of_a_simulation_that_has_ended_says_so():
    async with Simulation(family("go")) as sim:
        run = await sim.client().start("child")

    await refused(run.result(), "invalid", "has ended")

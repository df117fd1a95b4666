"""A timeout that never comes costs next to nothing, and one that does is not taken for dead."""

import pytest

from perdure import Agent, App, Step, WaitTimeout, workflow
from perdure.testing import ScriptedModel

writer = Agent("writer", model=ScriptedModel(["Done."]))


@workflow(agent=writer)
async def asking(step: Step) -> str:
    return await step.prompt("ask", "Well?", timeout="3 days")


@workflow
async def waiting_twice(step: Step, timeout: str | None) -> str:
    await step.wait_for_signal("first", timeout="3 days")
    try:
        await step.wait_for_signal("second", timeout=timeout)
    except WaitTimeout:
        return "timed out"
    return "signalled"


app = App(agents=[writer], workflows=[asking, waiting_twice])


def writes_and_wakes(sim):
    stored = [it.subject for it in sim._faults.trace if it.what == "stores"]
    return sum(".timer." in it for it in stored), sum(it.endswith(".wake") for it in stored)


async def test_a_prompt_that_is_answered_at_once_costs_one_timer_write_and_no_command(simulation):
    sim = simulation(app)
    await (await sim.client().start(asking)).result()

    await sim.advance("4 days")

    assert writes_and_wakes(sim) == (1, 0)
    await sim.check()


async def test_so_does_the_timeout_of_a_run_that_now_waits_without_one(simulation):
    sim = simulation(app)
    run = await sim.client().start(waiting_twice, None)
    await sim.advance("1 hour")
    await run.signal("first")

    await sim.advance("4 days")

    assert writes_and_wakes(sim) == (1, 0)
    await sim.check()


@pytest.mark.parametrize("days", [1, 2, 3, 10])
async def test_the_next_timeout_comes_on_time_whichever_timer_it_relies_on(simulation, days):
    sim = simulation(app)
    run = await sim.client().start(waiting_twice, f"{days} days")
    await sim.advance("1 day")
    await run.signal("first")

    await sim.advance(days * 86_400 - 1)
    assert (await run.status()).status == "waiting"
    await sim.advance(2)

    assert (await run.status()).output == "timed out"
    await sim.check()

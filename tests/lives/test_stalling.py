"""`stall_on=`: a typo in a deploy undoes nothing."""

import asyncio
import re

import pytest
from pydantic import BaseModel, field_validator

from perdure import App, Limit, PerdureError, Retry, RunFailed, Schedule, Step, workflow
from perdure.testing import crash_everywhere
from rig.waiting import refused

ANY = (NameError, ImportError)


def booking(done, typo=None, stall_on=ANY, limit=None):
    def slip(where):
        if typo == where:
            raise NameError(f"name 'totl' is not defined in {where}")

    def release() -> None:
        slip("undo")
        done.append("released")

    def bill() -> str:
        slip("step")
        done.append("billed")
        return "billed"

    async def beside():
        slip("task")

    @workflow(stall_on=stall_on)
    async def book(step: Step) -> str:
        await step.do("hold", lambda: None, undo=release, retry=Retry(retries=0))
        await step.wait_for_signal("go")
        slip("code")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(beside())
        return await step.do("bill", bill, retry=Retry(retries=0), limit=limit)

    return App(workflows=[book], channels={"ops": lambda notice: None}, alerts="ops")


@pytest.mark.parametrize(
    ("typo", "limit"), [("code", None), ("task", None), ("step", None), ("step", Limit("bank", at_once=1))]
)
async def test_the_run_waits_for_the_next_deploy_and_goes_on(simulation, typo, limit):
    done = []
    sim = simulation(booking(done, limit=limit))
    run = await sim.client().start("book")
    await sim.restart("workflow", booking(done, typo, limit=limit))
    await run.signal("go")
    await sim.advance("3 hours")

    status = await run.status()
    assert (status.status, status.error.type, done) == ("stalled", "NameError", [])
    assert "totl" in status.error.message and "slip" in status.error.traceback
    assert [it.type for it in sim.notices] == ["stalled"] and sim.trace.count("step_failed") <= 4

    await sim.restart("workflow", booking(done, limit=limit))
    await sim.advance("6 min")
    assert (await run.status()).output == "billed" and done == ["billed"]
    await sim.check()


async def test_a_typo_in_an_undo_waits_too_and_a_cancel_still_compensates(simulation):
    done = []
    sim = simulation(booking(done, "undo"))
    run = await sim.client().start("book")
    await run.cancel()
    assert (await run.status()).status == "stalled"

    await sim.restart("workflow", booking(done, "step"))
    await run.resume()
    assert (await run.status()).status == "cancelled" and done == ["released"]

    stalled = await sim.client().start("book")
    await stalled.signal("go")
    await stalled.cancel()
    assert (await stalled.status()).status == "cancelled" and done == ["released"] * 2
    await sim.check()


@pytest.mark.parametrize(("typo", "stall_on"), [("code", ()), ("step", ()), ("code", ImportError)])
async def test_any_other_error_compensates_as_before(simulation, typo, stall_on):
    done = []
    run = await simulation(booking(done, typo, stall_on)).client().start("book")
    await run.signal("go")

    with pytest.raises(RunFailed, match="totl"):
        await run.result()
    assert done == ["released"]


@pytest.mark.parametrize("of", ["signal", "input"])
async def test_a_typo_in_a_validator_stalls_and_rejects_no_signal(simulation, of):
    def app(has_a_typo):
        class Premium(BaseModel):
            amount: int

            @field_validator("amount")
            @classmethod
            def check(cls, amount):
                if has_a_typo and amount:
                    raise NameError("totl")
                return amount

        @workflow(stall_on=NameError)
        async def policy(step: Step, paid: Premium) -> int:
            if paid.amount:
                return paid.amount
            premium = await step.wait_for_signal("premium", output=Premium if of == "signal" else dict)
            await step.continue_as_new(dict(premium))

        return App(workflows=[policy])

    sim = simulation(app(True))
    run = await sim.client().start("policy", {"amount": 0})
    if of == "signal":
        await run.signal("premium", {"amount": "many"})
    await run.signal("premium", {"amount": 5})
    await sim.advance("2h")
    assert (await run.status()).status == "stalled" and sim.trace.count("stalled") == 1

    await sim.restart("workflow", app(False))
    assert await run.result() == 5
    await sim.check()


def with_a_validator(done, *, has_a_typo, sends=None):
    class Order(BaseModel):
        count: int

        @field_validator("count")
        @classmethod
        def slip(cls, count):
            if has_a_typo:
                raise NameError("name 'cuont' is not defined")
            return count

    @workflow(stall_on=ANY)
    async def order(step: Step, order: Order) -> None:
        await step.do("hold", lambda: None, undo=lambda: done.append("order undone"))
        await step.wait_for_signal("go")

    @workflow
    async def sender(step: Step) -> None:
        await step.do("hold", lambda: None, undo=lambda: done.append("sender undone"))
        if sends == "signal":
            await step.signal("tell", "order", "o", "go", start={"count": 1})
        else:
            await step.child("ask", "order", {"count": 1})

    nightly = [Schedule("nightly", "every day at 00:30", workflow="order", input={"count": 1})]
    return App(workflows=[order, sender], schedules=nightly if sends == "schedule" else [])


@pytest.mark.parametrize("sends", ["signal", "child"])
async def test_a_run_that_starts_it_by_name_waits_for_the_deploy_too(simulation, sends):
    done = []
    sim = simulation(with_a_validator(done, has_a_typo=True, sends=sends))
    run = await sim.client().start("sender")
    await refused(sim.client().start("order", {"count": 1}), "invalid", "cuont")
    await sim.advance("1h")
    assert ((await run.status()).status, await sim.client().runs(name="order")) == ("waiting", [])

    await sim.restart("workflow", with_a_validator(done, has_a_typo=False, sends=sends))
    await sim.advance("2 min")

    assert len(await sim.client().runs(name="order")) == 1 and done == []
    await sim.check()


async def test_a_tick_that_starts_it_waits_for_the_deploy_and_is_not_lost(simulation):
    sim = simulation(with_a_validator([], has_a_typo=True, sends="schedule"))
    await sim.advance("1h")
    assert await sim.client().runs() == []

    await sim.restart("workflow", with_a_validator([], has_a_typo=False, sends="schedule"))
    await sim.advance("2 min")

    assert [(it.workflow, it.status) for it in await sim.client().runs()] == [("order", "waiting")]
    await sim.check()


async def test_a_cancel_that_cannot_get_as_far_as_the_undo_says_so_and_compensates_after_the_deploy(simulation):
    done = []
    sim = simulation(with_a_validator(done, has_a_typo=False))
    run = await sim.client().start("order", {"count": 1})
    await sim.restart("workflow", with_a_validator(done, has_a_typo=True))

    await run.cancel()
    assert re.search("cuont.* until a deploy", (await run.status()).error.message)
    await sim.restart("workflow", with_a_validator(done, has_a_typo=False))
    await sim.advance("1 min")

    assert ((await run.status()).status, done) == ("cancelled", ["order undone"])


async def test_stalling_on_every_exception_leaves_steps_their_retries(simulation):
    attempts = []

    def flaky() -> int:
        attempts.append(1)
        return 1 // (len(attempts) > 2)

    @workflow(stall_on=Exception)
    async def careful(step: Step) -> int:
        return await step.do("flaky", flaky)

    sim = simulation(App(workflows=[careful]))
    assert await (await sim.client().start(careful)).result() == 1 and "stalled" not in sim.trace


async def test_a_crash_at_any_point_undoes_nothing():
    done = []

    async def scenario(sim):
        done.clear()
        run = await sim.client().start("book")
        await run.signal("go")
        await sim.advance(1)
        await sim.restart("workflow", booking(done))
        assert await run.result() == "billed" and "released" not in done

    assert await crash_everywhere(booking(done, "step"), scenario) > 20


@pytest.mark.parametrize("given", ["NameError", (NameError(),), (KeyboardInterrupt,)])
def test_it_takes_only_classes_of_exceptions(given):
    with pytest.raises(PerdureError, match="stall_on: give classes"):
        booking([], stall_on=given)

"""Limits on steps and on workflows, in virtual time."""

import asyncio

import pytest

from limits.vendor import Vendor, results, tenant_of
from perdure import App, Limit, PerdureError, Retry, Step, workflow
from perdure.simulation import bridge
from perdure.testing import Simulation, crash_everywhere
from perdure_shared import limits
from perdure_shared.admission.effects import Leave
from rig.waiting import refused


def posting(vendor, limit, tenant=None, **options):
    @workflow
    async def post(step: Step, label: str) -> str:
        return await step.do("post", vendor.call, label, limit=limit, **options)

    return App(workflows=[post], tenant=tenant)


async def start(sim, labels, sender="ana", **options):
    return [await sim.client(sender).start("post", label, id=label, **options) for label in labels]


async def test_no_more_go_at_once_across_replicas_and_waiting_is_no_attempt_and_no_timeout():
    vendor, labels = Vendor(60), [f"r{n}" for n in range(20)]
    async with Simulation(posting(vendor, Limit("vendor", at_once=3), timeout=61), replicas=2) as sim:
        runs = await start(sim, labels)
        await sim.advance(1)
        last = await runs[-1].status()
        assert (last.status, last.waiting_for) == ("waiting", ["step 'post' waits for the limit 'vendor'"])
        assert [(it.status, it.attempts) for it in last.steps] == [("waiting", 0)]
        (limit,) = await sim.client().limits()
        assert (limit.name, limit.at_once, limit.in_use, limit.waiting) == ("vendor", 3, 3, 17)

        assert await results(runs) == labels
        assert [it.attempts for it in (await runs[-1].status()).steps] == [1]
        await sim.check()
        assert [(it.in_use, it.waiting) for it in await sim.client().limits()] == [(0, 0)]
    minutes = {label: time // 60 for label, time in zip(vendor.order, vendor.times, strict=True)}
    assert (vendor.most, len(vendor.order)) == (3, 20)
    assert minutes == {label: n // 3 for n, label in enumerate(labels)}  # two replicas may begin in one instant


@pytest.mark.parametrize(("rate", "count", "period", "hold"), [("10/s", 10, 1, 0.01), ("3 per 2 hours", 3, 7200, 9000)])
async def test_a_rate_holds_in_every_window_and_is_used(rate, count, period, hold):
    vendor = Vendor(hold)
    async with Simulation(posting(vendor, Limit("vendor", rate=rate), timeout="1 day"), replicas=2) as sim:
        await results(await start(sim, [f"r{n}" for n in range(4 * count)]))
        await sim.check()
    assert vendor.most_within(period) == count
    assert vendor.times[-1] - vendor.times[0] < 3.1 * period


async def test_grants_that_were_not_taken_up_during_an_outage_make_no_burst():
    vendor = Vendor(0.01)
    async with Simulation(posting(vendor, Limit("vendor", rate="2/min"))) as sim:
        runs = await start(sim, [f"r{n}" for n in range(8)])
        await sim.crash("notifier")
        await sim.advance("1 hour")
        await sim.restart("notifier")
        await results(runs)
    assert vendor.most_within(60) == 2


async def test_priority_goes_first_then_tenants_in_turn_then_arrival():
    vendor = Vendor(10)
    async with Simulation(posting(vendor, Limit("vendor", at_once=1), tenant_of)) as sim:
        runs = await start(sim, ["big0", "big1", "big2", "big3"], "big:ana")
        runs += await start(sim, ["big4"], "big:bob") + await start(sim, ["small0", "small1"], "small:eve")
        runs += await start(sim, ["last"], "small:eve", priority=-1) + await start(
            sim, ["urgent"], "big:ana", priority=1
        )
        assert [(it.in_use, it.waiting) for it in await sim.client("small:eve").limits()] == [(0, 3)]
        await results(runs)
    assert vendor.order == ["big0", "urgent", "big1", "small0", "big2", "small1", "big3", "big4", "last"]


async def test_each_tenant_and_each_key_can_have_its_own():
    vendor, limit = Vendor(10), Limit("vendor", at_once=1, per="tenant")

    @workflow
    async def post(step: Step, label: str) -> str:
        return await step.do("post", vendor.call, label, limit=limit.of(label[0]))

    async with Simulation(App(workflows=[post], tenant=tenant_of)) as sim:
        runs = await start(sim, ["a1", "a2", "a3", "b1"], "acme:ana") + await start(sim, ["a4"], "acme:bob")
        runs += await start(sim, ["a5"], "globex:ana")
        assert [(it.tenant, it.key) for it in await sim.client("globex:ana").limits()] == [("globex", "a")]
        await results(runs)
        await sim.check()
    assert (vendor.most, vendor.order) == (3, ["a1", "b1", "a5", "a2", "a4", "a3"])


async def test_a_cancel_a_pause_a_restart_a_lost_race_and_a_timeout_leak_no_place():
    vendor, limit = Vendor(100), Limit("vendor", at_once=1)

    @workflow
    async def post(step: Step, label: str) -> None:
        timeout = 5 if label == "slow" else 200
        call = step.do("post", vendor.call, label, limit=limit, timeout=timeout, retry=Retry(retries=1, delay=1))
        await step.race(call, step.sleep("patience", 1 if label == "hasty" else "1 day"))

    async with Simulation(App(workflows=[post])) as sim:
        running, cancelled, paused, restarted, _, slow, last = await start(
            sim, ["running", "cancelled", "paused", "restarted", "hasty", "slow", "last"]
        )
        await sim.advance(2)
        await asyncio.gather(cancelled.cancel(), paused.pause(), restarted.restart())
        await running.cancel()
        await last.result()
        await refused(slow.result(), "exception", "timed out")
        assert [(it.in_use, it.waiting) for it in await sim.client().limits()] == [(0, 0)]
        await paused.resume()
        await paused.result()
        await sim.check()
    assert (vendor.most, vendor.order) == (1, ["running", "restarted", "slow", "last", "slow", "paused"])


async def test_an_undo_and_parallel_steps_keep_to_the_limit():
    vendor, limit = Vendor(), Limit("vendor", at_once=2)

    @workflow
    async def post(step: Step, label: str) -> None:
        await asyncio.gather(*(step.do("post", vendor.call, label, limit=limit, undo=vendor.call) for _ in range(3)))
        raise ValueError

    async with Simulation(App(workflows=[post])) as sim:
        for run in await start(sim, "abc"):
            await refused(run.result(), "exception")
        await sim.check()
    assert (vendor.most, len(vendor.order)) == (2, 18)


async def test_a_run_rests_however_many_of_its_steps_are_in_line():
    vendor, limit = Vendor(100), Limit("vendor", at_once=1)

    @workflow
    async def post(step: Step, label: str) -> None:
        count = limits.STEPS_PER_COMMIT + 10 if label == "many" else 1
        await asyncio.gather(*(step.do("post", vendor.call, label, limit=limit) for _ in range(count)))

    async with Simulation(App(workflows=[post])) as sim:
        _, many = await start(sim, ["one", "many"])
        await sim.advance(1)
        status = await many.status()

    assert (status.status, len(status.waiting_for)) == ("waiting", limits.STEPS_PER_COMMIT + 10)


async def test_a_crash_at_any_point_leaks_no_place():
    vendor = Vendor()

    @workflow(limit=Limit("runs", at_once=2))
    async def post(step: Step, label: str) -> str:
        return await step.do("post", vendor.call, label, limit=Limit("vendor", at_once=1, rate="1/5s"))

    async def scenario(sim):
        vendor.times.clear()
        runs = await start(sim, "abc")
        await runs[1].cancel()
        assert await results(runs[::2]) == ["a", "c"]
        assert vendor.most_within(5) == 1

    assert await crash_everywhere(App(workflows=[post]), scenario) > 50


async def test_a_run_does_not_sleep_in_a_line_that_it_left_just_before_a_crash(monkeypatch):
    leave = Leave.perform

    async def without_recording_it(self, job):
        await leave(self, job)
        await asyncio.Event().wait()

    async with Simulation(posting(Vendor(60), Limit("vendor", at_once=1))) as sim:
        runs = await start(sim, "ab")
        with monkeypatch.context() as patch:
            patch.setattr(Leave, "perform", without_recording_it)
            await runs[1].cancel()
        await sim.restart("workflow")
        await runs[1].restart()

        assert await results(runs) == ["a", "b"]
        await sim.check()


async def test_a_ticket_that_a_crash_kept_from_leaving_does_not_hold_up_its_successor(monkeypatch):
    vendor, limit, leave = Vendor(), Limit("vendor", at_once=1), Leave.perform

    async def slowly(self, job):
        await asyncio.sleep(1)
        return await leave(self, job)

    @workflow(limit=Limit("runs", at_once=2))
    async def post(step: Step, label: str) -> str:
        return await step.do("post", vendor.call, label, limit=limit)

    @workflow(limit=limit)
    async def holder(step: Step) -> None:
        await step.sleep("hold", 60)

    monkeypatch.setattr(Leave, "perform", slowly)
    async with Simulation(App(workflows=[post, holder])) as sim:
        await sim.client().start(holder)
        (run,) = await start(sim, "a")
        await run.restart()
        await sim.restart("workflow")
        await sim.advance(30)

        assert [(it.in_use, it.waiting) for it in await sim.client().limits() if it.name == "vendor"] == [(1, 1)]
        assert await run.result() == "a"
        await sim.check()


def napping(limit, tenant=None):
    @workflow(limit=limit)
    async def post(step: Step, label: str) -> None:
        await step.wait_for_signal("go")

    return App(workflows=[post], tenant=tenant)


async def test_a_workflows_limit_counts_runs_from_start_to_end():
    async with Simulation(napping(Limit("claims", at_once=2))) as sim:
        runs, ana = await start(sim, "abcde"), sim.client("ana")

        async def states():
            await sim.advance(1)
            listed = [it.status for it in reversed(await ana.runs())]
            assert listed == [(await run.status()).status for run in runs]
            return " ".join(listed)

        assert await states() == "waiting waiting queued queued queued"
        assert (await runs[2].status()).waiting_for == ["the run waits for the limit 'claims'"]
        await runs[2].cancel()
        await runs[0].pause()
        await runs[1].signal("go")
        assert await states() == "paused completed cancelled waiting queued"
        await runs[1].restart()
        await runs[0].cancel()
        assert await states() == "cancelled queued cancelled waiting waiting"
        await sim.check()


@pytest.mark.parametrize("per", [None, "tenant"])
async def test_a_deploy_may_change_the_numbers_or_take_the_limit_away(per):
    async with Simulation(napping(Limit("claims", at_once=1, per=per), tenant_of)) as sim:
        runs = await start(sim, "abcde", "acme:ana")

        async def queued_after_deploying(limit):
            await sim.restart("workflow", napping(limit, tenant_of))
            await sim.advance(30)
            return len(await sim.client("ops").runs(status="queued"))

        assert await queued_after_deploying(Limit("claims", at_once=3, per=per)) == 2
        await queued_after_deploying(Limit("claims", at_once=1, per=per))
        await runs[0].signal("go")
        assert await queued_after_deploying(Limit("claims", at_once=1, per=per)) == 2
        await queued_after_deploying(None)
        for run in runs[1:]:
            await run.signal("go")
        await results(runs)
        await sim.check()


async def test_children_inherit_their_priority():
    vendor = Vendor(10)
    app = posting(vendor, Limit("vendor", at_once=1))

    @workflow
    async def parent(step: Step) -> str:
        return await step.child("post", "post", "urgent")

    async with Simulation(App(workflows=[parent, *app.workflows.values()])) as sim:
        runs = [*await start(sim, "ab"), await sim.client("ana").start(parent, priority=5)]
        await refused(sim.client("ana").start(parent, priority=5000), "invalid", "priority")
        assert await results(runs) == ["a", "b", "urgent"]
    assert vendor.order == ["a", "urgent", "b"]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Limit("a"), "at_once=, rate= or both"),
        (lambda: Limit("a b", at_once=1), "must start with a letter"),
        (lambda: Limit("a", at_once=0), "from 1"),
        (lambda: Limit("a", at_once=True), "whole number"),
        (lambda: Limit("a", rate=10), "text such as"),
        (lambda: Limit("a", rate="0/s"), "1 to 100,000"),
        (lambda: Limit("a", rate="1.5/s"), "1 to 100,000"),
        (lambda: Limit("a", rate="10/fortnight"), "not a duration"),
        (lambda: Limit("a", rate="10/0s"), "cannot be zero"),
        (lambda: Limit("a", at_once=1, per="user"), r"\.of\(key\)"),
        (lambda: Limit("a", at_once=1).of(None), "text, a whole number"),
        (lambda: napping(5), "give a Limit"),
    ],
)
def test_a_mistake_shows_when_the_limit_is_made(make, complaint):
    with pytest.raises(PerdureError, match=complaint):
        make()


async def test_a_step_that_has_stalled_its_run_takes_one_ticket_at_a_resume_whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(bridge, "_SLICES_AT_ONE_INSTANT", 10)
    attempts = []

    def book() -> str:
        attempts.append(1)
        if len(attempts) == 1:
            raise NameError("a typo")
        return "booked"

    @workflow(stall_on=NameError)
    async def post(step: Step) -> str:
        return await step.do("book", book, limit=Limit("desk", at_once=1))

    async with Simulation(App(workflows=[post])) as sim:
        run = await sim.client().start(post)
        assert (await run.status()).status == "stalled"
        for process in sim._running:
            process.skew = -2  # as on a replica whose clock is behind
        await run.resume()

        assert (await run.status()).output == "booked"
        assert sim.trace.count("limit_wanted") == 2
        await sim.check()


@pytest.mark.parametrize("by", ["a typo in the workflow", "a step that the code no longer has"])
async def test_a_stalled_step_leaves_the_line_when_a_deploy_stalls_its_run_for_another_reason(by):
    vendor, limit = Vendor(600), Limit("vendor", at_once=1)

    def book() -> str:
        raise NameError("a typo")

    @workflow
    async def post(step: Step, label: str) -> str:
        return await step.do("post", vendor.call, label, limit=limit, timeout=3600)

    def app(fault=None):
        async def beside(step):
            await step.sleep("renamed" if fault == "a step that the code no longer has" else "nap", 0)
            if fault == "a typo in the workflow":
                raise NameError("another typo")

        @workflow(stall_on=NameError)
        async def booking(step: Step) -> None:
            await asyncio.gather(step.do("book", book, limit=limit), beside(step))

        return App(workflows=[booking, post])

    async with Simulation(app()) as sim:
        run = await sim.client().start("booking")
        runs = await start(sim, "a")
        await run.resume()  # so its step stands in line, for one more attempt
        await sim.restart("workflow", app(by))
        runs += await start(sim, "b")
        await sim.advance("1 hour")

        assert [(await it.status()).status for it in (run, *runs)] == ["stalled", "completed", "completed"]
        assert sum(it.in_use + it.waiting for it in await sim.client().limits()) == 0

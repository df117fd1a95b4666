"""`signal(start=)` and `step.signal`: no signal that was accepted vanishes."""

import pytest

from lives.entities import Policy, debounce_into, policy_of
from perdure import App, Limit, Retry, RunFailed, Step, StepFailed, workflow
from perdure.testing import crash_everywhere
from rig.waiting import refused

policy = policy_of(every=3)


@workflow
async def teller(step: Step, to: str) -> str:
    try:
        for amount in (1, 2):
            await step.signal("tell policy", policy, to, "premium", amount)
    except StepFailed as failed:
        return failed.code
    return "told"


async def test_a_debounce_loses_no_event_that_comes_while_it_flushes_or_after_it_has_ended(simulation):
    batches = {}
    debounce = debounce_into(batches)
    sim = simulation(App(workflows=[debounce]))
    run = sim.client().get_run(debounce, "doc")

    for number, pause in enumerate([1, 10.5, 0.1, 60, 60]):
        await run.signal("edit", number, start={})
        await sim.advance(pause)

    assert list(batches.values()) == [[0, 1], [2, 3], [4]]
    status = await run.status()
    assert (status.status, status.generation, status.unread_signals) == ("completed", 3, 0)
    await sim.check()


async def test_a_crash_at_any_point_of_a_debounce_loses_no_event():
    batches = {}
    debounce = debounce_into(batches)

    async def scenario(sim):
        batches.clear()
        for number, pause in enumerate([10.5, 60, 60]):
            await sim.client().get_run(debounce, "doc").signal("edit", number, start={})
            await sim.advance(pause)
        assert [it for batch in batches.values() for it in batch] == [0, 1, 2]

    assert await crash_everywhere(App(workflows=[debounce]), scenario) > 30


async def test_a_run_that_ends_with_signals_unread_shows_it_and_the_next_generation_reads_them(simulation):
    sim = simulation(App(workflows=[policy]))
    run = await sim.client().start(policy, Policy())
    await run.pause()
    for amount in (0, 7):
        await run.signal("premium", amount)
    await run.resume()

    assert await run.result() == [] and (await run.status()).unread_signals == 1
    await refused(run.signal("premium", 8), "conflict", "has ended")
    await run.signal("premium", 0, start=Policy(paid=[1]))
    assert await run.result() == [1, 7]
    await sim.check()


async def test_a_signal_that_is_never_read_starts_one_generation_and_no_more(simulation):
    @workflow(limit=Limit("one", at_once=1))
    async def deaf(step: Step) -> None:
        await step.sleep("nap", 1)
        raise ValueError("broken")

    sim = simulation(App(workflows=[deaf]))
    run = sim.client().get_run(deaf, "d")
    for _ in range(3):
        await run.signal("hello", start={})

    with pytest.raises(RunFailed):
        await run.result()
    status = await run.status()
    assert (status.generation, status.unread_signals) == (3, 3)
    await sim.check()


@pytest.mark.parametrize(("keep_signals", "paid"), [(False, [2]), (True, [1, 2])])
async def test_a_restart_keeps_signals_that_came_with_start_and_the_rest_if_asked(simulation, keep_signals, paid):
    sim = simulation(App(workflows=[policy]))
    run = await sim.client().start(policy, Policy())
    await run.pause()
    await run.signal("premium", 1)
    await run.signal("premium", 2, start=Policy())

    await run.restart(keep_signals=keep_signals)

    assert (await run.status()).state == {"paid": paid}
    await sim.check()


async def test_a_cancel_ends_the_generation_and_a_signal_with_start_begins_the_next(simulation):
    sim = simulation(App(workflows=[policy]))
    run = await sim.client().start(policy, Policy(paid=[9]))
    await run.pause()
    await run.signal("premium", 2, start=Policy(), idempotency_key="k")

    await run.cancel()
    await run.signal("premium", 2, start=Policy(), idempotency_key="k")

    status = await run.status()
    assert (status.status, status.generation, status.state) == ("waiting", 2, {"paid": [2]})
    assert [it.status for it in await sim.client().runs()] == ["waiting"]
    await sim.check()


async def test_a_restart_keeps_the_signals_that_have_started_generations_which_failed(simulation):
    is_broken = [True]

    @workflow
    async def fragile(step: Step) -> list[int]:
        await step.do("begin", lambda: 1 / (not is_broken), retry=Retry(retries=0))
        return [await step.wait_for_signal("job") for _ in range(2)]

    sim = simulation(App(workflows=[fragile]))
    run = sim.client().get_run(fragile, "f")
    for number in (1, 2):
        await run.signal("job", number, start={})
    is_broken.clear()
    await run.restart()

    assert await run.result() == [1, 2]
    await sim.check()


@pytest.mark.parametrize("has_undo", [False, True])
async def test_a_final_cancel_starts_nothing_and_loses_nothing(simulation, has_undo):
    @workflow
    async def careful(step: Step) -> list[int]:
        await step.do("hold", lambda: None, undo=(lambda: None) if has_undo else None)
        return [await step.wait_for_signal("job") for _ in range(3)]

    sim = simulation(App(workflows=[careful]))
    run = await sim.client().start(careful)
    await run.pause()
    for number in (1, 2):
        await run.signal("job", number, start={})

    await run.cancel(final=True)

    status = await run.status()
    assert (status.status, status.generation, status.unread_signals) == ("cancelled", 1, 2)
    await run.signal("job", 3, start={})
    assert await run.result() == [1, 2, 3]
    await sim.check()


async def test_start_is_checked_as_a_start_is(simulation):
    @workflow(start_scope="claims")
    async def guarded(step: Step, amount: int) -> None:
        await step.wait_for_signal("go")
        await step.wait_for_approval("pay", about=amount)

    scopes = {"ana": {"claims"}, "boss": {"claims", "perdure:operate", "perdure:approve"}, "eve": {"claims"}}
    sim = simulation(App(workflows=[guarded], scopes=scopes))
    ana, boss, eve, bob = (sim.client(it).get_run("guarded", "g") for it in ("ana", "boss", "eve", "bob"))

    await refused(bob.signal("go", start=1), "forbidden", "claims")
    await refused(ana.signal("go", start="many"), "invalid", "start: input")
    await refused(sim.client("ana").get_run(guarded, "_g").signal("go", start=1), "invalid", "services")
    await ana.signal("go", start=1)
    await ana.cancel()
    await refused(eve.signal("go", start=2), "forbidden", "another's")

    await boss.signal("go", start=1_000)
    status = await ana.status()
    assert status.owner == "ana"
    await refused(sim.client("boss").approve(status.approvals[0]), "forbidden", "whoever asked")
    await sim.check()


async def test_a_steps_signals_arrive_once_and_in_order_whatever_crashes():
    async def scenario(sim):
        target = await sim.client().start(policy, Policy(), id="p")
        assert await (await sim.client().start(teller, "p")).result() == "told"
        await target.signal("premium", 0)
        assert await target.result() == [1, 2]

    assert await crash_everywhere(App(workflows=[policy, teller]), scenario) > 30


async def test_a_step_hears_why_its_signal_was_refused(simulation):
    sim = simulation(App(workflows=[policy, teller], scopes={}, tenant=lambda it: it.partition(":")[0]))
    ana = sim.client("acme:ana")
    await sim.client("acme:bob").start(policy, Policy(), id="bob's")
    await sim.client("globex:ana").start(policy, Policy(), id="elsewhere")
    await (await ana.start(policy, Policy(), id="over")).cancel()

    codes = [await (await ana.start(teller, id)).result() for id in ("bob's", "elsewhere", "over")]

    assert codes == ["forbidden", "not_found", "conflict"]
    assert not (await ana.start(policy, Policy(), id="elsewhere")).duplicate
    await sim.check()


async def test_runs_can_start_each_other_for_longer_than_children_can_nest(simulation):
    @workflow
    async def player(step: Step) -> int:
        count = await step.wait_for_signal("ball", output=int)
        if count < 40:
            await step.signal("return", player, f"side {count % 2}", "ball", count + 1, start={})
        return count

    sim = simulation(App(workflows=[player]))
    await sim.client().get_run(player, "side 0").signal("ball", 1, start={})
    await sim.check()

    assert await sim.client().get_run(player, "side 1").result() == 40

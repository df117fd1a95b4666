"""`continue_as_new`: what a run keeps, what it leaves behind, and what loading it costs."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from lives.entities import Policy, policy_of
from perdure import ActionFailed, Agent, App, Context, Limit, RunFailed, Step, action, workflow
from perdure.testing import ScriptedModel, crash_everywhere
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.ports import SINCE_HEADER
from perdure_shared.store import repository
from perdure_shared.store.repository import Repository
from perdure_workflow.run import Run
from perdure_workflow.status import status_of
from rig.services import Tampered
from rig.waiting import refused, until

policy = policy_of(every=2)


async def pay(run, *amounts):
    for amount in amounts:
        await run.signal("premium", amount)


async def test_it_keeps_its_id_its_unread_signals_and_whoever_waits(simulation):
    @workflow
    async def parent(step: Step) -> list[int]:
        return await step.child("policy", policy, Policy())

    sim = simulation(App(workflows=[policy, parent]))
    waiting = await sim.client().start(parent, metadata={"n": 1})
    (child,) = await sim.client().runs(policy)
    run = sim.client().get_run(policy, child.id)
    await run.pause()
    await pay(run, 1, 2, 3, 4, 5)
    await run.resume()

    status = await run.status()
    assert (status.generation, status.status, status.state) == (3, "waiting", {"paid": [1, 2, 3, 4, 5]})
    assert (await waiting.status()).status == "waiting"
    await pay(run, 0)
    assert await waiting.result() == await run.result() == [1, 2, 3, 4, 5]
    await sim.check()


async def test_a_crash_at_any_point_loses_and_repeats_no_signal():
    async def scenario(sim):
        run = sim.client().get_run(policy, "p-7")
        for amount in (1, 2, 3, 0):
            await run.signal("premium", amount, start=Policy())
        assert await run.result() == [1, 2, 3]

    assert await crash_everywhere(App(workflows=[policy]), scenario) > 30


async def test_the_same_act_in_the_next_generation_is_another_effect_and_a_restart_repeats_none(simulation):
    paid = []

    @action
    async def collect(amount: int, ctx: Context) -> None:
        paid.append(ctx.idempotency_key)

    @workflow
    async def monthly(step: Step, month: int) -> None:
        await step.act("collect", collect, 10)
        await step.wait_for_signal("next")
        await step.continue_as_new(month + 1)

    sim = simulation(App(workflows=[monthly], actions=[collect]))
    run = await sim.client().start(monthly, 1)
    for month in (1, 2, 3):
        await run.restart()
        await sim.restart("workflow")
        assert len(paid) == len(set(paid)) == month
        await run.signal("next")
    await sim.check()


@pytest.mark.parametrize("differs_in", ["its input", "its step"])
async def test_a_child_that_has_continued_does_not_pay_again_when_its_parent_is_restarted(simulation, differs_in):
    paid = []

    @action
    async def collect(claim: str) -> None:
        paid.append(claim)

    def app(name):
        @workflow
        async def child(step: Step, order: dict) -> None:
            with suppress(ActionFailed):
                await step.act(name, collect, f"month {order['month']}")
            if order["month"] < 3:
                await step.continue_as_new(order | {"month": order["month"] + 1})

        @workflow
        async def parent(step: Step) -> None:
            await step.child(
                "child", child, {"month": 1, "id": str(await step.uuid()) if differs_in == "its input" else ""}
            )

        return App(workflows=[child, parent], actions=[collect])

    sim = simulation(app("pay"))
    run = await sim.client().start("parent")
    await sim.restart("workflow", app("renamed" if differs_in == "its step" else "pay"))
    await run.restart()

    await run.result()
    assert paid == ["month 1", "month 2", "month 3"]


@pytest.mark.parametrize(
    ("at_first", "then", "pays_through"),
    [
        *(({3}, {1}, it) for it in ("itself", "a child")),
        *(({1}, {3}, it) for it in ("itself", "a child")),
        *(({2, 3}, {1, 2}, it) for it in ("itself", "a child")),
        ({2}, {1, 2, 4}, "itself"),
    ],
)
async def test_a_restarted_child_takes_over_each_call_once_in_whichever_generation(
    simulation, at_first, then, pays_through
):
    paid, due = [], at_first

    @action
    async def pay(invoice: str) -> None:
        paid.append(invoice)

    @workflow
    async def payment(step: Step) -> None:
        await step.act("pay", pay, "INV-1")

    @workflow
    async def child(step: Step, day: int) -> None:
        if await step.do("look", lambda: day in due):
            await (payment.fn(step) if pays_through == "itself" else step.child("payment", payment))
        if day < 4:
            await step.continue_as_new(day + 1)

    @workflow
    async def parent(step: Step) -> None:
        await step.child("child", child, 1)

    sim = simulation(App(workflows=[payment, child, parent], actions=[pay]))
    run = await sim.client().start(parent)
    due = then
    await run.restart()

    await run.result()
    assert len(paid) == max(len(at_first), len(then))
    await sim.check()


@pytest.mark.parametrize(
    ("at_first", "then", "expected"),
    [("123", "1x345", "12345"), ("-B-", "AAB", "BA"), ("AB-", "-BA", "AB"), ("A--", "-BA", "A")],
)
@pytest.mark.parametrize("continues", [False, True])
async def test_a_restarted_child_that_continues_pays_as_one_long_loop_would(
    simulation, at_first, then, expected, continues
):
    """A letter is a month's invoice. One that takes the place of another that was paid is a conflict."""
    paid, invoices = [], at_first

    @action
    async def pay(invoice: str) -> None:
        paid.append(invoice)

    @workflow
    async def child(step: Step, month: int) -> None:
        while due := await step.do("look", lambda month=month: invoices[month : month + 1]):
            if due != "-":
                with suppress(ActionFailed):
                    await step.act("pay", pay, due)
            month += 1
            if continues:
                await step.continue_as_new(month)

    @workflow
    async def parent(step: Step) -> None:
        await step.child("child", child, 0)

    sim = simulation(App(workflows=[child, parent], actions=[pay]))
    run = await sim.client().start(parent)
    invoices = then
    await run.restart()

    await run.result()
    assert "".join(paid) == expected
    await sim.check()


async def test_an_old_call_that_came_to_nothing_after_its_child_continued_is_not_taken_over(simulation):
    paid, outages = [], [ConnectionError()]

    @action
    async def pay(invoice: str) -> None:
        if outages:
            raise outages.pop()
        paid.append(invoice)

    @workflow
    async def child(step: Step) -> None:
        first, _ = await step.race(paid=step.act("pay", pay, "INV-1"), late=step.sleep("patience", "1h"))
        if first == "late":
            await step.wait_for_signal("again")
            await step.continue_as_new()

    @workflow
    async def parent(step: Step) -> None:
        await step.child("child", child)

    sim = simulation(App(workflows=[child, parent], actions=[pay]))
    run = await sim.client().start(parent)
    await sim.advance("2h")
    (old,) = await sim.client().runs(name="child")
    await sim.client().get_run(child, old.id).signal("again")
    (doubt,) = await sim.client().in_doubt()
    await sim.client().settle(doubt, happened=False)
    await run.restart()

    await run.result()
    assert paid == ["INV-1"]


async def test_it_may_continue_while_a_calls_check_is_running(simulation):
    @action
    async def pay() -> None:
        raise AssertionError("it was abandoned")

    @pay.check
    async def slowly(input) -> None:
        await asyncio.sleep(3)

    @workflow
    async def entity(step: Step, is_first: bool) -> None:
        if is_first:
            paying = asyncio.ensure_future(step.act("pay", pay))
            await step.sleep("a moment", 1)
            assert not paying.done()
            await step.continue_as_new(False)

    sim = simulation(App(workflows=[entity], actions=[pay]))
    await (await sim.client().start(entity, True)).result()

    assert "taken_over" not in sim.trace
    await sim.check()


async def test_a_late_result_of_an_earlier_generations_call_leaves_the_run_loadable(simulation, monkeypatch):
    monkeypatch.setattr(repository, "_WORTH_SKIPPING", 0)

    @action(timeout=5)
    async def post() -> None:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(100)
        await asyncio.sleep(100)

    @workflow(limit=Limit("one", at_once=1))
    async def sender(step: Step, posts: bool) -> None:
        if posts:
            await step.act("post", post)
        await step.wait_for_signal("end")

    sim = simulation(App(workflows=[sender], actions=[post]))
    client = sim.client()
    run = await client.start(sender, True)
    await sim.advance(10)
    other = await client.start(sender, False)
    await run.cancel()
    await run.signal("begin", start=False)
    await client.settle((await run.status()).in_doubt[0], happened=False)
    await other.signal("end")
    await sim.advance(300)
    assert "late_result" in sim.trace and "restated" in sim.trace

    await sim.restart("workflow")
    await run.signal("end")
    await run.result()


async def test_open_steps_are_abandoned_none_is_undone_and_no_except_can_go_on(simulation):
    seen = []

    @workflow
    async def idle(step: Step) -> None:
        await step.sleep("long", "1 day")

    @workflow
    async def hasty(step: Step, is_first: bool) -> str:
        if not is_first:
            return "second"
        await step.do("hold", lambda: None, undo=lambda: seen.append("undone"))
        asking = asyncio.gather(step.child("idle", idle), step.wait_for_approval("review"))
        await step.sleep("a moment", 1)
        try:
            await step.continue_as_new(False)
        except BaseException:
            await step.do("went on", seen.append, "went on")
        return str(asking)

    sim = simulation(App(workflows=[idle, hasty]))

    assert await (await sim.client().start(hasty, True)).result() == "second" and not seen
    assert [it.status for it in await sim.client().runs(idle)] == ["cancelled"] and not await sim.client().approvals()
    await sim.check()


async def test_a_call_that_is_in_doubt_is_followed_through_later_generations(simulation):
    @action
    async def post() -> None:
        raise ConnectionResetError

    @workflow
    async def sender(step: Step, number: int) -> None:
        if number == 1:
            await step.race(step.act("post", post), step.sleep("enough", 5))
        await step.wait_for_signal("next")
        await step.continue_as_new(number + 1)

    sim = simulation(App(workflows=[sender], actions=[post]))
    run = await sim.client().start(sender, 1)
    await sim.advance(10)
    for _ in range(2):
        await run.signal("next")
    await sim.restart("workflow")
    status = await run.status()
    assert status.generation == 3 and "restated" not in sim.trace

    await sim.client().settle(status.in_doubt[0], happened=True)
    await run.signal("next")
    assert not (await run.status()).in_doubt and "restated" in sim.trace
    await sim.check()


async def test_it_keeps_its_place_under_its_limit_and_gives_back_those_of_its_steps(simulation):
    vendor = Limit("vendor", at_once=1)

    @workflow(limit=Limit("one", at_once=1))
    async def alone(step: Step, left: int) -> None:
        await step.wait_for_signal("next")
        await step.do("call", lambda: None, limit=vendor)
        if left:
            await step.continue_as_new(left - 1)

    sim = simulation(App(workflows=[alone]))
    first, second = [await sim.client().start(alone, left) for left in (30, 0)]
    for _ in range(30):
        await first.signal("next")
    await sim.restart("workflow")
    assert (await second.status()).status == "queued" and sim.trace.count("restated") >= 10

    await first.signal("next")
    assert (await second.status()).status == "waiting"
    await sim.check()


async def test_reports_reach_the_origin_in_order_through_generations(simulation):
    agent = Agent("front", model=ScriptedModel(["Hi"]))
    sim = simulation(App(workflows=[policy], agents=[agent]))
    conversation = sim.client().conversation(agent, "c")
    run = await sim.client().start(policy, Policy(), origin=conversation)
    await sim.crash("agent")
    await pay(run, 1, 2, 3, 4, 5)
    await sim.restart("agent")

    await sim.check()
    assert await conversation.state() == {"paid": [1, 2, 3, 4, 5]} and sim.trace.count("report_received") == 5


async def test_an_approval_binds_a_restart_of_a_later_generation(simulation):
    @workflow
    async def payout(step: Step, is_approved: bool) -> None:
        if not is_approved:
            await step.wait_for_approval("pay")
            await step.continue_as_new(True)
        await step.do("pay", lambda: None)

    sim = simulation(App(workflows=[payout], scopes={"max": {"perdure:approve", "perdure:operate"}}))
    run = await sim.client("bob").start(payout, False)
    await sim.client("max").approve((await run.status()).approvals[0])

    await refused(run.restart(), "forbidden", "could not have given")
    await sim.client("max").get_run(payout, run.id).restart()
    await sim.check()


@pytest.mark.parametrize(("next_input", "says"), [("many", "input"), (1, "continued 5 times with no step")])
async def test_a_bad_input_or_an_endless_loop_errors_the_run(simulation, monkeypatch, next_input, says):
    monkeypatch.setattr(limits, "EMPTY_GENERATIONS", 5)

    @workflow
    async def looping(step: Step, number: int) -> None:
        await step.continue_as_new(next_input)

    run = await simulation(App(workflows=[looping])).client().start(looping, 0)
    with pytest.raises(RunFailed, match=says):
        await run.result()


async def test_a_backlog_of_signals_is_not_written_again_by_every_generation(simulation):
    each = policy_of(every=1)
    sim = simulation(App(workflows=[each]))
    run = await sim.client().start(each, Policy())
    await run.pause()
    for _ in range(40):
        await run.signal("other", "x" * 2_000)
    await pay(run, *range(1, 31))
    await run.resume()

    assert (await run.status()).generation == 31 and sim.trace.count("restated") <= 2
    await sim.check()


async def aged(rig, premiums):
    """A policy with that history, and a service that has not seen it."""
    long_lived = policy_of(every=10)
    client = await rig.serve(long_lived, services=["workflow"])
    await client.start(long_lived, Policy(), id="p")
    receipts = []
    for number in range(1, premiums + 1):
        body = {"id": "p", "name": "premium", "payload": number, "idempotency_key": f"k{number}"}
        receipts.append((body, await rig.bare.command("workflow.policy.signal", body, request_id=f"r{number}")))
    run = client.get_run(long_lived, "p")
    await until(lambda: has_read(run, premiums))
    await rig.deploy(long_lived)
    return run, receipts


async def has_read(run, count):
    status = await run.status()
    return status.status == "waiting" and len(status.state.get("paid", ())) == count


async def test_loading_reads_only_the_latest_generation_and_still_knows_what_came_before(rig):
    run, receipts = await aged(rig, 63)
    read = []

    async def counting(real, *args):
        async for record in real(*args):
            read.append(record)
            yield record

    world = await rig.world()
    repository = Repository(replace(world, log=Tampered(world.log, read=counting)), Run)
    with repository.open(address := Address("workflow", "policy", "p")) as cached:
        await repository.refresh(cached)
    assert len(read) < 25 and cached.aggregate.commits > 150
    assert status_of(cached.aggregate, 100) == status_of(await repository.read_afresh(address), 100)

    body, receipt = receipts[0]
    assert await rig.bare.command("workflow.policy.signal", body, request_id="r1") == receipt
    assert (await rig.bare.command("workflow.policy.signal", body))["duplicate"]
    for request_id in ("r1", None):
        again = await rig.bare.command("workflow.policy.signal", body | {"payload": 2}, request_id=request_id)
        assert again["error"]["code"] == "conflict"
    await run.signal("premium", 0)
    assert await run.result() == list(range(1, 64))


async def test_a_signal_that_is_relayed_again_long_after_is_found_in_the_old_generations(rig, monkeypatch):
    monkeypatch.setattr(limits, "CARRIED_RECEIPTS", 3)
    long_lived = policy_of(every=10)
    client = await rig.serve(long_lived, services=["workflow"])
    run = await client.start(long_lived, Policy(), id="p")
    subject, first_sent = f"{rig.namespace}.cmd._notifier.workflow.policy.signal", datetime.now(UTC)
    relayed = b'{"request_id": "once", "id": "p", "name": "premium", "payload": 99}'
    await rig.bare.js.publish(subject, relayed)
    await until(lambda: has_read(run, 1))
    for count in range(2, 46):
        await run.signal("premium", 1)
        await until(lambda count=count: has_read(run, count))
    await rig.deploy(long_lived)

    await rig.bare.js.publish(subject, relayed, headers={SINCE_HEADER: first_sent.isoformat()})
    await rig.bare.drained()

    await run.signal("premium", 0)
    assert (await run.result()).count(99) == 1

"""`step.act` with restarts, cancels, pauses, races and compensations."""

import asyncio

import pytest

from acts.conftest import Payout, Receipt, error_of
from perdure import ActionFailed, Step, workflow

ONCE_PER = [{}, {"once_per": lambda it: it.claim}]


@pytest.mark.parametrize("options", ONCE_PER)
@pytest.mark.parametrize("from_step", [None, "pay"])
async def test_a_restart_gets_the_result_and_asks_nobody_again(office, options, from_step):
    office.action(approval=True, **options)
    office.open()
    run = await office.start()
    await office.max.approve((await run.status()).approvals[0])
    await run.restart(from_step=from_step)

    assert await run.result() == {"number": 1}
    assert len(office.payments) == 1


@pytest.mark.parametrize("options", ONCE_PER)
async def test_a_restart_in_the_middle_of_the_effect_waits_for_it(office, options):
    office.action(**options)
    office.seconds = 20
    office.open()
    run = await office.start()
    await run.restart()

    assert await run.result() == {"number": 1}
    assert len(office.payments) == 1


async def test_a_restart_withdraws_the_approval_and_asks_afresh(office):
    office.action(approval=True)
    office.open()
    run = await office.start()
    (first,) = (await run.status()).approvals
    await run.restart()
    (second,) = (await run.status()).approvals
    await office.max.approve(second)

    assert first.id != second.id
    assert await run.result() == {"number": 1}


@pytest.mark.parametrize("options", ONCE_PER)
async def test_a_restart_after_a_deploy_that_renames_the_step_and_changes_the_key(office, options):
    async def renamed(step: Step, payout: Payout) -> Receipt:
        return await step.act("pay the claim", office.pay, payout)

    office.action()
    office.open()
    run = await office.start()
    office.action(**options)
    await office.deploy(renamed)
    await run.restart()

    assert await run.result() == {"number": 1}
    assert len(office.payments) == 1


async def test_a_restart_with_other_input_at_the_same_step_is_a_conflict(office):
    async def code(step: Step, payout: Payout) -> Receipt:
        return await step.act("pay", office.pay, Payout(claim=str(await step.uuid())))

    office.action()
    office.open(code)
    run = await office.start()
    await run.restart()

    assert await error_of(run) == ("ActionFailed", "conflict")
    assert len(office.payments) == 1


async def test_a_restart_of_a_loop_in_another_order_pays_only_what_is_new(office):
    claims = ["A", "B", "B"]

    async def code(step: Step, payout: Payout) -> None:
        for claim in await step.do("list", lambda: claims):
            await step.act("pay", office.pay, Payout(claim=claim))

    office.action()
    office.open(code)
    run = await office.start()
    claims[:] = ["B", "B", "A", "C"]
    await run.restart()
    await run.result()

    assert [claim for claim, _ in office.payments] == ["A", "B", "B", "C"]


async def test_a_restart_of_a_parent_does_not_repeat_a_grandchilds_action(office):
    @workflow
    async def grandchild(step: Step) -> Receipt:
        return await step.act("pay", office.pay, Payout())

    @workflow
    async def child(step: Step) -> Receipt:
        return await step.child("down", grandchild)

    async def code(step: Step, payout: Payout) -> list[Receipt]:
        return [await step.child("down", child) for _ in range(2)]

    office.action()
    office.open(code, workflows=[child, grandchild])
    run = await office.start()
    await run.result()
    await run.restart()

    assert await run.result() == [{"number": 1}, {"number": 2}]
    assert len(office.payments) == 2


async def test_a_restart_tries_again_what_did_not_happen(office):
    office.action()
    office.then_raises = ActionFailed("declined")
    office.open()
    run = await office.start()
    office.then_raises = None
    await run.restart()

    assert await run.result() == {"number": 2}


async def test_a_cancel_withdraws_the_approval(office):
    office.action(approval=True)
    office.open()
    run = await office.start()
    await run.cancel()

    assert (await run.status()).status == "cancelled"
    assert not await office.ops.approvals() and not office.payments


async def test_a_cancelled_run_follows_a_begun_action_through_a_doubt(office):
    office.action(lock=lambda it: it.claim)
    office.seconds, office.then_raises = 20, ConnectionResetError()
    office.open()
    run, waiter = await office.start(), await office.start()
    await run.cancel()
    await office.sim.advance(25)
    status = await run.status()
    office.then_raises = None

    assert (status.status, status.steps[0].status) == ("cancelled", "abandoned")
    assert (await waiter.status()).waiting_for == ["pay waits for another attempt that holds its lock"]
    await office.ops.settle(status.in_doubt[0], happened=True, result=Receipt(number=1))
    assert (await run.status()).steps[0].status == "completed"
    assert await waiter.result() == {"number": 2}


async def test_a_run_that_is_cancelled_while_it_waits_for_the_lock_never_pays(office):
    office.action(lock=lambda it: it.claim)
    office.seconds = 20
    office.open()
    first, second = await office.start(), await office.start(amount=20)
    await second.cancel()
    await first.result()
    await office.sim.advance(60)

    assert office.payments == [("C-1", 10)]


def undoable(office, order=None):
    async def code(step: Step, payout: Payout) -> None:
        if order is not None:
            await step.do("reserve", int, undo=lambda: order.append(len(office.undone)))
        await step.act("pay", office.pay, payout, undo=office.undo)
        await step.wait_for_signal("shipped")

    return code


async def test_a_cancel_waits_for_the_outcome_and_then_undoes_latest_first(office):
    order = []
    office.action()
    office.seconds = 20
    office.open(undoable(office, order))
    run = await office.start()
    await run.cancel()

    assert (await run.status()).status == "running" and not order
    await office.sim.advance(25)
    assert (await run.status()).status == "cancelled"
    assert office.undone == [Receipt(number=1)] and order == [1]


async def test_what_did_not_happen_is_not_undone(office):
    office.action()
    office.seconds, office.then_raises = 20, ActionFailed("declined")
    office.open(undoable(office))
    run = await office.start()
    await run.cancel()
    await office.sim.advance(25)

    assert (await run.status()).status == "cancelled" and not office.undone


async def test_a_run_does_not_undo_what_another_has_paid(office):
    office.action(once_per=lambda it: it.claim)
    office.open(undoable(office))
    payer, repeater = await office.start(), await office.start()
    await repeater.cancel()

    assert (await repeater.status()).status == "cancelled" and not office.undone
    await payer.restart()
    await payer.cancel()
    assert len(office.undone) == 1


@pytest.mark.parametrize("options", ONCE_PER)
async def test_what_was_undone_is_neither_repeated_nor_passed_off_as_done(office, options):
    office.action(**options)
    office.open(undoable(office))
    run = await office.start()
    await run.cancel()
    await run.restart()

    assert await error_of(run) == ("ActionFailed", "conflict")
    assert len(office.payments) == len(office.undone) == 1


async def test_an_action_that_loses_a_race_is_followed_and_can_still_be_undone(office):
    async def code(step: Step, payout: Payout) -> None:
        await step.race(step.act("pay", office.pay, payout, undo=office.undo), step.sleep("enough", 5))
        await step.wait_for_signal("shipped")

    office.action()
    office.seconds = 20
    office.open(code)
    run = await office.start()
    await office.sim.advance(30)
    await office.sim.crash("workflow")
    await office.sim.restart("workflow")
    await run.cancel()
    await office.sim.advance(30)

    assert office.undone == [Receipt(number=1)]


async def test_a_paused_run_begins_no_action_though_it_is_approved(office):
    office.action(approval=True)
    office.open()
    run = await office.start()
    await run.pause()
    await office.max.approve((await run.status()).approvals[0])
    await office.sim.advance("1h")

    assert not office.payments
    await run.resume()
    assert await run.result() == {"number": 1}


async def test_many_at_once_beside_a_busy_loop(office):
    async def code(step: Step, payout: Payout) -> int:
        paying = asyncio.gather(*(step.act("pay", office.pay, Payout(amount=it), key=it) for it in range(50)))
        while not paying.done():
            await step.do("poll", int)
        return len(paying.result())

    office.action()
    office.open(code)

    assert await (await office.start()).result() == 50
    assert sorted(amount for _, amount in office.payments) == list(range(50))

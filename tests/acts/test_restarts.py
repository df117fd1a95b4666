"""A restart finds what was paid before it: in loops, after retries and deploys, and in children."""

import asyncio
from contextlib import suppress

import pytest

from acts.conftest import Payout, Receipt, error_of
from perdure import ActionFailed, Step, StepFailed, action, workflow


def claims_paid(office):
    return [claim for claim, _ in office.payments]


def paying_each(office, claims, *, in_children):
    """It goes on past a claim that fails."""

    @workflow
    async def pay_one(step: Step, claim: str) -> Receipt:
        return await step.act("pay", office.pay, Payout(claim=claim))

    async def code(step: Step, payout: Payout) -> list[int | str]:
        results = []
        for claim in await step.do("list", lambda: claims):
            try:
                paying = (
                    step.child("pay", pay_one, claim)
                    if in_children
                    else step.act("pay", office.pay, Payout(claim=claim))
                )
                results.append((await paying).number)
            except (ActionFailed, StepFailed) as error:
                results.append(error.code)
        return results

    office.action()
    office.open(code, workflows=[pay_one])


@pytest.mark.parametrize("in_children", [False, True])
@pytest.mark.parametrize(
    ("then", "results", "paid"),
    [("BA", [2, 1], "AB"), ("CAB", ["conflict", 1, 2], "AB"), ("BBA", [2, 3, 1], "ABB"), ("BCA", [2, 3, 1], "ABC")],
)
async def test_a_list_that_has_changed(office, in_children, then, results, paid):
    if in_children and then == "BBA":  # a sibling's very payment is not made again on a guess
        results, paid = [2, "conflict", 1], "AB"
    claims = list("AB")
    paying_each(office, claims, in_children=in_children)
    run = await office.start()
    await run.result()
    claims[:] = then

    for _ in range(2):
        await run.restart()
        assert await run.result() == results
        assert claims_paid(office) == list(paid)


@pytest.mark.parametrize("loop_is_in", ["child", "parent"])
async def test_a_childs_payment_that_took_two_tries(office, loop_is_in):
    declines = [ActionFailed("declined")]

    @office.action().check
    def decline_once(payout):
        if declines:
            raise declines.pop()

    @workflow
    async def child(step: Step) -> Receipt:
        if loop_is_in == "child":
            with suppress(ActionFailed):
                return await step.act("pay", office.pay, Payout())
        return await step.act("pay", office.pay, Payout())

    async def code(step: Step, payout: Payout) -> Receipt:
        with suppress(StepFailed):
            return await step.child("child", child)
        return await step.child("child", child)

    office.open(code, workflows=[child])
    run = await office.start()
    await run.result()
    await run.restart()

    assert await run.result() == {"number": 1}
    assert len(office.payments) == 1


def with_a_child(office, *, wait_in):
    @workflow
    async def child(step: Step) -> Receipt:
        receipt = await step.act("pay", office.pay, Payout(), undo=slow_undo)
        if wait_in == "child":
            await step.wait_for_signal("go")
        elif office.fails:
            raise ValueError("out of stock")
        return receipt

    async def slow_undo(receipt: Receipt) -> None:
        await asyncio.sleep(30)
        office.undo(receipt)

    async def code(step: Step, payout: Payout) -> Receipt:
        return await step.child("child", child)

    office.fails = False
    return code, [child]


async def test_a_new_child_waits_for_the_old_one_to_undo_and_is_not_given_that_receipt(office):
    office.action()
    code, children = with_a_child(office, wait_in="child")
    office.open(code, workflows=children)
    run = await office.start()
    await run.restart()
    await office.sim.advance("2 min")

    assert (await error_of(run))[1] == "conflict"
    assert len(office.payments) == len(office.undone) == 1


async def test_a_new_child_undoes_what_the_old_one_paid_also_after_a_deploy_adds_a_key(office):
    office.action()
    code, children = with_a_child(office, wait_in="nothing")
    office.open(code, workflows=children)
    run = await office.start()
    office.action(once_per=lambda it: it.claim)
    await office.deploy(code, workflows=children)
    office.fails = True
    await run.restart()
    await office.sim.advance("2 min")

    assert len(office.payments) == len(office.undone) == 1


async def test_a_deploy_that_adds_a_field_and_renames_the_step(office):
    class Wider(Payout):
        note: str = ""

    async def renamed(step: Step, payout: Payout) -> Receipt:
        return await step.act("pay it", office.pay, Wider())

    office.action()
    office.open()
    run = await office.start()

    @action(name="pay")
    def pay(payout: Wider) -> Receipt:
        office.payments.append("again")

    office.pay = pay
    await office.deploy(renamed)
    await run.restart()

    assert await run.result() == {"number": 1}
    assert len(office.payments) == 1


async def test_a_check_that_refuses_what_is_paid_does_not_refuse_the_runs_own_payment(office):
    office.action().check(lambda payout: not office.payments)
    office.open()
    run = await office.start()
    await run.restart()

    assert await run.result() == {"number": 1}


@pytest.mark.parametrize("failures", [["", "before"], ["before", "after"]])
async def test_a_parent_that_retries_its_child_pays_once_wherever_the_children_fail(office, failures):
    failures = [*failures]

    @workflow
    async def child(step: Step) -> None:
        fails = await step.do("luck", lambda: failures.pop(0) if failures else "")
        assert fails != "before"
        await step.act("pay", office.pay, Payout())
        assert fails != "after"

    async def code(step: Step, payout: Payout) -> None:
        for _ in range(2):
            with suppress(StepFailed):
                return await step.child("child", child)

    office.action()
    office.open(code, workflows=[child])
    run = await office.start()
    await run.result()
    await run.restart()
    await run.result()

    assert len(office.payments) == 1 and not failures


async def test_batches_that_shift_between_children(office):
    claims = list("ABCD")

    @workflow
    async def batch(step: Step, some: list[str]) -> None:
        for claim in some:
            with suppress(ActionFailed):
                await step.act("pay", office.pay, Payout(claim=claim), key=claim)

    async def code(step: Step, payout: Payout) -> None:
        listed = await step.do("list", lambda: claims)
        for start in range(0, len(listed), 2):
            await step.child("batch", batch, listed[start : start + 2])

    office.action()
    office.open(code, workflows=[batch])
    run = await office.start()
    await run.result()
    claims[:] = "BCDE"
    await run.restart()
    await run.result()

    assert claims_paid(office) == list("ABCDE")


async def test_a_new_sibling_is_not_given_anothers_payment_to_undo(office):
    orders = ["A"]

    @workflow
    async def order(step: Step, name: str) -> None:
        await step.act("deposit", office.pay, Payout(), undo=office.undo)
        assert name == "A"

    async def code(step: Step, payout: Payout) -> None:
        for name in await step.do("list", lambda: orders):
            with suppress(StepFailed):
                await step.child("order", order, name)

    office.action()
    office.open(code, workflows=[order])
    run = await office.start()
    orders[:] = "CA"
    await run.restart()
    await run.result()

    assert len(office.payments) == 1 and not office.undone


async def test_a_child_that_calls_no_action_waits_for_no_predecessor(office):
    waits = []

    @workflow
    async def grandchild(step: Step) -> None: ...

    @workflow
    async def child(step: Step) -> None:
        if await step.do("must wait", lambda: bool(waits and waits.pop())):
            await step.wait_for_signal("never")
        await step.child("down", grandchild)

    async def code(step: Step, payout: Payout) -> None:
        await step.child("down", child)

    office.action()
    office.open(code, workflows=[child, grandchild])
    run = await office.start()
    waits.append(True)
    await office.ana.get_run(child, (await office.ana.runs(child))[0].id).restart()
    await run.restart()

    assert (await run.status()).status == "completed"

"""All that holds for an agent's action holds for `step.act`."""

from decimal import Decimal
from functools import partial

import pytest

from acts.conftest import Payout, Receipt, error_of
from perdure import ActionFailed, Agent, App, ApprovalRejected, Context, PerdureError, Step, action, workflow
from perdure.testing import ScriptedModel, tool_call


async def test_an_app_with_no_agents_pays_and_gets_a_typed_result(office):
    async def code(step: Step, payout: Payout) -> int:
        return (await step.act("pay", office.pay, payout)).number

    office.action()
    office.open(code)

    assert await (await office.start()).result() == 1
    assert office.payments == [("C-1", 10)]


async def test_it_needs_the_scopes_of_the_runs_owner(office):
    office.action()
    run = await office.open().client("bob").start("claim", Payout())

    assert await error_of(run) == ("ActionFailed", "forbidden")
    assert not office.payments


async def test_a_scope_that_is_lost_before_the_approval_stops_it(office):
    office.action(approval=True)
    office.open()
    run = await office.start()
    office.scopes["ana"] = set()
    await office.max.approve((await run.status()).approvals[0])

    assert await error_of(run) == ("ActionFailed", "forbidden")
    assert not office.payments


async def test_an_approval_shows_the_input_and_only_another_may_give_it(office):
    office.action(approval=lambda it: it.amount > 100, summary=lambda it: f"Pay {it.amount}")
    office.scopes["ana"] = {"pay", "perdure:approve"}
    office.open()
    run = await office.start(amount=500)
    status = await run.status()
    (approval,) = status.approvals

    assert (approval.action, approval.summary, approval.input["amount"]) == ("pay", "Pay 500", 500)
    assert (status.status, status.waiting_for) == ("waiting", ["pay waits for approval"])
    assert [it.id for it in await office.ops.approvals()] == [approval.id]
    with pytest.raises(PerdureError, match="cannot also decide"):
        await office.ana.approve(approval)
    assert not office.payments
    await office.max.approve(approval)
    assert await run.result() == {"number": 1}


async def test_a_rejection_is_raised_with_who_and_why(office):
    async def code(step: Step, payout: Payout) -> list:
        try:
            await step.act("pay", office.pay, payout)
        except ApprovalRejected as rejected:
            return [rejected.by, rejected.reason]

    office.action(approval=True)
    office.open(code)
    run = await office.start()
    await office.max.reject((await run.status()).approvals[0], "too much")

    assert await run.result() == ["max", "too much"]


async def test_an_approval_that_expires_is_a_timeout(office):
    office.action(approval=True, approval_timeout="1 day")
    office.open()
    run = await office.start()
    await office.sim.advance("25h")

    assert await error_of(run) == ("WaitTimeout", "timeout")
    assert not (await run.status()).approvals


async def test_what_is_paid_is_what_was_approved_whatever_a_deploy_passes(office):
    async def more(step: Step, payout: Payout) -> Receipt:
        return await step.act("pay", office.pay, Payout(amount=10_000))

    office.action(approval=True)
    office.open()
    run = await office.start()
    await office.deploy(more)
    await office.max.approve((await run.status()).approvals[0])
    await run.result()

    assert office.payments == [("C-1", 10)]


async def test_a_deploy_that_calls_another_action_there_stalls_and_pays_nothing(office):
    other = action(name="other")(lambda: None)

    async def changed(step: Step, payout: Payout) -> None:
        await step.act("pay", other)

    office.action(approval=True)
    office.open()
    run = await office.start()
    await office.deploy(changed)
    await office.max.approve((await run.status()).approvals[0])

    assert "called pay, and the code now calls other" in (await run.status()).error.message
    assert not office.payments
    await office.deploy()
    await run.resume()
    assert await run.result() == {"number": 1}


async def test_a_check_under_the_lock_sees_what_other_runs_have_settled(office):
    @office.action(lock=lambda it: it.claim).check
    def within_100(payout: Payout, ctx: Context):
        if payout.amount + sum(it.input.amount for it in ctx.settled) > 100:
            raise ActionFailed("too much")

    office.seconds = 5
    office.open()
    runs = [await office.start(amount=40) for _ in range(4)]
    await office.sim.advance(60)

    assert len(office.payments) == 2
    assert sorted(it.error.code for it in [await run.status() for run in runs] if it.error) == ["refused"] * 2


async def test_a_workflow_and_an_agent_share_one_ledger(office):
    pay = office.action(once_per=lambda it: it.claim)
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay", claim="C-1", amount=10), "Done."]), tools=[pay])
    office.open(agents=[clerk])
    turn = await office.ana.conversation(clerk).run_turn("Pay")

    assert len(turn.actions) == 1
    assert await (await office.start()).result() == {"number": 1}
    assert await error_of(await office.start(amount=11)) == ("ActionFailed", "conflict")
    assert len(office.payments) == 1


async def test_an_agents_own_action_takes_its_functions_arguments_and_the_same_key(simulation):
    paid = []
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay", order="A", amount="50.00"), "Done."]))

    @clerk.action(once_per=lambda it: it.order)
    def pay(order: str, ctx: Context, *, amount: Decimal, note: str = "") -> Decimal:
        paid.append(amount)
        return amount

    @workflow
    async def refund(step: Step) -> Decimal:
        return await step.act("pay", pay, "A", amount=Decimal(50))

    sim = simulation(App(agents=[clerk], workflows=[refund]))

    assert await (await sim.client().start(refund)).result() == Decimal(50)
    await (conversation := sim.client().conversation(clerk)).run_turn("Pay")
    assert (await conversation.history())[2].content[0]["content"] == "50"
    assert paid == [Decimal(50)]
    await sim.check()


async def test_a_doubt_is_listed_alerted_and_settled_by_a_person(office):
    office.action()
    office.then_raises = ConnectionResetError()
    office.open(channels={"ops": lambda notice: None}, alerts="ops")
    run = await office.start()
    (doubt,) = (await run.status()).in_doubt

    assert [it.id for it in await office.ops.in_doubt()] == [doubt.id]
    assert [it.command for it in office.sim.notices] == [f"perdure settle {doubt.id}"]
    with pytest.raises(PerdureError, match="perdure:operate"):
        await office.ana.settle(doubt, happened=True)
    await office.ops.settle(doubt, happened=True, result=Receipt(number=77))
    assert await run.result() == {"number": 77}
    assert len(office.payments) == 1 and not await office.ops.in_doubt()


async def test_a_doubt_that_did_not_happen_fails_the_step(office):
    office.action()
    office.then_raises = ConnectionResetError()
    office.open()
    run = await office.start()
    await office.ops.settle((await run.status()).in_doubt[0], happened=False)

    assert await error_of(run) == ("ActionFailed", "action_failed")


async def test_a_crash_in_the_effect_is_reconciled(office):
    @office.action().reconcile
    def find(payout: Payout):
        return Receipt(number=5)

    office.seconds = 20
    office.open()
    run = await office.start()
    await office.sim.crash("workflow")
    await office.sim.restart("workflow")

    assert await run.result() == {"number": 5}
    assert not office.payments


@pytest.mark.parametrize("args", [(), ("C-1",), ({"amount": "lots"},), (Payout(), 1)])
async def test_arguments_that_do_not_fit_do_nothing(office, args):
    async def code(step: Step, payout: Payout) -> None:
        await step.act("pay", office.pay, *args)

    office.action()
    office.open(code)

    assert await error_of(await office.start()) == ("ActionFailed", "invalid_input")


async def test_an_action_that_the_app_lacks_says_where_to_list_it(office):
    async def code(step: Step, payout: Payout) -> None:
        await step.act("pay", action(name="stray")(lambda: office.payments.append("stray")))

    office.action()
    office.open(code)

    assert "add stray to App(actions=" in (await (await office.start()).status()).error.message
    assert not office.payments


@pytest.mark.parametrize(
    "mistake",
    [
        lambda step, pay: step.do("pay", pay, Payout()),
        lambda step, pay: step.do("pay", int, undo=pay),
        lambda step, pay: step.do("pay", partial(pay, Payout(), None)),
        lambda step, pay: step.do("pay", lambda: pay(Payout(), None)),
        lambda step, pay: pay(Payout(), None),
    ],
)
async def test_an_action_does_not_run_past_its_gate_by_mistake(office, mistake):
    async def code(step: Step, payout: Payout) -> None:
        await mistake(step, office.pay)

    office.action(approval=True)
    office.open(code)

    assert "call it with step.act" in (await (await office.start()).status()).error.message
    assert not office.payments


def test_an_app_holds_its_actions_to_the_rules_of_an_agents():
    one, other = (action(name="pay")(fn) for fn in (lambda: 1, lambda: 2))

    with pytest.raises(PerdureError, match="two actions are named 'pay'"):
        App(actions=[one], agents=[Agent("clerk", tools=[other])])
    with pytest.raises(PerdureError, match="needs scopes="):
        App(actions=[action(name="pay", permissions=["pay"])(lambda: 1)])
    with pytest.raises(PerdureError, match="not a function with @action"):
        App(actions=[print])


async def test_outside_perdure_it_is_the_plain_function(office):
    assert await office.action(approval=True)(Payout(), None) == Receipt(number=1)


async def test_a_laxer_twin_in_the_app_does_not_stand_in_for_the_action_that_is_called(office):
    strict = action(approval=True)(office.action().fn)

    async def code(step: Step, payout: Payout) -> None:
        await step.act("pay", strict, payout)

    office.open(code)

    assert await error_of(await office.start()) == ("ActionFailed", "unknown_tool")


async def test_a_keyword_that_the_step_and_the_action_both_have_is_refused(office):
    office.pay = action(name="pay")(lambda key="default": office.payments.append(key))

    async def code(step: Step, payout: Payout) -> None:
        await step.act("pay", office.pay, key="account 7")

    office.open(code)

    assert "by position" in (await (await office.start()).status()).error.message
    assert not office.payments

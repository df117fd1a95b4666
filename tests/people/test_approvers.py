"""`Approvers(n)`, with edits, and `Confirm()`."""

from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, model_validator

from people.claims import SCOPES, Desk
from perdure import App, Approvers, Confirm, PerdureError, RunFailed, Step, action, workflow
from perdure.testing import crash_everywhere
from rig.waiting import refused


@pytest.fixture
def desk():
    return Desk()


async def pending(handle):
    (approval,) = (await handle.status()).approvals
    return approval


@pytest.mark.parametrize("scopes", [SCOPES, None], ids=["with scopes", "without"])
async def test_it_takes_different_people_none_of_them_the_requester(simulation, desk, scopes):
    sim = simulation(desk.app(scopes=scopes))
    run = await sim.client("ana").start("claim", 5000)
    approval = await pending(run)

    for requester in (sim.client("ana"), sim.client("gateway", on_behalf_of="ana")):
        await refused(requester.approve(approval), "forbidden", "whoever asked")
    for the_same in (sim.client("kim"), sim.client("kim"), sim.client("gateway", on_behalf_of="kim")):
        await the_same.approve(approval)
    await refused(sim.client("kim", on_behalf_of="eve").approve(approval), "forbidden", "again for another")
    (listed,) = await sim.client("eve").approvals()
    assert listed == await pending(run) and (listed.approvers, listed.approved_by, desk.paid) == (2, ["kim"], [])

    await sim.client("gateway", on_behalf_of="eve").approve(approval)
    assert await run.result() == 5000
    assert (await sim.client("eve").approvals(status="approved"))[0].approved_by == ["kim", "eve"]
    await sim.check()


async def test_a_delegate_who_has_approved_for_another_is_not_the_second(simulation, desk):
    sim = simulation(desk.app())
    approval = await pending(await sim.client("ana").start("claim", 5000))
    await sim.client("kim", on_behalf_of="eve").approve(approval)

    await refused(sim.client("kim").approve(approval), "forbidden")


async def test_one_rejection_ends_it(simulation, desk):
    sim = simulation(desk.app())
    run = await sim.client("ana").start("claim", 5000)
    approval = await pending(run)
    await sim.client("max").approve(approval)
    await sim.client("eve").reject(approval, "too much")

    await refused(sim.client("kim").approve(approval), "conflict", "rejected by eve")
    with pytest.raises(RunFailed, match="too much"):
        await run.result()
    await sim.check()


async def test_an_edit_needs_the_others_again_and_a_crash_at_any_point_pays_it_once(desk):
    async def scenario(sim):
        desk.paid.clear()
        run = await sim.client("ana").start("claim", 5000)
        first = await pending(run)
        await sim.client("max").approve(first)
        await sim.client("eve").approve(first, changes={"amount": 4000})
        second = await pending(run)
        assert (second.input["amount"], second.approved_by, desk.paid) == (4000, ["eve"], [])
        await refused(sim.client("kim").approve(first), "conflict", f"eve changed amount, and it is now {second.id}")
        await sim.client("max").approve(second)
        await sim.heal()
        for doubt in (await run.status()).in_doubt:
            await sim.client("ops").settle(doubt, happened=bool(desk.paid), result=4000 if desk.paid else None)
        assert desk.paid == [4000] or ("doubted" in sim.trace and not desk.paid)

    assert await crash_everywhere(desk.app(), scenario) > 40


async def test_an_edit_is_keyed_afresh_and_a_restart_does_not_pay_the_old_amount(simulation, desk):
    sim = simulation(desk.app(Approvers(1, may_change=["amount"])))
    ana, max = sim.client("ana"), sim.client("max")
    run = await ana.start("claim", 5000)
    await max.approve(await pending(run), changes={"amount": 4000})
    await run.restart()

    assert await run.result() == await (await ana.start("claim", 4000)).result() == 4000 and desk.paid == [4000]
    assert await pending(await ana.start("claim", 5000)), "the old key is still free"
    await sim.check()


async def test_an_edit_that_is_not_allowed_or_not_valid_changes_nothing(simulation, desk):
    sim = simulation(desk.app())
    run, max = await sim.client("ana").start("claim", 5000), sim.client("max")
    approval = await pending(run)

    await refused(max.approve(approval, changes={"claim": "C-2"}), "forbidden", "'claim'.*only amount")
    await refused(max.approve(approval, changes={"amont": 1}), "forbidden", "'amont'")
    await refused(max.approve(approval, changes={"amount": -1}), "invalid", "changes.amount: ")
    await refused(sim.client("ana").approve(approval, changes={"amount": 9000}), "forbidden")
    assert await pending(run) == approval

    await max.approve(approval, changes={"amount": "5000", "claim": "C-1"})  # which is what it is
    assert (await pending(run)).id == approval.id
    await sim.client("eve").approve(approval)
    await refused(sim.client("kim").approve(approval, changes={"amount": 1}), "conflict", "already approved")


async def test_an_edit_is_checked_before_anyone_else_is_asked(simulation, desk):
    sim = simulation(desk.app())
    run = await sim.client("ana").start("claim", 5000)
    await sim.client("max").approve(await pending(run), changes={"amount": 1313})

    with pytest.raises(RunFailed, match="unlucky"):
        await run.result()
    await sim.check()


async def test_an_edit_never_makes_fewer_people_enough_and_may_call_for_others(simulation, desk):
    sim = simulation(desk.app())
    run = await sim.client("ana").start("claim", 5000)

    await sim.client("max").approve(await pending(run), changes={"amount": 10})
    lower = await pending(run)
    await sim.client("eve").approve(lower, changes={"amount": 90_000})
    higher = await pending(run)

    assert (lower.approvers, lower.confirm, lower.approved_by) == (2, False, ["max"])
    assert (higher.scope, higher.approved_by, desk.paid) == ("large", [], [])
    await sim.check()


async def test_an_edit_needs_the_new_inputs_scope_even_if_that_is_for_fewer_people(simulation, desk):
    sim = simulation(
        desk.app(lambda it: Approvers(1, scope="large") if it.amount > 9000 else Approvers(2, may_change=["amount"]))
    )
    run = await sim.client("ana").start("claim", 5000)
    await sim.client("max").approve(await pending(run), changes={"amount": 1_000_000})

    await refused(sim.client("eve").approve(approval := await pending(run)), "forbidden", "large")
    assert (approval.approvers, approval.approved_by, approval.may_change) == (2, [], [])


async def test_an_edit_can_be_repeated_and_a_deploy_can_forbid_the_next(simulation, desk):
    sim = simulation(desk.app())
    run = await sim.client("ana").start("claim", 5000)
    first = await pending(run)
    for _ in range(2):
        await sim.client("max").approve(first, changes={"amount": 4000})
    await refused(sim.client("eve").approve(first, changes={"amount": 4000}), "conflict")

    await sim.restart("workflow", desk.app(Approvers(2)))
    await refused(sim.client("eve").approve(await pending(run), changes={"amount": 3000}), "forbidden", "nothing")
    await sim.check()


class Card(BaseModel):
    number: str


class Wallet(BaseModel):
    number: str


class Transfer(BaseModel):
    amount: Decimal
    to: Card | Wallet
    at: datetime
    claim: str = Field("none", serialization_alias="claimId")
    account: str = Field("the default", exclude=True)


class LaterTransfer(Transfer):
    currency: str = "EUR"


@pytest.mark.parametrize("deployed", [Transfer, LaterTransfer])
async def test_an_edit_leaves_every_other_field_exactly_as_it_was(simulation, deployed):
    given = {"to": Wallet(number="1"), "at": datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))}
    given |= {"claim": "C-1", "account": "real"}
    sent = []

    def app(model):
        @action(approval=Approvers(1, may_change=["amount"]))
        async def transfer(it: model) -> None:
            sent.append(it)

        @workflow
        async def sending(step: Step) -> None:
            await step.act("transfer", transfer, model(amount=5, **given))

        return App(workflows=[sending], actions=[transfer])

    sim = simulation(app(Transfer))
    approval = await pending(await sim.client("ana").start("sending"))
    await sim.restart("workflow", app(deployed))
    await sim.client("max").approve(approval, changes={"amount": Decimal("4.10")})

    assert sent == [deployed(amount=Decimal("4.10"), **given)] and sent[0].at.tzinfo == given["at"].tzinfo
    await sim.check()


async def test_plain_arguments_can_be_edited(simulation):
    @action(approval=Approvers(1, may_change=["amount"]))
    async def pay(claim: str, amount: Decimal) -> str:
        return f"{amount} for {claim}"

    @workflow
    async def paying(step: Step) -> str:
        return await step.act("pay", pay, "C-1", Decimal(5))

    sim = simulation(App(workflows=[paying], actions=[pay]))
    run = await sim.client("ana").start(paying)
    await refused(sim.client("max").approve(await pending(run), changes={"amount": "lots"}), "invalid", "amount")
    await sim.client("max").approve(await pending(run), changes={"amount": "4.10"})

    assert await run.result() == "4.10 for C-1"


async def test_a_rule_that_returns_a_tuple_lets_nothing_through(simulation, desk):
    run = await simulation(desk.app(lambda it: (Approvers(2),))).client("ana").start("claim", 5000)

    assert (await run.status()).error.code == "rule_failed"


async def test_an_edit_may_not_change_another_field_through_a_validator(simulation):
    class Transfer(BaseModel):
        note: str
        cents: int

        @model_validator(mode="after")
        def with_a_fee(self):
            self.cents = 600 if self.note == "May" else self.cents
            return self

    @action(approval=Approvers(1, may_change=["note"]))
    async def transfer(it: Transfer) -> None: ...

    @workflow
    async def sending(step: Step) -> None:
        await step.act("transfer", transfer, Transfer(note="rent", cents=5))

    sim = simulation(App(workflows=[sending], actions=[transfer]))
    approval = await pending(await sim.client("ana").start(sending))

    await refused(sim.client("max").approve(approval, changes={"note": "May"}), "invalid", "also change 'cents'")


async def test_the_model_is_told_of_an_edit(simulation, desk):
    sim = simulation(desk.app())
    turn = await sim.client("ana").conversation("clerk").run_turn("Pay", "submit")
    await sim.client("max").approve(await pending(turn), changes={"amount": 4000})
    await sim.client("eve").approve(await pending(turn))

    assert [it.input["amount"] for it in (await turn.result()).actions] == desk.paid == [4000]
    assert "max changed the input" in desk.last_shown
    await sim.check()


@pytest.mark.parametrize("count", [1, 2])
async def test_a_deploy_that_asks_for_other_people_has_it_asked_again(simulation, desk, count):
    sim = simulation(desk.app(True, scopes=None))
    run = await sim.client("ana").start("claim", 5000)
    await sim.restart("workflow", desk.app(Approvers(count), scopes=None))
    await sim.client("ana").approve(await pending(run))

    assert (await pending(run)).approvers == count and not desk.paid
    await sim.check()


@pytest.mark.parametrize("scopes", [SCOPES, None], ids=["with scopes", "without"])
async def test_only_the_requester_confirms(simulation, desk, scopes):
    sim = simulation(desk.app(scopes=scopes))
    sure, unsure = [await sim.client("bob").start("claim", amount) for amount in (50, 60)]
    approval = await pending(sure)

    for other in ("max", "ops", "gateway"):
        await refused(sim.client(other).approve(approval), "forbidden", "only bob")
    inboxes = [
        await sim.client(it)._wire.query("agent", "_all", "approvals", {"decidable": True}) for it in ("bob", "max")
    ]
    assert approval.confirm and [len(it["items"]) for it in inboxes] == [2, 0]
    await sim.client("gateway", on_behalf_of="bob").approve(approval)
    await sim.client("bob").reject(await pending(unsure))

    assert desk.paid == [50] and (await unsure.status()).error.code == "rejected"
    await sim.check()


async def test_a_crash_at_any_point_of_a_confirmation_pays_nothing_before_it(desk):
    async def scenario(sim):
        desk.paid.clear()
        approval = await pending(await sim.client("bob").start("claim", 50))
        assert not desk.paid
        await sim.client("bob").approve(approval)
        assert desk.paid == [50] or ("doubted" in sim.trace and not desk.paid)

    assert await crash_everywhere(desk.app(), scenario) > 20


async def test_a_workflow_waits_for_several_and_no_one_person_can_use_that_again(simulation):
    @workflow
    async def publish(step: Step) -> list[str]:
        decision = await step.wait_for_approval("review", about="draft", approvers=2)
        await step.do("publish", lambda: None)
        return decision.approvers

    sim = simulation(App(workflows=[publish], scopes=SCOPES | {"max": {"perdure:approve", "perdure:operate"}}))
    run = await sim.client("bob").start(publish)
    approval = await pending(run)
    for name in ("max", "eve"):
        await refused(sim.client(name).approve(approval, changes={"text": "x"}), "forbidden", "nothing")
        await sim.client(name).approve(approval)

    assert await run.result() == ["max", "eve"]
    await refused(sim.client("max").get_run(publish, run.id).restart(from_step="publish"), "forbidden", "several")
    await sim.check()


@pytest.mark.parametrize(
    ("approval", "says"),
    [
        (lambda: Approvers(0), "from 1 to 20"),
        (lambda: Approvers(2, may_change="amount"), "give a list"),
        (lambda: Approvers(2, may_change=["amont"]), "'amont'.*claim, amount"),
        (lambda: Confirm, "call it"),
    ],
)
def test_a_mistake_shows_at_start_up(desk, approval, says):
    with pytest.raises(PerdureError, match=says):
        desk.app(approval())

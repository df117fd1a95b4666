"""One approval is for one go, and for what was shown: through restarts, children and deploys."""

from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer

from perdure import Agent, App, ApprovalRejected, Context, Step, StepFailed, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.waiting import refused

SCOPES = {
    "ana": {"perdure:approve"},  # which does not let her decide her own request
    "bob": set(),
    "max": {"perdure:approve"},
    "cfo": {"large"},
    "ops": {"perdure:operate"},
    "boss": {"perdure:operate", "perdure:approve"},
}


def payouts(paid, amount=100, scope="perdure:approve", about=lambda amount: amount):
    @workflow
    async def payout(step: Step) -> int:
        await step.do("prepare", lambda: None)
        await step.wait_for_approval("review", about=about(amount), approver_scope=scope)
        await step.do("book", lambda: None)
        if (await step.do("hold", lambda: step.metadata.get("hold"))) is not None:
            await step.wait_for_signal("go")
        await step.do("pay", paid.append, amount)
        return amount

    return App(workflows=[payout], scopes=SCOPES)


async def approve(sim, by="max"):
    (approval,) = await sim.client("ops").approvals()
    await sim.client(by).approve(approval)
    return approval


@pytest.mark.parametrize("owner", ["ana", "bob"])
@pytest.mark.parametrize("from_step", ["book", "pay"])
async def test_a_restart_uses_an_approval_again_only_for_one_who_could_have_given_it(simulation, owner, from_step):
    sim = simulation(payouts(paid := []))
    run = await sim.client(owner).start("payout", id="r")
    await approve(sim)

    await refused(run.restart(from_step=from_step), "forbidden", "restart from 'review' or earlier")
    await refused(sim.client("ops").get_run("payout", "r").restart(from_step=from_step), "forbidden")
    assert paid == [100]

    await sim.client("boss").get_run("payout", "r").restart(from_step=from_step)
    assert paid == [100, 100]
    await refused(run.restart(from_step=from_step), "forbidden")
    await sim.check()


@pytest.mark.parametrize("from_step", [None, "prepare", "review"])
async def test_an_owner_may_restart_from_before_an_approval_and_is_asked_again(simulation, from_step):
    sim = simulation(payouts(paid := []))
    run = await sim.client("bob").start("payout")
    first = await approve(sim)

    await run.restart(from_step=from_step)

    assert paid == [100] and (await approve(sim)).id != first.id and paid == [100, 100]
    await sim.check()


async def test_an_approval_binds_a_restart_of_its_parent_and_of_what_it_started(simulation):
    paid = []

    @workflow
    async def review(step: Step) -> None:
        await step.wait_for_approval("review", about=100)

    @workflow
    async def pay(step: Step) -> None:
        await step.do("pay", paid.append, step.run_id)

    async def hand_over(ctx: Context) -> str:
        return await ctx.start_workflow(pay, id="by a step")

    @workflow
    async def parent(step: Step) -> None:
        await step.child("review", review)
        await step.child("pay", pay)
        await step.do("hand over", hand_over)

    clerk = Agent("clerk", model=ScriptedModel([tool_call("release"), "Done."]))

    @clerk.action(approval=True)
    async def release(ctx: Context) -> str:
        return await ctx.start_workflow(pay, id="by an action")

    sim = simulation(App(workflows=[review, pay, parent], agents=[clerk], scopes=SCOPES))
    bob = sim.client("bob")
    run = await bob.start(parent)
    await approve(sim)
    await bob.conversation(clerk).run_turn("Go", "submit")
    await approve(sim)

    await refused(run.restart(from_step="pay"), "forbidden", "approval of step 'review'")
    for child in list(paid):
        await refused(bob.get_run(pay, child).restart(), "forbidden", "that it was started with")
    assert len(paid) == 3
    await sim.check()


@pytest.mark.parametrize("wakes_it", ["a decision", "an operator"])
@pytest.mark.parametrize(("change", "decider"), [({"amount": 10_000}, "max"), ({"scope": "large"}, "cfo")])
async def test_a_deploy_that_changes_a_pending_approval_asks_again(simulation, change, decider, wakes_it):
    sim = simulation(payouts(paid := []))
    run = await sim.client("bob").start("payout")
    (old,) = (await run.status()).approvals
    await sim.restart("workflow", payouts(paid, **change))

    if wakes_it == "a decision":
        await sim.client("max").approve(old)
    else:
        await run.pause()
        await run.resume()
        await refused(sim.client("max").approve(old), "conflict", "a deploy changed")

    (new,) = (await run.status()).approvals
    assert not paid and (new.input, new.scope) == (change.get("amount", 100), change.get("scope", "perdure:approve"))
    await approve(sim, decider)
    assert paid == [new.input]
    await refused(run.restart(from_step="pay"), "forbidden")
    await sim.check()


async def test_a_rollback_asks_a_third_time_and_no_old_id_comes_back(simulation):
    sim = simulation(payouts(paid := []))
    await sim.client("bob").start("payout")
    ids = []

    for amount in (200, 100, 100):
        await sim.restart("workflow", payouts(paid, amount))
        ids.append((await approve(sim)).id)

    assert len(set(ids)) == 3 and paid == [100]
    await sim.check()


@pytest.mark.parametrize("held_by", ["a later step", "a pause"])
@pytest.mark.parametrize("change", [{"amount": 10_000}, {"scope": "large"}])
async def test_a_deploy_that_changes_a_decided_approval_stalls_the_run(simulation, change, held_by):
    sim = simulation(payouts(paid := []))
    run = await sim.client("bob").start("payout", metadata={"hold": True})
    if held_by == "a pause":
        await run.pause()
    await approve(sim)
    await sim.restart("workflow", payouts(paid, **change))

    await run.signal("go")
    await run.resume()

    status = await run.status()
    assert (status.status, status.error.step, paid) == ("stalled", "review", [])
    await sim.restart("workflow", payouts(paid))
    assert await run.result() == 100 and paid == [100]
    await sim.check()


async def test_no_deploy_undoes_a_rejection(simulation):
    def app(amount):
        @workflow
        async def payout(step: Step) -> str:
            try:
                await step.wait_for_approval("review", about=amount)
            except ApprovalRejected:
                return "rejected"
            return "paid"

        return App(workflows=[payout], scopes=SCOPES)

    sim = simulation(app(100))
    run = await sim.client("bob").start("payout")
    await sim.restart("workflow", app(200))

    await sim.client("max").reject((await run.status()).approvals[0])

    assert await run.result() == "rejected"


async def test_an_approval_in_a_child_that_then_failed_binds_a_restart_too(simulation):
    paid = []

    @workflow
    async def by_card(step: Step) -> None:
        await step.wait_for_approval("review", about=100)
        raise ValueError("declined")

    @workflow
    async def refund(step: Step) -> None:
        with suppress(StepFailed):
            await step.child("card", by_card)
        await step.do("transfer", paid.append, 100)

    sim = simulation(App(workflows=[by_card, refund], scopes=SCOPES))
    run = await sim.client("bob").start(refund)
    await approve(sim)

    await refused(run.restart(from_step="transfer"), "forbidden", "approval of step 'card'")
    assert paid == [100]
    await sim.check()


@dataclass
class Transfer:
    amount: Decimal = field(default_factory=Decimal)


@pytest.mark.parametrize("asked_by", ["the run", "a child"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"route": ["a", "b"], "tags": {"urgent"}}, {"route": ["b", "a"], "tags": {"urgent"}}),
        ({("a", "b")}, {("b", "a")}),
        ({"a": 100}, {"a": 100, "b": 9_000}),
        (Transfer(Decimal(100)), Transfer(Decimal(9_000))),
    ],
)
async def test_no_change_passes_for_the_order_of_a_set_or_a_default(simulation, asked_by, before, after):
    paid = []

    def app(about):
        @workflow
        async def review(step: Step, given: object) -> None:
            await step.wait_for_approval("review", about=given)

        @workflow
        async def payout(step: Step) -> None:
            await (review.fn(step, about) if asked_by == "the run" else step.child("review", review, about))
            await step.do("pay", paid.append, about)

        return App(workflows=[review, payout], scopes=SCOPES)

    sim = simulation(app(before))
    run = await sim.client("bob").start("payout")
    await sim.restart("workflow", app(after))

    await approve(sim)

    assert paid == [] and (await run.status()).status == ("waiting" if asked_by == "the run" else "stalled")
    await sim.check()


class Claim(BaseModel):
    amount: int
    id: Annotated[UUID, PlainSerializer(lambda it: it.hex)] = Field(default_factory=uuid4)


class NotedClaim(Claim):
    note: str | None = None


def reviewed_by_a_child(paid, amount, kind=Claim):
    @workflow
    async def review(step: Step, claim: Claim) -> None:
        await step.wait_for_approval("review", about=claim)

    @workflow
    async def payout(step: Step) -> None:
        await step.child("review", review, kind(amount=amount))
        await step.wait_for_signal("go")
        await step.do("pay", paid.append, amount)

    return App(workflows=[review, payout], scopes=SCOPES)


@pytest.mark.parametrize("approved", ["before", "after"])
async def test_a_deploy_that_changes_the_input_of_a_child_with_an_approval_stalls_its_parent(simulation, approved):
    sim = simulation(reviewed_by_a_child(paid := [], 100))
    run = await sim.client("bob").start("payout")
    if approved == "before":
        await approve(sim)
    await sim.restart("workflow", reviewed_by_a_child(paid, 10_000))
    if approved == "after":
        await approve(sim)
    await run.signal("go")

    await refused(run.result(), "stuck", "holds an approval, but the code has changed its input")
    await run.restart(from_step="review")
    assert (await approve(sim)).input["amount"] == 10_000 and paid == []
    await sim.check()


@pytest.mark.parametrize("asked_by", ["the run", "a child"])
async def test_an_id_that_is_drawn_anew_and_a_new_field_that_is_none_are_no_change(simulation, asked_by):
    def app(kind):
        if asked_by == "a child":
            return reviewed_by_a_child(paid, 100, kind)
        return payouts(paid, about=lambda amount: kind(amount=amount))

    paid = []
    sim = simulation(app(Claim))
    run = await sim.client("bob").start("payout")
    await run.signal("go")
    await sim.restart("workflow", app(NotedClaim))

    await approve(sim)

    assert paid == [100]
    await sim.check()


async def test_a_set_in_another_order_is_the_same_question(simulation):
    assert list({0, 8}) != list({8, 0})
    sim = simulation(payouts(paid := [], about=lambda _: {"lines": {0, 8}}))
    await sim.client("bob").start("payout")
    await sim.restart("workflow", payouts(paid, about=lambda _: {"lines": {8, 0}}))

    await approve(sim)

    assert paid == [100]
    await sim.check()


def clerks(paid, scope="perdure:approve", kind=int):
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay", amount=100), "Done."]))

    @clerk.action(approval=True, approver_scope=scope)
    def pay(amount: kind) -> None:
        paid.append(amount)

    return App(agents=[clerk], scopes=SCOPES)


async def test_an_action_is_asked_again_of_those_who_may_decide_it_now(simulation):
    sim = simulation(clerks(paid := []))
    turn = await sim.client("bob").conversation("clerk").run_turn("Pay", "submit")
    await sim.restart("agent", clerks(paid, scope="large"))

    await approve(sim)

    assert not paid and [it.scope for it in (await turn.status()).approvals] == ["large"]
    await approve(sim, "cfo")
    assert paid == [100] and (await turn.result()).output == "Done."
    await sim.check()


@pytest.mark.parametrize("alias", [None, "cents"])
async def test_an_approved_action_does_not_run_on_what_a_new_validator_makes_of_its_input(simulation, alias):
    in_cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100), Field(serialization_alias=alias)]
    sim = simulation(clerks(paid := []))
    conversation = sim.client("bob").conversation("clerk")
    turn = await conversation.run_turn("Pay", "submit")
    await sim.restart("agent", clerks(paid, kind=in_cents))

    await approve(sim)

    assert not paid and not (await turn.result()).actions
    assert "a deploy has changed the action" in str(await conversation.history())
    await sim.check()

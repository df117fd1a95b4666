"""As test_checks.py, for signals, generations, approvers, questions and schedules."""

from dataclasses import replace

import pytest

from lives import test_signals, test_watching
from lives.entities import Policy
from people.claims import Car, Desk
from people.test_approvers import pending
from perdure import App, Schedule, Step, action, workflow
from perdure_agent.conversation.agenda import Agenda
from perdure_notifier.schedules import runtime
from perdure_shared import limits
from perdure_shared.actions import changes
from perdure_shared.actions.terms import ApprovalTerms
from perdure_shared.engine import waits
from perdure_shared.events import common
from perdure_shared.store import approvals
from perdure_shared.store.aggregate import Verdict
from perdure_workflow import decisions
from perdure_workflow.inbox import Inbox
from perdure_workflow.lives import LastingRun

policy = test_signals.policy


async def paused_with(simulation, *amounts, **options):
    sim = simulation(App(workflows=[policy]))
    run = await sim.client().start(policy, Policy())
    await run.pause()
    for amount in amounts:
        await run.signal("premium", amount, **options)
    await run.resume()
    return sim


async def a_generation_leaves_its_signals_behind(simulation, patch):
    real = LastingRun.restated
    patch.setattr(LastingRun, "restated", lambda run: real(run).model_copy(update={"unread": {}}))
    return await paused_with(simulation, 1, 2, 3, 4), "other unread signals than the last one left"


async def a_generation_gets_another_input(simulation, patch):
    real = LastingRun.restated

    def restated(run):
        return real(run).model_copy(update={"start": run.start.model_copy(update={"input": {"paid": [9]}})})

    patch.setattr(LastingRun, "restated", restated)
    return await paused_with(simulation, 1, 2, 3), "another input or authority"


async def an_end_starts_nothing(simulation, patch):
    patch.setattr(Inbox, "starters", lambda _: iter(()))
    return await paused_with(simulation, 0, 1, start=Policy()), "a signal unread that should start it again"


async def a_signal_is_acknowledged_and_not_kept(simulation, patch):
    patch.setattr(decisions, "_deliver", lambda run, *_: Verdict([common.Woken()], {"id": run.id, "duplicate": False}))
    return await paused_with(simulation, 1), "got a receipt, and is not in the log"


async def keys_are_not_handed_on(simulation, patch):
    patch.setattr(LastingRun, "is_repeat", lambda *_: False)
    return await paused_with(simulation, 1, 1, idempotency_key="k"), "accepted twice"


async def a_parent_is_not_told(simulation, patch):
    patch.setattr(waits, "news_for", lambda *_: [])
    sim = simulation(test_watching.APP)
    await sim.client().start("outer")
    return sim, "shows other approvals or questions"


async def claimed(simulation, amount=5000):
    sim = simulation(Desk().app())
    return sim, await pending(await sim.client("ana").start("claim", amount))


async def one_approver_is_enough(simulation, patch):
    real = approvals.approval_of
    patch.setattr(approvals, "approval_of", lambda it, *rest: real(it.model_copy(update={"approvers": 1}), *rest))
    sim, approval = await claimed(simulation)
    await sim.client("max").approve(approval)
    return sim, "approved by 1 of the 2 people"


async def one_person_counts_twice(simulation, patch):
    real = approvals.Approvals.endorse
    patch.setattr(approvals.Approvals, "endorse", lambda self, it: real(self, it.model_copy(update={"by": "nobody"})))
    sim, approval = await claimed(simulation)
    for _ in range(2):
        await sim.client("max").approve(approval)
    return sim, "'max' approves twice"


async def anyone_confirms(simulation, patch):
    patch.setattr(approvals, "check_decider", lambda *_: None)
    sim, approval = await claimed(simulation, 50)
    await sim.client("max").approve(approval)
    return sim, "only 'ana' could confirm"


async def any_field_may_change(simulation, patch):
    patch.setattr(changes, "_check_may_change", lambda *_: None)
    sim, approval = await claimed(simulation)
    await sim.client("max").approve(approval, changes={"claim": "mine"})
    return sim, "changed 'claim', which no approver may"


async def an_edit_lowers_the_bar(simulation, patch):
    patch.setattr(ApprovalTerms, "after_a_change", lambda self, earlier: self)
    sim, approval = await claimed(simulation)
    await sim.client("max").approve(approval, changes={"amount": 5})
    return sim, "makes fewer approvers enough"


async def a_question_stays_open(simulation, patch):
    patch.setattr(Agenda, "on_question_answered", lambda *_: None)
    sim = simulation(Desk().app())
    turn = await sim.client("ana").conversation("clerk").run_turn("Ask", "submit")
    for plate in ("B-1", "B-2"):
        await sim.client("ana").answer((await turn.status()).questions[0], Car(plate=plate))
    return sim, "a question that is not open"


async def a_schedule_acts_as_another(simulation, patch):
    real = runtime._definition
    patch.setattr(runtime, "_definition", lambda command, caller: real(command, replace(caller, principal="ops")))
    sim = simulation(App(workflows=[policy]))
    await (await sim.client("ana").put_schedule(Schedule("s", "yearly", workflow=policy))).trigger()
    return sim, "that 'ana' made acts as another"


async def a_new_child_looks_at_one_generation_of_the_old(simulation, patch):
    patch.setattr(limits, "PREDECESSOR_LIVES", 1)
    pay, days = action(name="pay")(lambda: None), [3]

    @workflow
    async def child(step: Step, day: int) -> None:
        if await step.do("look", lambda: day in days):
            await step.act("pay", pay)
        if day < 4:
            await step.continue_as_new(day + 1)

    @workflow
    async def parent(step: Step) -> None:
        await step.child("child", child, 1)

    sim = simulation(App(workflows=[child, parent], actions=[pay]))
    run = await sim.client().start(parent)
    days[:] = [1]
    await run.restart()
    return sim, "repeated pay after a restart"


@pytest.mark.parametrize(
    "breakage",
    [
        a_generation_leaves_its_signals_behind,
        a_generation_gets_another_input,
        an_end_starts_nothing,
        a_signal_is_acknowledged_and_not_kept,
        keys_are_not_handed_on,
        a_parent_is_not_told,
        one_approver_is_enough,
        one_person_counts_twice,
        anyone_confirms,
        any_field_may_change,
        an_edit_lowers_the_bar,
        a_question_stays_open,
        a_schedule_acts_as_another,
        a_new_child_looks_at_one_generation_of_the_old,
    ],
)
async def test_the_check_notices_that(breakage, simulation, monkeypatch):
    sim, says = await breakage(simulation, monkeypatch)

    with pytest.raises(AssertionError, match=says):
        await sim.check()

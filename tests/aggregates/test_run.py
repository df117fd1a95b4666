import pytest

from aggregates.story import ANN, LATER, NOW, SERVICE, SOON, Like, Story, person
from perdure_shared.domain.address import Address
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure
from perdure_shared.events import common, runs
from perdure_shared.store import approvals
from perdure_shared.values.json import Packed
from perdure_shared.wire import commands
from perdure_workflow import decisions
from perdure_workflow.run import Run
from perdure_workflow.status import status_of

ADDRESS = Address("workflow", "order", "r1")


def given(*past):
    return Story(Run, ADDRESS).given(*past)


def view(story):
    return status_of(story.aggregate, 100)


def status(story):
    return story.aggregate.status


def outcome(story):
    return story.aggregate.outcome


def steps(story):
    return [(step.id, step.status) for step in view(story).steps]


def done(step, **more):
    return [runs.StepStarted(step=step, kind="do", **more), runs.StepCompleted(step=step)]


def restart(from_step=None):
    return commands.Restart(id="r1", from_step=from_step)


BOB = person("bob", "finance")
CONTROL = commands.Control(id="r1")
CANCEL = commands.Cancel(id="r1")
START = commands.Start(id="r1", input=7)
GO = commands.Signal(id="r1", name="go", payload=1, idempotency_key="k")
CHILD = Address("workflow", "ship", "_child")
APPROVAL = approvals.approval_id(ADDRESS, "_ok", 7, 1)
DECIDE = commands.Decide(approval=APPROVAL)
SPEND = {"model": Usage(input_tokens=5)}
ANSWER = commands.Resolve(id="r1", ref="_child", output="sent", usage=SPEND)
BROKEN = Failure(code="error", message="broken")
LEASED = common.Leased(message="m1", delivery=1)

STARTED = [runs.Started(input=7, digest="digest", owner="ann")]
HELD = [*STARTED, common.Woken(), LEASED]
PAUSED = [*STARTED, runs.Paused()]
COMPLETED = [*STARTED, runs.Completed(output="done")]
AWAITS_SIGNAL = [*STARTED, runs.StepStarted(step="wait", kind="signal", signal="go")]
AWAITS_CHILD = [
    *STARTED,
    runs.StepStarted(step="ship", kind="child"),
    common.Asked(ref="_child", to=CHILD, body={}, principal="ann"),
]
AWAITS_APPROVAL = [
    *STARTED,
    runs.StepStarted(step="ok", kind="approval"),
    common.ApprovalRequested(
        approval=APPROVAL, ref="_ok", summary="Pay", input=7, scope="finance", requester="ann", expires_at=SOON, round=1
    ),
]
APPROVED = [*AWAITS_APPROVAL, common.Approved(approval=APPROVAL, by="bob")]
CHARGED = [*STARTED, *done("charge", undoable=True)]
UNWINDING = [*CHARGED, runs.Unwinding(status="errored", error=BROKEN)]


def test_a_run_is_queued_then_runs_then_waits_then_ends():
    story = given().when(decisions.begin, START, ANN, Packed(7))
    story.then(Like(runs.Started, input=7, owner="ann"), receipt={"id": "r1", "duplicate": False}, wakes=True)
    assert status(story.given(common.Woken())) == "queued"
    assert status(story.given(LEASED)) == "running"
    assert status(story.given(common.Idled())) == "waiting"
    assert outcome(story) is None
    assert outcome(story.given(runs.Completed(output="done"))) == "completed"
    assert view(story).output == "done"


def test_a_repeated_start_is_a_duplicate_unless_its_payload_differs():
    story = given().when(decisions.repeated_start, START, ANN)
    assert (story.verdict, story.refusal) == (None, None)
    story.when(decisions.begin, START, ANN, Packed(7))
    story.when(decisions.repeated_start, START, ANN).then(receipt={"id": "r1", "duplicate": True}, wakes=False)
    story.when(decisions.repeated_start, commands.Start(id="r1", input=8), ANN).refused("conflict")


@pytest.mark.parametrize(
    ("past", "decision", "command", "code"),
    [
        ([], decisions.signal, GO, "not_found"),
        ([], decisions.pause, CONTROL, "not_found"),
        ([], decisions.resume, CONTROL, "not_found"),
        ([], decisions.cancel, CANCEL, "not_found"),
        ([], decisions.restart, restart(), "not_found"),
        (COMPLETED, decisions.signal, GO, "conflict"),
        (COMPLETED, decisions.pause, CONTROL, "conflict"),
        (COMPLETED, decisions.resume, CONTROL, "conflict"),
        (UNWINDING, decisions.pause, CONTROL, "conflict"),
        (UNWINDING, decisions.restart, restart(), "conflict"),
        (CHARGED, decisions.restart, restart("unknown"), "invalid"),
    ],
)
def test_a_command_that_does_not_fit_the_run_is_refused(past, decision, command, code):
    given(*past).when(decision, command, ANN).refused(code)


@pytest.mark.parametrize(
    ("past", "wakes"), [(STARTED, False), (AWAITS_SIGNAL, True), ([*AWAITS_SIGNAL, runs.Paused()], False)]
)
def test_a_signal_is_kept_and_wakes_only_a_run_that_can_use_it(past, wakes):
    given(*past).when(decisions.signal, GO, ANN).then(
        Like(runs.Signalled, name="go", payload=1, sent_at=NOW), wakes=wakes
    )


def test_a_signal_with_a_key_counts_once_even_after_the_end():
    story = given(*STARTED).when(decisions.signal, GO, ANN).given(runs.Completed())
    story.when(decisions.signal, GO, ANN).then(receipt={"id": "r1", "duplicate": True})
    story.when(decisions.signal, GO.model_copy(update={"payload": 2}), ANN).refused("conflict")


def test_pausing_and_resuming_are_each_recorded_once():
    story = given(*STARTED).when(decisions.pause, CONTROL, ANN).then(runs.Paused(), wakes=False)
    assert status(story) == "paused"
    story.when(decisions.pause, CONTROL, ANN).then()
    story.when(decisions.resume, CONTROL, ANN).then(runs.Resumed(), wakes=True)
    assert status(story) == "waiting"
    story.when(decisions.resume, CONTROL, ANN).then(wakes=True)


def test_a_resumed_run_stays_stalled_until_it_is_mended():
    story = (
        given(*STARTED, runs.Stalled(error=BROKEN))
        .when(decisions.resume, CONTROL, ANN)
        .then(runs.Resumed(), wakes=True)
    )
    assert (status(story), view(story).error) == ("stalled", BROKEN)
    assert status(story.given(runs.Mended())) == "waiting"


@pytest.mark.parametrize(
    ("past", "closing"),
    [
        (STARTED, []),
        (PAUSED, []),
        (AWAITS_SIGNAL, [runs.StepAbandoned(step="wait")]),
        (AWAITS_CHILD, [Like(common.Recalled, ref="_child", to=CHILD), runs.StepAbandoned(step="ship")]),
        (AWAITS_APPROVAL, [Like(common.ApprovalWithdrawn, approval=APPROVAL), runs.StepAbandoned(step="ok")]),
    ],
)
def test_a_run_with_nothing_to_undo_is_cancelled_at_once(past, closing):
    story = given(*past).when(decisions.cancel, CANCEL, ANN)
    cancelled = Like(runs.Cancelled, error__message="cancelled by ann")
    story.then(*closing, cancelled, receipt={"id": "r1", "status": "cancelled"}, wakes=False)
    assert (outcome(story), view(story).approvals) == ("cancelled", [])
    story.when(decisions.cancel, CANCEL, ANN).then(receipt={"id": "r1", "status": "cancelled"})


@pytest.mark.parametrize("past", [CHARGED, CHARGED[:-1], [*CHARGED, runs.Paused()]], ids=["done", "running", "paused"])
def test_a_run_with_something_to_undo_unwinds_first(past):
    story = given(*past, runs.StepStarted(step="nap", kind="sleep")).when(decisions.cancel, CANCEL, ANN)
    unwinding = Like(runs.Unwinding, status="cancelled")
    story.then(runs.StepAbandoned(step="nap"), unwinding, receipt={"id": "r1", "status": "running"}, wakes=True)
    assert (status(story), outcome(story)) == ("waiting", None)
    story.when(decisions.cancel, CANCEL, ANN).then(wakes=False)


def test_cancelling_a_stalled_unwinding_ends_the_run_as_it_was_going_to_end():
    story = given(*UNWINDING, runs.Stalled(error=Failure(code="error", message="changed")))
    story.when(decisions.cancel, CANCEL, ANN).then(
        runs.Errored(error=BROKEN), receipt={"id": "r1", "status": "errored"}
    )


def test_a_cancel_from_a_service_that_overtakes_the_start_stands():
    story = given().when(decisions.cancel, CANCEL, SERVICE).then(Like(runs.Cancelled))
    story.when(decisions.repeated_start, START, ANN).then(receipt={"id": "r1", "duplicate": True})
    story.when(decisions.restart, restart(), ANN).refused("conflict")


def test_a_restart_recalls_what_is_open_and_begins_a_new_generation():
    story = given(*AWAITS_CHILD, runs.Paused()).when(decisions.restart, restart(), ANN)
    closing = [Like(common.Recalled, ref="_child"), runs.StepAbandoned(step="ship")]
    story.then(*closing, runs.Restarted(generation=2, scopes=[]), receipt={"id": "r1", "generation": 2}, wakes=True)
    assert (status(story), view(story).generation, steps(story)) == ("waiting", 2, [])


def test_a_restart_from_a_step_keeps_what_had_ended_when_it_began():
    story = given(*STARTED, *done("a"), runs.StepStarted(step="slow", kind="do"), *done("b"))
    story.given(runs.StepCompleted(step="slow"), runs.Errored(error=BROKEN))
    story.when(decisions.restart, restart("b"), ANN).then(Like(runs.Restarted, from_step="b"))
    assert (steps(story), view(story).error, outcome(story)) == ([("a", "completed")], None, None)


def test_a_restart_cannot_keep_a_step_that_was_undone():
    story = given(*CHARGED, *done("ship"), runs.Unwinding(status="errored", error=BROKEN))
    story.given(runs.StepStarted(step="charge#undo", kind="undo"), runs.StepCompleted(step="charge#undo"))
    story.given(runs.Errored(error=BROKEN))
    story.when(decisions.restart, restart("ship"), ANN).refused("conflict")
    story.when(decisions.restart, restart("charge#undo"), ANN).refused("invalid")
    story.when(decisions.restart, restart("charge"), ANN).then(Like(runs.Restarted, generation=2))


def test_only_someone_who_could_give_an_approval_may_restart_past_it():
    story = given(*APPROVED, *done("pay"))
    story.when(decisions.restart, restart("pay"), person("eve")).refused("forbidden")
    story.when(decisions.restart, restart("pay"), person("ann", "finance")).refused("forbidden")
    story.when(decisions.restart, restart("pay"), BOB).then(
        runs.Restarted(generation=2, from_step="pay", scopes=["finance"])
    )
    story.when(decisions.restart, restart("ok"), ANN).then(runs.Restarted(generation=3, from_step="ok", scopes=[]))


def test_an_answer_completes_its_step_and_is_counted_once():
    story = given(*AWAITS_CHILD).when(decisions.resolve, ANSWER, SERVICE)
    story.then(common.Answered(ref="_child", output="sent", usage=SPEND), wakes=True)
    story.when(decisions.resolve, ANSWER, SERVICE).then(wakes=False)
    assert (steps(story), view(story).usage) == ([("ship", "completed")], SPEND["model"])


@pytest.mark.parametrize(
    "since",
    [
        runs.StepAbandoned(step="ship"),
        runs.StepFailed(step="ship", error=Failure(code="timeout", message="timed out")),
        runs.Restarted(generation=2),
    ],
)
def test_an_answer_that_comes_too_late_is_only_paid_for(since):
    story = (
        given(*AWAITS_CHILD, since)
        .when(decisions.resolve, ANSWER, SERVICE)
        .then(common.Spent(usage=SPEND), wakes=False)
    )
    assert view(story).usage == SPEND["model"]


@pytest.mark.parametrize(
    ("past", "usage", "expected"), [(STARTED, SPEND, [common.Spent(usage=SPEND)]), (STARTED, None, []), ([], SPEND, [])]
)
def test_only_real_spending_of_a_started_run_is_counted(past, usage, expected):
    given(*past).when(decisions.count, commands.Count(id="r1", ref="_child", usage=usage), SERVICE).then(*expected)


@pytest.mark.parametrize(
    ("decision", "opposite", "kind", "ending"),
    [(Run.approve, Run.reject, common.Approved, "completed"), (Run.reject, Run.approve, common.Rejected, "failed")],
)
def test_the_first_decision_on_an_approval_wins(decision, opposite, kind, ending):
    story = given(*AWAITS_APPROVAL)
    assert [approval.id for approval in view(story).approvals] == [APPROVAL]
    story.when(decision, DECIDE, BOB).then(kind(approval=APPROVAL, by="bob", scope="finance"), wakes=True)
    assert (steps(story), view(story).approvals) == ([("ok", ending)], [])
    story.when(decision, DECIDE, BOB).then(receipt={"approval": APPROVAL, "duplicate": True}, wakes=False)
    story.when(opposite, DECIDE, BOB).refused("conflict")


@pytest.mark.parametrize(
    ("past", "caller", "code"),
    [
        (STARTED, BOB, "not_found"),
        (AWAITS_APPROVAL, person("eve"), "forbidden"),
        (AWAITS_APPROVAL, person("ann", "finance"), "forbidden"),
        (AWAITS_APPROVAL, person("bob", "finance", at=LATER), "conflict"),
        ([*AWAITS_APPROVAL, common.ApprovalWithdrawn(approval=APPROVAL, reason="over")], BOB, "conflict"),
    ],
)
def test_an_approval_needs_an_open_request_and_another_person_with_the_scope(past, caller, code):
    given(*past).when(Run.approve, DECIDE, caller).refused(code)


def test_a_timer_that_fires_early_is_set_again_and_only_the_current_one_wakes():
    early, due = commands.Wake(id="r1", due=SOON), commands.Wake(id="r1", due=LATER)
    story = given(*HELD, common.TimerSet(due=SOON), common.Idled(until=LATER))
    story.when(Run.wake, early, SERVICE).then(common.TimerFired(due=SOON), common.TimerSet(due=LATER), wakes=False)
    story.when(Run.wake, early, SERVICE).then(wakes=False)
    story.when(Run.wake, due, SERVICE).then(common.TimerFired(due=LATER), wakes=True)


@pytest.mark.parametrize(
    ("past", "message", "delivery", "after_outage", "expected"),
    [
        (STARTED, "m1", 1, False, []),
        ([*STARTED, common.Woken()], "m1", 1, False, [LEASED]),
        (HELD, "m1", 1, False, []),
        (HELD, "m2", 2, False, []),
        (HELD, "m1", 2, False, [common.TakenOver(message="m1", delivery=2, strike=True)]),
        (HELD, "m1", 2, True, [common.TakenOver(message="m1", delivery=2, strike=False)]),
        ([*HELD, common.HandedBack()], "m1", 2, False, [common.Leased(message="m1", delivery=2)]),
        ([*HELD, common.Woken()], "m2", 1, False, [common.TakenOver(message="m2", delivery=1, strike=True)]),
        ([*HELD, common.Idled()], "m1", 2, False, []),
    ],
)
def test_work_is_claimed_if_it_is_free_or_its_message_comes_again(past, message, delivery, after_outage, expected):
    given(*past).when(Run.claim, message, delivery, after_outage=after_outage).then(*expected)

import pytest

from aggregates.story import ANN, NOW, SERVICE, SOON, Like, Story, person
from perdure_agent.conversation import decisions
from perdure_agent.conversation.conversation import Conversation
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ChatMessage, SettledAction
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure
from perdure_shared.events import actions, common
from perdure_shared.events import conversations as events
from perdure_shared.store import approvals
from perdure_shared.values.json import digest
from perdure_shared.wire import commands, notices

ADDRESS = Address("agent", "support", "chat")


def given(*past):
    return Story(Conversation, ADDRESS).given(*past)


def view(story, id="s1"):
    return story.aggregate.view(story.aggregate.submissions[id], NOW)


def summary(story):
    return story.aggregate.summary()


def history(story):
    return [entry.view() for entry in story.aggregate.history]


def sources(story):
    return [message.source for message in history(story)]


def submitted(id):
    said = [ChatMessage(role="user", content="Hello")]
    return events.Submitted(submission_id=id, messages=said, digest="digest", principal="ann", source="client")


def submit(**fields):
    return commands.Submit(conversation="chat", **fields)


def returned(code):
    return Like(events.ToolReturned, submission_id="s1", call_id="c1", error__code=code)


def report(number, data):
    place = {"workflow": "order", "run_id": "r1", "generation": 1, "number": number}
    return commands.Report(conversation="chat", **place, kind="state", mode="merge", data=data)


REF = f"_{digest(ADDRESS.key, 's1', 1, 'c1')}"
OF_CALL = {"submission_id": "s1", "ref": REF}
INPUT = {"order": 7}
APPROVAL = approvals.approval_id(ADDRESS, REF, INPUT, 1)
EXPERT = Address("agent", "expert", "_sub")
SPEND = {"model": Usage(input_tokens=5)}
REFUNDED = SettledAction(action="refund", input=INPUT, output="paid")
BOB = person("bob", "finance")
ROUTING = notices.Routing()
CANCEL = commands.CancelSubmission(conversation="chat", submission_id="s1")
CLEAR = commands.Clear(conversation="chat")
NOTICE = commands.SendNotice(conversation="chat", text="Shipped", idempotency_key="k")
ADD = commands.AddMessages(conversation="chat", messages=[{"role": "user", "content": "Also"}], idempotency_key="k")
ANSWER = commands.Resolve(id="chat", ref=REF, output="yes", usage=SPEND)
DECIDE = commands.Decide(approval=APPROVAL)
SETTINGS = events.TurnSettings(
    model="model",
    instructions="",
    tools=[],
    max_steps=9,
    max_tokens=99,
    stop_when=[],
    tool_result_limit=999,
    options={},
)
USE = {"type": "tool_use", "id": "c1", "name": "refund", "input": INPUT}
PAID = actions.ActionEnded(**OF_CALL, output="paid")
PARK = events.Parked(submission_id="s1")
NOT_DONE = Like(actions.ActionEnded, ref=REF, error__code="cancelled")
WITHDRAWN = Like(common.ApprovalWithdrawn, approval=APPROVAL)

PENDING = [submitted("s1")]
MODEL_CALL = [*PENDING, events.Configured(settings=SETTINGS), events.TurnStarted(submission_id="s1")]
TOOL_CALL = [
    *MODEL_CALL,
    events.Replied(submission_id="s1", model="model", content=[USE], stop_reason="tool_use", usage=Usage()),
]
SUB_AGENT = [*TOOL_CALL, common.Asked(ref=REF, to=EXPERT, body={}, principal="ann")]
REQUESTED = [*TOOL_CALL, actions.ActionRequested(**OF_CALL, action="refund", input=INPUT, input_hash="h", entry="key")]
AWAITS_APPROVAL = [
    *REQUESTED,
    common.ApprovalRequested(
        approval=APPROVAL, ref=REF, summary="Refund", input=INPUT, scope="finance", requester="ann", round=1
    ),
    actions.ActionWaits(**OF_CALL, on="approval", wakes=0),
]
BEGUN = [*REQUESTED, actions.ActionBegan(**OF_CALL)]
AWAITS_RETRY = [*BEGUN, actions.ActionWaits(**OF_CALL, on="retry", wakes=0, until=SOON)]
PARKED = [*AWAITS_APPROVAL, PARK]

# Each state of a turn: how it came about, its status, and what closes its call if it is cut short.
TURNS = {
    "model call": (MODEL_CALL, "running", []),
    "open tool call": (TOOL_CALL, "running", [returned("cancelled")]),
    "tool that began": (
        [*TOOL_CALL, events.ToolBegan(submission_id="s1", call_id="c1")],
        "running",
        [returned("in_doubt")],
    ),
    "sub-agent": (SUB_AGENT, "waiting", [Like(common.Recalled, ref=REF, to=EXPERT), returned("cancelled")]),
    "action requested": (REQUESTED, "running", [NOT_DONE, returned("cancelled")]),
    "action awaits approval": (AWAITS_APPROVAL, "waiting", [WITHDRAWN, NOT_DONE, returned("cancelled")]),
    "action began": (BEGUN, "running", [returned("in_progress")]),
    "action ended": ([*BEGUN, PAID], "running", [Like(events.ToolReturned, output="paid", error=None)]),
    "parked": (PARKED, "waiting", [WITHDRAWN, NOT_DONE]),
    "parked after beginning": ([*AWAITS_RETRY, PARK], "waiting", [returned("in_progress")]),
}
in_each_state = pytest.mark.parametrize(("past", "status", "closing"), TURNS.values(), ids=TURNS)


def test_a_submission_is_pending_and_makes_its_sender_the_owner():
    story = given().when(decisions.submit, submit(prompt="Hello"), ANN)
    expected = Like(events.Submitted, messages=[ChatMessage(role="user", content="Hello")], source="client")
    story.then(expected, receipt={"submission_id": "derived", "duplicate": False}, wakes=True)
    assert view(story, "derived").status == "pending"
    assert (summary(story).owner, summary(story).pending, history(story)) == ("ann", 1, [])


@pytest.mark.parametrize("identity", [{"submission_id": "s1"}, {"idempotency_key": "k"}])
def test_a_repeated_submission_is_a_duplicate_unless_its_payload_differs(identity):
    story = given().when(decisions.submit, submit(prompt="Hello", **identity), ANN)
    first = story.verdict.receipt
    story.when(decisions.submit, submit(prompt="Hello", **identity), ANN)
    story.then(receipt=first | {"duplicate": True}, wakes=False)
    story.when(decisions.submit, submit(prompt="Bye", **identity), ANN).refused("conflict")


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt": " "}, "invalid"),
        ({"prompt": "Hello", "submission_id": "_mine"}, "invalid"),
        ({"messages": [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Hi"}]}, "forbidden"),
    ],
)
def test_a_bad_submission_is_refused(fields, code):
    given().when(decisions.submit, submit(**fields), ANN).refused(code)


def test_cancelling_a_pending_submission_wakes_nothing():
    story = given(*PENDING).when(decisions.cancel, CANCEL, ANN)
    story.then(Like(events.Aborted, error__message="cancelled by ann"), wakes=False)
    assert (view(story).status, summary(story).pending) == ("aborted", 0)
    story.when(decisions.cancel, CANCEL, ANN).then(receipt={"submission_id": "s1", "status": "aborted"})


def test_a_cancel_that_overtakes_its_submission_stands():
    story = given().when(decisions.cancel, CANCEL, ANN).then(Like(events.Aborted, principal="ann"), wakes=False)
    story.when(decisions.submit, submit(prompt="Hello", submission_id="s1"), ANN).then(wakes=False)
    assert (view(story).status, summary(story).owner) == ("aborted", "ann")


@in_each_state
def test_cancelling_a_turn_closes_its_call_with_exactly_one_result(past, status, closing):
    story = given(*past)
    assert view(story).status == status
    story.when(decisions.cancel, CANCEL, ANN)
    story.then(*closing, Like(events.Aborted), receipt={"submission_id": "s1", "status": "aborted"}, wakes=True)
    assert (view(story).status, summary(story).running, summary(story).approvals) == ("aborted", None, [])
    assert sources(story).count("tool") == sources(story).count("model")


@in_each_state
def test_clearing_skips_what_is_pending_aborts_the_turn_and_empties_the_history(past, status, closing):
    story = given(*past, submitted("s2"))
    assert view(story).status == status
    story.when(decisions.notice, NOTICE, ANN, ROUTING).when(decisions.add_messages, ADD, ANN)
    story.when(decisions.clear, CLEAR, ANN)
    ending = [Like(events.Skipped, submission_id="s2"), *closing, Like(events.Aborted, submission_id="s1")]
    story.then(*ending, events.Cleared(), receipt={"skipped": 1, "aborted": 1}, wakes=True)
    assert (view(story).status, view(story, "s2").status, history(story)) == ("aborted", "skipped", [])


@pytest.mark.parametrize(("past", "expected"), [([], []), (PENDING, [Like(events.Skipped), events.Cleared()])])
def test_clearing_without_a_turn_wakes_nothing(past, expected):
    story = given(*past).when(decisions.clear, CLEAR, ANN)
    story.then(*expected, receipt={"skipped": len(past), "aborted": 0}, wakes=False)


def test_a_parked_call_shows_as_pending_and_its_outcome_comes_as_a_notice():
    story = given(*PARKED)
    assert (sources(story), summary(story).running) == (["submission", "model", "tool"], None)
    assert '"status":"pending"' in history(story)[-1].content[0]["content"]
    assert view(story).waiting_for == ["refund waits for approval"]
    story.when(Conversation.approve, DECIDE, BOB).given(actions.ActionBegan(**OF_CALL), PAID)
    assert history(story)[-1].text == 'The call c1 of refund with {"order":7}, approved by bob, is done: "paid"'
    assert (view(story).status, view(story).actions) == ("waiting", [REFUNDED])
    story.given(events.TurnResumed(submission_id="s1"))
    assert sources(story) == ["submission", "model", "tool", "action", "runtime"]
    assert (view(story).status, summary(story).running) == ("running", "s1")


@pytest.mark.parametrize(
    ("decision", "command", "expected"),
    [(decisions.cancel, CANCEL, ["submission", "model", "tool", "action"]), (decisions.clear, CLEAR, ["action"])],
)
def test_an_action_that_ends_after_its_turn_is_told_in_a_notice(decision, command, expected):
    story = given(*BEGUN).when(decision, command, ANN).given(PAID)
    assert (sources(story), view(story).actions) == (expected, [REFUNDED])
    assert history(story)[-1].text.endswith('is done: "paid"')


def test_news_from_the_ledger_wakes_an_action_that_waits():
    story = given(*AWAITS_RETRY)
    assert view(story).waiting_for == ["refund waits for its next attempt"]
    story.when(decisions.look_again, commands.LookAgain(id="chat", ref=REF), SERVICE)
    story.then(actions.ActionWoken(ref=REF), wakes=True)
    assert view(story).status == "running"


@pytest.mark.parametrize("past", [PENDING, TOOL_CALL, [*BEGUN, PAID]])
def test_news_from_the_ledger_is_dropped_without_an_open_action(past):
    given(*past).when(decisions.look_again, commands.LookAgain(id="chat", ref=REF), SERVICE).then(wakes=False)


def test_a_late_result_corrects_an_action_that_was_taken_not_to_have_happened():
    story = given(*BEGUN, actions.ActionEnded(**OF_CALL, error=Failure(code="error", message="no")))
    assert view(story).actions == []
    story.when(decisions.look_again, commands.LookAgain(id="chat", ref=REF, late=True, output="paid"), SERVICE)
    story.then(actions.ActionCorrected(**OF_CALL, output="paid"), wakes=False)
    assert view(story).actions == [REFUNDED]
    assert history(story)[-1].text.endswith('is done: "paid"')


def test_what_comes_during_a_turn_does_not_part_a_call_from_its_result():
    story = given(*TOOL_CALL).when(decisions.add_messages, ADD, ANN).when(decisions.notice, NOTICE, ANN, ROUTING)
    assert sources(story) == ["submission", "model", "notice"]
    story.given(events.ToolReturned(submission_id="s1", call_id="c1", output="ok"))
    assert sources(story) == ["submission", "model", "tool", "notice"]
    story.given(events.Completed(submission_id="s1", stop_reason="end_turn"))
    assert sources(story) == ["submission", "model", "tool", "notice", "added"]


def test_added_messages_with_a_key_enter_the_history_once():
    story = given().when(decisions.add_messages, ADD, ANN).then(Like(events.MessagesAdded), wakes=False)
    story.when(decisions.add_messages, ADD, ANN).then(receipt={"duplicate": True})
    other = ADD.model_copy(update={"messages": [ChatMessage(role="user", content="Other")]})
    story.when(decisions.add_messages, other, ANN).refused("conflict")
    assert [message.text for message in history(story)] == ["Also"]


@pytest.mark.parametrize("informs", [True, False])
def test_a_notice_is_kept_once_and_shown_to_the_model_only_if_asked(informs):
    notice = NOTICE.model_copy(update={"inform_model": informs})
    story = given().when(decisions.notice, notice, ANN, ROUTING).then(Like(common.Noticed, claims=True), wakes=False)
    story.when(decisions.notice, notice, ANN, ROUTING).then(receipt={"duplicate": True})
    assert [(it.text, it.sent_by, it.shown_to_model) for it in history(story)] == [("Shipped", "ann", informs)]


def test_a_notice_for_an_unknown_channel_is_refused():
    given().when(decisions.notice, NOTICE.model_copy(update={"channel": "mail"}), ANN, ROUTING).refused("invalid")


def test_the_answer_of_a_sub_agent_is_taken_once():
    story = given(*SUB_AGENT).when(decisions.resolve, ANSWER, SERVICE)
    story.then(common.Answered(ref=REF, output="yes", usage=SPEND), wakes=True)
    story.when(decisions.resolve, ANSWER, SERVICE).then(wakes=False)
    assert (view(story).status, view(story).usage) == ("running", SPEND["model"])


def test_a_cancel_keeps_the_answer_of_a_sub_agent_that_has_just_come():
    story = given(*SUB_AGENT, common.Answered(ref=REF, output="yes")).when(decisions.cancel, CANCEL, ANN)
    story.then(Like(events.ToolReturned, output="yes", error=None), Like(events.Aborted))


@pytest.mark.parametrize("decision", [decisions.resolve, decisions.count])
def test_what_a_recalled_sub_agent_spent_and_did_still_counts(decision):
    story = given(*SUB_AGENT).when(decisions.cancel, CANCEL, ANN)
    story.when(decision, commands.Resolve(id="chat", ref=REF), SERVICE).then()
    story.when(decision, commands.Resolve(id="chat", ref="_unknown", usage=SPEND), SERVICE).then()
    story.when(decision, commands.Resolve(id="chat", ref=REF, usage=SPEND, actions=[REFUNDED]), SERVICE)
    story.then(common.Spent(usage=SPEND, actions=[REFUNDED], submission_id="s1"), wakes=False)
    assert (summary(story).usage, view(story).actions, sources(story)[-1]) == (SPEND["model"], [REFUNDED], "action")


@pytest.mark.parametrize(
    ("decision", "kind"), [(Conversation.approve, common.Approved), (Conversation.reject, common.Rejected)]
)
def test_a_decision_by_another_person_ends_the_wait_for_approval(decision, kind):
    story = given(*AWAITS_APPROVAL).when(decision, DECIDE, person("ann", "finance")).refused("forbidden")
    assert [approval.id for approval in view(story).approvals] == [APPROVAL]
    story.when(decision, DECIDE, BOB).then(kind(approval=APPROVAL, by="bob", scope="finance"), wakes=True)
    assert (view(story).status, view(story).approvals) == ("running", [])
    story.when(decisions.cancel, CANCEL, ANN).then(NOT_DONE, returned("cancelled"), Like(events.Aborted))


def test_reports_take_effect_once_and_in_order():
    story = given(*PENDING).when(decisions.report, report(2, {"step": 2}), ANN, frozenset())
    story.then(Like(events.ReportReceived, number=2, hook=None), wakes=False)
    assert summary(story).state == {}
    story.when(decisions.report, report(1, {"step": 1, "of": 2}), ANN, frozenset({"on_workflow_state"}))
    story.then(Like(events.ReportReceived, number=1, hook=True), wakes=True)
    story.when(decisions.report, report(2, {"step": 2}), ANN, frozenset()).then()
    story.when(decisions.report, report(3, {"step": 3}), BOB, frozenset())
    story.then(Like(events.ReportDropped, error__code="forbidden"))
    assert summary(story).state == {"step": 2, "of": 2}


def test_a_submission_is_marked_notified_once_and_only_after_its_end():
    mark = commands.MarkNotified(conversation="chat", submission_id="s1")
    story = given(*PENDING).when(decisions.mark_notified, mark, SERVICE).then()
    story.given(events.Skipped(submission_id="s1"))
    story.when(decisions.mark_notified, mark, SERVICE).then(events.Notified(submission_id="s1"))
    story.when(decisions.mark_notified, mark, SERVICE).then()


def test_a_timer_wakes_the_conversation_once():
    wake = commands.Wake(id="chat", due=SOON)
    story = given(*AWAITS_RETRY, common.TimerSet(due=SOON))
    story.when(Conversation.wake, wake, SERVICE).then(common.TimerFired(due=SOON), wakes=True)
    story.when(Conversation.wake, wake, SERVICE).then(wakes=False)

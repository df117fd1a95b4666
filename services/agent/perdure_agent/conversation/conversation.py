"""A conversation, as a state machine. Each submission goes

    pending ──▶ running ⇄ waiting ──▶ completed | errored
        └──────────┴──▶ aborted (cancelled) | skipped (cleared before its turn)

and then, if something waited for it, is notified. One turn runs at a time, in log order. A turn that waits
on actions is parked while others run. Commands are decided in decisions.py, and what follows a reply in follow_up.py.
"""

from collections import deque
from datetime import datetime
from typing import NamedTuple

from perdure_agent.conversation.action_call import ActionCall, sub_agents_entry
from perdure_agent.conversation.reports import Reports
from perdure_agent.conversation.transcript import (
    HistoryItem,
    Transcript,
    blocks_of,
    call_ids,
    notice_entry,
    result_block,
    sent_notice,
    text_block,
)
from perdure_agent.conversation.turn import KEPT_REPLIES, Submission, ToolUse, Turn, TurnStep
from perdure_agent.models import output
from perdure_agent.models.model import Block, ModelRequest
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store import approvals
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.replies import ConversationStatus, HistoryMessage, SubmissionStatus, describe_doubt

_CONTEXT_MESSAGES = 12


class OwedHook(NamedTuple):
    name: str
    about: events.ReportReceived | Submission
    state: dict[str, Json]


class Conversation(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.submissions: dict[str, Submission] = {}
        self.by_key: dict[str, Submission] = {}
        self.pending: dict[str, Submission] = {}
        self.active: Submission | None = None
        self.settings: events.TurnSettings | None = None
        self.transcript = Transcript()
        self.prefix: object = None
        self.held_back: list[HistoryItem] = []  # added during a turn
        self.notices: list[HistoryItem] = []  # that came during a turn
        self.call_ids: set[str] = set()
        self.parked: dict[str, Submission] = {}
        self.open_actions: dict[str, ActionCall] = {}
        self.calls_by_ref: dict[str, tuple[Submission, ToolUse]] = {}
        self.asked_once: set[str] = set()
        self.spend: usage.Spend = {}
        self.reports = Reports()
        self.owed_hooks: deque[OwedHook] = deque()

    @property
    def outcome(self) -> str | None:
        busy = self.awake or self.active or self.pending or self.parked or self.open_actions or self.owed_hooks
        return None if busy else "idle"

    def next_up(self, now: datetime) -> Submission | None:
        """The submission whose turn there is work on."""
        if self.active is not None:
            turn = self.active.turn
            return None if turn is None or turn.is_blocked(now) or self.active.is_postponed(now) else self.active
        return self._next_in_line(now)

    @property
    def _first_pending(self) -> Submission | None:
        return next(iter(self.pending.values()), None)

    def _next_in_line(self, now: datetime) -> Submission | None:
        ready = (it for it in self.parked.values() if it.turn is not None and not it.turn.open_calls)
        first = next(ready, None) or self._first_pending
        return None if first is None or first.is_postponed(now) else first

    def park(self, now: datetime) -> list[Event]:
        """A turn that waits only on actions gives way to one that can run."""
        calls = self.active.turn.open_calls if self.active and self.active.turn else []
        if (
            self.active
            and calls
            and self._next_in_line(now)
            and all(it.action and it.action.waits(now) for it in calls)
        ):
            return [events.Parked(submission_id=self.active.id)]
        return []

    def actions_to_follow(self, now: datetime) -> list[ActionCall]:
        return [action for action in self.open_actions.values() if not action.waits(now)]

    def next_due(self, now: datetime) -> datetime | None:
        times = [action.due for action in self.open_actions.values()]
        times.append(self.active.turn.retry_at if self.active and self.active.turn else None)
        times += [it.postponed.until for it in (self.active, self._first_pending) if it and it.postponed]
        return min((time for time in times if time is not None and time > now), default=None)

    def has_work(self, now: datetime) -> bool:
        return bool(self.next_up(now) or self.owed_hooks or self.actions_to_follow(now) or self.park(now))

    def is_done_after(self, submission: Submission) -> bool:
        """Whether nothing at all is left to do once this submission's turn has ended."""
        more = self.pending or self.parked or self.owed_hooks or self.open_actions
        return not (more or (submission.turn and submission.turn.started.end_hook))

    def request(self, submission: Submission) -> ModelRequest:
        """What the model is sent next. It follows from the log alone."""
        turn, schema = submission.turn, submission.schema
        assert turn is not None
        by_tool = [output.output_tool(schema)] if schema is not None and turn.output_mode == "tool" else []
        return ModelRequest(
            model=turn.model,
            system=turn.settings.instructions,
            messages=self.transcript.messages(),
            max_tokens=turn.settings.max_tokens,
            tools=[*turn.settings.tools, *by_tool],
            output_schema=schema if turn.output_mode == "native" else None,
            options=turn.settings.options,
            step=len(turn.steps),
        )

    def view(self, submission: Submission, now: datetime) -> SubmissionStatus:
        end, submitted = submission.end, submission.submitted
        actions = [action for action in self.open_actions.values() if action.submission is submission]
        return SubmissionStatus(
            conversation=self.id,
            submission_id=submission.id,
            status=submission.status(now),
            source=submitted.source if submitted else None,
            output=end.output if end else None,
            stop_reason=end.stop_reason if isinstance(end, events.Completed) else None,
            error=end.error if end else None,
            approvals=[approvals.describe(it.approval) for it in actions if it.approval and it.undecided],
            in_doubt=[describe_doubt(it.doubt) for it in actions if it.doubt],
            actions=submission.settled,
            waiting_for=submission.waiting_for(now),
            usage=usage.total(submission.spend),
            metadata=submitted.metadata if submitted else None,
        )

    @property
    def history(self) -> list[HistoryItem]:
        return self.transcript.entries + self.notices

    def context_of(self, request: common.ApprovalRequested) -> list[HistoryMessage]:
        earlier = [entry for entry in self.transcript.entries if entry.at <= request.timestamp and not entry.hidden]
        return [entry.view() for entry in earlier[-_CONTEXT_MESSAGES:]]

    def summary(self) -> ConversationStatus:
        return ConversationStatus(
            conversation=self.id,
            owner=self.owner or self.begun_by,
            state=self.reports.state,
            usage=usage.total(self.spend),
            running=self.active.id if self.active else None,
            pending=len(self.pending),
            version=self.commits,
            approvals=self.approvals.views(),
            in_doubt=[describe_doubt(it.doubt) for it in self.open_actions.values() if it.doubt],
        )

    def end(
        self, submission: Submission, kind: type[events.SubmissionEnded], error: Failure | None = None, **more: Json
    ) -> list[Event]:
        """Every open call gets a result that says what became of it, so that the history stays valid."""
        calls = submission.turn.open_calls if submission.turn else []
        closing = [event for call in calls for event in call.cut_short(submission.id, f"the turn was {kind.TOPIC}")]
        return [*closing, submission.ended(kind, error, **more)]

    # Events

    def _claim(self, event: Event) -> None:
        self.owner = self.owner or events.claimant(event)
        self.begun_by = self.begun_by or getattr(event, "principal", None)

    def on_taken_over(self, event: common.TakenOver) -> None:
        super().on_taken_over(event)
        self._interrupt_calls()

    def on_handed_back(self, event: common.HandedBack) -> None:
        super().on_handed_back(event)
        self._interrupt_calls()

    def _interrupt_calls(self) -> None:
        for call in self.active.turn.open_calls if self.active and self.active.turn else ():
            call.interruptions += 1

    def on_submitted(self, event: events.Submitted) -> None:
        self._claim(event)
        submission = Submission(event.submission_id, event, self.commit_trace)
        self.call_ids |= call_ids(event.messages)
        self.submissions[submission.id] = self.pending[submission.id] = submission
        if event.idempotency_key is not None:
            self.by_key[event.idempotency_key] = submission

    def on_configured(self, event: events.Configured) -> None:
        self.settings = event.settings

    def on_turn_started(self, event: events.TurnStarted) -> None:
        submission = self.active = self.pending.pop(event.submission_id)
        assert submission.submitted is not None and self.settings is not None
        input = [
            HistoryItem(message.role, blocks_of(message), "submission", event.timestamp, submission.id)
            for message in submission.submitted.messages
        ]
        submission.postponed = None
        submission.turn = Turn(event, self.settings, self.settings.model, event.output_mode, input, self.commits)
        self._note_prefix(submission)
        self.transcript.entries += input

    def _note_prefix(self, submission: Submission) -> None:
        turn = submission.turn
        assert turn is not None
        tools = turn.settings.tools, turn.settings.options.get("tools")
        prefix = turn.model, turn.settings.instructions, tools, turn.output_mode, submission.schema
        if prefix != self.prefix:
            self.prefix = prefix
            self.transcript.prefix_changed()

    def _turn(self, event: events.TurnEvent) -> tuple[Submission, Turn]:
        submission = self.submissions[event.submission_id]
        assert submission.turn is not None
        return submission, submission.turn

    def _count(self, submission: Submission, spend: usage.Spend | None) -> None:
        submission.spend, self.spend = usage.combine(submission.spend, spend), usage.combine(self.spend, spend)

    def on_replied(self, event: events.Replied) -> None:
        submission, turn = self._turn(event)
        self._count(submission, {event.model: event.usage})
        number, kept = len(turn.steps) + 1, event.stop_reason in KEPT_REPLIES
        uses = [block for block in event.content if block["type"] == "tool_use"] if kept else []
        ref = self.address.key, submission.id, number
        calls = [ToolUse(use["id"], use["name"], use["input"], f"_{digest(*ref, use['id'])}") for use in uses]
        turn.steps.append(TurnStep(number, event.content, event.stop_reason, event.usage, calls))
        turn.spent_by_last_reply = submission.spend, self.spend
        turn.needs_reply, turn.failures, turn.retry_at = False, 0, None
        self.calls_by_ref |= {call.ref: (submission, call) for call in calls}
        if kept:
            self.call_ids |= {call.id for call in calls}
            self.transcript.add_reply(
                HistoryItem("assistant", event.content, "model", event.timestamp, submission.id), event.usage
            )

    def on_model_failed(self, event: events.ModelFailed) -> None:
        submission, turn = self._turn(event)
        self._count(submission, {event.model: event.usage} if event.usage else None)
        turn.needs_reply, turn.retry_at = True, event.retry_at
        turn.failures += event.retry_at is not None
        turn.must_compact = turn.must_compact or event.error.code == "context_overflow"

    def on_postponed(self, event: events.Postponed) -> None:
        submission = self.submissions[event.submission_id]
        submission.postponed, submission.postponements = event, submission.postponements + 1
        if submission.turn is not None:
            submission.turn.needs_reply = True

    def on_adjusted(self, event: events.Adjusted) -> None:
        submission, turn = self._turn(event)
        turn.model, turn.output_mode = event.model or turn.model, event.output_mode or turn.output_mode
        turn.fell_back = turn.fell_back or event.model is not None
        turn.needs_reply, turn.failures, turn.retry_at = True, 0, None
        self._note_prefix(submission)

    def on_nudged(self, event: events.Nudged) -> None:
        submission, turn = self._turn(event)
        turn.needs_reply, turn.stopping = True, event.stop_reason
        turn.corrections += event.stop_reason is None
        self.transcript.entries.append(
            HistoryItem("user", [text_block(event.text)], "runtime", event.timestamp, submission.id)
        )

    def on_tool_began(self, event: events.ToolBegan) -> None:
        self._turn(event)[1].call(event.call_id).began = True

    def on_tool_returned(self, event: events.ToolReturned) -> None:
        submission, turn = self._turn(event)
        call = turn.call(event.call_id)
        call.result = event
        turn.corrections += call.name == output.OUTPUT_TOOL and event.error is not None
        if not call.deferred:
            self._add_result(submission, call, result_block(call.id, event.output, event.error), event.timestamp)

    def _add_result(self, submission: Submission, call: ToolUse, block: Block, at: datetime) -> None:
        assert submission.turn is not None
        limit = submission.turn.settings.tool_result_limit
        self.transcript.entries.append(HistoryItem("user", [block], "tool", at, submission.id, limit))

    def on_spent(self, event: common.Spent) -> None:
        submission = self.submissions[event.submission_id or ""]
        self._count(submission, event.usage)
        for settled in event.actions or ():
            submission.settled.append(settled)
            self._add_notice(sub_agents_entry(settled, event.timestamp, submission.id))

    def on_denied(self, event: events.Denied) -> None:
        """For the audit."""

    def on_action_requested(self, event: events.ActionRequested) -> None:
        submission, call = self.calls_by_ref[event.ref]
        call.action = self.open_actions[event.ref] = ActionCall(submission, call, event, self.commit_trace)

    def on_approval_requested(self, event: common.ApprovalRequested) -> None:
        super().on_approval_requested(event)
        self.open_actions[event.ref].await_approval(event)

    def on_decided(self, event: common.Decided | common.ApprovalWithdrawn) -> None:
        self.open_actions[self.approvals.requests[event.approval].ref].decision = event

    def on_approval_withdrawn(self, event: common.ApprovalWithdrawn) -> None:
        super().on_approval_withdrawn(event)
        self.on_decided(event)

    def on_action_began(self, event: events.ActionEvent | events.ActionWoken) -> None:
        self.open_actions[event.ref].absorb(event)

    on_action_waits = on_action_woken = on_action_in_doubt = on_action_began

    def on_action_ended(self, event: events.ActionEnded) -> None:
        action = self.open_actions.pop(event.ref)
        action.absorb(event)
        if action.call.deferred or action.call.result is not None:  # its place in the history has passed
            self._add_notice(action.outcome_entry(event.timestamp))
            action.call.result = action.call.result or action.result()

    def on_action_corrected(self, event: events.ActionCorrected) -> None:
        action = self.calls_by_ref[event.ref][1].action
        assert action is not None
        action.absorb(event)
        self._add_notice(action.outcome_entry(event.timestamp))

    def on_noticed(self, event: common.Noticed) -> None:
        super().on_noticed(event)
        self._claim(event)
        self._add_notice(sent_notice(event.text, event.source, event.sent_by, event.inform_model, event.timestamp))

    def _add_notice(self, entry: HistoryItem) -> None:
        (self.notices if self.active else self.transcript.entries).append(entry)

    def on_admitted(self, event: Event) -> None:
        self.transcript.entries += self.notices
        self.notices = []

    def on_parked(self, event: events.Parked) -> None:
        submission, turn = self._turn(event)
        for call in turn.open_calls:
            assert call.action is not None
            call.deferred = True
            self._add_result(submission, call, result_block(call.id, call.action.pending(), None), event.timestamp)
        self.parked[submission.id], submission.is_parked = submission, True
        self._vacate(event)

    def on_turn_resumed(self, event: events.TurnResumed) -> None:
        submission = self.active = self.parked.pop(event.submission_id)
        submission.is_parked = False
        self._note_prefix(submission)
        text = "What was pending has ended, as reported above. Carry on with the request that it was for."
        self.transcript.entries.append(notice_entry(text, "runtime", "runtime", event.timestamp, submission.id))

    def _vacate(self, event: Event) -> None:
        self.active = None
        self.on_admitted(event)
        self.transcript.entries += self.held_back
        self.held_back = []

    def on_asked(self, event: common.Asked) -> None:
        if event.awaited:
            self.calls_by_ref[event.ref][1].asked = event.to
        else:
            self.asked_once.add(event.ref)

    def on_answered(self, event: common.Answered) -> None:
        submission, call = self.calls_by_ref[event.ref]
        call.answer = event
        submission.settled += event.actions or ()
        self._count(submission, event.usage)

    def on_compacted(self, event: events.Compacted) -> None:
        submission, turn = self._turn(event)
        self._count(submission, {event.model: event.usage})
        if event.summary is not None:
            after = self.transcript.entries[event.upto :]
            self.transcript.compact(event.summary, event.upto, [] if turn.input[-1] in after else turn.input)
        turn.compacting = bool(event.partial)
        if not event.partial:
            turn.must_compact, turn.compacted_at_step = False, len(turn.steps)
            turn.compacted_by_force = turn.compacted_by_force or event.forced
        turn.needs_reply, turn.failures, turn.retry_at = True, 0, None

    def on_completed(self, event: events.SubmissionEnded) -> None:
        submission = self.submissions.setdefault(event.submission_id, Submission(event.submission_id, None))
        submission.end = event
        self.pending.pop(submission.id, None)
        self.parked.pop(submission.id, None)
        self._claim(event)
        if submission is self.active:
            self._vacate(event)
        if submission.turn is not None and submission.turn.started.end_hook:
            self.owed_hooks.append(OwedHook("on_turn_end", submission, self.reports.state))

    on_aborted = on_skipped = on_completed

    def on_errored(self, event: events.Errored) -> None:
        if event.withdrawn and event.error and (turn := self.submissions[event.submission_id].turn) is not None:
            self.transcript.withdraw(turn.input, results_too=event.error.code == "refusal")
        self.on_completed(event)

    def on_notified(self, event: events.Notified) -> None:
        self.submissions[event.submission_id].notified = True

    def on_messages_added(self, event: events.MessagesAdded) -> None:
        self._claim(event)
        self.call_ids |= call_ids(event.messages)
        entries = self.held_back if self.active else self.transcript.entries
        entries += [
            HistoryItem(message.role, blocks_of(message), "added", event.timestamp) for message in event.messages
        ]
        if event.idempotency_key is not None:
            self.keys["add_messages", event.idempotency_key] = event.digest

    def on_cleared(self, event: events.Cleared) -> None:
        self.transcript = Transcript()

    def on_report_received(self, event: events.ReportReceived) -> None:
        self._claim(event)
        self._line_up(event)

    def on_report_dropped(self, event: events.ReportDropped) -> None:
        self._line_up(event)

    def _line_up(self, event: events.Report) -> None:
        for report, state in self.reports.receive(event):
            if report.kind == "notice":
                self._add_notice(sent_notice(**report.data, at=event.timestamp))
            if report.hook:
                self.owed_hooks.append(OwedHook(f"on_workflow_{report.kind}", report, state))

    def on_hook_ran(self, event: events.HookRan) -> None:
        self.owed_hooks.popleft()

"""A conversation, as a state machine. Each submission goes

    pending ──▶ running ⇄ waiting ──▶ completed | errored
        └──────────┴──▶ aborted (cancelled) | skipped (cleared before its turn)

and then, if something waited for it, is notified. One turn runs at a time, in log order. Commands are decided here;
what a turn does after each reply is decided in follow_up.py.
"""

from collections import deque
from datetime import datetime
from typing import NamedTuple

from perdure_agent import output
from perdure_agent.model import ModelRequest
from perdure_agent.reports import Reports
from perdure_agent.transcript import Entry, Transcript, blocks_of, check_messages, result_block, text_block
from perdure_agent.turn import KEPT_REPLIES, Call, Submission, Turn, TurnStep
from perdure_shared import limits, usage
from perdure_shared.aggregate import Aggregate, Verdict
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.identity import Caller
from perdure_shared.messages import (
    AddMessages,
    CancelSubmission,
    ChatMessage,
    Clear,
    MarkNotified,
    Report,
    Resolve,
    Submit,
)
from perdure_shared.subjects import Address
from perdure_shared.values import Json, digest
from perdure_shared.views import SubmissionStatus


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
        self.held_back: list[Entry] = []  # added during a turn
        self.added_keys: dict[str, str | None] = {}
        self.calls_by_ref: dict[str, tuple[Submission, Call]] = {}
        self.asked_once: set[str] = set()
        self.spend: usage.Spend = {}
        self.reports = Reports()
        self.owed_hooks: deque[OwedHook] = deque()

    def next_up(self, now: datetime) -> Submission | None:
        """The submission that there is work on."""
        if self.active is None:
            return next(iter(self.pending.values()), None)
        return self.active if self.active.status(now) == "running" else None

    def next_due(self) -> datetime | None:
        return self.active.turn.retry_at if self.active and self.active.turn else None

    def is_done_after(self, submission: Submission) -> bool:
        """Whether nothing at all is left to do once this submission's turn has ended."""
        return not (self.pending or self.owed_hooks or (submission.turn and submission.turn.end_hook))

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
        return SubmissionStatus(
            conversation=self.id,
            submission_id=submission.id,
            status=submission.status(now),
            source=submitted.source if submitted else None,
            output=end.output if end else None,
            stop_reason=end.stop_reason if isinstance(end, events.Completed) else None,
            error=end.error if end else None,
            usage=usage.total(submission.spend),
            metadata=submitted.metadata if submitted else None,
        )

    # Commands

    def submit(self, command: Submit, caller: Caller) -> Verdict:
        messages = command.messages or [ChatMessage(role="user", content=command.prompt or "")]
        fingerprint = digest([message.model_dump() for message in messages], command.output_schema, command.metadata)
        key = command.idempotency_key
        id = command.submission_id or (caller.derived_id if key is None else digest(self.id, key))
        if (known := self.by_key.get(key or "") or self.submissions.get(id)) is not None:
            self._check_repeat(known, command, fingerprint)
            return Verdict([], {"submission_id": known.id, "duplicate": True})
        self._check_new(command, messages, caller)
        submitted = events.Submitted(
            submission_id=id,
            messages=messages,
            digest=fingerprint,
            principal=caller.principal,
            source=command.reply_to.kind if command.reply_to else "client",
            idempotency_key=key,
            output_schema=command.output_schema,
            metadata=command.metadata,
            reply_to=command.reply_to,
            budgets=command.budgets,
            depth=command.depth or None,
        )
        return Verdict([submitted], {"submission_id": id, "duplicate": False}, wakes=True)

    def _check_repeat(self, known: Submission, command: Submit, fingerprint: str) -> None:
        if known.submitted is None:
            if command.reply_to is not None:  # whoever cancelled it, something may be waiting for it
                raise Refusal("conflict", "the submission was cancelled before it arrived")
        elif known.submitted.digest != fingerprint or command.submission_id not in (None, known.id):
            field = "idempotency_key" if command.idempotency_key in self.by_key else "submission_id"
            raise Refusal("conflict", f"{field}: submission {known.id!r} exists, with another payload")

    def _check_new(self, command: Submit, messages: list[ChatMessage], caller: Caller) -> None:
        command.check_depth()
        caller.check_new_id(command.submission_id or "", "submission_id")
        self._check_creation(caller)
        check_messages(messages, "messages" if command.messages else "prompt")
        if messages[-1].role != "user":
            raise Refusal("invalid", "messages: the last must be the user's")
        if command.output_schema is not None:
            output.check_schema(command.output_schema)
        if len(self.pending) >= limits.PENDING_SUBMISSIONS:
            raise Refusal("too_large", f"{self.address} already has {limits.PENDING_SUBMISSIONS:,} pending submissions")

    def _check_creation(self, caller: Caller) -> None:
        if not self.exists:
            caller.check_new_id(self.id, "conversation")

    def cancel(self, command: CancelSubmission, caller: Caller) -> Verdict:
        submission = self.submissions.get(command.submission_id)
        if submission is None:  # the cancel overtook its submit, and stands as a tombstone
            self._check_creation(caller)
            caller.check_new_id(command.submission_id, "submission_id")
            submission = Submission(command.submission_id, None)
        if submission.end is not None:
            return Verdict([], {"submission_id": submission.id, "status": submission.end.TOPIC})
        why = Failure(code="aborted", message=command.reason or f"cancelled by {caller.principal}")
        receipt = {"submission_id": submission.id, "status": "aborted"}
        return Verdict(self.end(submission, events.Aborted, why), receipt, wakes=submission is self.active)

    def clear(self, command: Clear, caller: Caller) -> Verdict:
        if not self.exists:
            return Verdict([], {"skipped": 0, "aborted": 0})
        reason = command.reason or f"the conversation was cleared by {caller.principal}"
        skipped = [it.ended(events.Skipped, Failure(code="skipped", message=reason)) for it in self.pending.values()]
        aborted = self.end(self.active, events.Aborted, Failure(code="aborted", message=reason)) if self.active else []
        receipt = {"skipped": len(skipped), "aborted": int(bool(aborted))}
        return Verdict([*skipped, *aborted, events.Cleared(reason=command.reason)], receipt, wakes=bool(aborted))

    def add_messages(self, command: AddMessages, caller: Caller) -> Verdict:
        key = command.idempotency_key
        fingerprint = None if key is None else digest([message.model_dump() for message in command.messages])
        if key in self.added_keys:
            if self.added_keys[key] != fingerprint:
                raise Refusal("conflict", f"idempotency_key: {key!r} was already used for other messages")
            return Verdict([], {"duplicate": True})
        self._check_creation(caller)
        check_messages(command.messages, "messages")
        added = events.MessagesAdded(
            messages=command.messages, principal=caller.principal, idempotency_key=key, digest=fingerprint
        )
        return Verdict([added], {"duplicate": False})

    def mark_notified(self, command: MarkNotified, caller: Caller) -> Verdict:
        submission = self.submissions.get(command.submission_id)
        if submission is None or submission.end is None or submission.notified:
            return Verdict()
        return Verdict([events.Notified(submission_id=submission.id)])

    def resolve(self, command: Resolve, caller: Caller) -> Verdict:
        _, call = self.calls_by_ref.get(command.ref, (None, None))
        if call is None or not call.waits:
            return Verdict()
        wanted = call.result is None  # otherwise it is too late, but was paid for
        answered = common.Answered(
            ref=command.ref, output=command.output if wanted else None, error=command.error, usage=command.usage
        )
        return Verdict([answered], wakes=wanted)

    def report(self, command: Report, caller: Caller, hooks: frozenset[str]) -> Verdict:
        if not self.reports.is_news(command):
            return Verdict()
        fields = {
            name: getattr(command, name) for name in Report.model_fields.keys() & events.ReportReceived.model_fields
        }
        hook = f"on_workflow_{command.kind}" in hooks
        # It may release others that came early, and that do have hooks.
        return Verdict(
            [events.ReportReceived(**fields, principal=caller.principal, hook=hook or None)], wakes=bool(hooks)
        )

    def end(
        self, submission: Submission, kind: type[events.SubmissionEnded], error: Failure | None = None, **more: Json
    ) -> list[Event]:
        """Every open call gets a result that says what became of it, so that the history stays valid."""
        closing: list[Event] = []
        for call in submission.turn.open_calls if submission.turn else ():
            if call.waits and call.asked is not None:
                closing.append(common.Recalled(ref=call.ref, to=call.asked, reason=f"the turn was {kind.TOPIC}"))
            why = Failure(code="cancelled", message=f"the turn ended ({kind.TOPIC}) before this call returned")
            closing.append(events.ToolReturned(submission_id=submission.id, call_id=call.id, error=why))
        return [*closing, submission.ended(kind, error, **more)]

    # Events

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
        self.owner = self.owner or event.principal
        submission = Submission(event.submission_id, event)
        self.submissions[submission.id] = self.pending[submission.id] = submission
        if event.idempotency_key is not None:
            self.by_key[event.idempotency_key] = submission

    def on_configured(self, event: events.Configured) -> None:
        self.settings = event.settings

    def on_turn_started(self, event: events.TurnStarted) -> None:
        submission = self.active = self.pending.pop(event.submission_id)
        assert submission.submitted is not None and self.settings is not None
        input = [
            Entry(message.role, blocks_of(message), "submission", event.timestamp, submission.id)
            for message in submission.submitted.messages
        ]
        submission.turn = Turn(
            self.settings, self.settings.model, event.output_mode, input, bool(event.end_hook), bool(event.hook_code)
        )
        self._note_prefix(submission)
        self.transcript.entries += input

    def _note_prefix(self, submission: Submission) -> None:
        turn = submission.turn
        assert turn is not None
        prefix = turn.model, turn.settings.instructions, turn.settings.tools, turn.output_mode, submission.schema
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
        calls = [Call(use["id"], use["name"], use["input"], f"_{digest(*ref, use['id'])}") for use in uses]
        turn.steps.append(TurnStep(number, event.content, event.stop_reason, event.usage, calls))
        turn.needs_reply, turn.failures, turn.retry_at = False, 0, None
        self.calls_by_ref |= {call.ref: (submission, call) for call in calls}
        if kept:
            transcript = self.transcript
            transcript.entries.append(Entry("assistant", event.content, "model", event.timestamp, submission.id))
            transcript.tokens, transcript.measured = event.usage.total_tokens, len(transcript.entries)

    def on_model_failed(self, event: events.ModelFailed) -> None:
        submission, turn = self._turn(event)
        self._count(submission, {event.model: event.usage} if event.usage else None)
        turn.needs_reply, turn.retry_at = True, event.retry_at
        turn.failures += event.retry_at is not None
        turn.must_compact = turn.must_compact or event.error.code == "context_overflow"

    def on_adjusted(self, event: events.Adjusted) -> None:
        submission, turn = self._turn(event)
        turn.model, turn.output_mode = event.model or turn.model, event.output_mode or turn.output_mode
        turn.needs_reply, turn.failures, turn.retry_at = True, 0, None
        self._note_prefix(submission)

    def on_nudged(self, event: events.Nudged) -> None:
        submission, turn = self._turn(event)
        turn.needs_reply, turn.stopping = True, event.stop_reason
        turn.corrections += event.stop_reason is None
        self.transcript.entries.append(
            Entry("user", [text_block(event.text)], "runtime", event.timestamp, submission.id)
        )

    def on_tool_began(self, event: events.ToolBegan) -> None:
        self._turn(event)[1].call(event.call_id).began = True

    def on_tool_returned(self, event: events.ToolReturned) -> None:
        submission, turn = self._turn(event)
        call = turn.call(event.call_id)
        call.result = event
        turn.corrections += call.name == output.OUTPUT_TOOL and event.error is not None
        content = [result_block(call.id, event.output, event.error)]
        limit = turn.settings.tool_result_limit
        self.transcript.entries.append(Entry("user", content, "tool", event.timestamp, submission.id, limit))

    def on_asked(self, event: common.Asked) -> None:
        if event.awaited:
            self.calls_by_ref[event.ref][1].asked = event.to
        else:
            self.asked_once.add(event.ref)

    def on_answered(self, event: common.Answered) -> None:
        submission, call = self.calls_by_ref[event.ref]
        call.answer = event
        self._count(submission, event.usage)

    def on_compacted(self, event: events.Compacted) -> None:
        submission, turn = self._turn(event)
        self._count(submission, {event.model: event.usage})
        after = self.transcript.entries[event.upto :]
        self.transcript.compact(event.summary, event.upto, [] if turn.input[-1] in after else turn.input)
        turn.must_compact, turn.compacted_at_step, turn.needs_reply = False, len(turn.steps), True
        turn.compacted_by_force, turn.failures, turn.retry_at = turn.compacted_by_force or event.forced, 0, None

    def on_completed(self, event: events.SubmissionEnded) -> None:
        submission = self.submissions.setdefault(event.submission_id, Submission(event.submission_id, None))
        submission.end = event
        self.pending.pop(submission.id, None)
        if submission is self.active:
            self.active = None
            self.transcript.entries += self.held_back
            self.held_back = []
        if submission.turn is not None and submission.turn.end_hook:
            self.owed_hooks.append(OwedHook("on_turn_end", submission, self.reports.state))

    on_aborted = on_skipped = on_completed

    def on_errored(self, event: events.Errored) -> None:
        self.on_completed(event)
        if event.withdrawn and (turn := self.submissions[event.submission_id].turn) is not None:
            for entry in turn.input:
                entry.hidden = True

    def on_notified(self, event: events.Notified) -> None:
        self.submissions[event.submission_id].notified = True

    def on_messages_added(self, event: events.MessagesAdded) -> None:
        self.owner = self.owner or event.principal
        entries = self.held_back if self.active else self.transcript.entries
        entries += [Entry(message.role, blocks_of(message), "added", event.timestamp) for message in event.messages]
        if event.idempotency_key is not None:
            self.added_keys[event.idempotency_key] = event.digest

    def on_cleared(self, event: events.Cleared) -> None:
        self.transcript = Transcript()

    def on_report_received(self, event: events.ReportReceived) -> None:
        self.owner = self.owner or event.principal
        for report, state in self.reports.receive(event):
            if report.hook:
                self.owed_hooks.append(OwedHook(f"on_workflow_{report.kind}", report, state))

    def on_hook_ran(self, event: events.HookRan) -> None:
        self.owed_hooks.popleft()

"""A conversation with an agent. It hands each event to its agenda, which has its work, and then to its history.

Commands are decided in decisions.py. A submission's states are in turn.py.
"""

from collections.abc import Container, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from perdure_agent.conversation.agenda import Agenda, OwedHook
from perdure_agent.conversation.history import History
from perdure_agent.conversation.items import HistoryItem, sent_notice
from perdure_agent.conversation.past import Past
from perdure_agent.conversation.reports import Reports
from perdure_agent.conversation.transcript import Transcript
from perdure_agent.conversation.turn import Submission
from perdure_agent.models import output
from perdure_agent.models.model import ModelRequest
from perdure_agent.models.tool_schemas import in_current_dialect
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Waits
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Ended, Event
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import Commit
from perdure_shared.store.forgetting import Fingerprints, Table
from perdure_shared.store.tickets import Tickets
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import (
    ConversationStatus,
    HistoryMessage,
    SubmissionStatus,
    describe_doubt,
    describe_question,
)

_CONTEXT_MESSAGES = 12


class Conversation(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.agenda = Agenda(address)
        self.words = History(self.agenda)
        self.reports = Reports()
        self.past = Past(self.agenda, self.approvals)
        self.by_key = self.past.by_key
        self.asked_once = Fingerprints()

    @property
    def submissions(self) -> Mapping[str, Submission]:
        return self.agenda.submissions

    @property
    def actions(self) -> ActionCalls:
        return self.agenda.actions

    @property
    def tickets(self) -> Tickets:
        return self.agenda.tickets

    @property
    def transcript(self) -> Transcript:
        return self.words.transcript

    @property
    def history(self) -> list[HistoryItem]:
        return self.transcript.entries + self.words.notices

    @property
    def outcome(self) -> str | None:
        return "idle" if self.agenda.is_empty and not self.awake else None

    def request(self, submission: Submission) -> ModelRequest:
        """What the model is sent next. It follows from the log alone."""
        turn, schema = submission.begun_turn, submission.schema
        by_tool = [output.output_tool(schema)] if schema is not None and turn.output_mode == "tool" else []
        return ModelRequest(
            model=turn.model,
            system=turn.settings.instructions,
            messages=self.transcript.messages(),
            max_tokens=turn.settings.max_tokens,
            tools=[*turn.settings.tools, *by_tool],
            output_schema=in_current_dialect(schema) if schema is not None and turn.output_mode == "native" else None,
            options={**turn.options, **turn.carried},
            step=len(turn.steps),
        )

    def admit_notices(self, submission: Submission) -> list[Event]:
        """Before a model call, unless that carries on a reply or is a trial of what the provider takes."""
        steps = submission.begun_turn.steps
        transcript = self.transcript
        if not self.words.notices or submission.end is not None or transcript.trials:
            return []
        if steps and (steps[-1].stop_reason == "pause_turn" or (steps[-1].calls and transcript.shown().open_calls)):
            return []
        return [events.Admitted(submission_id=submission.id)]

    def _calls_of(self, submission: Submission) -> list[ActionCall]:
        return [it for it in self.actions.open.values() if it.request.submission_id == submission.id]

    def waits_of(self, submission: Submission) -> Waits:
        calls = self._calls_of(submission)
        uses = submission.open_calls
        own = Waits(
            approvals=[
                self.approvals.view(it.approval) for it in calls if it.approval and it.state is CallState.UNDECIDED
            ],
            questions=[describe_question(it.open_question) for it in uses if it.open_question],
            in_doubt=any(it.doubt for it in calls),
        )
        return Waits.of_all([own, *(it.waits for it in uses if it.heard)])

    def about_end(self, ended: Ended, decided: Sequence[Event]) -> dict[str, Json]:
        assert isinstance(ended, events.SubmissionEnded)
        id = ended.submission_id
        known = self.submissions.get(id)
        just_now = (it for it in decided if isinstance(it, events.Submitted) and it.submission_id == id)
        submitted = known.submitted if known else next(just_now, None)
        return {} if submitted is None else {"owner": submitted.principal, "metadata": submitted.metadata}

    def view(self, submission: Submission, now: datetime) -> SubmissionStatus:
        end, submitted = submission.end, submission.submitted
        calls = self._calls_of(submission)
        waits = self.waits_of(submission)
        return SubmissionStatus(
            conversation=self.id,
            submission_id=submission.id,
            status=self.agenda.status_of(submission, now),
            source=submitted.source if submitted else None,
            output=end.output if end else None,
            stop_reason=end.stop_reason if isinstance(end, events.Completed) else None,
            error=end.error if end else None,
            approvals=waits.approvals,
            questions=waits.questions,
            in_doubt=[describe_doubt(it.doubt) for it in calls if it.doubt],
            actions=list(submission.settled),
            waiting_for=self.agenda.waiting_for(submission, now),
            usage=usage.total(submission.spend),
            metadata=submitted.metadata if submitted else None,
        )

    def context_of(self, request: common.ApprovalRequested) -> list[HistoryMessage]:
        earlier = [item for item in self.transcript.entries if item.at <= request.timestamp and not item.hidden]
        return [item.view() for item in earlier[-_CONTEXT_MESSAGES:]]

    def summary(self) -> ConversationStatus:
        waits = Waits.of_all([self.waits_of(it) for it in self.agenda.begun])
        return ConversationStatus(
            conversation=self.id,
            owner=self.owner or self.begun_by,
            state=self.reports.state,
            usage=usage.total(self.agenda.spend),
            running=self.agenda.active_id,
            pending=len(self.agenda.pending),
            version=self.commits,
            approvals=waits.approvals,
            questions=waits.questions,
            in_doubt=self.actions.doubts(),
            tenant=self.address.tenant,
        )

    # Forgetting

    @property
    def weight(self) -> int:
        return self.log_bytes - self.past.bytes_forgotten

    @property
    def tables(self) -> list[Table[Any, Any]]:
        return [*super().tables, *self.past.tables, self.reports.lines]

    def forget_old(self, keep: Container[object]) -> None:
        super().forget_old(keep)
        self.past.forget_old(self.transcript, self.log_bytes, keep)
        self.reports.lines.forget_oldest(keep, lambda line: not line.early)

    def check_remembered(self, absorbed: Sequence[Event], /) -> None:
        self.past.check_remembered(absorbed)
        for event in absorbed:
            if isinstance(event, events.Report):
                self.reports.lines.check((event.workflow, event.run_id))

    def recall_from(self, other: Self) -> None:
        super().recall_from(other)
        self.past.note_recalled(self.log_bytes)

    # Events

    def absorb(self, commit: Commit, absorbed: Sequence[Event], /) -> None:
        self.agenda.trace = commit.cause.trace
        super().absorb(commit, absorbed)

    def handle(self, event: Event) -> None:
        if (handler := getattr(self, f"on_{event.TOPIC}", None)) is not None:
            handler(event)
        self.agenda.absorb(event)
        self.words.absorb(event)
        self.past.absorb(event, self.log_bytes)

    def note_progress(self) -> None:
        """Going back into line is none, or a call that kills its process would never be found out."""
        if (active := self.agenda.active) is None or not self.agenda.queued_for(active):
            super().note_progress()

    def _claim(self, event: Event) -> None:
        self.owner = self.owner or events.claimant(event)
        self.begun_by = self.begun_by or getattr(event, "principal", None)

    on_aborted = _claim

    def on_submitted(self, event: events.Submitted) -> None:
        self._claim(event)
        if event.idempotency_key is not None:
            self.by_key[event.idempotency_key] = event.submission_id

    def on_noticed(self, event: common.Noticed) -> None:
        super().on_noticed(event)
        self._claim(event)

    def on_messages_added(self, event: events.MessagesAdded) -> None:
        self._claim(event)
        if event.idempotency_key is not None:
            self.keys["add_messages", event.idempotency_key] = event.digest

    def on_asked(self, event: common.Asked) -> None:
        if not event.awaited:
            self.asked_once.add(event.ref)

    def on_report_received(self, event: events.ReportReceived) -> None:
        self._claim(event)
        self._line_up(event)

    def _line_up(self, event: events.Report) -> None:
        for report, state in self.reports.receive(event):
            if report.kind == "notice":
                self.words.add_notice(sent_notice(**report.data, at=event.timestamp))
            if report.hook:
                self.agenda.owed_hooks.append(OwedHook(f"on_workflow_{report.kind}", report, state))
        self.agenda.state = self.reports.state

    on_report_dropped = _line_up

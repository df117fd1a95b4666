"""What a long conversation forgets: submissions that are over, with their calls, and words that a summary covers."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any

from perdure_agent.conversation.agenda import Agenda
from perdure_agent.conversation.transcript import Transcript
from perdure_agent.conversation.turn import Submission
from perdure_shared import limits
from perdure_shared.actions.call import ActionCall
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store.approvals import Approvals
from perdure_shared.store.forgetting import Table

_ALWAYS_KEPT = 8  # whatever they weigh, since their senders are about to ask for them
_AT_ONCE = 16


class Past:
    def __init__(self, agenda: Agenda, approvals: Approvals) -> None:
        self.by_key: Table[str, str] = Table()  # for each idempotency key, its submission
        self._submissions: Table[str, Submission] = Table()
        self._makers: Table[str, str] = Table()
        self._calls: Table[str, ActionCall] = Table()
        agenda.submissions = self._submissions
        agenda.makers = self._makers
        agenda.actions.by_ref = self._calls
        self._agenda = agenda
        self._approvals = approvals
        # These three are places in the conversation's log, in bytes.
        self._ended_at: OrderedDict[str, int] = OrderedDict()
        self._forgotten_to = 0
        self._summarized_to = 0

    @property
    def tables(self) -> list[Table[Any, Any]]:
        approvals = self._approvals
        return [self._submissions, self._makers, self._calls, self.by_key, approvals.requests, approvals.outcomes]

    @property
    def bytes_forgotten(self) -> int:
        return min(self._forgotten_to, self._summarized_to)

    def absorb(self, event: Event, log_bytes: int) -> None:
        if isinstance(event, events.SubmissionEnded):
            self._ended_at[event.submission_id] = log_bytes
        elif isinstance(event, events.Cleared) or (isinstance(event, events.Compacted) and event.summary):
            self._summarized_to = log_bytes

    def note_recalled(self, log_bytes: int) -> None:
        for submission in self._submissions.values():
            if submission.end is not None:
                self._ended_at.setdefault(submission.id, log_bytes)

    def check_remembered(self, absorbed: Sequence[Event]) -> None:
        if not self._forgotten_to:
            return
        for event in absorbed:
            self._submissions.check(vars(event).get("submission_id"))
            self._makers.check(vars(event).get("ref"))

    def forget_old(self, transcript: Transcript, log_bytes: int, keep: Container[object]) -> None:
        for _ in range(_AT_ONCE):
            if not self._has_too_much(log_bytes):
                return
            id, ended_at = self._ended_at.popitem(last=False)
            submission = self._submissions[id]
            names = self._names_of(submission)
            if not self._is_over(submission, names) or any(name in keep for _, name in names):
                self._ended_at[id] = log_bytes
                continue
            for table, name in names:
                table.forget(name)
            assert submission.end is not None
            transcript.forget_summarized(until=submission.end.timestamp)
            self._forgotten_to = ended_at

    def _has_too_much(self, log_bytes: int) -> bool:
        if len(self._ended_at) > limits.SUBMISSIONS_IN_MEMORY:
            return True
        is_far_behind = log_bytes - next(iter(self._ended_at.values()), log_bytes) > limits.SUBMISSION_BYTES_IN_MEMORY
        return is_far_behind and len(self._ended_at) > _ALWAYS_KEPT

    def _names_of(self, submission: Submission) -> list[tuple[Table[str, Any], str]]:
        names: list[tuple[Table[str, Any], str]] = [(self._submissions, submission.id)]
        if submission.submitted is not None and submission.submitted.idempotency_key is not None:
            names.append((self.by_key, submission.submitted.idempotency_key))
        refs = {call.ref: None for step in submission.steps for call in step.calls}
        if not refs:
            return names
        names += [(table, ref) for ref in refs for table in (self._makers, self._calls)]
        for id, request in self._approvals.requests.items():
            if request.ref in refs:
                names += [(self._approvals.requests, id), (self._approvals.outcomes, id)]
        return names

    def _is_over(self, submission: Submission, names: list[tuple[Table[str, Any], str]]) -> bool:
        agenda = self._agenda
        if submission.reply_to is not None and not submission.notified:
            return False
        if any(owed.about == submission.id for owed in agenda.owed_hooks):
            return False
        return not any(name in agenda.actions.open for table, name in names if table is self._calls)

"""One call of an action, as its conversation knows it. It outlives its turn: once begun, it is followed to its end."""

from dataclasses import dataclass
from datetime import datetime

from perdure_agent.conversation.transcript import HistoryItem, notice_entry, shorten
from perdure_agent.conversation.turn import Submission, ToolUse
from perdure_shared.domain.shapes import SettledAction
from perdure_shared.errors import Corrupt, Failure
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json, dumps

_WAITS_FOR = {
    "approval": "approval",
    "attempt": "another attempt with the same key",
    "lock": "another attempt that holds its lock",
    "hold": "an operator to release actions, after a restore",
    "doubt": "its outcome, which is in doubt",
    "retry": "its next attempt",
    "scopes": "the app's scopes function, which fails",
}
_BEFORE_AN_ATTEMPT = ("lock", "attempt", "hold", "scopes")
_SHOWN_CHARACTERS = 10_000


@dataclass(eq=False)
class ActionCall:
    submission: Submission
    call: ToolUse
    request: events.ActionRequested
    trace: str | None = None
    approval: common.ApprovalRequested | None = None
    decision: common.Decided | common.ApprovalWithdrawn | None = None
    began: bool = False
    doubt: events.ActionInDoubt | None = None
    wait: events.ActionWaits | None = None
    waits_so_far: int = 0
    wakes: int = 0
    late: events.ActionWoken | events.ActionCorrected | None = None
    end: events.ActionEnded | None = None

    @property
    def ref(self) -> str:
        return self.call.ref

    @property
    def undecided(self) -> bool:
        return self.approval is not None and self.decision is None

    @property
    def due(self) -> datetime | None:
        if self.approval is not None and self.undecided:
            return self.approval.expires_at
        return self.wait.until if self.wait else None

    def waits(self, now: datetime) -> bool:
        """A wake that came while the call was still deciding to wait counts too."""
        wait = self.wait
        if self.submission.end is not None and wait is not None and wait.on in _BEFORE_AN_ATTEMPT:
            return False  # it will make no attempt now, so has nothing to wait for
        asleep = wait is not None and wait.wakes == self.wakes and (wait.on != "approval" or self.undecided)
        return asleep and (self.due is None or self.due > now)

    @property
    def waits_for(self) -> str:
        reason = _WAITS_FOR[self.wait.on if self.wait else "approval"]
        return f"{self.request.action} waits for {reason}"

    def pending(self) -> dict[str, Json]:
        message = f"{self.waits_for}. Do not call it again: a notice will give its outcome."
        return {"status": "pending", "message": message}

    def result(self) -> events.ToolReturned:
        assert self.end is not None
        output = {"missing_scopes": self.end.missing} if self.end.missing else self.end.output
        error = self.end.error
        if self.late is not None:
            output, error = self.late.output, None
        return events.ToolReturned(submission_id=self.submission.id, call_id=self.call.id, output=output, error=error)

    def outcome_entry(self, at: datetime) -> HistoryItem:
        result, request = self.result(), self.request
        outcome = (
            f"was not carried out: {result.error}" if result.error else f"is done: {dumps(result.output).decode()}"
        )
        approver = f", approved by {self.decision.by}," if isinstance(self.decision, common.Approved) else ""
        text = f"The call {self.call.id} of {request.action} with {dumps(request.input).decode()}{approver} {outcome}"
        return notice_entry(
            shorten(text, _SHOWN_CHARACTERS), f"action {request.action}", "action", at, self.submission.id
        )

    def cut_short(self, why: str) -> list[Event]:
        """Its turn is ending."""
        place = {"submission_id": self.submission.id}
        if self.end is not None:
            return [self.result()]
        if self.began:
            error = Failure(code="in_progress", message=f"{why} after this had begun; a notice will give its outcome")
            return [events.ToolReturned(**place, call_id=self.call.id, error=error)]
        error = Failure(code="cancelled", message=f"{why}, so nothing was done")
        returned = [] if self.call.deferred else [events.ToolReturned(**place, call_id=self.call.id, error=error)]
        return [*self.withdrawal(why), events.ActionEnded(**place, ref=self.ref, error=error), *returned]

    def withdrawal(self, why: str) -> list[Event]:
        if self.approval is None or not self.undecided:
            return []
        return [common.ApprovalWithdrawn(approval=self.approval.approval, reason=why)]

    def passed_up(self, ended: events.ActionEnded) -> events.ActionEnded:
        submitted = self.submission.submitted
        parent = submitted.reply_to if submitted and self.submission.end else None
        if parent is None or parent.kind != "agent" or ended.error or ended.repeat:
            return ended
        settled = SettledAction(action=self.request.action, input=self.request.input, output=ended.output)
        return ended.model_copy(update={"reply_to": parent, "settled": settled})

    def await_approval(self, event: common.ApprovalRequested) -> None:
        if event.input != self.request.input:
            raise Corrupt("an approval shows other input than its action has")
        self.approval, self.decision = event, None

    def absorb(self, event: Event) -> None:
        was_settled = self._is_settled
        match event:
            case events.ActionBegan():
                self.began = True
            case events.ActionWaits():
                self.wait, self.waits_so_far = event, self.waits_so_far + (event.on != "approval")
            case events.ActionWoken():
                self.wakes, self.late = self.wakes + 1, event if event.late else self.late
            case events.ActionInDoubt():
                self.doubt = event
            case events.ActionEnded():
                self.end = event
            case events.ActionCorrected():
                self.late = event
        if self._is_settled and not was_settled:
            settled = SettledAction(action=self.request.action, input=self.request.input, output=self.result().output)
            self.submission.settled.append(settled)

    @property
    def _is_settled(self) -> bool:
        return self.end is not None and (self.late is not None or not (self.end.error or self.end.repeat))


def sub_agents_entry(settled: SettledAction, at: datetime, submission_id: str) -> HistoryItem:
    what = f"{settled.action} with {dumps(settled.input).decode()}: {dumps(settled.output).decode()}"
    text = shorten(f"A sub-agent that was cancelled had carried out {what}", _SHOWN_CHARACTERS)
    return notice_entry(text, f"action {settled.action}", "action", at, submission_id)

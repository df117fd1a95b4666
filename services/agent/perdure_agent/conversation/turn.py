"""A submission, and the state of its turn."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from perdure_agent.conversation.transcript import HistoryItem
from perdure_agent.models.model import Block
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Lineage, SettledAction
from perdure_shared.errors import Failure
from perdure_shared.events import common, conversations
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import SubmissionState
from perdure_shared.wire.replies import text_of

if TYPE_CHECKING:
    from perdure_agent.conversation.action_call import ActionCall

KEPT_REPLIES = ("end_turn", "stop_sequence", "tool_use", "pause_turn")  # the others never enter the history
_POSTPONED_FOR = {
    "scopes": "the app's scopes function fails, and is tried again",
    "budget": "other model calls have reserved all that is left of a budget",
}


@dataclass(slots=True)
class ToolUse:
    id: str
    name: str
    input: dict[str, Json]
    ref: str  # names the call outside the conversation
    interruptions: int = 0
    began: bool = False
    asked: Address | None = None
    answer: common.Answered | None = None
    action: "ActionCall | None" = None
    deferred: bool = False  # the history has it as pending
    result: conversations.ToolReturned | None = None

    @property
    def is_elsewhere(self) -> bool:
        """With a sub-agent, or with the follower of its action."""
        return (self.asked is not None and self.answer is None) or (self.action is not None and self.action.end is None)

    def cut_short(self, submission_id: str, why: str) -> list[Event]:
        if self.action is not None:
            return self.action.cut_short(why)
        error = Failure(code="cancelled", message=f"{why} before this call returned")
        if self.began:
            error = Failure(code="in_doubt", message=f"{error.message}: whether it took effect is unknown")
        if self.asked and not self.answer:
            error = Failure(code="cancelled", message=f"{error.message}; a notice will tell of any action that it took")
        recalled = [common.Recalled(ref=self.ref, to=self.asked, reason=why)] if self.asked and not self.answer else []
        return [*recalled, conversations.ToolReturned(submission_id=submission_id, call_id=self.id, error=error)]


@dataclass(slots=True)
class TurnStep:
    """One reply of the model, and the tool calls in it."""

    number: int
    content: list[Block]
    stop_reason: str
    usage: usage.Usage
    calls: list[ToolUse]

    @property
    def text(self) -> str:
        return text_of(self.content)


@dataclass
class Turn:
    started: conversations.TurnStarted
    settings: conversations.TurnSettings
    model: str
    output_mode: conversations.OutputMode | None
    input: list[HistoryItem]
    started_in: int  # the commit
    steps: list[TurnStep] = field(default_factory=list)
    needs_reply: bool = True  # otherwise the last step is yet to be followed up
    corrections: int = 0
    stopping: str | None = None  # why the turn stops, once it has been asked for its answer
    failures: int = 0
    retry_at: datetime | None = None
    fell_back: bool = False
    must_compact: bool = False
    compacting: bool = False  # one round was not enough
    compacted_by_force: bool = False
    compacted_at_step: int | None = None
    spent_by_last_reply: tuple[usage.Spend, usage.Spend] = ({}, {})  # in the turn, and in its conversation

    @property
    def open_calls(self) -> list[ToolUse]:
        return [call for call in self.steps[-1].calls if call.result is None] if self.steps else []

    def call(self, call_id: str) -> ToolUse:
        return next(call for call in self.steps[-1].calls if call.id == call_id)

    def is_blocked(self, now: datetime) -> bool:
        if self.retry_at is not None and self.retry_at > now:
            return True
        calls = self.open_calls
        return bool(calls) and all(call.is_elsewhere for call in calls)


@dataclass
class Submission:
    id: str
    submitted: conversations.Submitted | None  # None if its cancel came first
    trace: str | None = None
    turn: Turn | None = None
    spend: usage.Spend = field(default_factory=dict)
    end: conversations.SubmissionEnded | None = None
    settled: list[SettledAction] = field(default_factory=list)
    notified: bool = False
    is_parked: bool = False
    postponed: conversations.Postponed | None = None
    postponements: int = 0

    def is_postponed(self, now: datetime) -> bool:
        return self.postponed is not None and self.postponed.until > now

    @property
    def schema(self) -> dict[str, Json] | None:
        return self.submitted.output_schema if self.submitted else None

    @property
    def principal(self) -> str:
        return self.submitted.principal if self.submitted else ""

    @property
    def lineage(self) -> Lineage:
        return (self.submitted and self.submitted.lineage) or Lineage()

    def status(self, now: datetime) -> SubmissionState:
        if self.end is not None:
            return self.end.TOPIC  # type: ignore[return-value]
        if self.turn is None:
            return "pending"
        return "waiting" if self.waiting_for(now) else "running"

    def waiting_for(self, now: datetime) -> list[str]:
        turn = self.turn
        if self.end is not None:
            return []
        if self.postponed is not None and self.is_postponed(now):
            return [_POSTPONED_FOR[self.postponed.on]]
        if turn is not None and self.is_parked and not turn.open_calls:
            return ["its actions have ended, and it goes on after the turn that is under way"]
        if turn is None or not turn.is_blocked(now):
            return []
        if any(call.action is not None and not call.action.waits(now) for call in turn.open_calls):
            return []
        reasons = [it.action.waits_for if it.action else f"{it.name} is with a sub-agent" for it in turn.open_calls]
        return reasons or [f"the model is tried again at {turn.retry_at:%Y-%m-%dT%H:%M:%SZ}"]

    def spent(self, spend: usage.Spend, actions: list[SettledAction] | None = None) -> common.Spent:
        reply_to = self.submitted.reply_to if self.submitted and self.end else None
        return common.Spent(usage=spend, actions=actions, submission_id=self.id, reply_to=reply_to)

    def ended(
        self,
        kind: type[conversations.SubmissionEnded],
        error: Failure | None = None,
        spent: usage.Spend | None = None,
        **more: Json,
    ) -> conversations.SubmissionEnded:
        """`spent` is what earlier events of the same commit add."""
        reply_to = self.submitted.reply_to if self.submitted else None
        return kind(
            submission_id=self.id,
            error=error,
            usage=usage.combine(self.spend, spent) or None,
            reply_to=reply_to,
            actions=self.settled or None,
            **more,
        )

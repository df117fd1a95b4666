"""A submission, and the state of its turn."""

from dataclasses import dataclass, field
from datetime import datetime

from perdure_agent.model import Block
from perdure_agent.transcript import Entry
from perdure_shared import usage
from perdure_shared.errors import Failure
from perdure_shared.events import common, conversations
from perdure_shared.messages import Place, SubmissionState
from perdure_shared.values import Json
from perdure_shared.views import text_of

KEPT_REPLIES = ("end_turn", "stop_sequence", "tool_use", "pause_turn")  # the others never enter the history


@dataclass(slots=True)
class Call:
    id: str
    name: str
    input: dict[str, Json]
    ref: str  # names the call outside the conversation
    interruptions: int = 0
    began: bool = False
    asked: Place | None = None
    answer: common.Answered | None = None
    result: conversations.ToolReturned | None = None

    @property
    def waits(self) -> bool:
        return self.asked is not None and self.answer is None


@dataclass(slots=True)
class TurnStep:
    """One reply of the model, and the tool calls in it."""

    number: int
    content: list[Block]
    stop_reason: str
    usage: usage.Usage
    calls: list[Call]

    @property
    def text(self) -> str:
        return text_of(self.content)


@dataclass
class Turn:
    settings: conversations.TurnSettings
    model: str
    output_mode: conversations.OutputMode | None
    input: list[Entry]
    end_hook: bool
    hook_code: bool
    steps: list[TurnStep] = field(default_factory=list)
    needs_reply: bool = True  # otherwise the last step is yet to be followed up
    corrections: int = 0
    stopping: str | None = None  # why the turn stops, once it has been asked for its answer
    failures: int = 0
    retry_at: datetime | None = None
    must_compact: bool = False
    compacted_by_force: bool = False
    compacted_at_step: int | None = None

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.steps[-1].calls if call.result is None] if self.steps else []

    def call(self, call_id: str) -> Call:
        return next(call for call in self.steps[-1].calls if call.id == call_id)

    def waits(self, now: datetime) -> bool:
        if self.retry_at is not None and self.retry_at > now:
            return True
        calls = self.open_calls
        return bool(calls) and all(call.waits for call in calls)


@dataclass
class Submission:
    id: str
    submitted: conversations.Submitted | None  # None in a tombstone
    turn: Turn | None = None
    spend: usage.Spend = field(default_factory=dict)
    end: conversations.SubmissionEnded | None = None
    notified: bool = False

    @property
    def schema(self) -> dict[str, Json] | None:
        return self.submitted.output_schema if self.submitted else None

    @property
    def principal(self) -> str:
        return self.submitted.principal if self.submitted else ""

    def status(self, now: datetime) -> SubmissionState:
        if self.end is not None:
            return self.end.TOPIC  # type: ignore[return-value]
        if self.turn is None:
            return "pending"
        return "waiting" if self.turn.waits(now) else "running"

    def ended(
        self, kind: type[conversations.SubmissionEnded], error: Failure | None = None, **more: Json
    ) -> conversations.SubmissionEnded:
        reply_to = self.submitted.reply_to if self.submitted else None
        return kind(submission_id=self.id, error=error, usage=self.spend or None, reply_to=reply_to, **more)

"""The events of a conversation."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from perdure_shared.errors import Failure
from perdure_shared.events.event import Ended, Event
from perdure_shared.messages import ChatMessage, ReplyTo, ReportKind
from perdure_shared.usage import Budget, Usage
from perdure_shared.values import Json

OutputMode = Literal["native", "tool"]


class Submitted(Event):
    """`source` is what began it: `client`, `workflow` or `agent`."""

    TOPIC = "submitted"
    submission_id: str
    messages: list[ChatMessage]
    digest: str
    principal: str
    source: str
    idempotency_key: str | None = None
    output_schema: dict[str, Json] | None = None
    metadata: dict[str, Json] | None = None
    reply_to: ReplyTo | None = None
    budgets: list[Budget] | None = None
    depth: int | None = None


class TurnSettings(BaseModel):
    """All that shapes a turn's requests besides the history."""

    model_config = ConfigDict(frozen=True)

    model: str
    instructions: str
    tools: list[dict[str, Json]]
    max_steps: int
    max_tokens: int
    stop_when: list[tuple[Literal["has_tool_call", "step_count_is"], Json]]
    tool_result_limit: int
    compact_at: int | None = None
    options: dict[str, Json]


class Configured(Event):
    """Holds for the turns that start after it, so it is recorded only when it changes."""

    TOPIC = "configured"
    settings: TurnSettings


class TurnEvent(Event):
    PROGRESS = True
    submission_id: str


class TurnStarted(TurnEvent):
    """`hook_code`: `before_turn` gave something that only running it again can supply."""

    TOPIC = "turn_started"
    output_mode: OutputMode | None = None
    end_hook: bool | None = None
    hook_code: bool | None = None


class Replied(TurnEvent):
    """A reply that was cut off or refused is paid for, but stays out of the history."""

    TOPIC = "replied"
    model: str
    content: list[dict[str, Json]]
    stop_reason: str
    usage: Usage


class ModelFailed(TurnEvent):
    TOPIC = "model_failed"
    model: str
    error: Failure
    usage: Usage | None = None
    retry_at: datetime | None = None


class Adjusted(TurnEvent):
    """The turn goes on with the fallback model, or with the output tool."""

    TOPIC = "adjusted"
    model: str | None = None
    output_mode: OutputMode | None = None


class Nudged(TurnEvent):
    """The runtime asks the model to correct its answer, or to give one before the turn stops."""

    TOPIC = "nudged"
    text: str
    stop_reason: str | None = None


class ToolBegan(TurnEvent):
    """Recorded only for a tool that must not run twice."""

    TOPIC = "tool_began"
    PROGRESS = False
    call_id: str


class ToolReturned(TurnEvent):
    """`input` is there if a hook rewrote it."""

    TOPIC = "tool_returned"
    call_id: str
    output: Json = None
    error: Failure | None = None
    input: dict[str, Json] | None = None


class Compacted(TurnEvent):
    """For the model, the summary replaces the first `upto` messages, except this turn's input."""

    TOPIC = "compacted"
    summary: str
    upto: int
    forced: bool
    model: str
    usage: Usage


class SubmissionEnded(Ended):
    submission_id: str


class Completed(SubmissionEnded):
    TOPIC = "completed"
    stop_reason: str


class Aborted(SubmissionEnded):
    TOPIC = "aborted"


class Skipped(SubmissionEnded):
    TOPIC = "skipped"


class Errored(SubmissionEnded):
    """With `withdrawn`, the provider could not read the input, so later turns do not show it to the model."""

    TOPIC = "errored"
    withdrawn: bool | None = None


class Notified(Event):
    """Whoever waited for the submission has been sent its outcome."""

    TOPIC = "notified"
    submission_id: str


class MessagesAdded(Event):
    TOPIC = "messages_added"
    messages: list[ChatMessage]
    principal: str
    idempotency_key: str | None = None
    digest: str | None = None


class Cleared(Event):
    TOPIC = "cleared"
    reason: str | None = None


class ReportReceived(Event):
    TOPIC = "report_received"
    workflow: str
    run_id: str
    generation: int
    number: int
    kind: ReportKind
    principal: str
    data: Json = None
    mode: Literal["set", "merge", "reset"] | None = None
    error: Failure | None = None
    hook: bool | None = None


class HookRan(Event):
    """The oldest hook call that was owed is done, or was given up."""

    TOPIC = "hook_ran"
    PROGRESS = True
    hook: str
    error: Failure | None = None

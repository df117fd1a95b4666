"""The events of a conversation."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from perdure_shared.domain.shapes import ChatMessage, Lineage, ReplyTo, ReportKind, SettledAction
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure
from perdure_shared.events.common import Noticed
from perdure_shared.events.event import Alerting, Ended, Event
from perdure_shared.values.json import Json

OutputMode = Literal["native", "tool"]


class Submitted(Event):
    """`source` is what began it: `client`, `workflow`, `agent` or `schedule`.

    `scope` is the one that its principal was found to hold, if the conversation is another's and the app has scopes.
    """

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
    lineage: Lineage | None = None
    scope: str | None = None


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
    api: str | None = None  # the model's, if its requests are translated to another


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
    hook_model: bool | None = None
    scopes: list[str] | None = None  # the most that `authorize_turn` left


class ModelCall(TurnEvent):
    sent: str | None = None  # a digest of the request, by which a replay shows that it has rebuilt the very same


class Replied(ModelCall):
    """A reply that was cut off or refused is paid for, but stays out of the history.

    `context_tokens` is the size of the context, if `usage` sums several calls. `carried` are options for the turn's
    later requests. With `verbatim`, its blank text goes back to the model too.
    """

    TOPIC = "replied"
    model: str
    content: list[dict[str, Json]]
    stop_reason: str
    usage: Usage
    context_tokens: int | None = None
    carried: dict[str, Json] | None = None
    verbatim: bool | None = None


class ModelFailed(ModelCall):
    TOPIC = "model_failed"
    model: str
    error: Failure
    usage: Usage | None = None
    retry_at: datetime | None = None


class Withheld(TurnEvent):
    """The provider rejected a request, so the next goes without these, and without the thinking and citations so far.

    That holds from then on if the provider replies to it. Until then, the next such event replaces it, and the end of
    the turn undoes it. A message is named by its index in the history, and a block by that and its own index.
    """

    TOPIC = "withheld"
    named: list[tuple[int, ...]] | None = None  # blocks that the provider named. The rest are guesses
    blocks: list[tuple[int, ...]] | None = None
    as_text: list[int] | None = None  # messages whose calls and results are shown as words
    messages: list[int] | None = None
    summary: bool | None = None


class Postponed(TurnEvent):
    """The turn cannot start, or cannot call its model, for now. It looks again at `until`."""

    TOPIC = "postponed"
    on: Literal["scopes", "budget"]
    until: datetime


class Adjusted(TurnEvent):
    """The turn goes on with the fallback model, or with the output tool.

    `api` and `options` are those of `model`. With `redeployed`, it is no fallback: a deploy changed the API.
    """

    TOPIC = "adjusted"
    model: str | None = None
    output_mode: OutputMode | None = None
    api: str | None = None
    options: dict[str, Json] | None = None
    redeployed: bool | None = None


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


class QuestionAsked(TurnEvent, Alerting):
    """The tool call `ref` waits for a person's answer."""

    TOPIC = "question_asked"
    ALERT = "question"
    ref: str
    question: str
    text: str
    answer_schema: dict[str, Json]
    asked_of: str
    expires_at: datetime | None = None


class QuestionClosed(Event):
    submission_id: str
    ref: str
    question: str


class QuestionAnswered(QuestionClosed):
    """`scope` is the one that `by` was found to hold, if the question was another's and the app has scopes."""

    TOPIC = "question_answered"
    answer: Json = None
    digest: str  # of the answer as it was sent
    by: str
    scope: str | None = None


class QuestionWithdrawn(QuestionClosed):
    TOPIC = "question_withdrawn"
    reason: str


class Compacted(ModelCall):
    """For the model, the summary replaces the first `upto` messages, except this turn's input.

    With `partial`, another round follows. Without a summary, the turn goes on uncompacted.
    """

    TOPIC = "compacted"
    summary: str | None = None
    upto: int
    partial: bool | None = None
    forced: bool
    model: str
    usage: Usage


class Parked(TurnEvent):
    """Its open calls are answered as pending, so that other turns can run while it waits for people."""

    TOPIC = "parked"


class TurnResumed(TurnEvent):
    TOPIC = "turn_resumed"


class Admitted(TurnEvent):
    """The notices that came during the turn enter the history, just before a model call."""

    TOPIC = "admitted"


class SubmissionEnded(Ended):
    submission_id: str
    actions: list[SettledAction] | None = None


class Completed(SubmissionEnded):
    TOPIC = "completed"
    stop_reason: str


class Aborted(SubmissionEnded):
    TOPIC = "aborted"
    principal: str | None = None  # if it came before its submit, since it may then create the conversation


class Skipped(SubmissionEnded):
    TOPIC = "skipped"


class Errored(SubmissionEnded):
    """With `withdrawn`, what the model has not yet accepted could fail later turns too, so they do not show it.

    With `input_only`, that is no more than this turn's input, and a summary that was made in vain for it is undone.
    """

    TOPIC = "errored"
    withdrawn: bool | None = None
    input_only: bool | None = None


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


class Report(Event):
    """Its place in the line of one run's reports."""

    workflow: str
    run_id: str
    generation: int
    number: int


class ReportDropped(Report):
    """It was refused, and those behind it need not wait for it."""

    TOPIC = "report_dropped"
    error: Failure


class ReportReceived(Report):
    """With `claims`, its principal becomes the owner of a conversation that has none."""

    TOPIC = "report_received"
    class_version = 2
    kind: ReportKind
    principal: str
    data: Json = None
    mode: Literal["set", "merge", "reset"] | None = None
    error: Failure | None = None
    hook: bool | None = None
    claims: bool | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["claims"] = True


class HookRan(Event):
    """The oldest hook call that was owed is done, or was given up."""

    TOPIC = "hook_ran"
    PROGRESS = True
    hook: str
    error: Failure | None = None


class HookFailed(Event):
    """A hook raised, and no other event has its traceback."""

    TOPIC = "hook_failed"
    hook: str
    error: Failure


def claimant(event: Event) -> str | None:
    """Who this event makes the owner of a conversation that has none yet."""
    if isinstance(event, Submitted | MessagesAdded | Aborted):
        return event.principal
    if isinstance(event, Noticed | ReportReceived) and event.claims:
        return event.principal
    return None

"""What queries answer with."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from perdure_shared.domain.people import Approval, Question
from perdure_shared.domain.shapes import Notice, Origin, SettledAction, Tenant
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure
from perdure_shared.events.actions import ActionInDoubt
from perdure_shared.events.conversations import QuestionAsked
from perdure_shared.events.schedules import Tick
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import DeliveryState, RunState, SubmissionState, owner_of
from perdure_shared.wire.doubts import may_be_running_until

StepState = Literal["running", "waiting", "completed", "failed", "abandoned"]
ENDED = frozenset({"completed", "errored", "cancelled", "aborted", "skipped"})


class View(BaseModel):
    """Unknown fields are ignored, so that a client can talk to a newer service."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Doubt(View):
    """An action whose outcome is unknown. `idempotency_key` is what to look for at the receiver.

    Until `may_be_running_until`, the receiver may have nothing yet and still get the request.
    """

    id: str
    action: str
    input: Json = None
    idempotency_key: str
    requester: str
    since: datetime
    deadline: datetime
    error: Failure
    tenant: Tenant = None
    may_be_running_until: datetime | None = None


class Decision(View):
    """Who approved, and why. Of several `approvers`, `by` is the last."""

    by: str
    approvers: list[str] = []
    reason: str | None = None
    at: datetime


class StepStatus(View):
    """How one step of a run stands. `deadline` is None once it has ended."""

    id: str
    kind: str
    status: StepState
    attempts: int
    started_at: datetime
    ended_at: datetime | None = None
    deadline: datetime | None = None
    error: Failure | None = None
    asked: str | None = None


class RunStatus(View):
    """How a run stands: its status, its `output` or `error`, its latest `steps`, and its usage.

    A restart or a `continue_as_new` begins a new `generation`. `approvals` and `questions` include those of the prompts
    and children that it waits on. `progress` is its latest report, and `state` is what `update_state` has made.
    """

    id: str
    workflow: str
    status: RunState
    generation: int
    version: int = 0
    owner: str | None = None
    output: Json = None
    error: Failure | None = None
    steps: list[StepStatus]
    step_count: int
    approvals: list[Approval]
    usage: Usage
    metadata: dict[str, Json] | None = None
    origin: Origin | None = None
    in_doubt: list[Doubt] = []
    waiting_for: list[str] = []  # why each of its actions waits, and what waits for a limit
    tenant: Tenant = None
    questions: list[Question] = []
    progress: Json = None
    state: dict[str, Json] = {}
    unread_signals: int = 0


class SubmissionStatus(View):
    """How a submission stands: its status, its `output` or `error`, what it waits for, and its usage."""

    conversation: str
    submission_id: str
    status: SubmissionState
    source: str | None = None
    output: Json = None
    stop_reason: str | None = None
    error: Failure | None = None
    approvals: list[Approval] = []
    questions: list[Question] = []
    in_doubt: list[Doubt] = []
    actions: list[SettledAction] = []
    waiting_for: list[str] = []
    usage: Usage
    metadata: dict[str, Json] | None = None


class Summary(View):
    """The fields that runs and submissions share in a list."""

    owner: str
    metadata: dict[str, Json] | None = None
    error: Failure | None = None
    created_at: datetime
    updated_at: datetime
    tenant: Tenant = None


class RunSummary(Summary):
    """A run, as `client.runs` lists it."""

    workflow: str
    id: str
    status: RunState


class SubmissionSummary(Summary):
    """A submission, as `client.submissions` lists it."""

    agent: str
    conversation: str
    submission_id: str
    status: SubmissionState
    source: str


class DeliverySummary(View):
    """The sending of one notice through one channel, as `client.deliveries` lists it."""

    channel: str
    id: str
    status: DeliveryState
    notice: Notice
    attempts: int
    error: Failure | None = None


class ScheduleStatus(View):
    """How a schedule stands: what it starts, its `last` and `next` ticks, and how many ticks are `running`."""

    name: str
    when: str
    timezone: str
    kind: str
    target: str
    principal: str
    paused: bool
    next: datetime | None = None
    last: Tick | None = None
    running: int
    tenant: Tenant = None
    declared: bool = True  # by the app, and not made at run time


class LimitStatus(View):
    """How a `Limit` stands: for one `key` if it has one, and for one `tenant` if each has its own.

    A tenant is told only of its own places and waiters. `held_until` is when a provider's `retry-after` ends.
    """

    name: str
    key: str | None = None
    tenant: Tenant = None
    at_once: int | None = None
    rate: str | None = None
    in_use: int
    waiting: int
    waiting_since: datetime | None = None
    held_until: datetime | None = None


class HistoryMessage(View):
    """One message in a conversation's history.

    `source` says where it came from: `submission`, `model`, `tool`, `added`, `action`, `notice` or `runtime`.
    """

    role: Literal["user", "assistant"]
    content: list[dict[str, Json]]
    source: str
    submission_id: str | None = None
    speaker: str | None = None  # the source of a notice
    sent_by: str | None = None
    shown_to_model: bool = True
    at: datetime

    @property
    def text(self) -> str:
        """The message's text blocks, joined. Other blocks are left out."""
        return text_of(self.content)


class ApprovalDetail(View):
    """An approval, with what an approver needs to decide it.

    `context` is the last messages before an action was asked for.
    """

    approval: Approval
    reason: str | None = None  # for its decision, or its withdrawal
    context: list[HistoryMessage] = []
    readable: bool = False  # whether the caller may read the whole run or conversation


class ConversationSummary(View):
    """A conversation, as a list shows it."""

    agent: str
    id: str
    owner: str
    turns: int
    created_at: datetime
    updated_at: datetime
    tenant: Tenant = None


class ConversationStatus(View):
    """How a conversation stands. `running` is the id of the active submission, and `pending` counts those queued."""

    conversation: str
    owner: str | None = None
    state: dict[str, Json]
    usage: Usage
    running: str | None = None
    pending: int
    version: int = 0
    approvals: list[Approval] = []
    questions: list[Question] = []
    in_doubt: list[Doubt] = []
    tenant: Tenant = None


class Chunk(View):
    """A piece of a turn as it happens. After `discard`, forget what that `step` has streamed so far."""

    type: Literal["text", "thinking", "tool_call", "tool_result", "discard", "status"]
    cursor: str = ""
    step: int | None = None
    text: str | None = None
    name: str | None = None
    call_id: str | None = None
    input: Json = None
    is_error: bool | None = None
    status: SubmissionState | None = None


def describe_doubt(event: ActionInDoubt) -> Doubt:
    tenant = owner_of(event.id, "action").tenant
    until = may_be_running_until(event.deadline, event.error)
    return Doubt(since=event.timestamp, tenant=tenant, may_be_running_until=until, **event.model_dump())


def describe_question(event: QuestionAsked) -> Question:
    return Question(
        id=event.question,
        text=event.text,
        schema=event.answer_schema,
        asked_of=event.asked_of,
        asked_at=event.timestamp,
        expires_at=event.expires_at,
        tenant=owner_of(event.question, "question").tenant,
    )


def text_of(content: list[dict[str, Json]]) -> str:
    return "".join(block["text"] for block in content if block.get("type") == "text")

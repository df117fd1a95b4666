"""The bodies of commands and queries: what a sender may say."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from perdure_shared import limits
from perdure_shared.errors import Failure, Refusal
from perdure_shared.subjects import Address, Kind, check_name
from perdure_shared.usage import Budget, Spend
from perdure_shared.values import Json, check_size, dumps


def _name(name: str) -> str:
    try:
        return check_name(name, "the")
    except Refusal as refusal:
        raise ValueError(refusal.message) from None


def _bounded(metadata: dict[str, Json]) -> dict[str, Json]:
    check_size(len(dumps(metadata)), "metadata", limits.METADATA_BYTES)
    return metadata


RunState = Literal["queued", "running", "waiting", "paused", "stalled", "completed", "errored", "cancelled"]
SubmissionState = Literal["pending", "running", "waiting", "completed", "aborted", "skipped", "errored"]
ApprovalState = Literal["pending", "approved", "rejected", "withdrawn"]

Id = Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)]
Name = Annotated[str, AfterValidator(_name)]
Reason = Annotated[str, Field(max_length=limits.ERROR_CHARACTERS)]
Metadata = Annotated[dict[str, Json], AfterValidator(_bounded)]
Wait = Annotated[float, Field(ge=0, le=limits.QUERY_WAIT_SECONDS, strict=True)]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Place(Shape):
    kind: Kind
    name: Name
    id: Id

    @property
    def address(self) -> Address:
        return Address(self.kind, self.name, self.id)


class ReplyTo(Place):
    """The aggregate that waits for an outcome, and which of its questions the outcome answers."""

    ref: str


class Origin(Shape):
    """The conversation that hears how a run is going."""

    agent: Name
    conversation: Id


class ChatMessage(Shape):
    """One message of a conversation. Content blocks are those of the Anthropic Messages API."""

    role: Literal["user", "assistant"]
    content: str | list[dict[str, Json]]


class Body(Shape):
    SERVICE_FIELDS: ClassVar[frozenset[str]] = frozenset()

    on_behalf_of: Id | None = None

    def aggregate_id(self) -> str | None:
        """None lets the service derive one."""
        return getattr(self, "conversation", None) or getattr(self, "id", None)


class Command(Body):
    request_id: Id | None = None


class Errand(Command):
    """A command that one aggregate may have another carry out."""

    SERVICE_FIELDS = frozenset({"reply_to", "budgets", "depth"})

    reply_to: ReplyTo | None = None
    budgets: list[Budget] | None = None  # what is left of each budget above
    depth: int = 0  # how many aggregates wait above

    def check_depth(self) -> None:
        if self.depth > limits.ERRAND_DEPTH:
            raise Refusal("too_large", f"children and sub-agents are nested more than {limits.ERRAND_DEPTH} deep")


def errand_fields(budgets: list[Budget], depth: int | None) -> dict[str, Json]:
    left = [budget.model_dump(exclude_defaults=True) for budget in budgets]
    return {"depth": (depth or 0) + 1} | ({"budgets": left} if left else {})


class Start(Errand):
    id: Id | None = None
    input: Json = None
    metadata: Metadata | None = None
    origin: Origin | None = None


class Signal(Command):
    id: Id
    name: Id
    payload: Json = None
    idempotency_key: Id | None = None


class Control(Command):
    """`pause`, `resume` and `cancel` of a run."""

    id: Id
    reason: Reason | None = None


class Restart(Control):
    from_step: Annotated[str, Field(min_length=1, max_length=1_000)] | None = None


class Decide(Command):
    """`approve` and `reject`."""

    approval: Annotated[str, Field(max_length=3_000)]
    reason: Reason | None = None

    def aggregate_id(self) -> str:
        return approval_owner(self.approval).id


def approval_owner(approval: str) -> Address:
    try:
        address = Address.parse(approval.rpartition(".")[0])
        Place(**address._asdict())
    except ValueError:
        raise Refusal("invalid", f"approval: {approval!r:.80} is not an approval's id") from None
    return address


class Submit(Errand):
    conversation: Id
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1)] | None = None
    submission_id: Id | None = None
    idempotency_key: Id | None = None
    output_schema: dict[str, Json] | None = None
    metadata: Metadata | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give exactly one of prompt and messages")
        return self


class CancelSubmission(Command):
    conversation: Id
    submission_id: Id
    reason: Reason | None = None


class AddMessages(Command):
    conversation: Id
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    idempotency_key: Id | None = None


class Clear(Command):
    conversation: Id
    reason: Reason | None = None


# Only services send these.


class Wake(Command):
    id: Id
    due: datetime


class Resolve(Command):
    """The outcome of something that this aggregate asked another to do."""

    id: Id
    ref: str
    output: Json = None
    error: Failure | None = None
    usage: Spend | None = None


class MarkNotified(Command):
    conversation: Id
    submission_id: Id


ReportKind = Literal["progress", "event", "state", "error", "complete"]


class Report(Command):
    """Word from a run to its origin. `number` counts from 1 in each generation, so that order can be restored."""

    conversation: Id
    workflow: Name
    run_id: Id
    generation: int
    number: int
    kind: ReportKind
    data: Json = None
    mode: Literal["set", "merge", "reset"] | None = None
    error: Failure | None = None


# Queries.


class Describe(Body):
    pass


class RunQuery(Body):
    id: Id
    wait: Wait = 0
    steps: Annotated[int, Field(ge=0, le=limits.STEPS_PER_RUN)] = limits.PAGE_ITEMS


class SubmissionQuery(Body):
    conversation: Id
    submission_id: Id
    wait: Wait = 0


class StreamQuery(SubmissionQuery):
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,18}\.[0-9]{1,9}\.[0-9]{1,18}$")] | None = None


class ConversationQuery(Body):
    conversation: Id


class Page(Body):
    after: Annotated[int, Field(ge=0, lt=2**63)] = 0
    limit: Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)] = limits.PAGE_ITEMS


class RunPage(Page):
    id: Id


class ConversationPage(Page):
    conversation: Id


class Listing(Body):
    name: Name | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,18}$")] | None = None
    limit: Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)] = 100


class TaggedListing(Listing):
    metadata: Annotated[dict[str, Json], Field(max_length=20)] | None = None


class RunList(TaggedListing):
    status: RunState | None = None


class SubmissionList(TaggedListing):
    status: SubmissionState | None = None
    conversation: Id | None = None


class ApprovalList(Listing):
    status: ApprovalState = "pending"


def refusal_body(refusal: Refusal) -> dict[str, Any]:
    return {"ok": False, "error": {"code": refusal.code, "message": refusal.message}}

"""The bodies of commands. Nothing here is stored."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal, Self, TypedDict

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from perdure_shared import limits
from perdure_shared.domain.address import TICKS, Address
from perdure_shared.domain.shapes import (
    ChatMessage,
    Grant,
    Id,
    Lineage,
    Name,
    Notice,
    Origin,
    ReplyTo,
    ReportKind,
    SettledAction,
    Tenant,
    checked_address,
)
from perdure_shared.domain.usage import Spend
from perdure_shared.errors import Failure, PerdureError, Refusal
from perdure_shared.values.json import Json, Note, check_size, dumps


def _bounded(metadata: dict[str, Json]) -> dict[str, Json]:
    check_size(len(dumps(metadata)), "metadata", limits.METADATA_BYTES)
    return metadata


OWNED_ID_LENGTH = 4_000  # of an approval or a doubt, with its run's id and tenant escaped

RunState = Literal["queued", "running", "waiting", "paused", "stalled", "completed", "errored", "cancelled"]
SubmissionState = Literal["pending", "running", "waiting", "completed", "aborted", "skipped", "errored"]
ApprovalState = Literal["pending", "approved", "rejected", "withdrawn"]
DeliveryState = Literal["pending", "delivered", "failed"]
Reason = Annotated[str, Field(max_length=limits.ERROR_CHARACTERS)]
Metadata = Annotated[dict[str, Json], AfterValidator(_bounded)]
# The stored shapes that a sender writes. Here an unknown field is a mistake, whoever validates the command.
SentOrigin = Annotated[Origin, BeforeValidator(lambda given: Origin.model_validate(given, extra="forbid"))]
SentMessage = Annotated[ChatMessage, BeforeValidator(lambda given: ChatMessage.model_validate(given, extra="forbid"))]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Body(Shape):
    SERVICE_FIELDS: ClassVar[frozenset[str]] = frozenset()

    on_behalf_of: Id | None = None
    tenant: Tenant = None

    def aggregate_id(self) -> str | None:
        """None lets the service derive one."""
        return getattr(self, "conversation", None) or getattr(self, "id", None)

    def implied_tenant(self) -> str | None:
        """The one in the id that it gives, which staff then need not name."""
        return None


class Command(Body):
    request_id: Id | None = None

    def scope_limit(self) -> list[str] | None:
        """The most of its principal's scopes that count for it, if it stems from a turn that was narrowed."""
        return None


class Relayable(Command):
    """A command that one aggregate may have another carry out."""

    SERVICE_FIELDS = frozenset({"reply_to", "lineage"})

    reply_to: ReplyTo | None = None
    lineage: Lineage | None = None
    priority: Annotated[int, Field(strict=True, ge=-limits.PRIORITY, le=limits.PRIORITY)] | None = None

    def scope_limit(self) -> list[str] | None:
        return None if self.lineage is None else self.lineage.scopes

    def lineage_for(self, sender: str, principal: str) -> Lineage | None:
        if self.lineage is not None and self.lineage.depth > limits.NESTING_DEPTH:
            raise Refusal("too_large", f"children and sub-agents are nested more than {limits.NESTING_DEPTH} deep")
        lineage = self.lineage or (None if sender == principal or sender.startswith("_") else Lineage(via=sender))
        if self.priority is None:
            return lineage
        return (lineage or Lineage()).model_copy(update={"priority": self.priority})


class Start(Relayable):
    id: Id | None = None
    input: Json = None
    exact: Note | None = None
    metadata: Metadata | None = None
    origin: SentOrigin | None = None

    def scope_limit(self) -> list[str] | None:
        if self.lineage is not None and self.origin is not None:
            return self.lineage.limit_on_reports(self.origin)
        return super().scope_limit()


class Signal(Command):
    id: Id
    name: Id
    payload: Json = None
    exact: Note | None = None
    idempotency_key: Id | None = None


class Control(Command):
    """`pause`, `resume` and `cancel` of a run, and `resend` of a delivery."""

    id: Id
    reason: Reason | None = None


class Restart(Control):
    from_step: Annotated[str, Field(min_length=1, max_length=1_000)] | None = None


class Decide(Command):
    """`approve` and `reject`."""

    approval: Annotated[str, Field(max_length=OWNED_ID_LENGTH)]
    reason: Reason | None = None

    def aggregate_id(self) -> str:
        return owner_of(self.approval, "approval").id

    def implied_tenant(self) -> str | None:
        return owner_of(self.approval, "approval").tenant


class Settle(Command):
    action: Annotated[str, Field(max_length=OWNED_ID_LENGTH)]
    happened: Annotated[bool, Field(strict=True)]
    result: Json = None
    exact: Note | None = None
    reason: Reason | None = None

    def aggregate_id(self) -> str:
        return owner_of(self.action, "action").id

    def implied_tenant(self) -> str | None:
        return owner_of(self.action, "action").tenant

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.happened and self.result is not None:
            raise ValueError("result: what did not happen has none")
        return self


def owner_of(id: str, field: str) -> Address:
    """The id of an approval, or of an action in doubt, begins with its aggregate."""
    try:
        address = Address.parse(id.rpartition(".")[0])
        checked_address(address)
        if address.kind not in ("agent", "workflow"):
            raise ValueError(address.kind)
    except ValueError:
        raise Refusal(
            "invalid", f"{field}: {id!r:.80} is not such an id; give it whole, as <kind>.<name>.<id>.<hash>"
        ) from None
    return address


class Submit(Relayable):
    conversation: Id
    prompt: str | None = None
    messages: Annotated[list[SentMessage], Field(min_length=1, fail_fast=True)] | None = None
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
    messages: Annotated[list[SentMessage], Field(min_length=1, fail_fast=True)]
    idempotency_key: Id | None = None


class Clear(Command):
    conversation: Id
    reason: Reason | None = None


class NoticeDraft(Shape):
    """A notice as its author gives it."""

    text: Annotated[str, Field(pattern=r"\S", max_length=limits.NOTICE_CHARACTERS)]
    source: Id | None = None
    channel: Name | None = None
    inform_model: Annotated[bool, Field(strict=True)] = False
    idempotency_key: Id | None = None


class SendNotice(Command, NoticeDraft):
    conversation: Id


class ScheduleControl(Command):
    """`pause`, `resume` and `trigger` of a schedule."""

    reason: Reason | None = None

    def aggregate_id(self) -> str:
        return TICKS


# Only services send these.


class Deliver(Command):
    id: Id
    notice: Notice


class Wake(Command):
    id: Id
    due: datetime


class Count(Command):
    """What was spent and settled in something that this aggregate asked another to do."""

    id: Id
    ref: str
    usage: Spend | None = None
    actions: list[SettledAction] | None = None


class Resolve(Count):
    """And its outcome."""

    output: Json = None
    error: Failure | None = None
    exact: Note | None = None
    grants: list[Grant] | None = None

    def outcome(self) -> dict[str, Json]:
        fields = "ref", "output", "exact", "error", "usage", "actions", "grants"
        return {name: getattr(self, name) for name in fields}


class LookAgain(Command):
    """The ledger has news for this call. With `late`, it did happen after all."""

    id: Id
    ref: str
    late: bool = False
    output: Json = None
    exact: Note | None = None


class MarkNotified(Command):
    conversation: Id
    submission_id: Id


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
    scopes: list[str] | None = None

    def scope_limit(self) -> list[str] | None:
        return self.scopes


class Receipt(TypedDict, total=False):
    """The answer to a command. Which fields it has depends on the verb."""

    ok: bool
    error: dict[str, str]
    duplicate: bool
    id: str
    submission_id: str
    approval: str
    action: str
    status: str
    generation: int
    skipped: int
    aborted: int
    at: str
    tenant: str


def refusal_body(refusal: PerdureError) -> Receipt:
    return {"ok": False, "error": {"code": refusal.code, "message": refusal.message}}

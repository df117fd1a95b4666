"""The bodies of commands. Nothing here is stored."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal, Self, TypedDict

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from perdure_shared import limits
from perdure_shared.domain.address import TICKS, Address
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.domain.people import Waits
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
from perdure_shared.events.schedules import Missed, Overlap
from perdure_shared.values.json import Json, Note, check_size, dumps


def _bounded(metadata: dict[str, Json]) -> dict[str, Json]:
    check_size(len(dumps(metadata)), "metadata", limits.METADATA_BYTES)
    return metadata


OWNED_ID_LENGTH = 4_000  # of an approval or a doubt, with its run's id and tenant escaped

RunState = Literal["queued", "running", "waiting", "paused", "stalled", "completed", "errored", "cancelled"]
SubmissionState = Literal["pending", "running", "waiting", "completed", "aborted", "skipped", "errored"]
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

    def aggregate_name(self) -> str | None:
        """None if its subject has that."""
        return None

    def scope_limit(self) -> list[str] | None:
        """The most of its principal's scopes that count for it, if it stems from a turn that was narrowed."""
        return None


class Relayable(Command):
    """A command that one aggregate may have another carry out."""

    SERVICE_FIELDS = frozenset({"reply_to", "lineage", "for_a_sender"})

    for_a_sender: bool | None = None
    reply_to: ReplyTo | None = None
    lineage: Lineage | None = None
    priority: Annotated[int, Field(strict=True, ge=-limits.PRIORITY, le=limits.PRIORITY)] | None = None

    def scope_limit(self) -> list[str] | None:
        return None if self.lineage is None else self.lineage.scopes

    def lineage_for(self, sender: str, principal: str) -> Lineage | None:
        if self.lineage is not None and self.lineage.depth > limits.NESTING_DEPTH:
            raise Refusal("too_large", f"children and sub-agents are nested more than {limits.NESTING_DEPTH} deep")
        lineage = self.lineage
        if lineage is None and sender != principal and not sender.startswith("_"):
            lineage = Lineage(via=sender)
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


class Signal(Relayable):
    """`start` is the input with which to start the run if need be, and `priority` is that run's."""

    id: Id
    name: Id
    payload: Json = None
    exact: Note | None = None
    idempotency_key: Id | None = None
    start: Json = None
    start_exact: Note | None = None


class Control(Command):
    """`pause` and `resume` of a run, and `resend` of a delivery."""

    id: Id
    reason: Reason | None = None


class Cancel(Control):
    """With `final`, no signal that is unread starts the run again."""

    final: Annotated[bool, Field(strict=True)] = False


class Restart(Control):
    from_step: Annotated[str, Field(min_length=1, max_length=1_000)] | None = None
    keep_signals: Annotated[bool, Field(strict=True)] = False


class Decide(Command):
    """`reject`, and `approve` without changes."""

    approval: Annotated[str, Field(max_length=OWNED_ID_LENGTH)]
    reason: Reason | None = None

    def aggregate_id(self) -> str:
        return owner_of(self.approval, "approval").id

    def implied_tenant(self) -> str | None:
        return owner_of(self.approval, "approval").tenant


class Approve(Decide):
    changes: dict[str, Json] | None = None


class Answer(Command):
    question: Annotated[str, Field(max_length=OWNED_ID_LENGTH)]
    answer: Json = None

    def aggregate_id(self) -> str:
        return owner_of(self.question, "question").id

    def implied_tenant(self) -> str | None:
        return owner_of(self.question, "question").tenant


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
    """The id of an approval, a question or an action in doubt begins with its aggregate."""
    try:
        address = Address.parse(id.rpartition(".")[0])
        checked_address(address)
        if address.kind not in APP_KINDS:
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


class RejectRemoved(Decide):
    def aggregate_name(self) -> str:
        return owner_of(self.approval, "approval").name


class CancelRemovedRun(Cancel):
    workflow: Name

    def aggregate_name(self) -> str:
        return self.workflow


class CancelRemovedSubmission(CancelSubmission):
    agent: Name

    def aggregate_name(self) -> str:
        return self.agent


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


class RuntimeControl(Command):
    """`pause`, `resume`, `trigger` and `delete` of a schedule that was made at run time. `id` is its name."""

    id: Name
    reason: Reason | None = None


class PutSchedule(Command):
    """It has the fields of a `start` for its `workflow`, or those of a `submit` for its `agent`."""

    id: Name
    when: Annotated[str, Field(max_length=limits.ID_LENGTH)] | Annotated[int, Field(strict=True)]
    timezone: Id = "UTC"
    missed: Missed = "latest"
    overlap: Overlap = "skip"
    metadata: Metadata | None = None
    workflow: Name | None = None
    input: Json = None
    exact: Note | None = None
    agent: Name | None = None
    conversation: Id | None = None
    prompt: str | None = None
    messages: Annotated[list[SentMessage], Field(min_length=1, fail_fast=True)] | None = None
    output_schema: dict[str, Json] | None = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        of_an_agent = self.agent, self.conversation, self.prompt, self.messages, self.output_schema
        if self.workflow is not None and all(it is None for it in of_an_agent):
            return self
        has_one_input = (self.prompt is None) != (self.messages is None) and self.input is None and self.exact is None
        if self.workflow is None and self.agent is not None and has_one_input:
            return self
        raise ValueError("give workflow and perhaps input, or else agent and exactly one of prompt and messages")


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


class HearWaits(Command):
    """What something that this aggregate asked another to do now needs of people."""

    id: Id
    ref: str
    number: int
    waits: Waits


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
    question: str
    needs: int
    dropped_signals: int
    may_be_running_until: str
    tenant: str


def refusal_body(refusal: PerdureError) -> Receipt:
    return {"ok": False, "error": {"code": refusal.code, "message": refusal.message}}

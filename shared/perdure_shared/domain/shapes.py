"""Shapes that the log stores. A later release may add fields to them, so unknown ones are ignored.

A command that holds one of these still refuses unknown fields: see `inbound.py`.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from perdure_shared import limits
from perdure_shared.domain.address import RUNTIME, Address, check_name, check_tenant
from perdure_shared.domain.kinds import Kind
from perdure_shared.domain.usage import Budget
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, digest


def _name(name: str) -> str:
    try:
        return check_name(name, "the")
    except Refusal as refusal:
        raise ValueError(refusal.message) from None


def _tenant(tenant: str) -> str | None:
    try:
        return check_tenant(tenant, "it")
    except Refusal as refusal:
        raise ValueError(refusal.message.removeprefix("it: ")) from None


def _is_none(value: object) -> bool:
    return value is None


ReportKind = Literal["progress", "event", "state", "error", "complete", "notice"]
Alert = Literal["approval", "in_doubt", "errored", "stalled", "question", "ended"]
TROUBLES: tuple[Alert, ...] = ("approval", "in_doubt", "errored", "stalled")  # what one channel's name alone routes

Id = Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)]
Name = Annotated[str, AfterValidator(_name)]
# Left out where there is none, so an app without tenants stores, hashes and sends no trace of them.
Tenant = Annotated[Annotated[str, AfterValidator(_tenant)] | None, Field(exclude_if=_is_none)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _AddressFields(Stored):
    kind: Kind
    name: Annotated[str, AfterValidator(lambda name: name if name == RUNTIME else _name(name))]
    id: Id
    tenant: Tenant = None

    @property
    def address(self) -> Address:
        return Address(self.kind, self.name, self.id, self.tenant)


def checked_address(given: object) -> Address:
    return _AddressFields.model_validate(given._asdict() if isinstance(given, Address) else given).address


def _as_stored(address: Address) -> dict[str, str]:
    return {"kind": address.kind, "name": address.name, "id": address.id, **address.in_tenant}


StoredAddress = Annotated[Address, PlainValidator(checked_address), PlainSerializer(_as_stored)]


class ReplyTo(_AddressFields):
    """The aggregate that waits for an outcome, and which of its questions the outcome answers."""

    ref: str


class Origin(Stored):
    """The conversation that hears how a run is going."""

    agent: Name
    conversation: Id


class Addressee(Stored):
    """Where a report goes, and its place in line."""

    origin: Origin
    principal: str
    generation: int
    number: int
    scopes: list[str] | None = None  # the most that count for it


class Notice(Stored):
    """What a channel is given. `id` is the same in every attempt, and `about` is the run or conversation.

    Only an `ended` notice has `data`: which run or turn it was, its `status`, and its `output` or `error`.
    """

    id: str
    type: Literal["notice"] | Alert
    text: str
    source: str
    principal: str | None = None
    about: str
    command: str | None = None  # that resolves it
    url: str | None = None  # in the console
    at: datetime
    tenant: Tenant = None
    data: Annotated[dict[str, Json] | None, Field(exclude_if=_is_none)] = None


class ChatMessage(Stored):
    """One message of a conversation. Its content is text, or blocks."""

    role: Literal["user", "assistant"]
    content: str | Annotated[list[dict[str, Json]], Field(fail_fast=True)]


class Grant(Stored):
    """An approval that was given. Whoever repeats what followed from it must be able to give it too."""

    scope: str
    requester: str
    via: str | None = None
    approvers: int | None = None  # if the app named their number


class Allowance(Stored):
    """A budget that turns running in parallel share, and the account in the ledger that they draw on."""

    account: str
    budget: Budget


class Predecessors(Stored):
    """For a child that starts after a restart above it: the ids of runs of its workflow that were started before."""

    first_id: str  # which the keys of its actions derive from
    same: list[str] = []  # it is these again: they had its input, and no other child has claimed them
    in_place: list[str] = []  # these were at its step, with other input
    others: list[str] = []


class Lineage(Stored):
    """What a run or turn inherits from those that asked for it."""

    depth: int = 0
    budgets: list[Budget] | None = None  # what is left of each
    allowances: list[Allowance] | None = None
    via: str | None = None  # the sender that began it all on another's behalf
    scopes: list[str] | None = None  # the most that `authorize_turn` left
    home: Origin | None = None  # the conversation of the nearest turn above
    grants: list[Grant] | None = None
    predecessors: Predecessors | None = None
    priority: int | None = None

    def limit_on_reports(self, origin: Origin | None) -> list[str] | None:
        """However a turn was narrowed, what it starts may report back to it."""
        return None if self.home in (None, origin) else self.scopes

    def handed_down(
        self,
        *,
        budgets: Sequence[Budget] = (),
        allowances: Sequence[Allowance] = (),
        grants: Iterable[Grant] = (),
        scopes: list[str] | None = None,
        home: Origin | None = None,
    ) -> "Lineage":
        """Budgets and allowances are only those given. The rest adds to, or narrows, what was inherited."""
        limit = self.scopes if scopes is None else scopes
        return Lineage(
            depth=self.depth + 1,
            budgets=list(budgets) or None,
            allowances=list(allowances) or None,
            via=self.via,
            priority=self.priority,
            scopes=limit,
            home=None if limit is None else home or self.home,
            grants=list(dict.fromkeys([*(self.grants or ()), *grants])) or None,
        )

    def added_to(self, body: dict[str, Json]) -> dict[str, Json]:
        """The body of a `start` or a `submit`."""
        return body | {"lineage": self.model_dump(exclude_defaults=True)}

    def allowances_with(self, budgets: Iterable[Budget], *owner: Json) -> list[Allowance]:
        """The outermost first: all who draw on several accounts must do so in the same order."""
        own = [Allowance(account=digest(*owner, index), budget=budget) for index, budget in enumerate(budgets)]
        return [*(self.allowances or ()), *own]


class Terms(Stored):
    """The numbers of a limit: so many `at_once`, and `count` in any span of `seconds`."""

    at_once: int | None = None
    count: int | None = None
    seconds: float | None = None


class Waiter(Stored):
    """One who waits for a limit or a lock. Parties take turns."""

    owner: ReplyTo
    party: str
    priority: int = 0


class SettledAction(Stored):
    action: str
    input: Json = None
    output: Json = None


class BeforeTenants(Stored):
    """What a log had when its app got tenants, `at` that time and up to the sequence `end`.

    All of that had ended, and no attempt had a deadline after `until`.
    """

    at: datetime
    end: int
    until: datetime
    tenants: dict[str, str]  # of those who had acted in it, by the digest of each name

    def tenant_of(self, principal: str | None) -> str | None:
        return None if principal is None else self.tenants.get(digest(principal))

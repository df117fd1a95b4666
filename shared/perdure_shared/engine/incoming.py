"""One delivery of a command, and what can become of it."""

from dataclasses import dataclass, field
from datetime import datetime

from perdure_shared import limits
from perdure_shared.domain.identity import Caller
from perdure_shared.errors import PerdureError
from perdure_shared.ports import PROBE_HEADER, SINCE_HEADER, Delivery
from perdure_shared.store.aggregate import command_identity
from perdure_shared.values.json import Json
from perdure_shared.wire.inbound import Envelope


@dataclass(frozen=True)
class Incoming:
    delivery: Delivery
    envelope: Envelope
    fields: dict[str, Json] = field(default_factory=dict)
    scope_limit: list[str] | None = None
    size: int = 0  # of its body
    is_killer: bool = False
    caller: Caller | None = None  # if it had to be known before the aggregate was

    @property
    def request_id(self) -> str | None:
        request_id = self.fields.get("request_id")
        return request_id if isinstance(request_id, str) and 0 < len(request_id) <= limits.ID_LENGTH else None

    @property
    def is_probe(self) -> bool:
        return PROBE_HEADER in self.delivery.headers

    @property
    def first_sent(self) -> datetime | None:
        """If it is known to have come before."""
        if self.envelope.from_service and (since := self.delivery.headers.get(SINCE_HEADER)):
            return datetime.fromisoformat(since)
        return self.delivery.stored_at if self.delivery.count > 1 else None

    @property
    def gets_receipt(self) -> bool:
        return self.request_id is not None and not self.envelope.from_service

    @property
    def identity(self) -> tuple[str, str]:
        return command_identity(self.envelope.sender, self.request_id, self.delivery.id)


@dataclass(frozen=True)
class Ack:
    """It is dealt with: send the receipt, if there is one, and take it off the queue."""

    receipt: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class Lease:
    """It is the lease on the work that it began: send the receipt, and leave the rest to its holder."""

    receipt: dict[str, Json]


@dataclass(frozen=True)
class Drop:
    """The log does not keep this refusal, so it may be sent only once the command has certainly left the queue."""

    refusal: PerdureError


@dataclass(frozen=True)
class Retry:
    delay: float


@dataclass(frozen=True)
class Leave:
    """Say nothing, and it comes again after a lease. It may be the lease of a living holder, which a NAK would end."""


Outcome = Ack | Lease | Drop | Retry | Leave

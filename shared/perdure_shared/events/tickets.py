"""The events of one place under a limit, in the run or conversation that wants it."""

from datetime import datetime
from typing import Literal

from perdure_shared.events.event import Event

# What a place is for. A `retry` is a further attempt of an idempotent action.
Use = Literal["run", "step", "action", "retry", "model", "tool"]
OF_A_CALL: tuple[Use, ...] = ("action", "retry")


class TicketEvent(Event):
    ticket: str


class LimitWanted(TicketEvent):
    """Committed before the limit hears of it, so that whoever holds the lease next knows to give the place back.

    `of` names the generation, step, call or submission, and `limit` is the key of the limit's aggregate.
    """

    TOPIC = "limit_wanted"
    limit: str
    use: Use
    of: str
    principal: str
    priority: int | None = None


class LimitWaits(TicketEvent):
    """`wakes` is how many it has heeded."""

    TOPIC = "limit_waits"
    wakes: int
    until: datetime | None = None


class LimitWoken(TicketEvent):
    TOPIC = "limit_woken"


class LimitGranted(TicketEvent):
    """Only the holder of this `lease` may begin something in the place, and only once."""

    TOPIC = "limit_granted"
    lease: int


class LimitCounted(TicketEvent):
    """The limit knows that this run has begun, so its rate's period for the run is under way."""

    TOPIC = "limit_counted"


class LimitLeft(TicketEvent):
    """The limit has its place back, or has it out of its queue."""

    TOPIC = "limit_left"

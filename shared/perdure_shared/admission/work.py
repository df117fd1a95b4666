"""What the holder of a run or a conversation knows of the places that it has used."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from perdure_shared.admission.limiters import Limiters
from perdure_shared.aio.activity import Activity
from perdure_shared.domain.shapes import Terms
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Work
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import LimitLeft
from perdure_shared.store.repository import A
from perdure_shared.store.tickets import Ticket

_LONGEST_MARGIN = 1  # second


@dataclass
class PlaceInUse:
    activity: Activity = field(default_factory=Activity)
    counting: asyncio.Task[None] | None = None


@dataclass(frozen=True)
class Place:
    """One that is granted, and that nothing has been begun in."""

    ticket: Ticket
    terms: Terms


class LimitedWork(Work[A]):
    def __init__(self, lease: Lease[A], limiters: Limiters) -> None:
        super().__init__(lease)
        self.limiters = limiters
        self.used: dict[str, PlaceInUse] = {}  # by ticket

    @contextmanager
    def using(self, place: Place | None) -> Iterator[None]:
        """Around the very call that is limited.

        It counts against a rate from its end, or from a tenth of the period on. By then it has reached its receiver.
        """
        if place is None:
            yield
            return
        ticket = place.ticket
        use = PlaceInUse()
        self.used[ticket.id] = use
        if place.terms.seconds is not None:
            margin = min(place.terms.seconds / 10, _LONGEST_MARGIN)
            use.counting = self.limiters.count_soon(ticket.limit, ticket.id, margin)
        with use.activity.watching():
            yield

    def on_committed(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, LimitLeft):
                self.used.pop(event.ticket, None)

    async def may_run_until(self, ticket: Ticket) -> datetime | None:
        """Of what an earlier holder may have begun in this place, if it must be kept for that."""
        return None

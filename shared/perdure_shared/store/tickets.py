"""The places under limits that one run or conversation wants or has.

    wanted ──▶ (waits ⇄ woken) ──▶ granted ──▶ left
       └───────────────┴────────────────────────┘

A ticket is for one attempt, one model call, or one generation of a run. While any is open, its owner is not finished.
"""

import copy
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache

from perdure_shared.domain.address import Address
from perdure_shared.events import tickets as events
from perdure_shared.events.tickets import Use
from perdure_shared.store.aggregate import Verdict
from perdure_shared.usercode.limit import Limit, describe
from perdure_shared.values.json import digest


@dataclass(frozen=True, slots=True)
class Ticket:
    wanted: events.LimitWanted
    wait: events.LimitWaits | None = None
    wakes: int = 0
    lease: int | None = None  # under which it was granted
    is_counted: bool = False

    @property
    def id(self) -> str:
        return self.wanted.ticket

    @property
    def limit(self) -> Address:
        return Address.parse(self.wanted.limit)

    @property
    def is_granted(self) -> bool:
        return self.lease is not None

    @property
    def has_to_wait(self) -> bool:
        return self.wait is not None and not self.is_granted

    def is_asleep(self, now: datetime) -> bool:
        if self.wait is None or self.is_granted or self.wait.wakes != self.wakes:
            return False
        return self.wait.until is None or self.wait.until > now

    @property
    def waits_for(self) -> str:
        return _waits_for(self.wanted.limit)


@lru_cache(maxsize=1_024)
def _waits_for(limit: str) -> str:
    return f"waits for the {describe(Address.parse(limit))}"


class Tickets:
    def __init__(self, owner: Address) -> None:
        self.open: dict[str, Ticket] = {}
        self.owner = owner
        self.issued = 0
        self._latest: dict[tuple[Use, str], str] = {}

    def draft(self) -> "Tickets":
        draft = copy.copy(self)
        draft.open = dict(self.open)
        draft._latest = dict(self._latest)
        return draft

    def latest(self, use: Use, of: str) -> Ticket | None:
        return self.open.get(self._latest.get((use, of), ""))

    def is_queued(self, use: Use, of: str) -> bool:
        ticket = self.latest(use, of)
        return ticket is not None and not ticket.is_granted

    def queued(self, use: Use) -> set[str]:
        """What is in line. A ticket that a later one has replaced does not count."""
        return {of for (its_use, of), id in self._latest.items() if its_use == use and self.open[id].lease is None}

    def is_latest(self, ticket: Ticket) -> bool:
        return self._latest.get((ticket.wanted.use, ticket.wanted.of)) == ticket.id

    def waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.open.values() if ticket.has_to_wait]

    def want(self, limit: Limit, use: Use, of: str, principal: str, priority: int | None) -> events.LimitWanted:
        return events.LimitWanted(
            ticket=digest(self.owner.key, self.issued),
            limit=limit.address(self.owner.tenant).key,
            use=use,
            of=of,
            principal=principal,
            priority=priority,
        )

    def restore(self, issued: int, place: events.LimitWanted | None, lease: int | None) -> None:
        if place is not None:
            self.open[place.ticket] = Ticket(place, lease=lease)
            self._latest[place.use, place.of] = place.ticket
        self.issued = issued

    def look_again(self, ref: str) -> Verdict | None:
        """None if that is no ticket of this aggregate's."""
        if (ticket := self.open.get(ref)) is None:
            return None
        return Verdict() if ticket.is_granted else Verdict([events.LimitWoken(ticket=ref)], wakes=True)

    def absorb(self, event: events.TicketEvent) -> Ticket:
        """The ticket as it was, or as it is if it is new."""
        if isinstance(event, events.LimitWanted):
            self.issued += 1
            self.open[event.ticket] = Ticket(event)
            self._latest[event.use, event.of] = event.ticket
        ticket = self.open[event.ticket]
        match event:
            case events.LimitWaits():
                self.open[ticket.id] = replace(ticket, wait=event)
            case events.LimitWoken():
                self.open[ticket.id] = replace(ticket, wakes=ticket.wakes + 1)
            case events.LimitGranted():
                self.open[ticket.id] = replace(ticket, lease=event.lease)
            case events.LimitCounted():
                self.open[ticket.id] = replace(ticket, is_counted=True)
            case events.LimitLeft():
                del self.open[ticket.id]
                if self._latest.get(purpose := (ticket.wanted.use, ticket.wanted.of)) == ticket.id:
                    del self._latest[purpose]
        return ticket

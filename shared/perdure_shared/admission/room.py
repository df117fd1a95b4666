"""How much of a limit is taken, and when the next may go. It is small, so a decision tries its events on a copy.

A place counts against the rate from its grant until one period after it is known to have been used. So however late its
owner wakes, no more than the rate's count ever begin within one period.
"""

import copy
from bisect import bisect_right, insort
from datetime import datetime, timedelta

from perdure_shared.domain.shapes import Terms
from perdure_shared.events import limiters as events
from perdure_shared.events.event import NEVER, Event

AHEAD = timedelta(seconds=0.25)  # how long before its time a place may be granted


class Room:
    def __init__(self) -> None:
        self.terms = Terms()
        self.places: dict[str, events.Place] = {}
        self.lingering: dict[str, datetime] = {}  # places that were left with something still running, and until when
        self.uses: list[datetime] = []  # in order
        self.held_until = NEVER
        self._uncounted = 0

    @classmethod
    def of(cls, snapshot: events.Snapshot) -> "Room":
        room = cls()
        room.terms = snapshot.terms
        room.held_until = snapshot.held_until or NEVER
        room.places = dict(snapshot.places)
        room.lingering = dict(snapshot.lingering)
        room.uses = list(snapshot.uses)
        room._uncounted = sum(not place.is_counted for place in room.places.values())
        return room

    def draft(self) -> "Room":
        draft = copy.copy(self)
        draft.places = dict(self.places)
        draft.lingering = dict(self.lingering)
        draft.uses = list(self.uses)
        return draft

    @property
    def period(self) -> timedelta:
        return timedelta(seconds=self.terms.seconds or 0)

    def start_of_next(self, now: datetime) -> datetime | None:
        """When the next may begin, if it may be granted now."""
        due = self.next_grant(now)
        return None if due is None or due > now else max(now, self.held_until, self._rate_allows() or now)

    def next_grant(self, now: datetime) -> datetime | None:
        """None if time alone will not bring it."""
        has_place = self._has_place(now)
        allowed = self._rate_allows()
        if has_place is None or allowed is None:
            return None
        return max(has_place, max(now, allowed, self.held_until) - AHEAD)

    def _has_place(self, now: datetime) -> datetime | None:
        if self.terms.at_once is None:
            return now
        free = self.terms.at_once - len(self.places)
        lapses = sorted(it for it in self.lingering.values() if it > now)
        if free <= 0:
            return None
        return now if free > len(lapses) else lapses[-free]

    def _rate_allows(self) -> datetime | None:
        if self.terms.count is None:
            return NEVER
        free = self.terms.count - self._uncounted
        if free <= 0:
            return None
        return NEVER if free > len(self.uses) else self.uses[-free] + self.period

    def absorb(self, event: Event) -> None:
        match event:
            case events.TermsSet():
                self.terms = event.terms
            case events.HeldBack():
                self.held_until = max(self.held_until, event.until)
            case events.Granted():
                self._grant(event)
            case events.Used():
                self._count(event.ticket, event.at)
            case events.Left():
                self._leave(event)

    def _grant(self, event: events.Granted) -> None:
        del self.uses[: bisect_right(self.uses, event.at - self.period)]
        self.lingering = {ticket: until for ticket, until in self.lingering.items() if until > event.at}
        self.places[event.ticket] = events.Place(not_before=event.not_before, is_counted=self.terms.count is None)
        if self.terms.count is not None:
            self._uncounted += 1
            del self.uses[: max(0, len(self.uses) + self._uncounted - self.terms.count)]  # it follows on from those

    def _count(self, ticket: str, at: datetime | None) -> None:
        """Without `at` it was not used, and the next may begin when it could have."""
        place = self.places.get(ticket)
        if place is not None and not place.is_counted:
            self.places[ticket] = events.Place(not_before=place.not_before, is_counted=True)
            self._uncounted -= 1
            insort(self.uses, place.not_before - self.period if at is None else max(at, place.not_before))

    def _leave(self, event: events.Left) -> None:
        self._count(event.ticket, None if event.unused else event.at)
        had_place = self.places.pop(event.ticket, None) or self.lingering.pop(event.ticket, None)
        if had_place and event.until is not None:
            self.lingering[event.ticket] = event.until

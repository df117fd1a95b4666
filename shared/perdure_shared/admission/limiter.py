"""A limit as the ledger has it: its room, and the line of those who wait. No I/O.

Whoever changes it also grants, in the same commit, all that can then go, and the notifier wakes just those.

A leaves a limit of one, and B and C wait. A's commit says `left A, granted B`. C hears nothing, and costs nothing.
"""

from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain, islice

from perdure_shared.admission.room import Room
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ReplyTo, Waiter
from perdure_shared.events import limiters as events
from perdure_shared.events.event import NEVER, Event
from perdure_shared.events.ledger import Claimed
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.line import Line

GRANTS_PER_COMMIT = 100
_GONE_KEPT = 1_000
_EVENTS_PER_SNAPSHOT = 2_000  # and four more for each thing in it, so that snapshots stay a fixed share of the writing
_BYTES_EACH = 300
_LONGEST_WATCH = timedelta(minutes=10)  # so that a deploy's new rate is soon taken up
_BRIEF = timedelta(seconds=1)


class Limiter(Aggregate):
    HAS_SNAPSHOTS = True

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.room = Room()
        self.line = Line()
        self.watcher: tuple[str, datetime] | None = None
        self.gone: OrderedDict[str, None] = OrderedDict()  # the latest to leave, which a frozen holder must not rejoin
        self.claims: dict[str, int] = {}  # by ticket, the lease that took it over; an earlier one cannot give it up
        self._events_since_snapshot = 0

    @property
    def outcome(self) -> str | None:
        return None if self.room.places or self.line else "free"

    @property
    def _size(self) -> int:
        return len(self.line) + len(self.room.places) + len(self.room.lingering) + len(self.room.uses)

    @property
    def weight(self) -> int:
        return _BYTES_EACH * (self._size + len(self.gone))

    @property
    def bookmark(self) -> str | None:
        """The latest ticket to leave, once the limit has begun to forget them."""
        return next(reversed(self.gone)) if len(self.gone) >= _GONE_KEPT else None

    def remembers_all_since(self, bookmark: str | None) -> bool:
        return self.bookmark is None or bookmark in self.gone

    def decide(self, asked: Sequence[Event], now: datetime, awake: Container[object] = ()) -> list[Event]:
        """The `asked` events that are news, and the grants that follow. Tickets in `awake` are asking now."""
        return _Decision(self, now, awake).of(asked)

    def snapshot_if_due(self) -> events.Snapshot | None:
        if self._events_since_snapshot < _EVENTS_PER_SNAPSHOT + 4 * self._size:
            return None
        room = self.room
        return events.Snapshot(
            terms=room.terms,
            places=room.places,
            lingering=room.lingering,
            uses=room.uses,
            held_until=None if room.held_until == NEVER else room.held_until,
            waiters=list(self.line.in_turn()),
            watcher=self.watcher,
            gone=list(self.gone),
            claims={ticket: lease for ticket, lease in self.claims.items() if self._has(ticket)} or None,
        )

    def _has(self, ticket: str) -> bool:
        return ticket in self.line or ticket in self.room.places or ticket in self.room.lingering

    # Events

    def handle(self, event: Event) -> None:
        self._events_since_snapshot += 1
        self.room.absorb(event)
        match event:
            case events.Joined():
                self.line.add(event.waiter)
            case events.Granted():
                self.line.remove(event.ticket, had_its_turn=True)
            case Claimed():
                self.claims[event.ref] = event.lease
            case events.Left():
                self.line.remove(event.ticket)
                if event.until is None:
                    self.claims.pop(event.ticket, None)
                self.gone[event.ticket] = None
                if len(self.gone) > _GONE_KEPT:
                    self.gone.popitem(last=False)
            case events.Watching():
                self.watcher = None if event.at is None else (event.ticket, event.at)
            case events.Snapshot():
                self._restore(event)

    def _restore(self, snapshot: events.Snapshot) -> None:
        self.room = Room.of(snapshot)
        self.line = Line()
        self.watcher = snapshot.watcher
        self.gone = OrderedDict.fromkeys(snapshot.gone)
        self.claims = dict(snapshot.claims or {})
        self._events_since_snapshot = 0
        for waiter in snapshot.waiters:
            self.line.add(waiter)


class _Decision:
    """Those who were in line go first, and then those who join in this commit, as if they had come just after it."""

    def __init__(self, limiter: Limiter, now: datetime, awake: Container[object]) -> None:
        self._limiter = limiter
        self._now = now
        self._awake = awake
        self._room = limiter.room.draft()
        self._events: list[Event] = []
        self._joining: dict[str, Waiter] = {}
        self._out_of_line: set[str] = set()

    def of(self, asked: Sequence[Event]) -> list[Event]:
        for event in asked:
            if self._is_news(event):
                self._add(self._with_its_wake(event) if isinstance(event, events.Left) else event)
        self._grant()
        self._post_a_watcher()
        return self._events

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self._room.absorb(event)
        if isinstance(event, events.Joined):
            self._joining[event.waiter.owner.ref] = event.waiter
        elif isinstance(event, events.Left | events.Granted):
            self._out_of_line.add(event.ticket)

    def _with_its_wake(self, left: events.Left) -> events.Left:
        """Its holder may die before its run records it, and the next one would sleep in a line that it is not in."""
        waiter = self._limiter.line.get(left.ticket)
        return left if waiter is None else left.model_copy(update={"wake": [waiter.owner]})

    def _is_news(self, event: Event) -> bool:
        limiter, room = self._limiter, self._room
        match event:
            case events.TermsSet():
                return event.terms != room.terms
            case events.HeldBack():
                return event.until > room.held_until
            case Claimed():
                is_here = event.ref in room.places or event.ref in limiter.line or event.ref in self._joining
                return is_here and event.lease > limiter.claims.get(event.ref, 0)
            case events.Left():  # even of a ticket that is not here: it fails the append of one that was about to join
                return event.lease is None or event.lease >= limiter.claims.get(event.ticket, 0)
            case events.Used():
                return event.ticket in room.places and not room.places[event.ticket].is_counted
            case events.Joined():
                known = limiter.line, room.places, limiter.gone, self._joining, self._out_of_line
                return len(self._joining) < limiter.line.room and all(event.waiter.owner.ref not in it for it in known)
        return True

    def _waiting(self, waiters: Iterator[Waiter]) -> Iterator[Waiter]:
        return (it for it in waiters if it.owner.ref not in self._out_of_line)

    def _in_turn(self) -> Iterator[Waiter]:
        joining = sorted(self._joining.values(), key=lambda it: -it.priority)
        return self._waiting(chain(self._limiter.line.in_turn(), joining))

    def _wake(self, waiter: Waiter) -> list[ReplyTo] | None:
        """One who seems awake may be a holder that was replaced, and whose successor sleeps in the line.

        It is safe not to wake one who joins only now, or the watcher, who comes back in any case.
        """
        ref = waiter.owner.ref
        is_the_watcher = self._limiter.watcher is not None and self._limiter.watcher[0] == ref
        sees_for_itself = ref in self._awake and (ref in self._joining or is_the_watcher)
        return None if sees_for_itself else [waiter.owner]

    def _grant(self) -> None:
        for waiter in islice(self._in_turn(), GRANTS_PER_COMMIT):
            if (start := self._room.start_of_next(self._now)) is None:
                return
            self._add(events.Granted(ticket=waiter.owner.ref, at=self._now, not_before=start, wake=self._wake(waiter)))

    def _post_a_watcher(self) -> None:
        due = self._room.next_grant(self._now)
        first = next(self._in_turn(), None)
        ticket, at = self._limiter.watcher or ("", NEVER)
        is_watching = ticket in self._limiter.line and ticket not in self._out_of_line
        if first is None or due is None or due <= self._now:
            if is_watching and ticket in self._awake:
                self._add(events.Watching(ticket=ticket))
            return
        due = min(due, self._now + _LONGEST_WATCH)
        if is_watching and self._now < at <= due:
            return
        if due - self._now <= _BRIEF:  # the first would soon be granted, and another have to be woken each time
            first = next(self._waiting(chain(reversed(self._joining.values()), self._limiter.line.latest_first())))
        self._add(events.Watching(ticket=first.owner.ref, at=due, wake=self._wake(first)))

"""The part of a plan that deals with limits. No I/O.

    want a place ─▶ enter the limit ─▶ (wait) ─▶ granted ─▶ the step, call or run ─▶ leave the limit

A planner asks for a `place`, and gets one or says that it `wants` one. It never gives one back itself: `conclude` has
every ticket leave that is spent or no longer needed, whether by a result, a timeout, a cancel, a deploy or a crash.
"""

from collections.abc import Callable, Container
from datetime import datetime

from perdure_shared.admission.effects import Count, Enter, Leave, TicketEffect, slot_of
from perdure_shared.admission.work import Place
from perdure_shared.engine.plan import Plan, Results
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import TicketEvent, Use
from perdure_shared.store.tickets import Ticket, Tickets
from perdure_shared.usercode.limit import Limit

# The limit under which what a ticket is for would now go, or None if that needs no place any more.
LimitOf = Callable[[Ticket], Limit | None]


def _is_yet_to_be_counted(ticket: Ticket, limit: Limit) -> bool:
    """Under a rate alone, a run leaves as soon as it has begun, and that counts it."""
    keeps_its_place = ticket.wanted.use == "run" and ticket.is_granted and limit.terms.at_once is not None
    return keeps_its_place and limit.terms.count is not None and not ticket.is_counted


class Admissions:
    def __init__(
        self, tickets: Tickets, results: Results, now: datetime, lease: int | None = None, used: Container[str] = ()
    ) -> None:
        """`used` are the tickets in whose places this lease has begun something."""
        self._tickets = self._committed = tickets
        self._results = results
        self._now = now
        self._lease = lease
        self._used = used
        self._wanted: dict[tuple[Use, str], Limit] = {}  # by this plan

    def news(self) -> list[Event]:
        """What came of entering and leaving. These events go first."""
        slots = [slot for slot, it in self._results.finished.items() if isinstance(it.effect, TicketEffect)]
        return [self._add(self._results.take(slot)) for slot in slots]

    def queued(self, use: Use) -> set[str]:
        return self._tickets.queued(use)

    def place(self, limit: Limit | None, use: Use, of: str) -> Place | None:
        if limit is None or (ticket := self._usable(limit, use, of)) is None or not ticket.is_granted:
            return None
        return Place(ticket, limit.terms)

    def want(self, limit: Limit, use: Use, of: str, principal: str, priority: int | None) -> list[Event]:
        """Nothing, if it is wanted already."""
        self._wanted[use, of] = limit
        if self._usable(limit, use, of) is not None:
            return []
        return [self._add(self._tickets.want(limit, use, of, principal, priority))]

    def conclude(self, plan: Plan, limit_of: LimitOf) -> None:
        """Adds to the plan what each ticket needs. It rests only if all wait, or are a run's own."""
        if not self._tickets.open:
            return
        effects = [*self._results.running.values(), *plan.effects]
        busy = {place.ticket.id for it in effects if (place := getattr(it, "place", None)) is not None}
        busy |= {it.ticket.id for it in effects if isinstance(it, TicketEffect)}
        for id, ticket in self._tickets.open.items():
            if id in busy:
                plan.rests = False
            elif not self._tickets.is_latest(ticket) or (limit := self._limit_for(ticket, limit_of)) is None:
                plan.effects.append(Leave(ticket))
            elif ticket.wait is not None and ticket.is_asleep(self._now):  # before `_fits`, as there may be many
                if (until := ticket.wait.until) is not None:
                    plan.due = min(plan.due or until, until)
            elif not self._fits(ticket, limit):
                plan.effects.append(Leave(ticket))
            elif _is_yet_to_be_counted(ticket, limit):
                plan.effects.append(Count(ticket))
            elif ticket.is_granted:
                plan.rests = plan.rests and ticket.wanted.use == "run"
            else:
                plan.effects.append(Enter(ticket, limit.terms))

    def _limit_for(self, ticket: Ticket, limit_of: LimitOf) -> Limit | None:
        """What this very plan wants is needed. Otherwise its ticket would leave, and be wanted again, without end."""
        return self._wanted.get((ticket.wanted.use, ticket.wanted.of)) or limit_of(ticket)

    def _add(self, event: TicketEvent) -> Event:
        if self._tickets is self._committed:
            self._tickets = self._committed.draft()
        self._tickets.absorb(event)
        return event

    def _usable(self, limit: Limit, use: Use, of: str) -> Ticket | None:
        ticket = self._tickets.latest(use, of)
        if ticket is None or isinstance(self._results.effect_in(slot_of(ticket)), Leave):
            return None
        return ticket if self._fits(ticket, limit) else None

    def _fits(self, ticket: Ticket, limit: Limit) -> bool:
        """A place that another lease was granted may have been used, so it is not used again."""
        wanted = ticket.wanted
        if ticket.id in self._used or (wanted.use != "run" and ticket.lease not in (None, self._lease)):
            return False
        return wanted.limit == limit.address(self._tickets.owner.tenant).key

"""Entering a limit, and leaving it. The result of each is the event that records it."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from perdure_shared.admission.limiter import Limiter
from perdure_shared.admission.limiters import LINGER
from perdure_shared.admission.room import AHEAD
from perdure_shared.admission.work import LimitedWork
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ReplyTo, Terms, Waiter
from perdure_shared.engine.plan import Effect, Job
from perdure_shared.events import ledger, limiters, tickets
from perdure_shared.events.event import Event
from perdure_shared.store.tickets import Ticket

TicketJob = Job[LimitedWork[Any]]

POLL = timedelta(seconds=30)  # for one that found no room among the waiters
_SOON = timedelta(seconds=0.05)


def slot_of(ticket: Ticket) -> str:
    return f"limit {ticket.id}"


def waiter_for(owner: Address, ref: str, limit: Address, principal: str, priority: int | None) -> Waiter:
    """Tenants take turns at what they share, and principals at what is one tenant's own."""
    party = f"tenant {owner.tenant}" if owner.tenant != limit.tenant else principal
    return Waiter(owner=ReplyTo(**owner._asdict(), ref=ref), party=party, priority=priority or 0)


@dataclass
class TicketEffect(Effect[LimitedWork[Any]]):
    ticket: Ticket

    @property
    def slot(self) -> str:
        return slot_of(self.ticket)


@dataclass
class Enter(TicketEffect):
    """Joins the line if it is not in it, and sees where it stands."""

    terms: Terms

    async def perform(self, job: TicketJob) -> Event:
        id = self.ticket.id
        limiter = await self._join(job)
        if (place := limiter.room.places.get(id)) is not None:
            return await self._take(job, max(place.not_before, limiter.room.held_until))
        if id in limiter.gone:  # an earlier holder had it leave
            return tickets.LimitLeft(ticket=id)
        if id not in limiter.line:
            return self._waits(job, job.work.world.clock.now() + POLL)
        watcher, at = limiter.watcher or (None, None)
        return self._waits(job, at if watcher == id else None)

    async def _join(self, job: TicketJob) -> Limiter:
        ticket = self.ticket
        wanted = ticket.wanted
        lease = job.work.lease
        waiter = waiter_for(lease.aggregate.address, ticket.id, ticket.limit, wanted.principal, wanted.priority)
        joining: list[Event] = [limiters.TermsSet(terms=self.terms), limiters.Joined(waiter=waiter)]
        if lease.aggregate.interrupted_in:
            joining.append(ledger.Claimed(ref=ticket.id, lease=lease.since))
        limiter = None
        while limiter is None:
            limiter = await self._try_to_join(job, joining)
        return limiter

    async def _try_to_join(self, job: TicketJob, joining: list[Event]) -> Limiter | None:
        """A successor may have had this ticket leave, and the limit refuses it only for as long as it remembers that.

        So nothing is said, and None returned, if it has forgotten any that left since the lease was confirmed.
        """
        work = job.work
        limit = self.ticket.limit
        bookmark = work.limiters.last_seen(limit).bookmark
        has_said = False

        def join(now: datetime) -> list[Event]:
            nonlocal has_said
            has_said = work.limiters.last_seen(limit).remembers_all_since(bookmark)
            return joining if has_said else []

        await job.confirm(afresh=bookmark is not None)
        limiter = await work.limiters.tell(limit, join, self.ticket.id)
        return limiter if has_said else None

    async def _take(self, job: TicketJob, start: datetime) -> Event:
        ticket, work = self.ticket, job.work
        left = start - work.world.clock.now()
        if left > 2 * AHEAD:
            return self._waits(job, start)
        if left > timedelta(0):
            await asyncio.sleep(left.total_seconds())
        return tickets.LimitGranted(ticket=ticket.id, lease=work.lease.since)

    def _waits(self, job: TicketJob, until: datetime | None) -> Event:
        """A timer may have put the lease's time ahead of this clock, by which the limit goes."""
        if until is not None:
            until = job.work.lease.now() + max(until - job.work.world.clock.now(), _SOON)
        return tickets.LimitWaits(ticket=self.ticket.id, wakes=self.ticket.wakes, until=until)


@dataclass
class Count(TicketEffect):
    """Tells a rate that a run has begun, which keeps its place. Until then the rate takes it to be beginning now."""

    may_start_at_shutdown = True

    async def perform(self, job: TicketJob) -> Event:
        id = self.ticket.id
        await job.work.limiters.tell(self.ticket.limit, lambda now: [limiters.Used(ticket=id, at=now)])
        return tickets.LimitCounted(ticket=id)


@dataclass
class Leave(TicketEffect):
    may_start_at_shutdown = True

    async def perform(self, job: TicketJob) -> Event:
        ticket, work = self.ticket, job.work
        use = work.used.get(ticket.id)
        until = None
        if use is not None and use.counting is not None:
            use.counting.cancel()
        if use is not None and use.activity.is_running:  # what was cancelled needs a moment
            await asyncio.sleep(_SOON.total_seconds())
        runs_on = use is not None and use.activity.is_running
        if runs_on:
            until = work.world.clock.now() + LINGER
        elif ticket.lease not in (None, work.lease.since):
            until = await work.may_run_until(ticket)
        is_own = ticket.lease == work.lease.since and ticket.wanted.use != "run"
        unused = use is None and (is_own or not ticket.is_granted)  # nobody knows what an earlier holder began

        def leave(now: datetime) -> list[Event]:
            return [limiters.Left(ticket=ticket.id, at=now, until=until, unused=unused or None, lease=work.lease.since)]

        await job.confirm()
        await work.limiters.tell(ticket.limit, leave)
        if use is not None and runs_on:
            work.limiters.keep_while_running(ticket.limit, ticket.id, use.activity)
        return tickets.LimitLeft(ticket=ticket.id)

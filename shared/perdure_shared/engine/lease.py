"""The right to work on one aggregate, as the work itself sees it.

The unacknowledged message is the lease, and the log names its holder. Every commit is conditional, so a holder that
was replaced while frozen finds out at its next one, and records nothing.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Generic

from perdure_shared import limits
from perdure_shared.aio.tasks import wait_for_event
from perdure_shared.errors import Failure
from perdure_shared.events.common import HandedBack
from perdure_shared.events.event import Event
from perdure_shared.ports import Delivery
from perdure_shared.store.cache import Cached
from perdure_shared.store.commits import Cause, Change
from perdure_shared.store.repository import A, Repository
from perdure_shared.world import World

_WATCHDOG_ACTS_WITHIN = 8  # of its units
_READS_FOR_NEWS = 2  # more may come during a read, but a flood of signals must not keep a step from beginning
_SLOW_READS = 3  # in a row. Nor must an event loop that is blocked again and again


class Fenced(Exception):
    """The lease has ended, or another delivery holds it now."""


class Lease(Generic[A]):
    def __init__(self, world: World, repository: Repository[A], cached: Cached[A], delivery: Delivery) -> None:
        assert cached.aggregate.holder is not None
        self.world = world
        self.cached = cached
        self.aggregate = cached.aggregate
        self.delivery = delivery
        self.changed = asyncio.Event()
        self.closing = False  # the service is shutting down: finish what runs, and begin nothing
        self._repository = repository
        self.since = cached.aggregate.holder.since
        self._cause = Cause(lease=self.since)
        self._deadlines: list[float] = []

    @property
    def held(self) -> bool:
        holder = self.aggregate.holder
        return self.cached.aggregate is self.aggregate and holder is not None and holder.since == self.since

    @property
    def _has_read_lately(self) -> bool:
        """It may still have been replaced since, as reading renews no lease."""
        return self.world.clock.monotonic() - self.cached.confirmed_at <= self.world.settings.lease / 2

    @property
    def idled(self) -> bool:
        return self.aggregate.last_idled == self.since

    @property
    def struck_out(self) -> Failure | None:
        if self.aggregate.strikes < limits.TAKEOVERS:
            return None
        if self.aggregate.blocked is not None:
            return self.aggregate.blocked.error
        return Failure(
            code="crash_loop",
            message=f"taken over {limits.TAKEOVERS} times with no progress: this work may be killing its process",
        )

    def now(self) -> datetime:
        return max(self.world.clock.now(), self.aggregate.time_reached)

    async def commit(
        self, decide: Callable[[], Sequence[Event]], trace_of: Callable[[Sequence[Event]], str | None] = lambda _: None
    ) -> bool:
        """`decide` runs again whenever another commit gets in first. An outage delays this, and loses nothing."""

        def change() -> Change | None:
            if not self.held:
                raise Fenced
            if not (events := decide()):
                return None
            trace = trace_of(events)
            cause = self._cause if trace is None else Cause(lease=self.since, trace=trace)
            routed = self.world.routing.with_alerts(events, self.aggregate.about_end)
            return Change(routed, self.aggregate.by_service, cause)

        return await self._repository.insist(self.cached, change, confirm=False)

    async def confirm(self, *, afresh: bool = False) -> None:
        """Before user code: the process may have been frozen since it last read the log, or told of a commit.

        With `afresh` it reads in any case. That proves that nothing it has seen so far was written by a successor.
        """
        if afresh or not self._has_read_lately:
            await self._read()
        for _ in range(_READS_FOR_NEWS):
            if self.cached.has_unread_news:
                await self._read()
        if not self.held:
            raise Fenced

    async def _read(self) -> None:
        """Again if it was slow: the process may have been frozen while the reply was on its way."""
        for _ in range(_SLOW_READS):
            # Another effect's read does not make up for one that failed: this process may have been cut off since.
            await self._repository.insist_on_reading(self.cached)
            if self._has_read_lately:
                return

    async def wait(self, until: datetime | None = None) -> None:
        """For a commit, for a task that sets `changed`, or for this time."""
        await wait_for_event(self.changed, None if until is None else (until - self.now()).total_seconds())

    @contextmanager
    def timing(self, seconds: float) -> Iterator[None]:
        """If the event loop is blocked, heartbeats stop soon after user code is past its timeout."""
        deadline = self.world.clock.monotonic() + seconds
        self._deadlines.append(deadline)
        self.renew()
        try:
            yield
        finally:
            self._deadlines.remove(deadline)
            self.renew()

    def renew(self) -> None:
        if self.held:
            now = self.world.clock.monotonic()
            deadline = max(now, min(self._deadlines, default=now + limits.UNATTENDED_SECONDS))
            self.delivery.keep_alive(deadline + _WATCHDOG_ACTS_WITHIN * self.world.settings.watchdog_seconds)

    async def hand_back_through(self, world: World, error: Failure | None = None, slot: str | None = None) -> None:
        """From another thread, with other ports, while the event loop is blocked. So it reads the log for itself."""
        repository = Repository(world, type(self.aggregate))
        cached = repository.acquire(self.aggregate.address)

        def change() -> Change | None:
            aggregate = cached.aggregate
            if aggregate.holder is None or aggregate.holder.since != self.since:
                return None
            has_moved_on = aggregate.moved_on_in > self.aggregate.commits  # say by a cancel, which must still unwind
            handed_back = HandedBack() if has_moved_on else HandedBack(error=error, slot=slot)
            return Change([handed_back], aggregate.by_service, self._cause)

        await repository.commit(cached, change)


current_lease: ContextVar[Lease[Any] | None] = ContextVar("current_lease", default=None)
current_slot: ContextVar[str | None] = ContextVar("current_slot", default=None)  # of the effect

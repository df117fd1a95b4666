"""One process's way to the limits. All that it has to say to one limit goes into as few commits as may be."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from perdure_shared import limits
from perdure_shared.admission.limiter import GRANTS_PER_COMMIT, Limiter
from perdure_shared.aio.activity import Activity
from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Terms
from perdure_shared.errors import PerdureError
from perdure_shared.events import limiters as events
from perdure_shared.events.event import Event
from perdure_shared.store.cache import Cached
from perdure_shared.store.commits import Cause, Change, by
from perdure_shared.store.repository import Repository
from perdure_shared.usercode.limit import Limit, describe
from perdure_shared.world import World

logger = logging.getLogger("perdure")

LINGER = timedelta(seconds=60)  # and it is renewed, for as long as something runs
_REQUESTS_PER_COMMIT = 200
_LOOK_SECONDS = 0.25

Say = Callable[[datetime], Sequence[Event]]  # asked again whenever another commit gets in first


@dataclass
class _Request:
    say: Say
    ticket: str | None  # whose owner is awake, and reads the answer
    answer: asyncio.Future[Limiter]


class Limiters:
    def __init__(self, world: World, sender: str) -> None:
        self._world = world
        self._by = by(sender, sender)
        self._repository = Repository(world, Limiter)
        self._requests: dict[Address, deque[_Request]] = {}
        self._tasks = Tasks()
        self._context: Context = copy_context()

    def start(self, declared: Iterable[Limit]) -> None:
        self._context = copy_context()  # so that a commit for many is not traced or logged as the first one's
        for limit in declared:
            self._tasks.spawn(self._adjust(limit))

    async def stop(self) -> None:
        await self._tasks.stop()

    async def tell(self, address: Address, say: Say, ticket: str | None = None) -> Limiter:
        """The limit as the log has it afterwards. An outage only delays this."""
        request = _Request(say, ticket, asyncio.get_running_loop().create_future())
        if address not in self._requests:
            self._requests[address] = deque()
            self._context.run(self._tasks.spawn, self._serve(address))
        self._requests[address].append(request)
        return await request.answer

    def last_seen(self, address: Address) -> Limiter:
        cached = self._repository.cache.entries.get(address)
        return Limiter.blank(address) if cached is None else cached.aggregate

    def count_soon(self, address: Address, ticket: str, seconds: float) -> asyncio.Task[None]:
        async def count() -> None:
            await asyncio.sleep(seconds)
            await self.tell(address, lambda now: [events.Used(ticket=ticket, at=now)])

        return self._tasks.spawn(count())

    def keep_while_running(self, address: Address, ticket: str, activity: Activity) -> None:
        """For a place that was left to linger. If this process dies, it lapses."""
        self._tasks.spawn(self._outlast(address, ticket, activity))

    async def _outlast(self, address: Address, ticket: str, activity: Activity) -> None:
        clock = self._world.clock
        began = renewed = clock.monotonic()
        while activity.is_running and clock.monotonic() - began < limits.LATE_RESULT_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            if clock.monotonic() - renewed > LINGER.total_seconds() / 3:
                renewed = clock.monotonic()
                await self.tell(address, lambda now: [events.Left(ticket=ticket, at=now, until=now + LINGER)])
        await self.tell(address, lambda now: [events.Left(ticket=ticket, at=now)])

    async def _adjust(self, limit: Limit) -> None:
        """A deploy's numbers must reach a limit even if all its places are held by runs that sleep."""
        shared = limit.address(None)
        subjects = self._world.subjects
        wanted = subjects.log(f"ledger.{shared.name}.*" if limit.per else shared.key)
        try:
            for subject in await self._world.log.subjects(wanted):
                address = Address.parse(subject.removeprefix(subjects.log("")))
                if address.id == shared.id:
                    await self.tell(address, lambda _: [events.TermsSet(terms=limit.terms)])
        except (PerdureError, ValueError) as error:
            logger.warning("the limit %r gets this deploy's numbers only when it is next used: %s", limit.name, error)

    async def _serve(self, address: Address) -> None:
        waiting = self._requests[address]
        batch: list[_Request] = []
        try:
            with self._repository.open(address) as cached:
                while waiting:
                    batch = [waiting.popleft() for _ in range(min(len(waiting), _REQUESTS_PER_COMMIT))]
                    await self._commit(cached, batch)
                    for request in batch:
                        if not request.answer.done():
                            request.answer.set_result(cached.aggregate)
        except Exception as error:
            for request in (*batch, *waiting):
                if not request.answer.done():
                    request.answer.set_exception(error)
        finally:
            del self._requests[address]

    async def _commit(self, cached: Cached[Limiter], batch: list[_Request]) -> None:
        """Nobody is answered before all grants are made. If this process dies first, they will ask again."""
        if cached.confirmed_at == -math.inf:
            await self._repository.insist_on_reading(cached)
        decided: list[Event] = []
        earlier = Terms()

        def change(requests: list[_Request]) -> Change | None:
            nonlocal decided, earlier
            limiter = cached.aggregate
            now = self._world.clock.now()
            asked = [event for it in requests if not it.answer.done() for event in it.say(now)]
            earlier = limiter.room.terms
            decided = limiter.decide(asked, now, {it.ticket for it in batch if not it.answer.done()})
            return self._with_snapshot(cached, decided) if decided else None

        await self._repository.insist(cached, partial(change, batch))
        for event in decided:
            if isinstance(event, events.TermsSet) and earlier not in (Terms(), event.terms):
                logger.warning(
                    "the %s had %s, and now has %s", describe(cached.aggregate.address), earlier, event.terms
                )
        while sum(isinstance(event, events.Granted) for event in decided) == GRANTS_PER_COMMIT:
            await self._repository.insist(cached, partial(change, []))

    def _with_snapshot(self, cached: Cached[Limiter], decided: list[Event]) -> Change:
        snapshot = cached.aggregate.snapshot_if_due()
        return Change(decided if snapshot is None else [snapshot, *decided], self._by, Cause())

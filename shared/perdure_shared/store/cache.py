"""Which aggregates a service has in memory. A few large ones neither push the others out nor take all of it."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.settings import Settings
from perdure_shared.store.aggregate import Aggregate

A = TypeVar("A", bound=Aggregate)

_IN_USE_SHARE = 4  # times `cache_bytes`
_ALWAYS_IN_USE = 4  # large ones, whatever they weigh


class Warm(Protocol):
    """Something costly to rebuild that lives as long as its aggregate is cached."""

    def drop(self) -> None: ...


class Cached(Generic[A]):
    def __init__(self, aggregate: A) -> None:
        self.aggregate = aggregate
        self.key = aggregate.address.key
        self.sequence = 0  # of the subject's last record, which may be a stray
        self.hash: str | None = None
        self.keep: set[object] | None = set()  # the names that it must not forget; None for all
        self.confirmed_at = -math.inf  # when the last confirmation was requested: a freeze may have delayed its reply
        self.heard_at = -math.inf  # when another replica last announced a commit
        self.lock = asyncio.Lock()
        self.querying = asyncio.Lock()  # so that one query reads the log for all that wait
        self.listeners: dict[Callable[[], None], None] = {}
        self.warm: Warm | None = None
        self.pins = 0
        self.workers = 0  # of those, the leases
        self.waiters = 0  # and the queries that wait for a change
        self.weight_waited_on = 0
        self.rumoured = False

    @property
    def weight(self) -> int:
        return self.aggregate.weight

    @property
    def has_unread_news(self) -> bool:
        return self.confirmed_at < self.heard_at

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        self.listeners[listener] = None
        try:
            yield
        finally:
            del self.listeners[listener]

    def tell_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()

    def cool(self) -> None:
        if self.warm is not None:
            self.warm.drop()
            self.warm = None


class _Idle(Generic[A]):
    """Those that nothing uses, oldest first. Their weights do not change."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Address, Cached[A]] = OrderedDict()
        self.weight = 0

    def add(self, cached: Cached[A]) -> None:
        self.entries[cached.aggregate.address] = cached
        self.weight += cached.weight

    def remove(self, address: Address) -> None:
        if (cached := self.entries.pop(address, None)) is not None:
            self.weight -= cached.weight


class Cache(Generic[A]):
    def __init__(self, settings: Settings) -> None:
        self.entries: dict[Address, Cached[A]] = {}
        self._settings = settings
        self._small = _Idle[A]()
        self._large = _Idle[A]()
        self._waited_on_weight = 0

    def pin(self, cached: Cached[A]) -> None:
        address = cached.aggregate.address
        self.entries[address] = cached
        if cached.pins == 0:
            self._idle_for(cached).remove(address)
        cached.pins += 1

    def unpin(self, cached: Cached[A]) -> None:
        cached.pins -= 1
        if cached.pins == 0:
            self._idle_for(cached).add(cached)
            while (idle := self._must_give_up_one()) is not None:
                oldest = next(iter(idle.entries))
                idle.remove(oldest)
                self.entries.pop(oldest).cool()

    def _idle_for(self, cached: Cached[A]) -> _Idle[A]:
        return self._large if cached.weight >= limits.LARGE_BYTES else self._small

    def _must_give_up_one(self) -> _Idle[A] | None:
        """The latest of each size stays whatever it weighs, or a long run would be loaded again at each step."""
        small = self._small
        large = self._large
        limit = self._settings.cache_bytes
        if len(small.entries) + len(large.entries) > self._settings.cache_size:
            return small if small.entries else large
        if small.weight + large.weight <= limit:
            return None
        if large.weight > limit // 2 and len(large.entries) > 1:
            return large
        if small.weight + min(large.weight, limit // 2) > limit and len(small.entries) > 1:
            return small
        return None

    def may_work_on(self, cached: Cached[A]) -> bool:
        return cached.workers > 0 or self.has_room_for(cached.weight)

    def has_room_for(self, weight: int) -> bool:
        """Beside the large ones that are being worked on."""
        return self._fits(weight, lambda it: it.workers > 0)

    def may_wait_on(self, cached: Cached[A]) -> bool:
        """Whether a query may keep it in memory until it changes."""
        if cached.workers > 0 or cached.waiters > 0 or cached.weight < limits.SMALL_BYTES:
            return True
        if cached.weight < limits.LARGE_BYTES:
            return self._waited_on_weight + cached.weight <= limits.WAITED_ON_BYTES
        return self._fits(cached.weight, lambda it: it.waiters > 0)

    @contextmanager
    def waiting_on(self, cached: Cached[A]) -> Iterator[None]:
        if cached.waiters == 0:
            cached.weight_waited_on = cached.weight if cached.weight < limits.LARGE_BYTES else 0
            self._waited_on_weight += cached.weight_waited_on
        cached.waiters += 1
        try:
            yield
        finally:
            cached.waiters -= 1
            if cached.waiters == 0:
                self._waited_on_weight -= cached.weight_waited_on

    def _fits(self, weight: int, counts: Callable[[Cached[A]], bool]) -> bool:
        if weight < limits.LARGE_BYTES:
            return True
        others = [it.weight for it in self.entries.values() if it.weight >= limits.LARGE_BYTES and counts(it)]
        return len(others) < _ALWAYS_IN_USE or sum(others) + weight <= _IN_USE_SHARE * self._settings.cache_bytes

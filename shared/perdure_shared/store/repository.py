"""Loads aggregates from the log, and appends to it. What it caches is a guess until the log confirms it."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Generic, TypeVar

from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.address import Address
from perdure_shared.errors import (
    Corrupt,
    NeedsAnotherRelease,
    NotApplied,
    PerdureError,
    Refusal,
    ScopesUnavailable,
    Unavailable,
    Unreadable,
)
from perdure_shared.events.event import Event
from perdure_shared.ports import Message, Record
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Aggregate, apply_commit
from perdure_shared.store.aside import leave_to_newer, report_own_fault, set_aside
from perdure_shared.store.cache import Cache, Cached
from perdure_shared.store.commits import Change
from perdure_shared.store.forgetting import Forgotten
from perdure_shared.store.loads import Load, Loads
from perdure_shared.telemetry import tracing
from perdure_shared.world import World

A = TypeVar("A", bound=Aggregate)
T = TypeVar("T")
_RACES = 200
_COMMITS_AT_ONCE = 100
_WORTH_SKIPPING = 100  # commits


class Repository(Generic[A]):
    def __init__(self, world: World, aggregate_class: type[A]) -> None:
        self._world = world
        self._class = aggregate_class
        self.cache = Cache[A](world.settings)
        self._loads = Loads()
        self._tasks = Tasks()

    def acquire(self, address: Address) -> Cached[A]:
        cached = self.cache.entries.get(address) or Cached(self._class.blank(address))
        self.cache.pin(cached)
        return cached

    def release(self, cached: Cached[A]) -> None:
        self.cache.unpin(cached)

    @contextmanager
    def open(self, address: Address) -> Iterator[Cached[A]]:
        cached = self.acquire(address)
        try:
            yield cached
        finally:
            self.release(cached)

    async def refresh(self, cached: Cached[A]) -> None:
        async with cached.lock:
            await self._catch_up(cached)

    async def commit(self, cached: Cached[A], decide: Callable[[], Change | None], *, confirm: bool = True) -> bool:
        """Append what `decide` returns, deciding again after each lost race.

        With `confirm`, doing nothing and refusing also wait for the log to confirm the state that they rest on.
        """
        async with cached.lock:
            for _ in range(_RACES):
                try:
                    change = decide()
                except (Refusal, ScopesUnavailable):  # what the sender is told, unless it was answered before
                    if not confirm:
                        raise
                    change = None
                except Forgotten as forgotten:
                    await self._recall(cached, forgotten.name)
                    continue
                if change is None and not confirm:
                    return False
                if change is not None and await self._append(cached, change):
                    return True
                await self._catch_up(cached)
                confirm = False
        raise Unavailable(f"{cached.aggregate.address} is changing too fast to append to")

    async def insist(self, cached: Cached[A], decide: Callable[[], Change | None], *, confirm: bool = True) -> bool:
        """As `commit`, but an outage only delays it."""
        while True:
            try:
                return await self.commit(cached, decide, confirm=confirm)
            except Unavailable:
                await asyncio.sleep(0.25)

    async def insist_on_reading(self, cached: Cached[A]) -> None:
        """As `refresh`, but an outage only delays it."""
        await self.insist(cached, lambda: None)

    async def look(self, cached: Cached[A], look: Callable[[A], T]) -> T:
        """What it finds in the aggregate, even if that had forgotten it."""
        with suppress(Forgotten):
            return look(cached.aggregate)
        async with cached.lock:
            while True:
                try:
                    return look(cached.aggregate)
                except Forgotten as forgotten:
                    await self._recall(cached, forgotten.name)

    async def _recall(self, cached: Cached[A], name: object) -> None:
        aggregate = cached.aggregate
        afresh = await self.read_afresh(aggregate.address, aggregate.commits, {name, *(cached.keep or ())})
        if afresh.commits != aggregate.commits:
            self._forget(cached)
            raise Unavailable(f"the history of {aggregate.address} was removed while it was being read")
        aggregate.forget_old(cached.keep or ())  # or queries alone could bring all of it back
        aggregate.recall_from(afresh)

    async def read_afresh(self, address: Address, version: int | None = None, keep: set[object] | None = None) -> A:
        """From the log alone, up to this version, whatever is cached. With `keep`, it may forget all but those."""
        world = self._world
        cached = Cached(self._class.blank(address))
        cached.keep = keep
        subject = world.subjects.log(address.key)
        if (tail := await world.log.last(subject)) is not None:
            records = world.log.read(subject, 0, tail.sequence, version or 1_000)
            with self._loads.begin(0) as load:
                await self._absorb_all(cached, records, load, version)
        return cached.aggregate

    async def announce(self, address: Address) -> None:
        """Tell other replicas to look at the log. They also look now and then, so this may be lost."""
        await self._world.bus.publish(self._world.subjects.changed(address.kind, address.name), address.key.encode())

    def hear(self, message: Message) -> None:
        with suppress(ValueError):
            cached = self.cache.entries.get(Address.parse(message.data.decode()))
            if cached is None:
                return
            cached.heard_at = self._world.clock.monotonic()
            if cached.listeners and not cached.rumoured:
                cached.rumoured = True
                self._tasks.spawn(self._heed_rumour(cached))

    async def close(self) -> None:
        await self._tasks.stop()
        for cached in self.cache.entries.values():
            cached.cool()

    async def _heed_rumour(self, cached: Cached[A]) -> None:
        async with cached.lock:
            cached.rumoured = False
            if cached.pins:
                with self.open(cached.aggregate.address), suppress(PerdureError):
                    await self._catch_up(cached)

    async def _append(self, cached: Cached[A], change: Change) -> bool:
        world, address = self._world, cached.aggregate.address
        if change.cause.trace is None and (trace := tracing.current()) is not None:
            change = change._replace(cause=change.cause.model_copy(update={"trace": trace}))
        snapshot_after = cached.sequence if change.events[0].IS_SNAPSHOT else cached.aggregate.snapshot_after
        if snapshot_after is not None:
            change = change._replace(cause=change.cause.model_copy(update={"snapshot_after": snapshot_after}))
        encoded = commits.encode(
            change,
            id=world.entropy.new_id(),
            key=cached.key,
            version=cached.aggregate.commits + 1,
            at=world.clock.now(),
            prev=cached.hash,
            room=world.bus.max_bytes,
        )
        for name, payload in encoded.payloads.items():
            await world.payloads.put(name, payload)
        requested_at = world.clock.monotonic()
        sequence = await world.log.append(
            world.subjects.log(cached.key), cached.sequence, encoded.data, encoded.headers
        )
        if sequence is None:
            return False
        await self._absorb(cached, encoded.data, encoded.payloads)
        cached.sequence = sequence
        cached.confirmed_at = requested_at
        cached.tell_listeners()
        for observe in world.monitor.on_commit:
            observe(address, change.events)
        if any(map(cached.aggregate.is_news, change.events)):
            await self.announce(address)
        return True

    async def _catch_up(self, cached: Cached[A]) -> None:
        world = self._world
        subject = world.subjects.log(cached.key)
        before = cached.sequence
        requested_at = world.clock.monotonic()
        tail = await world.log.last(subject)
        if (tail.sequence if tail else 0) < cached.sequence:  # an older copy of the store was put back
            self._forget(cached)
        if tail is not None and tail.sequence > cached.sequence:
            await self._read_up_to(cached, tail)
        cached.confirmed_at = requested_at
        if cached.sequence != before:
            cached.tell_listeners()

    async def _read_up_to(self, cached: Cached[A], tail: Record) -> None:
        """It leaps over the commits in between if the tail, or a snapshot, makes them needless."""
        version = tail.headers.get(commits.VERSION_HEADER, "")
        missing = int(version) - cached.aggregate.commits - 1 if version.isdecimal() else 1_000
        is_tombstone = commits.topics_in(tail.headers)[0] == "tombstone"
        leap = missing > _WORTH_SKIPPING and cached.aggregate.TAIL_SUFFICES
        tail_suffices = (leap or is_tombstone) and not commits.is_stray(tail)
        with self._loads.begin(cached.weight) as load:
            if missing != 0 and not tail_suffices:
                start = _snapshot_after(cached, tail) if missing > _WORTH_SKIPPING else None
                records = self._world.log.read(tail.subject, start or cached.sequence, tail.sequence - 1, missing)
                leap = await self._absorb_all(cached, records, load, leap=start is not None) or leap
            if not commits.is_stray(tail):
                await self._absorb(cached, tail.data, {}, load, leap=leap)
        cached.sequence = tail.sequence

    async def _absorb_all(
        self,
        cached: Cached[A],
        records: AsyncGenerator[Record, None],
        load: Load,
        version: int | None = None,
        *,
        leap: bool = False,
    ) -> bool:
        """Up to `version`, yielding now and then. Returns whether the `leap` is still to be made."""
        async with aclosing(records):
            async for record in records:
                if version is not None and cached.aggregate.commits >= version:
                    break
                if not commits.is_stray(record):
                    await self._absorb(cached, record.data, {}, load, leap=leap)
                    leap = False
                cached.sequence = record.sequence
                if cached.aggregate.commits % _COMMITS_AT_ONCE == 0:
                    await asyncio.sleep(0)
        return leap

    async def _absorb(
        self, cached: Cached[A], data: bytes, at_hand: dict[str, bytes], load: Load | None = None, *, leap: bool = False
    ) -> None:
        """With `leap`, or from a tombstone, the history begins at this commit. What precedes is left to the audit."""
        aggregate = cached.aggregate
        try:
            commit = commits.decode(data)
            follows_a_gap = commit.version > aggregate.commits + 1 and commits.may_begin_a_run(commit)
            if leap or follows_a_gap or commits.is_tombstone(commit):
                self._forget(cached)
                aggregate = cached.aggregate
                aggregate.commits = commit.version - 1
                cached.hash = commit.prev
            commits.check_link(commit, cached.key, aggregate.commits, cached.hash)
            weight = commits.weight(commit, data)
            if load is not None:
                await load.grow_to(cached.weight + weight)
            events = await commits.events_of(
                commit, aggregate.address, self._world.payloads, aggregate.version, at_hand
            )
            await self._remember_for(cached, events)
            aggregate.log_bytes += weight + sum(map(commits.surcharge, [data, *at_hand.values()]))
            apply_commit(aggregate, commit, events)
        except Corrupt as fault:
            self._forget(cached)
            raise await set_aside(self._world, cached.key, f"{aggregate.address}: {fault}") from None
        except NeedsAnotherRelease as unknown:
            after = cached.sequence
            self._forget(cached)
            reason = f"{aggregate.address}: {unknown}"
            if await self._was_edited(cached.key, after, data):
                raise await set_aside(self._world, cached.key, reason) from None
            if isinstance(unknown, NotApplied):
                raise await report_own_fault(self._world, cached.key, reason, unknown) from None
            raise await leave_to_newer(self._world, cached.key, reason) from None
        cached.hash = commits.sha256(data)
        if cached.keep is not None:
            aggregate.forget_old(cached.keep)

    async def _remember_for(self, cached: Cached[A], events: Sequence[Event]) -> None:
        while cached.keep is not None:
            try:
                return cached.aggregate.check_remembered(events)
            except Forgotten as forgotten:
                cached.keep.add(forgotten.name)  # for good, or each reading of the log would stop here to read it again
                await self._recall(cached, forgotten.name)

    async def _was_edited(self, key: str, after: int, data: bytes) -> bool:
        log, has_passed = self._world.log, False
        async with aclosing(log.read(self._world.subjects.log(key), after, await log.end(), 0)) as records:
            async for record in records:
                if has_passed and not commits.is_stray(record):
                    return commits.disowns(record.data, data)
                has_passed = has_passed or record.data == data
        return False

    def _forget(self, cached: Cached[A]) -> None:
        cached.cool()
        cached.aggregate = self._class.blank(cached.aggregate.address)
        cached.sequence = 0
        cached.hash = None
        cached.confirmed_at = -math.inf
        cached.tell_listeners()


def _snapshot_after(cached: Cached[A], tail: Record) -> int | None:
    """Where to read on from, if that spares reading all that came before a snapshot."""
    if not cached.aggregate.HAS_SNAPSHOTS or commits.is_stray(tail):
        return None
    with suppress(Unreadable):  # which absorbing it will report
        after = commits.decode(tail.data).cause.snapshot_after
        return after if after is not None and after > cached.sequence else None
    return None

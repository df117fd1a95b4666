"""Keeps the timelines that people are looking at, so that a long run is read once, and then only as it grows."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_console import reading
from perdure_console.runs.timeline import Timeline
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal
from perdure_shared.events import runs
from perdure_shared.ports import Record
from perdure_shared.store import commits
from perdure_shared.world import World

_KEPT = 100
_KEPT_BYTES = 32 * limits.MIB  # of their commits; the latest one stays, whatever its size
_KEPT_SECONDS = 600  # so what is erased leaves memory too
_COMMIT_BYTES = 4_000  # about the most that is kept of one


class Extent(NamedTuple):
    """A run as it is, or at the end of a generation, or at a version."""

    address: Address
    generation: int | None = None
    version: int | None = None


@dataclass
class _Reading:
    timeline: Timeline = field(default_factory=Timeline)
    first: int = 0  # the sequence of the first commit that was read
    sequence: int = 0
    version: int = 0
    bytes: int = 0
    is_over: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Timelines:
    def __init__(self, world: World) -> None:
        self._world = world
        self._kept: dict[Extent, tuple[_Reading, asyncio.TimerHandle]] = {}

    async def of(self, extent: Extent) -> Timeline:
        tail = await reading.tail_of(self._world, extent.address)
        if extent in self._kept and not await self._is_still_there(self._kept[extent][0], extent.address):
            self._drop(extent)
        kept = self._take_up(extent)
        async with kept.lock:
            await _read_on(self._world, kept, extent, tail)
        while len(self._kept) > _KEPT or (len(self._kept) > 1 and self._bytes > _KEPT_BYTES):
            self._drop(next(iter(self._kept)))
        if extent.generation not in (None, kept.timeline.generation):
            raise Refusal("not_found", f"{extent.address} has no generation {extent.generation}; it may be pruned")
        return kept.timeline

    @property
    def _bytes(self) -> int:
        return sum(it.bytes for it, _ in self._kept.values())

    async def _is_still_there(self, kept: _Reading, address: Address) -> bool:
        """A prune takes a run's oldest commits."""
        found = await self._world.log.next(self._world.subjects.log(address.key), max(kept.first - 1, 0))
        return not kept.first or (found is not None and found.sequence == kept.first)

    def _drop(self, extent: Extent) -> None:
        if (entry := self._kept.pop(extent, None)) is not None:
            entry[1].cancel()

    def _take_up(self, extent: Extent) -> _Reading:
        if (entry := self._kept.pop(extent, None)) is None:
            entry = _Reading(), asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._kept.pop, extent)
        self._kept[extent] = entry
        return entry[0]


async def read_afresh(world: World, address: Address) -> Timeline:
    fresh = _Reading()
    await _read_on(world, fresh, Extent(address), await reading.tail_of(world, address))
    return fresh.timeline


async def _read_on(world: World, kept: _Reading, extent: Extent, tail: Record) -> None:
    if kept.is_over or kept.sequence >= tail.sequence:
        return
    if kept.sequence == 0 and extent == Extent(extent.address) and not commits.is_stray(tail):
        kept.sequence = commits.decode(tail.data).cause.snapshot_after or 0  # earlier generations are not needed
    expected = reading.version_of(tail) - kept.version
    async with aclosing(reading.records_of(world, extent.address, kept.sequence, tail, expected)) as records:
        async for record in records:
            kept.first = kept.first or record.sequence
            if extent.version is not None and reading.version_of(record) > extent.version:
                kept.is_over = True
            elif any(map(Timeline.heeds, commits.topics_in(record.headers))):
                await _absorb(world, kept, extent, record)
            if kept.is_over:
                return
            kept.sequence = record.sequence
            kept.version = reading.version_of(record)


async def _absorb(world: World, kept: _Reading, extent: Extent, record: Record) -> None:
    commit = commits.decode(record.data)
    heeded = {index: it for index, it in enumerate(commit.events) if Timeline.heeds(it.get("type", ""))}
    wanted = commit.model_copy(update={"events": list(heeded.values())})
    events = await commits.events_of(wanted, extent.address, world.payloads)
    for index, event in zip(heeded, events, strict=True):
        is_next = isinstance(event, runs.Restarted | runs.Continued)
        if is_next and extent.generation is not None and kept.timeline.generation >= extent.generation:
            kept.is_over = True
            return
        kept.timeline.absorb(event, commit, record.sequence, index)
        if isinstance(event, runs.Continued):
            kept.bytes = 0
    kept.bytes += min(commits.weight(commit, record.data), _COMMIT_BYTES)

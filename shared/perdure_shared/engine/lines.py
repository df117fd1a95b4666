"""Commands for one aggregate are carried out one at a time. Those that wait for that take no slot from the others."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from perdure_shared import limits
from perdure_shared.engine.senders import Senders
from perdure_shared.errors import Unavailable
from perdure_shared.ports import Clock, Delivery

_IN_SLOTS = 4  # of one line: so many keep their slots, whatever their size
_BYTES = 8 * limits.MIB
_FULL_LINES = 4  # all lines together may hold as much as so many


class LineIsFull(Unavailable):
    """The command stays in its queue, and comes again after a lease."""


@dataclass
class _Load:
    count: int = 0
    bytes: int = 0

    def add(self, count: int, size: int) -> None:
        self.count += count
        self.bytes += size

    def has_room(self, size: int, lines: int) -> bool:
        return self.count < lines * limits.COMMANDS_IN_LINE and self.bytes + size <= lines * _BYTES


@dataclass
class _Line:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    length: int = 0
    without_slots: _Load = field(default_factory=_Load)


class Lines:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lines: dict[Hashable, _Line] = {}
        self._without_slots = _Load()

    @asynccontextmanager
    async def turn(self, key: Hashable, senders: Senders, delivery: Delivery, size: int) -> AsyncIterator[None]:
        """In order of arrival."""
        line = self._lines.get(key) or self._lines.setdefault(key, _Line())
        line.length += 1
        try:
            if line.length == 1:
                await line.lock.acquire()
            else:
                await self._wait(line, senders, delivery, size)
            try:
                yield
            finally:
                line.lock.release()
        finally:
            line.length -= 1
            if line.length == 0:
                del self._lines[key]

    async def _wait(self, line: _Line, senders: Senders, delivery: Delivery, size: int) -> None:
        delivery.keep_alive(self._clock.monotonic() + limits.UNATTENDED_SECONDS)
        try:
            if line.length - line.without_slots.count <= _IN_SLOTS:
                await line.lock.acquire()
            else:
                await self._wait_without_a_slot(line, senders, size)
        finally:
            delivery.let_go()

    async def _wait_without_a_slot(self, line: _Line, senders: Senders, size: int) -> None:
        if not (line.without_slots.has_room(size, 1) and self._without_slots.has_room(size, _FULL_LINES)):
            raise LineIsFull("too many commands wait for their turn")
        loads = line.without_slots, self._without_slots
        for load in loads:
            load.add(1, size)
        try:
            with senders.slot_lent():
                await line.lock.acquire()
        finally:
            for load in loads:
                load.add(-1, -size)

"""Senders take turns. A queue is first in, first out, so a burst is taken off it at once, and waits here instead.

A sends 5,000 commands, and then B one. 256 of A's are carried out at a time, and the rest wait without a slot. So the
queue is read on, B's arrives, and it gets the next turn but one.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

from perdure_shared import limits
from perdure_shared.engine.consumer import Consumer
from perdure_shared.ports import Delivery
from perdure_shared.world import World

SLOTS = limits.COMMANDS_IN_FLIGHT + 2_048  # the rest are for reading on
_FULL_QUEUES = 4  # past so many, a command waits in its slot, and in the end the queue is not read on

_Queue = OrderedDict[asyncio.Future[None], None]


class Senders:
    def __init__(self, world: World, consumer: Consumer) -> None:
        self._world = world
        self._consumer = consumer
        self._free = limits.COMMANDS_IN_FLIGHT
        self._queues: OrderedDict[str, _Queue] = OrderedDict()  # in turn
        self._waiting = 0

    def waiting_of(self, sender: str) -> int:
        return len(self._queues.get(sender, ()))

    @asynccontextmanager
    async def turn(self, sender: str, delivery: Delivery) -> AsyncIterator[None]:
        if self._free > 0:
            self._free -= 1
        else:
            await self._wait(sender, delivery)
        try:
            yield
        finally:
            self._pass_on()

    @contextmanager
    def slot_lent(self) -> Iterator[None]:
        """And the turn, for a command that only waits. It takes both back at once, even if none is free."""
        self._pass_on()
        try:
            with self._consumer.slot_lent():
                yield
        finally:
            self._free -= 1

    async def _wait(self, sender: str, delivery: Delivery) -> None:
        has_room = self._waiting < _FULL_QUEUES * self._world.settings.sender_queue
        called: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(sender, OrderedDict())[called] = None
        self._waiting += 1
        self._consumer.is_behind = True
        delivery.keep_alive(self._world.clock.monotonic() + limits.UNATTENDED_SECONDS)
        try:
            with self._consumer.slot_lent() if has_room else nullcontext():
                await called
        except asyncio.CancelledError:  # the service is stopping, so another replica should have it now
            if not called.cancelled():
                self._pass_on()
            await delivery.nak()
            raise
        finally:
            delivery.let_go()

    def _pass_on(self) -> None:
        self._free += 1
        while self._free > 0 and self._queues:
            sender, queue = self._queues.popitem(last=False)
            called, _ = queue.popitem(last=False)
            self._waiting -= 1
            self._consumer.is_behind = self._waiting > 0
            if queue:
                self._queues[sender] = queue
            if not called.cancelled():
                self._free -= 1
                called.set_result(None)

"""Takes messages from a queue, only as many as there are free slots for."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from perdure_shared.aio.tasks import Tasks
from perdure_shared.errors import Unavailable
from perdure_shared.ports import Delivery, Queue
from perdure_shared.world import World

logger = logging.getLogger("perdure")

Handler = Callable[[Delivery], Coroutine[Any, Any, None]]


class Intake:
    """The bytes of the messages that some consumers have in hand. Past its limit, none of them asks for more."""

    def __init__(self, limit: float = math.inf) -> None:
        self.has_room = asyncio.Event()
        self._left = limit
        self.add(0)

    def add(self, size: int) -> None:
        self._left -= size
        if self._left > 0:
            self.has_room.set()
        else:
            self.has_room.clear()


class Consumer:
    def __init__(self, world: World, queue: Queue, slots: int, handle: Handler, intake: Intake | None = None) -> None:
        self._intake = intake or Intake()
        self._world = world
        self._queue = queue
        self._handle = handle
        self._free = slots
        self.is_behind = False  # so it asks for many at once, though a freeze would then delay them all
        self._promised = 0  # slots set aside for the pull that is out
        self._freed = asyncio.Event()
        self._starved = False
        self._stopping = False
        self._failures = 0
        self._puller = Tasks()
        self._handlers = Tasks(on_done=self.return_slot)

    async def start(self) -> None:
        await self._world.bus.declare(self._queue)
        self._pulling = self._puller.spawn(self._pull_for_ever())
        self._world.monitor.consumers.append(self)

    @property
    def place(self) -> tuple[str, str]:
        return self._queue.stream, self._queue.name

    @property
    def is_alive(self) -> bool:
        return self._stopping or not self._pulling.done()

    @property
    def is_ready(self) -> bool:
        return not (self._stopping or self._pulling.done() or self._failures)

    def close(self) -> None:
        self._stopping = True
        self._puller.cancel()

    async def stop(self, grace: float) -> None:
        self.close()
        await self._puller.stop()
        await self._handlers.stop(grace)

    @contextmanager
    def spare_slot(self) -> Iterator["SpareSlot"]:
        slot = SpareSlot(self)
        try:
            yield slot
        finally:
            slot.give_back()

    def borrow_slot(self) -> bool:
        """For work that did not come through the queue. The queue has first call."""
        if self._free <= 0 or self._starved or self._stopping:
            return False
        self._free -= 1
        return True

    def return_slot(self) -> None:
        self._free += 1
        self._freed.set()

    @contextmanager
    def slot_lent(self) -> Iterator[None]:
        """For a handler that only waits. It takes the slot back at once, even if none is free."""
        self.return_slot()
        try:
            yield
        finally:
            self._free -= 1

    def occupy(self, work: Coroutine[Any, Any, None]) -> None:
        """Run in a slot that was already taken."""
        self._handlers.spawn(work)

    async def _pull_for_ever(self) -> None:
        while True:
            await self._intake.has_room.wait()
            while self._free <= 0:
                self._starved = True
                self._freed.clear()
                await self._freed.wait()
            self._starved = False
            self._promised = max(1, min(self._free // 2, 1_024 if self.is_behind else 128))
            self._free -= self._promised
            try:
                await self._world.bus.pull(self._queue, self._promised, self._receive)
                self._failures = 0
            except Exception as error:
                self._failures += 1
                if self._failures == 20 or (self._failures == 1 and not isinstance(error, Unavailable)):
                    logger.warning("cannot read queue %s, and will keep trying: %r", self._queue.name, error)
            finally:
                self._free = self._free + self._promised
                self._promised = 0
            if self._failures:
                await asyncio.sleep(min(0.02 * self._failures, 0.25))

    def _receive(self, delivery: Delivery) -> None:
        if self._promised > 0:  # otherwise it is from a pull that we gave up on, and will come again
            self._promised -= 1
            self.occupy(delivery.nak() if self._stopping else self._handle_in_hand(delivery))

    async def _handle_in_hand(self, delivery: Delivery) -> None:
        self._intake.add(len(delivery.data))
        try:
            await self._handle(delivery)
        finally:
            self._intake.add(-len(delivery.data))


class SpareSlot:
    """A slot that a command may borrow, in order to become the lease on its own work."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._is_borrowed = False

    def borrow(self) -> bool:
        self._is_borrowed = self._is_borrowed or self._consumer.borrow_slot()
        return self._is_borrowed

    def keep(self) -> None:
        """The work that occupies it returns it."""
        self._is_borrowed = False

    def give_back(self) -> None:
        if self._is_borrowed:
            self._consumer.return_slot()

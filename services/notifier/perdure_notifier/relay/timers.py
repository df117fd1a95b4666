"""Durable timers.

A timer lies on the shelf that suits how far off it is. Everything on a shelf stays for the same time, so a shelf is in
order of departure, and only its first few need be in flight. When its stay is over, a timer moves to a nearer shelf.
The nearest holds it until it is due. No replica owns a shelf, and none has to scan one.

Most timers are timeouts that never come. So before one moves on, the log is asked whether anyone still waits for it.
"""

import asyncio
import logging
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from pydantic import AwareDatetime, BaseModel

from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.engine.consumer import Consumer
from perdure_shared.errors import Unavailable, Unreadable
from perdure_shared.events.common import Idled, TimerSet
from perdure_shared.events.mapper import MAPPERS
from perdure_shared.ports import Delivery, Queue
from perdure_shared.store import commits
from perdure_shared.values.json import dumps
from perdure_shared.world import World

logger = logging.getLogger("perdure")

STAYS = (0, *(4**power for power in range(10)))  # seconds: none, then 1 s to 3 days
_IN_FLIGHT = 256
_SKEW_SECONDS = 1


class Timer(BaseModel):
    aggregate: str
    due: AwareDatetime
    leaves: AwareDatetime
    was_ahead: bool = False  # of the clock of a replica that took it
    version: int | None = None  # of the aggregate, when it had this timer; release 0.1 did not say


class Timers:
    def __init__(self, world: World) -> None:
        self._world = world
        self.consumers = [
            Consumer(
                world,
                Queue(world.subjects.stream("TIMERS"), f"shelf_{stay}", world.subjects.timer(stay), _IN_FLIGHT),
                _IN_FLIGHT,
                partial(self._handle, stay),
            )
            for stay in STAYS
        ]

    async def file(
        self, address: Address, due: datetime, version: int | None = None, *, was_ahead: bool = False
    ) -> None:
        world = self._world
        now = self._world.clock.now()
        left = (due - now).total_seconds()
        if left <= 0:
            subject = world.subjects.command(NOTIFIER, address.kind, address.name, "wake")
            return await world.bus.store(subject, dumps({"id": address.id, "due": due, **address.in_tenant}))
        stay = max(stay for stay in STAYS if stay <= left)
        leaves = now + timedelta(seconds=stay or left)
        timer = Timer(aggregate=address.key, due=due, leaves=leaves, was_ahead=was_ahead, version=version)
        await world.bus.store(world.subjects.timer(stay), dumps(timer))

    async def _handle(self, stay: int, delivery: Delivery) -> None:
        try:
            timer = Timer.model_validate_json(delivery.data)
            address = Address.parse(timer.aggregate)
        except ValueError:
            logger.warning("dropped a message on %s that is not a timer", delivery.subject)
            return await delivery.ack()
        left = (timer.leaves - self._world.clock.now()).total_seconds()
        is_ahead = left > max(stay, 1) + _SKEW_SECONDS  # the clock has stepped back, and it would hold up its shelf
        if is_ahead:
            left = 1 if timer.was_ahead else 0  # or replicas whose clocks differ would pass it to and fro at once
        if left > 2:  # a delayed NAK is only good to a second, so the last stretch is slept here
            return await delivery.nak(left - 1)
        try:
            if left > 0:
                delivery.keep_alive(self._world.clock.monotonic() + left)
                await asyncio.sleep(left + 0.001)
            if not await self._is_dead(timer):
                await self.file(address, timer.due, timer.version, was_ahead=is_ahead or timer.was_ahead)
        except Unavailable:
            return await delivery.nak(0.5)
        except asyncio.CancelledError:
            await delivery.nak()
            raise
        await delivery.ack()

    async def _is_dead(self, timer: Timer) -> bool:
        """Only if the aggregate's last commit says so. Otherwise it is for the aggregate to ignore the `wake`."""
        if timer.version is None:
            return False
        tail = await self._world.log.last(self._world.subjects.log(timer.aggregate))
        if tail is None or commits.is_stray(tail):
            return False
        with suppress(Unreadable, KeyError, TypeError, ValueError):
            commit = commits.decode(tail.data)
            return commit.version > timer.version and _rules_out(commit, timer.due)
        return False


def _rules_out(commit: commits.Commit, due: datetime) -> bool:
    address = Address.parse(commit.aggregate)
    for fields in reversed(commit.events):
        if fields["type"] in (TimerSet.TOPIC, Idled.TOPIC):
            event = MAPPERS[address.kind].from_fields(fields, address.id, 0)
            if isinstance(event, TimerSet):
                return event.due != due
            if isinstance(event, Idled) and event.until is None:
                return True
    return commits.is_tombstone(commit)

"""One simulated process: its clock, and the ways in which it can die, freeze or lose its connection."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from perdure.simulation.faults import Faults
from perdure.simulation.loop import Runner, current
from perdure.simulation.server import Server
from perdure_shared.errors import Unavailable
from perdure_shared.ports import Clock
from perdure_shared.usercode.resources import Resources


class Process(Runner, Clock):
    def __init__(self, name: str, server: Server, faults: Faults, epoch: datetime) -> None:
        super().__init__()
        self.name = name
        self.server = server
        self.loop = server.loop
        self.faults = faults
        self.epoch = epoch
        self.context = contextvars.Context()
        self.context.run(current.set, self)
        self.on_death: Callable[[float], None] | None = None  # given the pause before a restart; a client has none
        self.interruptible: dict[asyncio.Future[Any], None] = {}
        self.resources = Resources()
        self.dead = False
        self.offline = False
        self.silent_since = math.inf  # its heartbeats have stopped
        self._silences: list[tuple[float, float]] = []  # those that have ended
        self.thawed_at: float | None = None
        self.reconnected_at: float | None = None
        self.skew = faults.random.uniform(-3, 3) if faults.strikes("clock skew", name) else 0

    def now(self) -> datetime:
        return self.epoch + timedelta(seconds=self.loop.now + self.skew)

    def monotonic(self) -> float:
        return self.loop.now

    def kill(self) -> None:
        """As SIGKILL: none of its code runs again."""
        self.faults.note(self.name, "is killed")
        self.dead = self.stopped = True
        self.silent_since = min(self.silent_since, self.loop.now)
        for subscription in [it for it in self.server.subscriptions if it.owner is self]:
            del self.server.subscriptions[subscription]

    def freeze(self, seconds: float) -> None:
        self.stopped = True
        self.silent_since = min(self.silent_since, self.loop.now)
        self.loop.call_later(seconds, self._thaw, context=contextvars.Context())

    def cut_off(self, seconds: float) -> None:
        self.offline = True
        self.silent_since = min(self.silent_since, self.loop.now)
        for waiting in self.interruptible:
            if not waiting.done():
                waiting.set_exception(Unavailable("lost the connection to NATS"))
        self.loop.call_later(seconds, self._reconnect, context=contextvars.Context())

    def _thaw(self) -> None:
        if not self.dead:
            self.faults.note(self.name, "thaws")
            self.loop.resume(self)
            self.thawed_at = self.loop.now
            if not self.offline:
                self._end_silence()

    def _reconnect(self) -> None:
        self.faults.note(self.name, "reconnects")
        self.offline, self.reconnected_at = False, self.loop.now
        if not self.stopped:
            self._end_silence()

    def _end_silence(self) -> None:
        self._silences.append((self.silent_since, self.loop.now))
        self.silent_since = math.inf

    def longest_silence(self, after: float) -> float:
        """Of those that have ended, in seconds."""
        return max((ended - max(began, after) for began, ended in self._silences), default=0)

    async def point(self, label: str) -> None:
        """A place where a service may crash, freeze or be cut off."""
        faults, lease = self.faults, self.server.lease
        if self.on_death is None or self.dead:
            return
        faults.points += 1
        if faults.points == faults.crash_at:
            faults.crashed = f"{self.name} crashed {label}"
            self.on_death(0)
        elif faults.strikes("crash", self.name):
            self.on_death(faults.random.uniform(0.1, 1.5 * lease))
        elif faults.strikes("freeze", self.name):
            self.freeze(faults.random.uniform(1.1, 4) * lease)
        elif not self.offline and faults.strikes("outage", self.name):
            self.cut_off(faults.random.uniform(0.1, 2.5) * lease)
        if self.stopped:
            await asyncio.sleep(0)

    async def hop(self) -> None:
        """The way to the server, or back."""
        await asyncio.sleep(self.faults.latency(self.name, self.server.lease))
        if self.dead:  # only while the simulation is being unwound
            raise asyncio.CancelledError
        if self.offline:
            raise Unavailable("lost the connection to NATS")

    async def hop_back(self) -> None:
        await self.hop()
        if self.faults.strikes("lost reply", self.name):
            await asyncio.sleep(self.faults.random.choice([0.01, 5]))
            raise Unavailable("no answer in time")

    def send(self, arrive: Callable[[], object]) -> None:
        """With no answer, so it may be lost unnoticed."""
        if not (self.dead or self.offline or self.faults.strikes("drop", self.name)):
            self.loop.call_later(
                self.faults.latency(self.name, self.server.lease), arrive, context=contextvars.Context()
            )

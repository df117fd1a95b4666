"""What a process says and does while its event loop is blocked, and its own connection to NATS is of no use."""

import asyncio
import logging
import os
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from contextvars import Context
from datetime import timedelta
from typing import NamedTuple, NoReturn

from perdure.hosting.stacks import Line
from perdure_shared import limits
from perdure_shared.engine.lease import current_lease, current_slot
from perdure_shared.errors import Failure, PerdureError, Spinning
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.host import Host, world_on
from perdure_shared.store.aside import Incident, report_incident
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_FRAMES = 30
_REPORT_SECONDS = 2
_HAND_BACK_SECONDS = 10


class Blocked(NamedTuple):
    place: str
    stack: str
    seconds: float

    @classmethod
    def at(cls, stack: list[Line], seconds: float) -> "Blocked":
        """Its place is the innermost line of the app's own code, if there is one."""
        inner = next(filter(_is_the_apps, stack), stack[0])
        shown = [traceback.FrameSummary(it.file, it.number, it.function) for it in reversed(stack[:_FRAMES])]
        written = "".join(traceback.format_list(shown))
        return cls(f"{inner.file}:{inner.number}, in {inner.function}", written.rstrip(), seconds)

    @property
    def message(self) -> str:
        return f"the code at {self.place}, blocked the event loop for {self.seconds:.0f} s"

    @property
    def remedy(self) -> str:
        return "move what blocks into a step or tool that is a plain `def`, which gets a thread"


def _is_the_apps(line: Line) -> bool:
    return not (line.file.startswith((*_LIBRARIES, "<")) or line.package.startswith("perdure"))


class Voice:
    def __init__(self, host: Host) -> None:
        self._host = host

    def report(self, blocked: Blocked, for_seconds: float | None = None) -> None:
        """As a problem for so long, or else as something that has happened."""
        self._with_ports(lambda world: self._report(world, blocked, for_seconds), _REPORT_SECONDS)

    def hand_back_and_exit(self, blocked: Blocked, context: Context | None) -> NoReturn:
        """Without the code's context any of the work may be to blame, so all of it is left to be taken over."""
        logger.error("%s, and cannot be stopped, so this process ends\n%s", blocked.message, blocked.stack)
        leases = []
        culprit = None
        slot = None
        if context is not None:
            leases = list(self._host.world.monitor.leases)
            culprit = context.get(current_lease)
            slot = context.get(current_slot)
        error = Failure(
            code=Spinning.code, message=blocked.message, traceback=blocked.stack[-limits.ERROR_CHARACTERS :]
        )

        async def hand_back(world: World) -> None:
            await self._report(world, blocked, None)
            if culprit in leases and culprit is not None:  # first, in case the time runs out
                await asyncio.gather(culprit.hand_back_through(world, error, slot), return_exceptions=True)
            others = (it.hand_back_through(world) for it in leases if it is not culprit)
            await asyncio.gather(*others, return_exceptions=True)

        try:
            self._with_ports(hand_back, _HAND_BACK_SECONDS)
        finally:
            os._exit(1)

    async def _report(self, world: World, blocked: Blocked, for_seconds: float | None) -> None:
        message = f"in the {self._host.name} service, {blocked.message}"
        incident = Incident.lately(message, blocked.remedy, world.clock.now())
        if for_seconds is not None:
            until = world.clock.now() + timedelta(seconds=for_seconds)
            incident = incident.model_copy(update={"level": "problem", "until": until})
        await report_incident(world, f"{self._host.name} blocked", incident)

    def _with_ports(self, use: Callable[[World], Awaitable[None]], seconds: float) -> None:
        sender = f"_{self._host.name}"

        async def run() -> None:
            connection = Connection(self._host.world.settings, sender)
            await connection.open(seconds)
            bus = NatsBus(connection, sender)
            try:
                await asyncio.wait_for(use(world_on(connection, bus)), seconds)
            finally:
                await bus.close()

        try:
            asyncio.run(run())
        except (PerdureError, TimeoutError) as error:
            logger.warning("the watchdog could not finish with NATS: %r", error)

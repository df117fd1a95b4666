"""Keeps the children of `perdure dev` running, and replaces them when the code changes."""

import asyncio
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perdure.local.changes import Changes
from perdure.local.deployment import SERVICES, Child, LocalDeployment
from perdure.terminal import say
from perdure_shared.errors import Unavailable

_RESTARTS_A_MINUTE = 10
_FIRST_TO_LOAD = ("agent", "workflow")  # these can run beside their elders, and find whatever is wrong with an app
_WEB = "web"


class Supervisor:
    def __init__(self, deployment: LocalDeployment, app: str, command: Sequence[str], grace: float) -> None:
        self._deployment = deployment
        self._app = app
        self._command = command
        self._grace = grace
        self._restarts: deque[float] = deque(maxlen=_RESTARTS_A_MINUTE)

    async def start_command(self) -> None:
        """It finds the programs of Perdure's own environment, also if that is not activated."""
        if not self._command:
            return
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        try:
            child = await self._deployment.spawn(_WEB, self._command, "", {"PATH": path})
        except OSError as error:
            raise Unavailable(f"--run: cannot start {self._command[0]}: {error.strerror}") from None
        child.takes_its_children = True

    async def supervise(self, changes: Changes) -> None:
        while True:
            if (ended := await self._wait_for(changes.next)) is None:
                await self._reload(changes)
            else:
                await self._start_again(ended)

    async def _wait_for(self, change: asyncio.Future[str]) -> Child | None:
        """The child that ends before there is a change, if one does."""
        watched = {asyncio.create_task(child.ended()): child for child in self._deployment.children}
        anything: list[asyncio.Future[Any]] = [change, *watched]
        try:
            await asyncio.wait(anything, return_when=asyncio.FIRST_COMPLETED)
            return None if change.done() else next(child for waiter, child in watched.items() if waiter.done())
        finally:
            for waiter in watched:
                waiter.cancel()

    async def _start_again(self, child: Child) -> None:
        await self._stop([child])
        news = f"{child.name} exited with status {child.process.returncode}"
        is_too_often = len(self._restarts) == _RESTARTS_A_MINUTE and time.monotonic() - self._restarts[0] < 60
        if child.name == "nats-server" or is_too_often:
            raise Unavailable(news)
        if child.name == _WEB:
            say(f"{news}; it starts again at the next change", "bold")
            return
        say(f"{news}; starting it again", "bold")
        self._restarts.append(time.monotonic())
        await self._try_to_start([child.name], "It starts again at the next change")

    async def _reload(self, changes: Changes) -> None:
        say(f"{changes.take()} has changed; reloading", "bold")
        old = [child for child in self._deployment.children if child.name != "nats-server"]
        if not await self._try_to_start(_FIRST_TO_LOAD, "The earlier code goes on", unless=changes.next):
            return
        finishing = [child for child in old if child.name in _FIRST_TO_LOAD]
        _, has_all = await asyncio.gather(
            self._stop(finishing), self._replace([it for it in old if it not in finishing])
        )
        if has_all:
            say("Reloaded.", "bold")

    async def _replace(self, old: Sequence[Child]) -> bool:
        await self._stop(old)
        try:
            await self.start_command()
        except Unavailable as error:
            say(f"{error}; it starts again at the next change", "bold")
        rest = [name for name in SERVICES if name not in _FIRST_TO_LOAD]
        return await self._try_to_start(rest, "It starts again at the next change")

    async def _try_to_start(
        self, services: Sequence[str], otherwise: str, unless: asyncio.Future[str] | None = None
    ) -> bool:
        """`unless` a newer change comes first, which may mend an import that hangs."""
        before = list(self._deployment.children)
        starting = asyncio.create_task(self._deployment.start_services(self._app, services))
        either: list[asyncio.Future[Any]] = [starting] if unless is None else [starting, unless]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            starting.cancel()
            (outcome,) = await asyncio.gather(starting, return_exceptions=True)
        if not isinstance(outcome, BaseException):
            return True
        await self._stop([child for child in self._deployment.children if child not in before])
        if not starting.cancelled():
            say(f"{outcome}\n{otherwise}.", "bold")
        return False

    async def _stop(self, children: Sequence[Child]) -> None:
        await asyncio.gather(*(child.stop(self._grace) for child in children))
        self._deployment.children = [child for child in self._deployment.children if child not in children]

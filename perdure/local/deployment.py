"""A whole deployment as child processes on this machine, for `perdure dev` and `perdure demo`."""

import asyncio
import ctypes
import os
import re
import shutil
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from perdure_shared.errors import Unavailable

SERVICES = ("agent", "workflow", "notifier", "console")

_START_SECONDS = 120
_LISTENING = re.compile(r"Listening for client connections on (\S+)")


def find_nats_server(configured: str | None) -> str:
    if configured:
        if found := shutil.which(configured):
            return str(Path(found).absolute())
        raise Unavailable(f"PERDURE_NATS_SERVER is {configured!r}, which is not a program")
    if found := shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server"):
        return found
    raise Unavailable(
        "nats-server is not installed: `apt install nats-server` or `brew install nats-server`, "
        "or set PERDURE_NATS_SERVER to its path (in a clone, `sh scripts/nats-server.sh` prints one)"
    )


def _dying_with_parent() -> Callable[[], object] | None:
    """On Linux, a child then cannot outlive us even if we are killed."""
    if sys.platform != "linux":
        return None
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, signal.SIGKILL)


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process, ready: str, echo: Callable[[str, str], None]):
        self.name = name
        self.process = process
        self.takes_its_children = False  # when it is signalled, as a shell or npm would not
        self.lines: deque[str] = deque(maxlen=200)
        self._ready = asyncio.Event()
        self._reader = asyncio.create_task(self._read(ready, echo))

    async def _read(self, ready: str, echo: Callable[[str, str], None]) -> None:
        assert self.process.stdout is not None
        while not self.process.stdout.at_eof():
            with suppress(ValueError):  # a line too long for the buffer
                if line := (await self.process.stdout.readline()).decode(errors="replace").rstrip():
                    self.lines.append(line)
                    echo(self.name, line)
                    if ready in line:
                        self._ready.set()

    async def wait_until_ready(self) -> Self:
        ready = asyncio.create_task(self._ready.wait())
        try:
            await asyncio.wait([ready, self._reader], timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if not self._ready.is_set():
            last_words = self.lines[-1].removeprefix("error: ") if self.lines else "it said nothing"
            raise Unavailable(f"{self.name} did not start: {last_words}")
        return self

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            if self.takes_its_children:
                os.killpg(self.process.pid, number)
            elif self.process.returncode is None:  # not by `send_signal`, which may reap it behind asyncio's back
                os.kill(self.process.pid, number)

    async def ended(self) -> None:
        """`Process.wait` also waits for any process of its own that has inherited its output."""
        while self.process.returncode is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.process.wait()

    async def stop(self, grace: float) -> None:
        """With no grace, by SIGKILL alone."""
        if grace:
            self.send(signal.SIGTERM)
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await self.ended()
                    if self.takes_its_children:  # their output ends once the last of them has
                        await asyncio.wait([self._reader])
        self.send(signal.SIGKILL)
        await self.ended()


class LocalDeployment:
    def __init__(self, folder: Path, env: Mapping[str, str], echo: Callable[[str, str], None] = lambda *_: None):
        self.folder = folder
        self.env = dict(env)
        self.url = ""
        self.options: dict[str, list[str]] = {}  # of `serve`, by service
        self.children: list[Child] = []
        self._echo = echo

    async def start_nats(self, program: str, port: int = -1, config: str = "") -> Child:
        """On loopback only. Port -1 is any free one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        config_file = self.folder / "nats.conf"
        config_file.write_text(f"max_payload: 8MB\n{config}\n")
        argv = [program, "-c", str(config_file), "-js", "-sd", str(self.folder), "-a", "127.0.0.1", "-p", str(port)]
        child = await (await self.spawn("nats-server", argv, "Server is ready")).wait_until_ready()
        self.url = "nats://" + next(found[1] for line in child.lines if (found := _LISTENING.search(line)))
        return child

    async def start_service(self, service: str, app: str, env: Mapping[str, str] | None = None) -> Child:
        argv = [sys.executable, "-m", "perdure", "serve", service, app, *self.options.get(service, ())]
        child = await self.spawn(
            service, argv, f"perdure {service} ready", {"PERDURE_NATS_URL": self.url, **(env or {})}
        )
        return await child.wait_until_ready()

    async def start_services(self, app: str, services: Sequence[str] = SERVICES) -> list[Child]:
        started = await asyncio.gather(*(self.start_service(name, app) for name in services), return_exceptions=True)
        for outcome in started:
            if isinstance(outcome, BaseException):
                raise outcome
        return [child for child in started if isinstance(child, Child)]

    async def stop(self, grace: float) -> None:
        """The services first, so that they can hand their work back."""
        try:
            await asyncio.gather(*(child.stop(grace) for child in self.children if child.name != "nats-server"))
            await asyncio.gather(*(child.stop(grace) for child in self.children))
        finally:
            for child in self.children:
                child.send(signal.SIGKILL)

    async def spawn(self, name: str, argv: Sequence[str], ready: str, env: Mapping[str, str] | None = None) -> Child:
        process = await asyncio.create_subprocess_exec(
            *argv,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **self.env, **(env or {})},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for us: we stop them in order
            preexec_fn=_dying_with_parent(),
        )
        child = Child(name, process, ready, self._echo)
        self.children = [*(other for other in self.children if other.process.returncode is None), child]
        return child


def cancel_on_termination() -> None:
    """Makes SIGTERM and SIGHUP unwind the current task, as Ctrl-C does."""
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)

"""`perdure dev`: a nats-server and every service, in one terminal."""

import os
import shlex
import socket
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

from perdure.hosting.loading import load_app
from perdure.local.changes import Changes
from perdure.local.deployment import LocalDeployment, cancel_on_termination, find_nats_server
from perdure.local.supervisor import Supervisor
from perdure.terminal import say
from perdure_console.web.tokens import Tokens, is_name
from perdure_shared.aio.tasks import Tasks
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.settings import Settings

_LINKS = 10


class Dev:
    def __init__(self, reference: str, command: str | None) -> None:
        self._reference = reference
        self._command = _words_of(command)
        self._settings = Settings.load()
        self._app = load_app(reference)
        self._folder = Path(".perdure").resolve()
        self._tokens = Tokens(self._settings.console_tokens or self._folder / "console-tokens")
        self._has_started = False

    async def run(self, preferred_port: int, *, in_process: bool) -> None:
        cancel_on_termination()
        if _free(nats_port := _local_port(self._settings)) != nats_port:
            advice = "stop the `perdure dev` or nats-server that has it, or give PERDURE_NATS_URL another port"
            raise Unavailable(f"the port {nats_port} is in use: {advice}")
        port = _free(preferred_port)
        try:
            await self._run_with_console_at(port, in_process)
        except Unavailable:
            if self._has_started or not preferred_port or _free(port) == port:
                raise
            await self._run_with_console_at(_free(0), in_process)  # another program took the port meanwhile

    async def _run_with_console_at(self, port: int, in_process: bool) -> None:
        settings = self._settings
        console = f"http://127.0.0.1:{port}"
        env = {
            "PERDURE_CONSOLE_URL": settings.console_url or console,
            "PERDURE_CONSOLE_TOKENS": str(self._tokens.path),
            "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "perdure.local.pauses.advise"),
        }
        deployment = LocalDeployment(self._folder, env, self._echo)
        deployment.options["console"] = ["--port", str(port)]
        supervisor = Supervisor(deployment, self._reference, self._command, settings.grace + 5)
        changes = Changes()
        tasks = Tasks()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(deployment.stop, settings.grace + 5)
            stack.push_async_callback(tasks.stop)
            await deployment.start_nats(find_nats_server(settings.nats_server), _local_port(settings))
            (self._folder / ".gitignore").write_text("*\n")
            if in_process:
                from perdure.local.in_process import serving_here

                own = Settings.load(console_url=env["PERDURE_CONSOLE_URL"], console_tokens=self._tokens.path)
                await stack.enter_async_context(serving_here(self._app, own, port))
            else:
                tasks.spawn(changes.watch(self._reference))
                for child in await deployment.start_services(self._reference):
                    for line in child.lines:
                        say(f"{child.name:>11} | {line}")
            self._has_started = True
            await supervisor.start_command()
            self._greet(console, deployment.url)
            await supervisor.supervise(changes)

    def _greet(self, console: str, url: str) -> None:
        scopes = self._app.scopes
        names = [it for it in scopes if is_name(it)] if isinstance(scopes, Mapping) else [self._settings.sender]
        for name in names[:_LINKS]:
            say(f"The console, as {name}: {console}/sign-in?token={self._tokens.issue(name)}")
        say(f"All ready on {url}, with data in .perdure/. Ctrl-C stops it.", "bold")

    def _echo(self, name: str, line: str) -> None:
        if self._has_started and "[INF]" not in line:
            say(f"{name:>11} | {line}")


def _words_of(command: str | None) -> list[str]:
    try:
        return shlex.split(command or "")
    except ValueError as error:
        raise Refusal("invalid", f"--run: {error}") from None


def _free(port: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError):
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def _local_port(settings: Settings) -> int:
    """Where PERDURE_NATS_URL points, so that clients with the same settings find it."""
    try:
        url = urlsplit(settings.nats_url if "//" in settings.nats_url else f"//{settings.nats_url}")
        if url.hostname in ("127.0.0.1", "localhost"):
            return url.port or 4222
    except ValueError:
        pass
    raise Refusal("invalid", f"dev runs its own NATS on this machine, but PERDURE_NATS_URL is {settings.printable_url}")

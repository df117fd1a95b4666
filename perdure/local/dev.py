"""`perdure dev`: a nats-server and every service, in one terminal."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from perdure.hosting.loading import load_app
from perdure.local.deployment import LocalDeployment, cancel_on_termination, find_nats_server
from perdure.terminal import say
from perdure_console.web.tokens import Tokens, is_name
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.settings import Settings

_RESTARTS_A_MINUTE = 10
_LINKS = 10


async def run_dev(app: str, preferred_port: int) -> None:
    settings = Settings.load()
    scopes = load_app(app).scopes
    program, port = find_nats_server(settings.nats_server), _local_port(settings)
    started = False

    def echo(name: str, line: str) -> None:
        if started and "[INF]" not in line:
            say(f"{name:>11} | {line}")

    cancel_on_termination()
    folder = Path(".perdure").resolve()
    tokens, console_port = Tokens(settings.console_tokens or folder / "console-tokens"), _free(preferred_port)
    console = f"http://127.0.0.1:{console_port}"
    env = {"PERDURE_CONSOLE_URL": settings.console_url or console, "PERDURE_CONSOLE_TOKENS": str(tokens.path)}
    deployment = LocalDeployment(folder, env, echo)
    deployment.options["console"] = ["--port", str(console_port)]
    try:
        await deployment.start_nats(program, port)
        (folder / ".gitignore").write_text("*\n")
        for child in await deployment.start_services(app):
            for line in child.lines:
                say(f"{child.name:>11} | {line}")
        started = True
        for name in [it for it in scopes if is_name(it)][:_LINKS] if isinstance(scopes, Mapping) else [settings.sender]:
            say(f"The console, as {name}: {console}/sign-in?token={tokens.issue(name)}")
        say(f"All ready on {deployment.url}, with data in .perdure/. Ctrl-C stops it.", "bold")
        await _supervise(deployment, app)
    except Unavailable:
        await deployment.stop(settings.grace + 5)
        if started or not preferred_port or _free(console_port) == console_port:
            raise
        await run_dev(app, 0)  # another program took the port while the console was starting
    finally:
        await deployment.stop(settings.grace + 5)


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


async def _supervise(deployment: LocalDeployment, app: str) -> None:
    restarts: deque[float] = deque(maxlen=_RESTARTS_A_MINUTE)
    while True:
        watched = {asyncio.create_task(child.ended()): child for child in deployment.children}
        done, pending = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        for waiter in pending:
            waiter.cancel()
        for child in (watched[waiter] for waiter in done):
            if child.name == "nats-server" or (
                len(restarts) == _RESTARTS_A_MINUTE and time.monotonic() - restarts[0] < 60
            ):
                raise Unavailable(f"{child.name} exited with status {child.process.returncode}")
            say(f"{child.name} exited with status {child.process.returncode}; starting it again", "bold")
            restarts.append(time.monotonic())
            await deployment.start_service(child.name, app)

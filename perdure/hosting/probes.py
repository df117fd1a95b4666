"""A service's HTTP port: liveness, readiness and metrics, and on the console its web application."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from perdure.app import App
from perdure.hosting.metrics import Metrics
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import CONSOLE
from perdure_shared.domain.identity import READ, Access
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.host import Host
from perdure_shared.jetstream.writes import LOOK_AT_NATS
from perdure_shared.telemetry.monitor import Trouble
from perdure_shared.values.json import dumps

_ANSWERS_AT_ONCE = 20
_IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, or one may send on it just as it is closed


def routes(host: Host, app: App) -> list[Route]:
    consumers = host.world.monitor.consumers
    metrics = Metrics(host, app)
    access = Access(app.scopes, app.tenant)

    def verdict(problems: list[str]) -> Response:
        headers = {"Connection": "close"}  # only a new connection is answered while the event loop is blocked
        return JSONResponse({"ok": not problems, "problems": problems}, 503 if problems else 200, headers)

    async def live(request: Request) -> Response:
        """An outage of NATS is no reason to restart."""
        problems = ["the connection to NATS is closed for good"] if host.connection.closed.is_set() else []
        return verdict(problems + [f"nothing reads {'.'.join(it.place)}" for it in consumers if not it.is_alive])

    async def ready(request: Request) -> Response:
        if not host.is_serving:
            return verdict(["starting or stopping"])
        if not host.connection.is_up:
            return verdict(["not connected to NATS: see that it runs, and that PERDURE_NATS_URL reaches it"])
        await host.look_for_a_write_error()
        unread = [f"cannot read {'.'.join(it.place)}: {LOOK_AT_NATS}" for it in consumers if not it.is_ready]
        return verdict([*map(str, host.world.monitor.troubles), *unread])

    async def scrape(request: Request) -> Response:
        if (person := getattr(request.state, "person", None)) is not None:  # on the console's port
            caller = await access.caller(person, None, host.world.clock.now())
            caller.require(READ, "read the metrics")
            if caller.tenant is not None:
                raise Refusal("forbidden", "the metrics are of all tenants together, so they are for staff")
        return Response(await metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return [Route("/healthz", live), Route("/readyz", ready), Route("/metrics", scrape)]


@asynccontextmanager
async def application(name: str, host: Host, app: App) -> AsyncIterator[ASGIApp]:
    if name != "console":
        yield Starlette(routes=routes(host, app))
        return
    from perdure_console.app import ConsoleService
    from perdure_console.index import index_path
    from perdure_console.web.app import build
    from perdure_console.web.auth import Keys
    from perdure_console.web.browser_sessions import BrowserSessions

    # A connection hears none of its own messages, so the pages need their own to ask this very console for lists.
    settings = host.world.settings.model_copy(update={"sender": CONSOLE, "tenant": None})
    connection = Connection(settings, CONSOLE)
    bus = NatsBus(connection, CONSOLE)
    index = index_path(settings)
    sessions = BrowserSessions(
        index.with_name(f"{index.stem}-sessions.sqlite"), bus, connection.subjects, host.world.clock
    )
    assert isinstance(host.service, ConsoleService)

    async def connect() -> None:
        await connection.open(settings.nats_wait)
        await sessions.start()

    def wire_for(person: str) -> Wire:
        if not (host.is_serving and connection.is_up):
            raise Unavailable("the console is not connected to NATS")
        return Wire(bus, settings, person, host.world.clock, host.world.entropy)

    opening = asyncio.create_task(connect())
    host.before_serving.append(opening)
    try:
        yield build(Keys(settings, sessions), host.service, wire_for, lambda: not host.is_serving, routes(host, app))
    finally:
        opening.cancel()
        await sessions.stop()
        if not isinstance((await asyncio.gather(opening, return_exceptions=True))[0], BaseException):
            await bus.close()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the service's


class Port:
    def __init__(self, listener: socket.socket) -> None:
        self.number: int = listener.getsockname()[1]
        self._listener = listener

    def answer_in_its_place(self, trouble: Trouble) -> None:
        """From another thread, while the event loop is blocked. Whatever was asked, this is the answer."""
        body = dumps({"ok": False, "problems": [str(trouble)]})
        head = "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
        with suppress(OSError):
            for _ in range(_ANSWERS_AT_ONCE):
                with self._listener.accept()[0] as asker:
                    asker.settimeout(0.05)
                    asker.recv(65_536)
                    asker.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)


@asynccontextmanager
async def listening(application: ASGIApp, address: str, port: int) -> AsyncIterator[Port]:
    """Port 0 is any free one."""
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise Unavailable(f"cannot listen on {address}:{port}: {error}") from None
    config = uvicorn.Config(
        application,
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        limit_concurrency=1_000,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    twin = listener.dup()
    twin.setblocking(False)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield Port(twin)
    finally:
        twin.close()
        server.should_exit = True
        await serving

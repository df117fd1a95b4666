"""Runs one service as a FastStream application, on NATS."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import nats.errors
from faststream import FastStream
from faststream.nats import NatsBroker, security

from perdure_shared import limits
from perdure_shared.aio.tasks import Tasks
from perdure_shared.engine.query_server import Queries, Question
from perdure_shared.engine.service import Service
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.leftovers import remove_leftovers_for_ever, remove_lone_parts_for_ever
from perdure_shared.jetstream.link import Link, dial
from perdure_shared.jetstream.log import NatsLog
from perdure_shared.jetstream.payloads import NatsPayloads
from perdure_shared.jetstream.streams import HOW_TO_UPGRADE, OUTDATED, provision, tune_in_place
from perdure_shared.jetstream.writes import LOOK_AT_NATS
from perdure_shared.ports import Message
from perdure_shared.settings import Settings
from perdure_shared.store.aside import Incident, report_incident
from perdure_shared.telemetry.monitor import Trouble
from perdure_shared.world import World

logger = logging.getLogger("perdure")


def world_on(connection: Connection, bus: NatsBus) -> World:
    streams = (NatsLog(connection, connection.subjects.stream(name)) for name in ("LOG", "CHUNKS", "ASIDE", "CMD"))
    log, chunks, aside, commands = streams
    return World(connection.settings, bus, log, NatsPayloads(connection), chunks, aside, commands)


def _security(options: dict[str, Any]) -> security.NatsSecurity:
    tls: dict[str, Any] = {"ssl_context": options.get("tls"), "tls_handshake_first": "tls_handshake_first" in options}
    if "user_credentials" in options:
        return security.NatsCredentials(options["user_credentials"], **tls)
    if "nkeys_seed_str" in options:
        return security.NatsNKey.from_seed(options["nkeys_seed_str"], **tls)
    if "password" in options:
        return security.NatsUserPassword(options["user"], options["password"], **tls)
    return security.NatsSecurity(**tls)


class _Broker(NatsBroker):
    async def _connect(self) -> Link:
        link = await dial(**self._connection_kwargs)
        self.config.connect(link)
        return link


class Host:
    """FastStream owns the lifespan, the signals and the query handlers.

    Commands and work are leases, which its consumers cannot hold, so the service pulls those itself.
    """

    def __init__(self, name: str, settings: Settings, build: Callable[[World], Service], ready: Callable[[], None]):
        self.name = name
        self.connection = Connection(settings, f"_{name}")
        self._bus = NatsBus(self.connection, f"_{name}")
        self.world = world_on(self.connection, self._bus)
        self.connection.writes.monitor = self.world.monitor
        self.service = build(self.world)
        self.has_started = False
        self.is_serving = False
        self.before_serving: list[Awaitable[None]] = []
        self._ready = ready
        self._tasks = Tasks()
        self._answering = Tasks()
        self._must_restart: str | None = None  # and why
        try:
            self._broker = _Broker(
                **self.connection.options(),
                security=_security(self.connection.security),
                logger=None,
                apply_types=False,
                graceful_timeout=1,
            )
        except ValueError as error:
            raise Unavailable(f"PERDURE_NATS_URL is not a URL: {error}") from None
        for queries in self.service.queries:
            self._mount(queries, group=name)
        self.app = FastStream(
            self._broker, logger=None, lifespan=self._lifespan, after_startup=[self._start], on_shutdown=[self._stop]
        )

    async def run(self) -> None:
        connecting = asyncio.create_task(self._connect())
        for number in (signal.SIGTERM, signal.SIGINT):  # FastStream heeds them only once it has started
            asyncio.get_running_loop().add_signal_handler(number, connecting.cancel)
        await asyncio.wait([connecting])
        if connecting.cancelled():
            return
        connecting.result()
        try:
            with suppress(nats.errors.Error):  # FastStream drains the connection, which fails during an outage
                await self.app.run()
        finally:
            await self.world.resources.close()
        if self._must_restart is not None:
            raise Unavailable(self._must_restart)

    def exit_for_restart(self, reason: str) -> None:
        """It hands its work back, as at SIGTERM, and then `run` raises."""
        self._must_restart = reason
        self.app.exit()

    async def look_for_a_write_error(self) -> None:
        topic = "commands cannot be stored"
        if (error := await self._bus.write_error()) is None:
            self.world.monitor.clear(topic)
        else:
            self.world.monitor.note(Trouble(topic, f"NATS takes no commands ({error})", LOOK_AT_NATS))

    def report(self, trouble: Trouble) -> None:
        """For `doctor`, which cannot ask a process that has ended."""
        message = f"in the {self.name} service, {trouble.message}"
        incident = Incident.lately(message, trouble.remedy, self.world.clock.now())
        self._answering.spawn(report_incident(self.world, f"{self.name} {trouble.topic}", incident))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Within the caller's own event loop, and without taking over its signals."""
        await self._connect()
        try:
            async with self.app.lifespan_context():
                await self.app.start()
                try:
                    yield
                finally:
                    with suppress(nats.errors.Error):
                        await self.app.stop()
        finally:
            await self.world.resources.close()

    def _mount(self, queries: Queries, group: str) -> None:
        async def decode(incoming: Any) -> Any:
            raw = incoming.raw_message
            return queries.read(Message(raw.subject, raw.reply, raw.headers or {}, raw.data))

        async def answer(question: Question) -> None:
            await room.acquire()
            self._answering.spawn(queries.answer(question)).add_done_callback(lambda _: room.release())

        # Not `max_workers`: that lets in one message in every few turns of the event loop, however many wait.
        room = asyncio.Semaphore(limits.QUERIES_IN_FLIGHT)
        self._broker.subscriber(queries.subject, queue=group, decoder=decode, no_reply=True)(answer)

    async def _connect(self) -> None:
        """A cluster may answer for a while before it can make a stream."""
        wait = self.connection.settings.nats_wait
        deadline = self.world.clock.monotonic() + wait
        await self.connection.open(wait, self._broker.connect)
        try:
            if not await provision(self.connection, lambda: self.world.clock.monotonic() < deadline):
                raise Unavailable("the log is being restored; run `perdure audit restore` to its end first")
            await self.world.resources.open(self.exit_for_restart)
        except BaseException:
            await self._bus.close()
            raise

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._tasks.stop()
            await self._answering.stop()
            await self._bus.close()

    async def _start(self) -> None:
        try:
            await asyncio.gather(*self.before_serving)
            await self.service.start()
        except Exception:
            await self.service.stop()  # FastStream runs no shutdown hook after a failed start
            raise
        await self.connection.nats.flush()
        self._tasks.spawn(self._exit_if_closed())
        if self.name == "notifier":
            await self._tune_streams()
            self._tasks.spawn(remove_leftovers_for_ever(NatsPayloads(self.connection)))
            self._tasks.spawn(remove_lone_parts_for_ever(self.connection))
        self.has_started = self.is_serving = True
        self._ready()

    async def _tune_streams(self) -> None:
        with suppress(Unavailable):
            if await tune_in_place(self.connection):
                logger.warning("%s: %s", OUTDATED, HOW_TO_UPGRADE)

    async def _stop(self) -> None:
        self.is_serving = False
        await self._tasks.stop()
        await self.service.stop()
        await self._answering.stop(1)
        await self._bus.finish_sweeping()
        self.connection.closing = True

    async def _exit_if_closed(self) -> None:
        await self.connection.closed.wait()
        self.exit_for_restart("NATS closed the connection for good; see its log")

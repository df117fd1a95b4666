"""Runs one service as a FastStream application, on NATS."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import nats.errors
from faststream import FastStream
from faststream.nats import NatsBroker

from perdure_shared import limits
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.log import NatsLog
from perdure_shared.jetstream.payloads import NatsPayloads
from perdure_shared.jetstream.streams import provision
from perdure_shared.ports import Message, World
from perdure_shared.queries import Queries, Question
from perdure_shared.service import Service
from perdure_shared.settings import Settings
from perdure_shared.tasks import Tasks


def world_on(connection: Connection, bus: NatsBus) -> World:
    log, chunks = (NatsLog(connection, connection.subjects.stream(name)) for name in ("LOG", "CHUNKS"))
    return World(connection.settings, bus, log, NatsPayloads(connection), chunks)


class Host:
    """FastStream owns the lifespan, the signals and the query handlers.

    Commands and work are leases, which its consumers cannot hold, so the service pulls those itself.
    """

    def __init__(self, name: str, settings: Settings, build: Callable[[World], Service], ready: Callable[[], None]):
        self._connection = Connection(settings, f"_{name}")
        self._bus = NatsBus(self._connection, f"_{name}")
        self._service = build(world_on(self._connection, self._bus))
        self._ready = ready
        self._tasks = Tasks()
        self._lost = False
        try:
            self._broker = NatsBroker(**self._connection.options(), logger=None, apply_types=False, graceful_timeout=1)
        except ValueError as error:
            raise Unavailable(f"PERDURE_NATS_URL is not a URL: {error}") from None
        for queries in self._service.queries:
            self._mount(queries, group=name)
        self.app = FastStream(
            self._broker, logger=None, lifespan=self._lifespan, after_startup=[self._start], on_shutdown=[self._stop]
        )

    async def run(self) -> None:
        with suppress(nats.errors.Error):  # FastStream drains the connection, which fails during an outage
            await self.app.run()
        if self._lost:
            raise Unavailable("NATS closed the connection for good; see its log")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Within the caller's own event loop, and without taking over its signals."""
        async with self.app.lifespan_context():
            await self.app.start()
            try:
                yield
            finally:
                with suppress(nats.errors.Error):
                    await self.app.stop()

    def _mount(self, queries: Queries, group: str) -> None:
        async def decode(incoming: Any) -> Any:
            raw = incoming.raw_message
            return queries.read(Message(raw.subject, raw.reply, raw.headers or {}, raw.data))

        async def answer(question: Question) -> None:
            await queries.answer(question)

        self._broker.subscriber(
            queries.subject, queue=group, decoder=decode, no_reply=True, max_workers=limits.QUERIES_IN_FLIGHT
        )(answer)

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        await self._connection.open(self._connection.settings.nats_wait, self._broker.connect)
        try:
            if not await provision(self._connection):
                raise Unavailable("the log is being restored; run `perdure audit restore` to its end first")
            yield
        finally:
            await self._tasks.stop()
            await self._bus.close()

    async def _start(self) -> None:
        try:
            await self._service.start()
        except Exception:
            await self._service.stop()  # FastStream runs no shutdown hook after a failed start
            raise
        await self._connection.nats.flush()
        self._tasks.spawn(self._exit_if_closed())
        self._ready()

    async def _stop(self) -> None:
        await self._tasks.stop()
        await self._service.stop()
        self._connection.closing = True

    async def _exit_if_closed(self) -> None:
        await self._connection.closed.wait()
        self._lost = True
        self.app.exit()

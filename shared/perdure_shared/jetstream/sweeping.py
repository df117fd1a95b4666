"""Removes acknowledged commands in bulk. As a work queue, their stream would sync the disk for each one.

An acknowledgement can be lost, so a command that has had one is harmless until it goes.
"""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from contextvars import Context

from perdure_shared.errors import Denied, Unavailable
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.jetstream.messages import is_stored, sequence_of
from perdure_shared.ports import Queue

logger = logging.getLogger("perdure")

_EVERY_SECONDS = 1
_LINGER_SECONDS = 30  # behind an older command that is still a lease, or is put off
_REMEMBERED = 100_000  # any more leave when the older command does
_CLOSING_SECONDS = 2
_PROBE_SECONDS = 1
_PURGE_FAILED = 10051


def command_queue(subject: str) -> str | None:
    """The name of the consumer that a command is for. None if a sender's subject can be for none."""
    name = "_".join(subject.split(".")[3:5])
    return None if "*" in name or ">" in name else name


class Sweeper:
    def __init__(self, connection: Connection, queue: Queue) -> None:
        self._connection = connection
        self._queue = queue
        self._acknowledged: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED)  # when, and which message
        self._task: asyncio.Task[None] | None = None
        self._is_denied = False

    def note(self, message_id: str) -> None:
        self._acknowledged.append((time.monotonic(), message_id))
        self.begin()

    def begin(self) -> None:
        if not self._is_denied and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._sweep_until_clean(), context=Context())

    async def remove(self, message_id: str) -> None:
        """At once, and for good: a power cut can undo an acknowledgement, but not this."""
        if not self._is_denied and await is_stored(self._connection, self._queue.stream, message_id):
            try:
                request = {"seq": sequence_of(message_id), "no_erase": True}
                await self._connection.api(f"STREAM.MSG.DELETE.{self._queue.stream}", request)
            except Denied:
                self._give_up()
            except ApiError:
                if await is_stored(self._connection, self._queue.stream, message_id):
                    raise

    async def write_error(self) -> ApiError | None:
        """The one after which the stream takes no more commands. Purging a subject that has nothing brings it out."""
        if self._is_denied:
            return None
        nothing = self._connection.subjects.command("_probe", "none", "none", "none")
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._connection.api(f"STREAM.PURGE.{self._queue.stream}", {"filter": nothing})
        except Denied:
            self._give_up()
        except (Unavailable, TimeoutError) as error:
            if isinstance(error, ApiError) and error.number == _PURGE_FAILED:
                return error
        return None

    async def finish(self) -> None:
        if self._task is not None:
            self._task.cancel()
        if self._acknowledged and self._connection.is_up and not self._is_denied:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._sweep(linger=0)

    async def _sweep_until_clean(self) -> None:
        while not (self._is_denied or self._connection.closed.is_set()):
            await asyncio.sleep(_EVERY_SECONDS)
            try:
                await self._sweep(_LINGER_SECONDS)
            except Denied:
                self._give_up()
            except Unavailable:
                continue
            if not self._acknowledged:
                return

    async def _sweep(self, linger: float) -> None:
        queue, api = self._queue, self._connection.api
        floor = (await api(f"CONSUMER.INFO.{queue.stream}.{queue.name}"))["ack_floor"]["stream_seq"]
        left = (it for it in self._acknowledged if sequence_of(it[1]) > floor)
        self._acknowledged = deque(left, maxlen=_REMEMBERED)
        if floor:
            await api(f"STREAM.PURGE.{queue.stream}", {"filter": queue.subject, "seq": floor + 1})
        overdue = time.monotonic() - linger
        while self._acknowledged and self._acknowledged[0][0] <= overdue:
            await self.remove(self._acknowledged[0][1])
            self._acknowledged.popleft()

    def _give_up(self) -> None:
        self._is_denied = True
        logger.warning(
            "NATS does not let this service remove the commands of %s that it has dealt with, so they pile up: "
            "run `perdure secure APP` again, and then restart NATS and this service",
            self._queue.name,
        )

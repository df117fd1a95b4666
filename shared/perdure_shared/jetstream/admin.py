"""What an operator's tools do to JetStream, and no service does."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple

from perdure_shared.domain.address import ALL, escape
from perdure_shared.errors import NoResponders, Refusal, Unavailable
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.jetstream.log import NatsLog
from perdure_shared.jetstream.messages import is_stored, sequence_of, subject_of
from perdure_shared.jetstream.payloads import NatsPayloads
from perdure_shared.jetstream.streams import RESTORING, update
from perdure_shared.jetstream.sweeping import command_queue
from perdure_shared.ports import Record
from perdure_shared.settings import Settings
from perdure_shared.values.json import Json
from perdure_shared.wire.uploads import is_part
from perdure_shared.world import World


class QueueState(NamedTuple):
    waiting: int
    in_flight: int
    age: float  # of the first that waits, in seconds


async def queue_state(connection: Connection, stream: str, name: str) -> QueueState:
    info = await connection.api(f"CONSUMER.INFO.{stream}.{name}")
    age = 0.0
    if info["num_pending"]:
        with suppress(ApiError):  # it has just been taken
            first = {"seq": info["delivered"]["stream_seq"] + 1, "next_by_subj": info["config"]["filter_subject"]}
            stored_at = (await connection.api(f"STREAM.MSG.GET.{stream}", first))["message"]["time"]
            age = max(0, (datetime.now(UTC) - datetime.fromisoformat(stored_at)).total_seconds())
    return QueueState(info["num_pending"], info["num_ack_pending"], age)


class Admin:
    def __init__(self, connection: Connection, bus: NatsBus) -> None:
        self.connection = connection
        self.log = NatsLog(connection, connection.subjects.stream("LOG"))
        self.chunks = NatsLog(connection, connection.subjects.stream("CHUNKS"))
        self.payloads = NatsPayloads(connection)
        aside = NatsLog(connection, connection.subjects.stream("ASIDE"))
        commands = NatsLog(connection, connection.subjects.stream("CMD"))
        self.world = World(connection.settings, bus, self.log, self.payloads, self.chunks, aside, commands)
        self._log_name = connection.subjects.stream("LOG")
        self._commands_name = connection.subjects.stream("CMD")

    @classmethod
    @asynccontextmanager
    async def connect(cls, settings: Settings) -> AsyncIterator["Admin"]:
        connection = Connection(settings, escape(settings.sender))
        await connection.open(settings.nats_wait)
        bus = NatsBus(connection, escape(settings.sender))
        try:
            yield cls(connection, bus)
        finally:
            await bus.close()

    async def log_info(self) -> dict[str, Json]:
        try:
            return await self.connection.api(f"STREAM.INFO.{self._log_name}")
        except (ApiError, NoResponders):
            namespace = self.world.settings.namespace
            raise Refusal(
                "not_found", f"NATS has no log for namespace {namespace!r}; check PERDURE_NAMESPACE"
            ) from None

    async def running_services(self) -> list[str]:
        found = []
        for service, kind, verb in (
            ("agent", "agent", "names"),
            ("workflow", "workflow", "names"),
            ("notifier", "channel", "names"),
            ("console", "channel", "list"),
        ):
            subject = self.world.subjects.query(escape(self.world.settings.sender), kind, ALL, verb)
            try:
                await self.world.bus.request(subject, b'{"limit":1}' if verb == "list" else b"{}", 2)
            except NoResponders:
                continue
            except Unavailable:
                pass  # it is there, and busy
            found.append(service)
        return found

    async def queued(self, stream: str) -> AsyncIterator[Record]:
        """One by one: a work queue allows no second consumer."""
        queue = NatsLog(self.connection, self.connection.subjects.stream(stream))
        after = 0
        end = await queue.end()
        while after < end and (record := await queue.next(">", after)):
            after = record.sequence
            yield record

    async def commands(self, *, delivered: bool) -> AsyncIterator[Record]:
        """Those that no service has been given yet; or the others, which may have been dealt with."""
        reached: dict[str | None, int] = {}
        async for record in self.queued("CMD"):
            if is_part(record.subject):
                continue
            if (queue := command_queue(record.subject)) not in reached:
                reached[queue] = await self._position(queue, "delivered")
            if (record.sequence <= reached[queue]) == delivered:
                yield record

    async def _position(self, queue: str | None, which: str) -> int:
        with suppress(ApiError):  # nobody has ever served it
            if queue is not None:
                info = await self.connection.api(f"CONSUMER.INFO.{self._commands_name}.{queue}")
                return int(info[which]["stream_seq"])
        return 0

    async def remove_command(self, sequence: int) -> None:
        with suppress(ApiError):  # its service was first
            await self.connection.api(f"STREAM.MSG.DELETE.{self._commands_name}", {"seq": sequence})

    async def is_queued(self, message_id: str) -> bool:
        """Whether the message that the log names as a lease is still to be acknowledged."""
        with suppress(ValueError):
            if subject := await subject_of(self.connection, self._commands_name, message_id):
                return sequence_of(message_id) > await self._position(command_queue(subject), "ack_floor")
            return await is_stored(self.connection, self.connection.subjects.stream("WORK"), message_id)
        return False

    async def notifier(self) -> dict[str, Json] | None:
        with suppress(ApiError):
            return await self.connection.api(f"CONSUMER.INFO.{self._log_name}.notifier")
        return None

    async def wait_for_notifier(self) -> None:
        end = await self.log.end()
        for _ in range(int(self.world.settings.timeout * 10) + 1):
            info = await self.notifier()
            if info and (info["ack_floor"]["stream_seq"] >= end or info["num_pending"] == info["num_ack_pending"] == 0):
                return
            await asyncio.sleep(0.1)
        raise Unavailable("the notifier has not relayed all of the log, so nothing was removed; is it running?")

    async def position_notifier(self, after: int) -> None:
        """Only if it has no position. One that a running notifier has made again reads the log, and repeats nothing."""
        config = {
            "durable_name": "notifier",
            "filter_subject": self.world.subjects.log(">"),
            "ack_policy": "explicit",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
        }
        if await self.notifier() is None:
            with suppress(ApiError):
                body = {"stream_name": self._log_name, "config": config}
                await self.connection.api(f"CONSUMER.DURABLE.CREATE.{self._log_name}.notifier", body)

    async def mark_restoring(self, restoring: bool) -> None:
        await update(self.connection, self._log_name, {"description": RESTORING if restoring else ""})

    async def load(self, records: Sequence[Record]) -> None:
        """Each at its own sequence. The first shows that the stream listens, and the last that all were stored."""
        for record in records:
            headers = {**record.headers, "Nats-Expected-Last-Sequence": str(record.sequence - 1)}
            is_waited_for = record is records[0] or record is records[-1]
            publish = self.connection.write if is_waited_for else self.connection.send
            await publish(record.subject, record.data, headers)

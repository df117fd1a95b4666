"""The bus on NATS: commands, work, receipts and queries."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime

from nats.aio.msg import Msg

from perdure_shared import limits
from perdure_shared.errors import Declined, NoResponders, Unavailable
from perdure_shared.jetstream.accounts import create_consumer, what_is_needed
from perdure_shared.jetstream.connection import LINK_ERRORS, ApiError, Connection
from perdure_shared.jetstream.grouping import Grouping
from perdure_shared.jetstream.heartbeats import Heartbeats, Pulse
from perdure_shared.jetstream.pulls import delivery_numbers, pull
from perdure_shared.jetstream.streams import SECOND, STREAM_NOT_FOUND, provision, provision_outbox
from perdure_shared.jetstream.sweeping import Sweeper, command_queue
from perdure_shared.ports import PARTS_HEADER, Delivery, Headers, Message, Queue
from perdure_shared.values.json import Json
from perdure_shared.wire.uploads import is_part

_QUEUES_ASKED = 100
_CONSUMER_NOT_FOUND = 10014
_DECLARE_RETRIES = 4  # at least


class NatsDelivery:
    def __init__(
        self, message: Msg, requested_at: float, connection: Connection, heartbeats: Heartbeats, sweeper: Sweeper | None
    ) -> None:
        count, sequence, _, stored_at = delivery_numbers(message)
        self.subject = message.subject
        self.headers: Headers = message.headers or {}
        self.data = message.data
        self.id = f"{sequence}@{stored_at}"
        self.count = int(count)
        self._stored_at = stored_at
        self.requested_at = requested_at
        self._ack_subject = message.reply
        self._pulse = Pulse(message.reply, connection.settings.lease, renewed_at=requested_at)
        self._connection = connection
        self._heartbeats = heartbeats
        self._sweeper = sweeper

    @property
    def stored_at(self) -> datetime:
        return datetime.fromtimestamp(int(self._stored_at) / SECOND, UTC)

    @property
    def has_lapsed(self) -> bool:
        return self._pulse.has_lapsed

    async def ack(self) -> None:
        await self._answer(b"+ACK")
        if self._sweeper is not None:
            self._sweeper.note(self.id)

    async def ack_for_certain(self) -> None:
        self.let_go()
        await self._connection.request(self._ack_subject, b"+ACK", self._connection.settings.lease)
        if self._sweeper is not None:
            await self._sweeper.remove(self.id)

    async def nak(self, delay: float = 0) -> None:
        await self._answer(b'-NAK {"delay":%d}' % (delay * SECOND) if delay else b"-NAK")

    def keep_alive(self, until: float) -> None:
        self._heartbeats.keep(self._pulse, until)

    def let_go(self) -> None:
        self._heartbeats.drop(self._pulse)

    async def _answer(self, word: bytes) -> None:
        self.let_go()
        with suppress(Unavailable):  # the message then comes again
            await self._connection.send(self._ack_subject, word)


class NatsBus:
    def __init__(self, connection: Connection, sender_token: str) -> None:
        self._connection = connection
        self._heartbeats = Heartbeats(connection.settings, sender_token)
        self._in_doubt: set[Queue] = set()
        self._sweepers: dict[Queue, Sweeper] = {}
        namespace = connection.subjects.namespace
        self._groupings = {(namespace, token): Grouping(connection) for token in ("cmd", "work", "timer")}

    @property
    def max_bytes(self) -> int:
        return self._connection.nats.max_payload - limits.HEADER_ROOM

    @property
    def reconnected_at(self) -> float | None:
        return self._connection.reconnected_at

    async def publish(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        with suppress(Unavailable):
            await self._connection.send(subject, data, headers)

    async def store(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        namespace, _, rest = subject.partition(".")
        writer = self._groupings.get((namespace, rest.partition(".")[0]), self._connection)
        try:
            await writer.write(subject, data, headers or {})
        except NoResponders:
            if namespace != self._connection.subjects.namespace:
                raise Unavailable("no stream has that subject") from None
            question = "has a service started, and is no `perdure upgrade` under way?"
            raise NoResponders(f"NATS has no streams for namespace {namespace!r}; {question}") from None

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes:
        return await self._connection.request(subject, data, timeout, {PARTS_HEADER: "yes"})

    async def subscribe(self, subject: str, receive: Callable[[Message], None]) -> Callable[[], Awaitable[None]]:
        async def on_message(message: Msg) -> None:
            receive(Message(message.subject, message.reply, message.headers or {}, message.data))

        async def unsubscribe() -> None:
            with suppress(*LINK_ERRORS):
                await subscription.unsubscribe()

        try:
            subscription = await self._connection.nats.subscribe(subject, cb=on_message)
        except LINK_ERRORS as error:
            raise Unavailable(f"cannot subscribe: {error}") from None
        return unsubscribe

    async def depths(self, stream: str) -> dict[str, int]:
        info = await self._connection.api(f"STREAM.INFO.{stream}", {"subjects_filter": ">"})
        stored = {it: count for it, count in (info["state"].get("subjects") or {}).items() if not is_part(it)}
        return await self._without_acknowledged(stream, stored) if self._is_swept(info["config"]) else stored

    def _is_swept(self, config: dict[str, Json]) -> bool:
        return bool(config["name"] == self._connection.subjects.stream("CMD") and config["retention"] == "limits")

    async def _without_acknowledged(self, stream: str, stored: dict[str, int]) -> dict[str, int]:
        """Only its consumer knows how many of the commands for a name have been dealt with."""
        by_queue: dict[str | None, dict[str, int]] = {}
        for subject, count in stored.items():
            by_queue.setdefault(command_queue(subject), {})[subject] = count
        deepest = sorted(by_queue.items(), key=lambda it: -sum(it[1].values()))[:_QUEUES_ASKED]
        for queue, counts in deepest:
            if queue is None:
                continue
            with suppress(Declined, NoResponders):  # nobody has ever served it, or this user may not ask
                info = await self._connection.api(f"CONSUMER.INFO.{stream}.{queue}")
                if (left := info["num_pending"] + info["num_ack_pending"]) < sum(counts.values()):
                    by_queue[queue] = {info["config"]["filter_subject"]: left}
        return {subject: count for counts in by_queue.values() for subject, count in counts.items() if count}

    async def declare(self, queue: Queue) -> None:
        """Creates the consumer, or brings its settings up to date.

        A replica that creates it in the same instant makes the server refuse, and a cluster may be electing a leader.
        """
        deadline = time.monotonic() + self._connection.settings.nats_wait
        for attempt in itertools.count():
            try:
                return await self._declare_once(queue)
            except Unavailable as error:
                need = what_is_needed(error)
                may_pass = not isinstance(error, Declined) and time.monotonic() < deadline
                if attempt >= _DECLARE_RETRIES and need is not None:
                    problem = f"cannot create consumer {queue.name} of {queue.stream}: {error}; {need}"
                    raise Unavailable(problem) from None
                if attempt >= _DECLARE_RETRIES and not may_pass:
                    raise
            await asyncio.sleep(min(0.05 * 3 ** min(attempt, 3), 1))

    async def _declare_once(self, queue: Queue) -> None:
        if queue.is_outbox:
            await provision_outbox(self._connection, queue.stream, queue.subject)
        config = {
            "durable_name": queue.name,
            "filter_subject": queue.subject,
            "ack_policy": "explicit",
            "ack_wait": int(self._connection.settings.lease * SECOND),
            "max_ack_pending": queue.max_unacknowledged,
        }
        with suppress(ApiError):  # `recover` may have given it a position, which cannot be changed
            found = (await self._connection.api(f"CONSUMER.INFO.{queue.stream}.{queue.name}"))["config"]
            config |= {name: found[name] for name in ("deliver_policy", "opt_start_seq") if name in found}
        endpoint = f"CONSUMER.DURABLE.CREATE.{queue.stream}.{queue.name}"
        await create_consumer(self._connection, endpoint, queue.stream, config)
        await self._begin_sweeping(queue)

    async def _begin_sweeping(self, queue: Queue) -> None:
        """It begins with what a replica that was killed has left."""
        if queue.stream != self._connection.subjects.stream("CMD"):
            return
        if self._is_swept((await self._connection.api(f"STREAM.INFO.{queue.stream}"))["config"]):
            self._sweepers.setdefault(queue, Sweeper(self._connection, queue)).begin()

    async def pull(self, queue: Queue, count: int, receive: Callable[[Delivery], None]) -> None:
        connection = self._connection
        await connection.wait_until_up(5)
        if queue in self._in_doubt:
            await self._restore(queue)
        requested_at = time.monotonic()
        sweeper = self._sweepers.get(queue)
        self._in_doubt.add(queue)
        await pull(
            connection,
            f"{queue.stream}.{queue.name}",
            count,
            min(connection.settings.lease / 2, 5),
            connection.nats.max_payload + limits.HEADER_ROOM,
            lambda message: receive(NatsDelivery(message, requested_at, connection, self._heartbeats, sweeper)),
        )
        self._in_doubt.discard(queue)

    async def write_error(self) -> Exception | None:
        """Of the commands' stream. A service only reads that, so it would take a broken one for an empty one."""
        sweeper = next(iter(self._sweepers.values()), None)
        return None if sweeper is None else await sweeper.write_error()

    async def finish_sweeping(self) -> None:
        await asyncio.gather(*(sweeper.finish() for sweeper in self._sweepers.values()))

    async def close(self) -> None:
        self._heartbeats.stop()
        await self._connection.close()

    async def _restore(self, queue: Queue) -> None:
        """After a failed pull: the consumer, or even its stream, may have been deleted."""
        try:
            await self._connection.api(f"CONSUMER.INFO.{queue.stream}.{queue.name}")
            await self._begin_sweeping(queue)
        except ApiError as error:
            if error.number not in (_CONSUMER_NOT_FOUND, STREAM_NOT_FOUND):
                raise  # or it would wait here for any stream whose server is down
            await provision(self._connection)
            await self.declare(queue)

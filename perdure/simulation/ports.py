"""The ports, as one simulated process has them: each call crosses a link that can be slow, lossy or down."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from datetime import UTC, datetime, timedelta

from perdure.simulation.faults import Faults
from perdure.simulation.loop import VirtualLoop
from perdure.simulation.process import Process
from perdure.simulation.server import Consumer, Pending, Pull, Server, Stream, Subscription, matches
from perdure_shared import limits
from perdure_shared.errors import NoResponders, Refusal, Unavailable
from perdure_shared.ports import PART_HEADER, PARTS_HEADER, Delivery, Entropy, Headers, Message, Queue, Record
from perdure_shared.settings import Settings
from perdure_shared.store import commits
from perdure_shared.store.appending import Appending
from perdure_shared.wire.subjects import Subjects
from perdure_shared.wire.uploads import is_part
from perdure_shared.world import World

_MAX_PAYLOAD = 8 * limits.MIB


def world_of(process: Process, settings: Settings) -> World:
    streams = process.server.streams
    subjects = Subjects(settings.namespace)
    log, *others = (MemoryLog(process, streams[subjects.stream(name)]) for name in ("LOG", "CHUNKS", "ASIDE", "CMD"))
    chunks, aside, commands = others
    entropy = Entropy(random.Random(process.faults.random.getrandbits(64)))
    return World(
        settings,
        MemoryBus(process),
        log,
        MemoryPayloads(process),
        chunks,
        aside,
        commands,
        clock=process,
        entropy=entropy,
    )


def idle_world(settings: Settings) -> World:
    """For building a service only to look at it."""
    loop = VirtualLoop()  # type: ignore[abstract]
    server = Server(loop, Subjects(settings.namespace), settings.lease)
    return world_of(Process("idle", server, Faults(loop, 0, active=False), datetime.now(UTC)), settings)


class MemoryLog(Appending):
    def __init__(self, process: Process, stream: Stream) -> None:
        self._process = process
        self._stream = stream

    @property
    def closed(self) -> bool:
        return False

    async def offer(self, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        process = self._process
        label = f"appending {headers.get(commits.EVENTS_HEADER)} to {subject}"
        await process.point(f"before {label}")
        await process.hop()
        if (sequence := process.server.append(self._stream, subject, after, data, headers)) is not None:
            process.faults.note(
                process.name, "appends", subject, b"%d %b" % (sequence, headers.get(commits.EVENTS_HEADER, "").encode())
            )
        await process.point(f"after {label}")
        await process.hop_back()
        return sequence

    async def _ask(self, subject: str, after: int, until: int) -> list[Record]:
        await self._process.hop()
        found = self._stream.between(subject, after, until)
        await self._process.hop()
        return found

    async def last(self, subject: str) -> Record | None:
        await self._process.hop()
        found = self._stream.last(subject)
        await self._process.hop()
        return found

    async def next(self, subject: str, after: int) -> Record | None:
        return next(iter(await self._ask(subject, after, 2**62)), None)

    async def subjects(self, wanted: str) -> dict[str, int]:
        await self._process.hop()
        return dict(Counter(it.subject for it, _ in self._stream.records.values() if matches(wanted, it.subject)))

    async def purge(self, subject: str) -> None:
        await self._process.hop()
        self._stream.purge(subject)
        self._process.faults.note(self._process.name, "purges", subject)
        await self._process.hop_back()

    async def end(self) -> int:
        await self._process.hop()
        return self._stream.end

    async def read(self, subject: str, after: int, until: int, expected: int) -> AsyncGenerator[Record, None]:
        for record in await self._ask(subject, after, until):
            yield record


class MemoryPayloads:
    def __init__(self, process: Process) -> None:
        self._process = process

    async def put(self, name: str, data: bytes) -> None:
        await self._process.hop()
        self._process.server.payloads.setdefault(name, data)
        await self._process.hop_back()

    async def get(self, name: str) -> bytes | None:
        await self._process.hop()
        return self._process.server.payloads.get(name)


class MemoryDelivery:
    def __init__(self, process: Process, consumer: Consumer, pending: Pending) -> None:
        self.subject, sequence, self.headers, self.data = pending.record
        self.id = f"{sequence}@{consumer.queue.stream}"
        self.count = 1 if pending.count > 1 and process.faults.strikes("miscount", process.name) else pending.count
        self.stored_at = process.epoch + timedelta(seconds=pending.stored_at)
        self.requested_at = process.loop.now
        self.process = process
        self._consumer, self._pending = consumer, pending
        self._until = -math.inf
        self._had_lapsed = False
        pending.deliveries.append(self)

    def last_beat(self) -> float:
        return min(self.process.loop.now, self._until, self.process.silent_since)

    @property
    def has_lapsed(self) -> bool:
        process = self.process
        since_last_beat = process.loop.now - max(self.last_beat(), self.requested_at)
        longest_gap = max(since_last_beat, process.longest_silence(after=self.requested_at))
        return self._had_lapsed or longest_gap >= process.server.lease

    def keep_alive(self, until: float) -> None:
        self._had_lapsed = self.has_lapsed
        self._until = until

    def let_go(self) -> None:
        self._until = self.last_beat()

    async def ack(self) -> None:
        process = self.process
        self.let_go()
        await process.point(f"before acknowledging {self.subject}")
        if self._consumer.queue.name != "notifier":
            process.faults.note(process.name, "acknowledges", self.subject, self.data)
        process.send(lambda: self._consumer.ack(self._pending))
        await process.point(f"after acknowledging {self.subject}")

    async def ack_for_certain(self) -> None:
        process = self.process
        self.let_go()
        await process.point(f"before acknowledging {self.subject}")
        await process.hop()
        self._consumer.ack(self._pending)
        await process.point(f"after acknowledging {self.subject}")
        await process.hop_back()

    async def nak(self, delay: float = 0) -> None:
        def arrive() -> None:
            self._pending.deliveries = [
                it for it in self._pending.deliveries if it.last_beat() == self.process.loop.now
            ]
            self._consumer.nak(self._pending, delay)

        self._until = -math.inf
        self.process.send(arrive)


class MemoryBus:
    max_bytes = _MAX_PAYLOAD - limits.HEADER_ROOM

    def __init__(self, process: Process) -> None:
        self._process = process
        self._server = process.server
        self._requests = 0

    @property
    def reconnected_at(self) -> float | None:
        return self._process.reconnected_at

    def _copies(self, data: bytes) -> range:
        if len(data) > _MAX_PAYLOAD:
            raise Refusal("too_large", f"the message is {len(data):,} bytes, and NATS allows {_MAX_PAYLOAD:,}")
        return range(1 + self._process.faults.strikes("duplicate", self._process.name))

    async def publish(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        for _ in self._copies(data):
            self._process.send(lambda: self._server.publish(Message(subject, "", headers or {}, data), self._process))

    async def store(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        process = self._process
        copies = self._copies(data)
        await process.point(f"before storing {subject}")
        await process.hop()
        self._server.store(subject, data, headers or {})
        for _ in copies[1:]:
            process.send(lambda: self._server.store(subject, data, headers or {}))
        process.faults.note(process.name, "stores", subject, data)
        await process.point(f"after storing {subject}")
        await process.hop_back()

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes:
        self._requests += 1
        inbox = f"_INBOX.{self._process.name}.{self._requests}"
        answer = self._process.loop.create_future()
        parts = []

        def receive(message: Message) -> None:
            parts.append(message.data)
            number, _, total = message.headers.get(PART_HEADER, "/").partition("/")
            if number == total and not answer.done():
                answer.set_result(b"".join(parts))

        unsubscribe = await self.subscribe(inbox, receive)
        try:
            await self._process.hop()
            if not self._server.publish(Message(subject, inbox, {PARTS_HEADER: "yes"}, data), self._process):
                raise NoResponders("nothing on NATS answers there")
            async with asyncio.timeout(timeout):
                return bytes(await answer)
        except TimeoutError:
            raise Unavailable(f"no answer within {timeout:g} s") from None
        finally:
            await unsubscribe()

    async def subscribe(
        self, subject: str, receive: Callable[[Message], None], group: str | None = None
    ) -> Callable[[], Awaitable[None]]:
        process = self._process

        def arrive(message: Message) -> None:
            if not process.offline:
                process.loop.call_soon(receive, message, context=process.context.copy())

        async def unsubscribe() -> None:
            self._server.subscriptions.pop(subscription, None)

        subscription = Subscription(subject, process, arrive, group)
        self._server.subscriptions[subscription] = None
        return unsubscribe

    async def depths(self, stream: str) -> dict[str, int]:
        subjects = (record.subject for record, _ in self._server.streams[stream].records.values())
        return dict(Counter(subject for subject in subjects if not is_part(subject)))

    async def declare(self, queue: Queue) -> None:
        self._server.consumer(queue)

    async def pull(self, queue: Queue, count: int, receive: Callable[[Delivery], None]) -> None:
        """It waits for as long as it takes, so that days of virtual time cost nothing."""
        process = self._process
        consumer = self._server.consumer(queue)
        arrived: asyncio.Future[list[MemoryDelivery]] = process.loop.create_future()

        def hand_over(batch: list[Pending]) -> None:
            arrived.set_result([MemoryDelivery(process, consumer, pending) for pending in batch])

        await process.hop()
        consumer.pulls.append(Pull(count, hand_over, lambda: not (process.dead or arrived.done())))
        process.interruptible[arrived] = None
        try:
            consumer.dispatch()
            deliveries = await arrived
        finally:
            del process.interruptible[arrived]
        await process.hop()
        if len(deliveries) > 1 and process.faults.strikes("reorder", process.name):
            process.faults.random.shuffle(deliveries)
        for delivery in deliveries:
            receive(delivery)

"""Reads the log, and acknowledges each commit only once the commands that follow from it are stored."""

import logging
from contextlib import nullcontext
from datetime import datetime

from perdure_notifier.relay.routes import RELAYED, Outgoing, relays
from perdure_notifier.relay.timers import Timers
from perdure_shared import limits
from perdure_shared.aio.room import Room
from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.engine.consumer import Consumer
from perdure_shared.errors import Corrupt, Newer, Unavailable
from perdure_shared.events import TOPICS
from perdure_shared.events.common import TimerSet
from perdure_shared.ports import SINCE_HEADER, Delivery, Queue
from perdure_shared.store import commits
from perdure_shared.store.aside import leave_to_newer, pause_for_newer, set_aside
from perdure_shared.telemetry import tracing
from perdure_shared.values.json import dumps
from perdure_shared.world import World

logger = logging.getLogger("perdure")


class Relay:
    def __init__(self, world: World, timers: Timers) -> None:
        self._world = world
        self._timers = timers
        self._room = Room(limits.PAYLOAD_BYTES_IN_FLIGHT)
        queue = Queue(world.subjects.stream("LOG"), "notifier", world.subjects.log(">"))
        self.consumer = Consumer(world, queue, limits.RELAYS_IN_FLIGHT, self._handle)

    async def _handle(self, delivery: Delivery) -> None:
        topics = commits.topics_in(delivery.headers)
        key = delivery.subject.split(".", 2)[2]
        if any(topic in RELAYED or topic not in TOPICS for topic in topics if topic):
            try:
                await self._relay(delivery)
            except Unavailable as error:
                logger.debug("commit on %s will be relayed later: %s", delivery.subject, error)
                return await delivery.nak(min(0.1 * 2 ** min(delivery.count, 10), 30))
            except Newer as unknown:
                await leave_to_newer(self._world, key, f"a commit of {key}: {unknown}")
                return await delivery.nak(pause_for_newer(delivery.count))
            except Exception as error:  # it stays on the consumer, until the store is mended
                reason = error.message if isinstance(error, Corrupt) else repr(error)
                await set_aside(self._world, key, f"cannot relay a commit of {key}: {reason}")
                return await delivery.nak(min(60 * delivery.count, 3_600))
        await delivery.ack()

    async def _relay(self, delivery: Delivery) -> None:
        commit = commits.decode(delivery.data)
        source = Address.parse(commit.aggregate)
        if delivery.subject != self._world.subjects.log(commit.aggregate):
            raise Corrupt(f"it belongs to {commit.aggregate}")
        stored = commits.weight(commit, b"")
        async with self._room.taken(stored) if stored else nullcontext():
            await self._send_what_follows(source, commit, is_again=delivery.count > 1)

    async def _send_what_follows(self, source: Address, commit: commits.Commit, *, is_again: bool) -> None:
        events = await commits.events_of(commit, source, self._world.payloads)
        for request_id, outgoing in relays(source, commit, events):
            with tracing.span(f"send {outgoing.verb} {outgoing.to.name}", commit.cause.trace, kind="PRODUCER"):
                await send(self._world, outgoing, request_id, commit.at if is_again else None)
        for event in events:
            if isinstance(event, TimerSet):
                await self._timers.file(source, event.due, commit.version)


async def send(world: World, outgoing: Outgoing, request_id: str, since: datetime | None = None) -> None:
    data = dumps({"request_id": request_id, **outgoing.body})
    headers = tracing.headers()
    if since is not None:
        headers = headers | {SINCE_HEADER: since.isoformat()}
    if len(data) > world.bus.max_bytes:
        name = commits.payload_name(outgoing.to.key, commits.sha256(data))
        await world.payloads.put(name, data)
        data = b""
        headers = headers | {commits.PAYLOAD_HEADER: name}
    subject = world.subjects.command(NOTIFIER, outgoing.to.kind, outgoing.to.name, outgoing.verb)
    await world.bus.store(subject, data, headers)

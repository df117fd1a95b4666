"""A stream as an append-only log, with the expected last sequence of a subject as its only lock."""

import asyncio
from base64 import b64decode
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from nats.aio.msg import Msg

from perdure_shared import limits
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.accounts import TOO_MANY_CONSUMERS, create_consumer
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.jetstream.grouping import Grouping, Write
from perdure_shared.jetstream.pulls import delivery_numbers, pull
from perdure_shared.jetstream.streams import SECOND
from perdure_shared.ports import Headers, Record
from perdure_shared.store.appending import Appending
from perdure_shared.values.json import Json

_EXPECTED_HEADER = "Nats-Expected-Last-Subject-Sequence"
NO_MESSAGE = 10037
_SLOT_CONTESTED = {10071, 10158, 10164}
_GETS_AT_ONCE = 50
_SCAN_BYTES = 2 * limits.MIB
_TURN_SECONDS = 30
_WORTH_A_CONSUMER = 16  # records; fewer are quicker to fetch one by one


class NatsLog(Appending):
    def __init__(self, connection: Connection, stream: str) -> None:
        self._connection = connection
        self._stream = stream
        self._grouping = Grouping(connection, self._is_too_late)

    @property
    def closed(self) -> bool:
        return self._connection.closed.is_set()

    async def offer(self, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        # Clusters before 2.9.21 let several racers pass the sequence check, but only one pass the id check.
        headers = {**headers, _EXPECTED_HEADER: str(after), "Nats-Msg-Id": f"{subject}:{after}"}
        try:
            return await self._grouping.write(subject, data, headers)
        except ApiError as error:
            if error.number in _SLOT_CONTESTED:
                return None
            raise

    async def _is_too_late(self, write: Write) -> bool:
        return await self.next(write.subject, int(write.headers[_EXPECTED_HEADER])) is not None

    async def last(self, subject: str) -> Record | None:
        return await self._get({"last_by_subj": subject})

    async def end(self) -> int:
        return int((await self._connection.api(f"STREAM.INFO.{self._stream}"))["state"]["last_seq"])

    async def purge(self, subject: str, before: int | None = None) -> None:
        await self._connection.api(f"STREAM.PURGE.{self._stream}", {"filter": subject, "seq": before or 0})

    async def next(self, subject: str, after: int) -> Record | None:
        return await self._get({"seq": after + 1, "next_by_subj": subject})

    async def read(self, subject: str, after: int, until: int, expected: int) -> AsyncGenerator[Record, None]:
        if self._connection.settings.nats_api != "$JS.API":  # from another account, a consumer's messages cannot come
            while subject.endswith(".log.>") and after < until:
                wanted = range(after + 1, min(after + _GETS_AT_ONCE, until) + 1)
                found = await asyncio.gather(*(self._get({"seq": sequence}) for sequence in wanted))
                for present in filter(None, found):
                    yield present
                after = wanted[-1]
        elif min(expected, until - after) >= _WORTH_A_CONSUMER:
            while True:
                began = after
                try:
                    async with aclosing(self._scan(subject, after, until)) as scan:
                        async for scanned in scan:
                            after = scanned.sequence
                            yield scanned
                    break
                except Unavailable:  # a consumer goes with its server, or when its reader pauses for a minute
                    if after == began:
                        raise
        while after < until and (record := await self.next(subject, after)) and record.sequence <= until:
            after = record.sequence
            yield record

    async def subjects(self, wanted: str) -> dict[str, int]:
        """How many messages each holds."""
        found: dict[str, int] = {}
        while True:
            request = {"subjects_filter": wanted, "offset": len(found)}
            info = await self._connection.api(f"STREAM.INFO.{self._stream}", request)
            known = len(found)
            found |= info["state"].get("subjects") or {}
            if len(found) == known or len(found) >= info.get("total", 0):
                return found

    @asynccontextmanager
    async def _turn(self, turns: asyncio.Semaphore) -> AsyncIterator[None]:
        await self._connection.wait_until_up(5)  # first, or in an outage each would wait for all those ahead of it
        try:
            async with asyncio.timeout(_TURN_SECONDS if turns.locked() else None):
                await turns.acquire()
        except TimeoutError:
            raise Unavailable("too many reads are waiting for NATS") from None
        try:
            yield
        finally:
            turns.release()

    async def _get(self, request: dict[str, Json]) -> Record | None:
        """Not a direct get: on a cluster those can be stale."""
        try:
            async with self._turn(self._connection.gets):
                message = (await self._connection.api(f"STREAM.MSG.GET.{self._stream}", request))["message"]
        except ApiError as error:
            if error.number == NO_MESSAGE:
                return None
            raise
        lines = b64decode(message.get("hdrs", "")).decode(errors="replace").split("\r\n")[1:]
        headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines) if name}
        return Record(message["subject"], message["seq"], headers, b64decode(message.get("data", "")))

    async def _scan(self, subject: str, after: int, until: int) -> AsyncGenerator[Record, None]:
        config = {
            "filter_subject": subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": 60 * SECOND,
            "mem_storage": True,
            "num_replicas": 1,
        }
        try:
            created = await create_consumer(self._connection, f"CONSUMER.CREATE.{self._stream}", self._stream, config)
        except ApiError as error:
            if error.number != TOO_MANY_CONSUMERS:
                raise
            return  # `read` then fetches them one by one
        consumer = f"{self._stream}.{created['name']}"
        delivered = 0
        left = created["num_pending"]
        try:
            while after < until and left > 0:
                batch = await self._batch(consumer, min(left, 2_000))
                left = left - len(batch) if batch else 0
                for message in batch:
                    _, sequence, number, _ = delivery_numbers(message)
                    if int(number) != (delivered := delivered + 1):
                        raise Unavailable(f"messages were dropped while reading {subject}")
                    after = int(sequence)
                    if after <= until:
                        yield Record(message.subject, after, message.headers or {}, message.data)
        finally:
            with suppress(Unavailable):
                await self._connection.api(f"CONSUMER.DELETE.{consumer}")

    async def _batch(self, consumer: str, count: int) -> list[Msg]:
        connection = self._connection
        batch: list[Msg] = []
        async with self._turn(connection.scans):
            await connection.until_heard(lambda: pull(connection, consumer, count, 0, _SCAN_BYTES, batch.append))
        return batch

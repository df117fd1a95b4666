"""Write-once payloads, in the layout of a NATS object store.

nats-py's own `put` deletes the chunks when its last acknowledgement is lost, though the object may by then be listed,
and its `get` waits for ever for a missing chunk. Neither will do for what the log refers to.
"""

import hashlib
import time
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from nats.nuid import NUID
from pydantic_core import from_json

from perdure_shared import limits
from perdure_shared.aio.room import Room
from perdure_shared.errors import Declined, StoreFull, Unavailable
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.log import NatsLog
from perdure_shared.ports import Record
from perdure_shared.values.json import Json, digest, dumps

_CHUNK_BYTES = 256 * 1024
_NO_ROOM_SECONDS = 2, 60


def upload_prefix(key: str) -> str:
    """Of the chunks of this aggregate's payloads, so that an erasure finds those that were never listed."""
    return digest(key)[:16]


class _NoRoom(NamedTuple):
    """Each try fills the store for a moment, so what did not fit is tried ever less often."""

    size: int
    pause: float
    until: float


class NatsPayloads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bucket = connection.subjects.stream("PAYLOADS")
        self._stream = NatsLog(connection, f"OBJ_{self._bucket}")
        self._nuid = NUID()
        self._arriving = Room(limits.PAYLOAD_BYTES_IN_FLIGHT)
        self._no_room: _NoRoom | None = None

    async def put(self, name: str, data: bytes) -> None:
        record = await self._listed(name) or await self._upload_if_it_may_fit(name, data)
        listing = from_json(record.data)
        if sum((await self._stream.subjects(self._chunks(listing["nuid"]))).values()) < listing["chunks"]:
            await self._stream.purge(self._listing(name), record.sequence + 1)
            await self._connection.write(self._listing(name), b"")  # or NATS would drop the next listing as a repeat
            raise Unavailable("the upload of a payload took so long that it was cleared away")

    async def _upload_if_it_may_fit(self, name: str, data: bytes) -> Record:
        earlier = self._no_room if self._no_room and len(data) >= self._no_room.size else None
        if earlier is not None and time.monotonic() < earlier.until:
            error = StoreFull(f"JetStream's storage is full: a payload of {len(data):,} bytes does not fit")
            self._connection.writes.found_no_room(self._listing(name), error)
            raise error
        try:
            record = await self._upload(name, data)
        except StoreFull:
            shortest, longest = _NO_ROOM_SECONDS
            pause = shortest if earlier is None else min(2 * earlier.pause, longest)
            self._no_room = _NoRoom(len(data) if earlier is None else earlier.size, pause, time.monotonic() + pause)
            raise
        if earlier is not None:
            self._no_room = None
        return record

    async def _upload(self, name: str, data: bytes) -> Record:
        """Its chunks are removed again, unless they are listed or may be."""
        nuid = upload_prefix(name.rpartition("/")[0]) + self._nuid.next().decode()
        size = min(_CHUNK_BYTES, self._connection.nats.max_payload)
        starts = range(0, len(data), size)
        may_be_listed = False
        listing = {
            "name": name,
            "bucket": self._bucket,
            "nuid": nuid,
            "size": len(data),
            "chunks": len(starts),
            "digest": f"SHA-256={urlsafe_b64encode(hashlib.sha256(data).digest()).decode()}",
        }
        try:
            for start in starts:
                await self._connection.write(self._chunks(nuid), data[start : start + size])
            while (record := await self._listed(name)) is None:
                stray = await self._stream.last(self._listing(name))
                may_be_listed = True
                try:
                    await self._stream.append(self._listing(name), stray.sequence if stray else 0, dumps(listing), {})
                except Declined:
                    may_be_listed = False
                    raise
            may_be_listed = from_json(record.data)["nuid"] == nuid
            return record
        finally:
            if not may_be_listed:
                with suppress(Unavailable):  # then the notifier will: see leftovers.py
                    await self.remove_chunks(nuid)

    async def get(self, name: str) -> bytes | None:
        record = await self._listed(name)
        if record is None or (listing := from_json(record.data)).get("deleted"):
            return None
        async with self._arriving.taken(listing["size"]):
            chunks = self._stream.read(self._chunks(listing["nuid"]), 0, record.sequence, listing["chunks"])
            return b"".join([chunk.data async for chunk in chunks])

    async def unlisted(self) -> dict[str, int]:
        """The uploads that are under way or were cut off, each with its count of chunks."""
        counts = await self._stream.subjects(self._chunks("*"))
        uploads = {subject.rpartition(".")[2]: count for subject, count in counts.items()}
        if uploads:
            async for listing in self._listings():
                uploads.pop(listing.get("nuid", ""), None)
        return uploads

    async def remove_chunks(self, nuid: str) -> None:
        await self._stream.purge(self._chunks(nuid))

    async def _listed(self, name: str) -> Record | None:
        """As in the log, what has no headers is a stray."""
        record = await self._stream.next(self._listing(name), 0)
        while record is not None and not record.headers:
            record = await self._stream.next(self._listing(name), record.sequence)
        return record

    async def names(self) -> AsyncIterator[str]:
        async for listing in self._listings():
            yield listing["name"]

    async def _listings(self) -> AsyncIterator[dict[str, Json]]:
        end = await self._stream.end()
        async for record in self._stream.read(f"$O.{self._bucket}.M.>", 0, end, end):
            if record.headers:
                yield from_json(record.data)

    async def delete(self, name: str) -> None:
        """The listing last, so that a delete that was cut off is found again."""
        if (record := await self._listed(name)) is not None:
            await self.remove_chunks(from_json(record.data)["nuid"])
            await self._stream.purge(self._listing(name))

    def _chunks(self, nuid: str) -> str:
        return f"$O.{self._bucket}.C.{nuid}"

    def _listing(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{urlsafe_b64encode(name.encode()).decode()}"

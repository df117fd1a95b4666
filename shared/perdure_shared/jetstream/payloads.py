"""Write-once payloads, in the layout of a NATS object store.

nats-py's own `put` deletes the chunks when its last acknowledgement is lost, though the object may by then be listed,
and its `get` waits for ever for a missing chunk. Neither will do for what the log refers to.
"""

import hashlib
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator

from nats.nuid import NUID
from pydantic_core import from_json

from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.log import NatsLog
from perdure_shared.ports import Record
from perdure_shared.values.json import dumps

_CHUNK_BYTES = 256 * 1024


class NatsPayloads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bucket = connection.subjects.stream("PAYLOADS")
        self._stream = NatsLog(connection, f"OBJ_{self._bucket}")
        self._nuid = NUID()

    async def put(self, name: str, data: bytes) -> None:
        if await self._listed(name):
            return
        nuid = self._nuid.next().decode()
        size = min(_CHUNK_BYTES, self._connection.nats.max_payload)
        starts = range(0, len(data), size)
        for start in starts:
            await self._connection.call(f"$O.{self._bucket}.C.{nuid}", data[start : start + size])
        listing = {
            "name": name,
            "bucket": self._bucket,
            "nuid": nuid,
            "size": len(data),
            "chunks": len(starts),
            "digest": f"SHA-256={urlsafe_b64encode(hashlib.sha256(data).digest()).decode()}",
        }
        while not await self._listed(name):
            stray = await self._stream.last(self._listing(name))
            await self._stream.append(self._listing(name), stray.sequence if stray else 0, dumps(listing), {})

    async def get(self, name: str) -> bytes | None:
        record = await self._listed(name)
        if record is None or (listing := from_json(record.data)).get("deleted"):
            return None
        chunks = self._stream.read(f"$O.{self._bucket}.C.{listing['nuid']}", 0, record.sequence, listing["chunks"])
        return b"".join([chunk.data async for chunk in chunks])

    async def _listed(self, name: str) -> Record | None:
        """As in the log, what has no headers is a stray."""
        record = await self._stream.next(self._listing(name), 0)
        while record is not None and not record.headers:
            record = await self._stream.next(self._listing(name), record.sequence)
        return record

    async def names(self) -> AsyncIterator[str]:
        end = await self._stream.end()
        async for record in self._stream.read(f"$O.{self._bucket}.M.>", 0, end, end):
            if record.headers:
                yield from_json(record.data)["name"]

    async def delete(self, name: str) -> None:
        """The listing last, so that a delete that was cut off is found again."""
        if (record := await self._listed(name)) is not None:
            await self._stream.purge(f"$O.{self._bucket}.C.{from_json(record.data)['nuid']}")
            await self._stream.purge(self._listing(name))

    def _listing(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{urlsafe_b64encode(name.encode()).decode()}"

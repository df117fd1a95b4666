"""A turn as it happens: chunks, batched into a stream that keeps them briefly, apart from the log.

A cursor is `sequence.index.lease`. The lease lets a reader pass over what a fenced holder still sends. The stream is
not synced, so after a crash of NATS it may use a sequence again. The index, which counts the holder's chunks, then says
where to go on.
"""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Literal, TypedDict, Unpack

from pydantic_core import from_json

from perdure_shared.aio.tasks import wait_for_event
from perdure_shared.domain.address import Address
from perdure_shared.errors import StoreFull, Unavailable
from perdure_shared.ports import Message
from perdure_shared.values.json import Json, digest, dumps
from perdure_shared.wire.commands import SubmissionState
from perdure_shared.world import World

_BATCH_SECONDS = 0.05
_BATCH_BYTES = 128 * 1024
_TEXT_CHARACTERS = 16 * 1024
_BUFFERED_CHUNKS = 4_096
_READ_BYTES = 256 * 1024


ChunkType = Literal["text", "thinking", "tool_call", "tool_result", "discard", "status"]


class ChunkFields(TypedDict, total=False):
    """Those of `Chunk` that a writer gives."""

    step: int
    text: str
    name: str
    call_id: str
    input: Json
    is_error: bool
    status: SubmissionState


class Chunks:
    def __init__(self, world: World) -> None:
        self.world = world
        self._readers: dict[str, list[asyncio.Event]] = {}

    def subject(self, address: Address, submission_id: str) -> str:
        return self.world.subjects.chunks(f"{address.key}.{digest(submission_id)}")

    def hear(self, message: Message) -> None:
        self.wake(message.data.decode(errors="replace"))

    def wake(self, subject: str) -> None:
        for reader in self._readers.get(subject, ()):
            reader.set()

    @contextmanager
    def watching(self, subject: str, reader: asyncio.Event) -> Iterator[None]:
        self._readers.setdefault(subject, []).append(reader)
        try:
            yield
        finally:
            self._readers[subject].remove(reader)
            if not self._readers[subject]:
                del self._readers[subject]

    async def read(self, subject: str, cursor: str | None) -> list[dict[str, Json]]:
        sequence, index, lease = map(int, (cursor or "0.0.0").split("."))
        if (found := await self._read_from(subject, sequence, index, lease)) is None:
            found = await self._read_from(subject, 0, index, lease)
        return found or []

    async def _read_from(self, subject: str, sequence: int, index: int, lease: int) -> list[dict[str, Json]] | None:
        """None if the batch that the reader got to is no longer at that sequence."""
        found: list[dict[str, Json]] = []
        size = 0
        newest = lease
        has_place = sequence == 0
        async with aclosing(self.world.chunks.read(subject, max(sequence - 1, 0), 2**62, 0)) as records:
            async for record in records:
                batch: Json = from_json(record.data) if record.headers else {"lease": -1, "chunks": []}
                earlier = batch.get("earlier", 0)  # release 0.1 counted within each batch
                may_be_seen = (record.sequence == sequence) if sequence else ("earlier" in batch)
                is_counted = may_be_seen and batch["lease"] == lease  # by the cursor's index
                has_index = earlier < index <= earlier + len(batch["chunks"])
                has_place = has_place or (is_counted and has_index)
                if not has_place:
                    return None
                if batch["lease"] >= newest:
                    newest = batch["lease"]
                    seen = index if is_counted else 0
                    for position, chunk in enumerate(batch["chunks"], earlier + 1):
                        if position > seen:
                            found.append(chunk | {"cursor": f"{record.sequence}.{position}.{newest}"})
                if found:
                    size += len(record.data)
                if size > _READ_BYTES:
                    break
        return found if has_place else None


class ChunkWriter:
    def __init__(self, chunks: Chunks, subject: str, lease: int) -> None:
        self._chunks = chunks
        self._subject = subject
        self._lease = lease
        self._buffer: list[dict[str, Json]] = []
        self._sent = 0
        self._sender: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._has_text = False  # since the last flush

    def write(self, type: ChunkType, **fields: Unpack[ChunkFields]) -> None:
        self._has_text = self._has_text or type in ("text", "thinking", "discard")
        if len(self._buffer) < _BUFFERED_CHUNKS:
            self._buffer.append({"type": type, **fields})
        if not self.has_unsent:
            self._sender = asyncio.create_task(self._send_all())

    def write_text(self, type: Literal["text", "thinking"], step: int, text: str) -> None:
        text = text.encode(errors="replace").decode()
        last = self._buffer[-1] if self._buffer else {}
        if last.get("type") == type and last["step"] == step:
            text = self._buffer.pop()["text"] + text
        for start in range(0, len(text), _TEXT_CHARACTERS):
            self.write(type, step=step, text=text[start : start + _TEXT_CHARACTERS])

    @property
    def has_unsent(self) -> bool:
        return self._sender is not None and not self._sender.done()

    async def flush(self) -> None:
        """Before a commit that a reader may take as the end of what was written."""
        self._has_text = False
        if self._sender is not None and not self._sender.done():
            self._hurry.set()
            await asyncio.wait([self._sender])  # which `close` may cancel

    async def flush_text(self) -> None:
        """Before a reply is recorded, as nobody would write its words again. Other chunks can wait for their batch."""
        if self._has_text:
            await self.flush()

    def close(self) -> None:
        if self._sender is not None:
            self._sender.cancel()

    async def _send_all(self) -> None:
        while self._buffer:
            await wait_for_event(self._hurry, _BATCH_SECONDS)
            parts, size = [], 0
            while self._buffer and size < _BATCH_BYTES:
                parts.append(dumps(self._buffer.pop(0)))
                size += len(parts[-1])
            earlier = self._sent
            self._sent = self._sent + len(parts)
            await self._send(b'{"lease":%d,"earlier":%d,"chunks":[%b]}' % (self._lease, earlier, b",".join(parts)))
        self._hurry.clear()

    async def _send(self, batch: bytes) -> None:
        world = self._chunks.world
        headers = {"Nats-Msg-Id": world.entropy.new_id()}
        for _ in range(3):  # the turn matters more than its stream
            try:
                await world.bus.store(self._subject, batch, headers)
            except StoreFull:
                return
            except Unavailable:
                await asyncio.sleep(0.25)
            else:
                self._chunks.wake(self._subject)
                return await world.bus.publish(world.subjects.chunked(), self._subject.encode())

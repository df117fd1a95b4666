"""A conditional append whose outcome is always known, on a stream whose answers can be lost or misleading."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress

from perdure_shared.errors import Declined, Unavailable
from perdure_shared.ports import Headers, Record


class Appending(ABC):
    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @abstractmethod
    async def offer(self, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        """One try. None if the slot is contested, which may be by an earlier try of our own."""

    @abstractmethod
    async def last(self, subject: str) -> Record | None: ...

    @abstractmethod
    async def next(self, subject: str, after: int) -> Record | None: ...

    async def append(self, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        unanswered, pause = False, 0.01
        while not self.closed:
            try:
                if (sequence := await self.offer(subject, after, data, headers)) is not None:
                    return sequence
            except Declined:
                if not unanswered:
                    raise
            except Unavailable:
                unanswered = True  # it may have been stored, or may yet be
            with suppress(Unavailable):
                if slot := await self.next(subject, after):
                    return slot.sequence if slot.data == data else None
                tail = await self.last(subject)
                if (tail.sequence if tail else 0) < after:  # the store lost what we had read
                    return None
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)
        raise Unavailable("the connection to NATS is closed")

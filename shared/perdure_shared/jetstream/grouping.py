"""Group commit. One nats-server syncs each message in turn, but an atomic batch of any length in four syncs.

A write goes out at once while the stream keeps up. Once it falls behind, those that wait go together. A batch fails
whole, so whatever the server has against one is left to each write to find out for itself.
"""

import asyncio
import math
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass

from perdure_shared import limits
from perdure_shared.errors import Declined, NoResponders, PerdureError, Refusal, Unavailable
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.ports import Headers

_ALONE_AT_ONCE = 2
_WORTH_A_BATCH = 5  # writes; fewer are quicker one by one
_BATCH_WRITES = 250
_BATCH_BYTES = limits.MIB // 2
_GATHERING_TURNS = 64  # of the event loop
_WARY_SECONDS = 5
_OFF_SECONDS = 30
_BATCHES_ARE_OFF = 10174


@dataclass
class Write:
    subject: str
    data: bytes
    headers: Headers
    turn: asyncio.Future[int | None]  # its sequence, or None if it is to go alone


class Grouping:
    """The writes of one connection to one stream. They are sent in the order in which they came."""

    def __init__(self, connection: Connection, would_fail: Callable[[Write], Awaitable[bool]] | None = None) -> None:
        self._connection = connection
        self._would_fail = would_fail
        self._waiting: deque[Write] = deque()  # no more than there are callers
        self._sender: asyncio.Task[None] | None = None
        self._alone = 0
        self._none_alone = asyncio.Event()
        self._none_alone.set()
        self._off_until = self._wary_until = -math.inf

    async def write(self, subject: str, data: bytes, headers: Headers) -> int | None:
        """Its sequence, or None if the server took it for a duplicate."""
        if self._sender is not None or (self._alone >= _ALONE_AT_ONCE and self._may_batch()):
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append(Write(subject, data, headers, turn))
            if self._sender is None:
                self._sender = asyncio.create_task(self._send_all(), context=Context())
            if (sequence := await turn) is not None:
                return int(sequence)
        self._alone += 1
        self._none_alone.clear()
        try:
            ack = await self._connection.write(subject, data, headers)
        finally:
            self._alone -= 1
            if self._alone == 0:
                self._none_alone.set()
        return None if ack.get("duplicate") else int(ack["seq"])

    def _may_batch(self) -> bool:
        return time.monotonic() >= self._off_until and self._connection.is_up and self._connection.merges_syncs

    async def _send_all(self) -> None:
        group: list[Write] = []
        try:
            while await self._gather():
                group = self._next_group()
                await self._send(group)
                _let_go(group)
        except PerdureError as error:  # it would be the same for those behind, after each had waited in turn
            for write in (*group, *self._waiting):
                if not write.turn.done():
                    write.turn.set_exception(Unavailable(error.message))
        finally:
            _let_go([*group, *self._waiting])
            self._waiting.clear()
            self._sender = None

    async def _gather(self) -> bool:
        """Whoever was just answered may be about to write again, and would otherwise miss the next batch."""
        await asyncio.sleep(0)  # those that were let go are now counted
        if self._may_batch():
            await self._none_alone.wait()
            for _ in range(_GATHERING_TURNS):
                await asyncio.sleep(0)
        return bool(self._waiting)

    def _next_group(self) -> list[Write]:
        group: list[Write] = []
        size = 0
        while self._waiting and len(group) < _BATCH_WRITES:
            size += len(self._waiting[0].data)
            if group and size > _BATCH_BYTES:
                break
            group.append(self._waiting.popleft())
        return group

    async def _send(self, group: list[Write]) -> None:
        """As a batch, if it can. After a conflict it leaves out what would fail, and goes on doing so for a while."""
        is_wary = time.monotonic() < self._wary_until
        if not is_wary and self._is_worth_a_batch(group) and await self._try_batch(group):
            return
        if self._is_worth_a_batch(group) and await self._leave_out_failing(group):
            await self._try_batch(group)

    def _is_worth_a_batch(self, group: list[Write]) -> bool:
        return len(group) >= _WORTH_A_BATCH and self._may_batch()

    async def _leave_out_failing(self, group: list[Write]) -> bool:
        """False if there is no telling which they are."""
        if self._would_fail is None:
            return False
        verdicts = await asyncio.gather(*map(self._would_fail, group))
        if failing := [write for write, fails in zip(group, verdicts, strict=True) if fails]:
            self._wary_until = time.monotonic() + _WARY_SECONDS
            _let_go(failing)
        return True

    async def _try_batch(self, group: list[Write]) -> bool:
        """Of the writes that still wait. After `Unavailable` it may or may not be stored."""
        batch = [write for write in group if not write.turn.done()]
        if len(batch) < _WORTH_A_BATCH:
            return False
        connection = self._connection
        name = secrets.token_hex(8)

        def headers(number: int) -> dict[str, str]:
            return {**batch[number - 1].headers, "Nats-Batch-Id": name, "Nats-Batch-Sequence": str(number)}

        try:
            for number, write in enumerate(batch[:-1], 1):
                await connection.send(write.subject, write.data, headers(number))
            last = batch[-1]
            ack = await connection.write(last.subject, last.data, headers(len(batch)) | {"Nats-Batch-Commit": "1"})
        except (Declined, NoResponders, Refusal) as error:
            if isinstance(error, ApiError) and error.number == _BATCHES_ARE_OFF:
                self._off_until = time.monotonic() + _OFF_SECONDS
            return False
        if ack.get("count") != len(batch):  # an older server has the stream, and took them one by one
            self._off_until = math.inf
            raise Unavailable("NATS did not say which writes of a batch it stored")
        for sequence, write in enumerate(batch, ack["seq"] - len(batch) + 1):
            if not write.turn.done():
                write.turn.set_result(sequence)
        return True


def _let_go(writes: list[Write]) -> None:
    for write in writes:
        if not write.turn.done():
            write.turn.set_result(None)

"""However many aggregates are asked for at once, only a few of any size are half in memory."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from perdure_shared import limits

_MIDDLING_AT_ONCE = 32
_LARGE_AT_ONCE = 2

_is_loading = ContextVar("is_loading", default=False)


class Load:
    """One reading of the log. It needs a turn for each size that it grows past."""

    def __init__(self, weight: int, sizes: list[tuple[int, asyncio.Semaphore]]) -> None:
        self._began_at = weight
        self._sizes = sizes
        self._turns: list[asyncio.Semaphore] = []

    async def grow_to(self, weight: int) -> None:
        for size, turns in self._sizes[len(self._turns) :]:
            if weight - self._began_at < size:
                return
            await turns.acquire()
            self._turns.append(turns)

    def end(self) -> None:
        for turns in self._turns:
            turns.release()


class Loads:
    def __init__(self) -> None:
        self._sizes = [
            (limits.SMALL_BYTES, asyncio.Semaphore(_MIDDLING_AT_ONCE)),
            (limits.LARGE_BYTES, asyncio.Semaphore(_LARGE_AT_ONCE)),
        ]

    @contextmanager
    def begin(self, weight: int) -> Iterator[Load]:
        """A recall within a load takes no turns, or loads that hold them all could wait for each other."""
        load = Load(weight, [] if _is_loading.get() else self._sizes)
        token = _is_loading.set(True)
        try:
            yield load
        finally:
            load.end()
            with suppress(ValueError):  # the garbage collector closes a task from any context
                _is_loading.reset(token)

"""Tasks and futures that a set holds in the same order on every replay.

`asyncio.wait` returns sets, and a set is ordered by hashes, which are normally addresses in memory. Code that starts a
step for each task in `done` would then match other tasks to the recorded steps each time. So here a hash is given by
the loop, from the place in the workflow where the task was made.
"""

import asyncio
from typing import Any


class OrderedFuture(asyncio.Future[Any]):
    def __init__(self, number: int, loop: asyncio.AbstractEventLoop) -> None:
        self._number = number
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class OrderedTask(asyncio.Task[Any]):
    def __init__(self, number: int, coro: Any, **options: Any) -> None:
        self._number = number  # first: a task puts itself into a set as it is made
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self._number


def _hash_of_gathering(future: Any) -> int:
    first = next(iter(getattr(future, "_children", ())), None)
    return hash(first) if isinstance(first, OrderedTask | OrderedFuture) else object.__hash__(future)


# `asyncio.gather` makes its future without asking the loop. Outside workflows its hash stays as it was.
asyncio.tasks._GatheringFuture.__hash__ = _hash_of_gathering  # type: ignore[attr-defined]

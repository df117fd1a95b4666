"""What asyncio hands to workflow code comes in the same order on every replay.

`asyncio.wait` returns sets, and a set is ordered by hashes, which are normally addresses in memory. Code that starts a
step for each task in `done` would then match other tasks to the recorded steps each time. So in a workflow those sets
go by age, which no deploy changes. For all other sets, such as the one inside `as_completed`, the loop gives each task
its hash, from the point in the history where it was made.

asyncio has no hook for either, so two of its private names are replaced. Outside workflows they do as before.
"""

import asyncio
import math
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, NamedTuple


class Birth(NamedTuple):
    rank: int  # among all that its loop has made
    hash: int


class OrderedFuture(asyncio.Future[Any]):
    def __init__(self, birth: Birth, loop: asyncio.AbstractEventLoop) -> None:
        self.birth = birth
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self.birth.hash


class OrderedTask(asyncio.Task[Any]):
    def __init__(self, birth: Birth, coro: Any, **options: Any) -> None:
        self.birth = birth  # first: a task puts itself into a set as it is made
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self.birth.hash


class OldestFirst(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_rank_of))

    def pop(self) -> Any:
        if not self:
            return super().pop()
        self.remove(oldest := min(super().__iter__(), key=_rank_of))
        return oldest


def _birth_of(future: Any) -> Birth | None:
    """`gather` makes its future without asking the loop, so its first child stands for it."""
    while isinstance(future, _Gathering) and getattr(future, "_children", None):
        future = future._children[0]
    return future.birth if isinstance(future, OrderedTask | OrderedFuture) else None


def _rank_of(future: Any) -> float:
    birth = _birth_of(future)
    return math.inf if birth is None else birth.rank


def _hash_of_gathering(future: Any) -> int:
    birth = _birth_of(future)
    return object.__hash__(future) if birth is None else birth.hash


def _wait(futures: Iterable[Any], *rest: Any) -> Awaitable[Any]:
    waiting: Awaitable[Any] = _plain_wait(futures, *rest)
    return waiting if _birth_of(asyncio.current_task()) is None else _oldest_first(waiting)


async def _oldest_first(waiting: Awaitable[Any]) -> tuple[OldestFirst, OldestFirst]:
    done, pending = await waiting
    return OldestFirst(done), OldestFirst(pending)


_tasks: Any = asyncio.tasks
_Gathering = _tasks._GatheringFuture
_Gathering.__hash__ = _hash_of_gathering
_plain_wait, _tasks._wait = _tasks._wait, _wait

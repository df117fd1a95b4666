"""A log as the audit reads it, from a file or from NATS: its records in order, each after its payloads."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from perdure_shared.errors import Unreadable
from perdure_shared.ports import Headers
from perdure_shared.store import commits
from perdure_shared.values.json import Json
from perdure_shared.world import World

Progress = Callable[[int, int], None]  # how far, of how much


@dataclass(frozen=True)
class Cut:
    """The log up to sequence `end`. With a `filter`, only some of its aggregates."""

    namespace: str
    at: datetime
    end: int
    filter: dict[str, Json] | None = None


class Stored(NamedTuple):
    """`headers` is None if the source keeps none, as they follow from the commit."""

    sequence: int
    key: str
    data: bytes
    headers: Headers | None = None
    line: int | None = None

    @property
    def is_stray(self) -> bool:
        return self.headers is not None and commits.VERSION_HEADER not in self.headers

    @property
    def place(self) -> str:
        in_the_log = f"sequence {self.sequence}, {self.key[:300]}"
        return f"line {self.line}, {in_the_log}" if self.line else in_the_log


class Payload(NamedTuple):
    name: str
    data: bytes


class Source(Protocol):
    @property
    def cut(self) -> Cut: ...

    def items(self) -> AsyncIterator[Stored | Payload]: ...


def payload_names(stored: Stored) -> list[str]:
    if b'"stored":{"sha256"' in stored.data:
        with suppress(Unreadable, KeyError, TypeError):
            stubs = [event["stored"] for event in commits.decode(stored.data).events if "stored" in event]
            return [commits.payload_name(stored.key, stub["sha256"]) for stub in stubs]
    return []


class Live:
    """A commit follows all that it refers to, so everything up to one sequence is consistent while services run."""

    def __init__(self, world: World, cut: Cut, only: str | None, progress: Progress | None) -> None:
        self.cut = cut
        self._world = world
        self._only = only
        self._progress = progress

    @classmethod
    async def of(cls, world: World, progress: Progress | None = None, only: str | None = None) -> "Live":
        cut = Cut(world.settings.namespace, world.clock.now(), await world.log.end(), {"only": only} if only else None)
        return cls(world, cut, only, progress)

    async def items(self) -> AsyncIterator[Stored | Payload]:
        world, end = self._world, self.cut.end
        prefix = len(world.subjects.log(""))
        async with aclosing(world.log.read(world.subjects.log(self._only or ">"), 0, end, end)) as records:
            async for record in records:
                stored = Stored(record.sequence, record.subject[prefix:], record.data, record.headers)
                for name in payload_names(stored):
                    if (data := await world.payloads.get(name)) is not None:
                        yield Payload(name, data)
                if self._progress is not None and record.sequence % 1_000 == 0:
                    self._progress(record.sequence, end)
                yield stored

"""An aggregate that lives long forgets what is over, and keeps only eight bytes for each name that it has forgotten.

So it never mistakes an old name for a new one. Looking one up raises `Forgotten`, and the repository then reads the log
again, puts back what belongs to that name, and repeats the look.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Container, Hashable, Iterable
from itertools import islice
from typing import Any, TypeVar

from perdure_shared import limits

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Forgotten(Exception):
    def __init__(self, name: Hashable) -> None:
        super().__init__(f"{name!r:.200} is only in the log")
        self.name = name


class Fingerprints:
    """A set of names by their 64-bit hashes, in sorted arrays."""

    def __init__(self) -> None:
        self._buckets: dict[int, array[int]] = {}  # many, so that an insert moves little

    def __contains__(self, name: object) -> bool:
        fingerprint = hash(name)
        bucket, place = self._find(fingerprint)
        return place < len(bucket) and bucket[place] == fingerprint

    def add(self, name: Hashable) -> None:
        if name not in self:
            fingerprint = hash(name)
            bucket, place = self._find(fingerprint)
            bucket.insert(place, fingerprint)
            self._buckets[fingerprint % 16] = bucket

    def update(self, names: Iterable[Hashable]) -> None:
        for name in names:
            self.add(name)

    def _find(self, fingerprint: int) -> tuple["array[int]", int]:
        bucket = self._buckets.get(fingerprint % 16) or array("q")
        return bucket, bisect_left(bucket, fingerprint)


class Table(dict[K, V]):
    """Going through it gives only what it has in memory."""

    _forgotten: Fingerprints | None = None

    def __missing__(self, name: K) -> V:
        self.check(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        self.check(name)
        return super().__contains__(name)

    def get(self, name: K, default: Any = None) -> V | None:  # type: ignore[override]
        self.check(name)
        return super().get(name, default)

    def ever_had(self, name: K) -> bool:
        return super().__contains__(name) or (self._forgotten is not None and name in self._forgotten)

    def check(self, name: Any) -> None:
        if self._forgotten is not None and not super().__contains__(name) and name in self._forgotten:
            raise Forgotten(name)

    def forget(self, name: K) -> None:
        if super().__contains__(name):
            del self[name]
            self._forgotten = self._forgotten or Fingerprints()
            self._forgotten.add(name)

    def forget_oldest(self, keep: Container[object], is_over: Callable[[V], bool] = lambda _: True) -> None:
        if len(self) >= 2 * limits.RECEIPTS_IN_MEMORY:
            for name, value in list(islice(self.items(), len(self) - limits.RECEIPTS_IN_MEMORY)):
                if name not in keep and is_over(value):
                    self.forget(name)

    def fill_from(self, other: "Table[K, V]") -> None:
        for name, value in other.items():
            self.setdefault(name, value)

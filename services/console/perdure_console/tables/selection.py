"""A query that is put together from filters, and the pages of what it finds. Users' text is only ever a parameter."""

import math
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Generic, Self, TypeVar

from perdure_shared.values.json import Json

T = TypeVar("T")
U = TypeVar("U")

_SEARCH_TERMS = 8


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    total: int
    number: int  # from 1
    size: int
    offset: int | None = None  # if it begins at some item, and not where its number says

    @classmethod
    def of(cls, items: Sequence[T], number: int, size: int) -> Self:
        number = _within(number, len(items), size)
        return cls(items[(number - 1) * size : number * size], len(items), number, size)

    @property
    def skipped(self) -> int:
        return (self.number - 1) * self.size if self.offset is None else self.offset

    @property
    def last(self) -> int:
        return self.number + max(0, math.ceil((self.total - self.skipped) / self.size) - 1)

    def showing(self, items: Sequence[U]) -> "Page[U]":
        return replace(self, items=items)  # type: ignore[arg-type, return-value]


def _within(number: int, total: int, size: int) -> int:
    """A page past the end is the last, as a list may shrink under its reader."""
    return max(1, min(number, math.ceil(total / size)))


def terms_of(search: str) -> list[str]:
    return search.casefold().split()[:_SEARCH_TERMS]


class Selection:
    def __init__(self, source: str, *values: Json) -> None:
        self._source = source
        self._conditions = ["1"]
        self._values = list(values)

    def where(self, condition: str, *values: Json) -> Self:
        self._conditions.append(f"({condition})")
        self._values += values
        return self

    def equal(self, **columns: Json) -> Self:
        """Those that are not given are left open."""
        for column, value in columns.items():
            if value not in (None, ""):
                self.where(f"{column} = ?", value)
        return self

    def between(self, column: str, since: datetime | None, until: datetime | None) -> Self:
        if since is not None:
            self.where(f"{column} >= ?", since.timestamp())
        if until is not None:
            self.where(f"{column} < ?", until.timestamp())
        return self

    def matching(self, search: str, found_by: str = "instr(words, ?)") -> Self:
        """Every word of the search, in any order."""
        for term in terms_of(search):
            self.where(found_by, *[term] * found_by.count("?"))
        return self

    def count(self, db: sqlite3.Connection) -> int:
        return int(db.execute(f"SELECT count(*) {self._from}", self._values).fetchone()[0])

    def rows(
        self, db: sqlite3.Connection, order: str, most: int = -1, skipped: int = 0, columns: str = "*"
    ) -> sqlite3.Cursor:
        sql = f"SELECT {columns} {self._from} ORDER BY {order} LIMIT ? OFFSET ?"
        return db.execute(sql, [*self._values, most, skipped])

    def first(self, db: sqlite3.Connection, order: str = "1") -> sqlite3.Row | None:
        return next(self.rows(db, order, 1), None)

    def page(self, db: sqlite3.Connection, order: str, number: int, size: int, columns: str = "*") -> Page[sqlite3.Row]:
        """It counts only if the page does not show where the list ends, so a search that finds little scans once."""
        found = self.rows(db, order, size, (number - 1) * size, columns).fetchall()
        if len(found) < size and (found or number == 1):
            return Page(found, (number - 1) * size + len(found), number, size)
        total = self.count(db)
        if found:
            return Page(found, total, number, size)
        return self.page(db, order, _within(number, total, size), size, columns)

    def page_from(self, db: sqlite3.Connection, rank: str, start: int, size: int, columns: str) -> Page[sqlite3.Row]:
        """Of those whose `rank` is at least `start`. It stays put, whatever comes or goes before it."""
        counting = f"SELECT count(*), total({rank} < ?) {self._from}"
        total, before = db.execute(counting, [start, *self._values]).fetchone()
        skipped = int(before)
        found = self.rows(db, rank, size, skipped, columns).fetchall()
        return Page(found, total, 1 + math.ceil(skipped / size), size, skipped)

    @property
    def _from(self) -> str:
        return f"FROM {self._source} WHERE {' AND '.join(self._conditions)}"

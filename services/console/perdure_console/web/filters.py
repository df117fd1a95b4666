"""What every list takes: words to search for, a span of time, and the number of a page."""

import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import Depends, Query

from perdure_console.tables.selection import Page, Selection
from perdure_console.web.forms import zone_of
from perdure_shared.errors import Refusal

ROWS = 50

Count = Annotated[int | None, Query(ge=1, lt=2**63)]

_LENGTHS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(days=7)}


@dataclass
class Filters:
    q: Annotated[str, Query(max_length=1_000)] = ""
    page: Annotated[int, Query(ge=1, le=10**9)] = 1
    period: Literal["", "hour", "today", "day", "week"] = ""
    since: str = ""
    until: str = ""
    zone: str = ""

    def in_time(self, selection: Selection, column: str, now: datetime) -> Selection:
        since = now - _LENGTHS[self.period] if self.period in _LENGTHS else None
        if self.period == "today":
            since = now.astimezone(zone_of(self.zone)).replace(hour=0, minute=0, second=0, microsecond=0)
        return selection.between(column, since, None).between(column, self._time(self.since), self._time(self.until))

    def page_of(
        self, db: sqlite3.Connection, selection: Selection, order: str, size: int = ROWS, columns: str = "*"
    ) -> Page[sqlite3.Row]:
        return selection.page(db, order, self.page, size, columns)

    def _time(self, text: str) -> datetime | None:
        if not text:
            return None
        try:
            time = datetime.fromisoformat(text)
            return time.replace(tzinfo=time.tzinfo or zone_of(self.zone)).astimezone(UTC)
        except (ValueError, OverflowError):
            raise Refusal("invalid", f"{text!r:.80} is not a date and time, such as 2026-03-31T09:30") from None


Filtering = Annotated[Filters, Depends()]

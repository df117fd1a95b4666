"""By the minute: what ended, what failed, and the tokens that were used."""

import math
import sqlite3
from datetime import UTC, datetime

from perdure_shared.domain.address import Address
from perdure_shared.events.conversations import ModelCall
from perdure_shared.events.event import Ended, Event
from perdure_shared.values.json import Json

SCHEMA = """
CREATE TABLE activity (
    minute INTEGER, tenant TEXT, ended INTEGER, failed INTEGER, tokens INTEGER, PRIMARY KEY (minute, tenant)
) WITHOUT ROWID;
"""
TOPICS = frozenset({"completed", "errored", "cancelled", "aborted", "skipped", "replied", "model_failed", "compacted"})

_BUCKETS = 30
_ADD = """
INSERT INTO activity VALUES (?, ?, ?, ?, ?) ON CONFLICT (minute, tenant) DO UPDATE
SET ended = ended + excluded.ended, failed = failed + excluded.failed, tokens = tokens + excluded.tokens
"""
_SUMS = """
SELECT minute / :width, sum(ended), sum(failed), sum(tokens) FROM activity
WHERE minute >= :first AND (:tenant IS NULL OR tenant = :tenant) GROUP BY 1
"""


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    place = event.timestamp.timestamp() // 60, address.tenant or ""
    if isinstance(event, ModelCall) and (usage := getattr(event, "usage", None)):
        db.execute(_ADD, (*place, 0, 0, usage.total_tokens))
    elif isinstance(event, Ended) and not _is_part_of_another(address, event):
        db.execute(_ADD, (*place, 1, event.TOPIC == "errored", 0))


def _is_part_of_another(address: Address, event: Ended) -> bool:
    """A prompt or a sub-agent's turn. If its failure matters, whatever asked for it fails too."""
    return address.kind == "agent" and event.reply_to is not None and event.reply_to.kind != "schedule"


def over_time(db: sqlite3.Connection, now: datetime, hours: int, tenant: str | None) -> list[dict[str, Json]]:
    """In `_BUCKETS` equal spans, of which the last is not over yet."""
    width = math.ceil(hours * 60 / _BUCKETS)  # minutes
    first = int(now.timestamp()) // 60 // width - _BUCKETS + 1
    sums = db.execute(_SUMS, {"width": width, "first": first * width, "tenant": tenant})
    found = {bucket: counts for bucket, *counts in sums}
    spans: list[dict[str, Json]] = []
    for bucket in range(first, first + _BUCKETS):
        ended, failed, tokens = found.get(bucket, (0, 0, 0))
        at = datetime.fromtimestamp(bucket * width * 60, UTC)
        spans.append({"at": at, "ended": ended, "failed": failed, "tokens": tokens})
    return spans

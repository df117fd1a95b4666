"""Limits: who has a place, and who waits."""

import sqlite3
from datetime import UTC, datetime

from perdure_console.tables.rows import words
from perdure_console.tables.selection import Selection
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.events import limiters as events
from perdure_shared.events.event import Event
from perdure_shared.usercode.limit import name_and_key
from perdure_shared.wire.replies import LimitStatus

SCHEMA = """
CREATE TABLE limits (
    key TEXT PRIMARY KEY, tenant TEXT, has_key INTEGER, at_once INTEGER, count INTEGER, seconds REAL, held_until REAL,
    words TEXT
) WITHOUT ROWID;
CREATE INDEX limits_without_keys ON limits (tenant) WHERE NOT has_key;
CREATE TABLE tickets (
    key TEXT, ticket TEXT, tenant TEXT, since REAL, has_place INTEGER DEFAULT 0, until REAL,
    place TEXT, priority INTEGER, words TEXT, PRIMARY KEY (key, ticket)
) WITHOUT ROWID;
"""
TOPICS = frozenset(it.TOPIC for it in (events.TermsSet, events.Joined, events.Granted, events.Left, events.HeldBack))

# Of a shared limit, a tenant sees its own part. One with a key that it does not use would tell of another's business.
_VISIBLE = """
WITH used AS (
    SELECT key, sum(has_place) AS in_use, sum(NOT has_place) AS waiting,
        min(CASE WHEN NOT has_place THEN since END) AS since
    FROM tickets WHERE coalesce(until, ?1) >= ?1 AND (?2 IS NULL OR tenant = ?2) GROUP BY key
), shown AS (
    SELECT key FROM used
    UNION SELECT key FROM limits WHERE NOT has_key AND (?2 IS NULL OR tenant IN ('', ?2))
)
SELECT * FROM shown JOIN limits USING (key) LEFT JOIN used USING (key)
"""
BUSIEST_FIRST = "waiting DESC, in_use DESC, key"
_UNITS = (("day", 86_400), ("h", 3_600), ("min", 60), ("s", 1))


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    key = address.key
    match event:
        case events.TermsSet(terms=terms):
            name, of = name_and_key(address)
            db.execute(
                "INSERT INTO limits VALUES (?, ?, ?, ?, ?, ?, NULL, ?) ON CONFLICT (key) DO UPDATE"
                " SET at_once = excluded.at_once, count = excluded.count, seconds = excluded.seconds",
                (key, address.tenant or "", of is not None, terms.at_once, terms.count, terms.seconds, words(name, of)),
            )
        case events.HeldBack():
            db.execute("UPDATE limits SET held_until = ? WHERE key = ?", (event.until.timestamp(), key))
        case events.Joined(waiter=waiter):
            owner = waiter.owner.address
            row = key, waiter.owner.ref, owner.tenant or "", event.timestamp.timestamp()
            about = owner.key, waiter.priority, words(owner.name, owner.id)
            db.execute("REPLACE INTO tickets VALUES (?, ?, ?, ?, 0, NULL, ?, ?, ?)", (*row, *about))
        case events.Granted():
            db.execute("UPDATE tickets SET has_place = 1 WHERE key = ? AND ticket = ?", (key, event.ticket))
        case events.Left(until=None):
            db.execute("DELETE FROM tickets WHERE key = ? AND ticket = ?", (key, event.ticket))
        case events.Left(until=datetime() as until):
            db.execute(
                "UPDATE tickets SET until = ? WHERE key = ? AND ticket = ?", (until.timestamp(), key, event.ticket)
            )


def visible(tenant: str | None, now: datetime) -> Selection:
    return Selection(f"({_VISIBLE})", now.timestamp(), tenant)


def statuses(db: sqlite3.Connection, tenant: str | None, now: datetime) -> list[LimitStatus]:
    """The busiest first."""
    return [status_of(row, now) for row in visible(tenant, now).rows(db, BUSIEST_FIRST, limits.PAGE_ITEMS)]


def status_of(row: sqlite3.Row, now: datetime) -> LimitStatus:
    name, key = name_and_key(Address.parse(row["key"]))
    is_held = (row["held_until"] or 0) > now.timestamp()
    return LimitStatus(
        name=name,
        key=key,
        tenant=row["tenant"] or None,
        at_once=row["at_once"],
        rate=None if row["count"] is None else _rate(row["count"], row["seconds"]),
        in_use=row["in_use"] or 0,
        waiting=row["waiting"] or 0,
        waiting_since=None if row["since"] is None else datetime.fromtimestamp(row["since"], UTC),
        held_until=datetime.fromtimestamp(row["held_until"], UTC) if is_held else None,
    )


def _rate(count: int, seconds: float) -> str:
    unit, length = next((it for it in _UNITS if seconds % it[1] == 0), _UNITS[-1])
    return f"{count}/{unit}" if seconds == length else f"{count}/{seconds / length:g}{unit}"

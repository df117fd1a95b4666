"""What asked for what: the run, conversation or schedule behind each run and each submission."""

import sqlite3
from collections.abc import Iterator

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.events.common import Asked
from perdure_shared.events.event import Event

# `ref` is the id of the submission, if the target is a conversation.
SCHEMA = """
CREATE TABLE links (target TEXT, ref TEXT, source TEXT, at REAL, awaited INTEGER, PRIMARY KEY (target, ref))
WITHOUT ROWID;
CREATE INDEX links_by_source ON links (source, at);
"""
TOPICS = frozenset({Asked.TOPIC})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if isinstance(event, Asked):
        row = event.to.key, event.ref, address.key, event.timestamp.timestamp(), event.awaited
        db.execute("INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?, ?)", row)


def remove(db: sqlite3.Connection, address: Address) -> None:
    db.execute("DELETE FROM links WHERE target = :key OR source = :key", {"key": address.key})


def cause_of(db: sqlite3.Connection, address: Address, *, awaiting: bool = False) -> Address | None:
    """What first asked for it, unless a sender did. With `awaiting`, only if that waits for its outcome."""
    sql = "SELECT source FROM links WHERE target = ? AND (awaited OR NOT ?) ORDER BY at LIMIT 1"
    found = db.execute(sql, (address.key, awaiting)).fetchone()
    return None if found is None else Address.parse(found["source"])


def is_named_conversation(address: Address) -> bool:
    """Not one that was made for a single prompt or sub-agent."""
    return address.kind == "agent" and not address.id.startswith("_")


def with_those_above(db: sqlite3.Connection, address: Address, *, awaiting: bool) -> Iterator[Address]:
    """As far as the first conversation with a name of its own, since many may have asked for turns in that."""
    above: Address | None = address
    for _ in range(limits.NESTING_DEPTH + 1):
        if above is None:
            return
        yield above
        above = None if is_named_conversation(above) else cause_of(db, above, awaiting=awaiting)

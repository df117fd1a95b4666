"""What asked for what: the run, conversation or schedule behind each run and each submission."""

import sqlite3

from perdure_shared.domain.address import Address
from perdure_shared.events.common import Asked
from perdure_shared.events.event import Event

# `ref` is the id of the submission, if the target is a conversation.
SCHEMA = """
CREATE TABLE links (target TEXT, ref TEXT, source TEXT, at REAL, PRIMARY KEY (target, ref)) WITHOUT ROWID;
CREATE INDEX links_by_source ON links (source, at);
"""
TOPICS = frozenset({Asked.TOPIC})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if isinstance(event, Asked):
        row = event.to.key, event.ref, address.key, event.timestamp.timestamp()
        db.execute("INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?)", row)


def remove(db: sqlite3.Connection, address: Address) -> None:
    db.execute("DELETE FROM links WHERE target = :key OR source = :key", {"key": address.key})


def cause_of(db: sqlite3.Connection, address: Address, submission_id: str | None = None) -> Address | None:
    """Of a run, or of one submission in a conversation. None if a sender asked for it."""
    which, values = ("", []) if submission_id is None else ("AND ref = ?", [submission_id])
    sql = f"SELECT source FROM links WHERE target = ? {which} ORDER BY at LIMIT 1"
    found = db.execute(sql, [address.key, *values]).fetchone()
    return None if found is None else Address.parse(found["source"])

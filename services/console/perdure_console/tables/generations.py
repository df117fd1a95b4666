"""Where each run was restated, so that a prune of its old generations can take their rows too."""

import sqlite3

from perdure_console.tables import asks
from perdure_shared.domain.address import Address
from perdure_shared.events.event import Event
from perdure_shared.events.ledger import GenerationsPruned
from perdure_shared.events.runs import Restated

SCHEMA = "CREATE TABLE restated (place TEXT, sequence INTEGER, at REAL, PRIMARY KEY (place, sequence)) WITHOUT ROWID;"
TOPICS = frozenset({Restated.TOPIC, GenerationsPruned.TOPIC})


def project(db: sqlite3.Connection, address: Address, event: Event, sequence: int) -> None:
    if isinstance(event, Restated):
        db.execute(
            "INSERT OR IGNORE INTO restated VALUES (?, ?, ?)", (address.key, sequence, event.timestamp.timestamp())
        )
    elif isinstance(event, GenerationsPruned):
        _prune(db, event.of, max(sequence for sequence, _ in event.removed))


def remove(db: sqlite3.Connection, address: Address) -> None:
    db.execute("DELETE FROM restated WHERE place = ?", (address.key,))


def _prune(db: sqlite3.Connection, key: str, last_removed: int) -> None:
    sql = "SELECT at FROM restated WHERE place = ? AND sequence > ? ORDER BY sequence LIMIT 1"
    if (kept_from := db.execute(sql, (key, last_removed)).fetchone()) is not None:
        asks.remove(db, Address.parse(key), kept_from["at"])
        db.execute("DELETE FROM links WHERE source = ? AND at < ?", (key, kept_from["at"]))
        db.execute("DELETE FROM restated WHERE place = ? AND sequence <= ?", (key, last_removed))

"""Notices on their way through channels."""

import sqlite3

from perdure_console.tables import rows
from perdure_shared.domain.address import Address
from perdure_shared.events import deliveries
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json, dumps

SCHEMA = """
CREATE TABLE deliveries (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT, created_at REAL,
    status TEXT DEFAULT 'pending', attempts INTEGER DEFAULT 0, words TEXT, error TEXT, notice TEXT,
    UNIQUE (name, id, tenant)
);
CREATE INDEX deliveries_by_status ON deliveries (status);
"""
TOPICS = frozenset({"queued", "delivery_failed", "delivered", "resent"})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    def update(changes: str, *values: Json) -> None:
        db.execute(f"UPDATE deliveries SET {changes} WHERE {rows.THIS_ONE}", (*values, *rows.place(address)))

    if isinstance(event, deliveries.Queued):
        notice = event.notice
        row = rows.columns_of(address)
        words = rows.words(notice.text, notice.about, notice.id)
        rows.add_row(db, "deliveries", **row, created_at=event.timestamp.timestamp(), words=words, notice=dumps(notice))
    elif isinstance(event, deliveries.DeliveryFailed):
        status = "pending" if event.retry_at else "failed"
        update("status = ?, error = ?, attempts = attempts + 1", status, dumps(event.error))
    elif isinstance(event, deliveries.Delivered):
        update("status = 'delivered', error = ?, attempts = attempts + 1", event.error and dumps(event.error))
    elif isinstance(event, deliveries.Resent):
        update("status = 'pending'")


def remove(db: sqlite3.Connection, address: Address) -> None:
    db.execute(f"DELETE FROM deliveries WHERE {rows.THIS_ONE}", rows.place(address))

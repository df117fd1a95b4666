"""Schedules, each with its latest plan. A declared one stays here after a deploy has removed it."""

import sqlite3

from perdure_console.tables import rows
from perdure_shared.domain.address import RUNTIME, Address
from perdure_shared.events.event import Event
from perdure_shared.events.schedules import Planned
from perdure_shared.values.json import dumps

SCHEMA = """
CREATE TABLE schedules (
    key TEXT PRIMARY KEY, tenant TEXT, name TEXT, owner TEXT, declared INTEGER, status TEXT, words TEXT, plan TEXT
);
CREATE INDEX schedules_by_name ON schedules (name, tenant);
"""
TOPICS = frozenset({Planned.TOPIC})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if not isinstance(event, Planned):
        return
    plan = event.plan
    definition = event.plan.definition
    is_declared = address.name != RUNTIME
    if plan.deleted:
        return remove(db, address)
    name = address.name if is_declared else address.id
    status = "paused" if plan.paused else "active"
    words = rows.words(name, definition.target, definition.principal)
    row = address.key, definition.tenant or "", name, definition.principal, is_declared, status, words, dumps(plan)
    db.execute("REPLACE INTO schedules VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def remove(db: sqlite3.Connection, address: Address) -> None:
    db.execute("DELETE FROM schedules WHERE key = ?", (address.key,))

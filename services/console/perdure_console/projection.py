"""Hands each event to the tables that it concerns. Changing any of them means raising `VERSION`."""

import sqlite3

from perdure_console.tables import (
    activity,
    asks,
    conversations,
    deliveries,
    generations,
    limits,
    links,
    rows,
    runs,
    schedules,
)
from perdure_shared.domain.address import Address
from perdure_shared.events.common import Tombstone
from perdure_shared.events.event import Event

VERSION = 9

_TABLES = {
    "workflow": (runs, asks, links, activity, generations),
    "agent": (conversations, asks, links, activity),
    "channel": (deliveries,),
    "schedule": (schedules, links),
    "ledger": (limits, asks, generations),
}
_ALL = list(dict.fromkeys(table for tables in _TABLES.values() for table in tables))
_POSITION = "CREATE TABLE position (sequence INTEGER, hash TEXT); INSERT INTO position VALUES (0, '');"

SCHEMA = "".join([_POSITION, rows.SCHEMA, *(table.SCHEMA for table in _ALL)])
INDEXED = frozenset({Tombstone.TOPIC}).union(*(table.TOPICS for table in _ALL))


def project(db: sqlite3.Connection, address: Address, event: Event, sequence: int) -> None:
    for table in _TABLES.get(address.kind, ()):
        if event.TOPIC not in table.TOPICS:
            if isinstance(event, Tombstone) and hasattr(table, "remove"):
                table.remove(db, address)
        elif table is generations:  # the only one that needs the event's place in the log
            generations.project(db, address, event, sequence)
        else:
            table.project(db, address, event)

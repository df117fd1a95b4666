"""Runs. `changed_at` is when one last did what a person would look for: start, end, stall, pause or begin again."""

import sqlite3

from perdure_console.tables import rows
from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure
from perdure_shared.events import runs, tickets
from perdure_shared.events.event import Ended, Event
from perdure_shared.values.json import Json, dumps

SCHEMA = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT,
    created_at REAL, updated_at REAL, changed_at REAL, ended_at REAL, generation INTEGER DEFAULT 1,
    activity TEXT DEFAULT 'queued', paused TEXT, stalled TEXT, ended TEXT, ticket TEXT,
    words TEXT, error_words TEXT, metadata TEXT, end_error TEXT, stall_error TEXT, unwinding_error TEXT,
    error TEXT AS (coalesce(end_error, stall_error, unwinding_error)),
    status TEXT AS (coalesce(ended, paused, stalled, CASE WHEN ticket IS NULL THEN activity ELSE 'queued' END)),
    UNIQUE (name, id, tenant)
);
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_owner ON runs (owner);
CREATE INDEX runs_by_tenant ON runs (tenant);
CREATE INDEX runs_by_owner_and_status ON runs (owner, status);
CREATE INDEX runs_by_change ON runs (changed_at, number, status, name, owner, tenant, created_at, words, error_words);
"""

_MOVES = {
    "woken": "activity = 'queued'",
    "leased": "activity = 'running'",
    "taken_over": "activity = 'running'",
    "idled": "activity = 'waiting'",
}
_CHANGES = {
    "paused": "paused = 'paused'",
    "resumed": "paused = NULL",
    "mended": "stalled = NULL, stall_error = NULL, error_words = NULL",
}
_AFRESH = (
    "generation = ?, paused = NULL, stalled = NULL, ended = NULL, ended_at = NULL, ticket = NULL,"
    " end_error = NULL, stall_error = NULL, unwinding_error = NULL, error_words = NULL"
)
_OTHERS = "started restated restarted continued stalled unwinding completed errored cancelled"
TOPICS = frozenset({*_MOVES, *_CHANGES, *_OTHERS.split(), "limit_wanted", "limit_granted", "limit_left"})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    at = event.timestamp.timestamp()

    def update(changes: str, *values: Json) -> None:
        sql = f"UPDATE runs SET {changes}, updated_at = ? WHERE {rows.THIS_ONE}"
        db.execute(sql, (*values, at, *rows.place(address)))

    def change(changes: str, *values: Json) -> None:
        update(f"{changes}, changed_at = ?", *values, at)

    match event:
        case runs.Started():
            _add(db, address, event, at)
        case runs.Restated():  # its start may have been pruned
            began_at = event.standing.began_at.timestamp()
            _add(db, address, event.start, began_at, activity="running", generation=event.counts.generation)
        case Ended():
            change("ended = ?, ended_at = ?, end_error = ?, error_words = ?", event.TOPIC, at, *_kept(event.error))
        case runs.Stalled():
            change("stalled = 'stalled', stall_error = ?, error_words = ?", *_kept(event.error))
        case runs.Unwinding():
            going_on = "paused = NULL, stalled = NULL, stall_error = NULL"
            change(f"{going_on}, unwinding_error = ?, error_words = ?", *_kept(event.error))
        case runs.Restarted() | runs.Continued():
            change(_AFRESH, event.generation)
        case tickets.LimitWanted(use="run"):
            update("ticket = ?", event.ticket)
        case tickets.LimitGranted() | tickets.LimitLeft():
            update("ticket = nullif(ticket, ?)", event.ticket)
        case _ if event.TOPIC in _CHANGES:
            change(_CHANGES[event.TOPIC])
        case _ if event.TOPIC in _MOVES:
            update(_MOVES[event.TOPIC])


def remove(db: sqlite3.Connection, address: Address) -> None:
    rows.remove_tagged(db, "runs", rows.THIS_ONE, rows.place(address))


def _kept(error: Failure | None) -> tuple[bytes, str | None]:
    return dumps(error), None if error is None else rows.words(str(error))


def _add(db: sqlite3.Connection, address: Address, start: runs.Started, at: float, **more: Json) -> None:
    row = rows.columns_of(address) | {"owner": start.owner}
    times = dict.fromkeys(("created_at", "updated_at", "changed_at"), at)
    words = rows.words(address.id, address.name, start.owner, start.metadata)
    number = rows.add_row(db, "runs", **row, **times, **more, words=words, metadata=dumps(start.metadata))
    rows.add_tags(db, "runs", number, start.metadata)
    rows.add_tenant(db, address)

"""The index's tables, and what each event does to them. Changing either means raising `VERSION`."""

import json
import sqlite3

from perdure_console import limit_index
from perdure_shared.domain.address import Address
from perdure_shared.events import actions, common, conversations, deliveries, runs, tickets
from perdure_shared.events.event import Ended, Event
from perdure_shared.store import approvals
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import describe_doubt, describe_question

VERSION = 7

# No tenant is stored as the empty text, since NULLs would never collide.
SCHEMA = f"""{limit_index.SCHEMA}
CREATE TABLE position (sequence INTEGER, hash TEXT);
INSERT INTO position VALUES (0, '');

CREATE TABLE runs (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT, metadata TEXT,
    created_at REAL, updated_at REAL,
    activity TEXT DEFAULT 'queued', paused TEXT, stalled TEXT, ended TEXT, ticket TEXT,
    end_error TEXT, stall_error TEXT, unwinding_error TEXT,
    error TEXT AS (coalesce(end_error, stall_error, unwinding_error)),
    status TEXT AS (coalesce(ended, paused, stalled, CASE WHEN ticket IS NULL THEN activity ELSE 'queued' END)),
    UNIQUE (name, id, tenant)
);
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_owner ON runs (owner);
CREATE INDEX runs_by_tenant ON runs (tenant);
CREATE INDEX runs_by_owner_and_status ON runs (owner, status);

CREATE TABLE submissions (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, conversation TEXT, id TEXT, owner TEXT, source TEXT,
    metadata TEXT, error TEXT, created_at REAL, updated_at REAL, status TEXT DEFAULT 'pending',
    UNIQUE (name, conversation, id, tenant)
);
CREATE INDEX submissions_by_status ON submissions (status);
CREATE INDEX submissions_by_conversation ON submissions (name, conversation, status);
CREATE INDEX submissions_by_owner ON submissions (owner);
CREATE INDEX submissions_by_tenant ON submissions (tenant);
CREATE INDEX submissions_by_owner_and_status ON submissions (owner, status);

CREATE TABLE conversations (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT, turns INTEGER,
    created_at REAL, updated_at REAL, claimed INTEGER,
    UNIQUE (name, id, tenant)
);
CREATE INDEX conversations_by_name ON conversations (name);
CREATE INDEX conversations_by_owner ON conversations (owner);
CREATE INDEX conversations_by_tenant ON conversations (tenant);

CREATE TABLE activity (
    minute INTEGER, tenant TEXT, ended INTEGER, failed INTEGER, tokens INTEGER, PRIMARY KEY (minute, tenant)
) WITHOUT ROWID;

CREATE TABLE tags (of TEXT, key TEXT, value TEXT, number INTEGER, PRIMARY KEY (of, key, value, number)) WITHOUT ROWID;
CREATE INDEX tags_by_row ON tags (of, number);

CREATE TABLE approvals (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, name TEXT, owner TEXT, scope TEXT, descriptor TEXT,
    requester TEXT, via TEXT, confirm INTEGER, approvers INTEGER, approved_by TEXT DEFAULT '[]',
    created_at REAL, status TEXT DEFAULT 'pending', decided_by TEXT
);
CREATE INDEX approvals_by_status ON approvals (status);

CREATE TABLE questions (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, name TEXT, owner TEXT, descriptor TEXT, created_at REAL,
    status TEXT DEFAULT 'pending'
);
CREATE INDEX questions_by_status ON questions (status);
CREATE TABLE doubts (
    number INTEGER PRIMARY KEY, ref TEXT UNIQUE, tenant TEXT, name TEXT, owner TEXT, descriptor TEXT, created_at REAL
);

CREATE TABLE deliveries (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT, notice TEXT, error TEXT,
    created_at REAL, status TEXT DEFAULT 'pending', attempts INTEGER DEFAULT 0,
    UNIQUE (name, id, tenant)
);
CREATE INDEX deliveries_by_status ON deliveries (status);
"""

# The plus keeps SQLite from the index by tenant, which is for lists and would scan all of a tenant's rows here.
_THIS_ONE = "+tenant = ? AND name = ? AND id = ?"
_IN_THIS_ONE = "+tenant = ? AND name = ? AND conversation = ?"

_RUN_CHANGES = {
    "woken": "activity = 'queued'",
    "leased": "activity = 'running'",
    "taken_over": "activity = 'running'",
    "idled": "activity = 'waiting'",
    "paused": "paused = 'paused'",
    "resumed": "paused = NULL",
    "mended": "stalled = NULL, stall_error = NULL",
    **dict.fromkeys(
        ("restarted", "continued"),
        "paused = NULL, stalled = NULL, ended = NULL, ticket = NULL,"
        " end_error = NULL, stall_error = NULL, unwinding_error = NULL",
    ),
}
_ENDS = {"completed", "errored", "cancelled", "aborted", "skipped"}
_TURN_MOVES = {
    "turn_started",
    "replied",
    "tool_returned",
    "timer_fired",
    "answered",
    "action_began",
    "turn_resumed",
    "parked",
    "limit_granted",
}
_BEGINNINGS = {"submitted", "noticed", "messages_added", "report_received"}
_DOUBT_EVENTS = {"action_in_doubt", "action_ended"}
_APPROVAL_EVENTS = {"approval_requested", "endorsed", "approved", "rejected", "approval_withdrawn"}
_QUESTION_EVENTS = {"question_asked", "question_answered", "question_withdrawn"}
INDEXED = frozenset(
    {
        "started",
        "restated",
        "submitted",
        "stalled",
        "unwinding",
        "limit_wanted",
        "limit_left",
        *limit_index.INDEXED,
        *_RUN_CHANGES,
        *_ENDS,
        *_TURN_MOVES,
        *_APPROVAL_EVENTS,
        *_DOUBT_EVENTS,
        *_QUESTION_EVENTS,
    }
    | {"queued", "delivery_failed", "delivered", "resent", "tombstone", "model_failed", "compacted", *_BEGINNINGS}
)


def tag_value(value: Json) -> str:
    return json.dumps(value, sort_keys=True)


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    _activity(db, address, event)
    if address.kind == "agent" and (event.TOPIC in _BEGINNINGS or conversations.claimant(event)):
        _conversation(db, address, event)
    if isinstance(event, common.Tombstone):
        _remove(db, address)
    elif event.TOPIC in _APPROVAL_EVENTS:
        _approval(db, address, event)
    elif event.TOPIC in _QUESTION_EVENTS:
        _question(db, address, event)
    elif event.TOPIC in _DOUBT_EVENTS:
        _doubt(db, address, event)
    elif address.kind == "workflow":
        _run(db, address, event)
    elif address.kind == "agent":
        _submission(db, address, event)
    elif address.kind == "channel":
        _delivery(db, address, event)
    elif address.kind == "ledger":
        limit_index.project(db, address, event)


def _place(address: Address) -> tuple[str, str, str]:
    return address.tenant or "", address.name, address.id


def _activity(db: sqlite3.Connection, address: Address, event: Event) -> None:
    usage = getattr(event, "usage", None) if isinstance(event, conversations.ModelCall) else None
    if usage or isinstance(event, Ended):
        db.execute(
            "INSERT INTO activity VALUES (?, ?, ?, ?, ?) ON CONFLICT (minute, tenant) DO UPDATE"
            " SET ended = ended + excluded.ended, failed = failed + excluded.failed, tokens = tokens + excluded.tokens",
            (
                event.timestamp.timestamp() // 60,
                address.tenant or "",
                not usage,
                event.TOPIC == "errored",
                usage.total_tokens if usage else 0,
            ),
        )


def _conversation(db: sqlite3.Connection, address: Address, event: Event) -> None:
    """Until someone claims it, it is listed under whoever began it."""
    at, claims = event.timestamp.timestamp(), conversations.claimant(event) is not None
    db.execute(
        "INSERT INTO conversations VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name, id, tenant) DO UPDATE"
        " SET turns = turns + excluded.turns, updated_at = excluded.updated_at, claimed = claimed OR excluded.claimed,"
        " owner = CASE WHEN excluded.claimed AND NOT claimed THEN excluded.owner ELSE owner END",
        (*_place(address), getattr(event, "principal", ""), event.TOPIC == "submitted", at, at, claims),
    )


def _owner(db: sqlite3.Connection, address: Address, principal: str) -> str:
    """All in a conversation is its owner's to see, whoever asked for it. All in a run is asked for by its owner."""
    if address.kind != "agent":
        return principal
    row = db.execute(f"SELECT owner FROM conversations WHERE {_THIS_ONE}", _place(address)).fetchone()
    return principal if row is None else str(row[0])


def _run(db: sqlite3.Connection, address: Address, event: Event) -> None:
    at = event.timestamp.timestamp()

    def update(changes: str, *values: Json) -> None:
        sql = f"UPDATE runs SET {changes}, updated_at = ? WHERE {_THIS_ONE}"
        db.execute(sql, (*values, at, *_place(address)))

    if isinstance(event, runs.Started):
        _insert(db, "runs", address, event.metadata, at, id=address.id, owner=event.owner)
    elif isinstance(event, runs.Restated):  # its start may have been pruned
        began_at, start = event.standing.began_at.timestamp(), event.start
        _insert(db, "runs", address, start.metadata, began_at, id=address.id, owner=start.owner, activity="running")
    elif isinstance(event, Ended):
        update("ended = ?, end_error = ?", event.TOPIC, dumps(event.error))
    elif isinstance(event, runs.Stalled):
        update("stalled = 'stalled', stall_error = ?", dumps(event.error))
    elif isinstance(event, runs.Unwinding):
        update("paused = NULL, stalled = NULL, stall_error = NULL, unwinding_error = ?", dumps(event.error))
    elif isinstance(event, tickets.LimitWanted) and event.use == "run":
        update("ticket = ?", event.ticket)
    elif isinstance(event, tickets.LimitGranted | tickets.LimitLeft):
        update("ticket = nullif(ticket, ?)", event.ticket)
    elif event.TOPIC in _RUN_CHANGES:
        update(_RUN_CHANGES[event.TOPIC])


def _submission(db: sqlite3.Connection, address: Address, event: Event) -> None:
    at = event.timestamp.timestamp()

    def update(status: str, which: str, *values: Json, error: bytes | None = None) -> None:
        sql = f"UPDATE submissions SET status = ?, error = ?, updated_at = ? WHERE {_IN_THIS_ONE} AND {which}"
        db.execute(sql, (status, error, at, *_place(address), *values))

    if isinstance(event, conversations.Submitted):
        owner = _owner(db, address, event.principal)
        row = {"conversation": address.id, "id": event.submission_id, "owner": owner, "source": event.source}
        _insert(db, "submissions", address, event.metadata, at, **row)
    elif isinstance(event, conversations.SubmissionEnded):
        update(event.TOPIC, "id = ?", event.submission_id, error=dumps(event.error))
    elif isinstance(event, conversations.Parked):
        update("waiting", "id = ?", event.submission_id)
    elif isinstance(event, conversations.TurnEvent | actions.CallEvent):
        update("running", "id = ? AND status IN ('pending', 'waiting')", event.submission_id)
    elif isinstance(event, common.Idled):
        update("waiting", "status = 'running'")
    elif event.TOPIC in _TURN_MOVES:
        update("running", "status = 'waiting'")


def _approval(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if isinstance(event, common.ApprovalRequested):
        owner, descriptor = _owner(db, address, event.requester), dumps(approvals.describe(event))
        place = {"id": event.approval, "tenant": address.tenant or "", "name": address.name, "owner": owner}
        asked = event.model_dump(include={"scope", "requester", "via", "confirm", "approvers"})
        _add_row(db, "approvals", **place, **asked, descriptor=descriptor, created_at=event.timestamp.timestamp())
    elif isinstance(event, common.Endorsed | common.Decided):
        if not isinstance(event, common.Rejected):
            sql = "UPDATE approvals SET approved_by = json_insert(approved_by, '$[#]', ?) WHERE id = ?"
            db.execute(sql, (event.by, event.approval))
        if isinstance(event, common.Decided):
            sql = "UPDATE approvals SET status = ?, decided_by = ? WHERE id = ?"
            db.execute(sql, (event.TOPIC, event.by, event.approval))
    elif isinstance(event, common.ApprovalWithdrawn):
        db.execute("UPDATE approvals SET status = 'withdrawn' WHERE id = ?", (event.approval,))


def _question(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if isinstance(event, conversations.QuestionAsked):
        place = {"id": event.question, "tenant": address.tenant or "", "name": address.name}
        asked = {"descriptor": dumps(describe_question(event)), "created_at": event.timestamp.timestamp()}
        _add_row(db, "questions", **place, **asked, owner=_owner(db, address, event.asked_of))
    elif isinstance(event, conversations.QuestionClosed):
        status = event.TOPIC.removeprefix("question_")
        db.execute("UPDATE questions SET status = ? WHERE id = ?", (status, event.question))


def _doubt(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if isinstance(event, actions.ActionInDoubt):
        owner = _owner(db, address, event.requester)
        doubt, at = dumps(describe_doubt(event)), event.timestamp.timestamp()
        db.execute(
            "REPLACE INTO doubts (ref, tenant, name, owner, descriptor, created_at) VALUES (?, ?, ?, ?, ?, ?)",
            (event.ref, address.tenant or "", address.name, owner, doubt, at),
        )
    elif isinstance(event, actions.ActionEnded):
        db.execute("DELETE FROM doubts WHERE ref = ?", (event.ref,))


def _delivery(db: sqlite3.Connection, address: Address, event: Event) -> None:
    def update(changes: str, *values: Json) -> None:
        db.execute(f"UPDATE deliveries SET {changes} WHERE {_THIS_ONE}", (*values, *_place(address)))

    if isinstance(event, deliveries.Queued):
        row = *_place(address), dumps(event.notice), event.timestamp.timestamp()
        db.execute(
            "INSERT OR IGNORE INTO deliveries (tenant, name, id, notice, created_at) VALUES (?, ?, ?, ?, ?)", row
        )
    elif isinstance(event, deliveries.DeliveryFailed):
        status = "pending" if event.retry_at else "failed"
        update("status = ?, error = ?, attempts = attempts + 1", status, dumps(event.error))
    elif isinstance(event, deliveries.Delivered):
        update("status = 'delivered', error = ?, attempts = attempts + 1", event.error and dumps(event.error))
    elif isinstance(event, deliveries.Resent):
        update("status = 'pending'")


def _remove(db: sqlite3.Connection, address: Address) -> None:
    tables = {"workflow": "runs", "agent": "submissions", "channel": "deliveries"}
    if address.kind in tables:
        table, place = tables[address.kind], _place(address)
        rows = f"FROM {table} WHERE {_IN_THIS_ONE if address.kind == 'agent' else _THIS_ONE}"
        db.execute(f"DELETE FROM tags WHERE of = ? AND number IN (SELECT number {rows})", (table, *place))
        db.execute(f"DELETE {rows}", place)
        db.execute(f"DELETE FROM conversations WHERE {_THIS_ONE} AND ?", (*place, address.kind == "agent"))
        for asked in ("approvals", "questions"):
            db.execute(f"DELETE FROM {asked} WHERE id > ? AND id < ?", (f"{address.key}.", f"{address.key}/"))


def _add_row(db: sqlite3.Connection, table: str, **row: Json) -> sqlite3.Cursor:
    columns, marks = ", ".join(row), ", ".join("?" * len(row))
    return db.execute(f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({marks})", tuple(row.values()))


def _insert(
    db: sqlite3.Connection, table: str, address: Address, metadata: dict[str, Json] | None, at: float, **row: Json
) -> None:
    row |= {"tenant": address.tenant or "", "name": address.name}
    row |= {"metadata": dumps(metadata), "created_at": at, "updated_at": at}
    inserted = _add_row(db, table, **row)
    if inserted.rowcount and metadata:
        tags = [(table, key, tag_value(value), inserted.lastrowid) for key, value in metadata.items()]
        db.executemany("INSERT INTO tags VALUES (?, ?, ?, ?)", tags)

"""Conversations, their submissions, and marks: what befell a conversation and left no message in its history."""

import sqlite3

from perdure_console.tables import rows
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.events import actions, common, conversations
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import text_of

SCHEMA = """
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, id TEXT, owner TEXT, claimed INTEGER DEFAULT 0,
    turns INTEGER DEFAULT 0, created_at REAL, updated_at REAL, cleared_at REAL, words TEXT, title TEXT, latest TEXT,
    UNIQUE (name, id, tenant)
);
CREATE INDEX conversations_by_name ON conversations (name);
CREATE INDEX conversations_by_owner ON conversations (owner);
CREATE INDEX conversations_by_tenant ON conversations (tenant);
CREATE INDEX conversations_by_change ON conversations (updated_at, number, name, owner, tenant, words);

CREATE TABLE submissions (
    number INTEGER PRIMARY KEY, tenant TEXT, name TEXT, conversation TEXT, id TEXT, within INTEGER,
    owner TEXT, principal TEXT, source TEXT, status TEXT DEFAULT 'pending', replies INTEGER DEFAULT 0,
    created_at REAL, updated_at REAL, words TEXT, preview TEXT, metadata TEXT, error TEXT,
    UNIQUE (name, conversation, id, tenant)
);
CREATE INDEX submissions_by_status ON submissions (status);
CREATE INDEX submissions_by_conversation ON submissions (name, conversation, status);
CREATE INDEX submissions_by_owner ON submissions (owner);
CREATE INDEX submissions_by_tenant ON submissions (tenant);
CREATE INDEX submissions_by_owner_and_status ON submissions (owner, status);
CREATE INDEX submissions_by_change ON submissions (updated_at, number, status, name, owner, tenant, source);

CREATE TABLE marks (place TEXT, at REAL, topic TEXT, text TEXT, about TEXT);
CREATE INDEX marks_by_place ON marks (place, at);
"""

IN_THIS_ONE = "+tenant = ? AND name = ? AND conversation = ?"
IS_ON_ITS_OWN = "source IN ('client', 'schedule')"  # of a turn that is no part of a run or of another turn

_BEGINNINGS = {"submitted", "noticed", "messages_added", "report_received"}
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
_ENDS = {"completed", "errored", "aborted", "skipped"}
_MARKED = {"model_failed", "adjusted", "compacted", "taken_over", "hook_failed", "hook_ran", "cleared"}
TOPICS = frozenset({*_BEGINNINGS, *_TURN_MOVES, *_ENDS, *_MARKED, "idled"})


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    if event.TOPIC in _BEGINNINGS or conversations.claimant(event):
        _begin(db, address, event)
    _note_words(db, address, event)
    _move_submission(db, address, event)
    if (mark := _mark_of(address, event)) is not None:
        text, about = mark
        row = address.key, event.timestamp.timestamp(), event.TOPIC, rows.preview(text), about
        db.execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?)", row)


def remove(db: sqlite3.Connection, address: Address) -> None:
    rows.remove_tagged(db, "submissions", IN_THIS_ONE, rows.place(address))
    db.execute(f"DELETE FROM conversations WHERE {rows.THIS_ONE}", rows.place(address))
    db.execute("DELETE FROM marks WHERE place = ?", (address.key,))


def _update(db: sqlite3.Connection, address: Address, changes: str, *values: Json) -> None:
    db.execute(f"UPDATE conversations SET {changes} WHERE {rows.THIS_ONE}", (*values, *rows.place(address)))


def _begin(db: sqlite3.Connection, address: Address, event: Event) -> None:
    """Until someone claims it, it is listed under whoever began it."""
    at = event.timestamp.timestamp()
    principal = getattr(event, "principal", "")
    words = rows.words(address.id, address.name, principal)
    if rows.add_row(db, "conversations", **rows.columns_of(address), owner=principal, words=words, created_at=at):
        rows.add_tenant(db, address)
    _update(db, address, "turns = turns + ?, updated_at = ?", event.TOPIC == "submitted", at)
    if conversations.claimant(event) is not None:
        sql = f"UPDATE conversations SET claimed = 1, owner = ?, words = ? WHERE {rows.THIS_ONE} AND NOT claimed"
        db.execute(sql, (principal, words, *rows.place(address)))


def _note_words(db: sqlite3.Connection, address: Address, event: Event) -> None:
    at = event.timestamp.timestamp()
    match event:
        case conversations.Submitted() | conversations.MessagesAdded():
            said = _preview_of(event.messages)
            _update(db, address, "title = coalesce(title, ?), latest = ?", said, said)
        case conversations.Replied() if text := text_of(event.content).strip():
            _update(db, address, "latest = ?, updated_at = ?", rows.preview(text), at)
        case common.Noticed():
            _update(db, address, "latest = ?", rows.preview(event.text))
        case conversations.Cleared():
            _update(db, address, "title = NULL, latest = NULL, cleared_at = ?", at)


def _preview_of(messages: list[ChatMessage]) -> str:
    texts = (it.content if isinstance(it.content, str) else text_of(it.content) for it in messages)
    return rows.preview(" ".join(texts)) or "(no text)"


def _move_submission(db: sqlite3.Connection, address: Address, event: Event) -> None:
    def update(status: str, which: str, *values: Json, error: bytes | None = None) -> None:
        sql = f"UPDATE submissions SET status = ?, error = ?, updated_at = ? WHERE {IN_THIS_ONE} AND {which}"
        db.execute(sql, (status, error, event.timestamp.timestamp(), *rows.place(address), *values))

    if isinstance(event, conversations.Submitted):
        _add_submission(db, address, event)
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
    if isinstance(event, conversations.Replied):
        sql = f"UPDATE submissions SET replies = replies + 1 WHERE {IN_THIS_ONE} AND id = ?"
        db.execute(sql, (*rows.place(address), event.submission_id))


def _add_submission(db: sqlite3.Connection, address: Address, event: conversations.Submitted) -> None:
    """All in a conversation is its owner's to see, whoever asked for it."""
    conversation = rows.row_of(db, address)
    said = _preview_of(event.messages)
    assert conversation is not None
    number = rows.add_row(
        db,
        "submissions",
        tenant=address.tenant or "",
        name=address.name,
        conversation=address.id,
        id=event.submission_id,
        within=conversation["number"],
        owner=conversation["owner"],
        principal=event.principal,
        source=event.source,
        created_at=event.timestamp.timestamp(),
        updated_at=event.timestamp.timestamp(),
        words=rows.words(said, event.submission_id, address.id, event.principal, event.metadata),
        preview=said,
        metadata=dumps(event.metadata),
    )
    rows.add_tags(db, "submissions", number, event.metadata)


def _mark_of(address: Address, event: Event) -> tuple[str, str | None] | None:
    """Its text, and the key of the run that it is about."""
    match event:
        case conversations.ModelFailed() if event.retry_at is not None:
            return f"The model failed, and is tried again: {event.error}", None
        case conversations.Adjusted() if event.model is not None:
            return f"The turn goes on with the model {event.model}", None
        case conversations.Compacted() if event.summary is not None:
            return "From here on, the model is shown a summary of the earlier messages", None
        case common.TakenOver():
            return "Its process fell silent, and another took the work over", None
        case conversations.HookFailed() | conversations.HookRan() if event.error is not None:
            return f"The hook {event.hook} failed: {event.error}", None
        case conversations.ReportReceived(kind="complete" | "error"):
            what = "Completed" if event.kind == "complete" else "Reported an error"
            return what, address.beside("workflow", event.workflow, event.run_id).key
    return None

"""All that people are asked: approvals, doubts and questions. And what each person then decided.

`outcome` is what became of the action that an approval or a doubt was about.
"""

import sqlite3
from typing import Literal

from perdure_console.tables import links, rows
from perdure_shared.domain.address import Address
from perdure_shared.events import actions, common, conversations, ledger
from perdure_shared.events.event import Event
from perdure_shared.store import approvals
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import describe_doubt, describe_question

AskKind = Literal["approval", "doubt", "question"]

SCHEMA = """
CREATE TABLE asks (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, kind TEXT, tenant TEXT, name TEXT, place TEXT, ref TEXT,
    owner TEXT, requester TEXT, via TEXT, scope TEXT, confirm INTEGER, approvers INTEGER, action TEXT, entry TEXT,
    status TEXT DEFAULT 'pending', approved_by TEXT DEFAULT '[]', decided_by TEXT, replaced_by TEXT, outcome TEXT,
    created_at REAL, updated_at REAL, title TEXT, words TEXT, why_withdrawn TEXT, why_failed TEXT, descriptor TEXT
);
CREATE INDEX asks_by_status ON asks (status, kind);
CREATE INDEX asks_by_kind ON asks (kind);
CREATE INDEX asks_by_place ON asks (place, ref);
CREATE INDEX asks_by_change ON asks (updated_at);
CREATE INDEX asks_by_entry ON asks (entry) WHERE entry IS NOT NULL;

CREATE TABLE held_up (place TEXT, ask INTEGER, PRIMARY KEY (place, ask)) WITHOUT ROWID;
CREATE INDEX held_up_by_ask ON held_up (ask);

CREATE TABLE decisions (ask INTEGER, person TEXT, verdict TEXT, at REAL, reason TEXT, answer TEXT);
CREATE INDEX decisions_by_ask ON decisions (ask);
CREATE INDEX decisions_by_person ON decisions (person, at, ask);
"""
HOLDS_UP = "number IN (SELECT ask FROM held_up WHERE place = ?)"  # its own run or conversation, and those above
TOPICS = frozenset(
    {"approval_requested", "endorsed", "approved", "rejected", "approval_withdrawn"}
    | {"action_in_doubt", "action_ended", "action_corrected", "settled", "freed"}
    | {"question_asked", "question_answered", "question_withdrawn"}
)


def project(db: sqlite3.Connection, address: Address, event: Event) -> None:
    def update(id: str, changes: str, *values: Json) -> None:
        db.execute(f"UPDATE asks SET {changes}, updated_at = ? WHERE id = ?", (*values, _time(event), id))

    match event:
        case common.ApprovalRequested():
            _add_approval(db, address, event)
        case common.Endorsed() | common.Decided():
            verdict = "rejected" if isinstance(event, common.Rejected) else "approved"
            _add_decision(db, event.approval, event.by, verdict, event, event.reason)
            if verdict == "approved":
                update(event.approval, "approved_by = json_insert(approved_by, '$[#]', ?)", event.by)
            if isinstance(event, common.Decided):
                update(event.approval, "status = ?, decided_by = ?", verdict, event.by)
        case common.ApprovalWithdrawn():
            withdrawn = "status = 'withdrawn', why_withdrawn = ?, replaced_by = ?"
            update(event.approval, withdrawn, event.reason, event.replaced_by)
        case conversations.QuestionAsked():
            asked = {"ref": event.ref, "requester": event.asked_of, "title": rows.preview(event.text)}
            _add(db, address, event, "question", event.question, describe_question(event), None, **asked)
        case conversations.QuestionAnswered():
            _add_decision(db, event.question, event.by, "answered", event, answer=dumps(event.answer))
            update(event.question, "status = 'answered', decided_by = ?", event.by)
        case conversations.QuestionWithdrawn():
            update(event.question, "status = 'withdrawn', why_withdrawn = ?", event.reason)
        case actions.ActionInDoubt():
            _add_doubt(db, address, event)
        case actions.ActionEnded() | actions.ActionCorrected():
            error = getattr(event, "error", None)
            _close_doubts(db, address, event, "settled")
            _note_outcome(db, address, event, "failed" if error else "done", error and str(error))
        case ledger.Concluded(by=str()):
            _note_settled(db, address, event)


def remove(db: sqlite3.Connection, address: Address, closed_before: float | None = None) -> None:
    which = "FROM asks WHERE place = :place AND (:time IS NULL OR (created_at < :time AND +status != 'pending'))"
    given = {"place": address.key, "time": closed_before}
    for table in ("decisions", "held_up"):
        db.execute(f"DELETE FROM {table} WHERE ask IN (SELECT number {which})", given)
    db.execute(f"DELETE {which}", given)
    if closed_before is None:
        db.execute("DELETE FROM held_up WHERE place = :place", given)


def _time(event: Event) -> float:
    return event.timestamp.timestamp()


def _add(
    db: sqlite3.Connection,
    address: Address,
    event: Event,
    kind: AskKind,
    id: str,
    shown: Json,
    input: Json,
    **row: Json,
) -> None:
    """All in a conversation is its owner's to see, whoever asked for it. All in a run is asked for by its owner."""
    conversation = rows.row_of(db, address) if address.kind == "agent" else None
    row["owner"] = row["requester"] if conversation is None else conversation["owner"]
    row["words"] = rows.words(row["title"], row["requester"], address.name, address.id, row.get("entry"), input)
    place = {"tenant": address.tenant or "", "name": address.name, "place": address.key}
    number = rows.add_row(
        db, "asks", id=id, kind=kind, **place, **row, created_at=_time(event), descriptor=dumps(shown)
    )
    held_up = [(it.key, number) for it in links.with_those_above(db, address, awaiting=True)]
    db.executemany("INSERT OR IGNORE INTO held_up VALUES (?, ?)", held_up)


def _add_approval(db: sqlite3.Connection, address: Address, event: common.ApprovalRequested) -> None:
    asked = event.model_dump(include={"ref", "scope", "requester", "via", "confirm", "approvers", "action"})
    is_default = event.summary.startswith(f"{event.action} {{")  # which repeats the input, as JSON
    title = event.action if is_default else event.summary
    _add(db, address, event, "approval", event.approval, approvals.describe(event), event.input, title=title, **asked)


def _add_doubt(db: sqlite3.Connection, address: Address, event: actions.ActionInDoubt) -> None:
    _close_doubts(db, address, event, "withdrawn", "the action was attempted again")
    asked = event.model_dump(include={"ref", "requester", "action"})
    asked |= {"entry": event.idempotency_key, "title": f"Did {event.action} take effect?"}
    _add(db, address, event, "doubt", event.id, describe_doubt(event), event.input, **asked)
    _note_outcome(db, address, event, "in doubt", None)


def _close_doubts(
    db: sqlite3.Connection, address: Address, event: actions.ActionEvent, status: str, why: str | None = None
) -> None:
    db.execute(
        "UPDATE asks SET status = ?, why_withdrawn = ?, updated_at = ?"
        " WHERE place = ? AND ref = ? AND +kind = 'doubt' AND +status = 'pending'",
        (status, why, _time(event), address.key, event.ref),
    )


def _note_outcome(
    db: sqlite3.Connection, address: Address, event: actions.ActionEvent, outcome: str, why: str | None
) -> None:
    sql = "UPDATE asks SET outcome = ?, why_failed = ? WHERE place = ? AND ref = ?"
    db.execute(sql, (outcome, why, address.key, event.ref))


def _note_settled(db: sqlite3.Connection, key: Address, event: ledger.Concluded) -> None:
    """A person's word goes to the ledger. The doubt stays pending until its call has heard of that."""
    found = db.execute(
        "SELECT id FROM asks WHERE entry = ? AND action = ? AND tenant = ? AND +status = 'pending' AND id LIKE ?",
        (key.id, key.name, key.tenant or "", f"%-{event.attempt}"),
    ).fetchone()
    if found is not None and event.by is not None:
        verdict = "happened" if isinstance(event, ledger.Settled) else "did not happen"
        _add_decision(db, found["id"], event.by, verdict, event, event.reason)
        db.execute("UPDATE asks SET decided_by = ?, updated_at = ? WHERE id = ?", (event.by, _time(event), found["id"]))


def _add_decision(
    db: sqlite3.Connection,
    id: str,
    person: str,
    verdict: str,
    event: Event,
    reason: str | None = None,
    answer: bytes | None = None,
) -> None:
    sql = "INSERT INTO decisions SELECT number, ?, ?, ?, ?, ? FROM asks WHERE id = ?"
    db.execute(sql, (person, verdict, _time(event), reason, answer, id))

"""The lists: newest first, filtered, a page at a time."""

import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime

from pydantic_core import from_json

from perdure_console.projection import tag_value
from perdure_shared.domain.identity import OPERATE, READ, Caller
from perdure_shared.engine.service import PAGE_BYTES
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.queries import ApprovalList, DeliveryList, Listing, QuestionList, RunList, SubmissionList

Row = dict[str, Json]

_BUCKETS = 30
_HAS_ITS_SCOPE = "scope IN (SELECT value FROM json_each(?))"
_OF_THE_TENANT = "(:tenant IS NULL OR tenant = :tenant)"


def runs(db: sqlite3.Connection, query: RunList, caller: Caller) -> Row:
    return _page(db, "runs", query, caller, {}, lambda row: {"workflow": row["name"], "id": row["id"], **_common(row)})


def submissions(db: sqlite3.Connection, query: SubmissionList, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        place = {"agent": row["name"], "conversation": row["conversation"], "submission_id": row["id"]}
        return place | {"source": row["source"]} | _common(row)

    return _page(db, "submissions", query, caller, {"conversation": query.conversation}, describe)


def approvals(db: sqlite3.Connection, query: ApprovalList, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        descriptor: Row = from_json(row["descriptor"])
        decided = {"status": row["status"], "decided_by": row["decided_by"]}
        return descriptor | decided | {"approved_by": from_json(row["approved_by"])}

    return _page(db, "approvals", query, caller, {}, describe)


def questions(db: sqlite3.Connection, query: QuestionList, caller: Caller) -> Row:
    return _page(
        db, "questions", query, caller, {}, lambda row: from_json(row["descriptor"]) | {"status": row["status"]}
    )


def doubts(db: sqlite3.Connection, query: Listing, caller: Caller) -> Row:
    return _page(db, "doubts", query, caller, {}, lambda row: from_json(row["descriptor"]))


def deliveries(db: sqlite3.Connection, query: DeliveryList, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        decoded = {"notice": from_json(row["notice"]), "error": from_json(row["error"] or "null")}
        return {"channel": row["name"], "id": row["id"], "status": row["status"], "attempts": row["attempts"]} | decoded

    return _page(db, "deliveries", query, caller, {}, describe)


def conversations(db: sqlite3.Connection, query: Listing, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        return {"agent": row["name"], "id": row["id"], "owner": row["owner"], "turns": row["turns"]} | _stamp(row)

    return _page(db, "conversations", query, caller, {}, describe)


def activity(db: sqlite3.Connection, now: datetime, hours: int, tenant: str | None) -> list[Row]:
    """In `_BUCKETS` equal spans, of which the last is not over yet."""
    width = -(-hours * 60 // _BUCKETS)
    first = int(now.timestamp()) // 60 // width - _BUCKETS + 1
    sums = (
        "SELECT minute / :width, sum(ended), sum(failed), sum(tokens) FROM activity"
        f" WHERE minute >= :first AND {_OF_THE_TENANT} GROUP BY 1"
    )
    given = {"width": width, "first": first * width, "tenant": tenant}
    found = {bucket: counts for bucket, *counts in db.execute(sums, given)}
    return [
        {"at": datetime.fromtimestamp(bucket * width * 60, UTC)}
        | dict(zip(("ended", "failed", "tokens"), found.get(bucket, (0, 0, 0)), strict=True))
        for bucket in range(first, first + _BUCKETS)
    ]


def backlog(db: sqlite3.Connection, tenant: str | None) -> dict[str, int]:
    counted = {
        "approvals_waiting": "approvals WHERE status = 'pending'",
        "actions_in_doubt": "doubts WHERE 1",
        "runs_stalled": "runs WHERE status = 'stalled'",
        "deliveries_failed": "deliveries WHERE status = 'failed'",
    }
    return {
        name: db.execute(f"SELECT count(*) FROM {rows} AND {_OF_THE_TENANT}", {"tenant": tenant}).fetchone()[0]
        for name, rows in counted.items()
    }


def _visible(table: str, caller: Caller, decidable: bool) -> tuple[str, list[Json]]:
    """One's own, and the approvals that one may decide."""
    if decidable and table == "approvals":
        return _may_decide(caller)
    if caller.scopes is None or (caller.has(READ) and not decidable):
        return "1", []
    if decidable and table == "doubts":
        return "?", [caller.has(OPERATE)]
    if table != "approvals":
        return "owner = ?", [caller.principal]
    return f"(owner = ? OR {_HAS_ITS_SCOPE})", [caller.principal, dumps(sorted(caller.scopes)).decode()]


def _may_decide(caller: Caller) -> tuple[str, list[Json]]:
    me, is_anothers = caller.principal, "? NOT IN (requester, coalesce(via, requester))"
    allowed, values = f"(approvers IS NULL OR {is_anothers})", [me]
    if caller.scopes is not None:
        allowed, values = f"{is_anothers} AND {_HAS_ITS_SCOPE}", [me, dumps(sorted(caller.scopes)).decode()]
    has_not_yet = "(status != 'pending' OR ? NOT IN (SELECT value FROM json_each(approved_by)))"
    return f"CASE WHEN confirm THEN requester = ? ELSE {allowed} AND {has_not_yet} END", [me, *values, me]


def _common(row: sqlite3.Row) -> Row:
    return {
        "status": row["status"],
        "owner": row["owner"],
        "metadata": from_json(row["metadata"]),
        "error": from_json(row["error"] or "null"),
        **_stamp(row),
    }


def _stamp(row: sqlite3.Row) -> Row:
    """Its times, and its tenant if it has one."""
    times = {name: datetime.fromtimestamp(row[name], UTC) for name in ("created_at", "updated_at")}
    return times | ({"tenant": row["tenant"]} if row["tenant"] else {})


def _page(
    db: sqlite3.Connection,
    table: str,
    query: Listing,
    caller: Caller,
    equal: Row,
    describe: Callable[[sqlite3.Row], Row],
) -> Row:
    filters = {
        **{f"{column} = ?": value for column, value in equal.items()},
        "status = ?": getattr(query, "status", None),
        "tenant = ?": caller.tenant,
        "name = ?": query.name,
        "created_at >= ?": query.since and query.since.timestamp(),
        "created_at < ?": query.until and query.until.timestamp(),
        "number < ?": query.cursor and int(query.cursor),
    }
    conditions = [(sql, [value]) for sql, value in filters.items() if value is not None]
    conditions.append(_visible(table, caller, getattr(query, "decidable", False)))
    for key, value in (getattr(query, "metadata", None) or {}).items():
        sql = "number IN (SELECT number FROM tags WHERE of = ? AND key = ? AND value = ?)"
        conditions.append((sql, [table, key, tag_value(value)]))
    where = " AND ".join(sql for sql, _ in conditions)
    values = [value for _, given in conditions for value in given]
    items: list[Row] = []
    size, last = 0, None
    for row in db.execute(f"SELECT * FROM {table} WHERE {where} ORDER BY number DESC", values):
        if len(items) == query.limit or size > PAGE_BYTES:
            return {"items": items, "cursor": str(last)}
        items.append(describe(row))
        size, last = size + sum(len(value) for value in row if isinstance(value, bytes)), row["number"]
    return {"items": items, "cursor": None}

"""The lists of the wire contract: newest first, filtered, a page at a time."""

import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from pydantic_core import from_json

from perdure_console import access
from perdure_console.tables.rows import tag_value
from perdure_console.tables.selection import Selection
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.engine.service import PAGE_BYTES
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, parse
from perdure_shared.wire import queries

Row = dict[str, Json]
Tags = Mapping[str, Sequence[Json]]  # by key, the values of which its metadata must have one


def runs(db: sqlite3.Connection, query: queries.RunList, caller: Caller, tags: Tags | None = None) -> Row:
    found = tagged(access.visible("runs", caller), "runs", tags or _tags_in(query)).equal(status=query.status)
    return _page(db, found, query, lambda row: {"workflow": row["name"], "id": row["id"], **_common(row)})


def submissions(db: sqlite3.Connection, query: queries.SubmissionList, caller: Caller, tags: Tags | None = None) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        place = {"agent": row["name"], "conversation": row["conversation"], "submission_id": row["id"]}
        return place | {"source": row["source"]} | _common(row)

    found = tagged(access.visible("submissions", caller), "submissions", tags or _tags_in(query))
    return _page(db, found.equal(status=query.status, conversation=query.conversation), query, describe)


def approvals(db: sqlite3.Connection, query: queries.ApprovalList, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        decided = {"status": row["status"], "decided_by": row["decided_by"]}
        return _descriptor(row) | decided | {"approved_by": from_json(row["approved_by"])}

    found = access.meant_for(caller) if query.decidable else access.visible_asks(caller)
    if query.decidable and query.status == "pending":
        found.where(*access.is_open_to(caller))
    return _page(db, found.equal(kind="approval", status=query.status), query, describe)


def questions(db: sqlite3.Connection, query: queries.QuestionList, caller: Caller) -> Row:
    found = access.visible("asks", caller).equal(kind="question", status=query.status)
    return _page(db, found, query, lambda row: _descriptor(row) | {"status": row["status"]})


def doubts(db: sqlite3.Connection, query: queries.DoubtList, caller: Caller) -> Row:
    found = access.visible("asks", caller).equal(kind="doubt", status="pending")
    return _page(db, found.where("?", caller.has(OPERATE) or not query.decidable), query, _descriptor)


def deliveries(db: sqlite3.Connection, query: queries.DeliveryList, caller: Caller) -> Row:
    return _page(db, access.visible("deliveries", caller).equal(status=query.status), query, describe_delivery)


def describe_delivery(row: sqlite3.Row) -> Row:
    decoded = {"notice": from_json(row["notice"]), "error": from_json(row["error"] or "null")}
    return {"channel": row["name"], "id": row["id"], "status": row["status"], "attempts": row["attempts"]} | decoded


def conversations(db: sqlite3.Connection, query: queries.Listing, caller: Caller) -> Row:
    def describe(row: sqlite3.Row) -> Row:
        return {"agent": row["name"], "id": row["id"], "owner": row["owner"], "turns": row["turns"]} | _stamp(row)

    return _page(db, access.visible("conversations", caller), query, describe)


def backlog(db: sqlite3.Connection, tenant: str | None) -> dict[str, int]:
    counted = {
        "approvals_waiting": Selection("asks").equal(status="pending", kind="approval"),
        "actions_in_doubt": Selection("asks").equal(status="pending", kind="doubt"),
        "runs_stalled": Selection("runs").equal(status="stalled"),
        "deliveries_failed": Selection("deliveries").equal(status="failed"),
    }
    return {name: found.equal(tenant=tenant).count(db) for name, found in counted.items()}


def tags_from(typed: Iterable[str]) -> Tags:
    """Each is `key=value`. Nobody can tell whether `103` was stored as a number or as text, so it finds both."""
    tags = {}
    for key, _, text in (it.partition("=") for it in typed if it.strip()):
        tags[key.strip()] = values = [text.strip()]
        with suppress(Refusal):
            values.append(parse(text.encode(), "metadata"))
    return tags


def tagged(selection: Selection, table: str, tags: Tags) -> Selection:
    for key, values in tags.items():
        marks = ", ".join("?" * len(values))
        condition = f"number IN (SELECT number FROM tags WHERE of = ? AND key = ? AND value IN ({marks}))"
        selection.where(condition, table, key, *map(tag_value, values))
    return selection


def _tags_in(query: queries.TaggedListing) -> Tags:
    return {key: [value] for key, value in (query.metadata or {}).items()}


def _descriptor(row: sqlite3.Row) -> Row:
    descriptor: Row = from_json(row["descriptor"])
    return descriptor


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
    db: sqlite3.Connection, found: Selection, query: queries.Listing, describe: Callable[[sqlite3.Row], Row]
) -> Row:
    found.equal(name=query.name).between("created_at", query.since, query.until)
    if query.cursor is not None:
        found.where("number < ?", int(query.cursor))
    items: list[Row] = []
    size, last = 0, None
    for row in found.rows(db, "number DESC", query.limit + 1):
        if len(items) == query.limit or size > PAGE_BYTES:
            return {"items": items, "cursor": str(last)}
        items.append(describe(row))
        size = size + sum(len(value) for value in row if isinstance(value, bytes))
        last = row["number"]
    return {"items": items, "cursor": None}

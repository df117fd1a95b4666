"""An approval, a doubt or a question, with all that its card shows to one person."""

import asyncio
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json

from perdure_console import access
from perdure_console.outline import Outline, outline
from perdure_console.tables import links
from perdure_console.tables.asks import HOLDS_UP
from perdure_console.tables.rows import row_of
from perdure_console.tables.selection import Page, Selection
from perdure_console.web import schema_forms
from perdure_console.web.rendering import time_of
from perdure_console.web.schema_forms import Field
from perdure_console.web.visit import Visit
from perdure_shared.domain.address import Address
from perdure_shared.values.json import Json, dumps

# In a list, the input of an ask is not even read if it is large.
COLUMNS = """
number, id, kind, place, requester, action, status, decided_by, replaced_by, outcome, created_at, title,
why_withdrawn, why_failed, CASE WHEN length(descriptor) < 20000 THEN descriptor END AS descriptor
"""
LISTED_CHARACTERS = 2_000

_LATER_MESSAGES = 5
_WAITS = 5


@dataclass
class Card:
    row: sqlite3.Row
    asked: Json  # its `Approval`, `Doubt` or `Question`; None if that is too large for a list
    input: Outline | None
    place: Address
    decisions: list[sqlite3.Row]
    is_open: bool
    may_decide: bool
    is_running: bool  # its attempt may still be
    is_removed: bool  # no service has its workflow or agent
    later: Page[sqlite3.Row]  # what the requester has written since
    run_status: str | None

    @property
    def is_whole(self) -> bool:
        return self.input is not None and self.input.is_whole

    @property
    def answer(self) -> Field:
        return schema_forms.field_of(self.asked["schema"], "Answer")


async def cards_of(visit: Visit, rows: Sequence[sqlite3.Row], characters: int = LISTED_CHARACTERS) -> list[Card]:
    names = list({Address.parse(row["place"])[:2] for row in rows if row["status"] == "pending"})
    answers = await asyncio.gather(*(visit.session.is_removed(kind, name) for kind, name in names))
    removed = {name for name, is_removed in zip(names, answers, strict=True) if is_removed}
    return [_card(visit, row, characters, Address.parse(row["place"])[:2] in removed) for row in rows]


async def waited_for(visit: Visit, address: Address, standing: Json) -> Page[Card]:
    """The first of all that a run or conversation needs of people. Its `standing` adds those of turns that it began."""
    below = [it["id"] for name in ("approvals", "questions") for it in (standing or {}).get(name, ())]
    found = access.visible_asks(visit.caller).where("+status = 'pending'")
    found.where(f"{HOLDS_UP} OR id IN (SELECT value FROM json_each(?))", address.key, dumps(below).decode())
    page = found.page(visit.db, "number", 1, _WAITS, COLUMNS)
    return page.showing(await cards_of(visit, page.items))


def is_still_running(visit: Visit, doubt: Json) -> bool:
    return time_of(doubt["may_be_running_until"]) > visit.now


def _card(visit: Visit, row: sqlite3.Row, characters: int, is_removed: bool) -> Card:
    db = visit.db
    caller = visit.caller
    place = Address.parse(row["place"])
    asked = row["descriptor"] and from_json(row["descriptor"])
    is_open = row["status"] == "pending" and row["decided_by"] is None
    mine = Selection("asks").equal(number=row["number"])
    mine.where(*access.is_among_its_deciders(caller)).where(*access.is_open_to(caller))
    run = row_of(db, place) if place.kind == "workflow" and row["action"] is None else None
    shown = asked and outline(asked["text" if row["kind"] == "question" else "input"], characters, exact=True)
    return Card(
        row=row,
        asked=asked,
        input=shown,
        place=place,
        decisions=Selection("decisions").equal(ask=row["number"]).rows(db, "rowid").fetchall(),
        is_open=is_open,
        may_decide=is_open and mine.count(db) > 0,
        is_running=row["kind"] == "doubt" and bool(asked) and is_still_running(visit, asked),
        is_removed=is_removed,
        later=_written_since(db, row, place) if is_open and row["kind"] == "approval" else Page.of([], 1, 1),
        run_status=run["status"] if run else None,
    )


def _written_since(db: sqlite3.Connection, row: sqlite3.Row, place: Address) -> Page[sqlite3.Row]:
    """In the conversation that asks, or else in the nearest one above it that people write in."""
    for it in links.with_those_above(db, place, awaiting=False):
        if links.is_named_conversation(it):
            since = Selection("submissions INDEXED BY submissions_by_conversation")
            since.equal(name=it.name, conversation=it.id, source="client", principal=row["requester"])
            since.where("tenant = ? AND created_at > ?", it.tenant or "", row["created_at"])
            return since.page(db, "number DESC", 1, _LATER_MESSAGES, "preview, created_at")
    return Page.of([], 1, 1)

"""A run's page."""

import sqlite3
from datetime import datetime

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic_core import from_json

from perdure_console import access
from perdure_console.runs.rows import Row
from perdure_console.runs.timeline import Timeline
from perdure_console.runs.timelines import Extent
from perdure_console.tables import links
from perdure_console.tables.rows import row_of
from perdure_console.tables.selection import Page, terms_of
from perdure_console.web.filters import Count, Filtering
from perdure_console.web.pages import cards, values
from perdure_console.web.session import Fields, TheRun
from perdure_console.web.visit import Visit, Visiting
from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal
from perdure_shared.wire.links import path_of
from perdure_shared.wire.replies import ENDED

router = APIRouter(include_in_schema=False)


_STEPS = 100


async def _standing(visit: Visit, address: Address, at: int | None) -> tuple[Fields | None, sqlite3.Row]:
    """What its service says of it, if that answers, and what the index does. Either refuses a stranger."""
    status = await visit.session.ask_once("workflow", address.name, "status", id=address.id, steps=0, at=at)
    if row_of(visit.db, address) is None:  # it may have begun just now
        await visit.session.index()
    await visit.tail_of(address)
    if (row := row_of(visit.db, address)) is None:
        raise Refusal("not_found", f"{address} never began")
    return status, row


@router.get("/runs/{name}/{id}")
async def run(
    visit: Visiting, filters: Filtering, named: TheRun, status: str = "", at: Count = None, generation: Count = None
) -> Response:
    address = visit.address(named)
    standing, row = await _standing(visit, address, at)
    if at and standing:
        at = standing["version"]
    if at or generation == row["generation"]:
        generation = None
    timeline = await visit.timeline(Extent(address, generation, at))
    is_past = bool(at or generation)
    described = await visit.session.ask_once("workflow", address.name, "describe")
    is_removed = described is None and await visit.session.is_removed("workflow", address.name)
    if generation:  # what its service says is of the latest
        standing = None
    waits = None if is_past else await cards.waited_for(visit, address, standing)
    may_control = not is_past and access.may_control(row["owner"], visit.caller)
    is_ending = not is_past and row["unwinding_error"] is not None and not (row["ended"] or row["stalled"])
    may_restart = may_control and visit.may_use(described) and not is_ending
    terms = terms_of(filters.q)
    rows = [it for it in reversed(timeline.rows) if status in ("", it.status) and (not terms or it.matches(terms))]
    page = Page.of(rows, filters.page, _STEPS)
    shown = page.showing(page.items[::-1])
    return visit.live_page(
        "run",
        address=address,
        row=row,
        standing=standing,
        timeline=timeline,
        page=shown,
        scale=_scale(list(shown.items), None if is_past else visit.now),
        at=at,
        is_past=is_past,
        is_ending=is_ending,
        is_removed=is_removed,
        restart_warning=_restart_warning(standing),
        is_served=described is not None,
        waits=waits,
        cause=links.cause_of(visit.db, address),
        may_control=may_control,
        may_keep=timeline.outcomes_to_keep(visit.caller) if may_restart else None,
        **_outcome(row, standing, timeline, is_past=is_past),
    )


def _restart_warning(standing: Fields | None) -> str:
    has_unread = standing is not None and standing["unread_signals"]
    return " Nothing is undone" + (", and its unread signals are dropped." if has_unread else ".")


def _outcome(row: sqlite3.Row, standing: Fields | None, timeline: Timeline, *, is_past: bool) -> Fields:
    if standing is not None:
        status, error = standing["status"], standing["error"]
    elif is_past and timeline.end:
        status, error = timeline.end.TOPIC, timeline.end.error
    elif is_past:
        status, error = "", None
    else:
        status = row["status"]
        error = from_json(row["error"] or "null")
    return {"status": status, "error": error, "has_ended": status in ENDED}


def _scale(rows: list[Row], now: datetime | None) -> tuple[datetime, datetime] | None:
    """From when to when the bars of these rows reach."""
    spans = [span for row in rows for span in row.spans]
    if not spans:
        return None
    start = min(span.start for span in spans)
    return start, max(start, *(span.end or now or span.start for span in spans))


@router.get("/runs/{name}/{id}/value")
async def whole_value(visit: Visiting, filters: Filtering, named: TheRun, at: Count = None) -> Response:
    """Its state, progress or metadata."""
    address = visit.address(named)
    standing, row = await _standing(visit, address, at)
    whole = (standing or {}) | {"metadata": from_json(row["metadata"])}
    return values.show(visit, whole, filters.page, title=f"{address.name} / {address.id}", back=path_of(address))

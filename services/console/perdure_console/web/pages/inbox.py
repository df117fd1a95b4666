"""The inbox: what needs this person, what they have decided, and all the asks that they may see."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import Response

from perdure_console import access
from perdure_console.tables.asks import HOLDS_UP
from perdure_console.tables.selection import Selection
from perdure_console.web.filters import Filtering
from perdure_console.web.pages import cards
from perdure_console.web.rendering import SCRIPT
from perdure_console.web.visit import Visit, Visiting

router = APIRouter(include_in_schema=False)

Kind = Literal["", "approval", "doubt", "question"]

_CARDS = 20
_AFTER_DOUBTS = 2**48
_LINGER_SECONDS = 60
_MY_DECISIONS = "(SELECT ask, verdict, at FROM decisions WHERE person = ?) CROSS JOIN asks ON number = ask"


@router.get("/console.js")
async def script() -> Response:
    return Response(SCRIPT, media_type="text/javascript")


@router.get("/")
async def inbox(
    visit: Visiting,
    filters: Filtering,
    kind: Kind = "",
    name: str = "",
    order: Literal["", "newest"] = "",
    opened: Annotated[float | None, Query(allow_inf_nan=False)] = None,
    start: Annotated[int | None, Query(gt=-(2**62), lt=2**62)] = None,
) -> Response:
    """Doubts first, since each holds a key and perhaps a lock. What is decided while one looks keeps its place."""
    now, (is_open, *values) = visit.now.timestamp(), access.is_open_to(visit.caller)
    opened = opened or now
    found = access.meant_for(visit.caller).equal(kind=kind, name=name).matching(filters.q)
    found.where(f"({is_open}) OR updated_at >= ?", *values, max(opened, now - _LINGER_SECONDS))
    filters.in_time(found, "+created_at", visit.now)
    rank = f"(kind != 'doubt') * {_AFTER_DOUBTS} {'-' if order else '+'} number"
    columns = f"{cards.COLUMNS}, {rank} AS rank"
    page = None if start is None else found.page_from(visit.db, rank, start, _CARDS, columns)
    if page is None or not page.items:
        page = filters.page_of(visit.db, found, rank, _CARDS, columns)
        start = page.items[0]["rank"] if page.number > 1 else None
    return visit.live_page(
        "inbox",
        live=visit.here_with(opened=opened, page=None, start=start),
        next=page.items and visit.here_with(opened=None, page=None, start=page.items[-1]["rank"] + 1),
        page=page.showing(await cards.cards_of(visit, page.items)),
        names=await _names(visit),
    )


@router.get("/decided")
async def decided(visit: Visiting, filters: Filtering, kind: Kind = "", name: str = "", verdict: str = "") -> Response:
    found = access.visible_asks(visit.caller, _MY_DECISIONS, visit.caller.principal)
    return await _table(visit, filters, found.equal(kind=kind, name=name, verdict=verdict), "at", is_mine=True)


@router.get("/requests")
async def requests(
    visit: Visiting, filters: Filtering, kind: Kind = "", name: str = "", status: str = "", within: str = ""
) -> Response:
    found = access.visible_asks(visit.caller).equal(kind=kind, name=name, status=status)
    if within:
        found.where(HOLDS_UP, within)
    return await _table(visit, filters, found, "created_at")


async def _table(visit: Visit, filters: Filtering, found: Selection, time: str, *, is_mine: bool = False) -> Response:
    filters.in_time(found.matching(filters.q), time, visit.now)
    order, columns = ("at DESC", f"{cards.COLUMNS}, verdict, at") if is_mine else ("number DESC", cards.COLUMNS)
    page = filters.page_of(visit.db, found, order, columns=columns)
    shown = page.showing(await cards.cards_of(visit, page.items, 200))
    return visit.live_page("requests", page=shown, is_mine=is_mine, names=await _names(visit))


async def _names(visit: Visit) -> list[str]:
    return sorted({*await visit.served_names("agent"), *await visit.served_names("workflow")})

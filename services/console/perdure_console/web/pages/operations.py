"""For operators: the overview, limits and their queues, deliveries, and tenants."""

import sqlite3
from datetime import timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.responses import Response

from perdure_console import access
from perdure_console.lists import describe_delivery
from perdure_console.tables import limits
from perdure_console.tables.conversations import IS_ON_ITS_OWN
from perdure_console.tables.selection import Page, Selection
from perdure_console.web.filters import Filtering
from perdure_console.web.forms import Form, own_path
from perdure_console.web.pages import values
from perdure_console.web.rendering import with_query
from perdure_console.web.session import Id
from perdure_console.web.visit import Visit, Visiting, go
from perdure_shared.domain.identity import READ
from perdure_shared.errors import Refusal
from perdure_shared.wire.queries import Overview

router = APIRouter(include_in_schema=False)

_BUSIEST_LIMITS = 5
_TENANTS_IN_USE = """
EXISTS (SELECT 1 FROM runs WHERE tenant = tenants.tenant)
OR EXISTS (SELECT 1 FROM conversations WHERE tenant = tenants.tenant)
"""
_TENANT_FIGURES = """
tenant, (SELECT count(*) FROM runs WHERE tenant = tenants.tenant) AS runs,
(SELECT count(*) FROM conversations WHERE tenant = tenants.tenant) AS conversations,
(SELECT count(*) FROM asks WHERE status = 'pending' AND tenant = tenants.tenant) AS waiting
"""


@router.get("/overview")
async def overview(visit: Visiting, hours: Annotated[int, Query(ge=1, le=720)] = 1) -> Response:
    figures = await visit.session.service.overview(Overview(hours=hours), visit.caller)
    first, second, *_ = figures["activity"]
    width: timedelta = second["at"] - first["at"]
    errored_runs = access.visible("runs", visit.caller).equal(status="errored").between("changed_at", first["at"], None)
    errored_turns = access.visible("submissions", visit.caller).equal(status="errored")
    errored_turns.where(IS_ON_ITS_OWN).between("updated_at", first["at"], None)
    questions = Selection("asks").equal(status="pending", kind="question", tenant=visit.caller.tenant)
    counted = {"errored_runs": errored_runs, "errored_turns": errored_turns, "questions": questions}
    return visit.live_page(
        "overview",
        figures=figures | {name: found.count(visit.db) for name, found in counted.items()},
        limits=Page.of([(row["key"], limits.status_of(row, visit.now)) for row in _busiest(visit)], 1, _BUSIEST_LIMITS),
        hours=hours,
        width=width,
        has_notifier=await visit.has_notifier(),
    )


def _busiest(visit: Visit) -> sqlite3.Cursor:
    return limits.visible(visit.caller.tenant, visit.now).rows(visit.db, limits.BUSIEST_FIRST, _BUSIEST_LIMITS)


@router.get("/limits")
async def all_limits(visit: Visiting, filters: Filtering, only: Literal["", "with a queue", "in use"] = "") -> Response:
    visit.caller.require(READ, "see the limits")
    found = limits.visible(visit.caller.tenant, visit.now).matching(filters.q)
    if only:
        found.where("waiting > 0" if only == "with a queue" else "in_use > 0")
    page = filters.page_of(visit.db, found, limits.BUSIEST_FIRST)
    shown = [(row["key"], limits.status_of(row, visit.now)) for row in page.items]
    return visit.live_page("limits", page=page.showing(shown))


@router.get("/limits/{key}")
async def limit(visit: Visiting, filters: Filtering, key: Id, only: Literal["", "waiting", "in use"] = "") -> Response:
    visit.caller.require(READ, "see the limits")
    row = limits.visible(visit.caller.tenant, visit.now).equal(key=key).first(visit.db)
    if row is None:
        raise Refusal("not_found", "there is no such limit, or nothing uses it now")
    found = Selection("tickets").equal(key=row["key"], tenant=visit.caller.tenant)
    if only:
        found.equal(has_place=only == "in use")
    found.where("until IS NULL OR until >= ?", visit.now.timestamp()).matching(filters.q)
    page = filters.page_of(visit.db, found, "has_place DESC, priority DESC, since")
    return visit.live_page("limit", it=limits.status_of(row, visit.now), page=page)


@router.get("/deliveries")
async def deliveries(visit: Visiting, filters: Filtering, name: str = "", status: str = "") -> Response:
    visit.caller.require(READ, "see the deliveries")
    found = access.visible("deliveries", visit.caller).equal(name=name, status=status).matching(filters.q)
    page = filters.page_of(visit.db, filters.in_time(found, "created_at", visit.now), "number DESC")
    shown = page.showing([describe_delivery(row) for row in page.items])
    return visit.live_page("deliveries", page=shown, names=await visit.served_names("channel"))


@router.get("/deliveries/{name}/{id}")
async def delivery(visit: Visiting, filters: Filtering, name: str, id: Id) -> Response:
    visit.caller.require(READ, "see the deliveries")
    if (row := access.visible("deliveries", visit.caller).equal(name=name, id=id).first(visit.db)) is None:
        raise Refusal("not_found", "there is no such delivery")
    back = with_query("/deliveries", tenant=visit.tenant)
    return values.show(visit, describe_delivery(row), filters.page, title=f"A delivery through {name}", back=back)


@router.post("/deliveries/{name}/{id}/resend")
async def resend(visit: Visiting, form: Form, name: str, id: str) -> Response:
    await visit.session.tell("channel", name, "resend", id=id)
    return go(own_path(form.get("back"), "/deliveries"))


@router.get("/tenants")
async def tenants(visit: Visiting, filters: Filtering) -> Response:
    """Staff who may not read can still name the tenant that they act in."""
    if not visit.is_staff:
        raise Refusal("forbidden", "only the staff of an app with tenants can choose among them")
    found = Selection("tenants").where("?", visit.may_read_all).where(_TENANTS_IN_USE).matching(filters.q)
    return visit.live_page("tenants", page=filters.page_of(visit.db, found, "tenant", columns=_TENANT_FIGURES))

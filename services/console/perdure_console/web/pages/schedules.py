"""Schedules: the list, the page of each, and the forms that make, change and control them."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from fastapi import APIRouter
from fastapi.responses import Response

from perdure_console import access
from perdure_console.web import schema_forms
from perdure_console.web.filters import Filtering
from perdure_console.web.forms import Form, own_path, zone_in
from perdure_console.web.pages import values
from perdure_console.web.rendering import with_query
from perdure_console.web.schema_forms import Field, Given
from perdure_console.web.session import Fields
from perdure_console.web.visit import Visit, Visiting, go
from perdure_shared.domain.address import RUNTIME
from perdure_shared.domain.identity import OPERATE
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.events.schedules import Definition, Missed, Overlap, ScheduleState

router = APIRouter(include_in_schema=False)

Kind = Literal["workflow", "agent"]

_TIMING = ("when", "timezone", "missed", "overlap")


class Listed(NamedTuple):
    row: sqlite3.Row
    plan: ScheduleState
    is_served: bool  # or else it does not tick
    may_control: bool


async def _listed(visit: Visit, rows: Sequence[sqlite3.Row]) -> list[Listed]:
    async def is_served(row: sqlite3.Row) -> bool:
        if not row["declared"]:
            return has_notifier
        with suppress(Refusal):
            return has_notifier and await visit.session.ask_once("schedule", row["name"], "describe") is not None
        return False

    has_notifier = await visit.has_notifier()
    served = await asyncio.gather(*map(is_served, rows))
    listed = []
    for row, has_a_service in zip(rows, served, strict=True):
        plan = ScheduleState.model_validate_json(row["plan"])
        listed.append(Listed(row, plan, has_a_service, access.may_control(row["owner"], visit.caller)))
    return listed


def _find(visit: Visit, name: str) -> sqlite3.Row | None:
    """One that was made at run time keeps its name, also if a later deploy declares another."""
    found = access.visible("schedules", visit.caller).equal(name=name)
    return found.where("declared OR tenant = ?", visit.caller.tenant or "").first(visit.db, "declared")


async def _the_one(visit: Visit, name: str) -> Listed:
    if (row := _find(visit, name)) is None:
        raise Refusal("not_found", f"there is no schedule {name!r:.80} that {visit.caller.principal} may see")
    return (await _listed(visit, [row]))[0]


@router.get("/schedules")
async def schedules(
    visit: Visiting, filters: Filtering, status: str = "", made: Literal["", "declared", "at run time"] = ""
) -> Response:
    found = access.visible("schedules", visit.caller).equal(status=status)
    if made:
        found.equal(declared=made == "declared")
    page = filters.page_of(visit.db, found.matching(filters.q), "name, tenant")
    targets = []
    for kind in get_args(Kind):
        targets += [f"{kind} {name}" for name in await visit.usable_names(kind, await visit.served_names(kind))]
    return visit.live_page("schedules", page=page.showing(await _listed(visit, page.items)), targets=targets)


@router.get("/schedules/{name}")
async def schedule(visit: Visiting, name: str) -> Response:
    listed = await _the_one(visit, name)
    definition = listed.plan.definition
    target = await visit.session.ask_once(definition.kind, definition.target, "describe")
    return visit.live_page("schedule", it=listed, may_edit=visit.may_use(target) and "messages" not in definition.body)


@router.get("/schedules/{name}/value")
async def whole_value(visit: Visiting, filters: Filtering, name: str) -> Response:
    body = (await _the_one(visit, name)).plan.definition.body
    back = with_query(f"/schedules/{name}", tenant=visit.tenant)
    return values.show(visit, body, filters.page, title=f"What the schedule {name} starts with", back=back)


async def _input_field(visit: Visit, kind: str, target: str) -> Field:
    described = await visit.session.describe(kind, target)
    visit.require_use(described, f"schedule the {kind} {target!r}")
    if kind == "agent":
        return Field("text", "Message", is_required=True)
    return schema_forms.field_of(described["input_schema"], "Input")


def _form(visit: Visit, field: Field, given: Given, refusal: PerdureError | None = None, **more: object) -> Response:
    choices = {"missed": get_args(Missed), "overlap": get_args(Overlap)}
    return visit.form_page("schedule_form", refusal, field=field, given=given, choices=choices, **more)


def _kind_and_name(target: str) -> tuple[str, str]:
    kind, _, name = target.partition(" ")
    if kind not in get_args(Kind):
        raise Refusal("invalid", "target: give `workflow NAME` or `agent NAME`")
    return kind, name


@router.get("/schedule")
async def new_form(visit: Visiting, target: str) -> Response:
    return _form(visit, await _input_field(visit, *_kind_and_name(target)), {"target": target})


@router.post("/schedule")
async def make(visit: Visiting, form: Form) -> Response:
    kind, target = _kind_and_name(form.get("target", ""))
    field = await _input_field(visit, kind, target)
    name = form.get("name", "")
    try:
        if name and _find(visit, name) is not None:
            raise Refusal("conflict", f"There is a schedule named {name!r} already.")
        return await _put(visit, name, {kind: target}, field, form)
    except PerdureError as refusal:
        return _form(visit, field, form, refusal)


async def _editable(visit: Visit, name: str) -> tuple[Definition, Field, Given]:
    listed = await _the_one(visit, name)
    definition = listed.plan.definition
    visit.caller.check_access(definition.principal, OPERATE, f"the schedule {name!r}")
    if listed.row["declared"] or "messages" in definition.body:
        raise Refusal("conflict", "this schedule is declared by the app, or has messages, so only code can change it")
    field = await _input_field(visit, definition.kind, definition.target)
    field, given = schema_forms.filled_in(field, "input", definition.body.get("prompt") or definition.body.get("input"))
    return definition, field, given


@router.get("/schedules/{name}/edit")
async def edit_form(visit: Visiting, name: str) -> Response:
    definition, field, given = await _editable(visit, name)
    given |= definition.model_dump(include=set(_TIMING)) | {"timezone": definition.timing.timezone, "zone": "UTC"}
    return _form(visit, field, given, name=name, definition=definition)


@router.post("/schedules/{name}/edit")
async def edit(visit: Visiting, form: Form, name: str) -> Response:
    definition, field, _ = await _editable(visit, name)
    kept = {key: definition.body.get(key) for key in ("metadata", "conversation", "output_schema")}
    try:
        return await _put(visit, name, {definition.kind: definition.target, **kept}, field, form)
    except PerdureError as refusal:
        return _form(visit, field, form, refusal, name=name, definition=definition)


async def _put(visit: Visit, name: str, body: Fields, field: Field, form: Given) -> Response:
    body["prompt" if "agent" in body else "input"] = schema_forms.value_of(field, "input", form, zone_in(form))
    await visit.session.tell("schedule", RUNTIME, "put", id=name, **body, **{key: form.get(key) for key in _TIMING})
    return go(with_query(f"/schedules/{name}", tenant=visit.tenant))


@router.post("/schedules/{name}/{verb}")
async def control(
    visit: Visiting, form: Form, name: str, verb: Literal["pause", "resume", "trigger", "delete"]
) -> Response:
    if verb == "delete":
        await visit.session.tell("schedule", RUNTIME, "delete", id=name)
    else:
        await visit.session.control_schedule(name, verb)
    return go(own_path(form.get("back"), with_query("/schedules", tenant=visit.tenant)))

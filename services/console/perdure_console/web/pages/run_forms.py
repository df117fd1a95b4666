"""The forms that start, signal and control a run."""

import asyncio
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import Response

from perdure_console.runs.timelines import Extent
from perdure_console.tables.rows import row_of
from perdure_console.web import schema_forms
from perdure_console.web.forms import Form, zone_in
from perdure_console.web.schema_forms import Field, Given
from perdure_console.web.session import TheRun
from perdure_console.web.visit import Visit, Visiting, go
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import OPERATE
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.wire.links import path_of

router = APIRouter(include_in_schema=False)

_SIGNAL_SECONDS = 1


async def _start_form(visit: Visit, name: str, given: Given, refusal: PerdureError | None = None) -> Response:
    workflow = await visit.session.describe("workflow", name)
    visit.require_use(workflow, f"start the workflow {name!r}")
    field = schema_forms.field_of(workflow["input_schema"], "Input")
    return visit.form_page("start", refusal, workflow=workflow, field=field, given=given)


@router.get("/start")
async def start_form(visit: Visiting, name: str) -> Response:
    return await _start_form(visit, name, {})


@router.post("/runs/{name}")
async def start(visit: Visiting, form: Form, name: str) -> Response:
    field = schema_forms.field_of((await visit.session.describe("workflow", name))["input_schema"], "Input")
    try:
        input = schema_forms.value_of(field, "input", form, zone_in(form))
        receipt = await visit.session.tell("workflow", name, "start", id=form.get("id"), input=input)
    except PerdureError as refusal:
        return await _start_form(visit, name, form, refusal)
    return go(path_of(Address("workflow", name, receipt["id"], visit.tenant)))


async def _payload_field(visit: Visit, address: Address, given: Given) -> Field:
    """Of the signal that the run waits for, if the form is for that."""
    signal = given.get("signal") if "awaited" in given else None
    await visit.tail_of(address)
    awaited = (await visit.timeline(Extent(address))).awaited_signals()
    schema = next((it.signal_schema for it in awaited if it.signal == signal), None)
    return schema_forms.field_of(schema or {}, "Payload")


async def _signal_form(visit: Visit, address: Address, given: Given, refusal: PerdureError | None = None) -> Response:
    field = await _payload_field(visit, address, given)
    row = row_of(visit.db, address)
    visit.caller.check_access(None if row is None else row["owner"], OPERATE, address)
    return visit.form_page("signal", refusal, address=address, field=field, given=given)


@router.get("/runs/{name}/{id}/signal")
async def signal_form(visit: Visiting, named: TheRun, signal: str = "") -> Response:
    return await _signal_form(visit, visit.address(named), {"signal": signal, "awaited": "yes"} if signal else {})


@router.post("/runs/{name}/{id}/signal")
async def signal(visit: Visiting, form: Form, named: TheRun) -> Response:
    """A payload is checked only once the run reads it, so this waits a moment to see."""
    address = visit.address(named)
    name = form.get("signal")
    field = await _payload_field(visit, address, form)
    known = (await visit.timeline(Extent(address))).rejected_signals()
    try:
        if form.get("shape", field.kind) != field.kind:
            raise Refusal("conflict", f"Nothing was sent: the run no longer waits for {name!r}.")
        payload = schema_forms.value_of(field, "payload", form, zone_in(form))
        await visit.session.tell_about(address, "signal", name=name, payload=payload)
    except PerdureError as refusal:
        return await _signal_form(visit, address, form, refusal)
    deadline = visit.world.clock.monotonic() + _SIGNAL_SECONDS
    timeline = await visit.timeline(Extent(address))
    while timeline.is_about_to_read(name) and visit.world.clock.monotonic() < deadline:
        await asyncio.sleep(0.05)
        timeline = await visit.timeline(Extent(address))
    for row in timeline.rejected_signals()[len(known) :]:
        if row.id == name:
            rejection = Refusal(
                "invalid", f"The run rejected a signal {name!r}, and still waits: {row.details[-1].text}"
            )
            return await _signal_form(visit, address, form, rejection)
    return go(path_of(address))


@router.post("/runs/{name}/{id}/{verb}")
async def control(
    visit: Visiting, form: Form, named: TheRun, verb: Literal["pause", "resume", "cancel", "restart"]
) -> Response:
    body = {
        "reason": form.get("reason"),
        "from_step": form.get("from_step"),
        "keep_signals": "keep_signals" in form or None,
    }
    await visit.session.tell_about(named, verb, **body)
    return go(path_of(named))

"""The page of one approval, doubt or question, and what its forms do."""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic_core import from_json

from perdure_console import access
from perdure_console.tables.asks import AskKind
from perdure_console.tables.selection import Selection
from perdure_console.web import schema_forms
from perdure_console.web.filters import Filtering
from perdure_console.web.forms import Form, own_path, zone_in
from perdure_console.web.pages import cards, transcript, values
from perdure_console.web.schema_forms import Field, Given
from perdure_console.web.session import Id
from perdure_console.web.visit import Visit, Visiting, go
from perdure_shared.domain.identity import READ
from perdure_shared.errors import HTTP_STATUSES, PerdureError, Refusal
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.commands import owner_of
from perdure_shared.wire.links import path_of_ask

router = APIRouter(include_in_schema=False)

_WHOLE_CHARACTERS = 500_000


def _find(visit: Visit, kind: AskKind, id: str) -> sqlite3.Row:
    owner = owner_of(id, kind)
    if (row := access.visible_asks(visit.caller).equal(id=id, kind=kind).first(visit.db)) is not None:
        return row
    if Selection("asks").equal(id=id, kind=kind, tenant=visit.caller.tenant).count(visit.db):
        visit.caller.require(READ, f"see this {kind}, which is another's")
    raise Refusal("not_found", f"{owner} has no such {kind}, or was pruned or erased")


async def _schema_of(visit: Visit, row: sqlite3.Row, which: str) -> Json:
    """None if a deploy has removed its action. While its service is down this raises, or a form would change shape."""
    owner = owner_of(row["id"], "id")
    with suppress(Refusal):
        return (await visit.session.ask(owner.kind, owner.name, "action", action=row["action"]))[which]
    return None


async def _result_field(visit: Visit, row: sqlite3.Row) -> Field:
    return schema_forms.field_of(await _schema_of(visit, row, "output_schema") or {}, "Result")


async def _editable(visit: Visit, row: sqlite3.Row) -> tuple[dict[str, Field], Given]:
    """The fields that an approver may change, and what they hold."""
    asked = from_json(row["descriptor"])
    fields = {}
    given = Given()
    if not asked["may_change"] or (schema := await _schema_of(visit, row, "input_schema")) is None:
        return {}, {}
    known = schema_forms.field_of(schema, "Input").parts
    for key in asked["may_change"]:
        field = known.get(key) or Field("json", schema_forms.label_of(key))
        fields[key], held = schema_forms.filled_in(field, schema_forms.name_of("edit", key), asked["input"].get(key))
        given |= held
    return fields, given


async def _context(visit: Visit, row: sqlite3.Row) -> list[Json]:
    owner = owner_of(row["id"], "approval")
    with suppress(Refusal):
        detail = await visit.session.ask_once(owner.kind, owner.name, "approval", approval=row["id"])
        return list(detail["context"]) if detail else []
    return []


async def _page(
    visit: Visit, kind: AskKind, id: str, status: int = 200, given: Given | None = None, **notes: object
) -> Response:
    row = _find(visit, kind, id)
    path = path_of_ask(kind, id)
    (card,) = await cards.cards_of(visit, [row], _WHOLE_CHARACTERS)
    more: dict[str, object] = {"given": given or {}}
    if kind == "approval" and card.is_open and card.place.kind == "agent":
        context = await _context(visit, row)
        more["context"] = transcript.entries_of(context, lambda index: f"{path}/context?part={index}", [row["action"]])
    if kind == "approval" and card.may_decide:
        more["editable"], held = await _editable(visit, row)
        if "edits" not in (given or {}):
            more["given"] = held | (given or {})
    if kind == "doubt" and card.is_open:
        more["result"] = await _result_field(visit, row)
    earlier = Selection("asks").equal(place=row["place"], replaced_by=id).first(visit.db)
    return visit.live_page(kind, status, live=path, card=card, earlier=earlier, **more, **notes)


async def _carry_out(visit: Visit, kind: AskKind, id: str, form: Given, act: Callable[[], Awaitable[Json]]) -> Response:
    """A refusal is shown on the ask's own page, with what was typed. Otherwise it goes back to where the form was."""
    try:
        receipt = await act()
    except PerdureError as refusal:
        await visit.session.index()
        row = _find(visit, kind, id)
        if refusal.code in ("conflict", "not_found") and (row["status"] != "pending" or row["decided_by"]):
            return go(f"{path_of_ask(kind, id)}?late=1")
        return await _page(visit, kind, id, HTTP_STATUSES.get(refusal.code, 500), form, problem=refusal.message)
    if receipt["duplicate"]:
        return go(f"{path_of_ask(kind, id)}?late=1")
    return go(own_path(form.get("back"), path_of_ask(kind, receipt.get("approval", id))))


@router.get("/approvals/{id}")
async def approval(visit: Visiting, id: Id, late: bool = False) -> Response:
    return await _page(visit, "approval", id, late=late)


@router.get("/doubts/{id}")
async def doubt(visit: Visiting, id: Id, late: bool = False) -> Response:
    return await _page(visit, "doubt", id, late=late)


@router.get("/questions/{id}")
async def question(visit: Visiting, id: Id, late: bool = False) -> Response:
    return await _page(visit, "question", id, late=late)


@router.get("/approvals/{id}/value")
@router.get("/doubts/{id}/value")
@router.get("/questions/{id}/value")
async def whole_value(visit: Visiting, filters: Filtering, id: Id) -> Response:
    kind = visit.request.scope["path"].split("/")[1].removesuffix("s")
    row = _find(visit, kind, id)
    asked = from_json(row["descriptor"])
    for decision in Selection("decisions").equal(ask=row["number"]).where("answer IS NOT NULL").rows(visit.db, "at"):
        asked["answer"] = from_json(decision["answer"])
    return values.show(visit, asked, filters.page, title=row["title"], back=path_of_ask(kind, row["id"]), exact=True)


@router.get("/approvals/{id}/context")
async def whole_context(visit: Visiting, filters: Filtering, id: Id) -> Response:
    row = _find(visit, "approval", id)
    back = path_of_ask("approval", row["id"])
    return values.show(visit, await _context(visit, row), filters.page, title="What led to an approval", back=back)


async def _changes(visit: Visit, id: str, form: Given) -> dict[str, Json] | None:
    row = _find(visit, "approval", id)
    fields, _ = await _editable(visit, row)
    if " ".join(field.kind for field in fields.values()) != form["edits"]:
        raise Refusal("invalid", "Nothing was done: the action's fields are not as they were when this page was shown.")
    shown = from_json(row["descriptor"])["input"]
    zone = zone_in(form)
    typed = {key: schema_forms.edit_of(it, schema_forms.name_of("edit", key), form, zone) for key, it in fields.items()}
    return {key: value for key, value in typed.items() if dumps(value) != dumps(shown.get(key))} or None


@router.post("/approvals/{id}/{verb}")
async def decide(visit: Visiting, form: Form, id: Id, verb: Literal["approve", "reject"]) -> Response:
    async def act() -> Json:
        changes = await _changes(visit, id, form) if verb == "approve" and "edits" in form else None
        return await visit.session.decide(id, verb, reason=form.get("reason"), changes=changes)

    return await _carry_out(visit, "approval", id, form, act)


@router.post("/doubts/{id}/{outcome}")
async def settle(visit: Visiting, form: Form, id: Id, outcome: Literal["happened", "did-not-happen"]) -> Response:
    async def act() -> Json:
        row = _find(visit, "doubt", id)
        result = None
        if outcome == "did-not-happen" and cards.is_still_running(visit, from_json(row["descriptor"])):
            if "has_stopped" not in form:
                raise Refusal(
                    "conflict", "Nothing was done: the attempt may still be running. Make sure that it is not."
                )
        elif outcome == "happened" and any(name.startswith("result") for name in form):
            field = await _result_field(visit, row)
            result = schema_forms.value_of(field, "result", form, zone_in(form))
        verdict = {"happened": outcome == "happened", "result": result, "reason": form.get("reason")}
        return await visit.session.settle(id, **verdict)

    return await _carry_out(visit, "doubt", id, form, act)


@router.post("/questions/{id}/answer")
async def answer(visit: Visiting, form: Form, id: Id) -> Response:
    async def act() -> Json:
        row = _find(visit, "question", id)
        field = schema_forms.field_of(from_json(row["descriptor"])["schema"], "Answer")
        value = schema_forms.value_of(field, "answer", form, zone_in(form))
        return await visit.session.tell("agent", row["name"], "answer", question=row["id"], answer=value)

    return await _carry_out(visit, "question", id, form, act)

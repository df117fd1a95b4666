"""The pages. They work without script, which only keeps them current."""

import asyncio
from contextlib import suppress
from typing import Literal, get_args
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse, Response

from perdure_console.web import forms
from perdure_console.web.forms import Form
from perdure_console.web.rendering import SCRIPT, render
from perdure_console.web.session import Fields, InSession, Session, TheConversation, TheRun
from perdure_console.web.timeline import Timeline
from perdure_shared.domain.address import ALL, Address
from perdure_shared.errors import PerdureError
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import RunState, owner_of
from perdure_shared.wire.links import path_of
from perdure_shared.wire.replies import ENDED

router = APIRouter(include_in_schema=False)

_ROWS = 50
_TIMELINE_PAGES = 3
_MESSAGES = 200


def _go(path: str) -> Response:
    return RedirectResponse(path, 303)


async def _names(session: Session, kind: str) -> list[str]:
    """A page of a list is still of use while that service is down."""
    with suppress(PerdureError):
        return list((await session.wire.query(kind, ALL, "names", {}, timeout=0))["names"])
    return []


@router.get("/console.js")
async def script() -> Response:
    return Response(SCRIPT, media_type="text/javascript")


@router.get("/")
async def inbox(request: Request, session: InSession) -> Response:
    async def detail(approval: Fields) -> Fields:
        with suppress(PerdureError):  # its service is down, or it cannot be read
            owner = owner_of(approval["id"], "approval")
            return await session.wire.query(owner.kind, owner.name, "approval", {"approval": approval["id"]}, timeout=0)
        return {"approval": approval, "context": []}

    approvals, doubts = await session.inbox()
    details = await asyncio.gather(*map(detail, approvals["items"]))
    return render(
        request, "inbox", approvals=details, doubts=doubts["items"], more=approvals["cursor"] or doubts["cursor"]
    )


@router.get("/approvals/{id}")
async def approval(request: Request, session: InSession, id: str, late: bool = False) -> Response:
    return render(request, "approval", detail=await session.approval(unquote(id)), late=late)


@router.post("/approvals/{id}/{verb}")
async def decide(session: InSession, form: Form, id: str, verb: Literal["approve", "reject"]) -> Response:
    try:
        late = (await session.decide(unquote(id), verb, reason=form.get("reason")))["duplicate"]
    except PerdureError as refusal:
        if refusal.code != "conflict" or (await session.approval(unquote(id)))["approval"]["status"] == "pending":
            raise
        late = True
    return _go(f"/approvals/{quote(unquote(id), safe='')}{'?late=1' * late}")


@router.post("/doubts/{id}/{outcome}")
async def settle(session: InSession, form: Form, id: str, outcome: Literal["happened", "did-not-happen"]) -> Response:
    result = form.get("result") if outcome == "happened" else None
    if result is not None and result.lstrip()[:1] in '{["':
        result = forms.json_or_text(result)
    await session.settle(unquote(id), happened=outcome == "happened", result=result, reason=form.get("reason"))
    return _go("/")


@router.get("/runs")
async def runs(
    request: Request, session: InSession, name: str = "", status: str = "", tag: str = "", cursor: str = ""
) -> Response:
    filters = {"name": name, "status": status, "metadata": forms.metadata_from([tag]), "cursor": cursor}
    page = await session.ask(
        "workflow", ALL, "list", limit=_ROWS, **{it: given for it, given in filters.items() if given}
    )
    chosen = {"name": name, "status": status, "tag": tag}
    return render(
        request, "runs", page=page, chosen=chosen, names=await _names(session, "workflow"), states=get_args(RunState)
    )


@router.get("/start")
async def start_form(request: Request, session: InSession, name: str) -> Response:
    workflow = await session.describe("workflow", name)
    return render(request, "start", workflow=workflow, fields=forms.fields_of(workflow["input_schema"]), given={})


@router.post("/runs/{name}")
async def start(request: Request, session: InSession, form: Form, name: str) -> Response:
    workflow = await session.describe("workflow", name)
    try:
        input = forms.input_from(form, workflow["input_schema"])
        receipt = await session.tell("workflow", name, "start", id=form.get("id"), input=input)
    except PerdureError as refusal:
        fields = forms.fields_of(workflow["input_schema"])
        return render(request, "start", 400, workflow=workflow, fields=fields, given=form, problem=refusal.message)
    return _go(path_of(Address("workflow", name, receipt["id"], session.wire.tenant)))


@router.get("/runs/{name}/{id}")
async def run(request: Request, session: InSession, address: TheRun, at: int | None = None) -> Response:
    status, commits = await session.ask_about(address, "status", steps=0, at=at), list[Json]()
    page: Fields = {"next": 0}
    for _ in range(_TIMELINE_PAGES):
        if page["next"] is not None:
            page = await session.ask_about(address, "commits", after=page["next"], abridged=True, latest=not at)
            commits += [it for it in page["commits"] if at is None or it["version"] <= at]
    at = at and status["version"]
    is_cut = commits[-1]["version"] < status["version"]
    timeline = Timeline(commits, session.wire.clock.now(), status["status"] in ENDED or is_cut or at is not None)
    live = None if at or is_cut else page["position"]
    return render(request, "run", address=address, run=status, timeline=timeline, at=at, is_cut=is_cut, position=live)


@router.post("/runs/{name}/{id}/{verb}")
async def control(
    session: InSession, form: Form, address: TheRun, verb: Literal["pause", "resume", "cancel", "restart", "signal"]
) -> Response:
    body = {"reason": form.get("reason"), "from_step": form.get("from_step")}
    if verb == "signal":
        body = {"name": form.get("signal"), "payload": forms.json_in(form, "payload")}
    await session.tell_about(address, verb, **body)
    return _go(path_of(address))


@router.get("/conversations")
async def conversations(request: Request, session: InSession, name: str = "", cursor: str = "") -> Response:
    page = await session.ask("agent", ALL, "conversations", limit=_ROWS, name=name or None, cursor=cursor or None)
    return render(request, "conversations", page=page, name=name, names=await _names(session, "agent"))


@router.get("/chat")
async def new_conversation(session: InSession, name: str) -> Response:
    await session.describe("agent", name)
    return _go(path_of(Address("agent", name, session.wire.entropy.new_id()[:16], session.wire.tenant)))


@router.get("/conversations/{name}/{id}")
async def conversation(
    request: Request, session: InSession, address: TheConversation, at: int | None = None
) -> Response:
    position = None if at else 0
    with suppress(PerdureError):  # first, so that no later commit is missed; a new conversation has none
        position = None if at else (await session.ask_about(address, "commits", after=2**62))["position"]
    state, agent = await session.ask_about(address, "state", at=at), await session.describe("agent", address.name)
    at = at and state["version"]
    history = await session.ask_about(address, "history", at=at, latest=True, limit=_MESSAGES)
    turns = await session.ask("agent", ALL, "list", name=address.name, conversation=address.id, limit=1)
    last = next(iter(turns["items"]), None) if at is None else None
    shown = {"state": state, "history": history, "last": last, "actions": agent["actions"], "position": position}
    return render(request, "conversation", address=address, at=at, **shown)


@router.post("/conversations/{name}/{id}/{verb}")
async def send(session: InSession, form: Form, address: TheConversation, verb: Literal["submit", "cancel"]) -> Response:
    body = {"prompt": form.get("prompt", "")} if verb == "submit" else {"submission_id": form.get("submission")}
    await session.tell_about(address, verb, **body)
    return _go(f"{path_of(address)}#end")


async def _events(request: Request, session: Session, address: Address, after: int) -> Response:
    try:
        verdict = await session.ask_about(address, "verify")
    except PerdureError as refusal:
        if refusal.code != "corrupt":
            raise
        verdict = {"fault": refusal.message}
    page: Fields = {"commits": [], "next": None}
    try:
        page = await session.ask_about(address, "commits", after=after, limit=2 * _ROWS)
    except PerdureError as refusal:
        if refusal.code != "corrupt":  # which the page says
            raise
    return render(request, "events", address=address, verdict=verdict, page=page)


@router.get("/runs/{name}/{id}/log")
async def run_events(request: Request, session: InSession, address: TheRun, after: int = 0) -> Response:
    return await _events(request, session, address, after)


@router.get("/conversations/{name}/{id}/log")
async def conversation_events(
    request: Request, session: InSession, address: TheConversation, after: int = 0
) -> Response:
    return await _events(request, session, address, after)


@router.get("/overview")
async def overview(request: Request, session: InSession, hours: int = 1) -> Response:
    async def schedules() -> list[Json] | None:
        with suppress(PerdureError):
            return list((await session.wire.query("schedule", ALL, "list", {}, timeout=0))["items"])
        return None

    figures = await session.ask("workflow", ALL, "overview", hours=hours)
    failed = await session.ask("channel", ALL, "list", status="failed", limit=20)
    return render(
        request, "overview", figures=figures, hours=hours, schedules=await schedules(), failed=failed["items"]
    )


@router.post("/schedules/{name}/{verb}")
async def control_schedule(
    session: InSession, form: Form, name: str, verb: Literal["pause", "resume", "trigger"]
) -> Response:
    await session.control_schedule(name, verb)
    return _go("/overview")


@router.post("/deliveries/{name}/{id}/resend")
async def resend(session: InSession, form: Form, name: str, id: str) -> Response:
    await session.tell("channel", name, "resend", id=id)
    return _go("/overview")

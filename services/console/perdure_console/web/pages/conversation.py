"""A conversation's page: its transcript, with marks for all that left no message, and the forms to take part."""

import math
import sqlite3
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Path, Query
from fastapi.responses import Response
from pydantic import TypeAdapter, ValidationError

from perdure_console import access
from perdure_console.tables.conversations import IN_THIS_ONE
from perdure_console.tables.rows import place, row_of
from perdure_console.tables.selection import Selection
from perdure_console.web.filters import Count, Filtering
from perdure_console.web.forms import Form, own_path
from perdure_console.web.pages import cards, transcript, values
from perdure_console.web.rendering import time_of, with_query
from perdure_console.web.schema_forms import Given
from perdure_console.web.session import Fields, InSession, TheConversation
from perdure_console.web.visit import Visit, Visiting, go
from perdure_shared.domain.address import Address
from perdure_shared.errors import HTTP_STATUSES, PerdureError, Refusal, Unavailable
from perdure_shared.values.files import File, file_block, file_json
from perdure_shared.values.json import Json, dumps, validation_refusal
from perdure_shared.wire.links import path_of

router = APIRouter(include_in_schema=False)

MarkKind = Literal["mark", "ended", "ask", "asked", "cause"]

_MESSAGES = 60
_KEPT_MESSAGES = 300
_MARKS = 100  # of each kind, on one page
_QUEUED = 10


class Window(NamedTuple):
    """The messages of one page, and the span of time whose marks belong with them."""

    messages: list[Json]
    first: int = 0
    total: int = 0
    since: float = 0
    until: float = math.inf

    @property
    def end(self) -> int:
        return self.first + len(self.messages)


class Mark(NamedTuple):
    kind: MarkKind
    at: float
    row: sqlite3.Row


async def _window(visit: Visit, address: Address, before: int | None, kept_from: int | None, at: int | None) -> Window:
    """The latest page keeps the messages that it began with, so that none goes from under its reader."""

    async def read(**page: Json) -> Fields:
        return await visit.session.ask_about(address, "history", at=at, abridged=True, **page)

    total = (await read(after=2**62, limit=1))["total"]
    end = min(before or total, total)
    first = max(0, end - _MESSAGES)
    if end == total and kept_from is not None and total - _KEPT_MESSAGES <= kept_from < first:
        first = kept_from
    start, messages = max(0, first - 1), list[Json]()  # with one more, since that is where its span of time begins
    while (left := end - start - len(messages)) > 0:
        if not (page := (await read(after=start + len(messages), limit=left))["messages"]):
            raise Unavailable("the conversation was cleared while it was being read")
        messages += page
    since = time_of(messages.pop(0)["at"]).timestamp() if first else 0
    until = math.inf if end == total else time_of(messages[-1]["at"]).timestamp()
    return Window(messages, first, total, since, until)


def _marks(visit: Visit, address: Address, since: float, until: float) -> Iterator[Mark]:
    ended = _turns(address).where("status IN ('errored', 'aborted', 'skipped')")
    closed = access.visible_asks(visit.caller).equal(place=address.key).where("+status != 'pending'")
    sources: list[tuple[MarkKind, Selection, str, str]] = [
        ("cause", Selection("links").equal(target=address.key), "at", "*"),
        ("mark", Selection("marks").equal(place=address.key), "at", "*"),
        ("ask", closed, "+updated_at", "id, kind, title, status, decided_by"),
        ("asked", Selection("links").equal(source=address.key), "at", "*"),
        ("ended", ended, "+updated_at", "*"),
    ]
    for kind, found, time, columns in sources:
        found.where(f"{time} >= ? AND {time} < ?", since, until)
        for row in found.rows(visit.db, f"{time} DESC", _MARKS, columns=f"{time} AS time, {columns}"):
            yield Mark(kind, row["time"], row)


def _turns(address: Address) -> Selection:
    return Selection("submissions INDEXED BY submissions_by_conversation").where(IN_THIS_ONE, *place(address))


def _senders(visit: Visit, address: Address, window: Window) -> dict[str, str]:
    ids = dumps([it["submission_id"] for it in window.messages if it["source"] == "submission"]).decode()
    found = (
        Selection("submissions")
        .where(IN_THIS_ONE, *place(address))
        .where("id IN (SELECT value FROM json_each(?))", ids)
    )
    return {row["id"]: row["principal"] for row in found.rows(visit.db, "id", columns="id, principal")}


def _in_order(entries: list[transcript.Entry], marks: list[Mark]) -> Iterator[transcript.Entry | Mark]:
    """The messages keep their own order, which is not quite that of their times."""
    rest = sorted(marks, key=lambda it: it.at)
    for entry in entries:
        while rest and rest[0].at < entry.at.timestamp():
            yield rest.pop(0)
        yield entry
    yield from rest


async def _under_way(visit: Visit, address: Address, id: str, window: Window) -> Fields:
    """Of the turn that is running: why it waits, if it does, and which of its replies comes next."""
    status = await visit.session.ask_about(address, "status", submission_id=id)
    row = _turns(address).equal(id=id).first(visit.db)
    shown = sum(it["source"] == "model" and it["submission_id"] == id for it in window.messages)
    return status | {"step": max(shown, row["replies"] if row else 0) + 1}


def _position(window: Window) -> dict[str, int]:
    return {"before": window.end} if window.end < window.total else {"first": window.first}


async def _page(
    visit: Visit,
    address: Address,
    before: int | None = None,
    kept_from: int | None = None,
    at: int | None = None,
    status: int = 200,
    **notes: object,
) -> Response:
    session = visit.session
    row = row_of(visit.db, address) if visit.may_open(address) else None
    state = None
    agent = await session.ask_once("agent", address.name, "describe")
    if agent or row is None or not await session.is_removed("agent", address.name):
        state = await session.ask_about(address, "state", at=at)
        agent = agent or await session.describe("agent", address.name)
    window = await _window(visit, address, before, kept_from, at) if state else Window([])
    is_now = at is None and window.until == math.inf

    def whole(index: int) -> str:
        return with_query(path_of(address, f"/messages/{index}"), at=at)

    entries = transcript.entries_of(window.messages, whole, agent["actions"] if agent else (), window.first)
    marks = []
    if row is not None and at is None:
        marks = list(_marks(visit, address, max(window.since, row["cleared_at"] or 0), window.until))
    more: Fields = dict.fromkeys(("waits", "queued", "begun", "turn"))
    if row is not None and is_now:
        more["waits"] = await cards.waited_for(visit, address, state)
        more["queued"] = _turns(address).equal(status="pending").page(visit.db, "number", 1, _QUEUED)
        more["begun"] = _turns(address).where("status IN ('running', 'waiting')").page(visit.db, "number", 1, _QUEUED)
        if state and state["running"]:
            more["turn"] = await _under_way(visit, address, state["running"], window)
    owner = row["owner"] if row and row["claimed"] else None
    may_control = at is None and access.may_control(owner, visit.caller)
    return visit.live_page(
        "conversation",
        status,
        live=with_query(path_of(address), at=at, **_position(window)),
        address=address,
        row=row,
        state=state,
        window=window,
        lines=list(_in_order(entries, marks)),
        senders=_senders(visit, address, window),
        page_size=_MESSAGES,
        at=at and state and state["version"],
        is_now=is_now,
        may_control=may_control,
        may_write=may_control and (agent is None or visit.may_use(agent)),
        **more,
        **notes,
    )


@router.get("/chat")
async def new_conversation(visit: Visiting, name: str) -> Response:
    await visit.session.describe("agent", name)
    return go(path_of(Address("agent", name, visit.world.entropy.new_id()[:16], visit.tenant)))


@router.get("/conversations/{name}/{id}")
async def conversation(
    visit: Visiting,
    named: TheConversation,
    before: Count = None,
    first: Annotated[int | None, Query(ge=0)] = None,
    at: Count = None,
    turn: str = "",
) -> Response:
    """With `turn`, the page that has the beginning of that submission."""
    address = visit.address(named)
    if turn and visit.may_open(address) and (index := await _first_message_of(visit, address, turn)) is not None:
        return go(f"{with_query(path_of(address), before=index + _MESSAGES)}#m{index}-0")
    return await _page(visit, address, before, first, at)


async def _first_message_of(visit: Visit, address: Address, submission_id: str) -> int | None:
    """By halving, since messages are all but in the order of their times."""
    if (row := _turns(address).equal(id=submission_id).first(visit.db)) is None:
        return None

    async def read(after: int, limit: int) -> Fields:
        body = {"conversation": address.id, "after": after, "limit": limit, "abridged": True}
        page = await visit.session.ask_once("agent", address.name, "history", **body)
        return page or {"total": 0, "messages": []}

    low = 0
    high = (await read(0, 1))["total"]
    while high - low > 1:
        middle = (low + high) // 2
        if not (messages := (await read(middle, 1))["messages"]):
            break
        if time_of(messages[0]["at"]).timestamp() < row["created_at"]:
            low = middle
        else:
            high = middle
    for index, message in enumerate((await read(low, _MESSAGES))["messages"], low):
        if message["submission_id"] == submission_id:
            return index
    return None


@router.get("/conversations/{name}/{id}/messages/{index}")
async def whole_message(
    visit: Visiting,
    filters: Filtering,
    named: TheConversation,
    index: Annotated[int, Path(ge=0, lt=2**63)],
    at: Count = None,
) -> Response:
    page = await visit.session.ask_about(named, "history", after=index, limit=1, at=at)
    if not page["messages"]:
        raise Refusal("not_found", f"{named} has no such message")
    title = f"Message {index + 1} of {named.name} / {named.id}"
    return values.show(visit, page["messages"][0], filters.page, title=title, back=path_of(named))


@router.get("/conversations/{name}/{id}/state")
async def whole_state(visit: Visiting, filters: Filtering, named: TheConversation, at: Count = None) -> Response:
    state = (await visit.session.ask_about(named, "state", at=at))["state"]
    return values.show(visit, state, filters.page, title=f"State of {named.name} / {named.id}", back=path_of(named))


@router.get("/conversations/{name}/{id}/draft")
async def draft(session: InSession, named: TheConversation, submission: str, cursor: str = "") -> Response:
    """What is new of a reply, at once: a browser has only six connections for all its tabs."""
    chunks = await session.ask_about(named, "stream", submission_id=submission, cursor=cursor or None)
    return Response(dumps(chunks), media_type="application/json")


def _submission(form: Given) -> Fields:
    if "file" not in form:
        return {"prompt": form.get("prompt", "")}
    try:
        file = TypeAdapter(File).validate_json(form["file"])
    except ValidationError as error:
        raise validation_refusal(error, "the attachment") from None
    words = [{"type": "text", "text": form["prompt"]}] if form.get("prompt", "").strip() else []
    return {"messages": [{"role": "user", "content": [file_block(file_json(file)), *words]}]}


@router.post("/conversations/{name}/{id}/{verb}")
async def send(visit: Visiting, form: Form, named: TheConversation, verb: Literal["submit", "cancel"]) -> Response:
    try:
        body = _submission(form) if verb == "submit" else {"submission_id": form.get("submission")}
        await visit.session.tell_about(named, verb, **body)
    except PerdureError as refusal:
        status = HTTP_STATUSES.get(refusal.code, 500)
        typed = form.get("prompt")
        return await _page(visit, visit.address(named), status=status, unsent=refusal.message, typed=typed)
    return go(own_path(form.get("back"), path_of(named)) + "#end")

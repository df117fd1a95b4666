"""One request for a page: who asks, what they may see, and how the page is kept current."""

import asyncio
import sqlite3
from datetime import datetime
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import RedirectResponse, Response
from markupsafe import Markup

from perdure_console import access, reading
from perdure_console.runs.timeline import Timeline
from perdure_console.runs.timelines import Extent, Timelines
from perdure_console.tables.rows import row_of
from perdure_console.web.markdown import Rendered
from perdure_console.web.rendering import render, spelled_out, with_query
from perdure_console.web.session import Fields, InSession, Session
from perdure_shared.domain.address import ALL, Address
from perdure_shared.domain.identity import OPERATE, READ, Caller
from perdure_shared.errors import HTTP_STATUSES, PerdureError, Refusal
from perdure_shared.ports import Record
from perdure_shared.values.json import digest

_NO_FILTERS = ("tenant", "page", "zone", "opened", "start", "order", "by", "at", "generation")
_MARKDOWN_CHARACTERS = 150_000  # rendered for one request, since all others wait meanwhile
_FRESH_SECONDS = 10  # a page also depends on the time, on scopes, and on which services run


class Unchanged(Exception):
    """The browser has this page as it is."""


class Visit:
    def __init__(self, request: Request, session: Session, caller: Caller, stamp: str) -> None:
        self.request = request
        self.session = session
        self.caller = caller
        self.world = session.service.world
        self.stamp = stamp
        self.now: datetime = self.world.clock.now()
        self.may_read_all = caller.has(READ)
        self.may_operate = caller.has(OPERATE)
        self.is_staff = False
        self._markdown_left = _MARKDOWN_CHARACTERS

    @property
    def db(self) -> sqlite3.Connection:
        return self.session.service.index.db

    @property
    def tenant(self) -> str | None:
        """For links: the one that was named."""
        return self.session.wire.tenant

    @property
    def is_filtered(self) -> bool:
        return any(value for name, value in self.request.query_params.items() if name not in _NO_FILTERS)

    def prose(self, text: str) -> Markup:
        """What there is no time for stays as it was written, until the page is next brought up to date."""
        rendered: Rendered = self.request.app.state.rendered
        if text not in rendered:
            if self._markdown_left < 0:
                return Markup('<p class="text">{}</p>').format(spelled_out(text))
            self._markdown_left -= len(text)
        return Markup(spelled_out(rendered.html_of(text)))

    @cached_property
    def needs_me(self) -> int:
        return access.meant_for(self.caller).where(*access.is_open_to(self.caller)).count(self.db)

    def may_open(self, address: Address) -> bool:
        if address.kind == "ledger":
            return self.may_read_all
        return access.may_read(self.db, address, self.caller)

    def address(self, named: Address) -> Address:
        """What the path means to this caller."""
        return named._replace(tenant=self.caller.tenant)

    async def tail_of(self, address: Address) -> Record:
        """Refuses whoever may not read its commits."""
        if (row := row_of(self.db, address)) is not None:
            self.caller.check_access(row["owner"], READ, address)
        elif not self.may_read_all:
            raise Refusal("not_found", f"there is no {address}")
        return await reading.tail_of(self.world, address)

    async def timeline(self, extent: Extent) -> Timeline:
        timelines: Timelines = self.request.app.state.timelines
        return await timelines.of(extent)

    async def served_names(self, kind: str) -> list[str]:
        """A list is still of use while that service is down."""
        answer = await self.session.ask_once(kind, ALL, "names")
        return list(answer["names"]) if answer else []

    async def usable_names(self, kind: str, served: list[str]) -> list[str]:
        """The workflows that this person may start, or the agents that they may write to."""
        asking = (self.session.ask_once(kind, name, "describe") for name in served)
        return [it["name"] for it in await asyncio.gather(*asking) if it and self.may_use(it)]

    async def has_notifier(self) -> bool:
        return await self.session.ask_once("schedule", ALL, "names") is not None

    def may_use(self, described: Fields | None) -> bool:
        if described is None:
            return False
        return (scope := _scope_to_use(described)) is None or self.caller.has(scope)

    def require_use(self, described: Fields, to: str) -> None:
        if (scope := _scope_to_use(described)) is not None:
            self.caller.require(scope, to)

    def here_with(self, **changes: object) -> str:
        """This page's own address, with other parameters."""
        given = self.request.query_params
        kept = {name: given.getlist(name) for name in given if any(given.getlist(name)) or name == "part"}
        return with_query(self.request.scope["path"], **kept | changes)

    def page(self, template: str, status: int = 200, /, **values: object) -> Response:
        return render(self.request, template, status, **values)

    def form_page(self, template: str, refusal: PerdureError | None, /, **values: object) -> Response:
        """Blank, or again with what was typed and why that was refused."""
        if refusal is None:
            return self.page(template, **values)
        return self.page(template, HTTP_STATUSES.get(refusal.code, 500), problem=refusal.message, **values)

    def live_page(self, template: str, status: int = 200, /, *, live: str | None = None, **values: object) -> Response:
        """The script asks for `live` again and again, and shows what has changed."""
        return self.page(template, status, live=live or self.here_with(), **values)


def _scope_to_use(described: Fields) -> str | None:
    return described.get("start_scope") or described.get("submit_scope")


def go(path: str) -> Response:
    return RedirectResponse(path, 303)


async def _visit(request: Request, session: InSession) -> Visit:
    world = session.service.world
    caller = await session.caller()
    stamp = digest(await world.log.end(), world.clock.now().timestamp() // _FRESH_SECONDS, session.person)
    if request.method == "GET" and request.headers.get("if-none-match") == stamp:
        raise Unchanged
    await session.index()
    visit = request.state.visit = Visit(request, session, caller, stamp)
    if world.access.has_tenants:
        visit.is_staff = caller.scopes != frozenset() and await world.access.tenant_of(session.person) is None
    return visit


Visiting = Annotated[Visit, Depends(_visit)]

"""The commits of a run or a conversation, as the log has them."""

import asyncio
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Path
from fastapi.responses import Response

from perdure_console import reading
from perdure_console.tables.selection import Page, terms_of
from perdure_console.web.filters import ROWS, Filtering, Filters
from perdure_console.web.pages import values
from perdure_console.web.session import Fields, TheConversation, TheRun, naming
from perdure_console.web.visit import Visit, Visiting
from perdure_shared.domain.address import Address
from perdure_shared.errors import Corrupt, Refusal
from perdure_shared.ports import Record
from perdure_shared.store import commits
from perdure_shared.values.json import Json
from perdure_shared.wire.links import path_of

router = APIRouter(include_in_schema=False)

InTheLog = Annotated[int, Path(ge=1, lt=2**63)]


@router.get("/runs/{name}/{id}/log")
async def run_events(visit: Visiting, filters: Filtering, run: TheRun, type: str = "") -> Response:
    return await _events(visit, filters, visit.address(run), type)


@router.get("/conversations/{name}/{id}/log")
async def conversation_events(visit: Visiting, filters: Filtering, named: TheConversation, type: str = "") -> Response:
    return await _events(visit, filters, visit.address(named), type)


@router.get("/runs/{name}/{id}/log/{sequence}")
async def run_commit(visit: Visiting, filters: Filtering, run: TheRun, sequence: InTheLog) -> Response:
    return await _commit(visit, filters, visit.address(run), sequence)


@router.get("/conversations/{name}/{id}/log/{sequence}")
async def conversation_commit(
    visit: Visiting, filters: Filtering, named: TheConversation, sequence: InTheLog
) -> Response:
    return await _commit(visit, filters, visit.address(named), sequence)


async def _events(visit: Visit, filters: Filters, address: Address, type: str) -> Response:
    """It reads all the commits, so it does not keep itself current."""
    tail = await visit.tail_of(address)
    terms = terms_of(filters.q)
    types: set[str] = set()
    found: list[int] = []
    async with aclosing(reading.records_of(visit.world, address, 0, tail, reading.version_of(tail))) as records:
        async for record in records:
            types.update(topics := commits.topics_in(record.headers))
            words = record.data.decode(errors="replace").casefold() if terms else ""
            if type in ("", *topics) and all(term in words for term in terms):
                found.append(record.sequence)
    page = Page.of(found[::-1], filters.page, ROWS)
    shown = await asyncio.gather(*(reading.record_at(visit.world, address, it) for it in page.items))
    verdict = await _verdict(visit, address)
    return visit.page(
        "events", address=address, verdict=verdict, types=sorted(types), page=page.showing(list(map(_listed, shown)))
    )


async def _verdict(visit: Visit, address: Address) -> Fields | None:
    try:
        return await visit.session.ask_once(address.kind, address.name, "verify", **naming(address))
    except Refusal as refusal:
        if refusal.code != "corrupt":
            raise
        return {"fault": refusal.message}


def _listed(record: Record) -> Json:
    listed = {
        "sequence": record.sequence,
        "version": reading.version_of(record),
        "types": commits.topics_in(record.headers),
    }
    try:
        return listed | {"commit": commits.decode(record.data)}
    except Corrupt as fault:
        return listed | {"fault": fault.message}


async def _commit(visit: Visit, filters: Filters, address: Address, sequence: int) -> Response:
    await visit.tail_of(address)
    commit = await reading.whole_commit(visit.world, address, sequence)
    title = f"Commit {commit['version']} of {address.name} / {address.id}"
    return values.show(visit, commit, filters.page, title=title, back=path_of(address))

"""The lists of runs, of conversations and of turns."""

from typing import Literal, get_args

from fastapi import APIRouter
from fastapi.responses import Response

from perdure_console import access
from perdure_console.lists import tagged, tags_from
from perdure_console.tables.conversations import IS_ON_ITS_OWN
from perdure_console.web.filters import Filtering
from perdure_console.web.visit import Visiting
from perdure_shared.wire.commands import RunState, SubmissionState

router = APIRouter(include_in_schema=False)

_RUN_HAS = "instr(words, ?) OR instr(error_words, ?)"
_CONVERSATION_HAS = "instr(words, ?) OR number IN (SELECT within FROM submissions WHERE instr(submissions.words, ?))"
_WITH_ITS_LAST_TURN = """
*, (SELECT status FROM submissions INDEXED BY submissions_by_conversation
    WHERE name = conversations.name AND conversation = conversations.id AND tenant = conversations.tenant
    ORDER BY status IN ('running', 'waiting') DESC, number DESC LIMIT 1) AS status
"""


@router.get("/runs")
async def runs(
    visit: Visiting,
    filters: Filtering,
    name: str = "",
    status: str = "",
    tag: str = "",
    owner: str = "",
    by: Literal["", "start"] = "",
) -> Response:
    time = "created_at" if by else "changed_at"
    found = access.visible("runs" if by or tag else "runs INDEXED BY runs_by_change", visit.caller)
    tagged(found, "runs", tags_from([tag])).equal(name=name, status=status, owner=owner)
    filters.in_time(found.matching(filters.q, _RUN_HAS), time, visit.now)
    page = filters.page_of(visit.db, found, "number DESC" if by else "changed_at DESC, number DESC")
    names = await visit.served_names("workflow")
    startable = await visit.usable_names("workflow", names)
    return visit.live_page("runs", page=page, names=names, startable=startable, states=get_args(RunState))


@router.get("/conversations")
async def conversations(
    visit: Visiting, filters: Filtering, name: str = "", status: str = "", owner: str = ""
) -> Response:
    found = access.visible("conversations INDEXED BY conversations_by_change", visit.caller)
    found.equal(name=name, owner=owner).matching(filters.q, _CONVERSATION_HAS)
    if status:
        found.where("number IN (SELECT within FROM submissions WHERE status = ?)", status)
    filters.in_time(found, "updated_at", visit.now)
    page = filters.page_of(visit.db, found, "updated_at DESC, number DESC", columns=_WITH_ITS_LAST_TURN)
    names = await visit.served_names("agent")
    willing = await visit.usable_names("agent", names)
    return visit.live_page("conversations", page=page, names=names, willing=willing)


@router.get("/turns")
async def turns(
    visit: Visiting,
    filters: Filtering,
    name: str = "",
    status: str = "",
    tag: str = "",
    conversation: str = "",
    source: Literal["", "client", "schedule", "workflow", "agent", "own"] = "",
) -> Response:
    is_narrow = tag or conversation
    found = access.visible("submissions" if is_narrow else "submissions INDEXED BY submissions_by_change", visit.caller)
    tagged(found, "submissions", tags_from([tag])).equal(name=name, status=status, conversation=conversation)
    if source == "own":
        found.where(IS_ON_ITS_OWN)
    else:
        found.equal(source=source)
    filters.in_time(found.matching(filters.q), "updated_at", visit.now)
    page = filters.page_of(visit.db, found, "updated_at DESC, number DESC")
    return visit.live_page(
        "turns", page=page, names=await visit.served_names("agent"), states=get_args(SubmissionState)
    )

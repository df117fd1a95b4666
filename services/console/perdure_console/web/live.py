"""Server-sent events. A stream ends after a few minutes, so that its reader signs in again as it reconnects."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Request
from fastapi.responses import StreamingResponse

from perdure_console.web.session import Session
from perdure_shared.domain.address import Address
from perdure_shared.errors import PerdureError, Unavailable
from perdure_shared.values.json import Json, digest, dumps

Event = tuple[str, str, Json]  # its name, id and data
Poll = Callable[[str | None], Awaitable[list[Event]]]

_STREAMS = 500
_SECONDS = 300
_POLL_SECONDS = 0.7


async def stream(request: Request, poll: Poll, last: str | None, pause: float = _POLL_SECONDS) -> StreamingResponse:
    """The first poll comes before the response, so that a refusal gets its own status."""
    state = request.app.state
    loop = asyncio.get_running_loop()
    if state.streams >= _STREAMS:
        raise Unavailable(f"the console already has {_STREAMS} open streams")
    first = await poll(last)

    async def lines(events: list[Event], last: str | None) -> AsyncIterator[bytes]:
        ends_at = loop.time() + _SECONDS
        state.streams += 1
        try:
            yield b"retry: 1000\n\n"
            while loop.time() < ends_at and not state.is_stopping():
                for name, last, data in events:
                    yield b"event: %b\nid: %b\ndata: %b\n\n" % (name.encode(), last.encode(), dumps(data))
                    if name == "end":
                        return
                yield b":\n\n"
                await asyncio.sleep(pause)
                events = await poll(last)
        except PerdureError as error:
            yield b"event: problem\ndata: %b\n\n" % dumps({"code": error.code, "detail": error.message})
        finally:
            state.streams -= 1

    return StreamingResponse(lines(first, last), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


def inbox(session: Session) -> Poll:
    async def poll(last: str | None) -> list[Event]:
        approvals, doubts = ([it["id"] for it in page["items"]] for page in await session.inbox())
        id = digest(approvals, doubts)
        return [] if id == last else [("change", id, {"approvals": approvals, "doubts": doubts})]

    return poll


def commits(session: Session, address: Address) -> Poll:
    async def poll(last: str | None) -> list[Event]:
        try:
            page = await session.ask_about(address, "commits", after=last or 0)
        except PerdureError as refusal:
            if refusal.code != "not_found" or address.kind != "agent":
                raise
            await session.describe(address.kind, address.name)
            return []  # a conversation needs no start
        return [("change", str(page["position"]), page["commits"])] if page["commits"] else []

    return poll


def chunks(session: Session, address: Address, submission: str) -> Poll:
    async def poll(last: str | None) -> list[Event]:
        page = await session.ask_about(address, "stream", submission_id=submission, cursor=last, wait=2)
        if page["done"]:
            return [("end", last or "0.0.0", {"status": page["status"]})]
        return [("chunk", chunk["cursor"], chunk) for chunk in page["chunks"]]

    return poll

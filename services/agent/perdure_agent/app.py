"""The agent service's app: the service, with a typed subscriber for each query. FastStream hosts it."""

from collections.abc import Iterable

from perdure_agent.agent import Agent
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.items import HistoryItem
from perdure_agent.conversation.turn import Submission
from perdure_agent.service import AgentService
from perdure_shared.aio.tasks import wait_for_event
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.query_server import Reply
from perdure_shared.engine.service import PAGE_BYTES
from perdure_shared.errors import Refusal
from perdure_shared.values.json import dumps
from perdure_shared.wire import queries
from perdure_shared.wire.replies import ConversationStatus, SubmissionStatus
from perdure_shared.world import World


def create_app(world: World, agents: Iterable[Agent]) -> AgentService:
    service = AgentService(world, agents)
    for name in service.agents:
        _subscribe(service, name)
    return service


def _subscribe(service: AgentService, name: str) -> None:
    subscriber, connected = service.queries_of[name].subscriber, service.agents[name]

    @subscriber("status")
    async def status(query: queries.SubmissionQuery, caller: Caller) -> SubmissionStatus:
        def has_ended(conversation: Conversation) -> bool:
            return _find(conversation, query.submission_id).end is not None

        conversation = await service.load(
            caller.address("agent", name, query.conversation), caller, query.wait, has_ended
        )
        return conversation.view(_find(conversation, query.submission_id), service.world.clock.now())

    @subscriber("stream")
    async def stream(query: queries.StreamQuery, caller: Caller) -> Reply:
        return await _next_chunks(service, caller.address("agent", name, query.conversation), query, caller)

    @subscriber("history")
    async def history(page: queries.HistoryPage, caller: Caller) -> Reply:
        conversation = await service.load_at(caller.address("agent", name, page.conversation), caller, page.at)
        items = conversation.history
        if (max(0, len(items) - page.limit) if page.latest else page.after) < conversation.transcript.forgotten:
            items = await service.old_history.whole(conversation)
        return _page_of(items, page)

    @subscriber("state")
    async def state(query: queries.ConversationQuery, caller: Caller) -> ConversationStatus:
        return (await service.load_at(caller.address("agent", name, query.conversation), caller, query.at)).summary()

    @subscriber("describe")
    async def describe(query: queries.Describe, caller: Caller) -> Reply:
        tools = {"tools": list(connected.tools), "actions": list(connected.actions)}
        return {"name": name, "description": connected.agent.description, **tools}


def _find(conversation: Conversation, submission_id: str) -> Submission:
    if (submission := conversation.submissions.get(submission_id)) is None:
        raise Refusal("not_found", f"{conversation.address} has no submission {submission_id!r}")
    return submission


async def _next_chunks(service: AgentService, address: Address, query: queries.StreamQuery, caller: Caller) -> Reply:
    clock, subject = service.world.clock, service.chunks.subject(address, query.submission_id)
    deadline = clock.monotonic() + query.wait
    async with service.watch(address, caller) as (cached, changed):
        with service.chunks.watching(subject, changed):
            while True:
                changed.clear()
                # The end is looked at first: all chunks are stored before it, so none can be missed.
                submission = await service.repository.look(cached, lambda it: _find(it, query.submission_id))
                status = cached.aggregate.agenda.status_of(submission, clock.now())
                ended = submission.end is not None
                chunks = await service.chunks.read(subject, query.cursor)
                left = deadline - clock.monotonic()
                if chunks or ended or left <= 0 or service.stopping:
                    cursor = chunks[-1]["cursor"] if chunks else query.cursor
                    return {"chunks": chunks, "cursor": cursor, "status": status, "done": ended and not chunks}
                await wait_for_event(changed, left)


def _page_of(items: list[HistoryItem], page: queries.HistoryPage) -> Reply:
    if page.latest:
        return {"messages": [item.view() for item in items[-page.limit :]], "next": None, "total": len(items)}
    found, size = [], 0
    for item in items[page.after : page.after + page.limit]:
        found.append(item.view())
        if (size := size + len(dumps(item.content))) > PAGE_BYTES:
            break
    end = page.after + len(found)
    return {"messages": found, "next": end if end < len(items) else None, "total": len(items)}

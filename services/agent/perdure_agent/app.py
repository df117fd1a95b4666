"""The agent service's app: the service, with a typed subscriber for each query. FastStream hosts it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from perdure_agent import chat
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
from perdure_shared.store.forgetting import Forgotten
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire import queries
from perdure_shared.wire.replies import ConversationStatus, HistoryMessage, SubmissionStatus
from perdure_shared.wire.turns import FollowedTurn, Turn, Turns
from perdure_shared.world import World

T = TypeVar("T")


def create_app(world: World, agents: Iterable[Agent]) -> AgentService:
    service = AgentService(world, agents)
    for name in service.agents:
        _subscribe_to_turns(service, name)
        _subscribe_to_the_rest(service, name)
    return service


def _subscribe_to_turns(service: AgentService, name: str) -> None:
    """The queries about one submission."""
    subscriber = service.queries_of[name].subscriber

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
        def status_of(conversation: Conversation) -> tuple[str, bool]:
            submission = _find(conversation, query.submission_id)
            return conversation.agenda.status_of(submission, service.world.clock.now()), submission.end is not None

        address = caller.address("agent", name, query.conversation)
        (status, ended), chunks = await _next_chunks(service, address, query, caller, status_of, lambda it: it[1])
        return {"chunks": chunks, "cursor": _cursor(chunks, query), "status": status, "done": ended and not chunks}

    @subscriber("turn")
    async def turn(query: queries.TurnQuery, caller: Caller) -> FollowedTurn:
        def view(conversation: Conversation) -> tuple[Turn, int]:
            shown = chat.TurnView(conversation, _find(conversation, query.submission_id), caller)
            return shown.turn(service.world.clock.now(), query.from_step), conversation.commits

        def is_news(found: tuple[Turn, int]) -> bool:
            return found[0].ended_at is not None or found[1] > query.after

        address = caller.address("agent", name, query.conversation)
        (turn, version), chunks = await _next_chunks(service, address, query, caller, view, is_news)
        return FollowedTurn(**dict(turn), version=version, chunks=chunks, cursor=_cursor(chunks, query))


def _subscribe_to_the_rest(service: AgentService, name: str) -> None:
    subscriber = service.queries_of[name].subscriber
    connected = service.agents[name]

    @subscriber("turns")
    async def turns(query: queries.LatestTurns, caller: Caller) -> Turns:
        conversation = await service.load(caller.address("agent", name, query.conversation), caller)
        ids = chat.latest_ids(conversation, query.limit)
        now = service.world.clock.now()
        try:
            return chat.latest(conversation, ids, caller, now)
        except Forgotten:  # one reading of the log, and not one for each
            whole = await service.repository.read_afresh(conversation.address, conversation.commits, set(ids))
            return chat.latest(whole, ids, caller, now)

    @subscriber("history")
    async def history(page: queries.HistoryPage, caller: Caller) -> Reply:
        conversation = await service.load_at(caller.address("agent", name, page.conversation), caller, page.at)
        items = conversation.history
        first = max(0, len(items) - page.limit) if page.latest else page.after
        if first < conversation.transcript.forgotten:
            items = await service.old_history.whole(conversation)
        return _page_of(items, page)

    @subscriber("state")
    async def state(query: queries.ConversationQuery, caller: Caller) -> ConversationStatus:
        return (await service.load_at(caller.address("agent", name, query.conversation), caller, query.at)).summary()

    @subscriber("describe")
    async def describe(query: queries.Describe, caller: Caller) -> Reply:
        agent = connected.agent
        tools = {"tools": list(connected.tools), "actions": list(connected.actions)}
        return {"name": name, "description": agent.description, "submit_scope": agent.submit_scope, **tools}


def _find(conversation: Conversation, submission_id: str) -> Submission:
    if (submission := conversation.submissions.get(submission_id)) is None:
        raise Refusal("not_found", f"{conversation.address} has no submission {submission_id!r}")
    return submission


async def _next_chunks(
    service: AgentService,
    address: Address,
    query: queries.StreamQuery,
    caller: Caller,
    look: Callable[[Conversation], T],
    is_news: Callable[[T], bool],
) -> tuple[T, list[Json]]:
    clock = service.world.clock
    subject = service.chunks.subject(address, query.submission_id)
    deadline = clock.monotonic() + query.wait
    async with service.watch(address, caller) as (cached, changed):
        with service.chunks.watching(subject, changed):
            while True:
                changed.clear()
                # The end is looked at first: all chunks are stored before it, so none can be missed.
                found = await service.repository.look(cached, look)
                chunks = await service.chunks.read(subject, query.cursor)
                left = deadline - clock.monotonic()
                if chunks or is_news(found) or left <= 0 or service.stopping:
                    return found, chunks
                await wait_for_event(changed, left)


def _cursor(chunks: list[Json], query: queries.StreamQuery) -> str | None:
    return str(chunks[-1]["cursor"]) if chunks else query.cursor


def _page_of(items: list[HistoryItem], page: queries.HistoryPage) -> Reply:
    def view(item: HistoryItem) -> HistoryMessage:
        return item.abridged() if page.abridged else item.view()

    if page.latest:
        return {"messages": [view(item) for item in items[-page.limit :]], "next": None, "total": len(items)}
    found, size = [], 0
    for item in items[page.after : page.after + page.limit]:
        found.append(view(item))
        size += len(dumps(found[-1].content))
        if size > PAGE_BYTES:
            break
    end = page.after + len(found)
    return {"messages": found, "next": end if end < len(items) else None, "total": len(items)}

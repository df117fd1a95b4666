"""The agent service: the verbs and queries of each agent."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache, partial

from perdure_agent.agent import Agent
from perdure_agent.conversation import decisions
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import Submission
from perdure_agent.models.clients import Clients
from perdure_agent.turns.accounts import Accounts
from perdure_agent.turns.chunks import Chunks
from perdure_agent.turns.connected import ConnectedAgent
from perdure_agent.turns.planner import ConversationWork, first_events
from perdure_agent.turns.work import Shared
from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.settle import settle, settle_verb
from perdure_shared.aio.tasks import Tasks, wait_for_event
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.query_server import Query, Reply
from perdure_shared.engine.service import PAGE_BYTES, AggregateService
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import dumps
from perdure_shared.wire import commands, queries
from perdure_shared.wire.replies import ConversationStatus, SubmissionStatus
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_MCP_RETRY_SECONDS = 2


class AgentService(AggregateService[Conversation]):
    def __init__(self, world: World, agents: Iterable[Agent]) -> None:
        super().__init__(world, "agent", Conversation)
        self._chunks = Chunks(world)
        self._stop_hearing: Callable[[], Awaitable[None]] | None = None
        clients = cache(Clients)
        self._shared = Shared(self._chunks, Attempts(world), Accounts(world))
        self._held_up: dict[str, Unavailable] = {}
        self._tasks = Tasks()
        self._agents = {agent.name: ConnectedAgent(agent, world.settings, clients) for agent in agents}
        for name, connected in self._agents.items():
            report_hooks = frozenset(hook for hook in connected.agent.hooks if hook.startswith("on_workflow"))
            verbs = decisions.verbs(world.routing, report_hooks)
            verbs["settle"] = settle_verb(partial(self._settle, connected))
            answered = {
                "status": Query(queries.SubmissionQuery, partial(self._status, name)),
                "stream": Query(queries.StreamQuery, partial(self._stream, name)),
                "history": Query(queries.HistoryPage, partial(self._history, name)),
                "state": Query(queries.ConversationQuery, partial(self._state, name)),
                "describe": Query(queries.Describe, partial(_describe, connected)),
            }
            work = partial(ConversationWork, connected, self._shared)
            self.serve(name, verbs, answered, work, partial(first_events, connected))

    async def start(self) -> None:
        for connected in self._agents.values():
            try:
                await connected.start()
            except Unavailable as error:  # an MCP server that is down holds up only its own agent
                self._held_up[connected.agent.name] = error
        if self._held_up and len(self._held_up) == len(self._agents):
            raise next(iter(self._held_up.values()))
        self._stop_hearing = await self.world.bus.subscribe(self.world.subjects.chunked(), self._chunks.hear)
        await super().start()

    async def start_serving(self, name: str) -> None:
        if name not in self._held_up:
            return await super().start_serving(name)
        logger.warning("agent %r is not served yet: %s", name, self._held_up[name])
        self._tasks.spawn(self._serve_when_possible(self._agents[name]))

    async def _serve_when_possible(self, connected: ConnectedAgent) -> None:
        while connected.agent.name in self._held_up:
            await asyncio.sleep(_MCP_RETRY_SECONDS)
            with suppress(Unavailable):
                await connected.start()
                await super().start_serving(connected.agent.name)
                del self._held_up[connected.agent.name]

    async def finish_effects(self) -> None:
        await self._shared.attempts.finish()

    async def stop(self) -> None:
        await self._tasks.stop()
        await super().stop()
        await self._shared.attempts.stop()
        await self._shared.accounts.stop()
        if self._stop_hearing is not None:
            await self._stop_hearing()
        for connected in self._agents.values():
            await connected.stop()

    async def _settle(self, connected: ConnectedAgent, command: commands.Settle, caller: Caller) -> Verdict:
        conversation = await self.load(Address("agent", connected.agent.name, command.aggregate_id()), caller)
        return await settle(self._shared.attempts.ledger, connected.actions, conversation.actions, command, caller)

    async def _status(self, name: str, query: queries.SubmissionQuery, caller: Caller) -> SubmissionStatus:
        def has_ended(conversation: Conversation) -> bool:
            return _find(conversation, query.submission_id).end is not None

        conversation = await self.load(Address("agent", name, query.conversation), caller, query.wait, has_ended)
        return conversation.view(_find(conversation, query.submission_id), self.world.clock.now())

    async def _stream(self, name: str, query: queries.StreamQuery, caller: Caller) -> Reply:
        address = Address("agent", name, query.conversation)
        subject, deadline = (
            self._chunks.subject(address, query.submission_id),
            self.world.clock.monotonic() + query.wait,
        )
        async with self.watch(address, caller) as (cached, changed):
            with self._chunks.watching(subject, changed):
                while True:
                    changed.clear()
                    # The end is looked at first: all chunks are stored before it, so none can be missed.
                    submission = _find(cached.aggregate, query.submission_id)
                    status = cached.aggregate.agenda.status_of(submission, self.world.clock.now())
                    ended = submission.end is not None
                    chunks = await self._chunks.read(subject, query.cursor)
                    left = deadline - self.world.clock.monotonic()
                    if chunks or ended or left <= 0 or self.stopping:
                        cursor = chunks[-1]["cursor"] if chunks else query.cursor
                        return {"chunks": chunks, "cursor": cursor, "status": status, "done": ended and not chunks}
                    await wait_for_event(changed, left)

    async def _history(self, name: str, page: queries.HistoryPage, caller: Caller) -> Reply:
        entries = (await self.load_at(Address("agent", name, page.conversation), caller, page.at)).history
        if page.latest:
            return {"messages": [entry.view() for entry in entries[-page.limit :]], "next": None, "total": len(entries)}
        found, size = [], 0
        for entry in entries[page.after : page.after + page.limit]:
            found.append(entry.view())
            if (size := size + len(dumps(entry.content))) > PAGE_BYTES:
                break
        end = page.after + len(found)
        return {"messages": found, "next": end if end < len(entries) else None, "total": len(entries)}

    async def _state(self, name: str, query: queries.ConversationQuery, caller: Caller) -> ConversationStatus:
        return (await self.load_at(Address("agent", name, query.conversation), caller, query.at)).summary()


def _find(conversation: Conversation, submission_id: str) -> Submission:
    if (submission := conversation.submissions.get(submission_id)) is None:
        raise Refusal("not_found", f"{conversation.address} has no submission {submission_id!r}")
    return submission


async def _describe(connected: ConnectedAgent, query: queries.Describe, caller: Caller) -> Reply:
    return {
        "name": connected.agent.name,
        "description": connected.agent.description,
        "tools": list(connected.tools),
        "actions": list(connected.actions),
    }

"""The agent service: the verbs and queries of each agent."""

from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial

from perdure_agent.agent import Agent
from perdure_agent.chunks import Chunks
from perdure_agent.claude import default_client
from perdure_agent.conversation import Conversation
from perdure_agent.served import ServedAgent
from perdure_agent.turn import Submission
from perdure_agent.worker import Worker
from perdure_shared import messages, usage
from perdure_shared.commands import Verb
from perdure_shared.errors import Refusal
from perdure_shared.identity import Caller
from perdure_shared.lease import Lease
from perdure_shared.ports import World
from perdure_shared.queries import Answer, Query
from perdure_shared.service import PAGE_BYTES, AggregateService
from perdure_shared.subjects import Address
from perdure_shared.tasks import wait_for_event
from perdure_shared.values import dumps
from perdure_shared.views import ConversationStatus


class AgentService(AggregateService[Conversation]):
    def __init__(self, world: World, agents: Iterable[Agent]) -> None:
        super().__init__(world, "agent", Conversation)
        self._chunks = Chunks(world)
        self._stop_hearing: Callable[[], Awaitable[None]] | None = None
        shared_client = cache(default_client)
        self._agents = [ServedAgent(agent, world.settings, shared_client) for agent in agents]
        for served in self._agents:
            name = served.agent.name
            report_hooks = frozenset(hook for hook in served.agent.hooks if hook.startswith("on_workflow"))
            verbs: dict[str, Verb[Conversation]] = {
                "submit": Verb(messages.Submit, Conversation.submit),
                "cancel": Verb(messages.CancelSubmission, Conversation.cancel),
                "clear": Verb(messages.Clear, Conversation.clear),
                "add_messages": Verb(messages.AddMessages, Conversation.add_messages),
                "notified": Verb(messages.MarkNotified, Conversation.mark_notified, internal=True),
                "resolve": Verb(messages.Resolve, Conversation.resolve, internal=True),
                "report": Verb(messages.Report, partial(Conversation.report, hooks=report_hooks), internal=True),
            }
            queries = {
                "status": Query(messages.SubmissionQuery, partial(self._status, name)),
                "stream": Query(messages.StreamQuery, partial(self._stream, name)),
                "history": Query(messages.ConversationPage, partial(self._history, name)),
                "state": Query(messages.ConversationQuery, partial(self._state, name)),
                "commits": Query(messages.ConversationPage, partial(self.commits, name)),
                "describe": Query(messages.Describe, partial(_describe, served)),
            }
            self.serve(name, verbs, queries, partial(self._work, served))

    async def start(self) -> None:
        for served in self._agents:
            await served.start()
        self._stop_hearing = await self.world.bus.subscribe(self.world.subjects.chunked(), self._chunks.hear)
        await super().start()

    async def stop(self) -> None:
        await super().stop()
        if self._stop_hearing is not None:
            await self._stop_hearing()
        for served in self._agents:
            await served.stop()

    async def _work(self, served: ServedAgent, lease: Lease[Conversation]) -> None:
        await Worker(served, self._chunks, lease).work()

    async def _status(self, name: str, query: messages.SubmissionQuery, caller: Caller) -> Answer:
        def has_ended(conversation: Conversation) -> bool:
            return _find(conversation, query.submission_id).end is not None

        conversation = await self.load(Address("agent", name, query.conversation), query.wait, has_ended)
        return conversation.view(_find(conversation, query.submission_id), self.world.clock.now())

    async def _stream(self, name: str, query: messages.StreamQuery, caller: Caller) -> Answer:
        address = Address("agent", name, query.conversation)
        subject, deadline = (
            self._chunks.subject(address, query.submission_id),
            self.world.clock.monotonic() + query.wait,
        )
        async with self.watch(address) as (entry, changed):
            with self._chunks.watching(subject, changed):
                while True:
                    changed.clear()
                    # The end is looked at first: all chunks are stored before it, so none can be missed.
                    status = _find(entry.aggregate, query.submission_id).status(self.world.clock.now())
                    ended = _find(entry.aggregate, query.submission_id).end is not None
                    chunks = await self._chunks.read(subject, query.cursor)
                    left = deadline - self.world.clock.monotonic()
                    if chunks or ended or left <= 0 or self.stopping:
                        cursor = chunks[-1]["cursor"] if chunks else query.cursor
                        return {"chunks": chunks, "cursor": cursor, "status": status, "done": ended and not chunks}
                    await wait_for_event(changed, left)

    async def _history(self, name: str, page: messages.ConversationPage, caller: Caller) -> Answer:
        entries = (await self.load(Address("agent", name, page.conversation))).transcript.entries
        found, size = [], 0
        for entry in entries[page.after : page.after + page.limit]:
            found.append(entry.view())
            if (size := size + len(dumps(entry.content))) > PAGE_BYTES:
                break
        end = page.after + len(found)
        return {"messages": found, "next": end if end < len(entries) else None}

    async def _state(self, name: str, query: messages.ConversationQuery, caller: Caller) -> Answer:
        conversation = await self.load(Address("agent", name, query.conversation))
        return ConversationStatus(
            conversation=conversation.id,
            owner=conversation.owner,
            state=conversation.reports.state,
            usage=usage.total(conversation.spend),
            running=conversation.active.id if conversation.active else None,
            pending=len(conversation.pending),
        )


def _find(conversation: Conversation, submission_id: str) -> Submission:
    if (submission := conversation.submissions.get(submission_id)) is None:
        raise Refusal("not_found", f"{conversation.address} has no submission {submission_id!r}")
    return submission


async def _describe(served: ServedAgent, query: messages.Describe, caller: Caller) -> Answer:
    return {"name": served.agent.name, "description": served.agent.description, "tools": list(served.tools)}

"""Working on a conversation under one lease: the contexts of its turns, and what their streams are told."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import Submission
from perdure_agent.models.schemas import Schemas
from perdure_agent.turns import spans
from perdure_agent.turns.accounts import Accounts
from perdure_agent.turns.answers import Answers
from perdure_agent.turns.chunks import Chunks, ChunkWriter
from perdure_agent.turns.connected import ConnectedAgent
from perdure_agent.turns.context import TurnContext, TurnSource, enter_turn
from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.call import ActionCall
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.actions.work import ActionWork
from perdure_shared.admission.limiters import Limiters
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Job
from perdure_shared.events import conversations
from perdure_shared.events.event import Event
from perdure_shared.telemetry.tracing import Span


@dataclass(frozen=True)
class Shared:
    """What all the holders in one agent service use."""

    chunks: Chunks
    attempts: Attempts
    accounts: Accounts
    schemas: Schemas
    limiters: Limiters


class TurnWork(ActionWork[Conversation]):
    """All but the planning, which needs the effects, as they need this."""

    def __init__(self, connected: ConnectedAgent, shared: Shared, lease: Lease[Conversation]) -> None:
        super().__init__(lease, shared.attempts, shared.limiters)
        self.connected = connected
        self.accounts = shared.accounts
        self.schemas = shared.schemas
        self.answers = Answers()
        self._chunks = shared.chunks
        self._contexts: dict[str, TurnContext] = {}

    @property
    def deps(self) -> object:
        return self.world.resources.deps

    def context(self, submission_id: str) -> TurnContext:
        if submission_id not in self._contexts:
            subject = self._chunks.subject(self.aggregate.address, submission_id)
            stream = ChunkWriter(self._chunks, subject, self.lease.since)
            self._contexts[submission_id] = TurnContext(self.aggregate, submission_id, stream, self.deps)
        return self._contexts[submission_id]

    @property
    def unsent(self) -> list[str]:
        """The submissions with chunks that are not stored yet."""
        return [id for id, context in self._contexts.items() if context.stream.has_unsent]

    async def flush(self) -> None:
        for context in list(self._contexts.values()):
            await context.stream.flush()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        agenda = self.aggregate.agenda
        if (active := agenda.active) is not None and agenda.next_up(self.lease.now()) is active:
            context = self.context(active.id)
            calls = active.begun_turn.open_calls
            context.announce_status("running")
            context.announce_calls([it for it in calls if not (it.asked or it.action or it.question)])
        try:
            yield
            await self.flush()
        finally:
            for context in self._contexts.values():
                context.close()
            self.end_spans()

    def trace_of(self, events: Sequence[Event]) -> str | None:
        agenda = self.aggregate.agenda
        for event in events:
            ref = getattr(event, "ref", "")
            if (call := agenda.actions.open.get(ref)) is not None:
                return call.requester.trace
            id = getattr(event, "submission_id", None) or agenda.makers.get(ref)
            if id is not None and agenda.submissions[id].end is None:
                return self.context(id).span.traceparent
        return None

    def on_committed(self, events: Sequence[Event]) -> None:
        super().on_committed(events)
        agenda = self.aggregate.agenda
        now = self.lease.now()
        for event in events:
            id = getattr(event, "submission_id", None)
            if id is None or (submission := agenda.submissions[id]).end is not None or submission.turn is None:
                continue
            context = self.context(id)
            if isinstance(event, conversations.Replied) and not self.lease.closing:  # or else the successor will
                context.announce_calls(submission.turn.calls)
            elif isinstance(event, conversations.ToolReturned):
                context.announce_status("running")
                context.announce_result(submission.turn.call(event.call_id))
        for id, context in list(self._contexts.items()):
            context.announce_status(agenda.status_of(context.submission, now))
            if context.submission.end is not None:
                self._contexts.pop(id).close()
                self.answers.forget(id)

    # For the effects of actions

    @property
    def calls(self) -> ActionCalls:
        return self.aggregate.actions

    def _maker_of(self, call: ActionCall) -> Submission:
        return self.aggregate.submissions[call.request.submission_id or ""]

    def source_for(self, job: Job[Any], call: ActionCall) -> TurnSource:
        return TurnSource(job, self._maker_of(call), call.grants)

    @contextmanager
    def working_on(self, call: ActionCall) -> Iterator[None]:
        enter_turn(self.aggregate.address, self._maker_of(call).id)
        with super().working_on(call):
            yield

    def begin_span(self, call: ActionCall) -> Span:
        return spans.tool(self._maker_of(call).call_by_ref(call.ref), call.requester.trace)

    def end_span(self, span: Span, call: ActionCall) -> None:
        if call.end is not None:
            spans.describe_call(span, call.request.input, call.end.output, None)
        super().end_span(span, call)

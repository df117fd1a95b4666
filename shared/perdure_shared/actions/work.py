"""What the effects of an action call need of the conversation or run that makes it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from perdure_shared.actions.action import Action
from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.actions.ledger import LedgerEntry, key_of
from perdure_shared.admission.limiters import Limiters
from perdure_shared.admission.work import LimitedWork
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Job
from perdure_shared.events import actions
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import OF_A_CALL
from perdure_shared.store.commits import By, by
from perdure_shared.store.repository import A
from perdure_shared.store.tickets import Ticket
from perdure_shared.telemetry.tracing import Span
from perdure_shared.usercode.context import ContextSource

Actions = Mapping[str, Action[..., Any]]


class ActionWork(LimitedWork[A]):
    def __init__(self, lease: Lease[A], attempts: Attempts, limiters: Limiters) -> None:
        super().__init__(lease, limiters)
        self.attempts = attempts
        self.ledger = attempts.ledger
        self._call_spans: dict[str, Span] = {}

    @property
    @abstractmethod
    def calls(self) -> ActionCalls: ...

    @abstractmethod
    def source_for(self, job: Job[Any], call: ActionCall) -> ContextSource: ...

    @abstractmethod
    def begin_span(self, call: ActionCall) -> Span: ...

    def by(self, principal: str) -> By:
        """For a commit to the ledger."""
        return by(self.aggregate.by_service.sender, principal)

    @contextmanager
    def working_on(self, call: ActionCall) -> Iterator[None]:
        """One span covers all the effects of a call, until it waits or ends."""
        if call.ref not in self._call_spans:
            self._call_spans[call.ref] = self.begin_span(call)
        with self._call_spans[call.ref].current():
            yield

    async def read_key(self, call: ActionCall) -> LedgerEntry:
        """As the log has it, at a point after which no earlier holder's attempt of this call can land."""
        address = key_of(call.request)
        interrupted_in = self.aggregate.interrupted_in
        if not interrupted_in or call.state is not CallState.BEGUN:
            return await self.ledger.read(address)
        by = self.by(call.requester.principal)
        claimed = await self.ledger.append(
            address, by, lambda it: it.claim_key(call.ref, self.lease.since, interrupted_in)
        )
        return claimed.entry

    async def may_run_until(self, ticket: Ticket) -> datetime | None:
        """An attempt that a dead or frozen process made may be running for as long as its deadline allows."""
        if (call := self.calls.open.get(ticket.wanted.of)) is None or ticket.wanted.use not in OF_A_CALL:
            return None
        key = await self.read_key(call)
        attempts = key.attempts_of(call.ref)
        return attempts[-1].deadline if attempts and key.is_open(attempts[-1].attempt) else None

    def on_committed(self, events: Sequence[Event]) -> None:
        super().on_committed(events)
        for event in events:
            if isinstance(event, actions.ActionEnded | actions.ActionWaits) and event.ref in self._call_spans:
                self._end_span_of(event.ref)

    def end_span(self, span: Span, call: ActionCall) -> None:
        if call.end is not None and call.end.error is not None:
            span.fail(call.end.error.code)
        span.end()

    def end_spans(self) -> None:
        for ref in list(self._call_spans):
            self._end_span_of(ref)

    def _end_span_of(self, ref: str) -> None:
        span = self._call_spans.pop(ref)
        if (call := self.calls.by_ref.get(ref)) is None:  # a run forgets it as it continues
            span.end()
        else:
            self.end_span(span, call)

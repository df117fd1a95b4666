"""One attempt of a step's function, from its call to the event that records it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from perdure_shared.domain.shapes import Origin
from perdure_shared.engine.lease import Lease
from perdure_shared.errors import Failure, NonRetryable, Refusal
from perdure_shared.events import runs
from perdure_shared.events.common import Asked
from perdure_shared.events.event import Event
from perdure_shared.telemetry import tracing
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.signatures import signature_of
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import NoticeDraft
from perdure_workflow.history import StepRecord, step_name
from perdure_workflow.requests import DoRequest
from perdure_workflow.run import Run

logger = logging.getLogger("perdure")


@dataclass
class Attempt:
    lease: Lease[Run]
    call: DoRequest
    record: StepRecord
    result: Event | None = None

    @property
    def wanted(self) -> bool:
        """Not abandoned, and not of an older generation."""
        return self.lease.aggregate.history.open.get(self.record.id) is self.record

    @property
    def must_finish(self) -> bool:
        """A thread cannot be interrupted, so its effect may yet happen and need undoing."""
        return self.call.kind == "undo" or (self.record.undoable and not signature_of(self.call.fn).is_async)

    async def run(self) -> None:
        lease, call, run = self.lease, self.call, self.lease.aggregate
        await lease.confirm()
        if not self.wanted or (run.unwinding and call.kind != "undo"):
            self.result = runs.StepAbandoned(step=call.id)
            return
        deadline = lease.now() + timedelta(seconds=call.timeout)
        context = Context(run.ref(call.id)[1:], self.record.attempts, deadline, run.owner or "", self)
        about = {"perdure.step": call.id, "perdure.attempt": context.attempt}
        with lease.timing(call.timeout), tracing.span(f"step {step_name(call.id)}", None, about) as span:
            calling = functions.call(call.fn, call.args, None, context, call.id)
            value, error, _ = await functions.attempt(calling, call.timeout)
            if error is not None:
                span.fail(type(error).__name__)
        if error is None:
            try:
                what = f"the result of step {call.id!r}"
                output, exact = call.output.pack(value, what)
                self.result = runs.StepCompleted(step=call.id, output=output, exact=exact)
                return
            except Refusal as refusal:  # running it again would repeat its effect, to no purpose
                error = NonRetryable(refusal.message, code=refusal.code)
        self.result = self._failed(error)

    def _failed(self, error: BaseException) -> Event:
        try:
            pause = self.call.retry.pause_after(self.record.failures + 1, error, self.lease.world.entropy)
        except Exception:
            logger.exception("the backoff function of step %r failed, so the step is not retried", self.call.id)
            pause = None
        retry_at = None if pause is None else self.lease.now() + timedelta(seconds=pause)
        return runs.StepFailed(step=self.call.id, error=Failure.of(error), retry_at=retry_at)

    # For its Context

    @property
    def origin(self) -> Origin | None:
        start = self.lease.aggregate.start
        return start.origin if start else None

    @property
    def state(self) -> dict[str, Json]:
        return {}

    def handed_down(self) -> dict[str, Json]:
        run = self.lease.aggregate
        return run.lineage.handed_down(grants=run.history.grants)

    async def ask_once(self, asked: Asked) -> None:
        await self._commit(lambda: [] if asked.ref in self.lease.aggregate.asked_once else [asked])

    async def notice_once(self, draft: NoticeDraft) -> None:
        try:
            self.lease.world.routing.check(draft.channel)
            await self._commit(lambda: self.lease.aggregate.notice(draft))
        except Refusal as refusal:
            raise NonRetryable(refusal.message, code=refusal.code) from None

    async def _commit(self, decide: Callable[[], list[Event]]) -> None:
        def while_wanted() -> list[Event]:
            if not self.wanted:
                raise NonRetryable(f"step {self.call.id!r} has ended")
            return decide()

        await self.lease.commit(while_wanted)

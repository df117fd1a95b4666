"""The effects of a run: running its own code up to the next wait, and one attempt of a step's function."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from perdure_shared.actions.keys import own_key
from perdure_shared.actions.ledger import key_of
from perdure_shared.actions.work import ActionWork
from perdure_shared.admission.work import Place
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Grant, Lineage, Origin
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Effect, Job, Work
from perdure_shared.errors import Failure, NonRetryable, Refusal, Spinning
from perdure_shared.events import runs
from perdure_shared.events.common import Asked
from perdure_shared.events.event import Event
from perdure_shared.telemetry import tracing
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.signatures import signature_of
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import NoticeDraft
from perdure_workflow import stalls
from perdure_workflow.execution import Execution, Main
from perdure_workflow.history import History, StepRecord, step_name
from perdure_workflow.ledger_access import LedgerAccess
from perdure_workflow.predecessors import PredecessorReader
from perdure_workflow.requests import DoRequest
from perdure_workflow.run import Run

logger = logging.getLogger("perdure")

CODE = "code"


def step_slot(step: str) -> str:
    return f"step {step}"


def warm_execution(lease: Lease[Run]) -> Execution | None:
    warm = lease.cached.warm
    return warm if isinstance(warm, Execution) and warm.history is lease.aggregate.history else None


@dataclass
class RunCode(Effect[Work[Run]]):
    """Hands the workflow's code the outcomes that it has not seen. If it is not in memory, that is all of them."""

    main: Main
    predecessors: PredecessorReader
    ledger_access: LedgerAccess

    slot = CODE
    may_start_at_shutdown = True

    def is_wanted(self, work: Work[Run]) -> bool:
        return work.aggregate.live and not work.aggregate.paused

    async def perform(self, job: Job[Work[Run]]) -> Execution:
        await job.confirm()
        lease = job.work.lease
        execution = await self._advance(lease)
        earlier = execution.earlier
        is_stale = earlier is None or (earlier.unsure_until is not None and earlier.unsure_until <= lease.now())
        if is_stale and any(request.needs_earlier for request in execution.unstarted.values()):
            execution.earlier = await self.predecessors.earlier(lease.aggregate, lease.now())
        if not self.ledger_access.is_known and any(getattr(it, "limit", None) for it in execution.unstarted.values()):
            await self.ledger_access.find_out()
        return execution

    async def _advance(self, lease: Lease[Run]) -> Execution:
        run = lease.aggregate
        warm = warm_execution(lease)
        is_stalled = run.stall is not None
        if warm is not None and warm.muted == is_stalled and lease.world.settings.cache_size:
            await warm.advance()
            if warm.nondeterminism is None:  # otherwise a replica with other code may have taken another path
                return warm
        lease.cached.cool()
        lease.cached.warm = fresh = Execution(run, self.main, muted=is_stalled)
        if warm is not None and not warm.muted:
            fresh.reached = warm.reached
        await fresh.advance()
        return fresh


@dataclass
class RunStep(Effect[ActionWork[Run]]):
    """Its result is the event that records the attempt."""

    request: DoRequest
    history: History  # of its generation
    place: Place | None = None
    stall_on: tuple[type[Exception], ...] = ()
    has_returned: bool = False

    @property
    def slot(self) -> str:
        return step_slot(self.request.id)

    @property
    def may_start_at_shutdown(self) -> bool:
        """The planner starts none then, so this one's start was committed just before."""
        return True

    @property
    def must_finish(self) -> bool:
        """A thread cannot be interrupted, so its effect may yet happen and need undoing."""
        request = self.request
        return request.kind == "undo" or (request.undo is not None and not signature_of(request.fn).is_async)

    def is_open(self, run: Run) -> bool:
        return run.history is self.history and self.request.id in run.history.open

    def is_wanted(self, work: Work[Run]) -> bool:
        is_in_the_way = work.aggregate.unwinding is not None and not (self.has_returned or self.must_finish)
        return self.is_open(work.aggregate) and not is_in_the_way

    async def perform(self, job: Job[ActionWork[Run]]) -> Event:
        await job.confirm()
        request = self.request
        if job.work.aggregate.unwinding and request.kind != "undo":
            return runs.StepAbandoned(step=request.id)
        if request.undoes is not None and not await self._may_undo(job.work, request.undoes):
            return runs.StepCompleted(step=request.id)
        value, error, _ = await self._call(job)
        self.has_returned = True
        if error is None:
            try:
                output, exact = request.output.pack(value, f"the result of step {request.id!r}")
                return runs.StepCompleted(step=request.id, output=output, exact=exact)
            except Refusal as refusal:  # running it again would repeat its effect, to no purpose
                error = NonRetryable(refusal.message, code=refusal.code)
        return self._failed(job.work.lease, error)

    async def _may_undo(self, work: ActionWork[Run], act: StepRecord) -> bool:
        """Claims the undo in the ledger. Not if this step only shared another call's result, or that was undone."""
        assert act.request is not None
        run = work.aggregate
        ref = run.ref(self.request.id)
        is_own_key = act.request.entry == own_key(act.request.action, run.first_ref(act.id))
        same = run.lineage.predecessors.same if run.lineage.predecessors else []
        settled_in = None if is_own_key else [run.address._replace(id=id) for id in (run.id, *same)]
        by = work.by(run.owner or "")
        appended = await work.ledger.append(key_of(act.request), by, lambda it: it.undo(ref, settled_in))
        return appended.entry.undone_by == ref

    async def _call(self, job: Job[ActionWork[Run]]) -> functions.Outcome:
        request, run = self.request, job.work.aggregate
        attempt = self.history.steps[request.id].attempts
        key = run.ref(request.id).removeprefix("_")

        async def call() -> Any:
            deadline = job.work.lease.now() + timedelta(seconds=request.timeout)
            source = StepSource(job, request.id, lambda: self.is_open(run))
            context = Context(key, attempt, deadline, run.owner or "", source)
            return await functions.call(request.fn, request.args, None, context, request.id)

        about = {"perdure.step": request.id, "perdure.attempt": attempt}
        with tracing.span(f"step {step_name(request.id)}", None, about) as span:
            with job.work.using(self.place):
                outcome = await job.run_user_code(call, request.timeout)
            if outcome.error is not None:
                span.fail(type(outcome.error).__name__)
        return outcome

    def _failed(self, lease: Lease[Run], error: BaseException) -> Event:
        step = self.request.id
        earlier = self.history.steps[self.request.id].error
        failure = Failure.of(error)
        log_failure(f"attempt {self.history.steps[step].attempts} of step {step!r}", failure)
        if stalls.is_among(error, stalls.named(self.stall_on)):
            return runs.StepFailed(step=step, error=failure, retry_at=lease.now(), stalls=True)
        if isinstance(error, Spinning) and earlier is not None and earlier.code == error.code:
            return runs.StepFailed(step=step, error=failure)  # or it would block each replica in turn
        try:
            pause = self.request.retry.pause_after(self.history.steps[step].failures + 1, error, lease.world.entropy)
        except Exception:
            logger.exception("the backoff function of step %r failed, so the step is not retried", step)
            pause = None
        retry_at = None if pause is None else lease.now() + timedelta(seconds=pause)
        return runs.StepFailed(step=step, error=failure, retry_at=retry_at)


class StepSource:
    """The run, as the `Context` of a step or an action reaches it."""

    def __init__(
        self, job: Job[Work[Run]], step: str, is_open: Callable[[], bool], grants: Sequence[Grant] = ()
    ) -> None:
        self._grants = grants
        self._job = job
        self._run = job.work.aggregate
        self._step = step
        self._is_open = is_open

    @property
    def address(self) -> Address:
        return self._run.address

    @property
    def origin(self) -> Origin | None:
        return self._run.start.origin if self._run.start else None

    @property
    def state(self) -> dict[str, Json]:
        return {}

    @property
    def metadata(self) -> dict[str, Json]:
        return self._run.copy_of_metadata()

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def deps(self) -> object:
        return self._job.work.world.resources.deps

    def handed_down(self) -> Lineage:
        return self._run.lineage.handed_down(grants=[*self._run.history.grants, *self._grants])

    async def ask_once(self, asked: Asked) -> None:
        await self._record(lambda: [] if asked.ref in self._run.asked_once else [asked])

    async def notice_once(self, draft: NoticeDraft) -> None:
        try:
            self._job.work.world.routing.check(draft.channel)
            await self._record(lambda: self._run.notice(draft))
        except Refusal as refusal:
            raise NonRetryable(refusal.message, code=refusal.code) from None

    async def _record(self, decide: Callable[[], list[Event]]) -> None:
        def while_open() -> list[Event]:
            if not self._is_open():
                raise NonRetryable(f"step {self._step!r} has ended")
            return decide()

        await self._job.record(while_open)

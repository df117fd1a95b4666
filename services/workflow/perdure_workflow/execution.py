"""A workflow's code, run from the top and fed recorded outcomes one at a time, in log order.

When the outcomes run out the code is parked, not unwound. It can be dropped at any moment, and built again from the
history. It records nothing itself: it only collects what the code asks for.
"""

import asyncio
import contextvars
import heapq
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from perdure_shared import limits
from perdure_shared.errors import Failure, NonRetryable, Refusal, Spinning
from perdure_shared.events import runs
from perdure_shared.values.json import Packed
from perdure_shared.wire.targets import WorkflowLike
from perdure_workflow.earlier import Earlier
from perdure_workflow.history import StepRecord, step_id
from perdure_workflow.loop import RunLoop
from perdure_workflow.requests import ActRequest, ApprovalWait, Ask, DoRequest, Note, Request
from perdure_workflow.run import Run

_OUTCOMES_AT_ONCE = 100  # and then the service gets a turn
_OPTIONAL = ("patch", "report", "undo")  # the code may stop asking for these
_REMEDY = "Deploy the old code again, guard the change with step.patched(), or restart the run"

Main = Callable[["Execution"], Coroutine[Any, Any, Any]]


class Execution:
    def __init__(self, run: Run, main: Main, *, muted: bool = False) -> None:
        """The code's log lines are dropped where it has run before, and with `muted` everywhere."""
        assert run.start is not None
        self.run = run
        self.history = run.history
        self.muted = muted
        self.reached = -1  # how many outcomes this code, or the one that it replaces, has been run past
        self.loop = RunLoop(  # type: ignore[abstract]
            run.address.key,
            run.start.timestamp.timestamp(),
            self._start_timer,
            closes_generators=run.start.closes_generators,
        )
        self.waiting: dict[str, tuple[Request, asyncio.Future[Any]]] = {}
        self.unstarted: dict[str, Request] = {}
        self.urgent: dict[str, Request] = {}  # unstarted too, but a timeout must not queue behind what it limits
        self.given_up: dict[str, None] = {}
        self.undoable: dict[str, DoRequest | ActRequest] = {}
        self.nondeterminism: Failure | None = None
        self.amendment: runs.AnswerChecked | ApprovalWait | None = None
        self.error: Failure | None = None
        self.raised: BaseException | None = None
        self.continuation: Packed | None = None  # the next generation's input
        self.workflow: WorkflowLike[Any] | None = None
        self.task: asyncio.Task[Any] | None = None
        self.earlier: Earlier | None = None  # read when it is first needed
        self.last_step: str | None = None
        self._main = main
        self._occurrences: Counter[tuple[str, str | None]] = Counter()
        self._claimed: set[str] = set()
        self._patches: dict[str, bool] = {}
        self._abandoned: list[str] = []
        self._parked: list[asyncio.Future[Any]] = []  # or the garbage collector would end the tasks that wait on them
        self._ready: list[int] = []
        self._outcomes_known = 0
        self._furthest = 0  # past the latest outcome of a step that the code was handed
        self._records_matched = 0
        self._dropped = False
        self._has_spun = False
        self._is_under_way = False

    @property
    def current(self) -> bool:
        """The code has seen all that the run's history holds."""
        knows_all = self.history is self.run.history and self._outcomes_known == len(self.history.outcomes)
        return knows_all and not self._is_under_way

    async def advance(self) -> None:
        await self._advance_a_little()
        while self._is_under_way:
            await self._advance_a_little()

    async def _advance_a_little(self) -> None:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def outside_any_task() -> None:
            if not done.done():
                try:
                    self._advance()
                    done.set_result(None)
                except Exception as error:
                    done.set_exception(error)

        asyncio.get_running_loop().call_soon(outside_any_task)
        await done

    def drop(self) -> None:
        self._dropped = True
        asyncio.get_running_loop().call_soon(self._dismantle)

    def _dismantle(self) -> None:
        """With no cycles left, its memory is free at once. Old cycles wait long for the garbage collector."""
        self.loop.discard()
        self.task = self.raised = None
        self.waiting.clear()
        self._parked.clear()

    # For the code

    def request(self, name: str, key: str | None, request: Request) -> asyncio.Future[Any]:
        self.check_caller()
        if self._dropped:  # raising would let a catch-all loop spin
            return self.loop.create_future()
        self._occurrences[name, key] += 1
        request.id = step_id(name, key, self._occurrences[name, key])
        return self._register(request)

    def continue_with(self, input: Packed) -> asyncio.Future[Any]:
        """The code is parked for good, so that no `except` can go on in a generation that is over."""
        self.check_caller()
        if not self.history.outcomes and self.run.counts.empty_lives >= limits.EMPTY_GENERATIONS:
            raise Refusal("too_large", f"it has continued {limits.EMPTY_GENERATIONS:,} times with no step between")
        if self.continuation is None:
            self.continuation = input
        self._parked.append(self.loop.create_future())
        return self._parked[-1]

    def check_caller(self) -> None:
        if not self.loop.is_current:
            raise NonRetryable(
                f"a step was called inside a step of {self.run.address}; only the workflow's own code may call steps",
                code="nested_step",
            )

    def patched(self, name: str) -> bool:
        """True unless the history goes on from here without the patch's marker."""
        self.check_caller()
        if name not in self._patches:
            marker = f"{step_id(name, None, 1)}#patch"
            self._patches[name] = marker in self.history.steps or self._first_unclaimed() is None
            if self._patches[name] and marker not in self.history.steps:
                self.urgent[marker] = Note(id=marker, kind="patch")
        return self._patches[name]

    def _register(self, request: Request) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = asyncio.Future(loop=self.loop)
        record = self.history.steps.get(request.id)
        if record is None and len(self._claimed) >= limits.STEPS_PER_RUN:
            raise Refusal(
                "too_large", f"a run may have {limits.STEPS_PER_RUN:,} steps; continue as new, or use children"
            )
        self._claimed.add(request.id)
        if record is None and request.kind == "report" and self._first_unclaimed() is not None:
            future.set_result(None)  # added by a deploy, at a point that this run has passed
            return future
        if record is None:
            lane = self.urgent if request.kind == "sleep" or isinstance(request, Note) else self.unstarted
            lane[request.id] = request
        elif record.kind != request.kind:
            self._does_not_fit(record.id, f"was a {record.kind}, and the code now makes it a {request.kind}")
        elif isinstance(request, ActRequest) and record.request and record.request.action != request.action.name:
            self._does_not_fit(
                record.id, f"called {record.request.action}, and the code now calls {request.action.name}"
            )
        elif record.position is not None:
            heapq.heappush(self._ready, record.position)
        elif record.status == "abandoned":
            self._abandoned.append(record.id)
        if isinstance(request, DoRequest | ActRequest) and request.undo is not None:
            self.undoable[request.id] = request
        self.waiting[request.id] = request, future
        future.add_done_callback(lambda _: self._give_up(request.id))
        return future

    def _give_up(self, step: str) -> None:
        if self.waiting.pop(step, None) is not None:
            self.unstarted.pop(step, None)
            self.urgent.pop(step, None)
            self.given_up[step] = None

    def _start_timer(self, seconds: float) -> asyncio.Future[Any]:
        return self.request("asyncio timer", None, Request(kind="sleep", timeout=seconds))

    # Replay

    def _advance(self) -> None:
        self._is_under_way = False
        outcomes = self.history.outcomes
        if self._dropped or self._has_spun:
            self._outcomes_known = len(outcomes)
            return
        for record in outcomes[self._outcomes_known :]:
            if record.id in self.waiting and record.position is not None:
                heapq.heappush(self._ready, record.position)
        self._outcomes_known = len(outcomes)
        self.amendment = None
        if self.task is None:
            self.task = self.loop.create_task(self._main(self), context=contextvars.Context())
        try:
            self._settle(0)
            handed_over = 0
            while self._ready and self.nondeterminism is None:
                handed_over += 1
                if handed_over > _OUTCOMES_AT_ONCE:
                    self._is_under_way = True
                    return
                position = self._ready[0]
                if not self._hand_over(outcomes[position]):
                    break
                self._settle(position + 1)
        except Spinning as error:
            self.error = Failure.of(error)
            self._has_spun = True
            return  # and not a stall, which would run it again and again
        if self.amendment is None and self.nondeterminism is None:
            self._check_fit()

    def _settle(self, handed_over: int) -> None:
        known = max(self.reached, self.history.seen if self.history.started else -1)
        self.reached = max(self.reached, handed_over)
        self.loop.settle(quietly=self.muted or handed_over <= known)

    def _hand_over(self, record: StepRecord) -> bool:
        request, future = self.waiting.get(record.id, (None, None))
        if request is not None and future is not None and record.status != "abandoned":
            if isinstance(request, ApprovalWait):
                self._check_approval(request, record)
            elif isinstance(request, Ask) and request.is_outdated(record) and not self.run.unwinding:
                self._does_not_fit(record.id, "holds an approval, but the code has changed its input")
            else:
                self.amendment = self._amend(request, record)
            if self.amendment is not None or self.nondeterminism is not None:
                return False
            assert record.ended_at is not None
            self.loop.now = max(self.loop.now, record.ended_at.timestamp())
            if record.error is not None:
                future.set_exception(request.failure(record))
            else:
                try:
                    future.set_result(request.result(record))
                except Refusal as refusal:
                    self._does_not_fit(record.id, f"has a result that does not fit its type now ({refusal})")
                    return False
            del self.waiting[record.id]
            if record.kind != "report":
                self.last_step = record.id
                self._furthest = max(self._furthest, self._ready[0] + 1)
                self.loop.number_from(self._furthest)
        heapq.heappop(self._ready)
        return True

    def _check_approval(self, request: ApprovalWait, record: StepRecord) -> None:
        """An approval is for what was shown, and the code must not go on with anything else.

        A run that waits does not notice a deploy, so it is the decision that wakes it. It is then asked again. But if
        the decision may be older than the deploy, a person must look.
        """
        assert record.position is not None
        if record.error is not None or self.run.unwinding or not request.is_outdated(self.run, record):
            return
        if record.position >= self.history.seen and not record.decided_unattended:
            self.amendment = request
        else:
            self._does_not_fit(record.id, "was approved, but the code has changed what it is about, or its scope")

    def _amend(self, request: Request, record: StepRecord) -> runs.AnswerChecked | None:
        """An answer that no code has accepted yet may simply be wrong. One accepted before means the code changed."""
        assert record.position is not None
        if not isinstance(request, Ask) or record.error or record.checked or record.position < self.history.seen:
            return None
        try:
            if record.output.exact is not None:  # a child has validated it, so it need only fit
                request.output.unpack(record.output, "answer")
                return None
            output = request.output.accept(record.output, "answer", trusted=True)
        except Refusal as refusal:
            return runs.AnswerChecked(step=record.id, error=Failure(code="invalid_output", message=refusal.message))
        if output == record.output:
            return None
        return runs.AnswerChecked(step=record.id, output=output.json, exact=output.exact)

    def _check_fit(self) -> None:
        assert self.task is not None
        if self.task.done() and self.error is None:
            if self.task.cancelled():
                self.raised = asyncio.CancelledError("its code was cancelled")
            else:
                self.raised = self.task.exception()
            self.error = None if self.raised is None else Failure.of(self.raised)
        if (record := self._first_unclaimed()) is not None:
            if self.task.done() or self.error:
                instead = f"raises {self.error}" if self.error else "returns"
            elif self.continuation is not None:
                instead = "continues as new"
            else:
                instead = f"asks for {next(iter(self.unstarted or self.urgent or self.waiting), 'nothing')!r}"
            self._does_not_fit(record.id, f"is in its history, but the code {instead} instead")
        for step in self._abandoned:
            if step in self.waiting and not self.run.unwinding:
                self._does_not_fit(step, "was abandoned, but the code now waits for it")
        self._abandoned.clear()

    def _first_unclaimed(self) -> StepRecord | None:
        started = self.history.started
        while self._records_matched < len(started):
            record = started[self._records_matched]
            if record.id not in self._claimed and record.kind not in _OPTIONAL:
                return record
            self._records_matched += 1
        return None

    def _does_not_fit(self, step: str, how: str) -> None:
        self.nondeterminism = self.nondeterminism or nondeterminism(self.run, step, how)


def nondeterminism(run: Run, step: str, how: str) -> Failure:
    return Failure(code="stalled", step=step, message=f"{run.address}: step {step!r} {how}. {_REMEDY}.")

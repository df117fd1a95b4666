"""Given a run and where its code has got to: the next commit. Nothing here does I/O.

At most one wait ends per commit, and the code settles before the next. Otherwise two racing waits could both consume
a signal.
"""

from collections.abc import Container
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from perdure_shared import limits
from perdure_shared.aio.allowance import Allowance
from perdure_shared.engine.plan import Plan, Results
from perdure_shared.errors import Failure, Refusal, Spinning
from perdure_shared.events import runs
from perdure_shared.events.event import Event
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.retry import Retry
from perdure_shared.usercode.signatures import signature_of
from perdure_shared.values.json import Packed
from perdure_workflow import stalls
from perdure_workflow.effects import RunStep
from perdure_workflow.execution import Execution, nondeterminism
from perdure_workflow.history import ATTEMPTED, StepRecord, undo_id
from perdure_workflow.requests import ActRequest, ApprovalWait, DoRequest, NextCommit, Note, Request, SignalWait

_UNDO_SECONDS = 600  # for that of an act; a `do` gives its own timeout to its undo


class Stalling(NamedTuple):
    on: tuple[type[Exception], ...]
    tried: Container[str]  # the steps that have had an attempt under this lease


class Planner:
    def __init__(self, execution: Execution, commit: NextCommit, results: Results, stalling: Stalling) -> None:
        self._stalling = stalling
        self._execution = execution
        self._commit = commit
        self._run = commit.run
        self._history = commit.run.history
        self._running = {it.request.id: it for it in results.running.values() if isinstance(it, RunStep)}
        self._is_shutting_down = results.is_shutting_down

    def plan(self) -> Plan:
        plan = self._plan()
        if plan.events and isinstance(plan.events[-1], runs.RunEnded):
            plan.rests = True
        return plan

    def _plan(self) -> Plan:
        execution, run = self._execution, self._run
        if isinstance(execution.amendment, ApprovalWait):
            return Plan(execution.amendment.ask_again(self._commit))
        if execution.amendment is not None:
            return Plan([execution.amendment])
        if run.unwinding is not None:
            return self._unwind(run.unwinding)
        if execution.nondeterminism is not None:
            return self._stall(execution.nondeterminism)
        if (blocked := self._lacks_the_ledger()) is not None:
            return self._stall(blocked)
        if execution.error is not None and stalls.is_among(execution.raised, self._stalling.on):
            return self._stall(stalls.stalled_by(run, execution.error))
        goes_on = execution.continuation is None and not (execution.task and execution.task.done())
        stalled = [it for it in self._history.open.values() if it.stalls and it.id in execution.waiting]
        if stalled and goes_on:
            return self._try_once(stalled[0], execution.waiting[stalled[0].id][0])
        if run.stall is not None:
            typo = self._end_one_wait() if goes_on else None
            return self._stall(typo) if isinstance(typo, Failure) else Plan([runs.Mended()])
        if execution.error is not None:
            return Plan(run.halt("errored", execution.error))
        if execution.continuation is not None:
            return Plan(run.continue_with(execution.continuation))
        if execution.task is not None and execution.task.done():
            return Plan(run.finish("completed", output=execution.task.result()))
        return self._go_on()

    def _go_on(self) -> Plan:
        """The code is sound, and waits: end what it no longer wants or what is over, or else start what it asks for."""
        execution = self._execution
        if decided := self._abandoned() or self._end_one_wait() or self._ask_one_again():
            return self._stall(decided) if isinstance(decided, Failure) else Plan(decided)
        if not execution.waiting:
            stuck = Failure(code="invalid", message="the workflow's code waits for something that is not a step")
            return Plan(self._run.halt("errored", stuck))
        retries = self._retries()
        new = self._unstarted(execution.unstarted, limits.OPEN_STEPS)
        urgent = self._unstarted(execution.urgent, 2 * limits.OPEN_STEPS)
        return self._start([*retries, *new, *urgent])

    def limit_of(self, step: str) -> Limit | None:
        """The one under which this step is waiting for its next attempt, if it is.

        In a stalled run none is. The one step that a plan tries again keeps its ticket because that plan wants it.
        """
        record = self._history.open.get(step)
        run = self._run
        execution = self._execution
        if run.stall is not None or (record is not None and not self._is_ready(record)):
            return None
        call: Request | None = None
        if run.unwinding is None and step in execution.waiting:
            call = execution.waiting[step][0]
        elif run.unwinding is not None and self._history.to_undo and undo_id(self._history.to_undo[-1].id) == step:
            call = execution.undoable.get(self._history.to_undo[-1].id)
        return call.limit if isinstance(call, DoRequest) else None

    def _lacks_the_ledger(self) -> Failure | None:
        if (obstacle := self._commit.obstacle) is not None:
            for step, (request, _) in self._execution.waiting.items():
                if isinstance(request, ActRequest) or (isinstance(request, DoRequest) and request.limit):
                    return Failure(code="stalled", step=step, message=f"{self._run.address}: step {step!r}: {obstacle}")
        return None

    def _abandoned(self) -> list[Event]:
        given_up = self._execution.given_up
        still_open = self._history.open
        for step in [step for step in given_up if step not in still_open]:
            del given_up[step]
        must_finish = [step for step, attempt in self._running.items() if attempt.must_finish]
        records = [still_open[step] for step in given_up if step not in must_finish]
        return self._run.abandon(records, "the workflow no longer waits for it")

    def _end_one_wait(self) -> list[Event] | Failure:
        """The one whose time came first, so that a service that was down decides as it would have live.

        A failure is what the run stalls on instead.
        """
        first: tuple[datetime, StepRecord, int | None] | None = None
        for record in self._history.open.values():
            if record.kind in ATTEMPTED or record.id not in self._execution.waiting:
                continue
            number, signal = self._run.inbox.oldest(record.signal) or (None, None)
            if signal is not None and (record.deadline is None or signal.sent_at <= record.deadline):
                when = signal.sent_at
            elif record.deadline is not None and record.deadline <= self._commit.now:
                when, number = record.deadline, None
            else:
                continue
            if first is None or when < first[0]:
                first = when, record, number
        if first is None:
            return []
        _, record, number = first
        return self._run.expire(record) if number is None else self._consume(record, number)

    def _consume(self, record: StepRecord, number: int) -> list[Event] | Failure:
        assert record.signal is not None
        signal = self._run.inbox.unread[number]
        wait = self._execution.waiting[record.id][0]
        try:
            with Allowance():  # for users' validators
                output = wait.output.accept(Packed(signal.payload, signal.exact), "payload", trusted=False)
        except (Refusal, Spinning) as refusal:
            if (typo := stalls.typo_behind(refusal, self._stalling.on)) is not None:
                return stalls.stalled_by(self._run, Failure.of(typo), record.id)
            return [runs.SignalRejected(name=record.signal, signal=number, reason=refusal.message)]
        if output == Packed(signal.payload):
            return [runs.StepCompleted(step=record.id, signal=number)]
        return [runs.StepCompleted(step=record.id, signal=number, output=output.json, exact=output.exact)]

    def _ask_one_again(self) -> list[Event]:
        for record in self._history.open.values():
            if record.kind == "approval":
                request = self._execution.waiting[record.id][0]
                if isinstance(request, ApprovalWait) and request.is_outdated(self._run, record):
                    return request.ask_again(self._commit)
        return []

    def _is_ready(self, record: StepRecord) -> bool:
        """Its pause is over, or its attempt was cut off."""
        return record.id not in self._running and (record.deadline is None or record.deadline <= self._commit.now)

    def _retries(self) -> list[Request]:
        """Not those in line for a limit, which need nothing until they have a place."""
        queued = self._commit.admissions.queued("step")
        pending = [it for it in self._history.open.values() if it.kind == "do" and it.id not in queued]
        return [self._execution.waiting[record.id][0] for record in pending if self._is_ready(record)]

    def _unstarted(self, unstarted: dict[str, Request], most_open: int) -> list[Request]:
        """The next that there is room for. Those that have started since the last plan are dropped from it."""
        chosen: list[Request] = []
        started: list[str] = []
        room = min(limits.STEPS_PER_COMMIT, most_open - len(self._history.open))
        for step, request in unstarted.items():
            if step in self._history.steps:
                started.append(step)
            elif len(chosen) < room:
                chosen.append(request)
            else:
                break
        for step in started:
            del unstarted[step]
        return chosen

    def _start(self, requests: list[Request]) -> Plan:
        plan = Plan(rests=len(requests) < limits.STEPS_PER_COMMIT)
        earlier = self._commit.earlier
        put_off: list[datetime] = []
        for request in requests:
            if isinstance(request, ActRequest) and earlier is not None and earlier.unsure_until is not None:
                put_off.append(earlier.unsure_until)
                continue
            if isinstance(request, DoRequest):
                place = self._commit.admissions.place(request.limit, "step", request.id)
                if request.limit is not None and place is None:
                    plan.events += request.queue(self._commit)
                    continue
                plan.rests = False
                if self._is_shutting_down or len(self._running) + len(plan.effects) >= limits.STEPS_AT_ONCE:
                    continue
                plan.effects.append(RunStep(request, self._history, place, self._stalling.on))
            elif self._needs_no_wait(request):
                plan.rests = False
            plan.events += request.start(self._commit)
        started = [event.deadline for event in plan.events if isinstance(event, runs.StepStarted)]
        waiting = [record.deadline for record in self._history.open.values() if record.deadline]
        deadlines = [*filter(None, started), *(deadline for deadline in waiting if deadline > self._commit.now)]
        plan.due = min([*deadlines, *put_off], default=None)
        return plan

    def _needs_no_wait(self, request: Request) -> bool:
        if isinstance(request, SignalWait):
            return request.signal in self._run.inbox
        return isinstance(request, Note | ActRequest)

    def _unwind(self, unwinding: runs.Unwinding) -> Plan:
        """Compensations run one at a time, latest first."""
        cut_off = [r for r in self._history.open.values() if r.kind != "undo" and r.id not in self._running]
        if cut_off or self._running:
            return Plan(self._run.abandon(cut_off, f"the run is {unwinding.status}"))
        if self._run.acts.open_in(self._history):  # what an action comes to decides what is to be undone
            return Plan(rests=True)
        if not self._history.to_undo:
            return Plan(self._run.finish(unwinding.status, unwinding.error))
        latest = self._history.to_undo[-1]
        try:
            undo = self._compensation(latest)
        except Refusal as refusal:
            how = f"must be undone, but {refusal}; cancel the run again to end it as it is"
            return self._stall(nondeterminism(self._run, latest.id, how))
        record = self._history.open.get(undo.id)
        if record is not None and record.stalls:
            return self._try_once(record, undo)
        if self._run.stall is not None:
            return Plan([runs.Mended()])
        return self._start([undo] if record is None or self._is_ready(record) else [])

    def _compensation(self, record: StepRecord) -> DoRequest:
        call = self._execution.undoable.get(record.id)
        error = self._execution.error
        if call is None and error is not None and stalls.is_among(self._execution.raised, self._stalling.on):
            raise Refusal("invalid", f"the code raises {error} before it gets there, until a deploy mends that")
        if call is None or call.undo is None:
            raise Refusal("invalid", "the code no longer gives it an undo")
        done = record if record.late_result is None else replace(record, output=record.late_result)
        args = [call.result(done)] if signature_of(call.undo).parameters else []
        undo = DoRequest(
            id=undo_id(record.id), kind="undo", fn=call.undo, args=args, retry=Retry(), timeout=_UNDO_SECONDS
        )
        if isinstance(call, ActRequest):
            return replace(undo, undoes=record)
        return replace(undo, retry=call.retry, timeout=call.timeout, limit=call.limit)

    def _try_once(self, record: StepRecord, request: Request) -> Plan:
        """Only another attempt shows whether a deploy has mended a step's function. Each lease makes one."""
        assert record.error is not None
        if record.id in self._running:
            return Plan()
        if record.id in self._stalling.tried:
            return self._stall(stalls.stalled_by(self._run, record.error, record.id))
        return self._start([request])

    def _stall(self, error: Failure) -> Plan:
        """Only running the code shows whether a deploy has mended it, so look again, ever less often."""
        stall, now = self._run.stall, self._commit.now
        is_known = stall is not None and (stall.error.step, stall.error.type) == (error.step, error.type)
        events: list[Event] = [] if is_known else [runs.Stalled(error=error)]
        if self._running:
            return Plan(events)
        return Plan(events, due=now + stalls.pause_of(self._run, now), rests=True)

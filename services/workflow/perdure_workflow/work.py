"""Working on a run. A step's result is committed first, then the code is run on, and then the planner is asked."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from perdure_shared import limits
from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.actions.planner import plan_calls, put_off
from perdure_shared.actions.work import Actions, ActionWork
from perdure_shared.admission.limiters import Limiters
from perdure_shared.admission.planner import Admissions
from perdure_shared.engine import waits
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Job, Plan, Results
from perdure_shared.errors import Failure
from perdure_shared.events import actions, runs
from perdure_shared.events.event import Event
from perdure_shared.store.tickets import Ticket
from perdure_shared.telemetry import tracing
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.usercode.limit import Limit
from perdure_shared.values.json import dumps
from perdure_workflow.effects import CODE, RunCode, RunStep, StepSource, step_slot, warm_execution
from perdure_workflow.execution import Execution
from perdure_workflow.history import step_name
from perdure_workflow.ledger_access import LedgerAccess
from perdure_workflow.planner import Planner, Stalling
from perdure_workflow.predecessors import PredecessorReader
from perdure_workflow.requests import NextCommit
from perdure_workflow.run import Run
from perdure_workflow.stalls import Stalls
from perdure_workflow.workflow import Workflow

_BEAR_ON_THE_REST = (runs.StepAbandoned, runs.Stalled, runs.Mended, runs.Unwinding, runs.RunEnded, runs.Continued)
_ALWAYS_RESTATED_BYTES = 4 * 1024


@dataclass
class Shared:
    """What all the holders in one workflow service use."""

    actions: Actions
    attempts: Attempts
    predecessors: PredecessorReader
    stalls: Stalls
    limiters: Limiters
    ledger_access: LedgerAccess


class RunWork(ActionWork[Run]):
    def __init__(self, workflow: Workflow[Any], shared: Shared, lease: Lease[Run]) -> None:
        super().__init__(lease, shared.attempts, shared.limiters)
        self._workflow = workflow
        self._shared = shared
        self._tried: set[str] = set()  # steps that have stalled under this lease
        self._too_large_to_restate = 0  # a generation

    def plan(self, results: Results, now: datetime) -> Plan:
        plan = self._plan(results, now)
        start = self.aggregate.start
        if start is not None and waits.parent_of(start.reply_to) is not None:
            waits.add_news(plan, self._news_of_waits)
        return plan

    def _news_of_waits(self) -> list[Event]:
        run = self.aggregate
        parent = waits.parent_of(run.start.reply_to) if run.start and run.live else None
        return [] if parent is None else waits.news_for(parent, run.waits, run.waits_told, run.commits)

    def on_committed(self, events: Sequence[Event]) -> None:
        super().on_committed(events)
        self._tried.update(it.step for it in events if isinstance(it, runs.StepFailed) and it.stalls)

    def _plan(self, results: Results, now: datetime) -> Plan:
        run = self.aggregate
        returned = [slot for slot, it in results.finished.items() if isinstance(it.effect, RunStep)]
        if returned:  # alone, so that code which then kills its process does not repeat the step
            return Plan([results.take(slot) for slot in returned])
        admissions = Admissions(run.tickets, results, now, self.lease.since, self.used)
        if not run.live or run.paused:
            return self._completed(Plan(rests=True), None, admissions, admissions.news(), results, now)
        if (limit := self._workflow.limit) is not None and not (run.is_admitted or run.unwinding):
            news = admissions.news()
            wanted = admissions.want(limit, "run", run.place_name, run.owner or "", run.lineage.priority)
            plan = Plan(wanted, rests=admissions.place(limit, "run", run.place_name) is None)
            return self._completed(plan, None, admissions, news, results, now)
        if CODE in results.running:
            return Plan()
        if (restating := self._restate(admissions, results, now)) is not None:
            return restating
        execution: Execution | None = results.take(CODE)
        if execution is None or not execution.current or warm_execution(self.lease) is not execution:
            return Plan(effects=[RunCode(self._workflow.main, self._shared.predecessors, self._shared.ledger_access)])
        world = self.world
        shared = self._shared
        news = admissions.news()
        commit = NextCommit(
            run,
            now,
            world.entropy,
            self._workflow.budgets,
            world.routing,
            shared.actions,
            shared.ledger_access.obstacle,
            execution.earlier,
            admissions,
        )
        planner = Planner(execution, commit, results, Stalling(self._workflow.stall_on, self._tried))
        return self._completed(planner.plan(), planner, admissions, news, results, now)

    def _restate(self, admissions: Admissions, results: Results, now: datetime) -> Plan | None:
        """Commits `restated` before the first step after a `continued`. If it cannot, loading begins further back."""
        run = self.aggregate
        is_fresh = run.counts.life > 1 and not (run.was_restarted or run.history.started or run.stall)
        if not is_fresh or run.generation in (run.restated_in, self._too_large_to_restate):
            return None
        has_more_tickets = len(run.tickets.open) > (run.place is not None)
        if self.calls.awake(now) or (has_more_tickets and not self.calls.open):  # these are about to end
            return self._completed(Plan(), None, admissions, admissions.news(), results, now)
        if news := self._news_of_waits():
            return Plan(news)
        # In proportion to what was written since the last time, or a backlog of signals would cost its square.
        room = min(max(_ALWAYS_RESTATED_BYTES, 2 * run.bytes_since_restated), limits.VALUE_BYTES)
        if not self.calls.open and len(dumps(restated := run.restated())) <= room:
            return Plan([restated])
        self._too_large_to_restate = run.generation
        return None

    def _completed(
        self,
        plan: Plan,
        planner: Planner | None,
        admissions: Admissions,
        news: list[Event],
        results: Results,
        now: datetime,
    ) -> Plan:
        """Adds what the run's calls and tickets need to the plan. There is no `planner` while its code may not run."""
        run = self.aggregate
        if run.has_more_to_do and any(isinstance(event, _BEAR_ON_THE_REST) for event in plan.events):
            plan.events = [*news, *plan.events]
            plan.rests = False
            return plan
        if self.calls.open:
            self._add_calls(plan, admissions, results, now, may_begin=planner is not None and run.stall is None)
            plan.rests = plan.rests and not news
        plan.events = [*news, *plan.events]
        admissions.conclude(plan, partial(self._limit_of, planner, now))
        return plan

    def _limit_of(self, planner: Planner | None, now: datetime, ticket: Ticket) -> Limit | None:
        run = self.aggregate
        wanted = ticket.wanted
        own = self._workflow.limit
        if wanted.use == "step":
            return None if planner is None else planner.limit_of(wanted.of)
        if wanted.use != "run":
            return self.calls.limit_of(ticket, self._shared.actions, now)
        if own is None or not run.live or wanted.of != run.place_name:
            return None
        if run.is_admitted:
            return own if own.terms.at_once is not None and ticket.is_granted else None
        return own if ticket.is_granted or not (run.paused or run.unwinding) else None

    def _add_calls(
        self, plan: Plan, admissions: Admissions, results: Results, now: datetime, *, may_begin: bool
    ) -> None:
        """A call that has begun goes on whatever state the run is in. The others wait for a resume or a deploy."""

        def to_work_on(calls: ActionCalls) -> list[ActionCall]:
            return [call for call in calls.awake(now) if may_begin or call.state is CallState.BEGUN]

        of_calls = plan_calls(to_work_on(self.calls), self._shared.actions, results, admissions, now)
        after = self.calls.draft()
        for event in of_calls.events:
            after.absorb(event)
        plan.events += of_calls.events
        plan.effects += of_calls.effects
        has_news = any(isinstance(event, actions.ActionEnded) for event in of_calls.events)
        plan.rests = plan.rests and not has_news and not to_work_on(after)
        times = [time for time in after.due_times() if time > now]
        plan.due = min(filter(None, [plan.due, *times]), default=None)

    def give_up(self, failure: Failure, now: datetime) -> Plan:
        run = self.aggregate
        if not run.live:
            awake = self.calls.awake(now)
            if awake:
                return Plan([put_off(call, now) for call in awake])
            return Plan(due=now, rests=True) if run.tickets.open else self.plan(Results(), now)
        if run.unwinding is None:
            return Plan(run.halt("errored", failure))
        for record in run.history.open.values():  # it fails alone, and the other compensations still run
            if run.blocked_slot == step_slot(record.id) or (run.blocked_slot is None and record.kind == "undo"):
                return Plan([runs.StepFailed(step=record.id, error=failure)])
        return Plan(run.finish(run.unwinding.status, run.unwinding.error))

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        run, name = self.aggregate, self._workflow.name
        about = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name, "perdure.run.id": run.id}
        with tracing.span(f"invoke_workflow {name}", run.trace, about) as span:
            try:
                yield
            finally:
                self.end_spans()
                if self.lease.idled and not run.paused:
                    self._shared.stalls.note_tried(run)
                if self.lease.cached.aggregate.holder is None and (not run.live or run.stall):
                    self.lease.cached.cool()
            if run.end is not None and run.end.error is not None:
                span.fail(run.end.error.type or run.end.error.code)

    # For the effects of actions

    @property
    def calls(self) -> ActionCalls:
        return self.aggregate.actions

    def source_for(self, job: Job[Any], call: ActionCall) -> StepSource:
        return StepSource(job, self.aggregate.acts.step_of(call), lambda: True, call.grants)

    @contextmanager
    def working_on(self, call: ActionCall) -> Iterator[None]:
        log_fields.set({**log_fields.get(), "step": self.aggregate.acts.step_of(call)})
        with super().working_on(call):
            yield

    def begin_span(self, call: ActionCall) -> tracing.Span:
        step = self.aggregate.acts.step_of(call)
        return tracing.begin(
            f"step {step_name(step)}", None, {"perdure.step": step, "perdure.action": call.request.action}
        )

"""Working on a run. A step's result is committed first, then the code is run on, and then the planner is asked."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Plan, Results, Work
from perdure_shared.errors import Failure
from perdure_shared.telemetry import tracing
from perdure_workflow.effects import CODE, RunCode, RunStep, warm_execution
from perdure_workflow.execution import Execution
from perdure_workflow.planner import Planner
from perdure_workflow.requests import NextCommit
from perdure_workflow.run import Run
from perdure_workflow.workflow import Workflow


class RunWork(Work[Run]):
    def __init__(self, workflow: Workflow[Any], lease: Lease[Run]) -> None:
        super().__init__(lease)
        self._workflow = workflow

    def plan(self, results: Results, now: datetime) -> Plan:
        run = self.aggregate
        returned = [slot for slot, it in results.finished.items() if isinstance(it.effect, RunStep)]
        if returned:  # alone, so that code which then kills its process does not repeat the step
            return Plan([results.take(slot) for slot in returned])
        if not run.live or run.paused:
            return Plan(rests=True)
        if CODE in results.running:
            return Plan()
        execution: Execution | None = results.take(CODE)
        if execution is None or not execution.current or warm_execution(self.lease) is not execution:
            return Plan(effects=[RunCode(self._workflow.main)])
        commit = NextCommit(run, now, self.world.entropy, self._workflow.budgets, self.world.routing)
        return Planner(execution, commit, results).plan()

    def give_up(self, failure: Failure, now: datetime) -> Plan:
        run = self.aggregate
        if not run.live:
            return Plan(rests=True)
        if run.unwinding is not None:
            return Plan(run.finish(run.unwinding.status, run.unwinding.error))
        return Plan(run.halt("errored", failure))

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        run, name = self.aggregate, self._workflow.name
        about = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name, "perdure.run.id": run.id}
        with tracing.span(f"invoke_workflow {name}", run.trace, about) as span:
            try:
                yield
            finally:
                if self.lease.cached.aggregate.holder is None and (not run.live or run.stall):
                    self.lease.cached.cool()
            if run.end is not None and run.end.error is not None:
                span.fail(run.end.error.type or run.end.error.code)

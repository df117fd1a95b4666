"""What the holder of a run does: feed its code, commit the plan, launch attempts, and go idle to wait."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perdure_shared.events import runs
from perdure_shared.events.event import Event
from perdure_shared.lease import Lease
from perdure_workflow.attempts import Attempt
from perdure_workflow.execution import Execution
from perdure_workflow.plan import Plan, Planner
from perdure_workflow.requests import Opening
from perdure_workflow.run import Run
from perdure_workflow.workflow import Workflow


class Worker:
    def __init__(self, workflow: Workflow[Any], lease: Lease[Run]) -> None:
        self._workflow = workflow
        self._lease = lease
        self._run = lease.aggregate
        self._attempts: dict[str, tuple[Attempt, asyncio.Task[None]]] = {}
        self._plan = Plan()
        self._behind = False
        self._foreseen: tuple[Execution, Event] | None = None

    async def work(self) -> None:
        lease = self._lease
        try:
            while not lease.idled:
                lease.changed.clear()
                self._reap()
                if self._needs_code:
                    await (self._look_ahead() if self._results() else self._advance())
                if await self._commit():
                    self._launch()
                elif lease.closing and not self._attempts:
                    return
                elif not self._behind:
                    await lease.wait(self._plan.due)
        finally:
            for _, task in self._attempts.values():
                task.cancel()
            if lease.entry.aggregate.holder is None and (not self._run.live or self._run.stall):
                lease.entry.cool()

    @property
    def _needs_code(self) -> bool:
        return self._run.live and not self._run.paused and self._lease.struck_out is None

    @property
    def _execution(self) -> Execution | None:
        warm = self._lease.entry.warm
        fits = isinstance(warm, Execution) and warm.history is self._run.history and warm.ahead is None
        return warm if fits else None  # type: ignore[return-value]

    async def _advance(self) -> None:
        await self._lease.confirm()
        if (warm := self._execution) is not None and self._lease.world.settings.cache_size:
            await warm.advance()
            if warm.misfit is None:  # otherwise a replica with other code may have taken another path
                return
        self._lease.entry.cool()
        self._lease.entry.warm = fresh = Execution(self._run, self._workflow.main)
        await fresh.advance()

    @property
    def _is_plain(self) -> bool:
        """One step is open, and nothing else can end first. After a takeover the code itself may be the killer."""
        run = self._run
        return len(run.history.open) == 1 and not (run.paused or run.unwinding or run.stall or run.strikes)

    async def _look_ahead(self) -> None:
        """Saves a commit for each step of a run that takes one step at a time."""
        await self._lease.confirm()
        (attempt, _), *others = self._attempts.values()
        execution, result = self._execution, attempt.result
        if others or execution is None or not isinstance(result, runs.StepCompleted):
            return
        if self._is_plain and attempt.wanted and execution.current and result.step in execution.waiting:
            self._foreseen = execution, result
            now = self._lease.world.clock.now()
            await execution.advance(replace(attempt.record, output=result.output, error=None, ended_at=now))

    async def _commit(self) -> bool:
        if self._foreseen is None:
            return await self._lease.commit(self._decide)
        execution, result = self._foreseen
        assert execution.ahead is not None
        committed = await self._lease.commit(self._decide, execution.ahead.ended_at)
        if self._plan.events and self._plan.events[0] is result:
            execution.ahead = None
        self._foreseen = None
        return committed

    def _decide(self) -> list[Event]:
        self._behind, self._plan = False, Plan()
        self._reap()
        if not (results := self._results()):
            self._plan = self._next()
        elif self._foreseen is not None and self._is_plain:
            execution, result = self._foreseen
            self._plan = self._rest_if_ended(self._planner(execution, {}).plan_after(result))
        else:
            self._plan = Plan(results)
        return self._plan.events

    def _next(self) -> Plan:
        lease, run = self._lease, self._run
        if run.live and (failure := lease.struck_out):
            return Plan(
                run.finish(run.unwinding.status, run.unwinding.error) if run.unwinding else run.halt("errored", failure)
            )
        if not self._needs_code:
            return Plan([] if self._attempts else run.rest(None))
        execution = self._execution
        if execution is None or not execution.current:
            self._behind = True
            return Plan()
        running = {step: attempt.must_finish for step, (attempt, _) in self._attempts.items()}
        plan = self._planner(execution, running).plan()
        return plan if running else self._rest_if_ended(plan)

    def _planner(self, execution: Execution, running: Mapping[str, bool]) -> Planner:
        lease = self._lease
        opening = Opening(self._run, lease.now(), lease.world.chance, self._workflow.budgets, lease.world.routing)
        return Planner(execution, opening, running, closing=lease.closing)

    def _rest_if_ended(self, plan: Plan) -> Plan:
        if plan.events and isinstance(plan.events[-1], runs.RunEnded):
            plan.events += self._run.rest(None)
        return plan

    def _results(self) -> list[Event]:
        return [attempt.result for attempt, _ in self._attempts.values() if attempt.result is not None]

    def _launch(self) -> None:
        for step, (attempt, _) in list(self._attempts.items()):
            if attempt.result is not None and any(attempt.result is event for event in self._plan.events):
                del self._attempts[step]
        for call in self._plan.launch:
            attempt = Attempt(self._lease, call, self._run.history.open[call.id])
            task = asyncio.create_task(attempt.run())
            task.add_done_callback(lambda _: self._lease.changed.set())
            self._attempts[call.id] = attempt, task

    def _reap(self) -> None:
        """Interrupt the attempts that the run no longer wants."""
        for step, (attempt, task) in list(self._attempts.items()):
            if task.done() and attempt.result is None:
                task.result()  # the fault is ours, or the lease has ended
            in_the_way = self._run.unwinding and attempt.result is None and not attempt.must_finish
            if in_the_way or not attempt.wanted:
                task.cancel()
                del self._attempts[step]

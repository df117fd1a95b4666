"""What the holder of a run does: feed its code, commit the plan, launch attempts, and go idle to wait."""

import asyncio
from typing import Any

from perdure_shared.engine.lease import Lease
from perdure_shared.events.event import Event
from perdure_workflow.attempts import Attempt
from perdure_workflow.execution import Execution
from perdure_workflow.plan import Plan, Planner
from perdure_workflow.requests import NextCommit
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

    async def work(self) -> None:
        lease = self._lease
        try:
            while not lease.idled:
                lease.changed.clear()
                self._reap()
                if self._needs_code and not self._results():
                    await self._advance()
                if await lease.commit(self._decide):
                    self._launch()
                elif lease.closing and not self._attempts:
                    return
                elif not self._behind:
                    await lease.wait(self._plan.due)
        finally:
            for _, task in self._attempts.values():
                task.cancel()
            if lease.cached.aggregate.holder is None and (not self._run.live or self._run.stall):
                lease.cached.cool()

    @property
    def _needs_code(self) -> bool:
        return self._run.live and not self._run.paused and self._lease.struck_out is None

    @property
    def _execution(self) -> Execution | None:
        warm = self._lease.cached.warm
        return warm if isinstance(warm, Execution) and warm.history is self._run.history else None

    async def _advance(self) -> None:
        await self._lease.confirm()
        warm, is_stalled = self._execution, self._run.stall is not None
        if warm is not None and warm.muted == is_stalled and self._lease.world.settings.cache_size:
            await warm.advance()
            if warm.nondeterminism is None:  # otherwise a replica with other code may have taken another path
                return
        self._lease.cached.cool()
        self._lease.cached.warm = fresh = Execution(self._run, self._workflow.main, muted=is_stalled)
        if warm is not None and not warm.muted:
            fresh.reached = warm.reached
        await fresh.advance()

    def _decide(self) -> list[Event]:
        self._behind, self._plan = False, Plan()
        self._reap()
        self._plan = Plan(events) if (events := self._results()) else self._next()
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
        commit = NextCommit(run, lease.now(), lease.world.entropy, self._workflow.budgets, lease.world.routing)
        running = {step: attempt.must_finish for step, (attempt, _) in self._attempts.items()}
        plan = Planner(execution, commit, running, closing=lease.closing).plan()
        if plan.events and plan.events[-1].TOPIC in ("completed", "errored", "cancelled") and not self._attempts:
            plan.events += run.rest(None)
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

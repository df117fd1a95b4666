"""The one loop that does all leased work, on runs, conversations and deliveries alike:

    reap the effects that have ended ──▶ plan ──▶ commit ──▶ launch ──▶ wait for a change, or rest

It knows nothing of steps or turns. What they mean is up to the planner: see plan.py.
"""

import asyncio
from typing import Any

from perdure_shared.engine.lease import current_slot
from perdure_shared.engine.plan import Effect, Finished, Job, Plan, Results, Unwanted, Work
from perdure_shared.events.event import Event


class Driver:
    def __init__(self, work: Work[Any]) -> None:
        self._work = work
        self._lease = work.lease
        self._running: dict[str, Effect[Any]] = {}
        self._tasks: dict[str, asyncio.Task[object]] = {}
        self._finished: dict[str, Finished] = {}
        self._left_to_successor: dict[str, Effect[Any]] = {}  # at shutdown
        self._leftovers: list[Event] = []
        self._fault: BaseException | None = None
        self._plan = Plan()
        self._taken: list[str] = []

    async def run(self) -> None:
        """Returns once the aggregate rests, or at shutdown once nothing is running."""
        async with self._work.held():
            try:
                await self._drive()
            finally:
                for task in self._tasks.values():
                    task.cancel()

    async def _drive(self) -> None:
        lease = self._lease
        while not lease.idled:
            lease.changed.clear()
            has_committed = await lease.commit(self._decide, self._work.trace_of)
            if self._fault is not None:
                raise self._fault
            self._carry_out(self._plan)
            if has_committed:
                continue
            if lease.closing and not self._tasks:
                return
            await lease.wait(self._plan.due)

    def _decide(self) -> list[Event]:
        self._reap()
        if self._fault is not None:
            return []
        if self._leftovers:  # first, since they may change the plan
            self._plan = Plan()
            self._taken = []
            return self._leftovers
        lease = self._lease
        results = Results(self._running | self._left_to_successor, self._finished, is_shutting_down=lease.closing)
        if (failure := lease.struck_out) is None:
            plan = self._work.plan(results, lease.now())
        else:
            plan = self._work.give_up(failure, lease.now())
        self._plan, self._taken = plan, results.taken
        if plan.rests and not plan.effects and not results.running:
            return [*plan.events, *lease.aggregate.rest(plan.due, lease.now())]
        return plan.events

    def _reap(self) -> None:
        for slot, task in list(self._tasks.items()):
            effect = self._running[slot]
            if task.done():
                self._collect(effect, task)
            elif effect.is_wanted(self._work):
                continue
            else:
                task.cancel()
                self._leftovers += effect.leftovers(self._work)
            del self._tasks[slot], self._running[slot]
        for slot, (effect, _) in list(self._finished.items()):
            if not effect.is_wanted(self._work):
                self._leftovers += effect.leftovers(self._work)
                del self._finished[slot]

    def _collect(self, effect: Effect[Any], task: asyncio.Task[object]) -> None:
        """Users' errors are results. Any other is ours, or says that the lease has ended."""
        try:
            result = task.result()
        except BaseException as error:
            self._fault = error
            return
        if result is not None:
            self._finished[effect.slot] = Finished(effect, result)

    def _carry_out(self, plan: Plan) -> None:
        self._leftovers = []
        for slot in self._taken:
            del self._finished[slot]
        if plan.events:
            self._work.on_committed(plan.events)
        for effect in plan.effects:
            assert effect.slot not in self._running, f"two effects in the slot {effect.slot!r}"
            if self._lease.closing and not effect.may_start_at_shutdown:
                self._left_to_successor[effect.slot] = effect
            else:
                self._launch(effect)

    def _launch(self, effect: Effect[Any]) -> None:
        task = asyncio.create_task(self._perform(effect))
        task.add_done_callback(lambda _: self._lease.changed.set())
        self._running[effect.slot] = effect
        self._tasks[effect.slot] = task

    async def _perform(self, effect: Effect[Any]) -> object:
        current_slot.set(effect.slot)
        try:
            return await effect.perform(Job(self._work, effect))
        except Unwanted:
            return None

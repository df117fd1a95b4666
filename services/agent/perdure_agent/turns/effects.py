"""Runs an attempt's effect, and records what came of it, whatever has meanwhile become of its turn or lease."""

import asyncio
from typing import Any

from perdure_agent.action import Action
from perdure_agent.ledger import Ledger
from perdure_shared import limits
from perdure_shared.aio.tasks import Tasks, wait_for_event
from perdure_shared.errors import ActionFailed, Failure, NotBegun
from perdure_shared.events import ledger as events
from perdure_shared.store.commits import By
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.values.json import Packed
from perdure_shared.world import World


class Effects:
    def __init__(self, world: World, ledger: Ledger) -> None:
        self._world = world
        self._ledger = ledger
        self._tasks = Tasks()
        self._running: dict[str, asyncio.Event] = {}  # by ledger entry; set once it has returned or timed out

    def is_running(self, entry: str) -> bool:
        """Here, at least: a thread may live on after its timeout."""
        return entry in self._running

    def is_awaited(self, entry: str) -> bool:
        """Running here, and within its timeout."""
        return entry in self._running and not self._running[entry].is_set()

    def launch(self, action: Action[..., Any], entry: str, attempt: events.Attempted, context: Context) -> None:
        self._running[entry] = accounted = asyncio.Event()

        def finished(_: object) -> None:
            accounted.set()
            if self._running.get(entry) is accounted:
                del self._running[entry]

        self._tasks.spawn(self._run(action, entry, attempt, context, accounted)).add_done_callback(finished)

    async def wait_for(self, entry: str) -> None:
        if (accounted := self._running.get(entry)) is not None:
            await accounted.wait()

    async def finish(self) -> None:
        """At shutdown, each effect gets the rest of its timeout, so that none is left in doubt for no reason."""
        for accounted in list(self._running.values()):
            await wait_for_event(accounted, limits.LATE_RESULT_SECONDS)

    async def stop(self) -> None:
        await self._tasks.stop()

    async def _run(
        self,
        action: Action[..., Any],
        entry: str,
        attempt: events.Attempted,
        context: Context,
        accounted: asyncio.Event,
    ) -> None:
        by, number = By(sender="_agent", principal=context.principal), attempt.attempt

        async def doubt(error: BaseException) -> None:
            await self._ledger.commit(action.name, entry, by, lambda it: it.doubt_attempt(number, Failure.of(error)))

        def in_time() -> None:
            """Past the deadline, a reconciler may say that nothing happened, and another call may then pay."""
            if self._world.clock.now() >= attempt.deadline:
                raise NotBegun("the process was held up past the deadline, so it did not begin")

        async def effect() -> Any:
            arguments = action.call_arguments(Packed(attempt.input, attempt.exact))
            return await functions.call(action.fn, (), arguments, context, guard=in_time)

        task = functions.start(effect())
        try:
            await asyncio.wait([task], timeout=action.timeout)
            if not task.done():  # cancelling it would not stop its thread or request, only lose their result
                await doubt(TimeoutError(f"timed out after {action.timeout:g} s"))
                accounted.set()
                await asyncio.wait([task], timeout=limits.LATE_RESULT_SECONDS)
            if not task.done() or task.cancelled():
                return
            value, error, _ = task.result()
        finally:
            task.cancel()
        if error is None:
            output = action.stored_result(value)
            await self._ledger.commit(action.name, entry, by, lambda it: it.record_result(number, output))
        elif isinstance(error, ActionFailed) and context.attempt == 1:  # a retry cannot speak for earlier attempts
            reason = Failure.of(error).message
            await self._ledger.commit(
                action.name, entry, by, lambda it: it.conclude(events.Freed, number, "action", reason=reason)
            )
        else:
            await doubt(error)

"""Runs an attempt's function, and records what came of it, whatever has meanwhile become of its call or its lease."""

import asyncio
from typing import Any

from perdure_shared import limits
from perdure_shared.actions.action import Action
from perdure_shared.actions.ledger import Ledger, LedgerEntry
from perdure_shared.aio.allowance import Allowance
from perdure_shared.aio.tasks import Tasks, wait_for_event
from perdure_shared.domain.address import Address
from perdure_shared.errors import ActionFailed, Failure, NotBegun
from perdure_shared.events import ledger as events
from perdure_shared.events.event import Event
from perdure_shared.store.commits import By
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.values.json import Packed
from perdure_shared.world import World


class Attempts:
    """Those that are running in this process."""

    def __init__(self, world: World) -> None:
        self.ledger = Ledger(world)
        self._world = world
        self._tasks = Tasks()
        self._running: dict[Address, asyncio.Event] = {}  # by key; set once it has returned or timed out

    def is_running(self, key: Address) -> bool:
        """A thread may live on after its timeout."""
        return key in self._running

    def is_awaited(self, key: Address) -> bool:
        """Running, and within its timeout."""
        return key in self._running and not self._running[key].is_set()

    def launch(
        self, action: Action[..., Any], key: Address, attempt: events.Attempted, context: Context, by: By
    ) -> None:
        self._running[key] = accounted = asyncio.Event()

        def finished(_: object) -> None:
            accounted.set()
            if self._running.get(key) is accounted:
                del self._running[key]

        self._tasks.spawn(self._run(action, key, attempt, context, by)).add_done_callback(finished)

    async def wait_for(self, key: Address) -> None:
        if (accounted := self._running.get(key)) is not None:
            await accounted.wait()

    async def finish(self) -> None:
        """At shutdown, each gets the rest of its timeout, so that none is left in doubt for no reason."""
        for accounted in list(self._running.values()):
            await wait_for_event(accounted, limits.LATE_RESULT_SECONDS)

    async def stop(self) -> None:
        await self._tasks.stop()

    async def _run(
        self, action: Action[..., Any], key: Address, attempt: events.Attempted, context: Context, by: By
    ) -> None:
        number, accounted = attempt.attempt, self._running[key]
        task = functions.start(self._call(action, attempt, context), Allowance(action.timeout))
        try:
            await asyncio.wait([task], timeout=action.timeout)
            if not task.done():  # cancelling it would not stop its thread or request, only lose their result
                timed_out = Failure.of(TimeoutError(f"timed out after {action.timeout:g} s"))
                await self.ledger.append(key, by, lambda it: it.doubt_attempt(number, timed_out))
                accounted.set()
                await asyncio.wait([task], timeout=limits.LATE_RESULT_SECONDS)
            if not task.done() or task.cancelled():
                return
            value, error, _ = task.result()
        finally:
            task.cancel()
        if error is not None and not isinstance(error, ActionFailed):
            log_failure(f"action {action.name!r}", Failure.of(error))
        result = action.stored_result(value) if error is None else Packed(None)

        def outcome(entry: LedgerEntry) -> list[Event]:
            if error is None:
                return entry.record_result(number, result)
            if isinstance(error, ActionFailed) and context.attempt == 1:  # a retry cannot speak for earlier attempts
                return entry.conclude(events.Freed, number, "action", reason=Failure.of(error).message)
            return entry.doubt_attempt(number, Failure.of(error))

        await self.ledger.append(key, by, outcome)

    async def _call(self, action: Action[..., Any], attempt: events.Attempted, context: Context) -> Any:
        def in_time() -> None:
            """Past the deadline, a reconciler may say that nothing happened, and another call may then pay."""
            if self._world.clock.now() >= attempt.deadline:
                raise NotBegun("the process was held up past the deadline, so it did not begin")

        arguments = action.call_arguments(Packed(attempt.input, attempt.exact))
        return await functions.call(action.fn, (), arguments, context, guard=in_time)

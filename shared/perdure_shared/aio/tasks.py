"""Background tasks whose failures are logged, and which can all be stopped."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

logger = logging.getLogger("perdure")

_SLICES = 10


class Tasks:
    def __init__(self, on_done: Callable[[], None] = lambda: None) -> None:
        self._on_done = on_done
        self._running: dict[asyncio.Task[None], None] = {}  # not a set: a simulation must repeat its order

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            if not task.cancelling():  # a second cancel would cut its clean-up short
                task.cancel()

    async def stop(self, grace: float = 0) -> None:
        """Cancel what has not finished within `grace`, and give it a moment to clean up."""
        if self._running and grace:
            await asyncio.wait(self._running, timeout=grace)
        self.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=3)

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._on_done()
        if not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    if not event.is_set():
        if seconds is None:
            await event.wait()
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()


async def ends_within(task: asyncio.Future[Any], seconds: float) -> bool:
    """As `asyncio.wait` for one task, without its sets and checks."""
    loop = task.get_loop()
    over = loop.create_future()

    def wake(_: object = None) -> None:
        if not over.done():
            over.set_result(None)

    timer = loop.call_later(seconds, wake)
    task.add_done_callback(wake)
    try:
        await over
    finally:
        timer.cancel()
        task.remove_done_callback(wake)
    return task.done()


@asynccontextmanager
async def timeout_despite_pauses(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but a pause of the whole process, however long, uses up only a tenth of it."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def count_down(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _SLICES, count_down, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _SLICES, count_down, _SLICES - 1)
        try:
            yield
        finally:
            timer.cancel()

"""The event loop on which a workflow's code runs.

It has no I/O and no clock, so the code moves only when it is handed an outcome, and we know exactly when it has
settled. That makes `gather` and `TaskGroup` replay in the order in which they first ran. Its timers are steps, so
`asyncio.sleep` and `asyncio.timeout` are durable too.
"""

import asyncio
import contextvars
import inspect
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure_shared.aio.allowance import Section
from perdure_shared.aio.bare_loop import BareLoop
from perdure_shared.errors import PerdureError, Spinning
from perdure_workflow.generators import Generators
from perdure_workflow.ordering import Birth, OrderedFuture, OrderedTask
from perdure_workflow.quiet import silence

_CALLBACKS_PER_SETTLE = 1_000_000
_ANYTHING = suppress(BaseException)


class RunLoop(BareLoop):
    NO_IO = "a workflow's own code cannot do I/O or use threads; move that into step.do()"

    def __init__(
        self, name: str, now: float, start_timer: Callable[[float], asyncio.Future[Any]], *, closes_generators: bool
    ) -> None:
        self.now = now
        self.generators = Generators(enabled=closes_generators)
        self._name = name
        self._tasks_made = self._rank = 0
        self.number_from(0)
        self._start_timer: Callable[[float], asyncio.Future[Any]] | None = start_timer
        self._ready: deque[tuple[asyncio.Handle, contextvars.Context, Callable[..., object], tuple[Any, ...]]] = deque()
        self._has_survivors = False
        self._timers: dict[int, asyncio.Future[Any]] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}

    @property
    def is_current(self) -> bool:
        """Code that outlived `discard` counts too: the garbage collector may poke it from anywhere."""
        return asyncio._get_running_loop() is self or self._has_survivors

    def number_from(self, outcomes: int) -> None:
        """Hashes count from this point in the history, so that a deploy which edits elsewhere moves none."""
        self._next_task = self._next_future = zlib.crc32(f"{self._name} {outcomes}".encode())

    def settle(self, *, quietly: bool) -> None:
        """Run until all the code is blocked."""
        with self.entered(), self.generators.watching(), silence(quietly), Section() as section:
            for _ in range(_CALLBACKS_PER_SETTLE):
                if not self._ready:
                    return
                handle, context, callback, args = self._ready.popleft()
                if not handle.cancelled():
                    with _ANYTHING:  # a task has already taken it as its result
                        context.run(callback, *args)
                if section.overrun is not None:
                    self._ready.clear()
                    raise section.overrun
        self._ready.clear()
        raise Spinning("the workflow's code keeps running without ever waiting for a step")

    def discard(self) -> None:
        """Unwind the code now, on this loop, rather than whenever the garbage collector finds it."""
        self._start_timer = None
        self.generators.discard()
        for _ in range(3 if self._tasks else 0):  # code may catch a cancel and wait again
            for task in list(self._tasks):
                task.cancel()
            with suppress(Spinning):
                self.settle(quietly=True)
        self._has_survivors = bool(self._tasks)
        with self.entered(), silence(True), Section():
            for task in list(self._tasks):
                with suppress(BaseException):
                    if (coroutine := task.get_coro()) is not None:
                        coroutine.close()
        self._tasks.clear()
        self._timers.clear()
        self._ready.clear()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, context, callback, args))
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.TimerHandle(self.now + delay, callback, args, self, context)

        def fire(timer: asyncio.Future[Any]) -> None:
            del self._timers[id(handle)]
            if not handle.cancelled():
                context.run(callback, *args)

        if self._start_timer is not None:
            timer = self._timers[id(handle)] = self._start_timer(max(delay, 0))
            timer.add_done_callback(fire)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        return self.call_later(when - self.now, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if (timer := self._timers.get(id(handle))) is not None:
            timer.cancel()

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> asyncio.Task[Any]:
        if _is_called_by_as_completed():
            coro.close()
            raise PerdureError(
                "as_completed starts coroutines in no fixed order, so a replay would mix up their steps; "
                "give it tasks, made with asyncio.create_task()",
                code="invalid",
            )
        self._next_task += 1
        self._tasks_made += 1
        name = f"Task-{self._tasks_made}" if name is None else name  # asyncio would count across all runs
        task = OrderedTask(self._birth(self._next_task), coro, loop=self, name=name, context=context)
        self._tasks[task] = None
        task.add_done_callback(lambda done: self._tasks.pop(done, None))
        return task

    def create_future(self) -> asyncio.Future[Any]:
        self._next_future += 1
        return OrderedFuture(self._birth(self._next_future), self)

    def _birth(self, hash: int) -> Birth:
        self._rank += 1
        return Birth(self._rank, hash)

    def time(self) -> float:
        return self.now

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only leftovers of dropped or abandoned code come here."""


def _is_called_by_as_completed() -> bool:
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame is not None and frame.f_globals.get("__name__") == "asyncio.tasks":
        if frame.f_code.co_name == "as_completed":
            return True
        frame = frame.f_back
    return False

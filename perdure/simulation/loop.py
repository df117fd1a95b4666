"""An event loop with a virtual clock, on which each callback belongs to a process that can be frozen or killed."""

import asyncio
import contextvars
import heapq
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from perdure.simulation import network
from perdure_shared.aio.bare_loop import BareLoop
from perdure_workflow.loop import RunLoop

_Callback = tuple[asyncio.Handle, contextvars.Context, Callable[..., object], tuple[Any, ...]]


class Runner:
    """As much of a process as the loop knows. While it is `stopped`, its callbacks wait."""

    def __init__(self) -> None:
        self.stopped = False
        self.backlog: list[_Callback] = []


current: contextvars.ContextVar[Runner | None] = contextvars.ContextVar("runner", default=None)

# In an app's lifespan, and in the tasks that it starts.
of_a_lifespan: contextvars.ContextVar[bool] = contextvars.ContextVar("of_a_lifespan", default=False)


class VirtualLoop(BareLoop):
    NO_IO = "a Simulation has no network; give that function a stand-in, with replace()"

    def __init__(self) -> None:
        self.now = 0.0
        self.errors: list[str] = []
        self.on_stray_generator: Callable[[str], None] = lambda name: None
        self._ready: deque[_Callback] = deque()
        self._timers: list[tuple[float, int, _Callback]] = []
        self._order = itertools.count()
        self._tasks: dict[asyncio.Task[Any], bool] = {}  # whether each is of a lifespan

    @property
    def is_busy(self) -> bool:
        return bool(self._ready)

    def refuse(self) -> NoReturn:
        network.refuse()
        super().refuse()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """It notices an async generator that a workflow's loop has left to whatever loop is around it."""
        outer = sys.get_asyncgen_hooks()

        def on_begun(generator: Any) -> None:
            if isinstance(asyncio._get_running_loop(), RunLoop):
                self.on_stray_generator(generator.__qualname__)
            if outer.firstiter is not None:
                outer.firstiter(generator)

        sys.set_asyncgen_hooks(on_begun, outer.finalizer)
        try:
            with super().entered():
                yield
        finally:
            sys.set_asyncgen_hooks(*outer)

    def run_ready(self, at_most: int) -> None:
        """Call it with the loop entered."""
        for _ in range(at_most):
            if not self._ready:
                return
            handle, context, callback, args = entry = self._ready.popleft()
            if (runner := context.get(current)) is not None and runner.stopped:
                runner.backlog.append(entry)
            elif not handle.cancelled():
                try:
                    context.run(callback, *args)
                except Exception as error:
                    self.errors.append(f"{callback!r} raised {error!r}")

    def next_time(self) -> float | None:
        while self._timers and self._timers[0][2][0].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def move_to(self, time: float) -> None:
        self.now = max(self.now, time)
        while self._timers and self._timers[0][0] <= self.now:
            self._ready.append(heapq.heappop(self._timers)[2])

    def resume(self, runner: Runner) -> None:
        runner.stopped = False
        self._ready.extend(runner.backlog)
        runner.backlog.clear()

    def discard(self, *, but_lifespans: bool = False) -> None:
        """Unwinds all that is left now, rather than whenever the garbage collector finds it."""
        for _ in range(10):  # clean-up code may wait again
            for task in [it for it, is_spared in self._tasks.items() if not (but_lifespans and is_spared)]:
                task.cancel()
            with self.entered():
                self.run_ready(1_000_000)
        self._timers = sorted(it for it in self._timers if but_lifespans and it[2][1].get(of_a_lifespan))

    def run_for(self, seconds: float) -> None:
        end = self.now + seconds
        with self.entered():
            self.run_ready(1_000_000)
            while (time := self.next_time()) is not None and time <= end:
                self.move_to(time)
                self.run_ready(1_000_000)

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, context, callback, args))
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when <= self.now:
            self._ready.append((handle, context, callback, args))
        else:
            heapq.heappush(self._timers, (when, next(self._order), (handle, context, callback, args)))
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """It is passed over when its time comes."""

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=self, name=name, context=context)
        self._tasks[task] = of_a_lifespan.get() if context is None else context.get(of_a_lifespan, False)
        task.add_done_callback(self._tasks.pop, context=contextvars.Context())
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """At once, and in no time."""
        done = self.create_future()
        asyncio._set_running_loop(None)  # as in a thread, so that it may run a loop of its own
        try:
            done.set_result(func(*args))
        except Exception as error:
            done.set_exception(error)
        finally:
            asyncio._set_running_loop(self)
        return done

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """What nobody retrieved. The services log their own failures."""

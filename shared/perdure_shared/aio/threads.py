"""A thread for each sync call: one that outlives its timeout must neither clog a pool nor keep the process alive."""

import asyncio
import contextvars
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure_shared import limits
from perdure_shared.aio.activity import note_begun
from perdure_shared.aio.allowance import own_allowance
from perdure_shared.aio.bare_loop import BareLoop

_LONGEST_PAUSE = 0.5


@dataclass(eq=False)
class _Call:
    name: str  # of its function
    has_ended: bool = False
    clock: int | None = None  # of its thread's time on the processor
    burnt: float | None = None  # that clock, when it was last read


class Threads:
    """Who has them. An abandoned thread counts only against its own function."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = Counter[str]()
        self._abandoned = Counter[str]()
        self._running_on: set[_Call] = set()  # abandoned: they timed out or were cancelled
        self._awaited = 0
        self.system_has_none = False

    @property
    def abandoned(self) -> Counter[str]:
        with self._lock:
            return self._abandoned.copy()

    def burnt_since_last_asked(self) -> dict[str, float]:
        """The abandoned threads' seconds on the processor, by function."""
        burnt: dict[str, float] = {}
        with self._lock:  # so none of them ends meanwhile
            for call in self._running_on:
                if call.clock is not None:
                    earlier = call.burnt
                    call.burnt = time.clock_gettime(call.clock)
                    if earlier is not None:
                        burnt[call.name] = burnt.get(call.name, 0) + call.burnt - earlier
        return burnt

    def start(self, call: _Call, thread: threading.Thread) -> bool:
        with self._lock:
            has_few = self._running[call.name] < limits.THREADS_OF_ITS_OWN
            if not has_few and self._awaited + self._abandoned[call.name] >= limits.THREADS:
                return False
            self._running[call.name] += 1
            self._awaited += 1
        try:
            thread.start()
            self.system_has_none = False
        except RuntimeError:
            self.end(_Call(call.name))
            self.system_has_none = True
        return not self.system_has_none

    def abandon(self, call: _Call) -> None:
        with self._lock:
            if not call.has_ended:
                self._running_on.add(call)
                self._abandoned[call.name] += 1
                self._awaited -= 1

    def end(self, call: _Call) -> None:
        with self._lock:
            call.has_ended = True
            _count_down(self._running, call.name)
            if call in self._running_on:
                self._running_on.remove(call)
                _count_down(self._abandoned, call.name)
            else:
                self._awaited -= 1


def _count_down(counts: Counter[str], name: str) -> None:
    counts[name] -= 1
    if not counts[name]:
        del counts[name]


threads = Threads()


async def in_thread(fn: Callable[[], Any], while_waiting: Callable[[], None] | None = None, owner: Any = None) -> Any:
    """`while_waiting` may raise, to give up the wait for a free thread. `owner` is the function that `fn` calls."""
    if isinstance(loop := asyncio.get_running_loop(), BareLoop):  # simulated time cannot wait for a thread
        return await loop.run_in_executor(None, fn)
    call = _Call(_name_of(fn if owner is None else owner))
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def finish(value: Any, error: BaseException | None) -> None:
        if not done.done():
            done.set_result((value, error))

    def run() -> None:
        if sys.platform == "linux":
            call.clock = time.pthread_getcpuclockid(threading.get_ident())
        value, error = None, None
        try:
            value = fn()
        except BaseException as raised:
            error = raised
        threads.end(call)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(finish, value, error)

    pause = 0.02
    while not threads.start(call, threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)):
        if while_waiting is not None:
            while_waiting()
        await _wait_uncounted(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    note_begun(lambda: not call.has_ended)
    try:
        value, error = await done
    finally:
        threads.abandon(call)
    if error is not None:
        raise error
    return value


async def _wait_uncounted(seconds: float) -> None:
    if (allowance := own_allowance()) is None:
        return await asyncio.sleep(seconds)
    loop = asyncio.get_running_loop()
    began = loop.time()
    allowance.waited += seconds  # beforehand, or its timeout could come during the pause
    await asyncio.sleep(seconds)
    allowance.waited += max(0, loop.time() - began - seconds)


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):  # `asyncio.to_thread` wraps its function in `Context.run`
        is_wrapped = isinstance(getattr(fn.func, "__self__", None), contextvars.Context) and fn.args
        fn = fn.args[0] if is_wrapped else fn.func
    return f"{getattr(fn, '__module__', None)}.{getattr(fn, '__qualname__', type(fn).__qualname__)}"


class Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Python's own has a handful of threads, which as many hung calls would use up."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        async def call() -> Any:
            try:
                return await in_thread(partial(fn, *args, **kwargs))
            except (SystemExit, KeyboardInterrupt) as error:  # out of a task, these would end the event loop
                raise RuntimeError(repr(error)) from error

        return asyncio.run_coroutine_threadsafe(call(), asyncio.get_running_loop())

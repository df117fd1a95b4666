"""A connection for code that has no event loop: on a thread of its own, made when each process first needs it."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

from perdure_shared.aio.bare_loop import BareLoop
from perdure_shared.client.connecting import connect
from perdure_shared.errors import PerdureError
from perdure_shared.settings import Settings
from perdure_shared.usercode.functions import is_inside_perdure

T = TypeVar("T")

_CLOSING_SECONDS = 5

# A child must not let go of its parent's: collecting one would close a socket and an event loop that they share.
_inherited: list["_Worker"] = []
_here = threading.local()
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Worker:
    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        self.bus: Any = None
        self.loop = asyncio.new_event_loop()
        self._settings = settings
        self._connecting: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="perdure client", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _here.worker = self
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # which cancels the calls that are left
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closed.wait()
        if self.bus is not None:
            await self.bus.close()

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Calls that come together share one try to connect, and a later one tries again."""
        if self.bus is None:
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            await asyncio.shield(self._connecting)
        return await work()

    async def _connect(self) -> None:
        self.bus = await connect(self._settings)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._closed.set)

    def close(self) -> None:
        self.stop()
        self._thread.join(_CLOSING_SECONDS)


class Link:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: _Worker | None = None
        self._users = 0  # of `with`

    def __del__(self) -> None:
        """Without waiting, since the collector may run in any thread."""
        if (worker := self._detach()) is not None:
            worker.stop()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        _check_may_block()
        with _lock:
            if (worker := self._own_worker()) is None:
                worker = self._worker = _Worker(self._settings)
            future = asyncio.run_coroutine_threadsafe(worker.call(work), worker.loop)
        try:
            return future.result()
        except CancelledError:
            raise PerdureError("the client was closed during this call", code="invalid") from None
        finally:
            future.cancel()  # after Ctrl-C

    def each(self, items: AsyncIterator[T]) -> Iterator[T]:
        """A worker that closes also ends its async generators, which must not pass for their true end."""
        workers: set[_Worker] = set()

        def next_item() -> Awaitable[T]:
            workers.add(_here.worker)
            if len(workers) > 1:
                raise PerdureError("the client was closed, or the process forked, during this loop", code="invalid")
            return anext(items)

        with suppress(StopAsyncIteration):
            while True:
                yield self.run(next_item)

    def enter(self) -> None:
        self.run(lambda: asyncio.sleep(0))
        with _lock:
            self._users += 1

    def leave(self) -> None:
        with _lock:
            self._users -= 1
            worker = None if self._users else self._detach()
        if worker is not None:
            worker.close()

    def close(self) -> None:
        with _lock:
            worker = self._detach()
        if worker is not None:
            worker.close()

    def _detach(self) -> _Worker | None:
        worker = self._own_worker()
        self._worker = None
        return worker

    def _own_worker(self) -> _Worker | None:
        if self._worker is not None and self._worker.pid != os.getpid():
            _inherited.append(self._worker)
            self._worker = None
        return self._worker


class CurrentBus:
    """That of the worker whose thread asks. So a handle outlives a fork, and a connection that was closed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_here.worker.bus, name)


def _check_may_block() -> None:
    loop = asyncio._get_running_loop()
    if loop is not None and (is_inside_perdure.get() or isinstance(loop, BareLoop)):
        message = "a SyncClient would block this service; use it in a step that is not async, or await a Client"
        raise PerdureError(message, code="invalid")

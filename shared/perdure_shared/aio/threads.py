"""A thread for each sync call: one that outlives its timeout must neither clog a pool nor keep the process alive."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure_shared import limits
from perdure_shared.aio.bare_loop import BareLoop

_threads = threading.BoundedSemaphore(limits.THREADS)


async def in_thread(fn: Callable[[], Any], while_waiting: Callable[[], None] | None = None) -> Any:
    """`while_waiting` may raise, in order to give up the wait for a free thread."""
    if isinstance(loop := asyncio.get_running_loop(), BareLoop):  # simulated time cannot wait for a thread
        return await loop.run_in_executor(None, fn)
    while not _threads.acquire(blocking=False):
        if while_waiting is not None:
            while_waiting()
        await asyncio.sleep(0.05)
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def finish(value: Any, error: BaseException | None) -> None:
        if not done.done():
            done.set_result((value, error))

    def run() -> None:
        value, error = None, None
        try:
            value = fn()
        except BaseException as raised:
            error = raised
        _threads.release()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(finish, value, error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    value, error = await done
    if error is not None:
        raise error
    return value

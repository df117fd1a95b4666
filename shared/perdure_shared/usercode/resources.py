"""What an app's lifespan opens in one process: before any of its code runs there, and until the last has ended."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    suppress,
)
from typing import Any

from perdure_shared import limits
from perdure_shared.aio.bare_loop import BareLoop
from perdure_shared.aio.tasks import ends_within
from perdure_shared.aio.threads import in_thread
from perdure_shared.errors import Failure, Refusal
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.signatures import accepts

logger = logging.getLogger("perdure")

Lifespan = Callable[[], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]]

_LOOK_AGAIN_SECONDS = 0.05


def checked_lifespan(given: Lifespan | None) -> Lifespan | None:
    if inspect.isasyncgenfunction(given) or inspect.isgeneratorfunction(given):
        decorator = "asynccontextmanager" if inspect.isasyncgenfunction(given) else "contextmanager"
        raise Refusal("invalid", f"lifespan: put @contextlib.{decorator} on {given.__name__}")
    if isinstance(given, AbstractAsyncContextManager | AbstractContextManager):
        raise Refusal("invalid", "lifespan: give the function itself, without calling it")
    if given is not None and not (callable(given) and accepts(given, 0)):
        raise Refusal("invalid", "lifespan: give a function of no arguments, with @contextlib.asynccontextmanager")
    return given


class Resources:
    """One task enters and leaves the lifespan, as task groups and many pools require."""

    def __init__(self, lifespan: Lifespan | None = None) -> None:
        self.lifespan = lifespan
        self.deps: Any = None
        self._keeper: asyncio.Task[Failure | None] | None = None

    @property
    def is_open(self) -> bool:
        return self._keeper is not None

    async def open(self, on_lost: Callable[[str], None]) -> None:
        """`on_lost` is told why, if the lifespan ends before it is closed."""
        if self.lifespan is None:
            return
        opened = asyncio.get_running_loop().create_future()
        keeper = asyncio.create_task(self._keep(self.lifespan, opened))
        try:
            await asyncio.wait([opened, keeper], timeout=limits.OPEN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await _end(keeper)
            raise
        if not opened.done():
            why = f"failed to open: {keeper.result()}" if keeper.done() else f"took {limits.OPEN_SECONDS} s to open"
            await _end(keeper)
            raise Refusal("invalid", f"the App's lifespan {why}")

        def ended(_: object) -> None:
            if self._keeper is keeper and not keeper.cancelled():
                on_lost(f"the App's lifespan ended by itself: {keeper.result() or 'it was cancelled'}")

        self._keeper = keeper
        keeper.add_done_callback(ended)

    async def close(self) -> None:
        """Code that was cut off may still be cleaning up, with these very resources."""
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return
        deadline = keeper.get_loop().time() + limits.CLOSE_SECONDS
        try:
            while functions.is_any_running() and keeper.get_loop().time() < deadline:
                await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        finally:
            await _end(keeper)

    async def _keep(self, lifespan: Lifespan, opened: asyncio.Future[None]) -> Failure | None:
        try:
            async with AsyncExitStack() as stack:
                self.deps = await _enter(stack, lifespan())
                opened.set_result(None)
                await _until_cancelled()
        except (Exception, SystemExit) as error:
            failure = Failure.of(error)
            log_failure("the App's lifespan", failure)
            return failure
        return None


async def _enter(stack: AsyncExitStack, manager: object) -> object:
    if isinstance(manager, AbstractAsyncContextManager):
        return await stack.enter_async_context(manager)
    if isinstance(manager, AbstractContextManager):
        if isinstance(asyncio.get_running_loop(), BareLoop):  # simulated time cannot wait for a thread
            return stack.enter_context(manager)
        return await stack.enter_async_context(_in_a_thread(manager))
    if inspect.iscoroutine(manager):
        manager.close()
    raise TypeError(f"it gave a {type(manager).__name__}; make it yield, under @contextlib.asynccontextmanager")


@asynccontextmanager
async def _in_a_thread(manager: AbstractContextManager[object]) -> AsyncIterator[object]:
    """The same one at both ends, which SQLite for one insists on."""
    entered: Future[object] = Future()
    may_leave = threading.Event()

    def keep() -> None:
        with manager as deps:
            entered.set_result(deps)
            may_leave.wait()

    keeping = asyncio.ensure_future(in_thread(keep))
    opened = asyncio.wrap_future(entered)
    try:
        await asyncio.wait([keeping, opened], return_when=asyncio.FIRST_COMPLETED)
        yield keeping.result() if keeping.done() else opened.result()
    finally:
        may_leave.set()
        if opened.done():
            await keeping


async def _until_cancelled() -> None:
    """The cancel ends here, so that a lifespan with no `finally` goes on from its `yield`."""
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    if (task := asyncio.current_task()) is not None:
        task.uncancel()


async def _end(keeper: asyncio.Task[Failure | None]) -> None:
    if keeper.cancel() and not await ends_within(keeper, limits.CLOSE_SECONDS):
        logger.warning("the App's lifespan did not close within %d s, and is cut short", limits.CLOSE_SECONDS)
        keeper.cancel()

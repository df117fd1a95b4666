"""What an app's lifespan opens in one process: before any of its code runs there, and until the last has ended."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any

from perdure_shared import limits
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
        self.keeper: asyncio.Task[Failure | None] | None = None

    @property
    def is_open(self) -> bool:
        return self.keeper is not None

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
            if self.keeper is keeper and not keeper.cancelled():
                on_lost(f"the App's lifespan ended by itself: {keeper.result() or 'it was cancelled'}")

        self.keeper = keeper
        keeper.add_done_callback(ended)

    async def close(self) -> None:
        """Code that was cut off may still be cleaning up, with these very resources."""
        keeper, self.keeper = self.keeper, None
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
            log_failure("the App's lifespan", failure := Failure.of(error))
            return failure
        return None


async def _enter(stack: AsyncExitStack, manager: object) -> object:
    if isinstance(manager, AbstractAsyncContextManager):
        return await stack.enter_async_context(manager)
    if isinstance(manager, AbstractContextManager):
        context = contextvars.copy_context()  # one for both ends, which may set and reset a variable
        deps = await in_thread(partial(context.run, manager.__enter__))

        async def leave(*error: Any) -> Any:
            return await in_thread(partial(context.run, manager.__exit__, *error))

        stack.push_async_exit(leave)
        return deps
    if inspect.iscoroutine(manager):
        manager.close()
    raise TypeError(f"it gave a {type(manager).__name__}; make it yield, under @contextlib.asynccontextmanager")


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

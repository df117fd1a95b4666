"""Closes the async generators that a workflow's code leaves, on its own loop, so that steps in their `finally` run.

One that is left by `break` loses its last reference there and then, which is the same place in every replay, and its
clean-up starts at once. When the garbage collector finds one is chance, so that one waits for the workflow's end.
"""

import asyncio
import gc
import logging
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from perdure_shared.errors import PerdureError

T = TypeVar("T")

logger = logging.getLogger("perdure")

_collector = threading.local()
gc.callbacks.append(lambda phase, _: setattr(_collector, "is_running", phase == "start"))


class Generators:
    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._settling_in: int | None = None  # a thread
        self._begun: dict[int, Callable[[], Any]] = {}  # by id, oldest first; each gives its generator, if it lives
        self._closing: dict[asyncio.Task[None], None] = {}  # and those that failed

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.get_asyncgen_hooks()
        if self._enabled:
            sys.set_asyncgen_hooks(self._on_begun, self._on_left)
        self._settling_in = threading.get_ident()
        try:
            yield
        finally:
            self._settling_in = None
            sys.set_asyncgen_hooks(*outer)

    async def closed_after(self, work: Awaitable[T]) -> T:
        """The run must not end before the clean-up has."""
        try:
            result = await work
        except Exception:
            await self._close_all()
            raise
        await self._close_all()
        for failed in self._closing:
            failed.result()
        return result

    def discard(self) -> None:
        self._enabled = False
        self._begun.clear()
        self._closing.clear()

    def _on_begun(self, generator: Any) -> None:
        self._begun.pop(id(generator), None)
        self._begun[id(generator)] = weakref.ref(generator)

    def _on_left(self, generator: Any) -> None:
        if not self._enabled:
            return
        if self._settling_in == threading.get_ident() and not getattr(_collector, "is_running", False):
            self._close(generator)
        else:
            self._begun[id(generator)] = lambda: generator

    def _close(self, generator: Any) -> None:
        def forget_unless_failed(task: asyncio.Task[None]) -> None:
            if task.cancelled() or task.exception() is None:
                self._closing.pop(task, None)

        self._begun.pop(id(generator), None)
        task = asyncio.get_running_loop().create_task(_clean_up(generator))
        task.add_done_callback(forget_unless_failed)
        self._closing[task] = None

    async def _close_all(self) -> None:
        """One at a time, outermost first: closing one may leave another."""
        while True:
            if running := [task for task in self._closing if not task.done()]:
                await asyncio.wait(running)
            elif (generator := self._oldest_suspended()) is not None:
                self._close(generator)
            else:
                return

    def _oldest_suspended(self) -> Any:
        for reference in list(self._begun.values()):
            generator = reference()
            if generator is not None and generator.ag_frame is not None and not generator.ag_running:
                return generator
        return None


async def _clean_up(generator: Any) -> None:
    """A step that fails there errors the run, as anywhere. Any other error is only logged, as asyncio would."""
    if generator.ag_running:  # a task that was cancelled has got to it first
        return
    try:
        await generator.aclose()
    except (Exception, BaseExceptionGroup) as error:
        errors = BaseExceptionGroup("", [error])  # a TaskGroup wraps them, and `GeneratorExit` too
        if errors.subgroup(PerdureError) is not None:
            raise
        if errors.split(GeneratorExit)[1] is not None:
            logger.exception("closing the generator %s failed", generator.__qualname__)

"""How long users' code may keep the event loop to itself. A service's watchdog holds it to that."""

import asyncio
import contextvars
import gc
import time
from types import TracebackType
from typing import ClassVar, Self

from perdure_shared.errors import Spinning

# In one stretch, and in the watchdog's units of ten seconds.
WITH_A_TIMEOUT = 0.5  # and then only once that has passed
WITHOUT_A_TIMEOUT = 3


class Interrupted(BaseException):
    """Raised wherever the code has got to. It is no `Exception`, so that a loop which catches those ends too."""


class Allowance:
    """For the current task, and the tasks that it starts. If it is interrupted, it raises `Spinning`."""

    def __init__(self, timeout: float | None = None) -> None:
        self.stretch = WITHOUT_A_TIMEOUT if timeout is None else WITH_A_TIMEOUT
        self.deadline = time.monotonic() + (timeout or 0)
        self.waited = 0.0  # for a thread, which does not count against its timeout
        self.overrun: Spinning | None = None

    def __enter__(self) -> Self:
        self._token = _of_task.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, GeneratorExit):  # the garbage collector closes a task from any context
            _of_task.reset(self._token)
        self._explain(error)

    def _explain(self, error: BaseException | None) -> None:
        """The code may have turned the interruption into an error of its own."""
        is_from_outside = isinstance(error, GeneratorExit | asyncio.CancelledError)
        if self.overrun is not None and error is not None and not is_from_outside:
            raise self.overrun.with_traceback(error.__traceback__) from None


class Section(Allowance):
    """For code that runs without a break, and outside the event loop's own tasks."""

    current: ClassVar["Section | None"] = None

    def __enter__(self) -> Self:
        self.context = contextvars.copy_context()
        Section.current = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        Section.current = None
        self._explain(error)


_of_task: contextvars.ContextVar[Allowance | None] = contextvars.ContextVar("allowance", default=None)


def own_allowance() -> Allowance | None:
    return _of_task.get()


def running_here() -> Allowance | None:
    """In the event loop's own thread."""
    return Section.current or _of_task.get()


def running_in(context: contextvars.Context | None) -> Allowance | None:
    return Section.current or (None if context is None else context.get(_of_task))


def context_on(loop: asyncio.AbstractEventLoop) -> contextvars.Context | None:
    """From another thread: that of the code which the loop is in. None for a callback, which has no task."""
    if (section := Section.current) is not None:
        return section.context
    parts = gc.get_referents(asyncio.current_task(loop))  # a task has `get_context` only from Python 3.12
    return next((it for it in parts if isinstance(it, contextvars.Context)), None)

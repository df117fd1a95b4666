"""Whether anything that some code began is still running. A timeout or cancel waits for no task or thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IsRunning = Callable[[], bool]


class Activity:
    def __init__(self) -> None:
        self._inside = 0
        self._begun: list[IsRunning] = []

    @property
    def is_running(self) -> bool:
        return self._inside > 0 or any(is_running() for is_running in self._begun)

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            _current.reset(token)

    def add(self, is_running: IsRunning) -> None:
        self._begun = [*(it for it in self._begun if it()), is_running]


_current: ContextVar[Activity | None] = ContextVar("activity", default=None)


def note_begun(is_running: IsRunning) -> None:
    if (activity := _current.get()) is not None:
        activity.add(is_running)

"""An event loop whose clock stands still while a debugger has stopped the code, so that no timeout comes of it."""

import asyncio
import sys
import threading
import time
from typing import NamedTuple

from perdure.hosting.stacks import stacks_of

_TICK_SECONDS = 0.05
_LONGEST_TICK = 0.5  # more means that every thread was stopped, as an editor's debugger does
_PROMPTS = ("interaction", "do_wait_suspend")  # where pdb and its kin wait, and where pydevd and debugpy do


class _Reading(NamedTuple):
    time: float
    taken_at: float
    is_paused: bool


class PausingLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._reading = _Reading(0, time.monotonic(), is_paused=False)
        super().__init__()
        threading.Thread(target=self._tick, name="pauses", daemon=True).start()

    def time(self) -> float:
        reading = self._reading
        return reading.time + (0 if reading.is_paused else min(time.monotonic() - reading.taken_at, _LONGEST_TICK))

    def _tick(self) -> None:
        while not self.is_closed():
            is_paused = _is_at_a_prompt()
            self._reading = _Reading(self.time(), time.monotonic(), is_paused)
            time.sleep(_TICK_SECONDS)


def _is_at_a_prompt() -> bool:
    lines = (line for stack in stacks_of() for line in stack)
    return any(it.function in _PROMPTS and ("db" in it.file or "pydevd" in it.file) for it in lines)


def advise(*args: object, **kwargs: object) -> None:
    """In place of `breakpoint()`, in a service that has no terminal."""
    print("breakpoint() is passed over; to stop there, use `perdure dev --in-process`", file=sys.stderr)

"""Tells a test that its code reaches for the network, which a simulation does not have."""

import asyncio
import functools
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perdure_shared.errors import PerdureError

_THREAD_STARTS = ("_thread.start_new_thread", "_thread.start_joinable_thread")


@dataclass
class _Call:
    what: str
    remedy: str
    was_refused: bool = False
    has_started_a_thread: bool = False

    def says(self, did: str) -> str:
        return f"{self.what} {did}, and a Simulation has no network: {self.remedy}"


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextmanager
def watching(what: str, remedy: str, as_error: type[PerdureError]) -> Iterator[None]:
    """A library may wrap the loop's refusal in an error of its own, which would be retried or left in doubt."""
    _hear_of_sockets()
    call = _Call(what, remedy)
    outer = _current.get()
    _current.set(call)
    try:
        yield
    except Exception as error:
        if call.was_refused:
            raise as_error(call.says("opens a connection"), code="invalid") from error
        raise
    except asyncio.CancelledError:
        if call.has_started_a_thread:  # as aiosqlite does. Virtual time does not wait for one
            warnings.warn(call.says("waited in vain for a thread of its own"), RuntimeWarning, stacklevel=1)
        raise
    finally:
        _current.set(outer)


def refuse() -> None:
    """The loop was asked for I/O. The warning is for code that swallows the error, or tries again for ever."""
    if (call := _current.get()) is not None and not call.was_refused:
        call.was_refused = True
        warnings.warn(call.says("opens a connection"), RuntimeWarning, stacklevel=1)


@functools.cache
def _hear_of_sockets() -> None:
    """A blocking connection passes the loop by. Tests for release 0.1 rely on that, so it is let through."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "socket.connect" or event in _THREAD_STARTS) and (call := _current.get()) is not None:
            if event in _THREAD_STARTS:
                call.has_started_a_thread = True
            elif arguments[0].type == socket.SOCK_STREAM:
                warnings.warn(f"{call.what} opens a real connection: {call.remedy}", RuntimeWarning, stacklevel=1)

    sys.addaudithook(hear)

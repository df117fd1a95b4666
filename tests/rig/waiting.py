import asyncio
import inspect
import time

import pytest

from perdure import PerdureError


async def until(look, seconds=30):
    """The first truthy thing that `look` gives. The time limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = look()
            found = await found if inspect.isawaitable(found) else found
        except PerdureError as error:
            if error.code != "not_found":
                raise
            found = None
        if found:
            return found
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting for: {inspect.getsource(look).strip()}")
        await asyncio.sleep(0.02)


async def reaches(handle, state):
    async def in_that_state():
        status = await handle.status()
        assert status.status == state or status.status not in ("completed", "errored", "cancelled"), status
        return status.status == state and status

    return await until(in_that_state)


async def approval_of(handle):
    async def pending():
        return (await handle.status()).approvals

    return (await until(pending))[0]


async def refused(call, code, match=""):
    with pytest.raises(PerdureError, match=match or None) as caught:
        await call
    assert caught.value.code == code, caught.value
    return caught.value


class Gate:
    """Holds user code at a known point."""

    def __init__(self):
        self.arrivals = 0
        self.interrupted = 0
        self._open = asyncio.Event()

    async def wait(self):
        self.arrivals += 1
        try:
            await self._open.wait()
        except asyncio.CancelledError:
            self.interrupted += 1
            raise

    async def reached(self, times=1):
        await until(lambda: self.arrivals >= times)

    def open(self):
        self._open.set()

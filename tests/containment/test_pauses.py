"""A process that stands still, for its garbage collector or its host, does not blame the app for it."""

import asyncio
import time

import pytest

from perdure_shared.domain import lookup
from perdure_shared.domain.identity import Access
from perdure_shared.errors import ScopesUnavailable


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(lookup, "_LOOKUP_SECONDS", 0.3)


async def test_a_pause_of_the_process_does_not_fail_a_look_up_of_scopes():
    async def scopes_of(principal):
        asyncio.get_running_loop().call_soon(time.sleep, 0.4)
        await asyncio.sleep(0.001)
        return ["pay"]

    assert await Access(scopes_of).scopes_of("ana") == {"pay"}


async def test_a_look_up_that_hangs_still_fails():
    async def scopes_of(principal):
        await asyncio.Event().wait()

    with pytest.raises(ScopesUnavailable):
        await Access(scopes_of).scopes_of("ana")

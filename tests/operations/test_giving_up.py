"""A connection stops trying when it is told to, even at the very moment that an attempt ends.

Python 3.11's `wait_for`, which nats-py puts around each attempt, drops a cancel that comes just then.
"""

import asyncio
import time

import pytest

from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings
from rig.ports import free_ports
from rig.waiting import refused, until


@pytest.fixture
def as_an_attempt_ends(monkeypatch):
    """Calls a function once, as the next socket opens or is refused."""
    open_connection, calls = asyncio.open_connection, []

    async def opening(*args, **options):
        try:
            return await open_connection(*args, **options)
        finally:
            if calls:
                calls.pop()()

    monkeypatch.setattr(asyncio, "open_connection", opening)
    return calls.append


@pytest.fixture
def nowhere():
    return f"nats://127.0.0.1:{free_ports(1)[0]}"


async def test_the_first_connection_keeps_its_deadline(as_an_attempt_ends, nowhere):
    as_an_attempt_ends(lambda: time.sleep(0.6))

    opening = asyncio.create_task(Connection(Settings(nats_url=nowhere), "ana").open(0.5))

    await until(lambda: opening.done())
    await refused(opening, "unavailable", "cannot reach NATS")


@pytest.mark.parametrize("server", ["nowhere", "nats_url"])
async def test_a_cancel_ends_the_first_connection_and_leaves_nothing_running(as_an_attempt_ends, server, request):
    settings = Settings(nats_url=request.getfixturevalue(server))
    before = asyncio.all_tasks()

    opening = asyncio.create_task(Connection(settings, "ana").open(600))
    as_an_attempt_ends(opening.cancel)

    await until(lambda: asyncio.all_tasks() <= before)
    assert opening.cancelled()


async def test_closing_ends_the_reconnecting(as_an_attempt_ends, cluster):
    connection, closing = Connection(Settings(nats_url=cluster.url), "ana"), []
    await connection.open(30)
    await cluster.client.__aexit__()  # so that every attempt is this connection's
    await cluster.bare.nats.close()
    as_an_attempt_ends(lambda: closing.append(asyncio.create_task(connection.close())))

    await cluster.kill("nats-server")

    await until(lambda: closing and closing[0].done())
    assert connection.nats._reconnection_task.done()
    assert connection.nats.is_closed


async def test_closing_is_clean_at_every_turn_of_the_loop_after_a_link_is_lost(nats_url):
    before = asyncio.all_tasks()
    for turns in range(40):
        connection = Connection(Settings(nats_url=nats_url), "ana")
        await connection.open(30)
        connection.nats._transport._io_writer.transport.abort()
        for _ in range(turns):
            await asyncio.sleep(0)

        closing = asyncio.create_task(connection.close())
        await asyncio.wait([closing])

        assert not closing.cancelled() and closing.exception() is None, turns
        await until(lambda: asyncio.all_tasks() <= before)
        assert connection.nats.is_closed, turns


async def test_a_cancel_while_the_reconnecting_is_being_stopped_still_closes(nats_url):
    connection = Connection(Settings(nats_url=nats_url), "ana")
    await connection.open(30)
    connection.nats._transport._io_writer.transport.abort()
    while not connection.nats.is_reconnecting:
        await asyncio.sleep(0)
    closing = asyncio.create_task(connection.close())
    await asyncio.sleep(0)  # it now waits for the reconnecting to end

    closing.cancel()

    await asyncio.wait([closing])
    assert closing.cancelled() and connection.nats.is_closed

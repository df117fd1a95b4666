"""A short run of the chaos, and a server whose storage is full."""

import asyncio
from contextlib import suppress

import nats.js.errors

from chaos.run import chaos
from rig.waiting import refused


async def test_a_short_chaos():
    figures = await chaos(1, workflows=80, faults=8)

    assert figures["completed"] == 80 and figures["nats-server killed"] and figures["taken_over"]


async def test_when_the_server_is_full_commands_are_refused_and_all_goes_on_once_there_is_room(cluster):
    await cluster.kill("nats-server")
    await cluster.start_nats(jetstream="max_file_store: 4MB")
    await cluster.serve("recovering")
    cluster.hold("paid 1")
    run = await cluster.client.start("payout", {"amount": 1})
    await cluster.reached("paid 1")
    await cluster.bare.js.add_stream(name="BALLAST", subjects=["ballast"])
    for size in (200_000, 5_000, 100, 0):
        with suppress(nats.js.errors.APIError):
            for _ in range(1_000):
                await cluster.bare.js.publish("ballast", b"x" * size)

    await refused(cluster.client.start("payout", {"amount": 2}), "unavailable", "storage is full")
    cluster.release()
    await asyncio.sleep(2)  # past the lease, with an outcome that cannot be recorded
    await cluster.bare.js.delete_stream("BALLAST")

    assert await run.result() == await (await cluster.client.start("payout", {"amount": 3})).result() == "Done."
    assert [cluster.effects()[f"paid {amount}"] for amount in (1, 2, 3)] == [1, 0, 1]

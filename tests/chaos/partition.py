"""Cuts each of three servers off in turn, and mends nothing until new work has ended.

Each service has one replica, so each is on the wrong side of a cut at some time, and must find its own way out.
Usage: python -m chaos.partition
"""

import asyncio
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from chaos.run import SECONDS_AT_MOST, Chaos
from perdure import Client, PerdureError
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import stream_names
from perdure_shared.settings import Settings
from rig.waiting import until

RUNS_A_CUT = 40
ROUNDS = 2
SECONDS_A_CUT = 90


async def has_caught_up(admin):
    """Until then, to cut another server off would leave only one that is any use."""
    api = admin.connection.api
    with suppress(PerdureError, KeyError):
        groups = (await api("STREAM.LIST"))["streams"]
        for name in stream_names(admin.world.subjects):
            listed = await api(f"CONSUMER.LIST.{name}")
            if listed.get("missing"):
                return False
            groups += [it for it in listed["consumers"] if "durable_name" in it["config"]]
        clusters = [it["cluster"] for it in groups]
        return all(it["leader"] and all(copy["current"] for copy in it["replicas"]) for it in clusters)
    return False


async def partitions(driver):
    bank = await driver.open_the_bank()
    await driver.start_servers()
    await asyncio.gather(*map(driver.start_replica, ["agent", "workflow", "notifier"]))
    starts, seconds = [], []
    async with bank, Client(driver.deployment.url, timeout=300) as client:
        for server in [0, 1, 2] * ROUNDS:
            driver.network.isolate(server)
            cut_at = time.monotonic()
            starts += [driver.begin(client, len(starts) + index) for index in range(RUNS_A_CUT)]
            async with asyncio.timeout(SECONDS_A_CUT):
                for run in await asyncio.gather(*starts[-RUNS_A_CUT:]):
                    await run.result()
            seconds.append(round(time.monotonic() - cut_at))
            driver.network.mend()
            async with Admin.connect(Settings(nats_url=driver.deployment.url)) as admin:
                await until(lambda: has_caught_up(admin), SECONDS_A_CUT)
        async with Admin.connect(Settings(nats_url=driver.deployment.url)) as admin:
            return {"seconds from each cut": seconds, **await driver.see_to_the_end(client, admin, starts)}


async def main():
    with tempfile.TemporaryDirectory() as folder:
        driver = Chaos(Path(folder), 3)
        try:
            async with asyncio.timeout(SECONDS_AT_MOST):
                print(f"partitions: {await partitions(driver)}")
        finally:
            await driver.stop()


if __name__ == "__main__":
    asyncio.run(main())

"""NATS is down for five minutes, with work in flight. Usage: python -m chaos.outage [SECONDS]. Needs Linux."""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from chaos.run import Chaos
from perdure import Client


def cpu_seconds(child):
    fields = Path(f"/proc/{child.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def outage(driver, seconds):
    bank = await driver.open_the_bank()
    driver.deployment.env["PERDURE_INDEX"] = str(driver.folder / "index")
    await driver.start_server(0)
    await asyncio.gather(*map(driver.start_replica, ["agent", "workflow", "notifier", "console"]))
    async with bank, Client(driver.deployment.url) as client:
        runs = [await client.start("refunding", {"order": number, "amount": 1}) for number in range(50)]
        await driver.servers[0].stop(grace=0)
        before = [cpu_seconds(it) for it in driver.replicas]
        await asyncio.sleep(seconds)
        shares = {it.name: (cpu_seconds(it) - used) / seconds for it, used in zip(driver.replicas, before, strict=True)}
        await driver.start_server(0)
        back = time.monotonic()
        runs.append(await client.start("refunding", {"order": -1, "amount": 1}))
        back = time.monotonic() - back
        assert len({await run.result(timeout=120) for run in runs}) == len(driver.outside.payments) == 51
    print(f"after {seconds} s without NATS, a command took {back:.2f} s; share of a core meanwhile:")
    print(", ".join(f"{name} {share:.1%}" for name, share in shares.items()))
    assert max(shares.values()) < 0.05 and back < 1 and not driver.tracebacks


async def main(seconds=300):
    with tempfile.TemporaryDirectory() as folder:
        driver = Chaos(Path(folder), 1)
        try:
            await outage(driver, seconds)
        finally:
            await driver.deployment.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))

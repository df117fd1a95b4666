"""How fast one limit lets its waiters through, and what a burst does to another sender. Usage: limits.py [WAITERS]"""

import asyncio
import json
import sys
import time
from contextlib import suppress
from statistics import median

import nats
from harness import cpu_seconds, deployed, load, memory

from perdure import App, Client, Limit, PerdureError, Step, workflow

AT_ONCE = 50
BURST = 8_000

vendor = Limit("vendor", at_once=AT_ONCE)


async def stamp(opens_at: float) -> float:
    """The first calls keep their places until all the others are in line."""
    await asyncio.sleep(opens_at - time.time())
    return time.time()


@workflow
async def queued(step: Step, opens_at: float) -> float:
    return await step.do("call", stamp, opens_at, limit=vendor, timeout="1 hour")


@workflow
async def paced(step: Step) -> float:
    return await step.do("call", stamp, 0.0, limit=Limit("paced", rate="100/s"))


@workflow
async def plain(step: Step) -> None:
    await step.wait_for_signal("go")


app = App(workflows=[queued, paced, plain])


async def times_of(client: Client, name: str, count: int) -> list[float]:
    times: list[float] = []

    async def read(number: int) -> None:
        times.append(await client.get_run(name, str(number)).result())

    await load(read, count)
    return sorted(times)


async def drain(count: int) -> None:
    async with deployed(__file__) as (deployment, client):
        opens_at = time.time() + 10 + count / 100
        joining = await load(lambda number: client.start(queued, opens_at, id=str(number)), count)
        await asyncio.sleep(opens_at - time.time() - 2)
        last = client.get_run(queued, str(count - 1))
        assert (await last.status()).waiting_for, "they were not all in line yet"
        print(f"{count:,} were started in {joining:.0f} s, and wait: {memory(deployment)}")
        before = sum(map(cpu_seconds, deployment.children))
        await last.result()
        cpu = sum(map(cpu_seconds, deployment.children)) - before
        times = await times_of(client, "queued", count)
        print(f"{count / (times[-1] - opens_at):.0f} grants a second, at {cpu / count * 1000:.1f} CPU-ms each")


async def pace(count: int) -> None:
    async with deployed(__file__) as (_, client):
        await load(lambda number: client.start(paced, id=str(number)), count)
        started = time.time()
        await client.get_run(paced, str(count - 1)).result()
        times = await times_of(client, "paced", count)
        shortest = min(later - first for first, later in zip(times, times[100:], strict=False))
        rest = [it for it in times if it > started]
        print(f"at 100/s: {len(rest) / (times[-1] - started):.0f} a second; 101 calls span {shortest:.3f} s at least")


async def burst() -> None:
    async with deployed(__file__) as (deployment, client):
        flood = await nats.connect(deployment.url)
        subject, began = "perdure.cmd.flood.workflow.plain.start", time.perf_counter()
        for number in range(BURST - 1):
            await flood.publish(subject, json.dumps({"id": f"f{number}"}).encode())
        await flood.jetstream().publish(subject, json.dumps({"id": f"f{BURST - 1}"}).encode(), timeout=300)
        print(f"NATS stores a burst of {BURST:,} starts in {time.perf_counter() - began:.1f} s")
        waits = []
        while not await exists(client, f"f{BURST - 1}"):
            asked = time.perf_counter()
            await client.start(plain)
            waits.append(time.perf_counter() - asked)
        took = time.perf_counter() - began
        print(f"all have started after {took:.0f} s, and meanwhile another sender's take:", end=" ")
        print(f"the first {waits[0]:.1f} s, the median {median(waits):.1f} s, the longest {max(waits):.1f} s")
        await flood.close()


async def exists(client: Client, id: str) -> bool:
    with suppress(PerdureError):
        return bool(await client.get_run(plain, id).status())
    return False


async def main(count: int) -> None:
    await drain(count // 10)
    await drain(count)
    await pace(count // 4)
    await burst()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))

"""How fast an old entity wakes, and what schedules cost at rest. Usage: lives.py [entity] [schedules]"""

import asyncio
import statistics
import sys
import time

from harness import app_of, cpu_seconds, deployed, load, memory

from perdure import App, Client, RunHandle, Schedule, Step, workflow
from perdure.local.deployment import LocalDeployment

SIGNALS = 100_000
SCHEDULES = 10_000
PER_GENERATION = 100
WAKES = 15
REST_SECONDS = 30


@workflow
async def entity(step: Step, count: int) -> None:
    for _ in range(PER_GENERATION):
        if await step.wait_for_signal("add"):
            await step.report_progress(count)
        count += 1
    await step.continue_as_new(count)


app = App(workflows=[entity])


async def feed(run: RunHandle[None], count: int) -> None:
    async def send(number: int) -> None:
        await run.signal("add", start=0, idempotency_key=f"{run.id}-{first + number}")

    for first in range(0, count, 1_000):
        await load(send, min(1_000, count - first), in_flight=8)
        while (status := await run.status(steps=0)).unread_signals or status.status != "waiting":
            await asyncio.sleep(0.05)


async def wake(run: RunHandle[None]) -> float:
    """From sending a signal until the code has read it, and that shows."""
    began = time.perf_counter()
    await run.signal("add", True, start=0, idempotency_key=f"wake-{began}")
    async for status in run.watch(steps=0):
        if status.status == "waiting" and not status.unread_signals:
            return time.perf_counter() - began
    raise AssertionError("it has ended")


def stored_bytes(deployment: LocalDeployment) -> int:
    return sum(block.stat().st_size for block in deployment.folder.rglob("*_LOG/msgs/*.blk"))


async def old_and_new(deployment: LocalDeployment, client: Client) -> None:
    runs = {name: client.get_run(entity, name) for name in ("first", "new", "old")}
    began = time.perf_counter()
    for name, run in runs.items():  # all are as far into their generations
        await feed(run, PER_GENERATION // 2 + SIGNALS * (name == "old"))
    print(f"{SIGNALS:,} signals, each with a key, in {time.perf_counter() - began:.0f} s", flush=True)
    print(f"the store has {stored_bytes(deployment) / SIGNALS / 1e3:.1f} KB for each", flush=True)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(WAKES):
        (service,) = (it for it in deployment.children if it.name == "workflow" and it.process.returncode is None)
        await service.stop(grace=10)
        await deployment.start_service("workflow", app_of(__file__))
        for name in ("first", *sorted(("new", "old"), reverse=bool(number % 2))):  # the first warms the process up
            times[name].append(await wake(runs[name]))
    for name in ("new", "old"):
        median, longest = 1_000 * statistics.median(times[name]), 1_000 * max(times[name])
        print(f"the {name} entity wakes in a new process in {median:.0f} ms; at most {longest:.0f} ms", flush=True)


async def at_rest(deployment: LocalDeployment, what: str) -> None:
    await asyncio.sleep(5)
    before = {it.name: cpu_seconds(it) for it in deployment.children}
    await asyncio.sleep(REST_SECONDS)
    used = {it.name: 100 * (cpu_seconds(it) - before[it.name]) / REST_SECONDS for it in deployment.children}
    print(
        f"{what}: {', '.join(f'{name} {share:.1f}%' for name, share in used.items())} of a core; {memory(deployment)}"
    )


async def schedules(deployment: LocalDeployment, client: Client) -> None:
    await at_rest(deployment, "no schedules")
    took = await load(
        lambda it: client.put_schedule(Schedule(f"s{it}", "30 days", workflow=entity, input=0)), SCHEDULES
    )
    await at_rest(deployment, f"{SCHEDULES:,} schedules, made in {took:.0f} s")
    began = time.perf_counter()
    print(f"all {len(await client.schedules()):,} are listed in {time.perf_counter() - began:.1f} s")


async def main(chosen: list[str]) -> None:
    for name, measure in (("entity", old_and_new), ("schedules", schedules)):
        if name in chosen:
            async with deployed(__file__, ("workflow", "notifier")) as (deployment, client):
                await measure(deployment, client)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["entity", "schedules"]))

"""What waiting runs cost at rest, and what they do to timers and to other work. Usage: waiting.py [RUNS]"""

import asyncio
import sys
from statistics import median

from harness import cpu_seconds, deployed, load, memory

from perdure import App, Client, Step, workflow

REST_SECONDS = 20


async def add_one(number: int) -> int:
    return number + 1


@workflow
async def waiter(step: Step) -> None:
    await step.wait_for_signal("go", timeout="3 days")


@workflow
async def sleeper(step: Step, seconds: float) -> float:
    before = await step.now()
    await step.sleep("nap", seconds)
    return (await step.now() - before).total_seconds() - seconds


@workflow
async def steps(step: Step, number: int) -> int:
    for _ in range(3):
        number = await step.do("step", add_one, number)
    return number


app = App(workflows=[waiter, sleeper, steps])


async def other_work(client: Client) -> float:
    async def one(number: int) -> None:
        assert await (await client.start(steps, number)).result() == number + 3

    return await load(one, 500)


async def lateness(client: Client, number: int) -> float:
    await asyncio.sleep(number / 50)
    return await (await client.start(sleeper, 0.5 + number % 20)).result()


async def main(count: int) -> None:
    async with deployed(__file__) as (deployment, client):
        await load(lambda number: client.start(waiter, id=f"w{number}"), count)
        while (await client.get_run(waiter, f"w{count - 1}").status()).status != "waiting":
            await asyncio.sleep(0.1)
        await (await client.start(sleeper, 2)).result()  # so the notifier has caught up
        before = [cpu_seconds(it) for it in deployment.children]
        await asyncio.sleep(REST_SECONDS)
        shares = [(cpu_seconds(it) - was) / REST_SECONDS for it, was in zip(deployment.children, before, strict=True)]
        print(f"{count:,} waiting: {memory(deployment)}")
        print(
            "of a core:", ", ".join(f"{it.name} {use:.1%}" for it, use in zip(deployment.children, shares, strict=True))
        )
        late = await asyncio.gather(*(lateness(client, number) for number in range(200)))
        print(f"200 timers were late by {min(late):.3f} to {max(late):.3f} s, median {median(late):.3f} s")
        async with deployed(__file__) as (_, alone):  # by turns, so that both meet the same noise
            shares = [await other_work(alone) / await other_work(client) for _ in range(12)][5:]
        print(f"other work keeps {median(shares):.0%} of its throughput on an empty server")
        await client.get_run(waiter, "w0").signal("go")
        await client.get_run(waiter, "w0").result(timeout=10)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000))

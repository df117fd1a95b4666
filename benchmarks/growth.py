"""What ten times the work costs, in time and in memory. Usage: growth.py [steps] [children] [turns] [runs]"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable

from harness import deployed, load, memory

from perdure import Agent, App, Step, workflow
from perdure.testing import ScriptedModel

talker = Agent("talker", model=ScriptedModel(["Noted."]))


async def nothing() -> None: ...


@workflow
async def steps(step: Step, count: int) -> None:
    for _ in range(count):
        await step.do("step", nothing)


@workflow
async def children(step: Step, count: int) -> None:
    for _ in range(count):
        await step.child("child", steps, 0)


app = App(agents=[talker], workflows=[steps, children])


async def tenfold(what: str, count: int, do: Callable[[int], Awaitable[None]]) -> None:
    """The smaller is done before and after the larger, and averaged."""
    times = []
    for size in (count, 10 * count, count):
        began = time.perf_counter()
        await do(size)
        times.append(time.perf_counter() - began)
    small, large = (times[0] + times[2]) / 2, times[1]
    print(f"{count:,} {what}: {small:.1f} s; {10 * count:,}: {large:.1f} s, {large / small:.1f} times", flush=True)


async def main(chosen: list[str]) -> None:
    async with deployed(__file__) as (deployment, client):

        async def run(what: str, count: int) -> None:
            await (await client.start(what, count)).result()

        async def talk(count: int) -> None:
            conversation = client.conversation(talker)
            await load(lambda number: conversation.run_turn(f"Remark {number}"), count, in_flight=1)

        if "steps" in chosen:
            await tenfold("steps in a run", 2_000, lambda count: run("steps", count))
        if "children" in chosen:
            await tenfold("children of a run", 300, lambda count: run("children", count))
        if "turns" in chosen:
            await tenfold("turns in a conversation", 100, talk)
        times = []
        for tenth in range(1, 11) if "runs" in chosen else ():
            times.append(await load(lambda _: run("steps", 1), 20_000))
            ratio = sum(times) / times[0]
            print(f"{20_000 * tenth:,} runs: {sum(times):.0f} s, {ratio:.1f} times; {memory(deployment)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["steps", "children", "turns", "runs"]))

import os
import signal
import time

from effects import effect, is_held, note

from perdure import App, Context, Retry, Step, workflow


async def held(name: str, ctx: Context) -> int:
    await effect(name, ctx.idempotency_key)
    return os.getpid()


async def blocking(name: str) -> int:
    note(name)
    while is_held(name):
        time.sleep(0.02)
    return os.getpid()


async def deadly() -> None:
    note("deadly")
    os.kill(os.getpid(), signal.SIGKILL)


@workflow
async def slow(step: Step, name: str) -> list[int]:
    return [await step.do("first", held, name, timeout="10 min"), await step.do("second", held, f"after {name}")]


@workflow
async def blocker(step: Step, timeout: float) -> int:
    return await step.do("block", blocking, "block", timeout=timeout, retry=Retry(retries=0))


@workflow
async def killer(step: Step) -> None:
    await step.do("die", deadly)


@workflow
async def napper(step: Step, seconds: float) -> str:
    await step.sleep("nap", seconds)
    return "rested"


app = App(workflows=[slow, blocker, killer, napper])

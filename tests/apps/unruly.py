"""Code that will not yield, threads that never return, and validators that kill their process."""

import asyncio
import ctypes
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from effects import effect, note
from pydantic import BaseModel, field_validator

from perdure import Agent, App, Retry, Step, action, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_notifier.channels.channel import Channel
from perdure_shared import limits

limits.WATCHDOG_SECONDS = 1  # so the lease is its unit
limits.THREADS = 8
limits.HOOK_SECONDS = 1


def asleep():
    time.sleep(10**6)


def in_a_pattern():
    re.match(r"^(\w+\s?)+$", "the quick brown fox jumps over the lazy dog again and again and again!")


def stubborn():
    while True:
        with suppress(BaseException):
            time.sleep(10**6)


def in_c():
    """It keeps the interpreter's lock, and heeds no signal."""
    lock, libc = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(lock)
    libc.pthread_mutex_lock(lock)


async def block(how: str) -> None:
    note("block")
    globals()[how]()


async def block_in_a_task(how: str) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(block(how))


async def block_in_a_callback(how: str) -> None:
    note("block")
    asyncio.get_running_loop().call_soon(globals()[how])
    await asyncio.sleep(10**6)


async def held(name: str) -> str:
    await effect(name)
    return name


@workflow
async def in_a_step(step: Step, how: str) -> None:
    await step.do("hold", held, "done first", undo=lambda: note("undone"))
    await step.do("block", block_in_a_task, how, timeout=0.5, retry=Retry(retries=9, delay=0))


@workflow
async def in_a_callback(step: Step, how: str) -> None:
    await step.do("block", block_in_a_callback, how, timeout=0.5, retry=Retry(retries=0))


@workflow
async def in_an_undo(step: Step, how: str) -> None:
    async def undo() -> None:
        await block(how)

    await step.do("one", held, "one", undo=lambda: note("undone"))
    await step.do("two", held, "two", undo=undo, timeout=0.5)
    raise ValueError("changed its mind")


@workflow
async def patient(step: Step) -> None:
    await step.do("block", block, "asleep", timeout="10 min")


@workflow
async def in_its_code(step: Step, how: str) -> None:
    with suppress(Exception):
        await block(how)


@workflow
async def neighbour(step: Step, name: str) -> str:
    return await step.do("hold", held, name, timeout="10 min")


class Order(BaseModel):
    kind: str

    @field_validator("kind")
    @classmethod
    def look_at(cls, kind: str) -> str:
        note(f"validating {kind}")
        if kind == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "endless":
            asleep()
        return kind


@workflow
async def order(step: Step, order: Order) -> str:
    return order.kind


@workflow
async def awaiting(step: Step) -> str:
    return (await step.wait_for_signal("order", output=Order)).kind


def endless_rule(_) -> bool:
    asleep()


@action(approval=endless_rule)
def ruled(to: str) -> None:
    note("paid")


@action(timeout=0.5)
def unsure(to: str) -> None:
    raise ConnectionResetError


@action
def ordering(to: str) -> Order:
    raise ConnectionResetError


@unsure.reconcile
async def ask_the_bank(call) -> None:
    await block("asleep")


@workflow
async def acting(step: Step, name: str) -> None:
    await step.act("pay", globals()[name], "bob")


def burn() -> None:
    while True:
        pass


def hang_in_a_pool() -> None:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hang).result()


@workflow
async def busy(step: Step) -> None:
    await step.do("burn", burn, timeout=0.1, retry=Retry(retries=0))


async def deaf() -> None:
    while True:
        with suppress(BaseException):
            await asyncio.sleep(10**6)


@workflow
async def deafened(step: Step) -> None:
    await step.do("poll", deaf, timeout=0.1, retry=Retry(retries=0))


def hang() -> None:
    threading.Event().wait()


async def hang_aside() -> None:
    await asyncio.to_thread(hang)


async def aside() -> int:
    return await asyncio.to_thread(os.getpid)


@workflow
async def leak(step: Step, by: str) -> None:
    once = {"timeout": 0.1, "retry": Retry(retries=0)}
    await asyncio.gather(*(step.do("hang", globals()[by], **once) for _ in range(16)), return_exceptions=True)


@workflow
async def threaded(step: Step) -> list[int]:
    return [await step.do("plain", lambda: os.getpid()), await step.do("aside", aside)]


clerk = Agent("clerk", model=ScriptedModel(lambda it: "Done." if it.step else tool_call("look")))


@clerk.tool(timeout=0.5)
async def look() -> None:
    await block("asleep")


host = Agent("host", model=ScriptedModel(lambda it: "Done."))


@host.on_turn_end
async def afterwards(end) -> None:
    if end.turn.submission_id == "first":
        await block("stubborn")
    if end.turn.submission_id == "sleepy":
        await block("asleep")


class Pager(Channel):
    async def send(self, notice, world) -> None:
        await block("asleep")


@workflow
async def paging(step: Step) -> None:
    await step.notice("Wake up", channel="pager")


async def scopes(principal: str) -> list[str]:
    if principal == "sleepy":
        await block("asleep")
    return ["perdure:operate"]


app = App(
    agents=[clerk, host],
    workflows=[
        in_a_step,
        in_a_callback,
        in_an_undo,
        patient,
        in_its_code,
        neighbour,
        order,
        awaiting,
        acting,
        leak,
        busy,
        deafened,
        threaded,
        paging,
    ],
    actions=[ruled, unsure, ordering],
    channels={"pager": Pager(Retry(retries=9, delay=0), timeout=0.5)},
    scopes=scopes,
)

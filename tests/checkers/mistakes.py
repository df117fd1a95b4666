"""A checker must find fault with each line that ends in `# wrong`, and with no other."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from perdure import Agent, Client, Context, File, Retry, Step, SyncClient, ToolCall, TurnInfo, action, workflow


@dataclass
class Deps:
    rate: float


class Claim(BaseModel):
    amount: int


async def fetch(id: str, page: int = 1) -> Claim:
    return Claim(amount=page)


def total(amounts: list[float], mode: Literal["net", "gross"]) -> float:
    return sum(amounts)


async def last(id: str, ctx: Context[Deps]) -> float:
    ctx.deps.fee  # wrong  # noqa: B018
    return ctx.deps.rate


def first(ctx: Context, id: str) -> int:
    return 1


async def between(id: str, ctx: Context, page: int = 1) -> str:
    return id


def by_name(id: str, *, ctx: Context) -> bytes:
    return b""


async def only(ctx: Context[Deps]) -> None: ...


@action
async def pay(account: str, amount: int) -> str:
    return account


@action(approval=True)
def refund(claim: Claim, ctx: Context[Deps]) -> int:
    return claim.amount


@workflow
async def assess(step: Step, claim: Claim) -> int:
    return claim.amount


@workflow(name="nightly")
async def batch(step: Step) -> str:
    return "done"


@workflow
async def report(step: Step, topic: str = "all") -> list[str]:
    return [topic]


@workflow
async def sweep(step: Step, mode: Literal["net", "gross"]) -> None: ...


@workflow
async def loose(step: Step, fields: dict[str, Any]) -> int:
    return len(fields)


@workflow
async def doing(step: Step, anything: Any) -> None:
    assert_type(await step.do("a", fetch, "c-1"), Claim)
    assert_type(await step.do("a", fetch, "c-1", 2, retry=Retry(retries=1), timeout="1 min", key=3), Claim)
    assert_type(await step.do("a", total, [1.5], "net"), float)
    assert_type(await step.do("a", total, [], "gross"), float)
    assert_type(await step.do("a", last, "c-1", undo=print), float)
    assert_type(await step.do("a", first, "c-1"), int)
    assert_type(await step.do("a", between, "c-1"), str)
    assert_type(await step.do("a", between, "c-1", 2), str)
    assert_type(await step.do("a", by_name, "c-1"), bytes)
    assert_type(await step.do("a", only), None)
    assert_type(await step.do("a", lambda: fetch("c-1")), Claim)
    assert_type(await step.do("a", partial(fetch, page=2), "c-1"), Claim)
    await step.do("a", anything, 1, 2)
    assert_type(await step.do("a", fetch, anything), Claim)
    await asyncio.gather(*(step.do("a", fetch, id, key=id) for id in "ab"))
    await step.do("a", fetch, 1)  # wrong
    await step.do("a", fetch)  # wrong
    await step.do("a", fetch, "c-1", 2, 3)  # wrong
    await step.do("a", fetch, "c-1", page=2)  # wrong
    await step.do("a", fetch, "c-1", retry=3)  # wrong
    await step.do("a", total, ["1"], "net")  # wrong
    await step.do("a", total, [1.5], "tare")  # wrong
    await step.do("a", last, 1)  # wrong
    await step.do("a", last)  # wrong
    await step.do("a", first, 1)  # wrong
    await step.do("a", between, "c-1", "2")  # wrong
    await step.do("a", by_name)  # wrong
    await step.do("a", only, 1)  # wrong


@workflow
async def acting(step: Step) -> None:
    assert_type(await step.act("a", pay, "acme", 5), str)
    assert_type(await step.act("a", pay, "acme", amount=5), str)
    assert_type(await step.act("a", pay, account="acme", amount=5, undo=print), str)
    assert_type(await step.act("a", pay, "acme", amount=5, key=1), str)
    assert_type(await step.act("a", refund, Claim(amount=5), key="c-1"), int)
    assert_type(await step.act("a", refund, claim=Claim(amount=5)), int)
    await step.act("a", pay, "acme", "5")  # wrong
    await step.act("a", pay, "acme")  # wrong
    await step.act("a", pay, "acme", key=1)  # wrong
    await step.act("a", pay, account="acme")  # wrong
    await step.act("a", pay, "acme", amount="5")  # wrong
    await step.act("a", pay, "acme", amuont=5)  # wrong, though only pyright sees it
    await step.act("a", refund, 5)  # wrong
    await step.act("a", refund)  # wrong
    await step.act("a", fetch, "c-1")  # wrong


@workflow
async def parent(step: Step) -> None:
    assert_type(await step.child("a", assess, Claim(amount=5), key=1), int)
    assert_type(await step.child("a", batch), str)
    assert_type(await step.child("a", report), list[str])
    assert_type(await step.child("a", report, "outages", timeout=5), list[str])
    await step.child("a", "elsewhere", 5)
    await step.child("a", assess, 5)  # wrong
    await step.child("a", assess)  # wrong
    await step.child("a", batch, 5)  # wrong
    await step.child("a", report, 5)  # wrong


async def starting(client: Client, ctx: Context) -> None:
    run = await client.acting_as("ana").start(assess, Claim(amount=5), id="c-1", origin=client.conversation("desk"))
    assert_type(await run.result(), int)
    assert_type(await (await client.start(batch)).result(), str)
    assert_type(await client.get_run(report, "r-1").result(), list[str])
    await client.start(assess, {"amount": 5})
    await client.start("elsewhere", 5)
    await client.start(sweep, "net")
    assert_type(await (await client.start(loose, {"a": 1})).result(), int)
    await client.start(loose, 5)  # wrong
    turn = await client.conversation("desk").run_turn(["Read this.", File("claim.pdf")])
    assert_type(turn.stop_reason, str)
    await client.start(sweep, "tare")  # wrong
    await ctx.start_workflow(report, "outages")
    await client.start(assess, 5)  # wrong
    await client.start(assess)  # wrong
    await client.start(batch, "now")  # wrong
    await client.start(report, 5)  # wrong
    await client.start(report, di="r-1")  # wrong
    await ctx.start_workflow(report, 5)  # wrong


def blocking(client: SyncClient) -> None:
    assert_type(client.start(report, "outages").result(), list[str])
    assert_type(client.conversation("desk").run_turn("Hello", output=Claim).output, Claim)
    assert_type(client.runs(status="errored")[0].id, str)
    client.conversation("desk").run_turn("Hello", "submit").cancel("no longer needed")
    client.start(assess, 5)  # wrong
    client.start(assess)  # wrong
    client.runs(status="lost")  # wrong
    client.approve()  # wrong
    client.get_run(batch, "n-1").cancel(final="yes")  # wrong


desk = Agent("desk")


@desk.before_turn
def hook(turn: TurnInfo[Deps]) -> None:
    assert_type(turn.deps.rate, float)


@desk.before_tool_call
def guard(call: ToolCall[Deps]) -> None:
    call.turn.deps.fee  # wrong  # noqa: B018

"""The app that `make upgrade-test` keeps busy. All its work is a call to the driver, whose bank never deduplicates."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel

from chaos.calls import find_payment, outside, pay, script
from perdure import Agent, App, Context, Step, workflow
from perdure.testing import ScriptedModel


class Refund(BaseModel):
    order: int
    amount: Decimal


class Case(BaseModel):
    refund: Refund
    waits_for: Literal["approval", "signal", "nothing"]
    nap: int


support = Agent("support", model=ScriptedModel(script))


@support.action(
    permissions=["refund"],
    once_per=lambda it: (it.order, it.amount),
    lock=lambda it: it.order,
    approval=lambda it: it.amount > 100,
    timeout=5,
)
async def refund(refund: Refund, ctx: Context) -> int:
    return await pay(ctx)


@refund.reconcile
async def find(refund: Refund, ctx: Context) -> int:
    return await find_payment(ctx)


@workflow(agent=support)
async def refunding(step: Step, case: Case) -> int:
    await step.do("look up", outside, "work")
    if case.waits_for == "approval":
        await step.wait_for_approval("go ahead", about=case.refund)
    payment = await step.prompt("refund", case.refund.model_dump_json())
    if case.waits_for == "signal":
        await step.wait_for_signal("confirmed", timeout="1 day")
    await step.sleep("cool off", case.nap)
    await step.do("book", outside, "work")
    return int(payment)


app = App(agents=[support], workflows=[refunding], scopes={"ana": {"refund"}, "max": {"perdure:approve"}})

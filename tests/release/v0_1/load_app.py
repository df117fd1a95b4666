"""The app that `make upgrade-test` keeps busy. All its work is a call to the driver, whose bank never deduplicates."""

import json
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel

from chaos.calls import outside
from perdure import ActionFailed, Agent, App, Context, Step, workflow
from perdure.testing import ScriptedModel, tool_call


class Refund(BaseModel):
    order: int
    amount: Decimal


class Case(BaseModel):
    refund: Refund
    waits_for: Literal["approval", "signal", "nothing"]
    nap: int


async def script(request):
    """It asks again for as long as it is told that nothing happened."""
    await outside("work")
    last = request.messages[-1]["content"][-1]
    if request.step and not last.get("is_error"):
        return last["content"]
    return tool_call("refund", **json.loads(request.messages[0]["content"][0]["text"]))


support = Agent("support", model=ScriptedModel(script))


@support.action(
    permissions=["refund"],
    once_per=lambda it: (it.order, it.amount),
    lock=lambda it: it.order,
    approval=lambda it: it.amount > 100,
    timeout=5,
)
async def refund(refund: Refund, ctx: Context) -> int:
    if payment := await outside("pay", key=ctx.idempotency_key, deadline=ctx.deadline.timestamp()):
        return payment
    raise ActionFailed("it came after its deadline")


@refund.reconcile
async def find(refund: Refund, ctx: Context) -> int:
    if payment := await outside("find", key=ctx.idempotency_key):
        return payment
    raise ActionFailed("the bank has no such payment")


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

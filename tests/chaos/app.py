"""A refund workflow. All its work is a call to the driver, which so knows who is in the middle of what."""

import json

from calls import outside
from pydantic import BaseModel

from perdure import ActionFailed, Agent, App, Context, Step, workflow
from perdure.testing import ScriptedModel, tool_call


class Refund(BaseModel):
    order: int
    amount: int


async def script(request):
    """It asks again for as long as it is told that nothing happened."""
    await outside("work")
    last = request.messages[-1]["content"][-1]
    if request.step and not last.get("is_error"):
        return last["content"]
    return tool_call("refund", **json.loads(request.messages[0]["content"][0]["text"]))


support = Agent("support", model=ScriptedModel(script))


@support.action(once_per=lambda it: (it.order, it.amount), lock=lambda it: it.order, timeout=3)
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
async def refunding(step: Step, refund: Refund) -> int:
    await step.do("look up", outside, "work")
    payment = await step.prompt("refund", refund.model_dump_json())
    await step.sleep("cool off", 0.5)
    await step.do("book", outside, "work")
    return int(payment)


app = App(agents=[support], workflows=[refunding])

"""Two refund workflows that share keys: one asks an agent, and one acts.

All their work is a call to the driver, which so knows who is in the middle of what.
"""

from contextlib import suppress

from calls import find_payment, outside, pay, script
from pydantic import BaseModel

from perdure import ActionFailed, Agent, App, Context, Step, workflow
from perdure.testing import ScriptedModel


class Refund(BaseModel):
    order: int
    amount: int


support = Agent("support", model=ScriptedModel(script))


@support.action(once_per=lambda it: (it.order, it.amount), lock=lambda it: it.order, timeout=3)
async def refund(refund: Refund, ctx: Context) -> int:
    return await pay(ctx)


@refund.reconcile
async def find(refund: Refund, ctx: Context) -> int:
    return await find_payment(ctx)


@workflow(agent=support)
async def refunding(step: Step, refund: Refund) -> int:
    await step.do("look up", outside, "work")
    payment = await step.prompt("refund", refund.model_dump_json())
    await step.sleep("cool off", 0.5)
    await step.do("book", outside, "work")
    return int(payment)


@workflow
async def paying(step: Step, wanted: Refund) -> int:
    """As the agent does, it asks again for as long as it is told that nothing happened."""
    await step.do("look up", outside, "work")
    payment = None
    while payment is None:
        with suppress(ActionFailed):
            payment = await step.act("refund", refund, wanted)
    await step.sleep("cool off", 0.5)
    await step.do("book", outside, "work")
    return payment


app = App(agents=[support], workflows=[refunding, paying])

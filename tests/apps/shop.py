"""What the console's tests look at: something of every kind that a page shows."""

import asyncio
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from perdure import Agent, App, Retry, Schedule, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call

SCOPES = {
    "ana": {"refunds:write"},
    "max": {"refunds:approve"},
    "mia": {"refunds:approve"},
    "ops": {"perdure:operate", "refunds:write"},
}


class Refund(BaseModel):
    order_id: str
    amount: Decimal


class Return(BaseModel):
    order_id: str = Field(description="As on the invoice.")
    amount: int = 250
    reason: Literal["damaged", "late"] = "damaged"
    urgent: bool = False


def script(request):
    if request.step:
        return "The refund is dealt with." if request.step > 1 else refund_in(request)
    return tool_call("lookup_order", order_id=refund_in(request).input["order_id"])


def refund_in(request):
    said = [
        it["text"] for each in request.messages for it in each["content"] if it.get("text", "").startswith("Refund")
    ]
    _, amount, _, order_id = said[-1].split(" ", 3)
    return tool_call("issue_refund", order_id=order_id, amount=amount)


class Shop:
    def __init__(self):
        self.paid, self.alerts, self.attempts = [], [], 0

    def app(self):
        model = ScriptedModel(script, usage=Usage(input_tokens=840, output_tokens=60))
        support = Agent("support", model=model)

        @support.tool
        async def lookup_order(order_id: str) -> dict:
            return {"order_id": order_id, "total": "250.00"}

        @support.action(
            permissions=["refunds:write"], approval=lambda it: it.amount > 100, approver_scope="refunds:approve"
        )
        async def issue_refund(refund: Refund) -> str:
            self.paid.append((refund.order_id, refund.amount))
            if refund.amount == 13:
                raise ConnectionResetError("the bank hung up")
            return f"payment {len(self.paid)}"

        async def book_courier():
            self.attempts += 1
            await asyncio.sleep(0.1)
            if self.attempts == 1:
                raise TimeoutError("the courier did not answer")
            return {"tracking": "Z-77"}

        @workflow(agent=support)
        async def returns(step: Step, request: Return) -> str:
            """Collects the goods, and refunds them."""
            await step.do("book courier", book_courier, retry=Retry(delay=0.2))
            answer = await step.prompt("refund", f"Refund {request.amount} for {request.order_id}")
            await step.child("restock", echo, request.order_id)
            return answer

        @workflow
        async def echo(step: Step, text: str) -> str:
            if text.startswith("fail"):
                raise ValueError(text)
            return await step.wait_for_signal("word") if text == "wait" else text

        async def ops(notice):
            self.alerts.append(notice)

        return App(
            agents=[support, Agent("claude")],
            workflows=[returns, echo],
            schedules=[Schedule("leap", "0 0 29 2 *", workflow=echo, input="tick", principal="ops")],
            channels={"ops": ops},
            alerts="ops",
            scopes=SCOPES,
        )

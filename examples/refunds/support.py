from decimal import Decimal

import bank
from pydantic import BaseModel, Field

from perdure import ActionFailed, Agent, Context, action

ORDER_TOTALS = {"A-1": Decimal("80.00"), "A-2": Decimal("250.00")}


class Refund(BaseModel):
    order_id: str
    amount: Decimal = Field(gt=0, decimal_places=2)


async def lookup_order(order_id: str) -> dict:
    """Find an order, and what was paid for it."""
    return {"order_id": order_id, "total": ORDER_TOTALS[order_id]}


@action(
    permissions=["refunds:write"],
    once_per=lambda refund: (refund.order_id, refund.amount),
    lock=lambda refund: refund.order_id,
    approval=lambda refund: refund.amount > 100,
    approver_scope="refunds:approve",
)
async def issue_refund(refund: Refund, ctx: Context) -> bank.Receipt:
    """Pay money back to the customer."""
    return await bank.refund(refund.order_id, refund.amount, reference=ctx.idempotency_key)


@issue_refund.check
async def within_the_total(refund: Refund, ctx: Context) -> None:
    left = ORDER_TOTALS.get(refund.order_id, 0) - sum(earlier.input.amount for earlier in ctx.settled)
    if refund.amount > left:
        raise ActionFailed(f"only {left} of order {refund.order_id} is left to refund")


@issue_refund.reconcile
async def find_refund(refund: Refund, ctx: Context) -> bank.Receipt | None:
    return await bank.find(reference=ctx.idempotency_key)


support = Agent(
    "support", instructions="You settle refund requests. Look the order up first.", tools=[lookup_order, issue_refund]
)

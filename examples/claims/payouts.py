"""Each night the vendor screens the claims that were read. Those that pass are paid, once two managers agree."""

import asyncio

from database import Claim
from intake import mark
from pydantic import BaseModel
from resources import Deps

from perdure import ApprovalRejected, Approvers, Context, Limit, Step, action, workflow

VENDOR = Limit("vendor", at_once=2, rate="30/min")


class Payment(BaseModel):
    claim: str
    customer: str
    cents: int


@action(
    permissions={"claims:pay"},
    once_per=lambda payment: payment.claim,
    approval=Approvers(2, scope="claims:approve"),
    summary=lambda payment: f"Pay {payment.customer} {payment.cents / 100:.2f} for {payment.claim}",
    idempotent=True,
)
def pay(payment: Payment, ctx: Context[Deps]) -> str:
    return ctx.deps.bank.transfer(payment.customer, payment.cents, reference=ctx.idempotency_key)


@workflow
async def payout(step: Step, payment: Payment) -> None:
    await step.do("mark", mark, payment.claim, "waits for approval")
    try:
        await step.act("pay", pay, payment)
    except ApprovalRejected:
        await step.do("mark", mark, payment.claim, "rejected")
    else:
        await step.do("mark", mark, payment.claim, "paid")


def due(ctx: Context[Deps]) -> list[Payment]:
    claims = ctx.deps.db.find(Claim, ctx.tenant, status="read")
    return [Payment(claim=it.id, customer=it.customer, cents=it.cents) for it in claims]


def screen(payment: Payment, ctx: Context[Deps]) -> bool:
    return ctx.deps.vendor.is_suspicious(payment.customer, payment.cents)


async def begin_payout(payment: Payment, ctx: Context) -> None:
    """Not as a child: the batch ends tonight, and approvers may take days."""
    await ctx.start_workflow(payout, payment, id=payment.claim)


@workflow
async def nightly(step: Step) -> int:
    async def decide(payment: Payment) -> None:
        if await step.do("screen", screen, payment, key=payment.claim, limit=VENDOR):
            await step.do("mark", mark, payment.claim, "suspicious", key=payment.claim)
        else:
            await step.do("begin payout", begin_payout, payment, key=payment.claim)

    payments = await step.do("find", due)
    await asyncio.gather(*map(decide, payments))
    return len(payments)

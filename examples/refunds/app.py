import os
from datetime import datetime, timedelta

import bank
from support import ORDER_TOTALS, Refund, issue_refund, support

from perdure import App, Notice, Schedule, Slack, Step, workflow


@workflow
async def lost_parcel(step: Step, order_id: str) -> bank.Receipt:
    """Refund a whole order, with no model. If the agent has refunded it already, this gets that receipt."""
    receipt = await step.act("refund", issue_refund, Refund(order_id=order_id, amount=ORDER_TOTALS[order_id]))
    await step.notice(f"Order {order_id} was lost, and is refunded.", channel="ops")
    return receipt


@workflow
async def digest(step: Step) -> None:
    """Tell the operators what was refunded in the day before the tick."""
    until = datetime.fromisoformat(step.metadata["tick"]) if "tick" in step.metadata else await step.now()
    paid = [it for it in await step.do("payments", bank.payments) if until - timedelta(days=1) < it.at <= until]
    await step.notice(f"Refunds in the last day: {len(paid)}, for {sum(it.amount for it in paid)}.", channel="ops")


async def terminal(notice: Notice) -> None:
    print(f"ops: {notice.text!r} {notice.command or ''}", flush=True)


app = App(
    agents=[support],
    workflows=[digest, lost_parcel],
    actions=[issue_refund],
    schedules=[Schedule("digest", "every day at 09:00", timezone="Europe/London", workflow=digest, principal="ops")],
    channels={"ops": Slack(url) if (url := os.environ.get("SLACK_WEBHOOK_URL")) else terminal},
    alerts="ops",
    scopes={
        "ana": {"refunds:write"},
        "max": {"refunds:approve"},
        "ops": {"perdure:operate"},
        "disputes": {"perdure:notify"},
    },
)

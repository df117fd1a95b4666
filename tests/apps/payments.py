import os

from effects import effect, note

from perdure import Agent, App, Context
from perdure.testing import ScriptedModel, tool_call

MODE = os.environ["APP_MODE"]

support = Agent("support", model=ScriptedModel([tool_call("pay", amount=250), "Done."]))


@support.action(
    once_per=lambda it: it.amount, lock=lambda it: "order", approval=MODE == "gated", idempotent=MODE == "idempotent"
)
async def pay(amount: int, ctx: Context) -> str:
    await effect("paid", ctx.idempotency_key)
    return "by the action"


@pay.check
async def check(it) -> None:
    await effect("check")


if MODE == "reconciled":

    @pay.reconcile
    def find(it, ctx: Context) -> str:
        note("reconcile", ctx.idempotency_key)
        return "by reconciling"


app = App(agents=[support])

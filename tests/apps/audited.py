"""The app behind fixtures/format-1.jsonl. Its workflows and scripts must stay as they are."""

import asyncio
from collections import Counter

from pydantic import BaseModel

from perdure import Agent, App, Context, Schedule, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call

SCOPES = {"ana": {"pay"}, "max": {"perdure:approve"}, "ops": {"perdure:operate"}}


class Payment(BaseModel):
    to: str
    amount: int


class Business:
    """`effects` counts all that reaches the outside. While `stuck` is set, steps and payments hang."""

    def __init__(self):
        self.effects = Counter()
        self.stuck = False
        self.knows = False  # whether the bank says what it has paid; None while it is down

    async def _effect(self, name):
        self.effects[name] += 1
        while self.stuck:
            await asyncio.sleep(0.02)

    def app(self, **more):
        def script(request):
            if request.step:
                return "Done."
            to, _, amount = request.messages[-1]["content"][-1]["text"].rpartition(" ")
            return tool_call("pay", to=to, amount=int(amount))

        clerk = Agent("clerk", model=ScriptedModel(script, usage=Usage(input_tokens=10)))

        @clerk.action(
            permissions=["pay"],
            once_per=lambda it: (it.to, it.amount),
            lock=lambda it: it.to,
            approval=lambda it: it.amount > 100,
        )
        async def pay(payment: Payment, ctx: Context) -> str:
            await self._effect(f"paid {payment.to} {payment.amount}")
            if payment.amount == 13:
                raise ConnectionResetError
            return f"receipt for {payment.to}"

        @pay.check
        def at_most_1000(payment: Payment, ctx: Context):
            return payment.amount + sum(it.input.amount for it in ctx.settled) <= 1000

        @pay.reconcile
        def find(payment: Payment):
            if self.knows is None:
                raise ConnectionError
            return "found" if self.knows and self.effects[f"paid {payment.to} {payment.amount}"] else None

        @workflow
        async def file_away(step: Step, text: str) -> int:
            return len(text)

        @workflow(agent=clerk)
        async def payout(step: Step, request: str) -> str:
            answer = await step.prompt("ask", request)
            await step.notice(f"handled {request}", channel="ops")
            await step.child("file", file_away, request)
            return answer

        @workflow
        async def chore(step: Step, kind: str) -> str:
            if kind == "sleep":
                await step.sleep("nap", 2)
            elif kind == "signal":
                await step.wait_for_signal("go")
            elif kind == "approval":
                await step.wait_for_approval("go", about={"what": "anything"})
            await step.do("work", self._effect, f"chore {step.run_id}")
            return kind

        async def ops(notice):
            self.effects[notice.text] += 1

        schedules = [Schedule("leap", "0 0 29 2 *", workflow=chore, input="plain", principal="ana", missed="none")]
        parts = {"agents": [clerk], "workflows": [payout, file_away, chore], "schedules": schedules}
        return App(**parts | more, channels={"ops": ops}, scopes=SCOPES)

"""A claims office with two customers, whose people are named `tenant:name`. Staff have no colon."""

from pydantic import BaseModel

from perdure import ActionFailed, Agent, App, Context, Step, action, workflow
from perdure.testing import ScriptedModel, tool_call

ROLES = {
    "ana": {"pay"},
    "max": {"perdure:approve"},
    "ops": {"perdure:operate", "perdure:approve", "pay"},
    "gateway": {"perdure:delegate"},
}


def tenant_of(principal):
    return principal.rpartition(":")[0] or None


def scopes_of(principal):
    return ROLES.get(principal.rpartition(":")[2], ())


class Claim(BaseModel):
    id: str
    amount: int = 10
    fund: str = "main"


class Office:
    def __init__(self):
        self.payments = []  # the tenant, the claim and the key
        self.keys = []  # that steps were given
        self.seen = {}  # the tenant, by where it was asked for
        self.notices = []

    def app(self, tenant=tenant_of, **more):
        @action(
            permissions=["pay"], once_per=lambda it: it.id, lock=lambda it: it.fund, approval=lambda it: it.amount > 50
        )
        async def pay(claim: Claim, ctx: Context) -> str:
            self.payments.append((ctx.tenant, claim.id, ctx.idempotency_key))
            return f"receipt {len(self.payments)}"

        @pay.check
        def within_100(claim: Claim, ctx: Context):
            if claim.amount + sum(it.input.amount for it in ctx.settled) > 100:
                raise ActionFailed("the fund is used up")

        async def note(ctx: Context) -> None:
            self.keys.append(ctx.idempotency_key)
            self.seen["step"] = ctx.tenant

        @workflow
        async def claim(step: Step, claim: Claim) -> str:
            await step.do("note", note)
            return await step.act("pay", pay, claim)

        helper = Agent("helper", model=ScriptedModel([tool_call("look"), "Seen."]))
        front = Agent("front", model=ScriptedModel([tool_call("helper", prompt="Look"), "Done."]), tools=[helper])
        front.before_turn(lambda turn: self.seen.update(turn=turn.tenant))
        helper.on_workflow_complete(lambda report: self.seen.update(report=report.tenant))

        @helper.tool
        async def look(ctx: Context) -> str:
            self.seen["tool"] = ctx.tenant
            return await ctx.start_workflow(claim, Claim(id="from a tool"), id="begun")

        @workflow
        async def inner(step: Step) -> str:
            self.seen["child"] = step.tenant
            await step.sleep("a while", "3 days")
            await step.notice("Asking", channel="desk")
            return await step.prompt("ask", "Hi", agent=front, conversation="shared")

        @workflow
        async def outer(step: Step) -> str:
            return await step.child("inner", inner)

        return App(
            agents=[front, helper],
            workflows=[claim, inner, outer],
            actions=[pay],
            scopes=scopes_of,
            tenant=tenant,
            channels={"desk": self.notices.append},
            **more,
        )

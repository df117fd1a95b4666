"""A claims desk, where payouts need people."""

from pydantic import BaseModel, Field

from perdure import ActionFailed, Agent, App, Approvers, AskUser, Confirm, Context, Step, action, workflow
from perdure.testing import ScriptedModel, tool_call

APPROVE = {"perdure:approve"}
SCOPES = {
    "ana": {"perdure:approve"},
    "max": APPROVE,
    "eve": APPROVE,
    "kim": {"perdure:approve", "perdure:delegate"},
    "cfo": {"large"},
    "gateway": {"perdure:delegate"},
    "ops": {"perdure:operate"},
}


class Payout(BaseModel):
    claim: str = "C-1"
    amount: int = Field(gt=0)


class Car(BaseModel):
    plate: str = Field(min_length=3)


def by_amount(payout):
    if payout.amount > 20_000:
        return Approvers(2, scope="large")
    return Approvers(2, may_change=["amount"]) if payout.amount > 1000 else Confirm()


class Desk:
    def __init__(self):
        self.paid = []
        self.requests = []

    def app(self, approval=by_amount, scopes=SCOPES, ask=None, **options):
        @action(once_per=lambda it: (it.claim, it.amount), lock=lambda it: it.claim, approval=approval)
        async def pay(payout: Payout, ctx: Context) -> int:
            self.paid.append(payout.amount)
            return payout.amount

        @pay.check
        def is_not_unlucky(payout: Payout):
            if payout.amount == 1313:
                raise ActionFailed("that amount is unlucky")

        @workflow
        async def claim(step: Step, amount: int) -> int:
            return await step.act("pay", pay, Payout(amount=amount))

        def script(request):
            self.requests.append(request)
            said = request.messages[-1]["content"][-1].get("text", "")
            if request.step or said not in ("Pay", "Ask", "Delegate"):
                return "Done."
            if said == "Delegate":
                return tool_call("clerk", prompt="Ask")
            return tool_call("pay", amount=5000) if said == "Pay" else tool_call("ask_user", question="Which car?")

        clerk = Agent("clerk", model=ScriptedModel(script), tools=[pay, ask or AskUser(output=Car, timeout="1 day")])
        front = Agent("front", model=ScriptedModel(script), tools=[clerk])

        @workflow(agent=clerk)
        async def survey(step: Step) -> str:
            return await step.prompt("ask", "Ask")

        return App(workflows=[claim, survey], agents=[clerk, front], actions=[pay], scopes=scopes, **options)

    @property
    def last_shown(self):
        return str(self.requests[-1].messages)


app = Desk().app()

from effects import effect
from pydantic import BaseModel

from perdure import Agent, App, Step, workflow
from perdure.testing import ScriptedModel, tool_call


class Request(BaseModel):
    amount: int
    nap: int = 0


def script(request):
    return "Done." if request.step else tool_call("pay", amount=int(request.messages[0]["content"][0]["text"]))


clerk = Agent("clerk", model=ScriptedModel(script))


@clerk.action
async def pay(amount: int) -> str:
    await effect(f"paid {amount}")
    return "paid"


pay.reconcile(lambda it: "found")


@workflow(agent=clerk)
async def payout(step: Step, request: Request) -> str:
    if request.nap:
        await step.sleep("nap", request.nap)
    answer = await step.prompt("ask", str(request.amount))
    await step.notice(f"told {request.amount}", channel="ops")
    return answer


app = App(agents=[clerk], workflows=[payout], channels={"ops": lambda notice: effect(notice.text)})

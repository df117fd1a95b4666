"""What the console's tests of the newer features look at."""

import asyncio
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from perdure import (
    Agent,
    App,
    Approvers,
    AskUser,
    Confirm,
    File,
    Limit,
    NonRetryable,
    Retry,
    Schedule,
    Step,
    action,
    workflow,
)
from perdure.testing import ScriptedModel, tool_call

SCOPES = {
    "ana": {"claims:file"},
    "max": {"perdure:approve"},
    "mia": {"perdure:approve"},
    "rita": {"perdure:read"},
    "ops": {"perdure:operate", "claims:file"},
}


class Line(BaseModel):
    what: str
    price: float
    tags: list[str] = []


class Address(BaseModel):
    street: str
    floor: int | None = None


class Claim(BaseModel):
    customer: str = Field(description="As on the policy.")
    kind: Literal["theft", "damage"] = "damage"
    happened_on: date
    reported_at: datetime | None = None
    address: Address
    second_address: Address | None = None
    lines: list[Line]
    photo: File | None = None


class Payout(BaseModel):
    claim: str
    amount: Decimal
    note: str = ""
    due: date | None = None


class Receipt(BaseModel):
    number: int


class Car(BaseModel):
    plate: str
    year: int = Field(ge=1900)


def clerk_says(request):
    words = [it["text"] for each in request.messages for it in each["content"] if it.get("text", "").startswith("!")]
    if request.step or not words or "!" not in str(request.messages[-1]["content"]):
        return "Done."
    verb, _, rest = words[-1].partition(" ")
    if verb == "!ask":
        return tool_call("ask_user", question="Which **car** was it?")
    if verb == "!fail":
        raise ValueError("the model fell over")
    return tool_call("pay", claim="C-1", amount=rest)


class Branch:
    def __init__(self):
        self.paid, self.filed, self.release = [], [], asyncio.Event()
        self.channels, self.alerts, self.without, self.tenant = {}, None, (), None

    def app(self):
        def terms(payout):
            return Approvers(2, may_change=["amount", "note", "due"]) if payout.amount > 1000 else Confirm()

        @action(approval=terms, summary=lambda it: f"Pay {it.amount} on {it.claim}")
        async def pay(payout: Payout) -> Receipt:
            self.paid.append(payout)
            return Receipt(number=len(self.paid))

        @action(timeout=2)
        async def wire(payout: Payout) -> Receipt:
            await self.release.wait()
            return Receipt(number=0)

        async def note(it):
            if it == "bad":
                raise NonRetryable("the ledger is out of balance")
            return it

        async def call_vendor():
            await self.release.wait()

        async def flake():
            raise ConnectionError("the vendor is down")

        clerk = Agent("clerk", model=ScriptedModel(clerk_says), tools=[pay, AskUser(output=Car)])

        @clerk.after_tool_call
        def watch(result):
            raise KeyError("no such meter")

        @workflow(start_scope="claims:file")
        async def file_claim(step: Step, claim: Claim) -> str:
            """Files a claim, with all that it lists."""
            self.filed.append(claim)
            return claim.customer

        @workflow
        async def review(step: Step, about: dict) -> str:
            await step.do("prepare", note, "ready")
            decision = await step.wait_for_approval("review", about=about)
            return await step.do("close", note, decision.by)

        @workflow
        async def payout(step: Step, it: Payout) -> Receipt | None:
            return await step.act("pay", pay, it)

        @workflow
        async def transfer(step: Step, it: Payout) -> Receipt | None:
            return await step.act("wire", wire, it)

        @workflow
        async def policy(step: Step, year: int) -> int:
            await step.report_progress({"year": year})
            await step.update_state({"renewed": year})
            car = await step.wait_for_signal("renew", output=Car, timeout="30 days")
            if car.plate == "ask":
                await step.wait_for_approval("renewal", about=car)
            if car.plate == "fail":
                raise ValueError("the policy has lapsed")
            await step.continue_as_new(year + 1)

        @workflow
        async def batch(step: Step, count: int) -> None:
            await asyncio.gather(*(step.do("post", note, it, key=it) for it in range(count)))
            await step.do("balance", note, "bad")

        @workflow
        async def survey(step: Step, is_flaky: bool) -> None:
            if is_flaky:
                await step.do("fetch", flake, retry=Retry(retries=3, delay="1 h", max_delay="1 h"))
            await step.do("call", call_vendor, limit=Limit("vendor", at_once=1))

        @workflow
        async def essay(step: Step, agent_and_words: list[str]) -> str:
            return await step.prompt("write", agent_and_words[1], agent=agent_and_words[0])

        @workflow
        async def parent(step: Step, it: Payout) -> None:
            await step.child("transfer", transfer, it)

        workflows = [parent, file_claim, review, payout, transfer, policy, batch, survey, essay]
        agents = [clerk, Agent("claude"), Agent("lawyer", submit_scope="law:ask")]
        return App(
            agents=[it for it in agents if it.name not in self.without],
            workflows=[it for it in workflows if it.name not in self.without],
            actions=[pay, wire],
            schedules=[Schedule("leap", "0 0 29 2 *", workflow=batch, input=1, principal="ops")],
            channels=self.channels,
            alerts=self.alerts,
            scopes=lambda name: SCOPES.get(name.rpartition("-")[2]),
            tenant=self.tenant,
        )

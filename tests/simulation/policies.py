"""A seed's third day: entities that roll over, a debounce, a schedule, and people who edit and answer."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

from pydantic import BaseModel

from perdure import (
    ActionFailed,
    Agent,
    App,
    ApprovalRejected,
    Approvers,
    AskUser,
    Confirm,
    Context,
    Limit,
    PerdureError,
    PromptError,
    Schedule,
    Step,
    StepFailed,
    WaitTimeout,
    action,
    workflow,
)
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.wire.replies import ENDED
from simulation.days import within_a_day

APPROVERS = ("max", "eve", "kim")
SCOPES = {"ops": {"perdure:operate"}, **{name: {"perdure:approve"} for name in APPROVERS}}
ENTITIES = ("p-1", "p-2")


class Payout(BaseModel):
    claim: str
    amount: int


class Policies:
    def __init__(self, chance):
        self.chance = chance
        self.acknowledged = []  # each premium is a number of its own
        self.payments = {}
        self.has_a_typo = False
        self.ends = {}

    def build(self):
        chance, desk = self.chance, Limit("desk", at_once=2)

        def book() -> None:
            if self.has_a_typo:
                raise NameError("totl")

        @workflow(stall_on=NameError, limit=Limit("policies", at_once=2, rate="2/s"))
        async def policy(step: Step, count: int) -> None:
            for _ in range(2):
                await step.wait_for_signal("premium", output=int)
                await step.do("book", book, limit=desk)
            await step.update_state({"count": count + 2})
            await step.continue_as_new(count + 2)

        @workflow
        async def debounce(step: Step) -> None:
            batch = [await step.wait_for_signal("premium", output=int)]
            with suppress(WaitTimeout):
                while True:
                    batch.append(await step.wait_for_signal("premium", output=int, timeout=2))
            for number in batch:
                with suppress(StepFailed):
                    await step.signal("pass on", policy, ENTITIES[number % 2], "premium", -number, start=0)

        @action(
            once_per=lambda it: it.claim,
            approval=lambda it: Approvers(2, may_change=["amount"]) if it.amount > 1000 else Confirm(),
        )
        async def pay(payout: Payout, ctx: Context) -> None:
            assert ctx.idempotency_key not in self.payments
            self.payments[ctx.idempotency_key] = payout
            await asyncio.sleep(chance.random())

        def script(request):
            if request.step:
                return "Done."
            claim = f"asked {chance.randrange(1000)}"
            return [tool_call("ask_user", question="How many?"), tool_call("pay", claim=claim, amount=5000)]

        clerk = Agent("clerk", model=ScriptedModel(script), tools=[pay, AskUser(output=int, timeout="40s")])
        front = Agent("front", model=ScriptedModel([tool_call("clerk", prompt="Go"), "Done."]), tools=[clerk])

        @workflow(agent=front)
        async def claim(step: Step, payout: Payout) -> None:
            with suppress(ActionFailed, ApprovalRejected):
                await step.act("pay", pay, payout)
            if payout.amount > 1000:
                await step.continue_as_new(Payout(claim=f"{payout.claim}'s fee", amount=10))
            with suppress(PromptError):
                await step.prompt("ask", "Go", conversation="shared")

        @workflow
        async def case(step: Step, payout: Payout) -> None:
            await step.child("claim", claim, payout)

        @workflow
        async def digest(step: Step) -> None: ...

        return App(
            workflows=[policy, debounce, claim, case, digest],
            agents=[clerk, front],
            actions=[pay],
            scopes=SCOPES,
            channels={"billing": lambda notice: self.ends.update({notice.id: notice.data})},
            alerts={"ended": "billing"},
        )

    async def payer(self, numbers):
        chance, ana = self.chance, self.sim.client("ana")
        for number in numbers:
            await asyncio.sleep(chance.expovariate(0.5))
            target = ("debounce", "d", {}) if chance.random() < 0.4 else ("policy", chance.choice(ENTITIES), 0)
            for _ in range(chance.choice([1, 1, 2])):
                await ana.get_run(*target[:2]).signal("premium", number, start=target[2], idempotency_key=str(number))
            self.acknowledged.append(number)

    async def meddler(self):
        chance, ops = self.chance, self.sim.client("ops")
        for _ in range(4):
            await asyncio.sleep(chance.uniform(0, 12))
            self.has_a_typo = chance.random() < 0.4
            run = ops.get_run(*chance.choice([("policy", "p-1"), ("debounce", "d"), ("case", "c0")]))
            with suppress(PerdureError):
                await chance.choice([run.cancel, run.restart, run.pause, run.resume])()
                await asyncio.sleep(chance.uniform(0, 5))
                await run.resume()
        self.has_a_typo = False

    async def scheduler(self):
        chance, bob = self.chance, self.sim.client("bob")
        for _ in range(3):
            await bob.put_schedule(Schedule("digest", chance.choice(["7s", "20s"]), workflow="digest"))
            await asyncio.sleep(chance.uniform(0, 15))
            if chance.random() < 0.5:
                await bob.schedule("digest").delete()
        await bob.schedule("digest").delete()

    async def people(self, rounds):
        chance, ops, ana = self.chance, self.sim.client("ops"), self.sim.client("ana")
        for _ in range(rounds):
            await asyncio.sleep(chance.uniform(3, 10))
            for approval in await ops.approvals():
                deciders = ["ana"] if approval.confirm else chance.sample(APPROVERS, 2)
                await asyncio.gather(*(self.decide(approval, it) for it in deciders), return_exceptions=True)
            for question in await ana.questions():
                answers = (it.answer(question, chance.randrange(2)) for it in (ana, ops) if chance.random() < 0.5)
                await asyncio.gather(*answers, return_exceptions=True)
            for doubt in await ops.in_doubt():
                if (self.sim.now - doubt.deadline).total_seconds() > 10:
                    with suppress(PerdureError):
                        await ops.settle(doubt, happened=doubt.idempotency_key in self.payments)

    async def decide(self, approval, name):
        client, roll = self.sim.client(name), self.chance.random()
        if roll < 0.05:
            return await client.reject(approval)
        changes = {"amount": self.chance.randrange(1, 9000)} if roll < 0.3 and approval.may_change else None
        await client.approve(approval, changes=changes)

    async def day(self):
        return await within_a_day(self._day())

    async def _day(self):
        ana = self.sim.client("ana")
        cases = [await ana.start("case", Payout(claim=id, amount=5000), id=id) for id in ("c0", "c1")]
        payers = (self.payer(range(first, 20, 2)) for first in (1, 2))
        await asyncio.gather(*payers, self.meddler(), self.scheduler(), self.people(4))
        await self.sim.heal()
        for run in (*cases, ana.get_run("debounce", "d"), *(ana.get_run("policy", id) for id in ENTITIES)):
            with suppress(PerdureError):
                await run.resume()
        # A debounce that was restarted waits for a first premium.
        await ana.get_run("debounce", "d").signal("premium", 20, start={})
        self.acknowledged.append(20)
        for _ in range(100):
            await self.people(1)
            if all(it.status in ENDED for it in await ana.runs() if it.workflow != "policy"):
                await self.sim.heal()
                entities = [it for it in await ana.runs() if it.workflow in ("policy", "debounce")]
                return [await ana.get_run(it.workflow, it.id).status() for it in entities]
        raise AssertionError(f"these never ended: {[it for it in await ana.runs() if it.status not in ENDED]}")

    async def judge(self, entities):
        await self.sim.check()
        commits = [json.loads(it.data) for it, _ in self.sim._server.log.records.values()]
        read = self.premiums_read(commits)
        assert set(read.values()) == {1}, f"a premium was read twice: {read}"
        unread = sum(it.unread_signals for it in entities)
        assert len(set(self.acknowledged) - read.keys()) <= unread, f"a premium vanished: {read}"
        assert all(it.status in ENDED or not it.unread_signals for it in entities), entities
        ends = [
            event
            for commit in commits
            for event in commit["events"]
            if event["type"] in ENDED and commit["aggregate"].startswith(("workflow.", "agent."))
        ]
        assert len(ends) == len(self.ends), "an end was not told"

    @staticmethod
    def premiums_read(commits):
        """Those from payers. What a debounce passes on is negative, and a restart of it passes that on again."""
        payloads, read = {}, Counter()
        for commit in commits:
            received = payloads.setdefault(commit["aggregate"], [])
            for event in commit["events"]:
                if event["type"] == "signalled":
                    received.append(event["payload"])
                elif event["type"] == "step_completed" and "signal" in event:
                    read[received[event["signal"] - 1]] += 1
        return {number: count for number, count in read.items() if number > 0}

"""The part of the seeded app in which features meet: approvals with restarts and deploys, narrowing with children,
no-ops with lost acknowledgements, budgets with parallel prompts, and values with all of those.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from pydantic import BaseModel, field_validator

from perdure import Agent, Context, PerdureError, PromptFailed, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call

DUE = datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Berlin"))


class Invoice(BaseModel):
    cents: int
    due: datetime

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Paid(BaseModel):
    cents: int


class Declined(BaseModel):
    cents: int


def said(request):
    return " ".join(block.get("text", "") for message in request.messages for block in message["content"])


async def refusal_of(call):
    """Its code. A command that gets no receipt at all fails the seed."""
    try:
        await call
    except PerdureError as error:
        assert "no receipt" not in error.message, error
        return error.code
    return None


class Office:
    def __init__(self, shop):
        self.shop, self.chance = shop, shop.chance
        self.fee = 0  # a deploy changes it
        self.wired = {}  # by idempotency key
        self.handled = {}
        self.closed = set()
        self.peeks = []
        self.repeats = 0  # restarts by one who could have approved

    def parts(self):
        """The agents and workflows of one deploy."""
        chance, fee = self.chance, self.fee

        async def write(request):
            await asyncio.sleep(chance.random())
            return said(request)

        scribe = Agent("scribe", model=ScriptedModel(write, usage=Usage(output_tokens=100)), max_tokens=100)
        scribe.on_workflow_progress(lambda report: None)

        def wire(cents: int, ctx: Context) -> Paid | Declined:
            self.wired[ctx.idempotency_key] = cents
            return Declined(cents=cents)

        @workflow
        async def payout(step: Step, invoice: Invoice) -> Paid | Declined:
            assert (invoice.cents, invoice.due.tzinfo) == (500, DUE.tzinfo)
            await step.wait_for_approval("review", about=invoice.cents + fee)
            return await step.do("wire", wire, invoice.cents + fee)

        def handle(answer: str, ctx: Context) -> None:
            self.handled.setdefault(ctx.idempotency_key, set()).add(answer)

        async def topics(step):
            try:
                for number in range(100):
                    yield f"topic {number}"
            finally:
                await step.do("close", self.closed.add, step.run_id)

        @workflow(agent=scribe, budget=350)
        async def survey(step: Step) -> str:
            prompts = []
            async for topic in topics(step):
                prompts.append(asyncio.create_task(step.prompt("ask", topic)))
                if len(prompts) == 6:
                    break
            done, _ = await asyncio.wait(prompts)
            for task in done:
                with suppress(PromptFailed):
                    await step.do("handle", handle, task.result())
                await step.report_progress("handled")
            return "Done."

        @workflow(agent=scribe)
        async def peek(step: Step, depth: int) -> str:
            if depth:
                return await step.child("deeper", "peek", depth - 1)
            try:
                return await step.prompt("read", "Repeat", conversation="diary")
            except PromptFailed as failed:
                return failed.code

        mail = Agent("mail", model=ScriptedModel([tool_call("look"), "Done."]))
        mail.authorize_turn(lambda turn: [])
        mail.on_workflow_complete(lambda report: self.peeks.append(report.data))

        @mail.tool
        async def look(ctx: Context) -> str:
            return await ctx.start_workflow(peek, 1)

        return [scribe, mail], [payout, survey, peek]

    async def day(self):
        self.payout, self.survey, *_ = await asyncio.gather(
            self.pay_and_restart(), self.report_to_another(), self.deploy(), self.narrow(), self.change_nothing()
        )

    async def pause(self, longest):
        await asyncio.sleep(self.chance.uniform(0, longest))

    async def deploy(self):
        await self.pause(60)
        self.fee = self.chance.choice([0, 7])
        await self.shop.sim.restart("workflow", self.shop.build())

    async def pay_and_restart(self):
        sim = self.shop.sim
        run = await sim.client("ana").start("payout", Invoice(cents=5, due=DUE), id="payout")
        for _ in range(3):
            await self.pause(60)
            who = self.chance.choice(["ana", "ops", "boss"])
            from_step = self.chance.choice(["wire", "wire", "review"])
            code = await refusal_of(sim.client(who).get_run("payout", run.id).restart(from_step=from_step))
            assert code or from_step == "review" or who == "boss", f"{who} restarted past an approval"
            self.repeats += code is None and from_step == "wire"
        return run

    async def report_to_another(self):
        """For a while the operator loses her scope, so some reports are refused."""
        sim, scopes = self.shop.sim, self.shop.scopes
        await sim.client("bank").conversation("scribe", "inbox").notice("Welcome")
        await (inbox := sim.client("ana").conversation("scribe", "inbox")).add_messages(
            [{"role": "user", "content": "Hi"}]
        )
        run = await sim.client("temp").start("survey", id="survey", origin=inbox)
        await self.pause(10)
        scopes["temp"] = set()
        await self.pause(40)
        scopes["temp"] = {"perdure:operate"}
        return run

    async def narrow(self):
        sim = self.shop.sim
        await sim.client("ana").conversation("scribe", "diary").add_messages([{"role": "user", "content": "Secret"}])
        await sim.client("ops").conversation("mail").run_turn("Look", "submit")

    async def change_nothing(self):
        """Commands that change nothing, each followed by one that it would undo if it came again and acted."""
        ana = self.shop.sim.client("ana")
        self.notes = ana.conversation("scribe", "notes")
        await self.notes.clear()
        await self.notes.add_messages([{"role": "user", "content": "Keep this"}])
        assert await refusal_of(ana.get_run("errand", "late").cancel()) == "not_found"
        self.held = await ana.start("fanning", {"order": "A", "amount": 1}, id="held")
        await ana.start("errand", "late", id="late")
        await self.held.resume()
        self.is_paused = await refusal_of(self.held.pause()) is None

    async def wind_up(self):
        """Once the faults have ended. Returns the runs that must come to an end."""
        ana = self.shop.sim.client("ana")
        assert not self.is_paused or (await self.held.status()).status == "paused", "a resume acted after its receipt"
        await self.held.cancel()
        if (await self.payout.status()).status == "stalled":  # approved before the deploy
            await self.payout.restart(from_step="review")
        return [self.payout, self.survey, ana.get_run("errand", "late")]

    async def judge(self, commits):
        assert [it.text for it in await self.notes.history()] == ["Keep this"]
        assert set(self.peeks) <= {"forbidden"}, self.peeks
        assert all(len(it) == 1 for it in self.handled.values()) and self.closed == {"survey"}
        assert len({answer for it in self.handled.values() for answer in it}) == len(self.handled) <= 4
        assert (await self.shop.sim.client("ana").get_run("errand", "late").status()).status != "cancelled"
        events = [event for it in commits if it["aggregate"] == "workflow.payout.payout" for event in it["events"]]
        shown = {it["approval"]: it["input"] for it in events if it["type"] == "approval_requested"}
        approved = Counter(shown[it["approval"]] for it in events if it["type"] == "approved")
        beyond = Counter(self.wired.values()) - approved
        assert beyond.keys() <= approved.keys() and beyond.total() <= self.repeats, (self.wired, approved)
        if (await self.payout.status()).status == "completed":
            payout = self.shop.app.workflows["payout"]
            assert type(await self.shop.sim.client("ana").get_run(payout, "payout").result()) is Declined

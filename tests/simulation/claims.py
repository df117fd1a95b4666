"""A seed's second day: two tenants use the same ids and keys, and share a vendor's limit, under every fault."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass

from perdure import ActionFailed, Agent, App, Context, Limit, ModelError, PromptError, Retry, Step, action, workflow
from perdure.simulation.loop import current
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.wire.replies import ENDED
from simulation.days import within_a_day
from simulation.office import refusal_of, said

TENANTS = ("acme", "globex")
ROLES = {"ana": {"pay"}, "max": {"perdure:approve"}, "ops": {"perdure:operate"}}
AT_ONCE, COUNT, SECONDS = 2, 4, 20
SKEW = 6  # the most that two simulated clocks differ by


@dataclass
class Call:
    process: str
    began: float
    ended: float = math.inf


class Claims:
    def __init__(self, chance):
        self.chance = chance
        self.calls = []
        self.payments = []
        self.claims_at_once = 2  # a deploy changes it

    async def vendor(self, longest=3):
        loop = asyncio.get_running_loop()
        self.calls.append(call := Call(current.get().name, loop.time()))
        try:
            await asyncio.sleep(self.chance.random() * longest)
        finally:
            call.ended = min(call.ended, loop.time())

    def build(self):
        chance, vendor = self.chance, Limit("vendor", at_once=AT_ONCE, rate=f"{COUNT}/{SECONDS}s")

        async def post(ctx: Context) -> str:
            await self.vendor(8)
            return ctx.tenant

        @action(
            permissions=["pay"],
            once_per=lambda it: it.claim,
            lock=lambda it: "fund",
            approval=lambda it: it.claim == "C-0",
            idempotent=True,
            limit=vendor,
        )
        async def pay(claim: str, ctx: Context) -> str:
            await self.vendor()
            self.payments.append((ctx.tenant, claim, ctx.idempotency_key))
            if chance.random() < 0.1:
                raise ConnectionResetError
            return ctx.tenant

        async def script(request):
            await asyncio.sleep(chance.random())
            if chance.random() < 0.1:
                raise ModelError("slow down", code="rate_limited", transient=True, retry_after=5)
            if request.step:
                return said(request).split()[0]
            return [tool_call("post"), tool_call("pay", claim=said(request).split()[-1])]

        clerk = Agent("clerk", model=ScriptedModel(script), tools=[pay], limit=Limit("model", at_once=1, per="tenant"))
        clerk.tool(limit=vendor)(post)

        @workflow(agent=clerk, limit=Limit("claims", at_once=self.claims_at_once, per="tenant"))
        async def claim(step: Step, id: str) -> list[str]:
            retry = Retry(retries=20, delay=1, max_delay=2)
            seen = [await step.do("post", post, limit=vendor, timeout=7, retry=retry, undo=lambda: None)]
            with suppress(ActionFailed, PromptError):
                if id == "C-1":
                    seen.append(await step.prompt("ask", f"{step.tenant} C-2", conversation="desk"))
                seen.append(await step.act("pay", pay, id))
            return seen

        return App(
            agents=[clerk],
            workflows=[claim],
            scopes=lambda name: ROLES.get(name.rpartition(":")[2]),
            tenant=lambda name: name.rpartition(":")[0] or None,
        )

    async def customer(self, tenant, number):
        chance = self.chance
        await asyncio.sleep(chance.uniform(0, 20))
        ana = self.sim.client(f"{tenant}:ana")
        run = await ana.start("claim", f"C-{number}", id=f"r{number}", priority=chance.choice([0, 0, 1]))
        for _ in range(chance.choice([0, 0, 1, 2])):
            await asyncio.sleep(chance.expovariate(0.1))
            await refusal_of(chance.choice([run.cancel, run.restart, run.pause])())
        await refusal_of(run.resume())
        return tenant, run

    async def deploy(self):
        await asyncio.sleep(self.chance.uniform(0, 60))
        self.claims_at_once = self.chance.choice([1, 3])
        await self.sim.restart("workflow", self.build())

    async def people(self):
        """Each approver tries the other tenant's too."""
        ops = self.sim.client("ops")
        await asyncio.sleep(20)
        for approval in await ops.approvals():
            (other,) = set(TENANTS) - {approval.tenant}
            assert await refusal_of(self.sim.client(f"{other}:max").approve(approval)) == "not_found"
            await refusal_of(self.sim.client(f"{approval.tenant}:max").approve(approval))
        for doubt in await ops.in_doubt():
            await refusal_of(ops.settle(doubt, happened=True, result=doubt.tenant))

    async def day(self):
        return await within_a_day(self._day())

    async def _day(self):
        customers = [self.customer(tenant, number) for tenant in TENANTS for number in range(4)]
        *runs, _, _ = await asyncio.gather(*customers, self.deploy(), self.people())
        for _ in range(5):
            await self.people()
        await self.sim.heal()
        for _ in range(60):
            statuses = [(tenant, await run.status()) for tenant, run in runs]
            limits = await self.sim.client("ops").limits()
            if all(it.status in ENDED for _, it in statuses) and not any(it.in_use or it.waiting for it in limits):
                return statuses
            await self.people()
        await self.sim.check()
        raise AssertionError(f"these never ended: {[(it.id, it.waiting_for) for _, it in statuses]}; {limits}")

    def sound_calls(self):
        """A call ends with its process. One that was frozen or cut off may outlive its lease, and so its place."""
        for call in self.calls:
            of_its_process = [it for it in self.sim._faults.trace if it.process == call.process]
            ended = min([call.ended, *(it.time for it in of_its_process if it.what == "is killed")])
            lapses = [it.time for it in of_its_process if it.what in ("FAULT freeze", "FAULT outage")]
            if not any(call.began - 45 <= time <= ended for time in lapses):
                yield call.began, ended

    async def judge(self, statuses):
        await self.sim.check()
        calls = list(self.sound_calls())
        for began, _ in calls:
            assert sum(start <= began < end for start, end in calls) <= AT_ONCE, f"too many at once at {began}"
            assert sum(began <= start < began + SECONDS - SKEW for start, _ in calls) <= COUNT, f"too fast at {began}"
        for tenant, status in statuses:
            assert status.tenant == tenant and set(status.output or ()) <= {tenant}, f"something crossed: {status}"
        assert len({key for _, _, key in self.payments}) == len({it[:2] for it in self.payments}), "a key is shared"
        for tenant in TENANTS:
            assert [it.tenant for it in await self.sim.client(f"{tenant}:ops").runs()] == [tenant] * 4

import asyncio

import pytest
from pydantic import BaseModel

from perdure import App, Context, Step, action, workflow

SCOPES = {"ana": {"pay"}, "bob": set(), "max": {"perdure:approve"}, "ops": {"perdure:operate"}}


class Payout(BaseModel):
    claim: str = "C-1"
    amount: int = 10


class Receipt(BaseModel):
    number: int


class Office:
    """An action that takes `seconds` to pay, and a workflow that calls it."""

    def __init__(self, simulation):
        self._simulation = simulation
        self.scopes = dict(SCOPES)
        self.payments = []
        self.undone = []
        self.seconds = 0
        self.then_raises = None

    def action(self, **options):
        @action(**{"permissions": ["pay"], **options})
        async def pay(payout: Payout, ctx: Context) -> Receipt:
            await asyncio.sleep(self.seconds)
            self.payments.append((payout.claim, payout.amount))
            if self.then_raises:
                raise self.then_raises
            return Receipt(number=len(self.payments))

        self.pay = pay
        return pay

    def undo(self, receipt):
        self.undone.append(receipt)

    def app(self, code=None, workflows=(), **parts):
        async def just_pay(step: Step, payout: Payout) -> Receipt:
            return await step.act("pay", self.pay, payout)

        flow = workflow(name="claim")(code or just_pay)
        return App(workflows=[flow, *workflows], actions=[self.pay], scopes=self.scopes, **parts)

    def open(self, code=None, **parts):
        self.sim = sim = self._simulation(self.app(code, **parts))
        self.ana, self.max, self.ops = sim.client("ana"), sim.client("max"), sim.client("ops")
        return sim

    async def start(self, **payout):
        return await self.ana.start("claim", Payout(**payout))

    async def deploy(self, code=None, **parts):
        await self.sim.restart("workflow", self.app(code, **parts))


@pytest.fixture
async def office(simulation):
    office = Office(simulation)
    yield office
    if hasattr(office, "sim"):
        await office.sim.check()


async def error_of(run):
    status = await run.status()
    assert status.status == "errored", status
    return status.error.type, status.error.code

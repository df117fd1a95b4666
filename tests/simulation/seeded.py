"""One seed: a busy app under every fault, with people who cancel, restart and decide at random.

claims.py, policies.py and chats.py are its other days.

`python -m simulation.seeded SEED` prints its trace, and `python -m simulation.seeded FIRST LAST` is the soak.
"""

import asyncio
import gc
import json
import logging
import random
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from datetime import datetime
from unittest import mock

from pydantic import BaseModel

from perdure import (
    ActionFailed,
    Agent,
    App,
    ApprovalRejected,
    Context,
    PerdureError,
    PromptError,
    Retry,
    Schedule,
    Step,
    WaitTimeout,
    action,
    workflow,
)
from perdure.simulation import bridge
from perdure.testing import ScriptedModel, Simulation, tool_call
from perdure_shared import limits
from perdure_shared.store import repository
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.wire.replies import ENDED
from simulation.blame import judge_blame, unlucky_senders_try_again
from simulation.chats import Chats
from simulation.claims import Claims
from simulation.days import within_a_day
from simulation.neighbours import Neighbours, with_little_memory
from simulation.office import Office, refusal_of
from simulation.policies import Policies
from simulation.reading import Reading

WORKFLOWS = 15
SCOPES = {
    "ana": {"pay"},
    "max": {"perdure:approve"},
    "eve": {"perdure:approve"},
    "ops": {"perdure:operate"},
    "temp": {"perdure:operate"},
    "boss": {"perdure:operate", "perdure:approve"},
    "bank": {"perdure:notify"},
}


class Refund(BaseModel):
    order: str
    amount: int


class Shop:
    """Its bank does not deduplicate, but does turn away what comes after its deadline."""

    def __init__(self, chance):
        self.chance = chance
        self.payments = []
        self.letters = []
        self.recalls = set()
        self.scopes = dict(SCOPES)
        self.office = Office(self)
        self.neighbours = Neighbours(self)
        self.reading = Reading(self)

    def build(self):
        chance = self.chance

        async def script(request):
            await asyncio.sleep(chance.random())
            asked = [
                it["text"] for message in request.messages for it in message["content"] if it.get("text", "")[:1] == "{"
            ]
            if request.step or not asked:
                return "Done."
            return [tool_call("look"), tool_call("refund", **Refund.model_validate_json(asked[-1]).model_dump())]

        clerk = Agent("clerk", model=ScriptedModel(script))
        clerk.tool(name="look")(lambda: "fine")
        clerk.on_workflow_complete(lambda report: None)

        def delegate(request):
            return "Done." if request.step else tool_call("clerk", prompt=request.messages[0]["content"][0]["text"])

        front = Agent("front", model=ScriptedModel(delegate), tools=[clerk])

        @clerk.action(
            permissions=["pay"],
            once_per=lambda it: (it.order, it.amount),
            lock=lambda it: it.order,
            approval=lambda it: it.amount > 40,
        )
        async def refund(refund: Refund, ctx: Context) -> str:
            await asyncio.sleep(chance.random())
            if chance.random() < 0.1 or self.sim.now > ctx.deadline:
                raise ActionFailed("declined")
            self.payments.append((ctx.idempotency_key, refund.order, refund.amount))
            await asyncio.sleep(40 if chance.random() < 0.05 else 0.5)
            if chance.random() < 0.1:
                raise ConnectionResetError
            return "paid"

        @refund.check
        def within_100(refund: Refund, ctx: Context):
            return refund.amount + sum(it.input.amount for it in ctx.settled) <= 100

        @refund.reconcile
        def find(refund: Refund, ctx: Context):
            if chance.random() < 0.3:
                return None
            if self.has_paid(ctx.idempotency_key):
                return "found"
            if (self.sim.now - ctx.deadline).total_seconds() > 10:  # past any skew
                raise ActionFailed("no such payment")

        async def work(label: str) -> str:
            await asyncio.sleep(chance.random() * chance.choice([0.1, 3, 15]))
            if chance.random() < 0.15:
                raise OSError("flaky")
            return label

        @workflow
        async def errand(step: Step, label: str) -> str:
            await step.sleep("nap", 3)
            return await step.do("work", work, label, retry=Retry(delay=1))

        @workflow(agent=clerk)
        async def refunding(step: Step, refund: Refund) -> str:
            await step.do("reserve", work, "hold", undo=work)
            shared = "shared" if refund.amount == 50 else None
            answer = await step.prompt(
                "ask", refund.model_dump_json(), agent=front if refund.amount == 30 else clerk, conversation=shared
            )
            await step.notice(answer, channel="ops")
            return answer

        @action(permissions=["pay"])
        async def post_letter(run: str, ctx: Context) -> None:
            await asyncio.sleep(chance.random() * 3)
            if self.sim.now > ctx.deadline:
                raise ActionFailed("too late")
            self.letters.append((ctx.idempotency_key, run))

        def recall_letter(ctx: Context) -> None:
            self.recalls.add(ctx.idempotency_key)

        @workflow
        async def paying(step: Step, wanted: Refund) -> str:
            """It shares its keys and locks with the clerk."""
            with suppress(ActionFailed, ApprovalRejected):
                await step.act("post", post_letter, step.run_id, undo=recall_letter)
                patience = 3 if wanted.amount == 20 else "1 day"
                await step.race(step.act("refund", refund, wanted), step.sleep("give up", patience))
            await step.do("book", work, "book", retry=Retry(delay=1))
            return "Done."

        @workflow(agent=clerk)
        async def fanning(step: Step, refund: Refund) -> str:
            labels = await asyncio.gather(
                step.child("a", errand, "a"), step.do("b", work, "b"), step.do("b", work, "c")
            )
            assert labels == ["a", "b", "c"]
            await step.race(step.wait_for_signal("go"), step.sleep("give up", "1 min"))
            with suppress(WaitTimeout):
                await step.wait_for_approval("review", about=refund, timeout="2 min")
            return "Done."

        @workflow(agent=clerk)
        async def hasty(step: Step, refund: Refund) -> str:
            for timeout in (0.001, 0.5):
                with suppress(PromptError):
                    await step.prompt("ask", "hello", timeout=timeout)
            await step.race(step.child("a", errand, "a"), step.sleep("blink", 0.001))
            await step.report_progress("nearly")
            return "Done."

        schedules = [Schedule("tick", "90s", workflow=errand, input="tick", principal="ana")]
        agents, workflows = self.office.parts()
        more_agents, more_workflows = self.neighbours.parts()
        self.app = App(
            agents=[clerk, front, self.reading.agent(), *agents, *more_agents],
            workflows=[errand, refunding, paying, fanning, hasty, *workflows, *more_workflows],
            actions=[post_letter],
            schedules=schedules,
            channels={"ops": lambda it: None},
            alerts="ops",
            scopes=self.scopes_of,
        )
        return self.app

    def scopes_of(self, name):
        """The directory fails now and then for the services' own look-ups, which no sender is there to repeat."""
        is_for_work = not {"submission", "step"}.isdisjoint(log_fields.get())
        if is_for_work and self.sim._faults.active and self.chance.random() < 0.15:
            raise ConnectionError
        return self.scopes.get(name)

    def has_paid(self, key):
        return any(it[0] == key for it in (*self.payments, *self.letters))

    async def customer(self, number):
        chance, ana = self.chance, self.sim.client("ana")
        await asyncio.sleep(chance.uniform(0, 30))
        refund = Refund(order=chance.choice("AB"), amount=chance.choice([20, 30, 50, 60]))
        origin = {"agent": "clerk", "conversation": "shared"} if chance.random() < 0.3 else None
        run = await ana.start(
            ["refunding", "fanning", "paying", "refunding", "hasty"][number % 5], refund, id=f"r{number}", origin=origin
        )
        for _ in range(chance.choice([0, 0, 1, 2])):
            await asyncio.sleep(chance.expovariate(0.2))
            controls = [run.cancel, run.restart, run.pause, run.resume, lambda: run.signal("go")]
            await refusal_of(chance.choice([*controls, lambda: self.cancel_as_if_removed(run)])())
        await refusal_of(run.resume())
        return run

    async def cancel_as_if_removed(self, run):
        """Which must be just as safe while a replica that has its code is at work on it."""
        await self.sim.client("ops")._wire.command(
            "workflow", "_removed", "cancel", {"workflow": run.workflow, "id": run.id}
        )

    async def people(self, rounds):
        chance, ops = self.chance, self.sim.client("ops")
        approvers = [self.sim.client("max"), self.sim.client("eve")]
        for _ in range(rounds):
            await asyncio.sleep(chance.uniform(5, 25))
            for approval in await ops.approvals():
                decisions = [(it.approve if chance.random() < 0.8 else it.reject)(approval) for it in approvers]
                await asyncio.gather(*decisions, return_exceptions=True)
            for doubt in await ops.in_doubt():
                if (self.sim.now - doubt.deadline).total_seconds() > 10:
                    with suppress(PerdureError):
                        await ops.settle(doubt, happened=self.has_paid(doubt.idempotency_key))

    async def vandal(self):
        wire = self.sim.client("ana")._wire
        for verb, body in (
            ("start", {"input": {"order": []}}),
            ("nonsense", {}),
            ("signal", {"id": "none", "name": "x"}),
        ):
            with suppress(PerdureError):
                await wire.command("workflow", "refunding", verb, body)
                raise AssertionError(f"a bad {verb} was accepted")

    async def day(self):
        return await within_a_day(self._day())

    async def _day(self):
        others = self.people(6), self.vandal(), self.office.day(), self.neighbours.day(), self.reading.day()
        runs = (await asyncio.gather(*map(self.customer, range(WORKFLOWS)), *others))[:WORKFLOWS]
        await self.sim.heal()
        ops = self.sim.client("ops")
        await ops.schedule("tick").pause()
        await self.neighbours.wind_up()
        office_runs = await self.office.wind_up()
        for _ in range(100):
            statuses = [await run.status() for run in (*runs, *office_runs)]
            if all(it.status in ("completed", "errored", "cancelled") for it in statuses) and not await ops.in_doubt():
                return statuses[:WORKFLOWS]
            await self.people(1)
        await self.sim.check()
        raise AssertionError(f"these never ended: {[(it.id, it.status) for it in statuses if it.status not in ENDED]}")

    def holders_lost(self, key):
        """How many of a run's holders were really killed, frozen or cut off, even as they claimed it."""
        holder, lost, thawed_at = None, 0, {}
        for it in self.sim._faults.trace:
            if it.what == "thaws":
                thawed_at[it.process] = it.time
            elif it.what == "appends" and it.subject.endswith(key) and re.search(b"leased|taken_over|idled", it.data):
                holder = None if it.data.endswith(b"idled") else it.process
                if holder in thawed_at and self.was_decided_before_freeze(it, thawed_at[holder]):
                    holder, lost = None, lost + 1
            elif it.process == holder and it.what in ("is killed", "FAULT freeze", "FAULT outage"):
                holder, lost = None, lost + 1
        return lost

    def was_decided_before_freeze(self, append, thawed_at):
        """A commit has the time of its decision. A freeze lasts over a lease, and no clock is wrong by half of one."""
        record, _ = self.sim._server.log.records[int(append.data.split()[0])]
        age = self.sim.now - datetime.fromisoformat(json.loads(record.data)["at"])
        decided_at = self.sim._server.loop.now - age.total_seconds()
        return decided_at < thawed_at - self.sim._settings.lease / 2

    async def judge(self, statuses):
        await self.sim.check()
        assert len({key for key, _, _ in self.payments}) == len(self.payments), f"paid twice: {self.payments}"
        for order in "AB":
            assert sum(amount for _, it, amount in self.payments if it == order) <= 100, f"overpaid: {self.payments}"
        records = [it for it, _ in self.sim._server.log.records.values()]
        settled = {it.subject.split(".")[-1] for it in records if "settled" in it.headers["Perdure-Events"].split(",")}
        assert settled == {it[0] for it in (*self.payments, *self.letters)}, "the ledger and the bank differ"
        assert len({run for _, run in self.letters}) == len(self.letters), f"a restart posted again: {self.letters}"
        undone = [it for it in records if "undone" in it.headers["Perdure-Events"].split(",")]
        assert len(self.recalls) <= len(undone) <= len(self.letters), "something was undone twice, or never done"
        commits = [json.loads(it.data) for it in records]
        assert not attempts_without_the_lock(records), "a refund was attempted while its call did not hold the lock"
        await self.office.judge(commits)
        self.neighbours.judge()
        for status in statuses:
            expected = ["rejected", "cancelled", "overloaded", "aborted"]
            failed_children = [it.asked for it in status.steps if it.kind == "child" and it.status == "failed"]
            family = [f"workflow.{status.workflow}.{status.id}", *failed_children]
            if status.error and max(map(self.holders_lost, family)) >= limits.TAKEOVERS:
                expected.append("crash_loop")
            assert status.output == "Done." or status.error.code in expected or "flaky" in status.error.message, status
        listed = {it.id: it.status for it in await self.sim.client("ops").runs(limit=1000)}
        assert all(listed[it.id] == it.status for it in statuses), "the index and the services differ"


def attempts_without_the_lock(records):
    holders, found = {}, []
    for record in (it for it in records if ".ledger.refund." in it.subject):
        for event in json.loads(record.data)["events"]:
            if event["type"] in ("locked", "unlocked", "lock_passed"):
                holders[record.subject] = event["ref"] if event["type"] == "locked" else event.get("to")
            elif event["type"] == "attempted" and event["owner"]["ref"] not in holders.values():
                found.append(event)
    return found


async def simulate(seed, day=Shop):
    """The simulation, once it has passed. A failure has the seed and the end of the trace."""
    skips_always = mock.patch.object(repository, "_WORTH_SKIPPING", 0)  # these histories are short
    with with_little_memory(seed), unlucky_senders_try_again(), skips_always if day is Policies else nullcontext():
        return await _simulate(seed, day)


async def all_days(seed):
    return [await simulate(seed, day) for day in (Shop, Claims, Policies, Chats)]


async def _simulate(seed, day):
    shop = day(random.Random(seed))
    async with Simulation(shop.build(), seed=seed, replicas=2, faults=True) as sim:
        shop.sim = sim
        try:
            await shop.judge(await sim.run(shop.day()))
            judge_blame(sim)
            assert sim._faults.fired.total() >= 5
        except Exception as error:
            error.trace = sim.trace
            error.add_note("\n".join([f"seed {seed}; its trace ends:", *sim.trace.splitlines()[-30:]]))
            raise
    return sim


def _prepare_worker():
    bridge._SLICES_AT_ONE_INSTANT = 100  # these days are small, so a spin need not fill the memory first
    gc.freeze()
    gc.set_threshold(50_000)


def _try(seed):
    logging.disable(logging.ERROR)
    try:
        return sum((it._faults.fired for it in asyncio.run(all_days(seed))), Counter())
    except Exception as error:
        print(f"seed {seed} failed: {str(error)[:600]}", flush=True)
        return Counter(failed=1)
    finally:
        gc.collect()


if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    if last:
        with ProcessPoolExecutor(initializer=_prepare_worker) as pool:
            fired = sum(pool.map(_try, range(first, last[0] + 1), chunksize=10), Counter())
        failed = fired.pop("failed", 0)
        print(f"{last[0] - first + 1:,} seeds, {failed} failed; faults: {dict(fired.most_common())}")
        sys.exit(bool(failed))
    try:
        print(*(it.trace for it in asyncio.run(all_days(first))), sep="\n")
    except Exception as error:
        print(error.trace)
        raise

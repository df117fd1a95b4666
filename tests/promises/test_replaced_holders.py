"""A holder loses its connection just as it writes to the ledger, and that write lands after another has taken over."""

import asyncio

import pytest

from limits.test_steps_and_runs import posting, start
from limits.vendor import Vendor, results
from perdure import ActionFailed, App, Context, Limit, Step, action, workflow
from perdure.simulation.process import Process


def cut_off_before(patch, topic, seconds):
    """The first process to append this. Gives a list, which then has it."""
    point, struck = Process.point, []

    async def cut_off(process, label):
        if label.startswith(f"before appending {topic}") and not struck:
            struck.append(process)
            process.cut_off(seconds)
        await point(process, label)

    patch.setattr(Process, "point", cut_off)
    return struck


def paying(paid, **options):
    """Up to 100 in all. The first check under the lock fails, as its process is losing its network."""
    checks = []

    @action(timeout=600, **options)
    async def pay(id: str) -> str:
        await asyncio.sleep(120)
        paid.append(id)
        return "paid"

    @pay.check
    def within_the_cap(input, ctx: Context) -> None:
        checks.append(input)
        if len(checks) == 2:
            raise ConnectionError
        if 60 * (len(ctx.settled) + 1) > 100:
            raise ActionFailed("over the cap")

    @workflow
    async def settle(step: Step, id: str) -> str:
        try:
            return await step.act("pay", pay, id)
        except ActionFailed as error:
            return error.code

    return App(workflows=[settle], actions=[pay])


async def two_payments_under_a_lock(simulation, patch, paid, second_after):
    struck = cut_off_before(patch, "unlocked", 25)
    sim = simulation(paying(paid, lock=lambda _: "account"), replicas=2)
    first = await sim.client().start("settle", "a")
    await sim.advance(second_after)
    second = await sim.client().start("settle", "b")
    outcomes = await results([first, second])
    assert struck
    return sim, outcomes


@pytest.mark.parametrize("second_after", [28, 300])
async def test_it_cannot_give_up_a_lock_that_its_successor_pays_under(simulation, monkeypatch, second_after):
    paid = []

    sim, outcomes = await two_payments_under_a_lock(simulation, monkeypatch, paid, second_after)

    assert (paid, outcomes) == (["a"], ["paid", "refused"])
    await sim.check()


async def test_it_cannot_take_its_successor_from_those_who_wait_for_a_key(simulation, monkeypatch):
    paid, struck = [], cut_off_before(monkeypatch, "withdrawn", 25)
    sim = simulation(paying(paid, once_per=lambda it: it.id), replicas=2)

    runs = [await sim.client().start("settle", "a") for _ in range(2)]

    assert await results(runs) == ["paid", "paid"]
    assert struck and paid == ["a"]
    await sim.check()


async def test_it_cannot_give_back_a_place_that_its_successor_uses(simulation, monkeypatch):
    vendor = Vendor(60)
    sim = simulation(posting(vendor, Limit("vendor", at_once=1), timeout=600), replicas=2)
    runs = await start(sim, "abc")
    await sim.crash("notifier")  # so b is granted its place, and does not hear of it
    await sim.advance(65)
    await runs[1].pause()
    struck = cut_off_before(monkeypatch, "left", 45)
    await sim.restart("notifier")
    await runs[1].resume()

    assert await results(runs) == ["a", "b", "c"]
    assert struck and vendor.most == 1
    await sim.check()

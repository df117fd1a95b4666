"""A holder is replaced while it still runs: its late writes and calls must do no harm."""

import asyncio
import json
import re
from collections import Counter

import pytest

from limits.test_steps_and_runs import posting, start
from limits.vendor import Vendor, results
from perdure import ActionFailed, Agent, App, Context, Limit, PromptFailed, Step, Usage, action, workflow
from perdure.simulation.faults import Faults
from perdure.simulation.loop import current
from perdure.simulation.ports import MemoryDelivery, MemoryLog
from perdure.simulation.process import Process
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.admission import limiter
from perdure_shared.engine.lease import Lease, current_slot
from perdure_shared.engine.work_queue import WorkQueue
from perdure_shared.store.cache import Cached


def cut_off_before(patch, topic, seconds):
    """The next process to append this. Gives a list, which then has it."""
    point, struck = Process.point, []

    async def cut_off(process, label):
        if re.match(f"before appending ({topic})", label) and not struck:
            struck.append(process)
            process.cut_off(seconds)
        await point(process, label)

    patch.setattr(Process, "point", cut_off)
    return struck


@pytest.fixture(params=["long ago", "just before it was replaced"])
def last_read(request, monkeypatch):
    """When a holder last read its log. Reading renews no lease, so a recent read must not let a late write through."""
    if request.param != "long ago":
        monkeypatch.setattr(Lease, "_has_read_lately", True)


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
@pytest.mark.usefixtures("last_read")
async def test_it_cannot_give_up_a_lock_that_its_successor_pays_under(simulation, monkeypatch, second_after):
    paid = []

    sim, outcomes = await two_payments_under_a_lock(simulation, monkeypatch, paid, second_after)

    assert (paid, outcomes) == (["a"], ["paid", "refused"])
    await sim.check()


@pytest.mark.usefixtures("last_read")
async def test_it_cannot_take_its_successor_from_those_who_wait_for_a_key(simulation, monkeypatch):
    paid, struck = [], cut_off_before(monkeypatch, "withdrawn", 25)
    sim = simulation(paying(paid, once_per=lambda it: it.id), replicas=2)

    runs = [await sim.client().start("settle", "a") for _ in range(2)]

    assert await results(runs) == ["paid", "paid"]
    assert struck and paid == ["a"]
    await sim.check()


@pytest.mark.usefixtures("last_read")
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


@pytest.mark.usefixtures("last_read")
@pytest.mark.parametrize("earlier", ["", "xyz"], ids=["a new limit", "one that has forgotten tickets before"])
async def test_it_cannot_join_with_a_ticket_that_the_limit_has_forgotten(simulation, monkeypatch, earlier):
    monkeypatch.setattr(limiter, "_GONE_KEPT", 2)
    sim = simulation(posting(Vendor(1), Limit("vendor", at_once=1)), replicas=2)
    await results(await start(sim, earlier))
    struck = cut_off_before(monkeypatch, "joined" if earlier else "terms_set", 25)
    runs = await start(sim, "a")
    await sim.advance(12)
    runs += await start(sim, "bcd")
    await sim.advance("1 hour")

    assert struck and await results(runs) == list("abcd")
    assert sum(it.in_use + it.waiting for it in await sim.client().limits()) == 0
    await sim.check()


async def two_payments_under_a_limit(simulation, patch):
    vendor, struck = Vendor(120), cut_off_before(patch, "attempted", 25)

    @action(limit=Limit("bank", at_once=1), timeout=600)
    async def pay(label: str) -> str:
        return await vendor.call(label)

    @workflow
    async def post(step: Step, label: str) -> str:
        return await step.act("pay", pay, label)

    sim = simulation(App(workflows=[post], actions=[pay]), replicas=2)
    assert await results(await start(sim, "ab")) == ["a", "b"]
    assert struck
    return sim, vendor


@pytest.mark.usefixtures("last_read")
async def test_it_cannot_begin_an_attempt_in_a_place_that_its_successor_has_given_back(simulation, monkeypatch):
    sim, vendor = await two_payments_under_a_limit(simulation, monkeypatch)

    assert vendor.most == 1
    await sim.check()


@pytest.mark.usefixtures("last_read")
@pytest.mark.parametrize("ending", ["check_failed", "cancelled"])
async def test_it_cannot_pay_for_a_call_that_its_successor_has_ended(simulation, monkeypatch, ending):
    paid, struck = [], cut_off_before(monkeypatch, "attempted", 25)

    @action(lock=lambda _: "account", timeout=600)
    async def pay(id: str) -> str:
        paid.append(id)
        return "paid"

    @pay.check
    async def only_one(input, ctx: Context) -> None:
        if input.id == "a" and struck and current.get() not in struck:
            await asyncio.sleep(5)
            raise ConnectionError
        if ctx.settled:
            raise ActionFailed("over the cap")

    @workflow
    async def post(step: Step, id: str) -> str:
        try:
            return await step.act("pay", pay, id)
        except ActionFailed as error:
            return error.code

    sim = simulation(App(workflows=[post], actions=[pay]), replicas=2)
    first, second = await start(sim, "ab")
    await sim.advance(12)
    if ending == "cancelled":
        await first.cancel()
    await sim.advance("1 hour")

    status = await first.status()
    assert (status.output or status.status, await second.result(), paid) == (ending, "paid", ["b"])
    await sim.check()


@pytest.mark.usefixtures("last_read")
async def test_it_cannot_put_the_attempt_of_its_successor_in_doubt(simulation, monkeypatch):
    struck = cut_off_before(monkeypatch, "attempted", 25)

    @action(timeout=600)
    async def pay() -> str:
        await asyncio.sleep(60)
        return "paid"

    @workflow
    async def settle(step: Step) -> str:
        return await step.act("pay", pay)

    sim = simulation(App(workflows=[settle], actions=[pay]), replicas=2)

    assert await (await sim.client().start(settle)).result() == "paid"
    assert struck and "doubted" not in sim.trace
    await sim.check()


@pytest.mark.usefixtures("last_read")
async def test_it_cannot_try_again_behind_the_back_of_a_successor_that_waits_for_a_person(simulation, monkeypatch):
    attempts, scopes = [], {"ana": {"pay"}, "ops": {"perdure:operate", "perdure:read"}}

    @action(idempotent=True, permissions=["pay"], timeout=600)
    async def pay() -> str:
        attempts.append(1)
        raise ConnectionError

    @workflow
    async def settle(step: Step) -> str:
        return await step.act("pay", pay)

    sim = simulation(App(workflows=[settle], actions=[pay], scopes=lambda name: scopes[name]), replicas=2)
    run = await sim.client("ana").start(settle)
    struck = cut_off_before(monkeypatch, "attempted", 25)
    await sim.advance(2)
    scopes["ana"] = set()  # so the successor may not try again
    await sim.advance("1 hour")

    (doubt,) = await sim.client("ops").in_doubt()
    await sim.client("ops").settle(doubt, happened=True, result="paid")
    assert await run.result() == "paid"
    assert struck and len(attempts) == 1
    await sim.check()


@pytest.mark.usefixtures("last_read")
async def test_it_cannot_release_what_its_successor_has_reserved_of_a_budget(simulation, monkeypatch):
    async def slowly(request):
        await asyncio.sleep(100)
        return "written"

    writer = Agent("writer", model=ScriptedModel(slowly, usage=Usage(input_tokens=1_000)), max_tokens=1_000)

    @workflow(agent=writer, budget=900)
    async def both(step: Step) -> list[str]:
        async def write(name, after):
            await step.sleep("wait", after, key=name)
            try:
                return await step.prompt(name, "Write")
            except PromptFailed as error:
                return error.code

        return list(await asyncio.gather(write("first", 1), write("second", 20)))

    struck = cut_off_before(monkeypatch, "reserved", 25)
    sim = simulation(App(workflows=[both], agents=[writer]), replicas=2)

    assert await (await sim.client().start(both)).result() == ["written", "budget_exceeded"]
    assert struck
    await sim.check()


@pytest.mark.parametrize("at_once", [None, 5])
@pytest.mark.parametrize("before", ["limit_granted", ".*step_started", "used|left"])
async def test_runs_begin_at_their_rate_though_one_is_cut_off_as_it_begins(simulation, monkeypatch, before, at_once):
    @workflow(limit=Limit("imports", rate="1/min", at_once=at_once))
    async def post(step: Step, label: str) -> str:
        await step.sleep("work", "1 hour")
        return label

    struck = cut_off_before(monkeypatch, before, 25)
    sim = simulation(App(workflows=[post]), replicas=2)

    assert await results(await start(sim, "ab")) == ["a", "b"]
    first, second = map(float, re.findall(r"^ *([\d.]+) .* appends .*limit_granted", sim.trace, re.MULTILINE))
    assert struck and 60 <= second - first < 90
    await sim.check()


def lose_heartbeats():
    """Of the process that calls this. It goes on reading and writing, and its leases run out."""
    process = current.get()
    process.silent_since = process.loop.now
    return process


LARGE = "x" * 70_000  # such a command is no lease, and a holder never takes its own work message over


async def test_it_stops_its_copy_of_a_tool_as_soon_as_another_takes_over(simulation):
    began, interrupted = [], []
    desk = Agent("desk", model=ScriptedModel([tool_call("look"), "Done."]))

    @desk.tool
    async def look() -> None:
        began.append(sim.now)
        if len(began) > 1:
            return await asyncio.sleep(5)
        await asyncio.sleep(3)
        lose_heartbeats()
        try:
            await asyncio.sleep(100)
        finally:
            interrupted.append(sim.now)

    sim = simulation(App(agents=[desk]), replicas=2)
    await sim.client().conversation("desk", "c").run_turn(LARGE)
    await sim.advance(100)

    assert interrupted == [began[1]]
    await sim.check()


async def test_it_calls_no_tool_between_hearing_of_a_commit_and_reading_it(simulation, monkeypatch):
    looked, replaced = [], []
    desk = Agent("desk", model=ScriptedModel([tool_call("look"), "Done."]))
    desk.tool(name="look")(lambda: looked.append(current.get()))

    async def slow_once_replaced():
        await asyncio.sleep(3 if "taken_over" in sim.trace else 0)

    @desk.before_tool_call
    async def linger(call) -> None:
        if replaced:
            return
        await asyncio.sleep(1)  # so it is replaced a second after it has read the log, as it does once a lease
        replaced.append(lose_heartbeats())
        monkeypatch.setattr(replaced[0], "hop", slow_once_replaced)
        while not looked:
            await asyncio.sleep(0.3)

    sim = simulation(App(agents=[desk]), replicas=2)
    await sim.client().conversation("desk", "c").run_turn(LARGE)
    await sim.advance(100)

    assert len(looked) == 1 and looked != replaced
    await sim.check()


@pytest.mark.parametrize(
    "every_read",
    [(Cached, "has_unread_news", True), (Lease, "_has_read_lately", False)],
    ids=["is overtaken by a commit", "takes half a lease"],
)
async def test_a_step_begins_though_no_read_of_the_log_is_fresh(simulation, monkeypatch, every_read):
    @workflow
    async def busy(step: Step) -> str:
        return await step.do("work", lambda: "done")

    monkeypatch.setattr(*every_read)
    sim = simulation(App(workflows=[busy]))
    run = await sim.client().start(busy)
    await sim.advance(1)

    assert (await run.status()).output == "done"
    await sim.check()


@pytest.mark.parametrize("kind", ["step", "action"])
async def test_a_freeze_in_any_one_read_of_a_busy_run_hides_no_cancel(simulation, monkeypatch, kind):
    began, reads = [], Counter()
    last = MemoryLog.last

    async def freeze_before_the_reply(log, subject):
        """Run 3 is frozen in the third read that its step makes."""
        found = await last(log, subject)
        name, id = subject.split(".")[-2:]
        if name == "busy" and (current_slot.get() or "").startswith(kind):
            reads[id] += 1
            if reads[id] == int(id):
                current.get().freeze(6)
                await asyncio.sleep(0.001)
        return found

    @action
    async def pay(id: str) -> None:
        began.append(id)

    @workflow
    async def busy(step: Step, id: str) -> None:
        if kind == "step":
            await step.do("work", lambda: began.append(id))
        else:
            await step.act("pay", pay, id)

    monkeypatch.setattr(Cached, "has_unread_news", True)
    monkeypatch.setattr(MemoryLog, "last", freeze_before_the_reply)
    sim = simulation(App(workflows=[busy], actions=[pay]), replicas=2)
    frozen = []
    for id in map(str, range(1, 9)):
        run = await sim.client().start(busy, id, id=id)
        await sim.advance(1)
        if reads[id] == int(id) and id not in began:
            frozen.append(id)
            await run.cancel()
        await sim.advance(30)

    assert frozen and began, "it must be frozen in every read up to the last"
    assert not set(frozen) & set(began)
    await sim.check()


async def test_it_begins_no_step_after_a_failed_read_though_another_read_got_through(simulation, monkeypatch):
    began_offline = []
    point = Process.point

    async def freeze_once_both_have_started(process, label):
        if label.startswith("after appending step_started"):
            monkeypatch.setattr(Process, "point", point)
            process.freeze(6)  # over half a lease, so each step reads the log first
        await point(process, label)

    async def work() -> None:
        process = current.get()
        began_offline.append(process.offline)
        if len(began_offline) == 1:
            process.cut_off(25)

    @workflow
    async def both(step: Step) -> None:
        await asyncio.gather(step.do("first", work), step.do("second", work))

    sim = simulation(App(workflows=[both]), replicas=2)
    monkeypatch.setattr(Faults, "latency", lambda *_: 0.01)
    monkeypatch.setattr(Process, "point", freeze_once_both_have_started)
    await (await sim.client().start(both)).result()
    await sim.advance(100)

    assert began_offline == [False] * 3
    await sim.check()


@pytest.mark.parametrize("fault", ["freeze", "cut_off"])
async def test_a_replica_whose_delivery_lapsed_before_it_claimed_is_not_one_more_crash(simulation, monkeypatch, fault):
    began = []
    wait_if_suspect = WorkQueue._wait_if_suspect

    async def fall_silent_once(queue, *args):
        monkeypatch.setattr(WorkQueue, "_wait_if_suspect", wait_if_suspect)
        getattr(current.get(), fault)(25)
        await asyncio.sleep(25)
        return False

    async def work() -> None:
        began.append(sim.now)
        await asyncio.sleep(100)

    @workflow
    async def once(step: Step, text: str) -> None:
        await step.do("work", work)

    sim = simulation(App(workflows=[once]))
    monkeypatch.setattr(WorkQueue, "_wait_if_suspect", fall_silent_once)
    await (await sim.client().start(once, LARGE)).result()

    commits = [json.loads(it.data) for it, _ in sim._server.log.records.values()]
    claims = [it for commit in commits for it in commit["events"] if it["type"] in ("leased", "taken_over")]
    assert [(it["type"], it["delivery"]) for it in claims] == [("leased", 2)]
    assert len(began) == 1
    await sim.check()


async def test_work_is_claimed_though_every_delivery_lapses(simulation, monkeypatch):
    @workflow
    async def once(step: Step, text: str) -> str:
        return "done"

    monkeypatch.setattr(MemoryDelivery, "has_lapsed", True)
    sim = simulation(App(workflows=[once]))
    run = await sim.client().start(once, LARGE)
    await sim.advance(15)

    assert (await run.status()).output == "done"
    await sim.check()

"""Limits on model calls, tools and actions, and the lock, in virtual time."""

import asyncio

import pytest

from limits.vendor import Vendor, results
from perdure import Agent, App, Limit, ModelError, PerdureError, Retry, Step, action, workflow
from perdure.testing import ScriptedModel, Simulation, crash_everywhere, tool_call


def said(request):
    return request.messages[0]["content"][0]["text"]


async def submit(sim, labels, agent="bot", **options):
    return [await sim.client("ana").conversation(agent, it).run_turn(it, "submit", **options) for it in labels]


async def test_an_agents_limit_counts_model_calls_and_each_hook_runs_once():
    vendor, reviews = Vendor(10), []

    async def script(request):
        await vendor.call(said(request))
        return "Done." if request.step else tool_call("look")

    bot = Agent("bot", model=ScriptedModel(script), limit=Limit("model", at_once=1))
    bot.tool(name="look")(lambda: "fine")
    bot.after_step(reviews.append)
    async with Simulation(App(agents=[bot])) as sim:
        turns = await submit(sim, "abc") + await submit(sim, "d", priority=1)
        status = await turns[1].status()
        assert (status.status, status.waiting_for) == ("waiting", ["the model call waits for the limit 'model'"])
        await turns.pop(2).cancel()
        await results(turns)
        await sim.check()
    assert (vendor.most, len(reviews)) == (1, 6)
    assert vendor.order[:2] == ["a", "d"] and sorted(vendor.order) == list("aabbdd")


async def test_a_retry_after_holds_back_every_call_under_the_limit():
    times = []

    async def script(request):
        times.append(asyncio.get_running_loop().time())
        await asyncio.sleep(1)
        if times[-1] < times[0] + 60:
            raise ModelError("slow down", code="rate_limited", transient=True, retry_after=60)
        return "Done."

    limit = Limit("model", at_once=2)
    agents = [Agent(name, model=ScriptedModel(script), limit=limit) for name in ("bot", "other")]
    async with Simulation(App(agents=agents), replicas=2) as sim:
        turns = await submit(sim, "abcde") + await submit(sim, "fghij", "other")
        await sim.advance(10)
        assert (await sim.client().limits())[0].held_until > sim.now
        await results(turns)
        await sim.check()
    assert len(times) == 12


def sharing(vendor, limit, **options):
    """A tool, an action and a step under one limit."""

    @action(limit=limit, **options)
    async def pay(label: str) -> str:
        return await vendor.call(label)

    script = [[tool_call("look"), tool_call("look"), tool_call("pay", label="of the turn")], "Done."]
    bot = Agent("bot", model=ScriptedModel(script), tools=[pay])

    @bot.tool(limit=limit, timeout=vendor.seconds + 1)
    async def look() -> str:
        return await vendor.call("tool")

    @workflow
    async def job(step: Step, label: str) -> str:
        await step.do("post", vendor.call, "step", limit=limit)
        return await step.act("pay", pay, label)

    return App(agents=[bot], workflows=[job])


async def test_one_limit_holds_across_the_agent_and_workflow_services():
    vendor = Vendor(5)
    async with Simulation(sharing(vendor, Limit("vendor", at_once=2)), replicas=2) as sim:
        runs = [await sim.client("ana").start("job", it) for it in "abc"]
        turns = await submit(sim, "abc")
        waits = (await turns[-1].status()).waiting_for
        assert waits == ["look waits for the limit 'vendor'"] * 2
        await results(runs + turns)
        await sim.check()
    assert (vendor.most, len(vendor.order)) == (2, 15)


async def test_a_crash_at_any_point_of_a_turn_or_an_act_leaks_no_place():
    async def scenario(sim):
        await results([await sim.client("ana").start("job", "a"), *await submit(sim, "b")])

    app = sharing(Vendor(), Limit("vendor", at_once=1), idempotent=True)
    assert await crash_everywhere(app, scenario) > 100


def paying(fn, **options):
    pay = action(name="pay", **options)(fn)

    @workflow
    async def job(step: Step, label: str) -> str:
        return await step.act("pay", pay, label)

    return App(workflows=[job], actions=[pay])


@pytest.mark.parametrize(("how", "kept"), [("raises", 1), ("crashes", 30), ("runs on", 200)])
async def test_an_action_in_doubt_keeps_its_place_only_while_it_could_be_running(how, kept):
    began = {}

    async def pay(label: str) -> str:
        began[label] = asyncio.get_running_loop().time()
        await asyncio.sleep(1 if label == "next" or how == "raises" else 200)
        if label == "first":
            raise ConnectionResetError
        return label

    async with Simulation(paying(pay, limit=Limit("bank", at_once=1))) as sim:
        first, following = [await sim.client().start("job", it) for it in ("first", "next")]
        if how == "crashes":
            await sim.restart("workflow")
        await following.result()
        assert len((await first.status()).in_doubt) == 1
        await sim.check()
    assert began["next"] - began["first"] == pytest.approx(kept, abs=0.6)


async def test_a_call_that_is_cancelled_in_line_does_nothing_and_gives_up_its_lock():
    vendor = Vendor(10)
    async with Simulation(paying(vendor.call, limit=Limit("bank", at_once=1), lock=lambda it: it.label[0])) as sim:
        first, cancelled, last = [await sim.client().start("job", it) for it in ("a1", "b1", "b2")]
        status = await cancelled.status()
        assert (status.waiting_for, status.steps[0].status) == (["pay waits for the limit 'bank'"], "waiting")
        await cancelled.cancel()
        await results([first, last])
        await sim.check()
    assert vendor.order == ["a1", "b2"]


async def test_a_place_that_is_not_used_costs_nothing_of_the_rate():
    vendor = Vendor()
    async with Simulation(paying(vendor.call, limit=Limit("bank", rate="1/h"), once_per=lambda it: it.label)) as sim:
        await results([await sim.client().start("job", it) for it in "abbbbc"])
        await sim.check()
    assert [round((it - vendor.times[0]) / 3600) for it in vendor.times] == [0, 1, 2]


async def test_a_retry_after_does_not_hold_up_the_fallback_that_it_leads_to():
    def refuse(request):
        raise ModelError("slow down", code="rate_limited", transient=True, retry_after=600)

    options = {"fallback": ScriptedModel(["Done."]), "retry": Retry(retries=0), "limit": Limit("model", at_once=1)}
    async with Simulation(App(agents=[Agent("bot", model=ScriptedModel(refuse), **options)])) as sim:
        began = sim.now
        await results(await submit(sim, "abc"))
        assert (sim.now - began).total_seconds() < 10


async def test_a_lock_is_passed_on_in_order_at_a_cost_that_does_not_grow():
    async def commits_for_each(count):
        vendor, labels = Vendor(), [f"r{n}" for n in range(count)]
        async with Simulation(paying(vendor.call, lock=lambda it: "one")) as sim:
            runs = [await sim.client().start("job", it) for it in labels]
            urgent = await sim.client().start("job", "urgent", priority=1)
            await runs.pop(3).cancel()
            await results([*runs, urgent])
            await sim.check()
            assert (vendor.most, vendor.order) == (1, ["r0", "urgent", *labels[1:3], *labels[4:]])
            return sim._server.log.end / count

    assert await commits_for_each(60) <= await commits_for_each(10)


def test_two_limits_of_one_name_must_agree():
    agents = [Agent(f"bot{n}", limit=Limit("model", at_once=n)) for n in (1, 2)]
    with pytest.raises(PerdureError, match="their numbers differ"):
        App(agents=agents)

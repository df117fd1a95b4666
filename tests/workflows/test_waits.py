"""Sleeps, signals, approvals, children, races and parallel branches."""

import asyncio
import gc
from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import Agent, ApprovalRejected, Retry, RunFailed, Step, StepFailed, WaitTimeout, workflow
from perdure.testing import ScriptedModel
from perdure_shared import limits
from rig.waiting import Gate, approval_of, reaches, refused


class Payment(BaseModel):
    amount: int


async def started(rig, flow, *others):
    return await (await rig.serve(flow, *others)).start(flow, id="r")


async def test_sleeps_last_as_long_as_asked_and_now_and_uuid_are_fixed(rig):
    seen = set()

    @workflow
    async def timed(step: Step) -> float:
        start, id = await step.now(), await step.uuid()
        seen.add((start, id))
        await step.sleep("nap", "100ms")
        await step.sleep_until("later", start + timedelta(seconds=0.3))
        await asyncio.sleep(0.1)
        assert id != await step.uuid()
        return (await step.now() - start).total_seconds()

    assert await (await started(rig, timed)).result() >= 0.399
    assert len(seen) == 1


async def test_early_signals_are_kept_in_order_and_one_of_the_wrong_type_never_consumes_the_wait(rig):
    @workflow
    async def paid(step: Step) -> list[int]:
        await step.wait_for_signal("ready")
        return [(await step.wait_for_signal("paid", output=Payment)).amount for _ in range(3)]

    run = await started(rig, paid)
    for payload in ({"amount": 1}, {"amount": "lots"}, Payment(amount=2)):
        await run.signal("paid", payload)
    await run.signal("ready")
    await run.signal("paid", None)
    await rig.bare.sees(">", "signal_rejected", 2)
    await run.signal("paid", {"amount": 3})

    assert await run.result() == [1, 2, 3]
    await refused(run.signal("paid"), "conflict", "has ended")


async def test_a_signals_key_makes_it_count_once_and_unread_signals_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SIGNALS", 2)

    @workflow
    async def deaf(step: Step) -> None:
        await step.wait_for_signal("never")

    run = await started(rig, deaf)
    for _ in range(3):
        await run.signal("a", 1, idempotency_key="k")
    await refused(run.signal("a", 2, idempotency_key="k"), "conflict")
    await run.signal("a")

    await refused(run.signal("a"), "too_large", "2 unread signals")
    assert not await rig.bare.events(type="timer_set")  # with no timeout, it waits for ever


@pytest.mark.parametrize("wait", ["wait_for_signal", "wait_for_approval", "asyncio"])
async def test_a_wait_times_out(rig, wait):
    @workflow
    async def hasty(step: Step) -> str:
        try:
            if wait == "asyncio":
                await asyncio.wait_for(step.wait_for_approval("x"), 0.05)
            await getattr(step, wait)("x", timeout=0.05)
        except (WaitTimeout, TimeoutError) as error:
            await step.now()
            return type(error).__name__

    run = await started(rig, hasty)

    assert await run.result() == ("TimeoutError" if wait == "asyncio" else "WaitTimeout")
    for requested in await rig.bare.events(type="approval_requested"):
        await refused(rig.client.approve(requested["approval"]), "conflict", "withdrawn")


@workflow
async def review(step: Step) -> list:
    try:
        decision = await step.wait_for_approval("pay", about=Payment(amount=250))
    except ApprovalRejected as rejected:
        return ["rejected", rejected.by, rejected.reason]
    return ["approved", decision.by, decision.reason]


@pytest.mark.parametrize("verb", ["approve", "reject"])
async def test_an_approval_says_who_decided_and_why(rig, verb):
    run = await started(rig, review)
    approval = await approval_of(run)
    manager = await rig.client_of("max")

    await getattr(manager, verb)(approval, "because")

    assert (approval.summary, approval.input, approval.requester) == ("pay", {"amount": 250}, "ana")
    assert await run.result() == ["approved" if verb == "approve" else "rejected", "max", "because"]
    await getattr(rig.client, verb)(approval)
    await refused(getattr(rig.client, "reject" if verb == "approve" else "approve")(approval), "conflict", "by max")


async def test_two_long_waits_race_and_one_signal_comes(rig):
    @workflow
    async def racing(step: Step) -> list:
        winner = await step.race(
            paid=step.wait_for_signal("paid", timeout="1h"), quit=step.wait_for_signal("quit", timeout="1h")
        )
        await step.wait_for_signal("go on")
        return [*winner, await step.race(step.sleep("long", "1h"), step.wait_for_signal("paid"))]

    run = await started(rig, racing)
    await reaches(run, "waiting")
    await run.pause()
    await run.signal("quit", "first")
    await run.signal("paid", "second")
    await run.resume()
    assert [it.status for it in (await reaches(run, "waiting")).steps] == ["abandoned", "completed", "waiting"]
    await rig.deploy(racing)

    await run.signal("go on")

    assert await run.result() == ["quit", "first", "second"]  # the loser consumed nothing


async def test_branches_that_share_a_step_name_each_get_their_own_result_on_replay(rig):
    gates = {"a": Gate(), "b": Gate()}

    async def fetch(word: str) -> str:
        await gates[word].wait()
        return word

    @workflow
    async def forked(step: Step) -> list[str]:
        async def branch(word):
            return await step.do("shout", str.upper, await step.do("fetch", fetch, word))

        words = await asyncio.gather(branch("a"), branch("b"))
        await step.wait_for_signal("go")
        return words

    run = await started(rig, forked)
    await asyncio.gather(*(gate.reached() for gate in gates.values()))  # both run at once
    gates["b"].open()
    await rig.bare.sees(">", "step_completed", 2)
    gates["a"].open()
    await reaches(run, "waiting")
    await rig.deploy(forked)
    await run.signal("go")

    assert await run.result() == ["A", "B"]


async def test_a_task_group_runs_prompts_in_parallel_and_its_failure_cancels_the_rest(rig):
    gate = Gate()
    agent = Agent("slow", model=ScriptedModel(lambda request: gate.wait()))

    async def fail():
        await gate.reached(3)
        raise LookupError("gone")

    @workflow(agent=agent)
    async def grouped(step: Step) -> None:
        async with asyncio.TaskGroup() as group:
            for n in range(3):
                group.create_task(step.prompt("ask", f"Part {n}"))
            group.create_task(step.do("fail", fail, retry=Retry(0)))

    with pytest.raises(RunFailed, match="LookupError: gone"):
        await (await started(rig, grouped, agent)).result()
    await rig.bare.sees("agent.>", "aborted", 3)


async def test_a_wide_fan_out_runs_a_bounded_number_at_once(rig, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_STEPS", 100)
    gate = Gate()

    async def double(n: int) -> int:
        await gate.wait()
        return 2 * n

    @workflow
    async def wide(step: Step) -> int:
        return sum(await asyncio.gather(*(step.do("double", double, n) for n in range(300))))

    run = await started(rig, wide)
    await gate.reached(limits.STEPS_AT_ONCE)
    assert len((await run.status()).steps) == limits.STEPS_AT_ONCE
    gate.open()

    assert (await run.result(), gate.arrivals) == (89_700, 300)


@pytest.mark.filterwarnings("ignore:Exception ignored in")  # Python's word on code that catches GeneratorExit
@pytest.mark.parametrize("guard", ["except", "gather", "forever"])
async def test_a_wait_wrapped_in_a_catch_all_still_just_waits(rig, guard):
    ran = []

    @workflow
    async def guarded(step: Step) -> object:
        if guard == "gather":
            return (await asyncio.gather(step.wait_for_signal("go"), return_exceptions=True))[0]
        while True:
            try:
                return await step.wait_for_signal("go")
            except BaseException:
                if guard == "except":
                    await step.do("cleanup", ran.append, 1)

    run = await started(rig, guarded)
    await reaches(run, "waiting")
    await rig.deploy(guarded)
    await run.signal("go", "through")

    assert (await run.result(), ran) == ("through", [])
    assert [step.id for step in (await run.status()).steps] == ["go"]
    await rig.stop()
    gc.collect()  # the dropped code's last chance to run anything
    assert not ran


async def test_a_child_gives_its_typed_result_or_its_error(rig):
    @workflow
    async def halve(step: Step, payment: Payment) -> Payment:
        return Payment(amount=100 // payment.amount)

    @workflow
    async def parent(step: Step) -> list:
        seen = [(await step.child("half", halve, Payment(amount=2))).amount]
        for target, amount in [(halve, 0), ("halve", "none")]:
            try:
                await step.child("half", target, {"amount": amount})
            except StepFailed as failed:
                seen.append(failed.type or failed.code)
        return seen

    assert await (await started(rig, parent, halve)).result() == [50, "ZeroDivisionError", "invalid"]


async def test_children_nest_only_so_deep(rig, monkeypatch):
    monkeypatch.setattr(limits, "NESTING_DEPTH", 3)

    @workflow
    async def again(step: Step) -> None:
        await step.child("again", "again")

    await refused((await started(rig, again)).result(), "too_large", "more than 3 deep")


async def test_an_integration_adds_typed_helpers_by_subclassing(rig):
    class Triage(Step):
        async def price(self, name: str, item: str) -> Payment:
            body = {"prompt": item, "output_schema": Payment.model_json_schema(), "metadata": {"by": "triage"}}
            return await self.ask(name, "agent", "pricer", body, output=Payment)

    @workflow
    async def quote(step: Triage) -> int:
        return (await step.price("price", "a hat")).amount

    assert await (await started(rig, quote, Agent("pricer", model=ScriptedModel([{"amount": 9}])))).result() == 9


async def test_a_warm_run_does_the_same_work_for_each_wait_however_long_it_gets(rig):
    handed_over = []
    rounds = 30 if "cache_size" in rig.settings else 300

    @workflow
    async def loop(step: Step) -> None:
        for _ in range(rounds):
            await step.wait_for_signal("tick", timeout="1h")
            handed_over.append(1)

    run = await started(rig, loop)
    for _ in range(rounds):
        await run.signal("tick")
    await run.result()

    assert len(handed_over) > rounds**2 / 2 if "cache_size" in rig.settings else len(handed_over) == rounds
    assert len(await rig.bare.events(type="timer_set")) <= 1


async def test_a_timeout_does_not_queue_behind_the_steps_that_it_limits(rig, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_STEPS", 5)

    @workflow
    async def wide(step: Step) -> str:
        everyone = asyncio.gather(*(step.wait_for_signal(f"vote {n}") for n in range(20)))
        return (await step.race(all=everyone, limit=step.sleep("limit", 0.05)))[0]

    assert await (await started(rig, wide)).result() == "limit"

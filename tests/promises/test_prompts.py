"""What prompts spend when they run in parallel, and what their errors are called."""

import asyncio

import pytest

from perdure import Agent, App, Budget, ModelError, Price, PromptError, PromptFailed, Step, Usage, workflow
from perdure.testing import ScriptedModel, crash_everywhere, tool_call

CALL = Usage(input_tokens=400, output_tokens=600)


class Meter:
    """A model whose calls take a second, and which knows how many ran at once."""

    def __init__(self, seconds=1):
        self.calls = self.running = self.peak = 0
        self._seconds = seconds

    async def __call__(self, request):
        self.calls, self.running = self.calls + 1, self.running + 1
        self.peak = max(self.peak, self.running)
        try:
            await asyncio.sleep(self._seconds)
        finally:
            self.running -= 1
        return "Done."


async def codes(prompts):
    outcomes = await asyncio.gather(*prompts, return_exceptions=True)
    return [it.code if isinstance(it, PromptError) else it for it in outcomes]


def fanning(meter, budget, count, **options):
    writer = Agent("writer", model=ScriptedModel(meter, usage=CALL), **options)

    @workflow(agent=writer)
    async def some(step: Step, count: int) -> list[str]:
        return await codes(step.prompt("write", "Write") for _ in range(count))

    @workflow(agent=writer, budget=budget)
    async def flat(step: Step) -> list[str]:
        return await codes(step.prompt("write", "Write") for _ in range(count))

    @workflow(budget=budget)
    async def nested(step: Step) -> list[str]:
        parts = await asyncio.gather(*(step.child("part", some, count // 5) for _ in range(5)))
        return [it for part in parts for it in part]

    return App(agents=[writer], workflows=[some, flat, nested])


@pytest.mark.parametrize("name", ["flat", "nested"])
@pytest.mark.parametrize(
    ("budget", "answered"),
    [(1_000, 1), (4_500, 5), (Budget(cost=0.0025, prices={"scripted": Price(input=1, output=1)}), 3)],
)
async def test_parallel_prompts_pass_a_budget_by_one_call_at_most(simulation, name, budget, answered):
    sim = simulation(fanning(meter := Meter(), budget, 50), replicas=2)

    run = await sim.client().start(name)

    assert sorted(await run.result()) == ["Done."] * answered + ["budget_exceeded"] * (50 - answered)
    assert meter.calls == answered and (await run.status()).usage.total_tokens == 1_000 * answered
    await sim.check()


@pytest.mark.parametrize(
    ("budget", "max_tokens", "at_once"), [(10**6, 16_000, 50), (60_000, 16_000, 4), (60_000, 999, 50)]
)
async def test_prompts_run_at_once_as_far_as_the_budget_can_cover_them(simulation, budget, max_tokens, at_once):
    sim = simulation(fanning(meter := Meter(), budget, 50, max_tokens=max_tokens))

    assert await (await sim.client().start("flat")).result() == ["Done."] * 50
    assert meter.peak == at_once
    await sim.check()


async def test_a_turn_that_waits_long_for_room_in_a_budget_gives_up_its_slot(simulation):
    sim = simulation(fanning(Meter(seconds=100), 5_000, 2))
    run = await sim.client().start("flat")

    await sim.advance(32)

    assert sorted(it.status for it in await sim.client().submissions()) == ["running", "waiting"]
    assert await run.result() == ["Done."] * 2
    await sim.check()


async def test_parallel_sub_agents_share_their_parents_budget(simulation):
    writer = Agent("writer", model=ScriptedModel(meter := Meter(), usage=CALL))
    calls = [tool_call("writer", prompt="Write")] * 20
    editor = Agent("editor", model=ScriptedModel([calls, "Done."], usage=CALL), tools=[writer], budget=3_000)
    sim = simulation(App(agents=[editor, writer]))

    with pytest.raises(PromptFailed, match="budget is spent"):
        await sim.client().conversation(editor).run_turn("Go")

    assert meter.calls == 2
    await sim.check()


async def test_a_call_that_is_cancelled_leaves_no_reservation(simulation):
    writer = Agent("writer", model=ScriptedModel(Meter(seconds=5), usage=CALL))

    @workflow(agent=writer, budget=5_000)
    async def hasty(step: Step) -> list[str]:
        return [*await codes([step.prompt("first", "Write", timeout=1)]), await step.prompt("next", "Write", timeout=9)]

    sim = simulation(App(agents=[writer], workflows=[hasty]))

    assert await (await sim.client().start(hasty)).result() == ["timeout", "Done."]


async def test_a_call_that_dies_with_its_process_holds_the_budget_for_a_minute_at_most(simulation):
    writer = Agent("writer", model=ScriptedModel(Meter(seconds=20), usage=CALL))

    @workflow(agent=writer, budget=5_000)
    async def hasty(step: Step) -> list[str]:
        return [*await codes([step.prompt("one", "Write", timeout=6)]), await step.prompt("two", "Write", timeout=100)]

    sim = simulation(App(agents=[writer], workflows=[hasty]))
    run = await sim.client().start(hasty)
    await sim.advance(5)
    await sim.restart("agent")

    assert await run.result() == ["timeout", "Done."]
    await sim.check()


async def test_a_long_call_keeps_its_reservation(simulation):
    sim = simulation(fanning(meter := Meter(seconds=500), 2_000, 3, max_tokens=1_000))

    assert sorted(await (await sim.client().start("flat")).result()) == ["Done.", "Done.", "budget_exceeded"]
    assert meter.calls == 2
    await sim.check()


async def test_a_budget_that_a_deploy_adds_counts_what_was_spent_before(simulation):
    def app(budget):
        writer = Agent("writer", model=ScriptedModel(Meter(), usage=CALL))

        @workflow(agent=writer, budget=budget)
        async def twice(step: Step) -> list[str]:
            await codes(step.prompt("first", "Write") for _ in range(5))
            await step.wait_for_signal("go")
            await step.prompt("between", "Write")
            return await codes(step.prompt("then", "Write") for _ in range(10))

        return App(agents=[writer], workflows=[twice])

    sim = simulation(app(None))
    run = await sim.client().start("twice")
    await sim.advance(60)
    await sim.restart("workflow", app(8_000))
    await run.signal("go")

    assert (await run.result()).count("Done.") == 2
    await sim.check()


async def test_a_budget_that_a_deploy_adds_counts_a_child_that_was_running(simulation):
    def app(budget):
        writer = Agent("writer", model=ScriptedModel(Meter(), usage=CALL))

        @workflow(agent=writer)
        async def slow(step: Step) -> None:
            await codes(step.prompt("write", "Write") for _ in range(5))
            await step.sleep("rest", "1 h")

        @workflow(agent=writer, budget=budget)
        async def parent(step: Step) -> list[str]:
            child = asyncio.create_task(step.child("slow", slow))
            await step.wait_for_signal("go")
            await step.prompt("between", "Write")
            await child
            return await codes(step.prompt("then", "Write") for _ in range(10))

        return App(agents=[writer], workflows=[slow, parent])

    sim = simulation(app(None))
    run = await sim.client().start("parent")
    await sim.restart("workflow", app(8_000))
    await run.signal("go")

    assert (await run.result()).count("Done.") == 2


async def test_turns_that_wait_for_a_budget_leave_slots_to_others(simulation):
    sim = simulation(fanning(Meter(seconds=5), 20_000, 140))
    await sim.client().start("flat")
    await sim.advance(1)
    began = sim.now

    await sim.client().conversation("writer").run_turn("Write")

    assert (sim.now - began).total_seconds() < 6


async def test_no_crash_leaves_a_reservation_or_lets_more_through():
    async def scenario(sim):
        began = sim.now
        outcomes = await (await sim.client().start("flat")).result()
        assert outcomes.count("Done.") <= 1 and (sim.now - began).total_seconds() < 120

    await crash_everywhere(fanning(Meter(), 1_000, 2), scenario)


@pytest.mark.parametrize("code", ["timeout", "aborted", "skipped", "invalid_output"])
async def test_a_providers_error_is_a_failed_prompt_whatever_its_code(simulation, code):
    writer = Agent("writer", model=ScriptedModel([ModelError("upstream", code=code)]))

    @workflow(agent=writer)
    async def draft(step: Step) -> list[str]:
        try:
            return [await step.prompt("write", "Write", timeout="1 day")]
        except PromptError as error:
            return [type(error).__name__, error.code]

    sim = simulation(App(agents=[writer], workflows=[draft]))

    assert await (await sim.client().start(draft)).result() == ["PromptFailed", code]
    with pytest.raises(PromptFailed):
        await sim.client().conversation(writer).run_turn("Write")
    await sim.check()

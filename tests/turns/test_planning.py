"""What the merging of commits must not cost: an exact budget, whole streams, and hooks that run once."""

import asyncio

import pytest

from perdure import Agent, App, Budget, ModelError, ModelReply, PromptFailed, Step, Usage, workflow
from perdure.simulation.ports import MemoryBus
from perdure.testing import ScriptedModel, tool_call


async def chunks_of(submission):
    return [it.status or it.type async for it in submission.stream()]


async def test_the_next_turn_sees_what_a_cancelled_call_has_spent(simulation):
    class Slow:
        name, calls = "slow", 0

        def can_enforce(self, schema):
            return True

        async def reply(self, request, emit):
            self.calls += 1
            emit("usage", Usage(input_tokens=1_000))
            await asyncio.sleep(60)
            return ModelReply([{"type": "text", "text": "Hi"}], "end_turn")

    agent = Agent("a", model=Slow(), budget=Budget(tokens=500, per="conversation"))
    conversation = simulation(App(agents=[agent])).client().conversation(agent)
    first, second = [await conversation.run_turn("Hi", "submit") for _ in range(2)]
    await first.cancel()

    with pytest.raises(PromptFailed, match="budget is spent"):
        await second.result()
    assert agent.model.calls == 1


async def test_a_turn_does_not_rest_before_its_chunks_are_stored(simulation, monkeypatch):
    real, delays = MemoryBus.store, [0.5]

    async def store(self, subject, *rest):
        if ".chunks.agent.front." in subject and delays:
            await asyncio.sleep(delays.pop())
        await real(self, subject, *rest)

    monkeypatch.setattr(MemoryBus, "store", store)
    helper = Agent("helper", model=ScriptedModel(["Done."]))
    front = Agent("front", model=ScriptedModel([tool_call("helper", prompt="Go"), "Done."]), tools=[helper])
    turn = await simulation(App(agents=[front, helper])).client().conversation(front).run_turn("Hi", "submit")
    await turn.result()

    assert [it for it in await chunks_of(turn) if it.startswith("tool")] == ["tool_call", "tool_result"]


async def test_a_stream_says_running_again_after_each_wait(simulation):
    replies = [ModelError("busy", code="overloaded", transient=True), tool_call("pay"), "Done."]
    agent = Agent("a", model=ScriptedModel(lambda request: replies.pop(0)))
    agent.action(name="pay", approval=True)(lambda: None)
    sim = simulation(App(agents=[agent]))
    turn = await sim.client().conversation(agent).run_turn("Pay", "submit")
    await sim.advance(10)
    await sim.client().approve((await turn.status()).approvals[0])

    assert [it for it in await chunks_of(turn) if it != "discard"] == [
        *("running", "waiting", "running", "tool_call", "waiting"),
        *("running", "tool_result", "text", "completed"),
    ]


async def test_before_step_runs_once_for_a_call_that_waits_for_a_shared_budget(simulation):
    async def slowly(request):
        await asyncio.sleep(100)
        return "Done."

    agent, seen = Agent("a", model=ScriptedModel(slowly, usage=Usage(output_tokens=1))), []
    agent.before_step(seen.append)

    @workflow(agent=agent, budget=100)
    async def flow(step: Step) -> None:
        await asyncio.gather(*(step.prompt("ask", "Hi") for _ in range(3)))

    await (await simulation(App(agents=[agent], workflows=[flow])).client().start(flow)).result()

    assert len(seen) == 3


async def test_after_tool_call_counts_among_the_calls_at_once_and_a_cancel_interrupts_it(simulation):
    agent, begun, ended = Agent("a", model=ScriptedModel([[tool_call("look")] * 50])), [], []
    agent.tool(name="look")(lambda: None)

    @agent.after_tool_call
    async def slowly(call):
        begun.append(call)
        await asyncio.sleep(30)
        ended.append(call)

    sim = simulation(App(agents=[agent]))
    turn = await sim.client().conversation(agent).run_turn("Look", "submit")
    await sim.advance(5)
    await turn.cancel()
    await sim.advance(60)

    assert (len(begun), ended) == (32, [])

"""Usage, budgets and sub-agents."""

import pytest
from pydantic import BaseModel

from perdure import Agent, Budget, Context, Price, PromptFailed, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.waiting import Gate, reaches, refused, until


def spending(tokens, script, name="scripted"):
    return ScriptedModel(script, name=name, usage=Usage(input_tokens=tokens))


def looping(tokens, says="Once more.", **options):
    agent = Agent("loop", model=spending(tokens, lambda request: [says, tool_call("again")]), **options)
    agent.tool(name="again")(lambda: None)
    return agent


async def test_usage_is_summed_per_turn_conversation_and_run(rig):
    agent = looping(10, max_steps=3)

    @workflow(agent=agent)
    async def twice(step: Step) -> None:
        await step.prompt("a", "Go", conversation="c")
        await step.prompt("b", "Go")

    client = await rig.serve(agent, twice)
    run = await client.start(twice)
    await run.result()
    chat = client.conversation(agent, "c")

    assert (await chat.run_turn("Go")).usage == Usage(input_tokens=30)
    assert (await chat.status()).usage == (await run.status()).usage == Usage(input_tokens=60)


@pytest.mark.parametrize(
    ("budget", "spent"),
    [
        (250, [300, 300]),
        (Budget(tokens=250, per="conversation"), [300, 0]),
        (Budget(cost=1, prices={"scripted": Price(input=5000, output=0)}), [200, 200]),
        (Budget(cost=1, prices={"another": Price(input=1, output=1)}), [0, 0]),
    ],
)
async def test_once_a_budget_is_spent_the_next_call_is_refused(rig, budget, spent):
    chat = (await rig.serve(looping(100, budget=budget))).conversation("loop")

    for tokens in spent:
        handle = await chat.run_turn("Go", "submit")
        await refused(handle.result(), "budget_exceeded")
        assert (await handle.status()).usage.total_tokens == tokens


async def test_a_sub_agent_counts_toward_its_parents_budget_across_a_restart(rig):
    helper = Agent("helper", model=spending(900, ["Done."]))
    parent = Agent(
        "parent", model=spending(200, [tool_call("helper", prompt="Do it"), "Unreached"]), tools=[helper], budget=1000
    )
    client = await rig.serve(parent, helper, services=["agent"])
    handle = await client.conversation(parent).run_turn("Go", "submit")
    await reaches(handle, "waiting")

    await rig.deploy(parent, helper)
    await rig.start("notifier")

    await refused(handle.result(), "budget_exceeded")
    assert (await handle.status()).usage.total_tokens == 1100


async def test_a_workflows_budget_reaches_its_prompts_and_children(rig):
    agent = looping(100, max_steps=2)

    @workflow(agent=agent)
    async def child(step: Step) -> str:
        try:
            return await step.prompt("ask", "Go")
        except PromptFailed as failed:
            return failed.code

    @workflow(agent=agent, budget=300)
    async def parent(step: Step) -> str:
        await step.prompt("ask", "Go")
        return await step.child("child", child)

    run = await (await rig.serve(agent, child, parent)).start(parent)

    assert (await run.result(), (await run.status()).usage.total_tokens) == ("budget_exceeded", 300)


async def test_a_sub_agent_gives_a_typed_answer_as_the_same_principal_and_its_parent_holds_no_slot(rig):
    class Who(BaseModel):
        name: str

    def answer(request):
        return tool_call("whoami") if request.step == 0 else Who(name=request.messages[-1]["content"][0]["content"])

    helper = Agent("helper", model=ScriptedModel(answer))

    @helper.tool
    async def whoami(ctx: Context) -> str:
        await rig.bare.sees("agent.parent.>", "idled")
        return ctx.principal

    def ask(request):
        return (
            tool_call("who", prompt="Who am I?") if request.step == 0 else request.messages[-1]["content"][0]["content"]
        )

    parent = Agent("parent", model=ScriptedModel(ask), tools=[helper.as_tool(name="who", output=Who)])
    client = await rig.serve(parent, helper)

    assert (await client.conversation(parent).run_turn("Go")).output == '{"name":"ana"}'


async def test_a_cancel_reaches_the_sub_agent(rig):
    gate = Gate()
    helper = Agent("helper", model=ScriptedModel(lambda request: gate.wait()))
    parent = Agent("parent", model=ScriptedModel([tool_call("helper", prompt="Do it")]), tools=[helper])
    handle = await (await rig.serve(parent, helper)).conversation(parent).run_turn("Go", "submit")
    await gate.reached()

    await handle.cancel()

    await until(lambda: gate.interrupted)
    await rig.bare.sees("agent.helper.>", "aborted")


async def test_a_sub_agent_that_runs_out_of_steps_is_an_error_to_its_parent(rig):
    def ask(request):
        return tool_call("loop", prompt="Go") if request.step == 0 else request.messages[-1]["content"][0]["content"]

    inner = looping(1, says="", max_steps=2)
    client = await rig.serve(inner, Agent("parent", model=ScriptedModel(ask), tools=[inner]))

    assert "max_steps" in (await client.conversation("parent").run_turn("Go")).output

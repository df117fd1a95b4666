"""`Simulation`, as a user's tests use it."""

import asyncio
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, App, Context, Retry, RunFailed, Schedule, Slack, Step, WaitTimeout, workflow
from perdure.testing import ScriptedModel, Simulation, tool_call
from rig.waiting import Gate, refused

bot = Agent("bot", model=ScriptedModel([tool_call("look"), "Hello there."]))
look = bot.tool(name="look")(lambda: "real")


async def fetch(url: str) -> str:
    await asyncio.open_connection("127.0.0.1", 1)


@workflow(agent=bot)
async def patient(step: Step) -> str:
    page = await step.do("fetch", fetch, "u", key="eu", retry=Retry(retries=0))
    await step.sleep("wait", "3 days")
    await step.notice("awake", channel="ops")
    await step.wait_for_approval("go", timeout="1 day")
    return f"{page} {await step.prompt('ask', 'Hi')}"


app = App(agents=[bot], workflows=[patient], channels={"ops": Slack("http://127.0.0.1:1/hook")})


async def test_a_three_day_workflow_needs_no_server_and_no_time(simulation):
    sim = simulation(app)
    sim.replace("fetch", lambda url: f"page {url}")
    client, began = sim.client("ana"), sim.now
    run = await client.start(patient)

    await sim.advance("71 hours")
    assert ((await run.status()).status, await client.approvals(), sim.notices) == ("waiting", [], [])
    await sim.advance("2 hours")
    await client.approve((await client.approvals())[0])

    assert await run.result() == "page u Hello there."
    assert (sim.now - began, [it.text for it in sim.notices]) == (timedelta(hours=73), ["awake"])
    await sim.check()


async def test_waiting_for_a_result_moves_time_and_a_timeout_is_virtual_too(simulation):
    sim = simulation(app)
    sim.replace(fetch, lambda url: "page")
    began, run = sim.now, await sim.client().start(patient)

    with pytest.raises(WaitTimeout):
        await run.result(timeout="2 days")
    assert sim.now - began == timedelta(days=2)
    await refused(run.result(), "timeout", "approval 'go' timed out")
    assert abs(sim.now - began - timedelta(days=4)) < timedelta(seconds=1)


@pytest.mark.filterwarnings("ignore:.*opens a connection")
async def test_a_step_that_uses_the_network_says_what_to_do(simulation):
    run = await simulation(app).client().start(patient)

    with pytest.raises(RunFailed, match=r"no network.*replace"):
        await run.result()


async def test_waiting_for_what_cannot_happen_is_an_error_and_not_a_hang(simulation):
    @workflow
    async def idle(step: Step) -> None:
        await step.wait_for_signal("never")

    for schedules, says in (([], "nothing more will happen"), ([Schedule("s", "monthly", workflow=idle)], "400 days")):
        run = await simulation(App(workflows=[idle], schedules=schedules)).client().start(idle)
        await refused(run.result(), "stuck", f"(?s){says}.*the signal 'never'")


async def test_that_error_names_a_missing_agent_a_forgotten_approval_and_a_doubt(simulation):
    clerk = Agent("clerk", model=ScriptedModel([[tool_call("gated"), tool_call("broken")]]))
    clerk.action(name="gated", approval=True)(lambda: None)
    clerk.action(name="broken")(lambda: 1 / 0)

    @workflow
    async def asking(step: Step) -> None:
        await asyncio.gather(*(step.prompt(name, "Go", agent=name) for name in ("clerk", "nobody")))

    run = await simulation(App(agents=[clerk], workflows=[asking])).client().start(asking)

    error = await refused(run.result(), "stuck", "a service for agent 'nobody'")
    assert "approval of gated" in error.message and "broken waits for" in error.message


async def test_a_crash_runs_no_clean_up_and_the_step_is_taken_over_after_the_lease():
    gate, attempts = Gate(), []

    async def slow(ctx: Context) -> int:
        attempts.append((ctx.attempt, sim.now))
        await gate.wait()
        return ctx.attempt

    @workflow
    async def flow(step: Step) -> int:
        return await step.do("slow", slow)

    async with Simulation(App(workflows=[flow])) as sim:
        run = await sim.client().start(flow)
        await sim.advance("5 min")
        await sim.restart("workflow")
        gate.open()

        assert (await run.result(), gate.interrupted) == (2, 0)
        assert attempts[1][1] - attempts[0][1] == timedelta(minutes=5, seconds=10)


async def test_a_restart_with_another_app_is_a_deploy(simulation):
    def build(name):
        @workflow
        async def flow(step: Step) -> None:
            await step.sleep(name, "1h")

        return App(workflows=[flow])

    sim = simulation(build("old"))
    run = await sim.client().start("flow")
    await sim.restart("workflow", build("new"))
    await sim.advance("61 min")

    assert (await run.status()).status == "stalled"


async def test_turns_stream_and_tools_can_be_replaced_and_sync_code_may_block(simulation):
    sim = simulation(app)
    sim.replace(look, lambda: time.sleep(0.001) or "stand-in")

    async with sim.client() as client:
        chat = client.conversation(bot)
        chunks = [chunk async for chunk in chat.run_turn("Hi", "stream")]

    assert "".join(it.text for it in chunks if it.type == "text") == "Hello there."
    assert (await chat.history())[2].content[0]["content"] == "stand-in"


async def test_a_schedule_through_a_change_of_the_clocks_and_an_outage(simulation):
    ticks = []

    @workflow
    async def job(step: Step) -> None:
        await step.do("note", ticks.append, step.metadata["tick"][5:16])

    schedule = Schedule("job", "every day at 01:30", timezone="Europe/London", workflow=job)
    sim = simulation(App(workflows=[job], schedules=[schedule]), start=datetime(2026, 3, 28, tzinfo=UTC), replicas=3)
    await sim.advance("3 days")
    await sim.crash("notifier")
    await sim.advance("3 days")
    await sim.restart("notifier")
    await sim.advance("1 min")

    assert ticks == ["03-28T01:30", "03-29T01:00", "03-30T00:30", "04-02T00:30"]


def test_it_imports_without_pytest_or_nats():
    code = "import sys; sys.modules.update(pytest=None, nats=None); from perdure.testing import Simulation"

    subprocess.run([sys.executable, "-c", code], check=True)


async def annotated(ctx: Context, amount: int) -> str:
    return f"fake {amount * ctx.attempt}"


@pytest.mark.parametrize(
    "stand_in",
    [lambda amount: f"fake {amount}", lambda it: f"fake {it}", lambda it, ctx: f"fake {it * ctx.attempt}", annotated],
)
async def test_an_action_is_replaced_by_its_name_with_a_function_of_any_likely_shape(simulation, stand_in):
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay", amount=5), "Done."]))

    @clerk.action(name="pay")
    async def pay_for_real(amount: int, ctx: Context) -> str:
        return "real"

    sim = simulation(App(agents=[clerk]))
    sim.replace("pay", stand_in)

    assert [it.output for it in (await sim.client().conversation(clerk).run_turn("Pay")).actions] == ["fake 5"]

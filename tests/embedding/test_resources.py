"""`App(lifespan=)`, and what steps, tools, actions and hooks are told."""

import asyncio
import socket
import sqlite3
import threading
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import httpx2
import pytest

from perdure import ActionFailed, Agent, App, Context, PerdureError, PromptFailed, RunFailed, Step, action, workflow
from perdure.testing import ScriptedModel, Simulation, tool_call
from perdure_shared import limits
from perdure_shared.usercode.resources import Resources
from rig.waiting import Gate, refused, until

if TYPE_CHECKING:
    from decimal import Decimal as OnlyForCheckers


def lifespan_with(story):
    @asynccontextmanager
    async def lifespan():
        story.append("opened")
        yield "the pool"
        await asyncio.sleep(0.01)
        story.append("closed")

    return lifespan


async def test_all_code_gets_the_resources_and_what_it_serves(simulation):
    seen = {}

    def note(name, ctx):
        seen[name] = ctx.deps, ctx.metadata, ctx.run_id, ctx.conversation

    clerk = Agent("clerk", model=ScriptedModel([[tool_call("look"), tool_call("pay")], "Done."]))

    @clerk.tool
    def look(ctx: Context["OnlyForCheckers"]) -> None:
        note("tool", ctx)

    @clerk.action
    def pay(ctx: "Context[OnlyForCheckers] | None") -> None:
        note("action", ctx)

    async def fetch(ctx: Context[str]) -> None:
        note("step", ctx)

    clerk.before_turn(lambda turn: seen.update(before_turn=turn.deps))
    clerk.after_tool_call(lambda call: seen.update(after_tool_call=call.turn.deps))
    clerk.on_turn_end(lambda end: seen.update(on_turn_end=end.turn.deps))
    clerk.on_workflow_complete(lambda report: seen.update(on_workflow_complete=report.deps))

    @workflow(agent=clerk)
    async def job(step: Step) -> None:
        await step.do("fetch", fetch)
        await step.prompt("ask", "Go", conversation="asked")

    story = []
    sim = simulation(App(agents=[clerk], workflows=[job], lifespan=lifespan_with(story)), deps="a fake")
    client = sim.client()
    await (await client.start(job, id="r", metadata={"a": 1}, origin=client.conversation(clerk, "home"))).result()
    assert seen.pop("step") == ("a fake", {"a": 1}, "r", "home")
    assert seen.pop("tool") == ("a fake", {}, "r", "asked")

    await client.conversation(clerk, "c").run_turn("Go", metadata={"b": 2})
    assert seen.pop("tool") == seen.pop("action") == ("a fake", {"b": 2}, None, "c")
    assert list(seen.values()) == ["a fake"] * 4 and story == []


async def test_they_close_only_once_what_was_cut_off_has_cleaned_up(rig):
    story, gate, let_go = [], Gate(), threading.Event()

    async def slow() -> None:
        try:
            await gate.wait()
        finally:
            await asyncio.sleep(0.1)
            story.append("cleaned up")
            let_go.set()

    def blocked() -> None:
        story.append("began")
        let_go.wait(30)
        threading.Event().wait(0.1)
        story.append("thread ended")

    @workflow
    async def job(step: Step) -> None:
        await asyncio.gather(step.do("slow", slow), step.do("blocked", blocked))

    client = await rig.serve(app=App(workflows=[job], lifespan=lifespan_with(story)), services=["workflow", "notifier"])
    assert story == ["opened"]
    await client.start(job)
    await until(lambda: gate.arrivals and "began" in story)

    await rig.stop()

    assert story == ["opened", "began", "cleaned up", "thread ended", "closed"]


async def test_a_service_that_calls_a_scopes_function_opens_them_too(rig):
    story = []

    @contextmanager
    def lifespan():
        story.append("opened")
        database = sqlite3.connect(":memory:")  # which only the thread that opened it may close
        yield
        database.close()
        story.append("closed")

    await rig.serve(app=App(scopes=lambda name: [], lifespan=lifespan), services=["notifier", "console"])
    await rig.stop()

    assert story == ["opened", "opened", "closed", "closed"]


async def test_a_failure_to_open_stops_the_service_from_starting(rig, monkeypatch, caplog):
    @asynccontextmanager
    async def down():
        raise ConnectionRefusedError("no database")
        yield

    @asynccontextmanager
    async def hung():
        await asyncio.Event().wait()
        yield

    @contextmanager
    def blocked():
        yield threading.Event().wait(1)

    @contextmanager
    def broken():
        yield 1 / 0

    async def no_manager():
        return "the pool"

    monkeypatch.setattr(limits, "OPEN_SECONDS", 0.05)
    for lifespan, says in (
        (down, "ConnectionRefusedError: no database"),
        (hung, "took"),
        (blocked, "took"),
        (broken, "ZeroDivision"),
        (no_manager, "make it yield"),
    ):
        await refused(rig.serve(app=App(lifespan=lifespan), services=["workflow"]), "invalid", f"lifespan.*{says}")
    assert "in down" in caplog.text


async def test_a_lifespan_whose_task_group_fails_is_noticed():
    async def listen():
        await asyncio.sleep(0.01)
        raise OSError("the feed is gone")

    @asynccontextmanager
    async def lifespan():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen())
            yield

    lost = []
    await Resources(lifespan).open(lost.append)

    assert "OSError: the feed is gone" in (await until(lambda: lost))[0]


def test_what_is_no_lifespan_is_refused():
    async def bare():
        yield

    for given, says in (
        (bare, "put @contextlib.async"),
        (lifespan_with([])(), "without calling"),
        (lambda api: 1, "no arg"),
    ):
        with pytest.raises(PerdureError, match=says):
            App(lifespan=given)


async def test_a_simulation_opens_the_real_ones_in_each_process_and_closes_them():
    story = []
    async with Simulation(App(lifespan=lifespan_with(story))) as sim:
        await sim.restart("agent")
        assert story == ["opened"] * 3
    assert story.count("closed") == 3


async def test_its_own_tasks_outlive_the_work_there_too():
    flushed = []

    async def flush():
        await asyncio.sleep(3)
        flushed.append(True)

    @asynccontextmanager
    async def lifespan():
        flushing = asyncio.create_task(flush())
        yield
        await flushing

    async with Simulation(App(lifespan=lifespan)):
        assert not flushed
    assert flushed == [True] * 2


async def fetch_a_page() -> None:
    async with httpx2.AsyncClient(trust_env=False) as http:
        await http.get("http://127.0.0.1:1/")


async def test_code_that_opens_a_connection_in_a_simulation_is_told_at_once(simulation):
    pay = action(name="pay")(fetch_a_page)

    async def wrapping() -> None:
        try:
            await asyncio.open_connection("127.0.0.1", 1)
        except Exception:
            raise TimeoutError("the pool has no connection") from None

    @workflow
    async def job(step: Step) -> None:
        with pytest.raises(ActionFailed, match="stand-in"):
            await step.act("pay", pay)
        await step.do("query", wrapping)

    sim = simulation(App(workflows=[job], actions=[pay]))
    began = sim.now
    with pytest.warns(RuntimeWarning), pytest.raises(RunFailed, match=r"query opens a connection.*replace\(wrapping"):
        await (await sim.client().start(job)).result()
    assert (sim.now - began).total_seconds() < 1


async def test_so_is_a_lifespan(simulation):
    @asynccontextmanager
    async def lifespan():
        yield await fetch_a_page()

    with pytest.warns(RuntimeWarning), pytest.raises(PerdureError, match=r"lifespan opens a connection.*deps="):
        await simulation(App(lifespan=lifespan)).client().start("job")


async def test_a_blocking_connection_goes_through_with_a_warning(simulation):
    with socket.create_server(("127.0.0.1", 0)) as server:

        @workflow
        async def job(step: Step) -> None:
            await step.do("query", lambda: socket.create_connection(server.getsockname()).close())

        with pytest.warns(RuntimeWarning, match="query opens a real connection"):
            await (await simulation(App(workflows=[job])).client().start(job)).result()


async def test_an_agent_needs_a_script_only_once_it_is_called(simulation):
    client = simulation(App(agents=[Agent("real"), Agent("scripted", model=ScriptedModel(["Hi."]))])).client()

    assert (await client.conversation("scripted").run_turn("Hi")).output == "Hi."
    with pytest.raises(PromptFailed, match="give agent 'real' a ScriptedModel"):
        await client.conversation("real").run_turn("Hi")

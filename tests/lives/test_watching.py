"""A run's progress and state, and what its prompts and children need of people."""

import asyncio

from perdure import Agent, App, AskUser, Step, workflow
from perdure.testing import ScriptedModel, crash_everywhere, tool_call
from perdure_shared import limits
from perdure_shared.client import wire
from rig.waiting import until

clerk = Agent(
    "clerk",
    model=ScriptedModel([[tool_call("pay"), tool_call("ask_user", question="Why?")], "Done."]),
    tools=[AskUser()],
)
clerk.action(name="pay", approval=True)(lambda: None)
front = Agent("front", model=ScriptedModel([tool_call("clerk", prompt="Pay"), "Done."]), tools=[clerk])


@workflow
async def importing(step: Step) -> str:
    for number in (1, 2):
        await step.report_progress({"done": number})
        await step.update_state({f"file {number}": "read"})
        await step.wait_for_signal("next")
    await step.update_state({"all": "read"}, mode="set")
    return "imported"


@workflow
async def inner(step: Step) -> None:
    await asyncio.gather(step.prompt("ask", "Pay", agent=front), step.wait_for_approval("review"))


@workflow
async def outer(step: Step) -> None:
    await step.child("inner", inner)


APP = App(workflows=[importing, inner, outer], agents=[clerk, front])


async def test_a_run_without_an_origin_is_watched_until_it_has_ended(simulation):
    sim = simulation(APP)
    run, seen = await sim.client().start(importing), []

    async for status in run.watch():
        seen.append((status.status, status.progress, status.state))
        if status.status == "waiting":
            await sim.advance("3 days")
            await run.signal("next")

    assert seen == [
        ("waiting", {"done": 1}, {"file 1": "read"}),
        ("waiting", {"done": 2}, {"file 1": "read", "file 2": "read"}),
        ("completed", {"done": 2}, {"all": "read"}),
    ]


async def test_a_watcher_hears_at_once_whichever_replica_it_asks(rig, monkeypatch):
    monkeypatch.setattr(wire, "LONG_POLL_SECONDS", 30)
    client = await rig.serve(importing, services=["workflow"] * 3)
    run, seen = await client.start(importing), []

    async def watch():
        async for status in run.watch():
            seen.append((status.status, status.progress))

    watching = asyncio.gather(*(watch() for _ in range(6)))
    for number in (1, 2):
        await until(lambda number=number: seen.count(("waiting", {"done": number})) >= 6, 25)
        await run.signal("next")
    await watching


async def test_a_status_shows_what_its_children_prompts_and_their_sub_agents_wait_for_whatever_crashes():
    async def scenario(sim):
        client = sim.client()
        run = await client.start(outer)
        status = await run.status()
        assert sorted(it.summary for it in status.approvals) == ["pay {}", "review"]
        assert [it.text for it in status.questions] == ["Why?"]
        await run.cancel()
        assert not (await run.status()).approvals

    assert await crash_everywhere(APP, scenario) > 50


async def test_what_is_decided_leaves_the_status_above(simulation):
    sim = simulation(APP)
    client = sim.client()
    run = await client.start(outer)
    status = await run.status()

    await client.answer(status.questions[0], "Because")
    await client.approve(status.approvals[0])
    left = await run.status()
    assert (left.approvals, left.questions) == (status.approvals[1:], [])
    await sim.check()
    await client.approve(left.approvals[0])
    await run.result()


async def test_a_parent_is_shown_only_so_many(simulation, monkeypatch):
    monkeypatch.setattr(limits, "WAITS_SHOWN", 3)

    @workflow
    async def many(step: Step) -> None:
        sizes = [1, limits.WAITS_BYTES, 2, 3]
        await asyncio.gather(*(step.wait_for_approval("one", about="x" * size) for size in sizes))

    @workflow
    async def parent(step: Step) -> None:
        await step.child("many", many)

    sim = simulation(App(workflows=[many, parent]))
    run = await sim.client().start(parent)

    assert [it.input for it in (await run.status()).approvals] == ["x", "xx"]
    await sim.check()

"""The console's index."""

import asyncio
from datetime import UTC, datetime

import pytest

from perdure import Agent, Step, workflow
from perdure.testing import ScriptedModel
from perdure_console.app import ConsoleService
from rig.waiting import Gate, reaches, refused

ALL = ["agent", "workflow", "notifier", "console"]


@workflow
async def quick(step: Step, n: int) -> float:
    return 1 / n


@workflow
async def gated(step: Step) -> None:
    await step.wait_for_approval("go", about={"n": 1})


def ids(page):
    return [run.id for run in page]


@pytest.fixture
async def client(rig):
    client = await rig.serve(quick, gated, services=ALL)
    for n in range(5):
        run = await client.start(quick, n, id=f"q{n}", metadata={"even": n % 2 == 0, "it's": f"n.{n}"})
        await reaches(run, "completed" if n else "errored")
    await reaches(await client.start(gated, id="g"), "waiting")
    return client


async def test_runs_are_filtered_by_status_name_metadata_and_time(client):
    runs = await client.runs()

    assert ids(runs) == ["g", "q4", "q3", "q2", "q1", "q0"]
    assert ids(await client.runs(gated)) == ids(await client.runs(status="waiting")) == ["g"]
    assert [run.error.type for run in await client.runs(status="errored")] == ["ZeroDivisionError"]
    assert ids(await client.runs(metadata={"even": True}, status="completed")) == ["q4", "q2"]
    assert ids(await client.runs(metadata={"even": False, "it's": "n.3"})) == ["q3"]
    assert ids(await client.runs(since=runs[3].created_at, until=runs[1].created_at)) == ["q3", "q2"]
    await refused(client.runs(since=datetime.now(UTC).replace(tzinfo=None)), "invalid", "since")


async def test_a_cursor_is_not_disturbed_by_new_runs(client):
    first = await client.runs(limit=4)
    await client.start(quick, 1)

    second = await client.runs(limit=4, cursor=first.cursor)

    assert (ids(second), second.cursor) == (["q1", "q0"], None)


async def test_the_index_has_caught_up_before_it_answers(client):
    run = client.get_run(gated, "g")
    (approval,) = await client.approvals()

    for change, status in [(run.pause, "paused"), (run.cancel, "cancelled")]:
        await change()
        assert (await client.runs(gated))[0].status == status

    assert approval.input == {"n": 1} and not await client.approvals()
    assert [it.id for it in await client.approvals("gated", status="withdrawn")] == [approval.id]


async def test_deleting_the_file_rebuilds_it(rig, client):
    before = await client.runs()

    for restart in (False, True):
        if restart:
            await rig.stop("console")
        for path in rig.settings["index"].parent.glob("index.sqlite*"):
            path.unlink()
        if restart:
            await rig.start("console")
        assert await client.runs() == before


async def test_an_index_of_another_log_is_rebuilt(rig, client):
    await rig.stop()
    await rig.bare.js.delete_stream(rig.bare.stream("LOG"))
    await rig.serve(quick, services=["workflow"])
    for n in range(30):
        await client.start(quick, 1, id=f"new{n}")

    await rig.start("console")

    assert ids(await client.runs()) == [f"new{n}" for n in reversed(range(30))]


async def test_submissions_are_listed_with_their_status(rig):
    gate = Gate()
    agent = Agent("slow", model=ScriptedModel(lambda request: gate.wait()))
    client = await rig.serve(agent, services=ALL)
    chat = client.conversation(agent, "c")
    handles = [await chat.run_turn("Hi", "submit", metadata={"n": n}) for n in range(3)]
    await client.conversation(agent, "other").run_turn("Hi", "submit")
    await gate.reached(2)
    await handles[2].cancel()

    assert [it.status for it in await chat.submissions()] == ["aborted", "pending", "running"]
    assert [it.submission_id for it in await chat.submissions(metadata={"n": 1})] == [handles[1].id]
    assert [it.conversation for it in await client.submissions(status="running")] == ["other", "c"]


async def test_without_the_console_a_list_says_so(rig):
    await rig.serve(quick)

    await refused((await rig.client_of("ana", timeout=0.1)).runs(), "unavailable", "console")


async def test_a_list_that_is_under_way_as_the_console_stops_is_told_to_try_again(rig, client):
    console = ConsoleService(await rig.world(), on_demand=True)
    listing = asyncio.create_task(console.backlog())
    await asyncio.sleep(0)  # it now waits for the log

    await console.stop()

    await refused(listing, "unavailable", "shutting down")

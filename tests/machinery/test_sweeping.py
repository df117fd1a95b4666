"""Commands that were dealt with leave their stream in bulk, and no other does."""

import asyncio

import pytest

from perdure import Step, workflow
from perdure.operations.removal import erase
from perdure_shared.domain.address import Address
from perdure_shared.jetstream import sweeping
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.messages import sequence_of
from perdure_shared.settings import Settings
from rig.processes import needs_batches
from rig.waiting import Gate, reaches, until

pytestmark = needs_batches


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(sweeping, "_EVERY_SECONDS", 0.05)


async def stored(rig):
    return [it.seq for it in await rig.bare.records(stream="CMD", prefix="cmd")]


async def holds(rig, sequences):
    async def only_those():
        return await stored(rig) == sequences

    await until(only_those)


async def with_a_lease_in_the_way(rig):
    """Command 1 is for a name that nobody serves, 2 has ended, 3 is a lease, and 4 to 13 have ended."""
    gate = Gate()

    @workflow
    async def job(step: Step, waits: bool) -> None:
        if waits:
            await step.do("wait", gate.wait)

    client = await rig.serve(job, services=["workflow"])
    await rig.bare.post("workflow.other.start", {"id": "r"})
    for waits in (False, True, *[False] * 10):
        run = await client.start(job, waits)
        await (gate.reached() if waits else run.result())
    return gate


async def test_a_sweep_leaves_a_lease_and_what_waits_for_another_service(rig):
    gate = await with_a_lease_in_the_way(rig)

    await holds(rig, [1, *range(3, 14)])
    depths = await (await rig.world()).bus.depths(rig.bare.stream("CMD"))
    assert {subject.split(".")[4]: count for subject, count in depths.items()} == {"other": 1, "job": 1}
    gate.open()
    await holds(rig, [1])
    assert gate.arrivals == 1


@pytest.mark.parametrize("why", ["they have lingered", "the service stops"])
async def test_those_behind_a_lease_go_one_by_one_when(rig, monkeypatch, why):
    await with_a_lease_in_the_way(rig)

    if why == "they have lingered":
        monkeypatch.setattr(sweeping, "_LINGER_SECONDS", 0)
    else:
        await rig.stop()

    await holds(rig, [1, 3])


async def test_what_a_killed_replica_left_goes_when_another_starts(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sweeping.Sweeper, "note", lambda *_: None)
        patch.setattr(sweeping.Sweeper, "begin", lambda *_: None)
        client = await rig.serve(workflow(name="nothing")(do_nothing), services=["workflow"])
        await (await client.start("nothing")).result()
        await rig.bare.drained()
        await rig.stop()
    assert await stored(rig) == [1]

    await rig.start("workflow")

    await holds(rig, [])


async def do_nothing(step: Step) -> None:
    pass


async def test_a_stream_that_is_made_again_loses_nothing_to_old_acknowledgements(rig, monkeypatch):
    gate = await with_a_lease_in_the_way(rig)
    await rig.bare.js.delete_stream(rig.bare.stream("CMD"))
    await rig.world()
    for _ in range(20):
        await rig.bare.post("workflow.other.start", {"id": "r"})

    monkeypatch.setattr(sweeping, "_LINGER_SECONDS", 0)
    gate.open()
    await (await rig.client.start("job", False)).result()
    await rig.stop()

    assert await stored(rig) == list(range(1, 21))


async def test_commands_that_linger_do_not_act_again_when_their_consumer_is_lost(rig, monkeypatch):
    @workflow
    async def listener(step: Step) -> None:
        await step.wait_for_signal("never")

    monkeypatch.setattr(sweeping, "_EVERY_SECONDS", 600)
    client = await rig.serve(listener, services=["workflow"])
    assert (await rig.bare.command("workflow.listener.cancel", {"id": "r"}))["error"]["code"] == "not_found"
    await reaches(run := await client.start(listener, id="r"), "waiting")
    await asyncio.gather(run.pause(), run.signal("other"))
    await run.resume()
    await rig.bare.drained()
    before = await rig.bare.commits()

    await rig.bare.js.delete_consumer(rig.bare.stream("CMD"), "workflow_listener")
    await until(lambda: rig.bare.js.consumers_info(rig.bare.stream("CMD")))
    await rig.bare.drained()

    assert len(await stored(rig)) >= 4 and await rig.bare.commits() == before


async def test_recovery_does_not_count_on_a_command_that_only_waits_to_be_swept(rig, monkeypatch):
    monkeypatch.setattr(sweeping, "_EVERY_SECONDS", 600)
    await with_a_lease_in_the_way(rig)
    events = await rig.bare.events(type="leased")
    leases = {sequence_of(it["message"]): it["message"] for it in events}

    async with Admin.connect(Settings(**rig.settings)) as admin:
        assert await stored(rig) == list(range(1, 14))
        assert [it.sequence async for it in admin.commands(delivered=False)] == [1]
        assert [await admin.is_queued(leases[sequence]) for sequence in (2, 3)] == [False, True]


async def test_erasing_a_run_takes_its_commands_too(rig, monkeypatch):
    monkeypatch.setattr(sweeping, "_EVERY_SECONDS", 600)
    client = await rig.serve(workflow(name="nothing")(do_nothing))
    await (await client.start("nothing", id="kept")).result()
    await (await client.start("nothing", id="erased")).result()
    await rig.bare.post("workflow.nothing.cancel", {"id": "erased", "reason": "a secret"})
    await rig.bare.drained()
    assert await stored(rig) == [1, 2, 3]

    async with Admin.connect(Settings(**rig.settings)) as admin:
        await erase(admin, Address("workflow", "nothing", "erased"), "asked for")

    assert await stored(rig) == [1]


async def test_erasing_finds_a_start_that_named_no_run_and_leaves_a_lease_with_its_request_id(rig, monkeypatch):
    monkeypatch.setattr(sweeping, "_EVERY_SECONDS", 600)
    gate = Gate()

    @workflow
    async def job(step: Step, waits: bool) -> None:
        if waits:
            await step.do("wait", gate.wait)

    client = await rig.serve(job)
    erased = await rig.bare.command("workflow.job.start", {"input": False}, request_id="order-7")
    await client.get_run(job, erased["id"]).result()
    await rig.bare.command("workflow.job.start", {"id": "held", "input": True}, request_id="order-7")
    await gate.reached()

    async with Admin.connect(Settings(**rig.settings)) as admin:
        await erase(admin, Address("workflow", "job", erased["id"]), "asked for")

    assert await stored(rig) == [2]
    gate.open()

"""Streams that an older release made get today's settings, and lose nothing."""

import asyncio

import pytest

from perdure import PerdureError, Step, workflow
from perdure.operations.doctor import examine
from perdure.operations.upgrade import upgrade
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream import streams
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings
from rig.processes import needs_batches, perdure
from rig.waiting import Gate, refused, until

pytestmark = needs_batches


@pytest.fixture
async def admin(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(streams, "tuning", lambda *_: {})
        await rig.world()
    async with Admin.connect(Settings(**rig.settings)) as admin:
        yield admin


async def contents(rig):
    found = [await rig.bare.records(stream=name, prefix=name.lower()) for name in ("CMD", "CHUNKS")]
    return [[(it.subject, it.seq, it.time, it.data, it.headers) for it in records] for records in found]


async def test_leases_and_waiting_commands_go_on_after_it(rig, admin):
    gate = Gate()

    @workflow
    async def job(step: Step, n: int) -> int:
        await step.do("wait", gate.wait)
        return n

    client = await rig.serve(job, lease=1)
    await client.start(job, 1, id="held")
    await gate.reached()
    await refused(upgrade(admin), "conflict", "stop the services first")
    await rig.stop()
    await rig.bare.post("workflow.job.start", {"id": "waiting", "input": 2})
    await rig.bare.configure("CMD", max_bytes=10_000_000)
    assert "perdure upgrade" in next(it.remedy for it in await examine(admin, None) if it.check == "streams")

    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
    first, second = [await perdure("upgrade", env=env) for _ in range(2)]

    assert (first.status, first.out) == (0, f"upgraded {rig.bare.stream('CMD')}, {rig.bare.stream('CHUNKS')}\n")
    assert second.out == "the streams are up to date\n"
    assert (await rig.bare.js.stream_info(rig.bare.stream("CMD"))).config.max_bytes == 10_000_000
    assert "streams" not in [it.check for it in await examine(admin, None)]
    gate.open()
    await rig.serve(job)
    assert await client.get_run(job, "held").result() == 1
    assert await client.get_run(job, "waiting").result() == 2


async def test_services_turn_batches_on_by_themselves_and_say_what_is_left(rig, admin, caplog):
    await rig.start("notifier")

    await until(lambda: "perdure upgrade" in caplog.text)
    assert await streams.outdated(admin.connection) == {
        rig.bare.stream("CMD"): {"retention": "limits"},
        rig.bare.stream("CHUNKS"): {"persist_mode": "async"},
    }


async def test_it_can_be_cut_off_after_any_step_and_run_again(rig, admin, monkeypatch):
    for number in range(5):
        await rig.bare.post("workflow.job.start", {"id": f"r{number}"})
        await rig.bare.js.publish(f"{rig.namespace}.chunks.c", b"%d" % number, headers={"a": "b"})
    await rig.bare.js.delete_msg(rig.bare.stream("CMD"), 3)
    before, real, cuts = await contents(rig), Connection.api, set()

    async def api(self, endpoint, body=None):
        answer = await real(self, endpoint, body)
        step = endpoint, str(body)
        if {"CREATE", "UPDATE", "DELETE"} & set(endpoint.split(".")) and step not in cuts:
            cuts.add(step)
            raise Unavailable("cut off")
        return answer

    async def spare_has_them():
        return (await rig.bare.js.stream_info(rig.bare.stream("CMD_MOVING"))).state.messages == 4

    for _ in range(50):
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "api", api)
            try:
                await upgrade(admin)
                break
            except PerdureError as error:
                assert error.message.startswith("cut off")
        if await streams.info_of(admin.connection, rig.bare.stream("CMD_MOVING")):
            await until(spare_has_them)
        if (await admin.log_info())["config"].get("description"):
            await refused(rig.start("workflow"), "unavailable", "run `perdure upgrade` to its end")

    assert len(cuts) > 15 and await contents(rig) == before
    assert not await streams.outdated(admin.connection)
    assert not [it for it in await rig.bare.js.streams_info() if it.config.name.startswith(rig.bare.stream("CMD_"))]
    await rig.bare.post("workflow.job.start", {"id": "more"})


async def test_a_backlog_that_leaves_its_queue_as_it_is_copied_arrives_whole(rig, admin):
    await streams.tune_in_place(admin.connection)
    subject = admin.world.subjects.command("ana", "workflow", "job", "start")
    await asyncio.gather(*(admin.world.bus.store(subject, b"%d" % number) for number in range(3_000)))

    await upgrade(admin)

    assert [int(it.data) async for it in admin.queued("CMD")] == list(range(3_000))


async def test_it_needs_no_room_for_a_second_reservation(cluster, monkeypatch):
    await cluster.kill("nats-server")
    await cluster.start_nats(jetstream="max_file_store: 100MB")
    async with Admin.connect(Settings(nats_url=cluster.deployment.url)) as admin:
        with monkeypatch.context() as patch:
            patch.setattr(streams, "tuning", lambda *_: {})
            await streams.provision(admin.connection)
        await streams.update(admin.connection, "PERDURE_CMD", {"max_bytes": 60_000_000})

        assert "PERDURE_CMD" in await upgrade(admin)

        assert (await streams.info_of(admin.connection, "PERDURE_CMD"))["config"]["max_bytes"] == 60_000_000

"""Recover and restore."""

import json
import shlex
import shutil
from datetime import UTC, datetime

import pytest

from audit.conftest import FIXTURE, faults_in
from docs.pages import examples
from perdure.audit import anchors
from perdure.audit.exports import Export
from perdure.audit.source import Live
from perdure.operations import removal
from perdure.operations.recover import Recovered, recover
from perdure.operations.restore import release, restore
from perdure_shared.jetstream.admin import Admin
from rig.processes import perdure
from rig.waiting import reaches, refused, until


async def wipe(office):
    bare = office.rig.bare
    for stream in await bare.js.streams_info():
        if bare.namespace.upper() in stream.config.name:
            await bare.js.delete_stream(stream.config.name)


async def test_with_only_the_log_left_all_work_finishes_and_nothing_is_repeated(cluster):
    await cluster.serve("recovering")
    client, bare = cluster.client, cluster.bare
    await (await client.start("payout", {"amount": 1}, id="before")).result()
    await bare.drained()
    cluster.hold("paid 2")
    runs = [await client.start("payout", {"amount": 2}), await client.start("payout", {"amount": 3, "nap": 3})]
    await cluster.reached("paid 2")
    await bare.sees("workflow.>", "timer_set")
    await cluster.kill("notifier")
    runs += [await client.start("payout", {"amount": amount}) for amount in (4, 5)]
    await reaches(runs[-1], "waiting")
    await cluster.kill("agent")
    await cluster.kill("workflow")
    for stream in await bare.js.streams_info():
        for consumer in await bare.js.consumers_info(stream.config.name):
            await bare.js.delete_consumer(stream.config.name, consumer.name)
        if not stream.config.name.endswith(("LOG", "PAYLOADS")):
            await bare.js.delete_stream(stream.config.name)
    cluster.release()
    env = {"PERDURE_NATS_URL": cluster.url}

    first, second = [json.loads((await perdure("recover", "--json", env=env)).out) for _ in range(2)]

    assert (first["timers"], first["commands"]) == (1, 2) and first["work"] >= 1
    assert (second["work"], second["timers"], second["commands"]) == (0, 0, 0)
    position = (await bare.js.consumer_info("PERDURE_LOG", "notifier")).delivered.stream_seq
    await cluster.serve("recovering")
    assert [await run.result() for run in runs] == ["Done."] * 4 and position > 10
    await bare.sees("channel.>", "delivered", 5)
    assert cluster.effects() == {f"{what} {amount}": 1 for what in ("paid", "told") for amount in range(1, 6)}
    assert (await perdure("audit", "verify", env=env)).status == 0


async def test_on_a_healthy_deployment_nothing_is_owed_and_running_work_is_left_alone(office):
    await office.open()
    await office.payout("bob 250")
    await (await office.ana.start("payout", "bob 500")).cancel()
    await office.rig.bare.drained()
    office.stuck = True
    run = await office.ana.start("chore", "plain", id="c")
    await until(lambda: office.effects["chore c"])

    assert await recover(office.admin) == Recovered()

    office.stuck = False
    assert (await run.result(), office.effects["chore c"]) == ("plain", 1)


async def test_the_format_1_fixture_verifies_restores_and_finishes(office):
    assert await faults_in(FIXTURE) == []
    assert "Restored" in await office.cli("audit", "restore", str(FIXTURE))
    await office.open()
    await office.ana.get_run("chore", "signal").signal("go")
    for approval in await office.max.approvals():
        await office.max.approve(approval)
    await office.ops.settle((await until(office.ops.in_doubt))[0], happened=True, result="by hand")
    await office.cli("audit", "release", "--yes")

    unfinished = [
        "payout/approval",
        "payout/doubt",
        "payout/unsent",
        *(f"chore/{it}" for it in ("approval", "signal", "sleep", "running")),
    ]
    for name in unfinished:
        await office.ana.get_run(*name.split("/")).result()
    await office.payout("bob 5")

    assert sorted(it for it in office.effects.elements() if it.startswith("paid")) == ["paid carl 500", "paid erin 7"]
    assert "handled bob 250" not in office.effects and await office.faults() == []
    assert [it.name for it in await office.ana.schedules()] == ["leap"]


@pytest.mark.parametrize("knows", [True, False])
async def test_what_was_paid_after_the_export_is_not_paid_again(office, knows):
    await office.open()
    runs = [await office.ana.start("payout", request) for request in ("bob 600", "carl 700")]
    await office.rig.bare.sees("agent.>", "approval_requested", 2)
    await office.cli("audit", "export", "backup")
    await office.max.approve(next(it for it in await office.max.approvals() if it.input["to"] == "bob"))
    await runs[0].result()
    assert "stop the services" in await office.cli("audit", "restore", "backup", status=1)
    await office.rig.stop()
    assert "not empty" in await office.cli("audit", "restore", "backup", status=1)
    await wipe(office)

    await office.cli("audit", "restore", "backup")
    office.knows = knows
    await office.open()
    for approval in await office.max.approvals():
        await office.max.approve(approval)

    await office.rig.bare.sees("ledger._restore.hold", "waiter_added", 1 if knows else 2)
    await office.rig.bare.drained()
    listing, happened, the_rest = (
        shlex.split(it, comments=True)[1:] for it in examples("audit", "sh")[-1].splitlines()
    )
    if not knows:
        key = next(line.split()[0] for line in (await office.cli(*listing)).splitlines() if "bob" in line)
        await office.cli(*(key if word == "KEY" else word for word in happened))
    await runs[0].result()
    assert office.effects["paid carl 700"] == 0
    await office.cli(*the_rest)
    await runs[1].result()
    assert (await office.ana.conversation("clerk").run_turn("bob 500")).actions == []  # the check counts the 600
    assert (office.effects["paid bob 600"], office.effects["paid carl 700"], await office.faults()) == (1, 1, [])


async def test_a_restore_that_was_cut_off_blocks_the_services_and_resumes_with_anchors_still_true(
    office, tmp_path, monkeypatch
):
    await office.open()
    await office.payout("bob 5")
    await removal.prune(office.admin, datetime(2999, 1, 1, tzinfo=UTC), str(tmp_path / "archive"))
    await (await office.ana.start("file_away", "x" * 2**20)).result()
    await office.rig.stop()
    anchor = await anchors.make(await Live.of(office.admin.world), anchors.load_key(tmp_path / "key")[0])
    await office.cli("audit", "export", "backup")
    await wipe(office)
    await refused(restore(office.admin, Export(str(tmp_path / "archive"))), "invalid", "filtered")
    real = Admin.load

    async def load_half(self, records):
        await real(self, records[: len(records) // 2])
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Admin, "load", load_half)
        await restore(office.admin, Export(str(tmp_path / "backup")))
    await refused(office.rig.start("workflow"), "unavailable", "being restored")
    await refused(restore(office.admin, Export(str(FIXTURE))), "conflict", "not empty")

    await restore(office.admin, Export(str(tmp_path / "backup")))

    assert (await anchors.verify(await Live.of(office.admin.world), anchor, None)).faults == []
    await office.open()


async def test_an_older_copy_of_the_store_is_reported_against_an_anchor(cluster, tmp_path):
    await cluster.serve("recovering", ["workflow"])
    await cluster.client.start("payout", {"amount": 1})
    await cluster.kill("nats-server")
    shutil.copytree(tmp_path / "nats", tmp_path / "copy")
    await cluster.start_nats()
    await cluster.client.start("payout", {"amount": 2})
    env = {"PERDURE_NATS_URL": cluster.url}
    await perdure("audit", "anchor", "--key", "key", "-o", "anchor", env=env, cwd=tmp_path)
    await cluster.kill("workflow")
    await cluster.kill("nats-server")
    shutil.rmtree(tmp_path / "nats")
    shutil.move(tmp_path / "copy", tmp_path / "nats")
    await cluster.start_nats()

    assert (await perdure("audit", "verify", env=env)).status == 0
    finished = await perdure("audit", "verify", "--anchor", "anchor", env=env, cwd=tmp_path)
    assert finished.status == 1 and "the tail is missing" in finished.out


async def test_after_a_restore_an_action_waits_until_its_reconciler_can_answer(office):
    await office.open()
    run = await office.ana.start("payout", "bob 600")
    (approval,) = await until(office.max.approvals)
    await office.cli("audit", "export", "backup")
    await office.max.approve(approval)
    await run.result()
    await office.rig.stop()
    await wipe(office)
    await restore(office.admin, Export(str(office.folder / "backup")))
    await release(office.admin.world)
    office.knows = None
    await office.open()

    await office.max.approve(approval)
    await office.rig.bare.sees("agent.>", "action_waits", 3)
    office.knows = True

    assert (await run.result(), office.effects["paid bob 600"]) == ("Done.", 1)

"""The compose files: valid for Compose, confined, and runnable."""

import asyncio
import sys
from urllib.request import Request, urlopen

import httpx2
import pytest

from operations.conftest import resolved, variables
from perdure.audit.exports import Export
from perdure.operations.recover import recover
from perdure.operations.restore import restore
from perdure_shared.jetstream import streams
from perdure_shared.ports import Queue
from rig.messages_api import results, text, use
from rig.processes import ROOT, perdure
from rig.waiting import refused, until

REFUNDS = ROOT / "examples" / "refunds"
CLUSTER = ["-f", "compose.yaml", "-f", "deploy/compose.cluster.yaml"]


@pytest.mark.parametrize(("files", "count"), [([], 5), (CLUSTER, 7)])
async def test_compose_accepts_them_and_every_service_is_confined(composed, files, count, monkeypatch):
    await composed.secure()
    monkeypatch.setenv("PERDURE_APP", "/srv/mine")

    services = resolved(composed.folder, *files)

    assert len(services) == count and services["agent"]["build"]["additional_contexts"] == {"app": "/srv/mine"}
    for name, service in services.items():
        assert service["read_only"] and service["restart"] and service["healthcheck"]["test"]
        assert not service["user"].startswith(("0", "root")) and "container_name" not in service
        assert all(name in ("nats", "console") and port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    passwords = [it["environment"]["PERDURE_NATS_PASSWORD"] for name, it in services.items() if "nats" not in name]
    assert len(set(passwords)) == 4


async def test_passwords_are_made_once_and_kept_private_and_out_of_the_configuration(composed):
    secrets = composed.folder / "deploy" / "secrets"
    await composed.secure("--sender", "ana", "--sender", "max@shop.test")
    before = variables(secrets / "nats.env")
    (secrets / "ana.env").unlink()

    await composed.secure()

    after, config = variables(secrets / "nats.env"), (secrets / "auth.conf").read_text()
    del before["PASSWORD_ANA"], before["AUTH_DIGEST"], after["AUTH_DIGEST"]
    assert after == before and not any(it in config for it in before.values())
    assert '"ana"' not in config and "perdure.cmd.max%40shop%2Etest.>" in config
    assert all(path.stat().st_mode & 0o077 == 0 for path in (secrets, *secrets.glob("*.env")))
    assert "cannot be a sender" in (await perdure("secure", "--sender", "_notifier", cwd=composed.folder)).err


async def test_the_whole_refund_example_runs_under_them(composed, api):
    api.respond = lambda it: "Refunded." if results(it) else use("issue_refund", order_id="A-2", amount=250)
    await composed.secure(f"{REFUNDS}/app.py:app")
    composed.services = resolved(composed.folder, "-f", "compose.yaml", "-f", REFUNDS / "compose.extra.yaml")
    _, script, port, _ = composed.services["bank"]["entrypoint"]
    argv = [sys.executable, str(REFUNDS / script), str(composed.port("bank", port))]
    await (await composed.deployment.spawn("bank", argv, "bank ready")).wait_until_ready()
    assert await composed.is_healthy("bank") and composed.services.pop("bank")["read_only"]
    await composed.up(REFUNDS)
    assert all(await asyncio.gather(*map(composed.is_healthy, composed.services)))

    async def cli(user, *args):
        finished = await perdure(*args, env=composed.env_of(user), cwd=composed.folder)
        composed.output.append(finished.out + finished.err)
        return finished

    async def metrics(name):
        url = f"http://127.0.0.1:{composed.port(name, 8000)}/metrics"
        return await asyncio.to_thread(lambda: urlopen(Request(url, headers=bearer)).read().decode())

    bearer = {"Authorization": f"Bearer {(await perdure('token', 'ops', cwd=composed.folder)).out.strip()}"}

    at_first = await metrics("agent") + await metrics("workflow") + await metrics("notifier")
    for series in (
        'outcomes_total{kind="workflow",name="digest",outcome="errored"}',
        'outcomes_total{kind="channel",name="ops",outcome="delivery_failed"}',
        'model_failures_total{kind="agent",name="support"}',
        'takeovers_total{kind="agent",name="support"}',
        'doubts_total{kind="ledger",name="issue_refund"}',
        'tokens_total{kind="agent",model="claude-sonnet-5-6",name="support",type="input"}',
    ):
        assert f"perdure_{series} 0.0" in at_first

    async with composed.client("ana") as ana, composed.client("max") as max, composed.client("ops") as ops:
        stream = await ana.conversation("support", "c").run_turn("Refund A-2", "stream")
        (approval,) = await until(max.approvals)
        assert "perdure_approvals_waiting 1.0" in await metrics("console")
        console = f"http://127.0.0.1:{composed.port('console', 8000)}"
        async with httpx2.AsyncClient(base_url=console, trust_env=False, timeout=60) as browser:
            assert (await browser.get("/", headers={"Cookie": "perdure_session=of-another"})).status_code == 401
            await browser.get("/sign-in", params={"token": bearer["Authorization"].split()[1]})
            for path in (f"/approvals/{approval.id}", "/conversations/support/c", "/conversations/support/c/log"):
                assert "A-2" in (await browser.get(path)).text
        assert (await cli("max", "approve", approval.id)).out == "approved\n"
        assert "".join([it.text async for it in stream if it.type == "text"]) == "Refunded."
        trigger = Request(f"{console}/api/schedules/digest/trigger", b"", bearer)
        await asyncio.to_thread(lambda: urlopen(trigger).close())
        assert [it.name for it in await ops.schedules()] == ["digest"]
        await ana.conversation("support", "big").add_messages([{"role": "user", "content": "x" * 5_000_000}])
        await until(lambda: any("Refunds in the last day: 1" in line for line in composed.output))
        assert len((await ana.conversation("support", "big").history())[0].text) == 5_000_000

    verified, examined, typo = await asyncio.gather(
        cli("auditor", "audit", "verify"),
        cli("auditor", "doctor", "--monitor", f"http://127.0.0.1:{composed.port('nats', 8222)}"),
        cli("ana", "start", "digets"),
    )
    assert (verified.status, examined.status) == (0, 0) and "verified: " in verified.out and "MB of" in examined.out
    assert "no service has a workflow named 'digets'" in typo.err and "queued" not in typo.err
    assert 'perdure_outcomes_total{kind="ledger",name="issue_refund",outcome="settled"} 1.0' in await metrics("agent")
    assert 'perdure_queue_depth{queue="notifier",stream="PERDURE_LOG"}' in await metrics("notifier")
    said = "\n".join(composed.output) + (await cli("admin", "audit", "export", "-")).out
    assert "Violation" not in said and said.count("bank | paid") == 1
    assert not any(it in said for it in variables(composed.folder / "deploy" / "secrets" / "nats.env").values())


async def test_the_three_node_variant_replicates_and_outlives_a_server(composed, api):
    await composed.secure()
    composed.services = resolved(composed.folder, *CLUSTER)
    api.respond = lambda request: text({"title": "t", "summary": "s", "findings": ["f"]})
    await composed.up(ROOT / "examples" / "report")

    async with composed.client("local") as client, composed.admin() as admin:
        run = await client.start("report", {"topic": "outages"})
        (approval,) = await until(client.approvals)
        assert (await admin.log_info())["config"]["num_replicas"] == 3
        await next(
            it for it in composed.deployment.children if any("Name:     nats-3" in line for line in it.lines)
        ).stop(grace=5)
        await client.approve(approval)

        assert (await run.result())["title"] == "t"


async def test_a_pull_from_the_cluster_waits_for_messages_that_its_last_word_overtook(composed):
    await composed.secure()
    composed.services = resolved(composed.folder, *CLUSTER)
    await asyncio.gather(*(composed.start_nats(name) for name in composed.services if name.startswith("nats")))
    await (await composed.start("workflow", ROOT / "examples" / "report")).stop(grace=5)

    async with composed.admin() as admin:
        bus, subjects, taken = admin.world.bus, admin.world.subjects, []
        queue = Queue(subjects.stream("CMD"), "workflow_other", subjects.command("*", "workflow", "other", "*"))
        await bus.declare(queue)
        await asyncio.gather(*(bus.store(subjects.command("a", "workflow", "other", "start"), b"") for _ in range(250)))
        for _ in range(50):
            await bus.pull(queue, 5, taken.append)

    assert [it.count for it in taken] == [1] * 250


async def test_services_sweep_their_commands_and_senders_batch_theirs_with_what_they_are_allowed(
    composed, server_with_batches
):
    await composed.secure()
    _, service = await asyncio.gather(composed.start_nats(), composed.start("workflow", ROOT / "examples" / "report"))

    async with composed.client("local") as client, composed.admin() as admin:
        queued = [client._wire._bus.store("perdure.cmd.local.workflow.other.start", b"{}") for _ in range(50)]
        await asyncio.gather(*queued)
        await refused(client.get_run("report", "nobody").cancel(), "not_found")
        await (await client.start("report", {"topic": "disks"})).cancel()

        async def what_is_left():
            left = [it async for it in admin.queued("CMD")]
            return len(left) == 50 and left

        assert "Nats-Batch-Id" in (await until(what_is_left))[-1].headers
    examined = await perdure("doctor", env=composed.env_of("auditor"))
    assert "workflow 'other'; waiting for it: 50" in examined.out
    assert not [line for line in service.lines if "does not let" in line or "Violation" in line]


async def test_streams_that_begin_with_one_replica_in_a_cluster_can_all_be_given_three(composed):
    await composed.secure()
    composed.services = resolved(composed.folder, *CLUSTER)
    await asyncio.gather(*(composed.start_nats(name) for name in composed.services if name.startswith("nats")))
    await composed.start("workflow", ROOT / "examples" / "report", PERDURE_REPLICAS="1")

    async with composed.admin() as admin:
        names = streams.stream_names(admin.world.subjects)
        for name in names:
            await streams.update(admin.connection, name, {"num_replicas": 3})

        assert {(await streams.info_of(admin.connection, it))["config"]["num_replicas"] for it in names} == {3}


async def test_a_restore_and_a_recovery_from_the_host_make_the_streams_as_the_cluster_has_them(composed):
    await composed.secure()
    composed.services = resolved(composed.folder, *CLUSTER)
    await asyncio.gather(*(composed.start_nats(name) for name in composed.services if name.startswith("nats")))

    async with composed.admin() as admin:
        await restore(admin, Export(str(ROOT / "tests" / "fixtures" / "format-1.jsonl")))
        await admin.connection.api("STREAM.DELETE.PERDURE_WORK")
        await recover(admin)

        infos = [await streams.info_of(admin.connection, it) for it in streams.stream_names(admin.world.subjects)]
        assert {it["config"]["num_replicas"] for it in infos} == {3}

"""A NATS that others run: with limits on the account, behind a WebSocket, or with TLS from the first byte."""

import asyncio
import json
import re
import sys

import pytest

from perdure import Agent, App, Step, workflow
from perdure.local.deployment import LocalDeployment
from perdure.operations import doctor
from perdure.testing import ScriptedModel
from perdure_shared.errors import Refusal
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.limits import MIB
from perdure_shared.settings import Settings
from rig.certificates import write_certificate
from rig.ports import free_ports
from rig.processes import nats_server, needs_batches
from rig.services import Rig
from rig.waiting import reaches, refused, until

# Older servers lack some of these limits. The warning is aiohttp's, about how nats-py calls it.
pytestmark = [needs_batches, pytest.mark.filterwarnings("ignore:parameter 'timeout' of type 'float'")]


@workflow(agent="echo")
async def busy(step: Step, text: str) -> str:
    for number in range(20):  # enough commits to be read with a consumer
        await step.do("count", int, number)
    await step.sleep("nap", 0.01)
    return await step.prompt("ask", text) + await step.wait_for_signal("go")


APP = App(agents=[Agent("echo", model=ScriptedModel(["Echo"]))], workflows=[busy])


@pytest.fixture
async def server(tmp_path):
    deployment, (port,) = LocalDeployment(tmp_path / "nats", {}), free_ports(1)

    async def start(config):
        start.child = await deployment.start_nats(nats_server(), port, config)
        return deployment.url

    try:
        yield start
    finally:
        await deployment.stop(grace=0)


def limited(account="", server=""):
    jetstream = f"jetstream {{max_file: 1GB, max_mem: 0, {account}}}"
    return f"jetstream {{limits {{{server}}}}}\naccounts {{A {{users: [{{user: a}}], {jetstream}}}}}\nno_auth_user: a"


async def runs_to_its_end(rig, meanwhile=None, text="Hi"):
    runs = await asyncio.gather(*(rig.client.start(busy, it) for it in [text, *["Hi"] * 11]))
    await reaches(runs[0], "waiting")
    await (meanwhile() if meanwhile else rig.deploy(app=APP))
    await asyncio.gather(*(run.signal("go", "!") for run in runs))
    assert await asyncio.gather(*(run.result() for run in runs)) == ["Echo!"] * 12


@pytest.mark.parametrize(
    "config",
    [
        limited("max_bytes_required: true, disk_max_stream_bytes: 300MB"),
        limited(server="max_request_batch: 5"),
        limited(server="duplicate_window: 5s"),
        limited("max_ack_pending: 20", "max_ack_pending: 30"),
    ],
    ids=["sizes", "batch", "window", "unacknowledged"],
)
async def test_it_adapts_to_an_accounts_limits(server, config):
    async with Rig(await server(config), "perdure") as rig:
        await rig.serve(app=APP, lease=2)

        await runs_to_its_end(rig)


async def test_large_values_pass_a_server_with_the_default_max_payload(server):
    async with Rig(await server("max_payload: 1MB"), "perdure") as rig:
        await rig.serve(app=APP, lease=2)

        await runs_to_its_end(rig, text="x" * 3 * MIB)

        assert rig.bare.nats.max_payload == MIB


async def test_streams_that_must_have_a_size_share_what_the_account_has_or_what_is_given(server):
    url = await server(limited("max_bytes_required: true"))
    async with Rig(url, "one") as one, Rig(url, "two") as two:
        await one.world(storage_bytes=200 * MIB)
        await refused(two.world(), "unavailable", "lower PERDURE_STORAGE_BYTES")

        sizes = [(await it.bare.js.stream_info(it.bare.stream("LOG"))).config.max_bytes for it in (one, two)]
        assert sizes == [90 * MIB, 1024 * MIB * 45 // 100]


async def test_a_log_that_has_all_the_consumers_it_may_have_is_read_without_one(server):
    async with Rig(await server(limited("max_consumers: 20")), "perdure") as rig:
        await rig.serve(app=APP, lease=2)
        for number in range(19):
            await rig.bare.js.add_consumer("PERDURE_LOG", durable_name=f"other_{number}")

        await runs_to_its_end(rig)


@pytest.mark.parametrize(
    ("config", "settings", "need"),
    [
        (limited("max_streams: 3"), {}, "seven streams"),
        (limited("max_consumers: 2"), {}, "one consumer for each"),
        (limited(), {"replicas": 3}, "PERDURE_REPLICAS=1"),
        ("accounts {A {users: [{user: a}]}, B {jetstream: enabled}}\nno_auth_user: a", {}, "enable JetStream"),
    ],
    ids=["streams", "consumers", "replicas", "disabled"],
)
async def test_what_it_cannot_do_without_is_said_at_once_however_long_it_would_wait(server, config, settings, need):
    rig = Rig(await server(config), "perdure")

    await refused(rig.serve(app=APP, services=["notifier"], nats_wait="1h", **settings), "unavailable", need)


async def test_a_service_that_waits_for_nats_says_so(caplog):
    (port,) = free_ports(1)
    opening = asyncio.create_task(
        Connection(Settings(nats_url=f"nats://127.0.0.1:{port}", nats_wait="1h"), "_a").open(60)
    )

    await until(lambda: "still trying: cannot reach NATS" in caplog.text)
    opening.cancel()


async def test_services_and_clients_work_over_a_websocket_and_through_a_restart(server, monkeypatch):
    (port,) = free_ports(1)
    config = f'websocket {{listen: "127.0.0.1:{port}", no_tls: true}}'
    async with Rig(await server(config), "perdure") as rig:
        rig.url = f"ws://127.0.0.1:{port}"
        rig.client = await rig.client_of("ana")
        await rig.serve(app=APP, nats_url=rig.url, lease=2)

        async def restart():
            await server.child.stop(grace=0)
            await server(config)

        await runs_to_its_end(rig, restart, text="x" * 9 * MIB)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(Refusal, match="its websocket extra"):
        Connection(Settings(nats_url=rig.url), "ana")


@pytest.mark.parametrize("scheme", ["tls", "wss"])
async def test_tls_from_the_first_byte(server, tmp_path, monkeypatch, scheme):
    write_certificate(tmp_path)
    (port,), files = free_ports(1), f'cert_file: "{tmp_path}/cert", key_file: "{tmp_path}/key"'
    url = await server(
        f'tls {{{files}, handshake_first: true}}\nwebsocket {{listen: "127.0.0.1:{port}", tls {{{files}}}}}'
    )
    rig = Rig(url.replace("nats", "tls") if scheme == "tls" else f"wss://127.0.0.1:{port}", "perdure")
    monkeypatch.setenv("PERDURE_NATS_TLS_CA", f"{tmp_path}/cert")
    if scheme == "tls":
        await refused(rig.client_of("ana"), "unavailable", "PERDURE_NATS_TLS_FIRST")
        monkeypatch.setenv("PERDURE_NATS_TLS_FIRST", "true")
    try:
        rig.client = await rig.client_of("ana")
        await rig.serve(app=APP, lease=2)

        await runs_to_its_end(rig)
    finally:
        await rig.stop()
        await rig._stack.aclose()


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ({"max_age": 3600 * 10**9}, "max_age"),
        ({"discard": "old"}, "discard: old"),
        ({"persist_mode": "async"}, "persist_mode: async"),
        ({"storage": "memory"}, "in memory"),
        ({"max_msgs_per_subject": 100}, "max_msgs_per_subject"),
        ({"retention": "interest"}, "retention: interest"),
    ],
)
async def test_doctor_finds_a_log_that_was_made_by_hand_to_lose_things(server, setting, says):
    url = await server('http: "127.0.0.1:-1"\njetstream {sync_interval: always}')
    monitor = re.search(r"http monitor on (\S+)", "\n".join(server.child.lines))[1]
    async with Rig(url, "perdure") as rig, Admin.connect(Settings(**rig.settings)) as admin:
        config = {"name": "PERDURE_LOG", "subjects": ["perdure.log.>"], "discard": "new"} | setting
        await rig.bare.nats.request("$JS.API.STREAM.CREATE.PERDURE_LOG", json.dumps(config).encode(), 30)
        await rig.world()

        findings = await doctor.examine(admin, f"http://{monitor}")

    (found,) = [it for it in findings if it.level == "problem" and it.check in ("sync", "streams")]
    assert says in found.message and found.remedy
    assert [it.level for it in findings if it.check == "sync"] == ["problem" if found.check == "sync" else "ok"]

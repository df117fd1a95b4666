"""What the generated permissions keep a sender from doing, and the ways to log in."""

import asyncio
import base64
import json
import os
import time

import nats
import nkeys
import pytest

from perdure import App, Client, Step, workflow
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure.hosting.serving import build_service
from perdure.local.deployment import LocalDeployment
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from rig.certificates import write_certificate
from rig.processes import nats_server
from rig.waiting import reaches, refused, until


@workflow
async def waiting(step: Step) -> str:
    return await step.wait_for_signal("go")


def serving(settings, name="workflow"):
    app = App(workflows=[waiting], scopes={})
    return Host(name, settings, lambda world: build_service(name, app, world), lambda: None).running()


@pytest.fixture
async def secured(composed):
    """Bob has a run that waits, and Ana a bare connection."""
    await composed.secure("--sender", "ana", "--sender", "bob")
    await composed.start_nats()
    connections, composed.violations = [], []

    async def note(error):
        composed.violations.append(str(error))

    async def connect(user):
        password = composed.env_of(user)["PERDURE_NATS_PASSWORD"]
        options = {"user": user, "password": password, "inbox_prefix": f"perdure.reply.{user}", "error_cb": note}
        connections.append(await nats.connect(composed.url, **options))
        return connections[-1]

    async with (
        serving(composed.settings_of("_workflow")),
        composed.client("bob") as composed.bob,
        composed.admin() as composed.operator,
    ):
        composed.connect, composed.run = connect, await composed.bob.start(waiting, id="bobs")
        await reaches(composed.run, "waiting")
        yield composed
        for connection in connections:
            await connection.close()


async def assert_unharmed(secured):
    await secured.run.signal("go", "fine")
    assert await secured.run.result() == "fine"
    findings = await Verifier(await Live.of(secured.operator.world)).run()
    assert (findings.faults, findings.strays) == ([], [])


@pytest.mark.parametrize(
    ("user", "publishes", "subscribes"),
    [
        (
            "ana",
            "cmd.bob.workflow.waiting.cancel cmd._notifier.workflow.waiting.cancel query.bob.workflow.waiting.status "
            "log.workflow.waiting.bobs work.workflow.waiting reply.bob.x audit.STREAM.MSG.GET.PERDURE_LOG "
            "$JS.API.STREAM.MSG.GET.PERDURE_LOG $JS.API.STREAM.PURGE.PERDURE_LOG",
            "log.> reply.bob.> reply._workflow.> reply.*.> cmd.> query.>",
        ),
        (
            "auditor",
            "cmd.auditor.workflow.waiting.start log.workflow.waiting.bobs $JS.API.STREAM.PURGE.PERDURE_LOG",
            "reply.bob.>",
        ),
        (
            "_agent",
            "log.workflow.waiting.bobs cmd._notifier.workflow.waiting.cancel $JS.API.STREAM.DELETE.PERDURE_LOG "
            "$JS.API.CONSUMER.MSG.NEXT.PERDURE_LOG.notifier",
            "reply.bob.> query.*.workflow.>",
        ),
        ("_console", "log.agent.a.b $O.PERDURE_PAYLOADS.M.x $JS.API.STREAM.PURGE.PERDURE_LOG", "cmd.>"),
    ],
    ids=["sender", "auditor", "agent", "console"],
)
async def test_nobody_can_reach_past_their_own_subjects(secured, user, publishes, subscribes):
    connection = await secured.connect(user)

    for subject in publishes.split():
        await connection.publish(subject if subject[0] == "$" else f"perdure.{subject}", b'{"id": "bobs"}')
    for subject in subscribes.split():
        await connection.subscribe(f"perdure.{subject}")

    await until(lambda: len(secured.violations) == len(f"{publishes} {subscribes}".split()))
    await assert_unharmed(secured)


async def test_a_client_with_anothers_name_or_a_wrong_password_is_told_at_once(secured):
    async with secured.client("ana", sender="bob") as impostor:
        await refused(impostor.get_run(waiting, "bobs").cancel(), "forbidden", "does not let this user")
        await refused(impostor.get_run(waiting, "bobs").status(), "forbidden")

    error = await refused(
        Client(secured.url.replace("//", "//ana:hunter2@")).__aenter__(), "unavailable", "credentials"
    )
    assert "hunter2" not in str(error)


async def test_the_reset_that_follows_a_wrong_password_does_not_hide_it(secured, monkeypatch):
    async def reset(_writer):
        raise ConnectionResetError("Connection reset by peer")

    with monkeypatch.context() as patch:
        patch.setattr(asyncio.StreamWriter, "wait_closed", reset)
        await refused(Client(secured.url.replace("//", "//ana:wrong@")).__aenter__(), "unavailable", "credentials")


async def test_no_reply_subject_message_id_or_header_does_harm(secured):
    ana, auditor = await secured.connect("ana"), await secured.connect("auditor")
    api = [f"$JS.API.STREAM.{it}.PERDURE_LOG" for it in ("PURGE", "MSG.DELETE")]
    ours = [
        f"perdure.{it}"
        for it in (
            "log.workflow.waiting.bobs",
            "cmd._notifier.workflow.waiting.cancel",
            "cmd.bob.workflow.waiting.cancel",
            "work.workflow.waiting",
            "audit.STREAM.PURGE.PERDURE_LOG",
        )
    ]
    end = await secured.operator.log.end()
    headers = [
        {"Nats-Msg-Id": f"perdure.log.workflow.waiting.bobs:{end}"},
        {"Nats-Rollup": "all"},
        {"Perdure-Payload": "workflow.waiting.bobs/0", "Perdure-Version": "3"},
        {"traceparent": "x" * 5_000},
    ]

    for reply in (*api, *ours):
        await ana.publish("perdure.cmd.ana.workflow.waiting.cancel", b'{"id": "bobs"}', reply)
        await ana.publish("perdure.query.ana.workflow.waiting.describe", b"{}", reply)
        await auditor.publish("perdure.audit.STREAM.MSG.GET.PERDURE_LOG", b'{"seq": 1}', reply)
    for header in headers:
        await ana.publish("perdure.cmd.ana.workflow.waiting.cancel", b'{"id": "bobs"}', headers=header)
    await auditor.request("perdure.audit.INFO", b"", 30)
    await ana.request("perdure.query.ana.workflow.waiting.describe", b"{}", 30)

    async def drained():
        return not [it async for it in secured.operator.queued("CMD")]

    await until(drained)
    await assert_unharmed(secured)


async def test_a_piece_of_an_answer_is_never_taken_for_a_command(rig):
    run = await (await rig.serve(waiting)).start(waiting, id="r")

    await rig.bare.js.publish(
        f"{rig.namespace}.cmd._notifier.workflow.waiting.cancel", b'{"id":"r"}', headers={"Perdure-Part": "2/3"}
    )

    await rig.bare.drained()
    assert (await run.status()).status == "waiting"


def new_key(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    return nkeys.from_seed(seed), seed.decode()


async def test_a_sender_can_log_in_by_nkey(composed, monkeypatch):
    key, seed = new_key(nkeys.PREFIX_BYTE_USER)
    await composed.secure("--sender", f"ana={key.public_key.decode()}")
    await composed.start_nats()
    (composed.folder / "seed").write_bytes(f"{seed}\r\n".encode("utf-8-sig"))

    async with serving(composed.settings_of("_workflow")):
        monkeypatch.setenv("PERDURE_NATS_NKEY", str(composed.folder / "seed"))
        async with Client(composed.url, sender="ana") as ana:
            assert (await (await ana.start(waiting)).status()).owner == "ana"


def jwt(issuer, subject, type, **more):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {
        "jti": "x",
        "iat": int(time.time()) - 60,
        "iss": issuer.public_key.decode(),
        "sub": subject.public_key.decode(),
    }
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": {"type": type, "version": 2, **more}}
    signed = b".".join(encoded(json.dumps(it).encode()) for it in parts)
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


async def test_services_and_clients_log_in_by_a_creds_file_over_mutual_tls(tmp_path, monkeypatch, nats_url):
    (operator, _), (account, _), (system, _), (user, seed) = map(
        new_key, (nkeys.PREFIX_BYTE_OPERATOR, *[nkeys.PREFIX_BYTE_ACCOUNT] * 2, nkeys.PREFIX_BYTE_USER)
    )
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = unlimited | dict.fromkeys(("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        account.public_key.decode(): jwt(operator, account, "account", limits=limits),
        system.public_key.decode(): jwt(operator, system, "account"),
    }
    (tmp_path / "operator").write_text(jwt(operator, operator, "operator"))
    (tmp_path / "creds").write_text(
        f"-----BEGIN NATS USER JWT-----\r\n{jwt(account, user, 'user', **unlimited)}\r\n\r\n{seed}\r\n"
    )
    write_certificate(tmp_path)
    tls = {
        "cert_file": f"{tmp_path}/cert",
        "key_file": f"{tmp_path}/key",
        "ca_file": f"{tmp_path}/cert",
        "verify": True,
    }
    config = {
        "operator": f"{tmp_path}/operator",
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": accounts,
        "tls": tls,
    }
    deployment = LocalDeployment(tmp_path / "nats", {})
    try:
        await deployment.start_nats(
            nats_server(), config="\n".join(f"{name}: {json.dumps(it)}" for name, it in config.items())
        )
        monkeypatch.setenv("PERDURE_NATS_CREDS", f"{tmp_path}/creds")
        monkeypatch.setenv("PERDURE_NATS_WAIT", "1")
        await refused(Client(deployment.url).__aenter__(), "unavailable", "certificate")
        for name, file in (("CA", "cert"), ("CERT", "cert"), ("KEY", "key")):
            monkeypatch.setenv(f"PERDURE_NATS_TLS_{name}", f"{tmp_path}/{file}")
        await refused(Client(nats_url).__aenter__(), "unavailable", "secure connection")  # never in the clear instead
        monkeypatch.setenv("PERDURE_NATS_WAIT", "30")

        async with serving(Settings(nats_url=deployment.url)), Client(deployment.url) as client:
            run = await client.start(waiting)
            await run.signal("go", "in")
            assert await run.result() == "in"
    finally:
        await deployment.stop(grace=0)

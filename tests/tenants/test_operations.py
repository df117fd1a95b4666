"""Tenants on a real server: turning them on, the command line and the audit."""

import csv
import json

import pytest

from perdure.operations.adoption import adopt
from perdure.operations.recover import recover
from perdure.operations.removal import erase, erase_by_metadata
from perdure_shared.domain.address import Address
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.processes import ROOT, perdure
from rig.waiting import reaches, refused, until
from tenants.office import Claim, Office

SERVICES = ("agent", "workflow", "notifier", "console")


@pytest.fixture
def cli(rig):
    async def cli(*args, sender="ops", status=0):
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace, "PERDURE_SENDER": sender}
        done = await perdure(*args, env=env, cwd=ROOT / "tests")
        assert done.status == status, done
        return done.out + done.err

    return cli


async def pay(rig, sender, claim, amount=10, fund="main", **options):
    client = await rig.client_of(sender)
    run = await client.start("claim", Claim(id=claim, amount=amount, fund=fund), **options)
    return await run.result()


async def test_turning_tenants_on_frees_no_key_and_strands_no_run(rig, cli):
    office = Office()
    await rig.serve(app=office.app(tenant=None), services=SERVICES)
    await pay(rig, "acme:ana", "C-1", 50, id="old")
    await pay(rig, "ops", "by staff")
    await pay(rig, "acme:ana", "erased", fund="other", id="erased")
    waiting = await (await rig.client_of("acme:ana")).start("outer")
    await reaches(waiting, "waiting")
    async with Admin.connect(Settings(**rig.settings, sender="globex:ops")) as admin:
        await erase(admin, Address("workflow", "claim", "erased"), "asked to")
        await refused(adopt(admin, office.app(), acting=True), "conflict", "stop the services")
        await refused(adopt(admin, office.app(), acting=False), "conflict", "have not ended: .*'outer'")
    await waiting.cancel()
    await rig.bare.drained()
    await rig.stop()

    for service in SERVICES:
        await refused(rig.serve(app=office.app(), services=[service]), "conflict", "adopt-tenants")
    assert "Add --yes" in await cli("adopt-tenants", "tenants.served:app")
    assert "acme:ana" in await cli("adopt-tenants", "tenants.served:app", "--yes")
    for service in SERVICES:
        await refused(rig.serve(app=office.app(tenant=None), services=[service]), "conflict", "has no tenant=")
    await rig.serve(app=office.app(), services=SERVICES)

    assert await pay(rig, "acme:ana", "C-1", 50) == "receipt 1"
    await refused(pay(rig, "acme:ana", "C-1", 50, id="old"), "conflict", "stays taken")
    await refused(pay(rig, "acme:ana", "erased", fund="other"), "conflict", "before the App had tenants")
    await refused((await rig.client_of("ops")).get_run("claim", "old").restart(), "conflict", "can only be read")
    assert (await (await rig.client_of("ops")).get_run("claim", "old").status()).output == "receipt 1"
    assert len(office.payments) == 3
    replayed = await cli("audit", "replay", "--app", "tenants.served:app", "--tenant", "acme", "--json")
    assert json.loads(replayed)["runs"] == 5, "three from before tenants, and two since"
    assert "verified" in await cli("audit", "verify")


async def test_an_old_key_counts_for_its_own_tenant_and_staffs_for_all(rig):
    office = Office()
    await rig.serve(app=office.app(tenant=None), services=["workflow"])
    await pay(rig, "acme:ana", "C-1", 50, id="old")
    await pay(rig, "ops", "by staff")
    await rig.stop()
    async with Admin.connect(Settings(**rig.settings)) as admin:
        assert await adopt(admin, office.app(), acting=True) == {"acme:ana": "acme", "ops": None}
    await rig.serve(app=office.app(), services=["workflow"])

    assert await pay(rig, "globex:ana", "C-1", 50, id="old") == "receipt 3"
    await refused(pay(rig, "globex:ana", "by staff"), "conflict", "before the App had tenants")
    await refused(pay(rig, "acme:ana", "C-2", 50), "refused", "used up")
    assert await pay(rig, "acme:ana", "C-2", 40) == "receipt 4"


async def test_a_tenants_erasure_takes_its_old_runs_and_holds_up_no_other(rig):
    office, ana = Office(), await rig.client_of("acme:ana")
    await rig.serve(app=office.app(tenant=None))
    await pay(rig, "acme:ana", "C-1", id="old")
    await ana.conversation("helper", "c").run_turn("Hi", idempotency_key="mail-1")
    await rig.bare.drained()
    await rig.stop()
    async with Admin.connect(Settings(**rig.settings)) as admin:
        await adopt(admin, office.app(), acting=True)
        await rig.serve(app=office.app())
        await refused(
            ana.conversation("helper", "c").run_turn("Hi", idempotency_key="mail-1"), "conflict", "not run again"
        )
        receipt = await pay(rig, "globex:ana", "C-1", id="old")

        erased = await erase_by_metadata(admin, {}, "they left", tenant="acme")

    assert {"workflow.claim.old", "agent.helper.c"} <= erased.outcomes.keys()
    assert await pay(rig, "globex:ana", "C-1", id="old") == receipt
    assert await pay(rig, "initech:ana", "C-1") != receipt


async def test_a_replica_without_tenants_stops_taking_commands_once_an_empty_log_has_got_them(rig):
    office = Office()
    await rig.serve(app=office.app(tenant=None), services=["workflow", "console"])
    await rig.serve(app=office.app(), services=["agent"])
    await rig.bare.post("workflow.claim.start", {"id": "r", "input": {"id": "C-1"}}, "acme%3Aana")

    async def has_come_again():
        return (await rig.bare.js.consumer_info(rig.bare.stream("CMD"), "workflow_claim")).num_redelivered

    await until(has_come_again)
    await refused(rig.client.runs(), "conflict", "has no tenant=")
    await rig.stop("workflow")
    await rig.start("workflow")
    await rig.bare.sees("workflow.claim.acme:r", "completed")
    assert [it[0] for it in office.payments] == ["acme"]


async def test_the_command_line_and_the_audit_keep_to_the_tenant_that_is_named(rig, cli, tmp_path):
    office = Office()
    await rig.serve(app=office.app(), services=SERVICES)
    for tenant in ("acme", "globex"):
        await pay(rig, f"{tenant}:ana", f"of {tenant}", id="r", metadata={"customer": 7})

    assert ["acme", "claim", "r"] in [line.split()[:3] for line in (await cli("runs")).splitlines()]
    assert "globex" not in await cli("runs", sender="acme:ops") + await cli("show", "claim", "r", "--tenant", "acme")
    await cli("audit", "export", str(tmp_path / "acme.jsonl"), "--tenant", "acme")
    assert "of acme" in (exported := (tmp_path / "acme.jsonl").read_text()) and "globex" not in exported
    assert "verified" in await cli("audit", "verify", str(tmp_path / "acme.jsonl"))
    report = await cli("audit", "report", "--format", "csv", "--tenant", "globex")
    assert [(it["run"], it["tenant"]) for it in csv.DictReader(report.splitlines())] == [("r", "globex")]

    unnamed = json.loads(await cli("audit", "erase", "--metadata", "customer=7", "--json"))
    assert not unnamed["outcomes"] and len(unnamed["kept"]) == 2
    assert "name the tenant" in await cli("show", "claim", "r", status=1)
    assert "such as --tenant 'acme'" in await cli("audit", "erase", "--run", "claim/r", status=1)
    pruned = json.loads(await cli("audit", "prune", "--before", "0s", "--tenant", "acme", "--json"))
    assert list(pruned["outcomes"]) == ["workflow.claim.acme:r"]
    await cli("audit", "erase", "--tenant", "acme", "--reason", "they left", "--yes")
    stored = json.dumps(await rig.bare.commits())
    assert "of globex" in stored and "of acme" not in stored
    assert [it.tenant for it in await (await rig.client_of("ops")).runs()] == ["globex"]

    of_no_tenant = await (await rig.client_of("ops")).start(
        "claim", Claim(id="of nobody", amount=10, fund="main"), id="r"
    )
    await of_no_tenant.cancel()
    await rig.bare.drained()
    by_id = json.loads(await cli("audit", "erase", "--run", "claim/r", "--json"))
    assert "erase with --tenant 'globex'" in by_id["kept"]["workflow.claim.globex:r"]


async def test_recover_finds_a_tenants_timers_and_work(rig):
    await rig.serve(app=Office().app())
    await (await rig.client_of("acme:ana")).start("inner", id="r")
    await rig.bare.sees("workflow.inner.acme:r", "timer_set")
    await rig.bare.drained()

    async with Admin.connect(Settings(**rig.settings)) as admin:
        assert (await recover(admin)).timers == 0
        await rig.bare.js.purge_stream(rig.bare.stream("TIMERS"))
        assert (await recover(admin)).timers == 1

"""`step.act` on a real server: NATS permissions, a restore, the report, the command line and the console."""

import json
import re
from contextlib import AsyncExitStack

import pytest

from apps.shop import Shop
from audit.conftest import Office as Audited
from audit.test_recovery import wipe
from console.conftest import Console
from operations.conftest import composed  # noqa: F401
from perdure import Agent, App, Step, action, workflow
from perdure.hosting.serving import build_service
from perdure.testing import ScriptedModel
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from rig.waiting import reaches, refused, until

SCOPES = {"max": {"perdure:approve"}, "ops": {"perdure:operate"}}


def payouts(paid, *, listed=True, **options):
    @action(**options)
    def pay(to: str) -> str:
        paid.append(to)
        if to == "unsure":
            raise ConnectionResetError
        return f"paid {to}"

    @workflow
    async def payout(step: Step, to: str) -> str:
        return await step.act("pay", pay, to)

    if listed:
        return App(workflows=[payout], actions=[pay], scopes=SCOPES)
    return App(workflows=[payout], agents=[Agent("clerk", model=ScriptedModel([]), tools=[pay])], scopes=SCOPES)


async def secure(deployment, *, as_in_0_1):
    await deployment.secure("--sender", "ana")
    if as_in_0_1:
        path = deployment.folder / "deploy" / "secrets" / "auth.conf"
        older, count = re.subn(r'("_workflow".*), "perdure\.log\.ledger\.>"', r"\1", path.read_text())
        assert count == 1
        path.write_text(older)
    return await deployment.start_nats()


def serving(deployment, app):
    settings = deployment.settings_of("_workflow")
    return Host("workflow", settings, lambda world: build_service("workflow", app, world), lambda: None).running()


async def test_a_secured_workflow_service_may_write_to_the_ledger(composed):  # noqa: F811
    await secure(composed, as_in_0_1=False)

    async with serving(composed, payouts([], lock=lambda it: it.to)), composed.client("ana") as ana:
        assert await (await ana.start("payout", "bob")).result() == "paid bob"


async def test_with_the_permissions_of_0_1_an_app_that_lists_actions_says_what_to_run(composed):  # noqa: F811
    await secure(composed, as_in_0_1=True)

    await refused(serving(composed, payouts([])).__aenter__(), "forbidden", "run `perdure secure APP` again")


async def test_with_the_permissions_of_0_1_any_other_app_starts_and_an_act_stalls_until_they_are_renewed(
    composed,  # noqa: F811
    caplog,
):
    server, paid = await secure(composed, as_in_0_1=True), []
    async with serving(composed, payouts(paid, listed=False)), composed.client("ana") as ana:
        await reaches(run := await ana.start("payout", "bob", id="r"), "stalled")

        assert "perdure secure" in (await run.status()).error.message
        assert "perdure secure" in caplog.text and not paid
    await server.stop(grace=5)
    await secure(composed, as_in_0_1=False)

    async with serving(composed, payouts(paid, listed=False)), composed.client("ana") as ana:
        await (run := ana.get_run("payout", "r")).resume()
        assert await run.result() == "paid bob"


@pytest.fixture
async def audited(rig, tmp_path):
    async with Admin.connect(Settings(**rig.settings, sender="ops")) as admin:
        office = Audited(rig, admin, tmp_path)
        office.paid = []
        office.app = lambda: payouts(office.paid, approval=lambda it: it.to != "unsure")
        await office.open()
        yield office


async def test_after_a_restore_it_is_on_hold_and_an_operator_records_what_was_paid(audited):
    bob, carl = [await audited.ana.start("payout", to) for to in ("bob", "carl")]
    await audited.rig.bare.sees("workflow.>", "approval_requested", 2)
    await audited.cli("audit", "export", "backup")
    await audited.max.approve((await bob.status()).approvals[0])
    await bob.result()
    await audited.rig.stop()
    await wipe(audited)
    await audited.cli("audit", "restore", "backup")
    await audited.open()
    for run in (bob, carl):
        await audited.max.approve((await run.status()).approvals[0])
    await audited.rig.bare.sees("ledger._restore.hold", "waiter_added", 2)
    await audited.rig.bare.drained()

    key = next(line.split()[0] for line in (await audited.cli("audit", "release")).splitlines() if "bob" in line)
    await audited.cli("audit", "release", "--happened", key, "--result", '"paid before"')
    assert await bob.result() == "paid before" and audited.paid == ["bob"]
    await audited.cli("audit", "release", "--yes")
    assert await carl.result() == "paid carl"
    assert await audited.faults() == []


async def test_the_command_line_settles_it_the_report_has_it_and_an_erasure_reaches_the_ledger(audited):
    run = await audited.ana.start("payout", "unsure", id="r")
    (doubt,) = await until(audited.ops.in_doubt)

    assert f"perdure settle {doubt.id}" in await audited.cli("show", "payout", "r")
    await audited.cli("settle", doubt.id, "--happened", "--result", '"by hand"')
    assert await run.result() == "by hand"
    await audited.rig.bare.drained()
    (row,) = json.loads(await audited.cli("audit", "report", "--format", "json"))["actions"]
    assert [row[it] for it in ("workflow", "run", "action", "outcome")] == ["payout", "r", "pay", "settled"]
    assert row["requester"] == (await run.status()).owner
    await audited.cli("audit", "erase", "--run", "payout/r", "--reason", "asked", "--yes")
    assert "unsure" not in json.dumps(await audited.rig.bare.commits(">"))
    assert await audited.faults() == []


async def test_the_console_shows_it_in_the_inbox_and_the_timeline(rig, tmp_path):
    async with AsyncExitStack() as stack:
        console = Console(rig, stack, tmp_path, Shop())
        console.shop.app = lambda: payouts([], approval=True)
        await console.start()
        max, ops = console.http("max"), console.http("ops")
        run = await rig.client.start("payout", "unsure", id="r")

        async def inbox(person, part):
            return (await person.get("/api/inbox")).json()[part]["items"]

        (approval,) = await until(lambda: inbox(max, "approvals"))
        assert (await max.post(f"/api/approvals/{approval['id']}/approve", json={})).status_code == 200
        (doubt,) = await until(lambda: inbox(ops, "doubts"))
        assert "Did pay take effect?" in (await ops.get("/")).text
        assert ">Settle it</a>" in (await ops.get("/runs/payout/r")).text
        await ops.post(f"/api/doubts/{doubt['id']}/settle", json={"happened": True, "result": "by hand"})

        assert await run.result() == "by hand"
        page = (await ops.get("/runs/payout/r")).text
        assert all(it in page for it in ("input of pay", "approved by max", "in doubt", "by hand"))


async def test_a_run_that_lost_its_tail_finds_in_the_ledger_that_it_has_paid(audited):
    audited.app = lambda: payouts(audited.paid, approval=True, lock=lambda it: it.to)
    await audited.rig.stop()
    await audited.open()
    run, bare = await audited.ana.start("payout", "bob", id="r"), audited.rig.bare
    await audited.max.approve((await until(audited.max.approvals))[0])
    await run.result()
    await bare.drained()
    await audited.rig.stop()
    log, subject = f"{bare.namespace.upper()}_LOG", f"{bare.namespace}.log.workflow.payout.r"
    while b"action_requested" not in (last := await bare.js.get_last_msg(log, subject)).data:
        await bare.js.delete_msg(log, last.seq)
    await bare.js.update_stream((await bare.js.stream_info(log)).config, duplicate_window=0.1)  # or it remembers them

    await audited.cli("recover")
    await audited.open()

    assert await audited.ana.get_run("payout", "r").result() == "paid bob"
    assert audited.paid == ["bob"]

"""Today's code verifies, replays, restores and finishes what release 0.1 wrote."""

import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from perdure import Client, RunFailed
from release.v0_1 import fixture_app
from release.v0_1.fixture_app import journal
from rig.processes import perdure
from rig.waiting import reaches, refused, until

FIXTURE = Path(__file__).with_name("fixture")
LOG = str(FIXTURE / "log.jsonl.gz")
APP = Path(fixture_app.__file__).with_suffix("")
ANCHORS = ["anchor-before-the-prune.json", "anchor.json"]
PUBLIC_KEY = "EdSPTWjqLhQJ9n+9R3dQR0nd8Gy0P2+MPo0E5b9eXnU="

CHORES = {
    "prompt": "12.50",
    "signal": "going",
    "unread": ["first", "second", "third"],
    "paused": "sent during the pause",
    "restarted": "going",
    "sleep": None,
    "deadline": "timed out",
    "retry": 2,
    "running": 2,
    "approval": "max",
    "child": "going",
    "reports": "reported",
}
PAYOUTS = {
    "approval": "receipt for carl 500",
    "doubt": "seen at the bank",
    "same key": "seen at the bank",
    "lock": "receipt for dora 20",
    "cut off": "found at the bank",
}


async def succeeds(*args, env=None):
    finished = await perdure(*args, env=env)
    assert finished.status == 0, finished
    return finished.out


def test_the_fixture_is_as_the_release_wrote_it():
    content = b"".join(path.read_bytes() for path in sorted(FIXTURE.glob("[!.]*")))

    assert hashlib.sha256(content).hexdigest() == "eb0c359a5ee59e8e2923d3027155e1f449fbb04ee58ef290ae9453ee06e8e6eb"


@pytest.mark.parametrize("anchor", ANCHORS)
async def test_it_verifies_against_the_releases_anchor(anchor):
    out = await succeeds("audit", "verify", LOG, "--anchor", FIXTURE / anchor, "--public-key", PUBLIC_KEY, "--json")

    assert (json.loads(out)["faults"], json.loads(out)["commits"]) == ([], 202)


async def test_its_runs_replay_without_divergence():
    out = await succeeds("audit", "replay", LOG, "--app", f"{APP}.py:app", "--json")

    assert (json.loads(out)["divergences"], json.loads(out)["runs"]) == ([], 25)


class Restored:
    """Today's services on the restored log, in a world that remembers the release's effects."""

    def __init__(self, cluster, approver, operator):
        self.cluster = cluster
        self.ana = cluster.client
        self.max = approver
        self.ops = operator
        self.env = {"PERDURE_NATS_URL": cluster.url}

    async def start(self):
        shutil.copy(FIXTURE / "journal.tsv", self.cluster.folder)
        await succeeds("audit", "restore", LOG, env=self.env)
        await self.cluster.serve(APP, ["agent", "workflow", "notifier", "console"], PERDURE_LEASE="10")
        await succeeds("audit", "release", "--yes", env=self.env)

    def entries(self):
        return journal(self.cluster.folder)[len(journal(FIXTURE)) :]

    def effects(self):
        return Counter(name for name, _ in self.entries())

    async def result(self, workflow, id):
        return await self.ana.get_run(workflow, id).result(timeout=30)

    async def pay(self, request):
        return await (await self.ana.start("payout", request)).result(timeout=30)


@pytest.fixture
async def restored(cluster):
    async with Client(cluster.url, sender="max") as approver, Client(cluster.url, sender="ops") as operator:
        restored = Restored(cluster, approver, operator)
        await restored.start()
        yield restored


async def test_every_piece_of_work_finishes_and_no_effect_is_repeated(restored):
    ana, ops = restored.ana, restored.ops
    ticks = await one_tick_for_all_that_were_missed(restored)
    await what_needs_nobody_ends_and_the_rest_waits(restored)

    await give_what_is_waited_for(restored)

    assert {id: await restored.result("chore", id) for id in CHORES} == CHORES
    assert {id: await restored.result("payout", id) for id in PAYOUTS} == PAYOUTS
    assert await restored.result("large", "large") is True
    await restored.result("values", "values")
    with pytest.raises(RunFailed, match="too long"):
        await restored.result("chore", "long sleep")
    await until(lambda: ops.deliveries(status="delivered"))
    await restored.cluster.bare.drained()
    assert await ana.conversation("clerk", "desk").state() == {"first": 1, "second": 2}
    assert {it.status for it in await ops.runs(limit=100)} == {"completed", "cancelled"}
    assert [*await restored.max.approvals(), *await ops.in_doubt()] == []

    effects = restored.effects()
    (leap,) = (name for name in effects if name.startswith("leap "))
    (values,) = (name for name in effects if name.startswith("heard result {"))
    expected = [
        *(f"after {kind}" for kind in CHORES),
        *ticks,
        leap,
        values,
        "attempt 2",
        "heard progress 2",
        "heard result reported",
        "model judged slowly",
        "paged the printer is on fire",
        "paid carl 500",
        "paid dora 20",
        "slow step began",  # the one step that was cut off, and so must run again
        "undid before long sleep",
    ]
    assert effects == Counter(expected)
    then, now = dict(journal(FIXTURE)), dict(restored.entries())
    assert now["attempt 2"] == then["attempt 1"]
    assert now["slow step began"] == then["slow step began"]
    assert now["paged the printer is on fire"] == then["pager refused"]
    for anchor in ANCHORS:
        await succeeds("audit", "verify", "--anchor", FIXTURE / anchor, "--public-key", PUBLIC_KEY, env=restored.env)


async def one_tick_for_all_that_were_missed(restored):
    """Returns the effects that the ticks since the restore should have."""
    bare = restored.cluster.bare
    await bare.sees("schedule.often.>", "ticked", 2)
    await restored.ops.schedule("often").pause()
    _, *ticks = await bare.events("schedule.often.>", "ticked")
    assert len(ticks) in (1, 2)  # the next minute may have begun before the pause
    await bare.sees("schedule.often.>", "tick_ended", 1 + len(ticks))
    return [f"often {it['due'].replace('Z', '+00:00')}" for it in ticks]


async def what_needs_nobody_ends_and_the_rest_waits(restored):
    ana = restored.ana
    for kind in ("prompt", "sleep", "deadline", "retry", "running"):
        await restored.result("chore", kind)
    await restored.result("payout", "cut off")
    for kind in ("signal", "unread", "restarted", "long sleep", "approval", "child", "reports"):
        await reaches(ana.get_run("chore", kind), "waiting")
    await reaches(ana.get_run("chore", "paused"), "paused")
    await restored.cluster.bare.drained()
    assert [it.paused for it in await restored.ops.schedules() if it.name == "leap"] == [True]
    assert [name for name in restored.effects() if name.startswith(("paid", "wired", "page"))] == []


async def give_what_is_waited_for(restored):
    ana, ops = restored.ana, restored.ops
    unread = ana.get_run("chore", "unread")
    await unread.signal("note", "first", idempotency_key="n-1")  # the release has had this one
    await unread.signal("note", "third")
    (helper,) = await ana.runs("helper")
    signalled = [("helper", helper.id), ("large", "large"), ("values", "values")]
    for workflow, id in signalled + [("chore", it) for it in ("signal", "unread", "restarted", "reports")]:
        await ana.get_run(workflow, id).signal("go", "going")
    await ana.get_run("chore", "paused").resume()
    await ana.get_run("chore", "long sleep").cancel("too long")
    approvals = await restored.max.approvals()
    assert Counter(it.action for it in approvals) == {"pay": 1, None: 1}
    for approval in approvals:
        await restored.max.approve(approval)
    (doubt,) = await ops.in_doubt()
    assert ("paid dora 13", doubt.idempotency_key) in journal(FIXTURE)
    await ops.settle(doubt, happened=True, result="seen at the bank")
    (delivery,) = await ops.deliveries(status="failed")
    await ops.resend(delivery)
    await reaches(ana.get_run("tick", await ops.schedule("leap").trigger()), "completed")


async def test_a_run_sees_the_values_that_it_saw_under_the_release(restored):
    await restored.ana.get_run("values", "values").signal("go")

    assert await restored.result("values", "values") == json.loads((FIXTURE / "values.json").read_text("utf-8"))


async def test_the_keys_and_ids_that_the_release_used_stay_taken(restored):
    ana = restored.ana
    origin = ana.conversation("clerk", "values")

    assert await restored.pay("pay bob 99.5") == "receipt for bob 99.50"
    assert await restored.pay("pay bob 50") == "receipt for bob 50.00"  # its run was pruned
    assert await restored.pay("pay eve 5") == "(erased)"
    assert "over the limit" in await restored.pay("pay bob 851")  # only with both of the release's payments
    assert (await ana.start("payout", "pay bob 99.50", id="settled")).duplicate
    assert (await ana.start(fixture_app.values, fixture_app.an_order(), id="values", origin=origin)).duplicate
    await refused(ana.start("payout", "pay bob 1", id="pruned"), "conflict")

    assert [name for name in restored.effects() if name.startswith("paid")] == []

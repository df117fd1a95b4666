"""Writes fixture/ with the release's own code and test rig. It was run once; what it wrote is never rewritten.

release=$(sh scripts/install-release.sh 91022bb)
export PERDURE_NATS_SERVER="$(sh scripts/nats-server.sh)"
PYTHONPATH="$release/tests" "$release/.venv/bin/python" tests/release/v0_1/write_fixture.py NEW_FOLDER
"""

import asyncio
import json
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import fixture_app
from fixture_app import LARGE, an_order, journal

from perdure import Client
from rig.processes import Cluster
from rig.processes import perdure as command_line
from rig.waiting import reaches, until


class Writer:
    def __init__(self, cluster, ops, target):
        self.cluster = cluster
        self.ana = cluster.client
        self.ops = ops
        self.target = target

    async def run(self, *args):
        env = {"PERDURE_NATS_URL": self.cluster.url, "PERDURE_SENDER": "ops"}
        finished = await command_line(*args, env=env, cwd=self.cluster.folder)
        assert finished.status == 0, finished

    async def anchor(self, name):
        await self.run("audit", "anchor", "--key", "key", "-o", str(self.target / name))

    async def happened(self, beginning):
        await until(lambda: any(name.startswith(beginning) for name, _ in journal(self.cluster.folder)), 90)

    async def waiting_chore(self, kind, **options):
        run = await self.ana.start("chore", kind, id=kind, **options)
        await until(lambda: self.is_past_its_first_step(run))
        return run

    async def is_past_its_first_step(self, run):
        status = await run.status()
        return status.step_count > 1 and status.status == "waiting"

    async def removed_work(self):
        await (await self.ana.start("payout", "pay bob 50.00", id="pruned")).result()
        await self.cluster.bare.drained()
        await self.anchor("anchor-before-the-prune.json")
        await self.run("audit", "prune", "--before", datetime.now(UTC).isoformat(), "--yes")
        await (await self.ana.start("payout", "pay eve 5", id="erased")).result()
        await self.cluster.bare.drained()
        await self.run("audit", "erase", "--run", "payout/erased", "--reason", "she asked", "--yes")

    async def payments(self):
        bare = self.cluster.bare
        await (await self.ana.start("payout", "pay bob 99.50", id="settled")).result()
        await self.ana.start("payout", "pay carl 500", id="approval")
        await bare.sees("agent.>", "approval_requested")
        await self.ana.start("payout", "pay dora 13", id="doubt")
        await bare.sees("agent.>", "action_in_doubt")
        await self.ana.start("payout", "pay dora 20", id="lock")
        await self.ana.start("payout", "pay dora 13.0", id="same key")
        await bare.sees("ledger.>", "waiter_added", 3)  # the approval waits on its key too

    async def waits(self):
        for kind in ("prompt", "signal", "long sleep", "approval", "child"):
            await self.waiting_chore(kind)
        await self.happened("helped")
        unread = await self.waiting_chore("unread")
        await unread.signal("note", "first", idempotency_key="n-1")
        await unread.signal("note", "second")
        paused = await self.waiting_chore("paused")
        await paused.pause("for the fixture")
        await paused.signal("go", "sent during the pause")
        restarted = await self.waiting_chore("restarted")
        await restarted.restart(from_step="go")
        await reaches(restarted, "waiting")
        await self.waiting_chore("reports", origin=self.ana.conversation("clerk", "desk"))
        await self.happened("heard progress")
        await (await self.ana.start("chore", "notice", id="notice")).result()
        await until(lambda: self.ops.deliveries(status="failed"))
        await reaches(await self.ana.start("large", LARGE, id="large"), "waiting")
        await self.ops.schedule("leap").pause()

    async def values(self):
        origin = self.ana.conversation("clerk", "values")
        run = await self.ana.start(fixture_app.values, an_order(), id="values", origin=origin)
        await run.signal("order", an_order())
        seen = await until(origin.state)
        (self.target / "values.json").write_text(json.dumps(seen, indent=2, ensure_ascii=False) + "\n")

    async def what_time_would_end(self):
        """All within a minute after a tick."""
        await self.happened("often")
        await self.cluster.bare.sees("schedule.often.>", "tick_ended")
        for kind in ("sleep", "deadline", "retry"):
            await self.waiting_chore(kind)
        await self.ana.start("chore", "running", id="running")
        await self.happened("slow step began")
        await self.ana.start("payout", "wire finn 70", id="cut off")
        await self.happened("wired")

    async def write(self):
        await self.removed_work()
        await self.payments()
        await self.waits()
        await self.values()
        await self.what_time_would_end()
        for service in ("agent", "workflow", "notifier", "console"):
            await self.cluster.kill(service)
        await self.anchor("anchor.json")
        await self.run("audit", "export", str(self.target / "log.jsonl.gz"))
        shutil.copy(self.cluster.folder / "journal.tsv", self.target)


def app_without_a_path(folder):
    """Tracebacks are stored in the log, and should not say where the writer kept the clone."""
    source = Path(fixture_app.__file__).read_text()
    (folder / "fixture_app.py").write_text(f"exec(compile({source!r}, '<fixture_app>', 'exec'))")
    return folder / "fixture_app"


async def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "troubled").touch()
        async with Cluster(Path(folder)) as cluster, Client(cluster.url, sender="ops") as ops:
            await cluster.serve(
                app_without_a_path(Path(folder)), ["agent", "workflow", "notifier", "console"], PERDURE_LEASE="10"
            )
            await Writer(cluster, ops, target).write()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).absolute()))

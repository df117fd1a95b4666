"""Stops a release under load, and goes on with today's code on the same store.

Usage: python -m release.upgrade v0_1 FOLDER [SIGTERM|SIGKILL], with the FOLDER that scripts/install-release.sh prints.
Bounded in count and time, and on loopback.
"""

import asyncio
import importlib
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import httpx2

from chaos.run import Chaos
from perdure import Client
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure.local.deployment import SERVICES
from perdure.operations.upgrade import upgrade
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.bus import Bare
from rig.ports import free_ports
from rig.waiting import until

ENDED_BEFORE_THE_STOP = 30
SECONDS_AT_MOST = 400


class Upgrade(Chaos):
    def __init__(self, folder, release, installed):
        super().__init__(folder, 1)
        self.load = importlib.import_module(f"release.{release}.load_client")
        self.app = f"release.{release}.load_app:app"
        self.installed = installed
        self.old_python = str(installed / ".venv" / "bin" / "python")
        self.accepted = []
        self.results = {}  # as the release's client got them
        (port,) = free_ports(1)
        self.console = f"http://127.0.0.1:{port}"
        self.deployment.options["console"] = ["--port", str(port)]
        self.deployment.env |= {
            "PERDURE_NATS_URL": self.deployment.url,
            "PERDURE_INDEX": str(folder / "index.sqlite"),
            "PERDURE_CONSOLE_TOKENS": str(folder / "tokens"),
        }

    def _echo(self, name, line):
        super()._echo(name, line)
        match name, line.split():
            case "client", ["accepted", id]:
                self.accepted.append(id)
            case "client", ["ended", id, payment]:
                self.results[id] = int(payment)

    def ask_the_release(self, *args):
        env = os.environ | self.deployment.env
        return subprocess.check_output([self.old_python, *args], env=env, text=True, stderr=subprocess.PIPE).strip()

    async def start_the_release(self, service):
        options = self.deployment.options.get(service, [])
        argv = [self.old_python, "-m", "perdure", "serve", service, self.app, *options]
        child = await self.deployment.spawn(service, argv, f"perdure {service} ready")
        return await child.wait_until_ready()

    async def run(self, stop):
        # From the root of the clone, or with PYTHONPATH set, the release's Python would import today's code.
        source = self.ask_the_release("-c", "import perdure; print(perdure.__file__)")
        assert Path(source).is_relative_to(self.installed), f"the release's Python imports {source}"
        bank = await asyncio.start_server(self.outside.serve, "127.0.0.1", 0, backlog=1024)
        self.deployment.env["DRIVER_PORT"] = str(bank.sockets[0].getsockname()[1])
        await self.start_server(0)
        token, revoked = (self.ask_the_release("-m", "perdure", "token", name) for name in ("max", "eve"))
        self.ask_the_release("-m", "perdure", "token", "eve", "--revoke")
        old = await asyncio.gather(*map(self.start_the_release, SERVICES))
        url = self.deployment.url
        async with bank, Client(url, sender="ana") as client, Admin.connect(Settings(nats_url=url)) as admin:
            program = await self.deployment.spawn("client", [self.old_python, "-m", self.load.__name__], "connected")
            await program.wait_until_ready()
            await self.stop_in_a_payment(old, stop)
            left = await self.what_was_left(admin)
            if any("Cannot operate on a closed database" in line for line in self.tracebacks):
                self.tracebacks.clear()  # release 0.1's console logs this if it stops in the middle of a query

            upgraded = await upgrade(admin) if stop == signal.SIGKILL else []  # the older streams must do as well
            await self.deployment.start_services(self.app)

            async with httpx2.AsyncClient(base_url=self.console, timeout=30, trust_env=False) as http:
                assert (await http.get("/api/me", headers={"Authorization": f"Bearer {revoked}"})).status_code == 401
                http.headers["Authorization"] = f"Bearer {token}"
                await self.finish(client, http, program)
            statuses = [await client.get_run("refunding", id).status() for id in self.accepted]
            self.judge_payments(statuses)
            await self.judge_index(client)
            figures = await self.judge(client, admin, statuses, runs_per_key=self.load.RUNS // self.load.KEYS)
            return {"left by the release": left, "streams upgraded": len(upgraded)} | figures

    async def stop_in_a_payment(self, old, stop):
        """The bank has paid and has not yet answered. It runs on this loop, so it cannot before the signal is sent."""
        pids = [it.process.pid for it in old]
        await until(lambda: len(self.results) >= ENDED_BEFORE_THE_STOP and self.outside.busy(pids, ["pay"]), 120)
        for child in old:
            child.send(stop)
        statuses = await asyncio.gather(*(it.process.wait() for it in old))
        assert set(statuses) == {0 if stop == signal.SIGTERM else -stop}, statuses

    async def what_was_left(self, admin):
        """The upgrade shows nothing about a kind of work that was not in flight."""
        steps, approvals = {}, {}
        async for commit in Verifier(await Live.of(admin.world)).commits():
            for event in commit["events"]:
                place = commit["aggregate"], event.get("step")
                if event["type"] == "step_started":
                    steps[place] = event["kind"]
                elif event["type"] == "approval_requested":
                    approvals[event["approval"]] = "action's approval" if "action" in event else "workflow's approval"
                elif event["type"] in ("approved", "approval_withdrawn"):
                    del approvals[event["approval"]]
                elif event["type"] in ("step_completed", "answered"):
                    steps.pop(place, None)
        left = Counter(kind for kind in steps.values() if kind != "approval") + Counter(approvals.values())
        bare = await Bare.connect(self.deployment.url, "perdure")
        left["timers"] = await bare.depth("TIMERS")
        left["commands and work"] = await bare.depth("CMD") + await bare.depth("WORK")
        await bare.nats.close()
        wanted = ["prompt", "signal", "sleep", "action's approval", "workflow's approval", "timers"]
        assert all(left[kind] for kind in wanted), left
        assert (self.folder / "index.sqlite").exists()
        return dict(left)

    async def finish(self, client, http, program):
        """Today's client and console give what the release's client leaves out, while that goes on beside them."""
        try:
            async with asyncio.timeout(180), asyncio.TaskGroup() as tasks:
                approving = tasks.create_task(self.approve(http))
                await asyncio.wait([tasks.create_task(it) for it in (self.see_through(client), self.wait_for(program))])
                approving.cancel()
        except TimeoutError:
            unfinished = [it.id for it in await client.runs(status="waiting", limit=20)]
            raise AssertionError(f"some runs never ended, and these wait: {unfinished}") from None

    async def wait_for(self, program):
        assert await program.process.wait() == 0, "the release's client failed:\n" + "\n".join(program.lines)

    async def approve(self, http):
        while True:
            page = (await http.get("/api/approvals", params={"limit": 200})).raise_for_status().json()
            for approval in page["items"]:
                if self.load.is_left_waiting(approval["input"]["order"]):
                    answer = await http.post(f"/api/approvals/{approval['id']}/approve", json={})
                    assert answer.is_success or answer.status_code == 409, answer.text  # its key was settled meanwhile
            await asyncio.sleep(0.2)

    async def see_through(self, client):
        runs = []
        for number in range(self.load.RUNS):
            case, run = self.load.case_of(number), client.get_run("refunding", f"r{number}")
            if self.load.is_left_waiting(case.refund.order):
                await until(lambda id=run.id: id in self.accepted, SECONDS_AT_MOST)
                if case.waits_for == "signal":
                    await run.signal("confirmed")
                runs.append(run)
        for run in runs:
            await run.result()

    def judge_payments(self, statuses):
        """By refund, and not by the bank's reference, which today's code might derive differently."""
        assert len(statuses) == self.load.RUNS
        assert {it.status for it in statuses} == {"completed"}
        receipts = defaultdict(set)
        for status in statuses:
            refund = self.load.case_of(int(status.id[1:])).refund
            receipts[refund.order, refund.amount].add(status.output)
        twice = [key for key, payments in receipts.items() if len(payments) > 1]
        assert not twice, f"paid twice: {twice}"
        assert len(self.outside.payments) == len(receipts) == self.load.KEYS, "the bank paid more than was asked"
        assert self.results.items() <= {it.id: it.output for it in statuses}.items()

    async def judge_index(self, client):
        listed, cursor = {}, None
        while True:
            page = await client.runs("refunding", limit=200, cursor=cursor)
            listed |= {it.id: it.status for it in page}
            if (cursor := page.cursor) is None:
                break
        assert listed == dict.fromkeys(self.accepted, "completed"), "the console's index is wrong"


async def main(release, installed, *stops):
    for stop in stops or ("SIGTERM", "SIGKILL"):
        with tempfile.TemporaryDirectory() as folder:
            driver = Upgrade(Path(folder), release, Path(installed).resolve())
            try:
                async with asyncio.timeout(SECONDS_AT_MOST):
                    print(f"{release}, stopped by {stop}: {await driver.run(signal.Signals[stop])}", flush=True)
            except BaseException:
                print("\n".join(driver.tracebacks[:60]), file=sys.stderr)
                raise
            finally:
                await driver.deployment.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""Usage: python -m chaos.run SERVERS [WORKFLOWS FAULTS]. Bounded in count and time, and on loopback."""

import asyncio
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from perdure import Client, PerdureError
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure.local.deployment import LocalDeployment
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.network import Network
from rig.ports import free_ports
from rig.processes import jetstream_config, nats_server

APP = f"{Path(__file__).with_name('app.py')}:app"
LEASE = 2
PARTITION_SECONDS = 2, 25  # the servers give a route up after 15
SECONDS_AT_MOST = 1_800


class Outside:
    """The bank, which pays whatever comes before its deadline, however often; and the other work."""

    def __init__(self):
        self.payments = []
        self.open = Counter()

    async def serve(self, reader, writer):
        with suppress(ValueError, ConnectionError, asyncio.CancelledError):
            request, answer = json.loads(await reader.readline()), 0
            if request["what"] == "pay" and time.time() < request["deadline"]:
                self.payments.append(request["key"])
            if request.get("key") in self.payments:
                answer = self.payments.index(request["key"]) + 1
            self.open[request["pid"], request["what"]] += 1
            await asyncio.sleep(0.15)
            self.open[request["pid"], request["what"]] -= 1
            writer.write(b"%d\n" % answer)
        writer.close()

    def busy(self, pids, kinds=("work", "pay", "find")):
        return any(self.open[pid, kind] for pid in pids for kind in kinds)


class Chaos:
    is_synced = True

    def __init__(self, folder, servers):
        self.folder, self.chance = folder, random.Random(servers)
        self.deployment = LocalDeployment(
            folder,
            {"PERDURE_LEASE": str(LEASE), "PERDURE_REPLICAS": str(servers), "PERDURE_NATS_WAIT": "60"},
            self._echo,
        )
        self.ports = free_ports(servers)
        self.network = Network(servers)
        self.partition = None
        self.deployment.url = ",".join(f"nats://127.0.0.1:{port}" for port in self.ports)
        self.outside, self.counts, self.tracebacks = Outside(), Counter(), []
        self.servers, self.replicas, self.mending = {}, [], set()

    def _echo(self, name, line):
        is_the_apps = line.startswith("    ")  # its steps fail on purpose, and their tracebacks are indented
        if ("Traceback" in line and not is_the_apps) or self.tracebacks:
            self.tracebacks.append(f"{name} | {line}")

    async def start_server(self, number):
        lines = [
            f"server_name: n{number}",
            f'listen: "127.0.0.1:{self.ports[number]}"',
            "max_payload: 8MB",
        ]
        if self.is_synced:
            lines.append(jetstream_config(nats_server(), 'key: "a store is encrypted"'))
        if len(self.ports) > 1:
            lines.append(self.network.config(number))
        config = self.folder / f"n{number}.conf"
        config.write_text("\n".join(lines))
        argv = [nats_server(), "-c", str(config), "-js", "-sd", str(self.folder / f"n{number}")]
        self.servers[number] = await self.deployment.spawn("nats-server", argv, "Server is ready")
        await self.servers[number].wait_until_ready()

    async def open_the_bank(self):
        bank = await asyncio.start_server(self.outside.serve, "127.0.0.1", 0, backlog=1024)
        self.deployment.env["DRIVER_PORT"] = str(bank.sockets[0].getsockname()[1])
        return bank

    async def start_servers(self):
        await self.network.open()
        await asyncio.gather(*map(self.start_server, range(len(self.ports))))

    async def stop(self):
        await self.deployment.stop(grace=0)
        self.network.close()

    async def start_replica(self, service):
        for attempts_left in reversed(range(5)):
            try:
                return self.replicas.append(await self.deployment.start_service(service, APP))
            except PerdureError:  # NATS went away just as it started; a supervisor would try again too
                self.counts["failed starts"] += 1
                if not attempts_left:
                    raise

    async def strike(self, number, admin):
        """Waits a moment for the victim to be in the middle of something."""
        chance, outside = self.chance, self.outside
        on_nats, in_effect = number % 10 == 5, number % 3 == 0
        service = "agent" if in_effect else chance.choice(["agent", "workflow", "workflow", "notifier"])
        candidates = [it for it in self.replicas if on_nats or it.name == service]
        if number % 20 == 10 and len(self.ports) > 1:
            await self._split(admin)
        leader = await self._leader(admin) if on_nats else None
        for _ in range(0 if service == "notifier" and not on_nats else 100 * self._seconds_of_patience()):
            if busy := [it for it in candidates if outside.busy([it.process.pid], *[["pay"]] * in_effect)]:
                candidates = busy
                break
            await asyncio.sleep(0.01)
        victim = chance.choice(candidates)
        hit = [it.process.pid for it in (self.replicas if on_nats else [victim])]
        self.counts.update({"interrupted work": outside.busy(hit), "inside an effect": outside.busy(hit, ["pay"])})
        if on_nats:
            self.counts["nats-server killed"] += 1
            await self.servers[leader].stop(grace=0)
            return await self.start_server(leader)
        self.replicas.remove(victim)
        kind = chance.choice([signal.SIGKILL, signal.SIGSTOP])
        self.counts[kind.name] += 1
        victim.send(kind)
        self.mending.add(task := asyncio.create_task(self._mend(victim, kind)))
        task.add_done_callback(self.mending.discard)

    def _seconds_of_patience(self):
        """A partition halts the work, and faults that came as fast as usual would be spent on idle processes."""
        is_split = self.partition is not None and not self.partition.done()
        return 12 if is_split else 3

    async def _split(self, admin):
        """Parts a leader from one of the other servers, or from both. The other faults go on meanwhile."""
        if self.partition is not None:
            await self.partition
        leader = await self._leader(admin)
        others = self.chance.sample([it for it in self.servers if it != leader], self.chance.choice([1, 2, 2]))
        self.counts["servers cut off" if len(others) == 2 else "links cut"] += 1
        self.network.cut(leader, others)
        self.partition = asyncio.create_task(self._rejoin(self.chance.uniform(*PARTITION_SECONDS)))

    async def _rejoin(self, after):
        await asyncio.sleep(after)
        self.network.mend()

    async def _leader(self, admin):
        while len(self.ports) > 1:
            with suppress(PerdureError, KeyError):
                stream = self.chance.choice(["LOG", "LOG", "CMD", "WORK"])
                return int((await admin.connection.api(f"STREAM.INFO.PERDURE_{stream}"))["cluster"]["leader"][1:])
            await asyncio.sleep(0.2)
        return 0

    async def _mend(self, victim, kind):
        if kind == signal.SIGKILL:
            return await self.start_replica(victim.name)
        await asyncio.sleep(self.chance.uniform(0.5, 2) * LEASE)
        victim.send(signal.SIGCONT)
        self.replicas.append(victim)

    async def run(self, workflows, faults):
        bank = await self.open_the_bank()
        await self.start_servers()
        await asyncio.gather(*map(self.start_replica, ["agent", "workflow", "notifier"] * 2))
        settings, starts = Settings(nats_url=self.deployment.url), []
        async with bank, Client(settings.nats_url, timeout=300) as client, Admin.connect(settings) as admin:
            for number in range(faults):
                while len(self.mending) > 1:  # first, or the new work would be over before its fault comes
                    await asyncio.sleep(0.02)
                starts += [self.begin(client, it) for it in range(len(starts), workflows * (number + 1) // faults)]
                await self.strike(number, admin)
            await asyncio.gather(*self.mending, *filter(None, [self.partition]))
            return await self.see_to_the_end(client, admin, starts)

    def begin(self, client, index):
        refund = {"order": index // 4, "amount": 10 + index % 2}  # each key twice, and two keys a lock
        workflow = "refunding" if index % 4 in (0, 3) else "paying"  # each is first to half the keys
        return asyncio.create_task(client.start(workflow, refund, id=f"r{index}"))

    async def see_to_the_end(self, client, admin, starts):
        mended_at = time.monotonic()
        runs = await asyncio.gather(*starts)
        waits = [asyncio.create_task(run.result()) for run in runs]
        await asyncio.wait(waits, timeout=180)
        self.counts["seconds to drain"] = round(time.monotonic() - mended_at)
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
        return await self.judge(client, admin, [await run.status() for run in runs])

    async def judge(self, client, admin, statuses, runs_per_key=2):
        verifier, settled, payments = Verifier(await Live.of(admin.world)), [], self.outside.payments
        async for commit in verifier.commits():
            types = [event["type"] for event in commit["events"]]
            settled += [commit["aggregate"].rpartition(".")[2]] * types.count("settled")
            self.counts.update(it for it in types if it in ("taken_over", "doubted"))
        assert not verifier.findings.faults, verifier.findings.faults[:10]
        assert len(payments) == len(set(payments)), "something was paid twice"
        assert sorted(payments) == sorted(settled), "the bank and the ledger differ"
        unfinished = [it for it in statuses if it.status != "completed"]
        for status in unfinished:
            asked = next((step.asked for step in status.steps if step.asked and not step.ended_at), None)
            turn = asked and await client.conversation("support", asked.rpartition(".")[2]).status()
            doubts = (turn or status).in_doubt
            assert doubts, f"neither completed nor in doubt: {status} {turn}"
            print(f"{status.id} is in doubt: {doubts[0].error}")
        assert len(unfinished) <= len(statuses) / 100
        assert len({it.output for it in statuses if it.output}) == len(payments)
        assert len(payments) >= (len(statuses) - len(unfinished)) / runs_per_key
        assert not self.tracebacks, "\n".join(self.tracebacks[:60])
        done = {"runs": len(statuses), "completed": len(statuses) - len(unfinished), "payments": len(payments)}
        return done | {"commits verified": verifier.findings.commits, **self.counts}


async def chaos(servers, workflows=2_000, faults=200):
    with tempfile.TemporaryDirectory() as folder:
        driver = Chaos(Path(folder), servers)
        try:
            async with asyncio.timeout(SECONDS_AT_MOST):
                figures = await driver.run(workflows, faults)
        finally:
            await driver.stop()
    print(f"servers: {servers}; {figures}")
    assert figures["interrupted work"] >= faults / 2 and figures["inside an effect"] >= faults / 10
    return figures


if __name__ == "__main__":
    asyncio.run(chaos(*map(int, sys.argv[1:])))

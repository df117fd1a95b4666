"""Services as real processes, with a nats-server of their own, for tests that kill things."""

import asyncio
import functools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
import pytest

from perdure import Client
from perdure.local.deployment import LocalDeployment, find_nats_server
from rig.bus import Bare
from rig.ports import free_ports
from rig.waiting import until

ROOT = Path(__file__).parents[2]
APPS = ROOT / "tests" / "apps"


def needed(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")
    return found


def nats_server():
    return find_nats_server(os.environ.get("PERDURE_NATS_SERVER"))


@functools.cache
def version_of(server):
    said = subprocess.run([server, "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(int(part) for part in re.search(r"v(\d+)\.(\d+)\.(\d+)", said).groups())


def can_sync(server):
    return version_of(server) >= (2, 10)


needs_batches = pytest.mark.usefixtures("server_with_batches")


def jetstream_config(server, more=""):
    """Syncs each write as compose does, unless the server would refuse that."""
    syncing = (ROOT / "deploy" / "sync.conf").read_text() if can_sync(server) else ""
    return f"jetstream {{\n{syncing}\n{more}\n}}\n"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PERDURE_LEASE": "1.5", "TEST_FOLDER": str(folder)}
        self.deployment = LocalDeployment(
            folder / "nats",
            {"PERDURE_INDEX": str(folder / "index.sqlite")},
            lambda name, line: "[INF]" in line or print(name, "|", line),
        )

    async def __aenter__(self):
        await self.start_nats(*free_ports(1))
        self.url = self.deployment.url
        self.bare = await Bare.connect(self.url, "perdure")
        self.client = await Client(self.url, sender="ana", timeout=60).__aenter__()
        return self

    async def __aexit__(self, *error):
        await self.client.__aexit__()
        await self.bare.nats.close()
        await self.deployment.stop(grace=0)

    async def start_nats(self, port=None, jetstream=""):
        port = port or int(self.url.rpartition(":")[2])
        await self.deployment.start_nats(nats_server(), port, jetstream_config(nats_server(), jetstream))

    async def serve(self, app, services=("agent", "workflow", "notifier"), **env):
        self.app, self.env = f"{APPS / app}.py:app", self.env | env
        await asyncio.gather(*map(self.start, services))

    async def start(self, service):
        if service == "nats-server":
            return await self.start_nats()
        return await self.deployment.start_service(service, self.app, self.env)

    @asynccontextmanager
    async def supervising(self, service):
        """Starts it again whenever it has ended."""

        async def supervise():
            while True:
                await until(lambda: not self.alive(service), 120)
                await asyncio.gather(self.start(service), return_exceptions=True)

        supervisor = asyncio.create_task(supervise())
        try:
            yield
        finally:
            supervisor.cancel()

    async def doctor(self, *args):
        """Its findings that are not `ok`, by check."""
        finished = await perdure("doctor", "--json", *args, env={"PERDURE_NATS_URL": self.url})
        return {it["check"]: it for it in json.loads(finished.out)["findings"] if it["level"] != "ok"}

    def alive(self, service):
        return [it for it in self.deployment.children if it.name == service and it.process.returncode is None]

    async def kill(self, service):
        await asyncio.gather(*(child.stop(grace=0) for child in self.alive(service)))

    # The other side of apps/effects.py

    def hold(self, *names):
        for name in names:
            (self.folder / f"hold {name}").touch()

    def release(self):
        for path in self.folder.glob("hold *"):
            path.unlink()

    def entries(self):
        path = self.folder / "effects"
        return [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []

    def effects(self):
        return Counter(name for name, _, _ in self.entries())

    async def reached(self, name, times=1):
        """The process that got there last."""
        await until(lambda: self.effects()[name] >= times, 60)
        pid = [int(pid) for effect, pid, _ in self.entries() if effect == name][-1]
        return next((child for child in self.deployment.children if child.process.pid == pid), None)


async def probe(service, path="readyz"):
    """The status and the problems, from a service that was given `--port`."""
    address = re.search(r"http://[\d.:]+", "\n".join(service.lines))[0]
    async with httpx2.AsyncClient(trust_env=False, timeout=30) as http:
        answer = await http.get(f"{address}/{path}")
    assert answer.headers["Connection"] == "close"  # on one that is reused, a blocked service could not say why
    return answer.status_code, " ".join(answer.json()["problems"])


class Finished(NamedTuple):
    status: int
    out: str
    err: str


async def perdure(*args, env=None, cwd=ROOT, stdin=b""):
    """Runs the command line."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "perdure", *args, env=os.environ | (env or {}), cwd=cwd, **pipes
    )
    try:
        out, err = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            process.kill()
    return Finished(process.returncode, out.decode(), err.decode())

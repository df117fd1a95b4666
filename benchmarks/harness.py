"""What the benchmarks share: a deployment on loopback, load, and what /proc says of a process. Linux only."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from perdure import Client
from perdure.local.deployment import Child, LocalDeployment, find_nats_server
from perdure_shared.settings import Settings

_LONGEST_SECONDS = 3 * 3_600
_SYNCING = (Path(__file__).parents[1] / "deploy" / "sync.conf").read_text()
_AS_SHIPPED = f"jetstream {{\n{_SYNCING}\nkey: benchmark\n}}"


@asynccontextmanager
async def deployed(
    file: str, services: Sequence[str] = ("agent", "workflow", "notifier"), **env: str
) -> AsyncIterator[tuple[LocalDeployment, Client]]:
    """The `app` of this file, on a server of its own that encrypts its store and syncs every write."""
    with tempfile.TemporaryDirectory() as folder:
        deployment = LocalDeployment(Path(folder), {"PERDURE_NAMESPACE": "perdure", **env})
        try:
            await deployment.start_nats(find_nats_server(Settings.load().nats_server), config=_AS_SHIPPED)
            await deployment.start_services(app_of(file), services)
            async with Client(deployment.url, namespace="perdure") as client, asyncio.timeout(_LONGEST_SECONDS):
                yield deployment, client
        finally:
            await deployment.stop(grace=0)


def app_of(file: str) -> str:
    return f"{Path(file).resolve()}:app"


async def load(one: Callable[[int], Awaitable[object]], count: int, in_flight: int = 64) -> float:
    """The seconds that `count` calls take."""
    numbers, began = iter(range(count)), time.perf_counter()

    async def lane() -> None:
        for number in numbers:
            await one(number)

    await asyncio.gather(*(lane() for _ in range(in_flight)))
    return time.perf_counter() - began


def cpu_seconds(child: Child) -> float:
    fields = Path(f"/proc/{child.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory(deployment: LocalDeployment) -> str:
    def megabytes(child: Child) -> float:
        return int(Path(f"/proc/{child.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

    return ", ".join(f"{it.name} {megabytes(it):.0f} MB" for it in sorted(deployment.children, key=lambda it: it.name))

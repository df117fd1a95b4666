"""How long the console's lists and pages take with many runs indexed. Usage: console.py [RUNS]

The log is copies of one real run, each with its conversation, approval, action, notice and child run. One run in
twenty is a copy of another, which waits for its approval.
"""

import asyncio
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from audit import fill
from perdure.local.deployment import LocalDeployment, find_nats_server
from perdure_console.web.tokens import Tokens
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import provision
from perdure_shared.settings import Settings

APP = f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'tests')!r}); from apps.audited import Business"
PATHS = [
    "/",
    "/?q=nothing",
    "/runs",
    "/runs?name=payout&status=completed",
    "/runs?status=errored",
    "/runs?tag=customer=none",
    "/runs?page=1000",
    "/runs?q=00000100",
    "/runs?q=payout+ana&period=week",
    "/runs?by=start&status=completed",
    "/runs/payout/00000100",
    "/runs/payout/00000100/log",
    "/decided",
    "/requests",
    "/requests?q=00000100",
    "/conversations",
    "/conversations?q=nothing",
    "/turns?status=completed",
    "/deliveries?status=failed",
    "/overview?hours=720",
    "/api/runs?limit=100",
]
REQUESTS = 30


async def measure(url: str, person: str, token: str) -> None:
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        for path in PATHS:
            times = []
            for _ in range(REQUESTS):
                began, response = time.monotonic(), await client.get(path)
                times.append(1000 * (time.monotonic() - began))
            took = f"median {statistics.median(times):4.0f} ms, slowest {max(times):4.0f}"
            print(f"{person} {path:36} {response.status_code} {took}")


async def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("app.py").write_text(f"{APP}; app = Business().app()")
        deployment, tokens = LocalDeployment(Path(folder), {}), Tokens(Path(".perdure/console-tokens"))
        deployment.options["console"] = ["--port", "0"]
        try:
            await deployment.start_nats(find_nats_server(Settings.load().nats_server))
            async with Admin.connect(Settings(nats_url=deployment.url, namespace="perdure")) as admin:
                await provision(admin.connection)
                waiting = runs // 20
                count = await fill(admin, copies=(runs - waiting) // 2, run="done")
                count = await fill(admin, copies=waiting, run="approval", after=count)
            began = time.monotonic()
            console, *_ = await deployment.start_services("app.py:app", ["console", "workflow", "agent"])
            url = next(line for line in console.lines if " ready" in line).split()[-1]
            last = f"{url}/api/overview"
            async with httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {tokens.issue('ops')}"}, timeout=60, trust_env=False
            ) as client:
                async with asyncio.timeout(1800):
                    while (await client.get(last)).json().get("approvals_waiting") != waiting:
                        await asyncio.sleep(1)
            print(f"{runs:,} runs, {count:,} commits, indexed in {time.monotonic() - began:.0f} s")
            gc.freeze()  # or this process's own pauses would be counted
            for person in ("ops", "ana", "max"):  # sees all, owns all, and approves all
                await measure(url, person, tokens.issue(person))
        finally:
            await deployment.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))

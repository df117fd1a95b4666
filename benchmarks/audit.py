"""Export and verify on a large log: commits a second, and peak memory. Usage: audit.py [COMMITS]

The log is copies of one real run (a prompt, an action, a notice and a child), with fresh ids and chains.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from perdure.audit.exports import Export
from perdure.audit.facts import with_all_it_caused
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Stored
from perdure.local.deployment import LocalDeployment, find_nats_server
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import provision
from perdure_shared.ports import Record
from perdure_shared.settings import Settings
from perdure_shared.store import commits

SAMPLE = Path(__file__).parents[1] / "tests" / "fixtures" / "format-1.jsonl"
ID = rb'(?<![0-9a-f])[0-9a-f]{8}(?=[0-9a-f]{24}(?![0-9a-f]))|(?<=payout\.)%b|(?<="id":")%b(?=")'
PREV = re.compile(rb'"prev":"[0-9a-f]{64}"')


async def fill(admin: Admin, count: int = 0, copies: int = 0, run: str = "accented", after: int = 0) -> int:
    """With that many commits, or copies of the run, after so many commits. Gives how many there are then."""
    ids = re.compile(ID % (run.encode(), run.encode()))
    log_copy = await LogCopy.of(Export(str(SAMPLE)))
    family = await with_all_it_caused(log_copy, f"workflow.payout.{run}", shared_too=True)
    sample: list[tuple[Stored, dict[str, str]]] = []
    for stored in (it for it in log_copy.records() if it.key in family):
        commit = commits.decode(stored.data)
        sample.append((stored, commits.headers_for(commit.version, (it["type"] for it in commit.events))))
    sequence = after
    for copy in range(copies or -(-count // len(sample))):
        heads, records = {}, []
        for stored, headers in sample:
            key, data = (ids.sub(b"%08x" % (after + copy), it) for it in (stored.key.encode(), stored.data))
            data = PREV.sub(b'"prev":"%b"' % heads.get(key, b""), data)
            heads[key], sequence = commits.sha256(data).encode(), sequence + 1
            records.append(Record(f"perdure.log.{key.decode()}", sequence, headers, data))
        await admin.load(records)
    return sequence


def measure(label: str, count: int, url: str, *args: str) -> None:
    began = time.monotonic()
    argv, env = [sys.executable, "-m", "perdure", "audit", *args], os.environ | {"PERDURE_NATS_URL": url}
    process = subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(f"{label:14} {count / (time.monotonic() - began):8,.0f} commits/s {usage.ru_maxrss / 1024:5.0f} MB")


async def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        deployment = LocalDeployment(Path(folder), {})
        try:
            await deployment.start_nats(find_nats_server(Settings.load().nats_server))
            async with Admin.connect(Settings(nats_url=deployment.url, namespace="perdure")) as admin:
                await provision(admin.connection)
                count = await fill(admin, count)
            print(f"{count:,} commits")
            measure("export", count, deployment.url, "export", f"{folder}/log.jsonl")
            measure("export .gz", count, deployment.url, "export", f"{folder}/log.jsonl.gz")
            measure("verify a file", count, deployment.url, "verify", f"{folder}/log.jsonl")
            measure("verify live", count, deployment.url, "verify")
        finally:
            await deployment.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000))

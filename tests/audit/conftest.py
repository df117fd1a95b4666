import hashlib
import json

import pytest

from apps.audited import Business
from perdure.audit.exports import Export
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.processes import ROOT, perdure
from rig.waiting import until

FIXTURE = ROOT / "tests" / "fixtures" / "format-1.jsonl"
SERVICES = ["agent", "workflow", "notifier", "console"]


class Office(Business):
    def __init__(self, rig, admin, folder):
        super().__init__()
        self.rig, self.admin, self.folder = rig, admin, folder

    async def open(self):
        self.ana = await self.rig.serve(app=self.app(), services=SERVICES, lease=1)
        self.max, self.ops = await self.rig.client_of("max"), await self.rig.client_of("ops")

    async def payout(self, request, id=None):
        run = await self.ana.start("payout", request, id=id)
        if int(request.split()[-1]) > 100:
            await self.max.approve((await until(self.max.approvals))[0], "fine")
        await run.result()
        await self.rig.bare.drained()
        return run

    async def cli(self, *args, status=0, **options):
        env = {"PERDURE_NATS_URL": self.rig.url, "PERDURE_NAMESPACE": self.rig.namespace, "PERDURE_SENDER": "ops"}
        finished = await perdure(*args, env=env, cwd=self.folder, **options)
        assert finished.status == status and "Traceback" not in finished.err, finished
        return finished.out + finished.err * bool(status)

    async def faults(self):
        return (await Verifier(await Live.of(self.admin.world)).run()).faults


@pytest.fixture
async def office(rig, tmp_path):
    async with Admin.connect(Settings(**rig.settings, sender="ops")) as admin:
        yield Office(rig, admin, tmp_path)


async def faults_in(path):
    return (await Verifier(Export(str(path))).run()).faults


def rewritten(path, edit):
    """The fixture as a forger would leave it: with every chain, hash and seal made right again after the edit."""
    header, *lines, _ = FIXTURE.read_bytes().splitlines()
    commits = [json.loads(line)["commit"] for line in lines]
    edit(commits)
    heads, lines = {}, [json.dumps(json.loads(header) | {"end": len(commits)}).encode()]
    for sequence, commit in enumerate(commits, 1):
        version, commit["prev"] = heads.get(commit["aggregate"], (0, None))
        commit["version"] = version + 1
        data = json.dumps(commit, separators=(",", ":"), ensure_ascii=False).encode()
        heads[commit["aggregate"]] = version + 1, (hash := hashlib.sha256(data).hexdigest())
        lines.append(b'{"sequence":%d,"sha256":"%b","commit":%b}' % (sequence, hash.encode(), data))
    body = b"\n".join(lines) + b"\n"
    path.write_bytes(
        body + b'{"seal":{"lines":%d,"sha256":"%b"}}\n' % (len(lines), hashlib.sha256(body).hexdigest().encode())
    )
    return path

"""The tests run on the server that ships, set up as it ships, and scripts/nats-server.sh finds it."""

import os
import re
import shutil
import subprocess

import httpx2
import pytest

from perdure.local.deployment import LocalDeployment
from rig.processes import ROOT, jetstream_config, nats_server, needed, version_of

SHIPPED = re.search(r"image: nats:([\d.]+)", (ROOT / "compose.yaml").read_text())[1]


async def test_the_tests_server_is_current_and_syncs_each_write(tmp_path):
    shipped = tuple(int(part) for part in SHIPPED.split("."))
    needed(version_of(nats_server()) >= shipped, f"nats-server {SHIPPED} or later")
    deployment = LocalDeployment(tmp_path, {})
    try:
        server = await deployment.start_nats(
            nats_server(), config=f'http: "127.0.0.1:-1"\n{jetstream_config(nats_server())}'
        )
        address = re.search(r"http monitor on (\S+)", "\n".join(server.lines))[1]
        async with httpx2.AsyncClient() as http:
            assert (await http.get(f"http://{address}/jsz")).json()["config"]["sync_always"] is True
    finally:
        await deployment.stop(grace=0)


class Machine:
    """A clone whose servers only say their version, and whose downloads are copies from a folder."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "scripts").mkdir()
        shutil.copy(ROOT / "compose.yaml", folder)
        # The one place that the script knows by an absolute path, where this machine may have a real server.
        script = (ROOT / "scripts" / "nats-server.sh").read_text()
        (folder / "scripts" / "nats-server.sh").write_text(script.replace(" /usr/sbin/nats-server", ""))
        (folder / "scripts" / "debian-package.sh").write_text(
            'echo "${2:-stable}" >>downloads; mkdir -p .tools; cp -R "mirror/${2:-stable}/." .tools'
        )
        self.write("bin/apt-get", "exit 1")
        for name in ("sh", "sed", "sort", "head", "mkdir", "cp"):
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def write(self, name, line):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)

    def has(self, servers):
        places = {
            "system": "bin/nats-server",
            "stable": "mirror/stable/usr/sbin/nats-server",
            "forky": "mirror/forky/forky/nats-server/usr/sbin/nats-server",
            "bookworm": "mirror/bookworm/bookworm/nats-server/usr/sbin/nats-server",
        }
        for place, version in servers.items():
            self.write(places[place], "exit 127" if version == "broken" else f"echo nats-server: v{version}")

    def run(self, *args, **env):
        argv = [shutil.which("sh"), "scripts/nats-server.sh", *args]
        env["PATH"] = os.fspath(self.folder / "bin")
        return subprocess.run(argv, cwd=self.folder, env=env, capture_output=True, text=True)

    def downloads(self):
        path = self.folder / "downloads"
        return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize(
    ("args", "servers", "chosen", "downloads"),
    [
        ([], {"system": "2.100.0", "forky": SHIPPED}, "2.100.0", []),
        ([], {"system": "2.9.10", "forky": SHIPPED}, SHIPPED, ["forky"]),
        ([], {"system": "2.10.27", "forky": "broken"}, "2.10.27", ["forky"]),
        ([], {"system": "2.8.4", "stable": "2.9.10"}, "2.9.10", ["forky", "stable", "forky"]),
        (["oldest"], {"system": "2.9.10"}, "2.9.10", []),
        (["oldest"], {"system": SHIPPED, "bookworm": "2.9.10"}, "2.9.10", ["bookworm"]),
    ],
)
def test_the_script_chooses_a_server_and_fetches_it_once(tmp_path, args, servers, chosen, downloads):
    machine = Machine(tmp_path)
    machine.has(servers)

    first, second = (machine.run(*args).stdout.strip() for _ in range(2))

    assert first == second
    assert ".".join(map(str, version_of(first))) == chosen
    assert machine.downloads() == downloads


def test_the_script_heeds_the_variable_and_says_when_it_finds_nothing(tmp_path):
    machine = Machine(tmp_path)

    assert machine.run(PERDURE_NATS_SERVER="mine").stdout == "mine\n"
    assert machine.downloads() == []
    for failed in (machine.run(), machine.run("oldest", PERDURE_NATS_SERVER="mine")):
        assert (failed.returncode, failed.stdout) == (1, "")
        assert "nats-server 2.9.10" in failed.stderr

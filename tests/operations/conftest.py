"""The shipped compose file and NATS configuration, run as local processes."""

import asyncio
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from dotenv import dotenv_values

from perdure import Client
from perdure.local.deployment import LocalDeployment
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.ports import free_ports
from rig.processes import ROOT, can_sync, nats_server, needed, perdure


def variables(path):
    return dotenv_values(path, interpolate=False)


class Composed:
    """Only hosts, ports and paths are substituted, and sync.conf is emptied for a server that would refuse it."""

    def __init__(self, folder):
        self.folder = folder
        self.output = []
        self.deployment = LocalDeployment(folder, {}, lambda name, line: self.output.append(f"{name} | {line}"))
        self.ports = {}
        self.servers = {}
        shutil.copy(ROOT / "compose.yaml", folder)
        shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns("secrets"))
        self.services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]

    async def secure(self, *args):
        finished = await perdure("secure", *args, cwd=self.folder)
        assert finished.status == 0, finished

    def port(self, host, number):
        if (host, str(number)) not in self.ports:
            (self.ports[host, str(number)],) = free_ports(1)
        return self.ports[host, str(number)]

    def localized(self, text, service):
        def address(found):
            return f"127.0.0.1:{self.port(found[1] if found[1].isalpha() or '-' in found[1] else service, found[2])}"

        text = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1|nats(?:-\d)?|bank):(\d{4})", address, text)
        text = re.sub(r"(?<![\w/])/(etc/nats|var/tmp|data)\b", lambda it: f"{self.folder / service}/{it[1]}", text)
        text = text.replace("/etc/perdure", f"{self.folder}/deploy/secrets")
        return {"0.0.0.0": "127.0.0.1", "8000": str(self.port(service, 8000))}.get(text, text)

    def environment(self, name):
        service, found = self.services[name], {}
        for file in service.get("env_file", ()):
            found |= variables(self.folder / file) if isinstance(file, str) else {}
        found |= {
            key: re.sub(r"\$\{\w+:-(.*)}", r"\1", value)
            for key, value in service.get("environment", {}).items()
            if value is not None
        }
        return {key: self.localized(value, name) for key, value in found.items()}

    async def start_nats(self, name="nats"):
        for volume in self.services[name]["volumes"]:
            source, target = volume.split(":")[:2] if isinstance(volume, str) else (volume["source"], volume["target"])
            if source.endswith((".conf", ".sh")):
                (path := self.folder / name / target[1:]).parent.mkdir(parents=True, exist_ok=True)
                omitted = source.endswith("sync.conf") and not can_sync(nats_server())
                path.write_text("" if omitted else self.localized((self.folder / source).read_text(), name))
        (self.folder / name / "var" / "tmp").mkdir(parents=True, exist_ok=True)
        shell, *entry = (self.localized(it, name) for it in self.services[name]["entrypoint"])
        server = [nats_server(), *(self.localized(it, name) for it in self.services[name]["command"][1:])]
        argv, env = [str(self._busybox() / shell), *entry, *server], self.environment(name)
        env["PATH"] = str(self._busybox())
        self.url = f"nats://127.0.0.1:{self.port('nats', 4222)}"
        self.servers[name] = await self.deployment.spawn("nats-server", argv, "Server is ready", env)
        return await self.servers[name].wait_until_ready()

    async def start(self, name, app_folder, **env):
        args = [
            self.localized(it, name).replace("app.py", f"{app_folder}/app.py") for it in self.services[name]["command"]
        ]
        argv = [sys.executable, "-m", "perdure", *args]
        return await (
            await self.deployment.spawn(name, argv, f"{name} ready", self.environment(name) | env)
        ).wait_until_ready()

    async def up(self, app_folder, **env):
        names = [name for name in self.services if not name.startswith("nats")]
        starting = asyncio.gather(*(self.start(name, app_folder, **env) for name in names))  # they wait for NATS
        await asyncio.gather(*(self.start_nats(name) for name in self.services if name not in names))
        return await starting

    async def is_healthy(self, name):
        _, program, *args = self.services[name]["healthcheck"]["test"]
        argv, env = [sys.executable, *(self.localized(it, name) for it in args)], None
        if program == "sh":  # in its container, the server is process 1
            tools = self._busybox()
            argv, env = [tools / "sh", *argv[1:-1], str(self.servers[name].process.pid)], {"PATH": str(tools)}
        check = await asyncio.create_subprocess_exec(*argv, env=env, stderr=subprocess.DEVNULL)
        return await check.wait() == 0

    def _busybox(self):
        """A folder of the programs that the NATS image has."""
        found = needed(shutil.which("busybox", path=f"{ROOT}/.tools/bin:{ROOT}/.tools/usr/bin:/bin"), "BusyBox")
        if not (folder := self.folder / "busybox").exists():
            folder.mkdir()
            subprocess.run([found, "--install", "-s", folder], check=True)
        return folder

    def env_of(self, user):
        return variables(self.folder / "deploy" / "secrets" / f"{user}.env") | {"PERDURE_NATS_URL": self.url}

    def settings_of(self, user):
        ours = {name: it for name, it in self.env_of(user).items() if name.startswith("PERDURE_")}
        return Settings(**{name.removeprefix("PERDURE_").lower(): it for name, it in ours.items()})

    def client(self, user, sender=None):
        password = self.env_of(user)["PERDURE_NATS_PASSWORD"]
        return Client(self.url.replace("//", f"//{user}:{password}@"), sender=sender or user)

    def admin(self, user="admin"):
        return Admin.connect(self.settings_of(user))


@pytest.fixture
async def composed(tmp_path):
    composed = Composed(tmp_path)
    try:
        yield composed
    finally:
        await composed.deployment.stop(grace=0)
        print("\n".join(it for it in composed.output if "[INF]" not in it)[-5_000:])


def resolved(folder, *files):
    ours = shutil.which(ROOT / ".tools" / "compose" / "bin" / "docker-compose")
    plugin = (
        shutil.which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    )
    argv = needed([ours] if ours else plugin and ["docker", "compose"], "Docker Compose")
    finished = subprocess.run([*argv, *files, "config", "--format", "json"], cwd=folder, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    return json.loads(finished.stdout)["services"]

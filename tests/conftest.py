import gc
import json
import logging
import os
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager

import pytest

from perdure.hosting.collector import collect_seldom
from rig.chat_api import ChatApi
from rig.messages_api import MessagesApi
from rig.processes import ROOT, Cluster, jetstream_config, nats_server, needed, version_of
from rig.services import Rig

# A shell starts a background job with Ctrl-C ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_KEY = os.environ.get("PERDURE_TEST_ANTHROPIC") and os.environ.get("ANTHROPIC_API_KEY")

collect_seldom()


def pytest_runtest_setup():
    """To walk all that earlier tests have left would stop the services of this one for longer than their leases."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """No test reaches a real model, or a developer's own deployment, by accident."""
    for name in list(os.environ):
        if name.startswith(("PERDURE_", "ANTHROPIC_", "OPENAI_")) and name != "PERDURE_NATS_SERVER":
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")


@pytest.fixture(autouse=True)
def children_without_aiohttp(monkeypatch):
    """As in a plain install. nats-py imports it wherever it finds it, which is a seventh of each process's start."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "rig" / "no_websocket"), prepend=os.pathsep)


@contextmanager
def running_nats(program, folder):
    (folder / "nats.conf").write_text(f"max_payload: 8MB\n{jetstream_config(program)}")
    argv = ["-c", "nats.conf", "-js", "-sd", ".", "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", ".", "-l", "log"]
    with subprocess.Popen([program, *argv], cwd=folder) as server:
        try:
            while not (ports := [text for path in folder.glob("*.ports") if (text := path.read_text())]):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.01)
            yield json.loads(ports[0])["nats"][0]
        finally:
            server.kill()


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    with running_nats(nats_server(), tmp_path_factory.mktemp("nats")) as url:
        yield url


@pytest.fixture(scope="session")
def oldest_nats_url(tmp_path_factory):
    found = subprocess.run(["sh", "scripts/nats-server.sh", "oldest"], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    program = needed(found.stdout.strip(), "The oldest supported nats-server")
    with running_nats(program, tmp_path_factory.mktemp("oldest-nats")) as url:
        yield url


@pytest.fixture
def server_with_batches():
    needed(version_of(nats_server()) >= (2, 15), "nats-server 2.15 or later")


@pytest.fixture
async def rig(nats_url, caplog, tmp_path):
    async with Rig(nats_url, f"t{uuid.uuid4().hex[:10]}") as rig:
        rig.settings["index"] = tmp_path / "index.sqlite"
        yield rig
    faults = [it for it in caplog.get_records("call") if it.levelno >= logging.ERROR and it.exc_info]
    assert not faults, "a service hit an exception of its own"


@pytest.fixture
async def cluster(tmp_path):
    async with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
async def api(monkeypatch):
    async with MessagesApi() as api:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "local")
        yield api
    assert not api.refusals


@pytest.fixture
async def chat_api():
    async with ChatApi() as api:
        yield api
    assert not api.refusals

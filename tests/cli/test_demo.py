"""`perdure demo`, and the files that ship."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import zipfile

import pytest

from rig.messages_api import Error, Reply, results, text, use
from rig.processes import ROOT, perdure
from rig.waiting import until


def survivors(output):
    pids = [int(pid) for pid in re.findall(r"pid (\d+)", output)]
    assert len(pids) >= 4
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(map(str, pids))], capture_output=True, text=True)
    return [state for state in states.stdout.split() if not state.startswith("Z")]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The built wheel, ahead of the checkout on the path."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
        tops = {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name}
    assert tops == {"perdure", *(f"perdure_{it}" for it in ("shared", "agent", "workflow", "notifier", "console"))}
    return folder / "site"


async def test_the_demo_from_a_wheel(installed, tmp_path):
    finished = await perdure("demo", env={"PYTHONPATH": str(installed)}, cwd=tmp_path)

    assert finished.status == 0, finished
    for words in ("scripted model", "SIGKILL", "taken_over", '"title": "Outages this quarter"', "notified"):
        assert words in finished.out
    assert finished.out.count("tool_returned") == 1
    assert not survivors(finished.out) and not list(tmp_path.iterdir())


async def test_with_a_key_the_demo_uses_claude(api):
    draft = text({"title": "By Claude", "summary": "s", "findings": ["f"]})
    first = iter([lambda: asyncio.sleep(3)])  # it may be the successor's, so it must end
    api.respond = lambda it: Reply([draft], midway=next(first, None)) if results(it) else use("search_notes", query="x")

    finished = await perdure("demo")

    assert (finished.status, "Using Claude" in finished.out, "By Claude" in finished.out) == (0, True, True)


async def test_with_a_bad_key_the_demo_says_so(api):
    api.respond = lambda request: Error(401, "authentication_error", "invalid x-api-key")

    finished = await perdure("demo")

    assert finished.status == 1 and "invalid x-api-key" in finished.err and not survivors(finished.out)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupted_demo_leaves_no_process(number):
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    demo = await asyncio.create_subprocess_exec(sys.executable, "-m", "perdure", "demo", **pipes)
    output = (await demo.stdout.readuntil(b"takes over")).decode()

    os.kill(demo.pid, number)

    assert b"Traceback" not in (await demo.communicate())[1]
    assert demo.returncode != 0
    await until(lambda: not survivors(output), 0)


async def test_init_from_a_wheel_writes_an_app_whose_test_passes(installed, tmp_path):
    env = {"PYTHONPATH": str(installed)}

    assert (await perdure("init", "shop", env=env, cwd=tmp_path)).status == 0

    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path / "shop", env=os.environ | env, capture_output=True
    )
    assert b"1 passed" in tested.stdout, tested
    assert "not an empty folder" in (await perdure("init", "shop", env=env, cwd=tmp_path)).err
    assert not list(installed.rglob("secrets"))


async def test_the_refunds_demo_from_a_wheel(installed, tmp_path):
    finished = await perdure("demo", "refunds", env={"PYTHONPATH": str(installed)}, cwd=tmp_path)

    assert finished.status == 0, finished
    for words in ("from another process", "SIGKILL", "taken_over", "Payments at the bank: 1"):
        assert words in finished.out
    assert not survivors(finished.out)

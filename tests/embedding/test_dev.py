"""`perdure dev` as the daily loop: edits, mistakes, tracebacks and debuggers."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest

from perdure import Agent, App, Client, Retry, Step, action, workflow
from perdure.hosting import telemetry
from perdure.testing import ScriptedModel, tool_call
from rig.bus import Bare
from rig.ports import free_ports
from rig.processes import ROOT, perdure
from rig.waiting import reaches, until

APP = """
from perdure import App, Step, workflow
from .words import greet

@workflow
async def hello(step: Step) -> str:
    await step.wait_for_signal("go")
    return await step.do("greet", greet)

app = App(workflows=[hello])
"""

PAUSING = """
import asyncio
from perdure import App, Step, action, workflow

@action(timeout=1)
async def pay(amount: int) -> int:
    breakpoint()
    await asyncio.sleep(0.01)
    return amount

def in_a_thread(amount: int) -> int:
    breakpoint(header="in a thread")
    return amount

@workflow
async def job(step: Step) -> int:
    return await step.act("pay", pay, 20) + await step.do("thread", in_a_thread, 22, timeout=1)

app = App(workflows=[job], actions=[pay])
"""


class Dev:
    def __init__(self, process):
        self.process = process

    async def says(self, words):
        said = (await self.process.stdout.readuntil(words.encode())).decode()
        print(said)
        return said


@pytest.fixture
def dev(monkeypatch):
    monkeypatch.setenv("PERDURE_NATS_URL", f"nats://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")

    @asynccontextmanager
    async def run(folder, *args):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        argv = sys.executable, "-m", "perdure", "dev", "--port", "0", *args
        running = Dev(await asyncio.create_subprocess_exec(*argv, cwd=folder, **pipes))
        try:
            await running.says("All ready")
            yield running
        finally:
            running.process.send_signal(signal.SIGINT)
            print(last_words := (await running.process.communicate())[0].decode())
        assert running.process.returncode == 0 and "Traceback" not in last_words

    return run


async def test_an_edit_is_reloaded_and_a_broken_one_keeps_the_deployment(dev, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/app.py").write_text(APP)
    words = tmp_path / "shop/words.py"
    words.write_text("def greet():\n    breakpoint()\n    return 'one'\n")

    (port,) = free_ports(1)
    through_a_shell = f"sh -c 'python -m http.server --bind 127.0.0.1 {port}; true'"

    async with dev(tmp_path, "shop/app.py:app", "--run", through_a_shell) as running, Client() as client:
        await running.says("Serving HTTP")
        first, second = [await client.start("hello") for _ in range(2)]
        words.write_text("def greet(:\n")
        assert "SyntaxError" in await running.says("The earlier code goes on")
        await first.signal("go")
        assert await first.result() == "one"
        await running.says("use `perdure dev --in-process`")

        words.write_text("import time\nprint('hangs')\ntime.sleep(1000)\n")
        await running.says("hangs")
        words.write_text("def greet():\n    return 'two'\n")
        if "Serving HTTP" not in await running.says("Reloaded."):
            await running.says("Serving HTTP")
        await second.signal("go")
        assert await second.result() == "two"
        assert len(await client.runs()) == 2


async def test_a_pause_in_the_debugger_loses_no_lease_and_is_no_timeout(dev, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_LEASE", "0.5")
    (tmp_path / "app.py").write_text(PAUSING)

    async with dev(tmp_path, "app.py:app", "--in-process") as running, Client() as client:
        run = await client.start("job", id="r")
        for amount in ("20", "22"):
            await running.says("(Pdb) ")
            running.process.stdin.write(b"!__import__('time').sleep(1.6)\np amount * 100\ncontinue\n")
            await running.says(f"{amount}00\n(Pdb) ")
        assert await run.result() == 42

        bare = await Bare.connect(os.environ["PERDURE_NATS_URL"], "perdure")
        happened = {it["type"] for it in await bare.events(">")}
        await bare.nats.close()
    assert "completed" in happened and not happened & {"taken_over", "step_failed", "doubted", "action_in_doubt"}


STOPPING = """
import asyncio, os, signal
from contextlib import asynccontextmanager
from perdure import App, Retry, Step, workflow

@asynccontextmanager
async def resources():
    yield
    print("the pool is closed")

async def stop_every_thread() -> int:
    print("stopping")
    os.kill(os.getpid(), signal.SIGSTOP)
    await asyncio.sleep(0.01)
    return 42

@workflow
async def job(step: Step) -> int:
    return await step.do("stop", stop_every_thread, timeout=1.5, retry=Retry(0))

app = App(workflows=[job], lifespan=resources)
"""


async def test_nor_is_a_pause_of_every_thread_as_an_editors_debugger_makes(dev, tmp_path):
    (tmp_path / "app.py").write_text(STOPPING)

    async with dev(tmp_path, "app.py:app", "--in-process") as running, Client() as client:
        run = await client.start("job")
        await running.says("stopping")
        await asyncio.sleep(2)  # the pause itself
        running.process.send_signal(signal.SIGCONT)
        assert await run.result() == 42


async def test_a_real_service_closes_its_resources_at_sigterm(cluster, tmp_path):
    (tmp_path / "app.py").write_text(STOPPING)
    service = await cluster.deployment.start_service("workflow", f"{tmp_path}/app.py:app")

    await service.stop(grace=30)

    await until(lambda: "the pool is closed" in service.lines)
    assert service.process.returncode == 0


async def test_the_claims_example_runs_with_one_command(dev, tmp_path):
    folder = shutil.copytree(ROOT / "examples/claims", tmp_path / "claims", ignore=shutil.ignore_patterns(".*", "*.db"))
    (port,) = free_ports(1)

    async with (
        dev(folder, "app.py:app", "--run", f"uvicorn web:api --port {port}") as running,
        httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, auth=("max@acme", "")) as http,
    ):

        async def listed(path, **wanted):
            return [it for it in (await http.get(path)).json() if wanted.items() <= it.items()]

        await running.says("Uvicorn running")
        pdf = {"pdf": (folder / "claim.pdf").read_bytes()}
        await http.post("/claims", data={"id": "C-1", "customer": "Dana"}, files=pdf, auth=("ana@acme", ""))
        await until(lambda: listed("/claims", status="read"))
        await http.post("/nightly")
        (approval,) = await until(lambda: listed("/approvals"))
        for manager in ("max@acme", "eve@acme"):
            await http.post("/approvals", json={"id": approval["id"], "approved": True}, auth=(manager, ""))
        await running.says("the bank pays Dana 420.50")


def test_the_claims_example_passes_its_own_tests():
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    tested = subprocess.run(argv, cwd=ROOT / "examples/claims", capture_output=True, text=True)

    assert tested.returncode == 0 and " passed" in tested.stdout, tested.stdout


@pytest.mark.parametrize("reference", ["shop/jobs/app.py:app", "shop.jobs.app:app"])
async def test_relative_imports_work_and_import_nothing_twice(tmp_path, reference):
    (tmp_path / "shop/jobs").mkdir(parents=True)
    for package in ("shop", "shop/jobs"):
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "shop/words.py").write_text("def greet(): ...\n")
    twice = "import shop.words\nassert shop.words.greet is greet\n"
    (tmp_path / "shop/jobs/app.py").write_text(APP.replace(".words", "..words") + twice)

    finished = await perdure("asyncapi", reference, cwd=tmp_path)

    assert finished.status == 0 and "hello" in finished.out, finished.err


EITHER_WAY = "try:\n    from .words import greet\nexcept ImportError:\n    from words import greet"
GUARDED = APP.replace("from .words import greet", EITHER_WAY)


@pytest.mark.parametrize(
    ("folder", "source"),
    [("app", APP), ("anthropic", f"{APP}from anthropic import Anthropic"), ("v1.2", APP), ("app", GUARDED)],
    ids=lambda it: it[:5].strip(),
)
async def test_they_work_whatever_the_folder_is_called(tmp_path, folder, source):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "words.py").write_text("def greet(): ...\n")
    (tmp_path / folder / "app.py").write_text(source)

    finished = await perdure("asyncapi", "app.py:app", cwd=tmp_path / folder)

    assert finished.status == 0, finished.err


async def test_an_exception_is_logged_with_its_traceback_and_show_prints_it(rig, caplog):
    def raising(name):
        def broken(argument=None) -> None:
            raise LookupError(f"in the {name}")

        return broken

    clerk = Agent("clerk", model=ScriptedModel([[tool_call("look"), tool_call("pay")], "Done."]))
    clerk.tool(name="look")(raising("tool"))
    clerk.action(name="pay")(lambda: None).check(raising("check"))
    clerk.after_step(raising("hook"))
    send = action(name="send")(raising("action"))

    @workflow
    async def job(step: Step) -> None:
        await step.do("fetch", raising("step"), retry=Retry(retries=1, delay=0))

    @workflow
    async def sending(step: Step) -> None:
        await step.act("send", send)

    client = await rig.serve(app=App(agents=[clerk], workflows=[job, sending], actions=[send]))
    await client.conversation(clerk, "c").run_turn("Go")
    await reaches(await client.start(job, id="r"), "errored")
    await client.start(sending, id="r")
    await rig.bare.sees(">", "action_in_doubt")

    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
    commands = (perdure("show", *it, env=env) for it in (("clerk", "c"), ("job", "r"), ("sending", "r")))
    shown = "".join(it.out for it in await asyncio.gather(*commands))
    for name in ("tool", "check", "hook", "step", "action"):
        ending = f'raise LookupError(f"in the {{name}}")\n    LookupError: in the {name}'
        assert ending in caplog.text and shown.count(ending) == 1, name
    record = next(it for it in caplog.records if "step 'fetch'" in it.getMessage())
    assert json.loads(telemetry._Formatter("workflow", True).format(record))["exception"].startswith("Traceback")

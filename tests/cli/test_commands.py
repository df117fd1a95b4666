"""The command line, as a user runs it."""

import asyncio
import json
import re
import signal
import socket
import sys
from datetime import UTC, datetime

import httpx2
import pytest
from pydantic import BaseModel

from perdure import Agent, Step, workflow
from perdure.cli.arguments import read_time
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.errors import Refusal
from rig.ports import free_ports
from rig.processes import ROOT, perdure
from rig.waiting import reaches, until

EXAMPLE = "examples/report/app.py:app"


class Order(BaseModel):
    item: str


@workflow
async def order(step: Step, params: Order) -> str:
    note = await step.wait_for_signal("note")
    await step.wait_for_approval("ship", about=params)
    return f"{params.item} {note}"


helper = Agent("helper", model=ScriptedModel([tool_call("look"), "Hello \x1b[2J[bold]there"]))
helper.tool(name="look")(lambda: "nothing")


@pytest.fixture
async def cli(rig):
    await rig.serve(order, helper, services=["agent", "workflow", "notifier", "console"])

    async def run(*args, status=0, **options):
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
        finished = await perdure(*args, env=env, **options)
        assert finished.status == status, finished
        return finished.err if status else finished.out

    return run


def is_one_line(finished, *words):
    assert finished.status == 1 and finished.err.count("\n") == 1, finished
    return all(word in finished.err for word in words)


async def test_a_run_from_start_to_end(rig, cli, tmp_path):
    (tmp_path / "in.json").write_bytes('{"item": "café"}\r\n'.encode("utf-8-sig"))
    run = rig.client.get_run(order, "r 1")

    assert await cli("start", "order", "--input", f"@{tmp_path}/in.json", "--id", "r 1") == "started order r 1\n"
    await reaches(run, "waiting")
    assert "waits for a signal, at the step note\n" in await cli("show", "order", "r 1")
    await cli("signal", "order", "r 1", "note", '"gift"')
    await rig.bare.sees(">", "approval_requested")
    (approval,) = json.loads(await cli("approvals", "--json"))["items"]
    assert f"perdure approve {approval['id']}" in await cli("show", "order", "r 1")
    assert '{"item":"café"}' in await cli("approvals")
    assert await cli("approve", approval["id"], "--reason", "fine") == "approved\n"
    assert "already approved by local" in await cli("reject", approval["id"], status=1)
    await run.result()

    assert await cli("start", "order", "-", "--id", "r 1", "--wait", stdin='{"item": "café"}'.encode()) == "café gift\n"
    assert (
        (await cli("runs", "--status", "completed", "--since", "1h"))
        .splitlines()[1]
        .startswith("order     r 1  completed")
    )
    timeline = await cli("show", "order", "r 1")
    assert timeline.startswith("order r 1: completed") and "fine (by local)" in timeline


async def test_control_from_the_command_line(rig, cli):
    run = await rig.client.start(order, Order(item="x"), id="r")

    for verb, state in [("pause", "paused"), ("resume", "waiting"), ("cancel", "cancelled")]:
        await cli(verb, "order", "r")
        await reaches(run, state)
    await cli("restart", "order", "r", "--from-step", "note")

    assert (await reaches(run, "waiting")).generation == 2


async def test_a_models_words_cannot_drive_the_terminal(cli):
    shown = "Hello \\u001b[2J[bold]there\n"

    assert await cli("submit", "helper", "Hi", "-c", "c", "--wait") == shown
    assert (await cli("chat", "helper", "-c", "c", stdin=b"Again\n")).endswith(f"[look {{}}]\n{shown}")
    assert "\x1b" not in await cli("show", "helper", "c")
    assert (await cli("submissions", "helper")).count("completed") == 2


async def test_mistakes_get_one_line_and_queue_nothing(rig, cli):
    for args, says in [
        (("start", "ordre"), "no service has a workflow named 'ordre' (there is: order)"),
        (("start", "order", "{item: 1}"), "input is not valid JSON"),
        (("start", "order", "a lamp"), """write text as '"some text"'"""),
        (("start", "order", "@missing.json"), "cannot read missing.json"),
        (("start", "order", '{"item": 1}'), "input.item"),
        (("show", "order", "none"), "there is no run 'none'"),
        (("cancel", "helper", "c", "none"), "no submission 'none'"),
        (("runs", "--status", "done"), "status:"),
    ]:
        error = await cli(*args, status=1)
        assert says in error and error.count("\n") == 1
    await rig.bare.drained()


@pytest.mark.parametrize("args", [("start", "report"), ("serve", "workflow", EXAMPLE)])
async def test_without_nats(args):
    finished = await perdure(*args, env={"PERDURE_NATS_URL": "nats://ana:secret@127.0.0.1:1", "PERDURE_NATS_WAIT": "0"})

    assert is_one_line(finished, "cannot reach NATS at nats://127.0.0.1:1") and "secret" not in finished.err


async def test_serve_never_falls_back_to_a_scripted_model(tmp_path):
    assert is_one_line(await perdure("serve", "agent", EXAMPLE, env={"HOME": str(tmp_path)}), "ANTHROPIC_API_KEY")


@pytest.mark.parametrize(
    ("app", "says"),
    [
        ("app", "module:attribute"),
        ("none.py:app", "no file none.py"),
        ("none:app", "No module named 'none'"),
        (f"{ROOT}/examples/report/app.py:ap", "did you mean"),
        ("broken.py:app", "ZeroDivisionError: division by zero (broken.py, line 2)"),
    ],
)
async def test_a_bad_app(tmp_path, app, says):
    (tmp_path / "broken.py").write_text("import os\n1 / 0\n")

    assert is_one_line(await perdure("serve", "workflow", app, cwd=tmp_path), says)


async def test_dev_runs_everything_and_keeps_its_data(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("PERDURE_NATS_URL", f"nats://127.0.0.1:{probe.getsockname()[1]}")
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))

    for command, says in [(("start", "napper", "600", "--id", "r"), "started"), (("runs",), "napper    r   waiting")]:
        argv = sys.executable, "-m", "perdure", "dev", f"{ROOT}/tests/apps/hazards.py:app"
        dev = await asyncio.create_subprocess_exec(*argv, cwd=tmp_path, stdout=asyncio.subprocess.PIPE)
        try:
            link = re.search(r"http://127\S+token=\S+", (await dev.stdout.readuntil(b"All ready")).decode())[0]
            assert says in (await perdure(*command)).out
            if command == ("runs",):
                assert "is in use: stop the `perdure dev`" in (await perdure(*argv[3:])).err
            async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
                assert "napper / " in (await browser.get(f"{link}&next=/runs")).text
        finally:
            dev.send_signal(signal.SIGINT)
            assert await dev.wait() == 0


async def test_dev_moves_the_console_if_its_port_is_taken_while_it_starts(tmp_path, monkeypatch):
    nats, console = free_ports(2)
    monkeypatch.setenv("PERDURE_NATS_URL", f"nats://127.0.0.1:{nats}")
    chosen, taken = tmp_path / ".perdure" / "nats.conf", tmp_path / "taken"
    (tmp_path / "app.py").write_text(
        "import os, time, perdure\n"
        f"while os.path.exists({str(chosen)!r}) and not os.path.exists({str(taken)!r}):\n"
        "    time.sleep(0.05)\n"
        "app = perdure.App()\n"
    )
    argv = sys.executable, "-m", "perdure", "dev", "app.py:app", "--port", str(console)
    dev = await asyncio.create_subprocess_exec(*argv, cwd=tmp_path, stdout=asyncio.subprocess.PIPE)
    try:
        await until(chosen.exists)
        with socket.create_server(("127.0.0.1", console)):
            taken.touch()
            assert f":{console}/sign-in" not in (await dev.stdout.readuntil(b"All ready")).decode()
    finally:
        dev.send_signal(signal.SIGINT)
        assert await dev.wait() == 0


@pytest.mark.parametrize("text", ["2026-03-01T14:30Z", "2026-03-01 15:30+01:00", "2026/3/1 14:30 UTC"])
def test_times_in_their_ordinary_spellings(text):
    assert read_time(text, "--since") == datetime(2026, 3, 1, 14, 30, tzinfo=UTC)


def test_an_ambiguous_date_is_not_guessed():
    with pytest.raises(Refusal, match="day or month first"):
        read_time("01/02/2026", "--since")


async def test_a_priority_is_given_to_a_run_and_to_a_turn(rig, cli):
    await cli("start", "order", "--input", '{"item": "tea"}', "--id", "r", "--priority", "7")
    await cli("submit", "helper", "Hi", "--conversation", "c", "--priority", "-3")

    (started,) = await rig.bare.events("workflow.order.r", "started")
    (submitted,) = await rig.bare.events("agent.helper.c", "submitted")
    assert (started["lineage"]["priority"], submitted["lineage"]["priority"]) == (7, -3)

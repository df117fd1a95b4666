"""The shell examples, typed into a shell beside a running `perdure dev`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs.pages import examples
from docs.terminal import Terminal
from perdure import Client, PerdureError
from rig.bus import Bare
from rig.ports import free_ports
from rig.processes import ROOT, needed
from rig.waiting import reaches, until

DRAFT = {"title": "Outages", "summary": "Few."}
WHAT_THE_OTHER_PAGES_NAME = """
from perdure import NonRetryable, Schedule
from perdure.testing import ScriptedModel, tool_call

support = Agent("support", model=ScriptedModel([tool_call("pay"), "Done."]))

@support.action
def pay() -> str:
    raise ConnectionResetError

def ops(notice):
    raise NonRetryable("gone")

digest = Schedule("digest", "0 0 1 1 *", workflow=report, input="the year")
app = App(agents=[analyst, support], workflows=[report], channels={"ops": ops}, schedules=[digest])
"""


@pytest.fixture
def terminal(tmp_path, monkeypatch, api):
    api.respond = lambda request: DRAFT
    monkeypatch.setenv("PERDURE_NATS_URL", f"nats://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "app.py").write_text(examples("README")[0] + WHAT_THE_OTHER_PAGES_NAME)
    return Terminal(tmp_path)


@pytest.mark.timeout(300)
async def test_a_tour_of_every_page(terminal, monkeypatch):
    """As one test, since starting a deployment takes longer than any page."""
    needed(shutil.which("curl"), "curl")
    _, readme = examples("README", "sh")
    key, dev, *commands = readme.splitlines()
    async with terminal.meanwhile(f"{key}\n{dev}", b"All ready") as said, Client() as client:
        await readme_and_wire(terminal, client, commands)
        await console(terminal, client, re.search(r"http://[\d.:]+", said)[0])
        await actions_notices_and_schedules(terminal, client)
        await audit(terminal, client)


async def readme_and_wire(terminal, client, commands):
    start, *looking = commands
    await terminal.type(start)
    await reaches(client.get_run("report", "r-1"), "waiting")
    await until(client.approvals)
    assert re.search(r"workflow\.report\.r-1\.\w+.*draft", await terminal.type("\n".join(looking)), re.S)

    # The `nats` program is not in Debian, so its three lines are sent as they stand by a bare client.
    (wire,) = examples("wire", "sh")
    sub, pub, request = (shlex.split(line)[2:] for line in wire.splitlines())
    nats = (await Bare.connect(os.environ["PERDURE_NATS_URL"], "perdure")).nats
    receipts = await nats.subscribe(sub[0])
    await nats.publish(pub[0], pub[1].encode())
    assert json.loads((await receipts.next_msg(30)).data) == {"ok": True, "id": "r-1", "duplicate": True}
    assert json.loads((await nats.request(request[0], request[1].encode(), 30)).data)["status"] == "waiting"
    await nats.close()


async def console(terminal, client, url):
    tokens, requests = examples("console", "sh")
    make, revoke = tokens.splitlines()
    token = (await terminal.type(f"{make.partition('#')[0]} 2>/dev/null")).split()[-1]
    script = f"TOKEN={token} ID={(await client.approvals())[0].id}\n{requests.replace('http://localhost:8080', url)}"

    async with terminal.meanwhile(script, b'"type":"completed"') as said:
        assert '"output":{"title":"Outages"' in said
    await terminal.type(revoke)
    assert "problem" in await terminal.type(f"curl -si -H 'Authorization: Bearer {token}' {url}/api/runs")


async def actions_notices_and_schedules(terminal, client):
    (settle,), (resend,), (schedules,) = (examples(page, "sh") for page in ("actions", "notices", "schedules"))
    conversation = client.conversation("support", "c-1")
    submission = await conversation.run_turn("Pay", mode="submit")
    await conversation.notice("Hello", channel="ops")
    (doubt,), (delivery,) = await until(client.in_doubt), await until(lambda: client.deliveries(status="failed"))

    assert doubt.id in await terminal.type(settle, ID=doubt.id)
    assert [it.output for it in (await submission.result()).actions] == ["payment 17"]
    assert delivery.id in await terminal.type(resend, ID=delivery.id)
    await terminal.type(schedules)
    assert [it.paused for it in await client.schedules()] == [True]


async def audit(terminal, client):
    reading, anchoring, removing, _ = examples("audit", "sh")  # the tests of restoring type the last
    (script,) = examples("audit")
    assert "payment 17" in await terminal.type(reading)
    assert "payment 17" in (terminal.folder / "report.html").read_text()
    assert "chains hold" in await terminal.type(f"zcat log.jsonl.gz | python -c {shlex.quote(script)} /dev/stdin")
    anchor, verify = anchoring.splitlines()
    await terminal.type(anchor)
    await terminal.type(verify, KEY=json.loads((terminal.folder / "anchor.json").read_text())["public_key"])
    await terminal.type(removing)
    with pytest.raises(PerdureError, match="erased"):
        await client.conversation("support", "c-1").history()


def test_the_examples_that_need_a_clone_or_docker_name_real_targets():
    """Other tests run the demo, and the compose file's commands."""
    (targets, _), (deploying,) = examples("README", "sh"), examples("operations", "sh")
    lines = [shlex.split(it, comments=True) for it in (targets + deploying).splitlines() if it.startswith("make")]
    plans = [subprocess.check_output([*it, "--dry-run"], cwd=ROOT, text=True) for it in lines]

    for plan, expected in zip(plans, ("perdure demo", "pytest", '"../shop/app.py:app"'), strict=True):
        assert expected in plan

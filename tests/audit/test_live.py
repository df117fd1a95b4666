"""Exporting, verifying, replaying and reporting on a live log."""

import asyncio
import csv
import io
import json

import pytest
from pydantic import BaseModel

from audit.conftest import FIXTURE, faults_in
from perdure import Agent, Claude, Retry, Step, workflow
from perdure.audit import exports, replay
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Live
from perdure_shared.domain.address import Address
from perdure_shared.limits import MIB
from rig.messages_api import Error, Reply, said, text, thinking, use
from rig.waiting import reaches, refused, until


def aggregates(path):
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    return sorted({".".join(it["commit"]["aggregate"].split(".")[:2]) for it in lines if "commit" in it})


async def test_every_cut_is_consistent_while_services_run(office, tmp_path):
    await office.open()
    load = asyncio.gather(*(office.ana.start("payout", f"p{n % 5} {n % 3 + 1}") for n in range(20)))
    ends = set()

    while sum(it.status == "completed" for it in await office.ana.runs("payout")) < 20:
        with exports.creating(str(tmp_path / "cut"), is_export=True) as file:
            ends.add((await exports.write(await Live.of(office.admin.world), file)).lines)
        assert await faults_in(tmp_path / "cut") == []

    await load
    assert len(ends) > 1


async def test_large_payloads_strays_and_filters(office, tmp_path):
    await office.open()
    await (await office.ana.start("file_away", "é" * MIB, id="big")).result()
    between = office.admin.world.clock.now().isoformat()
    await office.payout("bob 250", "r 1")
    await office.rig.bare.js.publish(f"{office.rig.namespace}.log.workflow.payout.x", b"\xff\n")

    await asyncio.gather(
        office.cli("audit", "export", "all.jsonl.gz"),
        office.cli("audit", "export", "run.jsonl", "--run", "payout/r 1"),
        office.cli("audit", "export", "early.jsonl", "--until", between),
    )
    piped = await office.cli("audit", "export", "-")

    assert "é" * MIB in piped and (tmp_path / "all.jsonl.gz").read_bytes()[:2] == b"\x1f\x8b"
    verified = await office.cli("audit", "verify", "-", stdin=piped.encode())
    assert "stray: line" in verified and "verified:" in verified
    assert aggregates(tmp_path / "early.jsonl") == ["schedule.leap", "workflow.file_away"]
    assert aggregates(tmp_path / "run.jsonl") == [
        "agent.clerk",
        "channel.ops",
        "ledger.pay",
        "workflow.file_away",
        "workflow.payout",
    ]
    assert "é" not in (tmp_path / "run.jsonl").read_text()
    assert [await faults_in(tmp_path / name) for name in ("all.jsonl.gz", "run.jsonl", "early.jsonl")] == [[]] * 3
    assert "no run 'nope'" in await office.cli("audit", "export", "x", "--run", "payout/nope", status=1)
    assert not (tmp_path / "x").exists()


async def test_what_is_deleted_from_the_live_log_is_named(office):
    await office.open()
    await (await office.ana.start("file_away", "x" * MIB, id="big")).result()
    await office.payout("bob 5", "r")
    await office.rig.stop()
    bare = office.rig.bare
    await office.admin.log.purge(f"{office.rig.namespace}.log.channel.>")
    await bare.js.delete_msg(bare.stream("LOG"), (await bare.records("workflow.payout.r"))[1].seq)
    await office.admin.payloads.delete(await anext(office.admin.payloads.names()))

    output = await office.cli("audit", "verify", status=1)

    for words in ("no tombstone accounts", "workflow.payout.r, version 3: version 2 should come here", "is missing"):
        assert words in output


class Answer(BaseModel):
    ok: bool


@pytest.mark.parametrize("cache", [True, False])
async def test_replay_shows_exactly_what_the_messages_server_was_sent(office, rig, api, cache):
    model = Claude("claude-x", cache=cache)
    agent = Agent("bot", "Be brief.", model=model, compact_at=1000, retry=Retry(delay=0.01), tool_result_limit=40)
    agent.tool(name="look")(lambda: "long " * 100)
    api.script(
        [thinking(), use("look")],
        Error(529, "overloaded_error"),
        Reply([text("First.")], input_tokens=5000),
        Error(529, "overloaded_error"),
        "A summary.",
        "not JSON",
        text({"ok": True}),
    )
    chat = (await rig.serve(agent)).conversation(agent, "c")
    await chat.run_turn("One")
    await chat.notice("Heed", inform_model=True)
    await chat.run_turn("Two", output=Answer)
    await office.cli("audit", "export", "log")
    await rig.stop()

    shown = json.loads(await office.cli("audit", "replay", "log", "--conversation", "bot/c", "--json"))

    assert [it["body"] | {"stream": True} for it in shown["requests"]] == api.requests and len(api.requests) == 7
    assert all(it["exact"] for it in shown["requests"]) and "Summarize" in said(api.requests[3])[0]
    first = shown["requests"][0]["version"]
    early = await office.cli("audit", "replay", "--conversation", "bot/c", "--at", str(first))
    assert "bot c: running" in early and early.count("exactly as sent") == 1 and "First." not in early


async def test_a_run_is_rebuilt_at_a_version_or_a_time():
    log_copy, address = await LogCopy.of(exports.Export(str(FIXTURE))), Address("workflow", "payout", "done")
    whole = await replay.rebuild(log_copy, address, None)
    waiting = await replay.rebuild(log_copy, address, 2)

    assert (whole.status()["output"], waiting.status()["status"]) == ("Done.", "waiting")
    assert (await replay.rebuild(log_copy, address, waiting.at)).commits == waiting.commits
    await refused(replay.rebuild(log_copy, address, 0), "not_found")


async def test_replay_with_an_app_reports_every_divergence_and_calls_nothing(office, tmp_path):
    calls = []

    def build(first="a", result=1):
        @workflow
        async def flow(step: Step) -> int:
            await step.do(first, calls.append, 1)
            await step.wait_for_signal("go")
            return result

        return flow

    client = await office.rig.serve(build())
    runs = [await client.start("flow", id=id) for id in ("cancelled", "done", "waiting")]
    for run in runs:
        await reaches(run, "waiting")
    await runs[0].cancel()
    await runs[1].signal("go")
    await runs[1].result()
    log_copy = await LogCopy.of(await Live.of(office.admin.world))

    async def problems(**workflows):
        return {address.id: problem async for address, problem in replay.divergences(log_copy, workflows) if problem}

    assert await problems(flow=build()) == {}
    assert ["step 'a' is in its history" in it for it in (await problems(flow=build("b"))).values()] == [True] * 3
    assert await problems(flow=build(result=2)) == {
        "done": "run 'done' of workflow 'flow' returned 1, but the code now returns 2"
    }
    assert list(await problems()) == ["waiting"] and len(calls) == 3
    (tmp_path / "new.py").write_text("from perdure import App\napp = App()")
    assert "divergences: 1" in await office.cli("audit", "replay", "--app", "new.py:app", status=1)


async def test_the_report_answers_the_usual_questions_and_text_stays_text(office, tmp_path):
    await office.open()
    hostile = "=HYPERLINK(1) <script>x</script>\x1b[2J"
    await office.payout("bob 250")
    await (await office.rig.client_of("eve")).conversation("clerk", hostile).run_turn("eve 5")
    doubted = await office.ana.conversation("clerk").run_turn("bob 13", "submit")
    await office.ops.settle((await until(office.ops.in_doubt))[0], happened=True, result="by hand", reason=hostile)
    await doubted.result()

    as_json, as_csv, table, _ = await asyncio.gather(
        office.cli("audit", "report", "--json"),
        office.cli("audit", "report", "--format", "csv"),
        office.cli("audit", "report"),
        office.cli("audit", "report", "-o", "page.html"),
    )

    report = json.loads(as_json)
    assert [(it["requester"], it["approver"], it["input"]["amount"], it["outcome"]) for it in report["actions"]] == [
        ("ana", "max", 250, "settled"),
        ("eve", None, 5, "forbidden"),
        ("ana", None, 13, "settled"),
    ]
    assert [(it["principal"], it["missing"], it["conversation"]) for it in report["denials"]] == [
        ("eve", "pay", hostile)
    ]
    assert [(it["outcome"], it["settled_by"]) for it in report["doubts"]] == [("happened", "ops")]
    assert [(it["principal"], it["calls"], it["input_tokens"]) for it in report["usage"]] == [
        ("ana", 4, 40),
        ("eve", 2, 20),
    ]
    assert list(csv.DictReader(io.StringIO(as_csv[1:])))[1]["conversation"].startswith("'=HYPERLINK")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page.replace("http-equiv", "")
    assert "\x1b" not in as_json + as_csv + table + page and "verifies" in table

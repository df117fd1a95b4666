"""The HTTP API."""

import html
import json
import re
from urllib.parse import quote

import pytest

from rig.messages_api import Reply, text
from rig.waiting import Gate, reaches, until

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


async def events(client, path, until_one_has, last=None):
    found, event = [], {}
    async with client.stream("GET", path, headers={"Last-Event-ID": last} if last else {}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        async for line in response.aiter_lines():
            name, _, value = line.partition(": ")
            event[name] = value
            if name == "data":
                found.append(event | {"data": json.loads(value)})
                if until_one_has in value:
                    return found


async def test_the_log_records_the_person_and_the_scopes_are_those_of_the_bus(console):
    turn, approval = await console.ask_for(250)
    ana, max = console.http("ana"), console.http("max")
    inbox = await events(max, "/api/inbox/events", approval.id)
    assert inbox[-1]["data"] == {"approvals": [approval.id], "doubts": []}

    assert (await ana.post(f"/api/approvals/{approval.id}/approve")).status_code == 403
    assert (await max.get("/api/conversations/support/c")).status_code == 403
    assert (await ana.post("/api/runs/echo", json={"input": "x", "on_behalf_of": "ops"})).status_code == 400
    assert (await max.post(f"/api/approvals/{approval.id}/approve", json={"reason": "Fine"})).status_code == 200
    await turn.result()

    commits = (await ana.get("/api/conversations/support/c/commits")).json()["commits"]
    (decision,) = [it for it in commits if it["events"][0]["type"] == "approved"]
    assert (decision["by"]["sender"], decision["by"]["principal"]) == ("_console", "max")
    assert (await ana.get("/api/conversations/support/c/verify")).json()["commits"] >= len(commits)
    before = await ana.get("/api/conversations/support/c", params={"at": decision["version"] - 1})
    assert [it["id"] for it in before.json()["approvals"]] == [approval.id]


async def test_the_inbox_has_a_doubt_only_for_those_who_may_settle_it(console):
    turn, doubt = await console.ask_for(13)
    ana, ops = console.http("ana"), console.http("ops")
    await events(ops, "/api/inbox/events", doubt.id)

    assert (await ana.get("/api/inbox")).json()["doubts"]["items"] == []
    assert [it["id"] for it in (await ana.get("/api/doubts")).json()["items"]] == [doubt.id]
    settled = await ops.post(f"/api/doubts/{doubt.id}/settle", json={"happened": True, "result": "payment 9"})
    assert settled.status_code == 200 and (await turn.result()).output == "The refund is dealt with."


async def test_an_idempotency_key_acts_once_for_each_person(console):
    ana, ops = (console.http(name, **{"Idempotency-Key": "k"}) for name in ("ana", "ops"))
    first, again, other = [(await it.post("/api/runs/echo", json={"input": "wait"})).json() for it in (ana, ana, ops)]

    assert first == again and first["id"] != other["id"]
    assert (await ana.post("/api/runs/echo", json={"input": "something else"})).status_code == 409


async def test_a_run_is_controlled_and_followed_whatever_its_id(console):
    ana, id = console.http("ana"), "a/b ?#%2F.é"
    path, handle = f"/api/runs/echo/{quote(id, safe='')}", console.rig.client.get_run("echo", id)
    await ana.post("/api/runs/echo", json={"id": id, "input": "wait", "metadata": {"shop": 7, "customer": "103"}})
    await reaches(handle, "waiting")
    seen = await events(ana, f"{path}/events", "idled")

    await ana.post(f"{path}/pause?id=another")
    assert (await ana.get(path)).json()["status"] == "paused"
    await ana.post(f"{path}/resume")
    await ana.post(f"{path}/signal", json={"name": "word", "payload": "hello"})

    assert (await ana.get(path, params={"wait": 30})).json()["output"] == "hello"
    seen += await events(ana, f"{path}/events", '"type":"completed"', last=seen[-1]["id"])
    assert [commit for it in seen for commit in it["data"]] == (await ana.get(f"{path}/commits")).json()["commits"]
    await until(lambda: console.rig.client.runs(status="completed"))
    assert [it["id"] for it in (await ana.get("/api/runs?status=completed")).json()["items"]] == [id]
    tags = ("shop=7", "shop=8", "shop=%227%22", "customer=103", "customer=%22103%22")
    assert [len((await ana.get(f"/api/runs?metadata={it}")).json()["items"]) for it in tags] == [1, 0, 0, 1, 1]
    assert sum(it["ended"] for it in (await console.http("ops").get("/api/overview")).json()["activity"]) == 1


async def test_a_replys_stream_resumes_after_the_last_event(console, api):
    ana, gate, words = console.http("ana"), Gate(), "Beginning" + " and on" * 30
    api.script(Reply([text(words)], midway=gate.wait))
    receipt = (await ana.post("/api/conversations/claude/c/submit", json={"prompt": "Hi"})).json()
    path = f"/api/conversations/claude/c/submissions/{receipt['submission_id']}/stream"

    seen = await events(ana, path, "Begin")
    gate.open()
    seen += await events(ana, path, '{"status":"completed"}', last=seen[-1]["id"])

    assert "".join(it["data"]["text"] for it in seen if it["data"].get("type") == "text") == words


async def test_every_error_is_a_problem_that_names_its_cause(console):
    ana, json_body = console.http("ana"), {"Content-Type": "application/json"}
    cases = [
        (ana.get("/api/runs/echo/none"), 404, "none"),
        (ana.post("/api/runs/ecko", json={}), 404, "there is: echo, returns"),
        (ana.post("/api/runs/returns", json={"input": {}}), 400, "order_id"),
        (ana.post("/api/runs/echo", content="{", headers=json_body), 400, "JSON"),
        (ana.post("/api/runs/echo", content=b"1" * (8 * 2**20 + 1)), 413, "bytes"),
        (ana.post("/api/runs/echo", json={"origin": {"agent": "a", "conversation": "c", "x": 1}}), 400, "origin.x"),
        (ana.get("/api/runs?limit=0"), 400, "limit"),
        (ana.get("/api/runs/a.*/x"), 400, "a.*"),
        (ana.get("/api/approvals/nonsense"), 400, "approval"),
        (ana.get("/api/approvals/ledger.x.y.1"), 400, "approval"),
        (ana.get("/api/workflows/_all"), 400, "_all"),
        (ana.get("/api/runs/echo/x?wait=nan"), 400, "wait"),
        (ana.post("/api/runs/echo", json={"input": "x"}, headers={"Idempotency-Key": ""}), 400, "idempotency-key"),
        (ana.get("/api/overview"), 403, "perdure:read"),
        (ana.get("/metrics"), 403, "perdure:read"),
        (ana.delete("/api/me"), 405, "Method"),
        (ana.get("/api/nothing"), 404, "address"),
        (console.http().get("/api/me"), 401, "sign in"),
    ]
    for response, status, cause in [(await request, *rest) for request, *rest in cases]:
        assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
            response.text
        )
        assert response.json()["status"] == status and cause in response.json()["detail"]


async def test_openapi_describes_the_commands_without_the_services_own_fields(console):
    document = (await console.http().get("/openapi.json")).json()
    start = document["paths"]["/api/runs/{name}"]["post"]

    assert "idempotency-key" in [it["name"] for it in start["parameters"]]
    assert "application/problem+json" in start["responses"]["default"]["content"]
    fields = document["components"]["schemas"]["Start"]["properties"]
    assert fields.keys() == {"id", "input", "metadata", "origin", "priority"}
    assert all(it.startswith("/api/") for it in document["paths"])


async def test_a_timeline_is_right_about_steps_whose_values_are_stored_apart(console):
    run = await console.rig.client.start("returns", {"order_id": "x" * 700_000, "amount": 5}, id="big")
    await run.result()

    page = (await console.http("ana").get("/runs/returns/big")).text

    assert page.count('class="badge completed"') == 4 and "The run of echo" in page and len(page) < 100_000
    whole = html.unescape(re.search(r'class="rest" href="([^"]+)"', page)[1])
    assert (await console.http("ana").get(f"{whole}&as=json")).json() == "x" * 700_000
    assert "650,001\u2013700,000 of 700,000 characters" in (await console.http("ana").get(f"{whole}&page=99")).text
    assert (await console.http("max").get(whole)).status_code == 403

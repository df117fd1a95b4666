"""Long-lived runs and people from the command line and the HTTP API, and in the audit's report."""

import asyncio
import json
from urllib.parse import quote

import pytest

from console.conftest import business, unstarted  # noqa: F401
from lives.entities import policy_of
from people.claims import SCOPES, Desk
from perdure import App
from rig.processes import perdure
from rig.waiting import reaches, until

policy = policy_of(every=2)


@pytest.fixture
async def console(unstarted):  # noqa: F811
    desk = Desk().app()
    unstarted.shop.app = lambda: App(
        agents=desk.agents.values(),
        workflows=[policy, *desk.workflows.values()],
        actions=desk.actions.values(),
        scopes=SCOPES,
    )
    return await unstarted.start()


async def waiting_for(handle, what):
    async def first():
        return getattr(await handle.status(), what)

    return (await until(first))[0]


async def test_the_command_line_and_the_report(console):
    rig = console.rig

    async def cli(*args, sender="ana", status=0):
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace, "PERDURE_SENDER": sender}
        done = await perdure(*args, env=env)
        assert done.status == status, done
        return done.out + done.err

    async def an_entity():
        await cli("signal", "policy", "p", "premium", "1", "--start", "{}")
        watching, run = asyncio.create_task(cli("watch", "policy", "p", "--json")), rig.client.get_run(policy, "p")
        for name, payload in (("premium", 2), ("premium", "many"), ("typo", 1)):
            await run.signal(name, payload)
        await rig.bare.sees("workflow.policy.p", "signal_rejected")
        assert "dropped: 1" in await cli("restart", "policy", "p")
        await run.pause()
        for amount in (0, 9):
            await run.signal("premium", amount)
        await run.resume()
        assert json.loads((await watching).splitlines()[-1])["output"] == [1, 2]
        shown = await cli("show", "policy", "p")
        assert "unread signals: 1" in shown and "loaded from here" in shown and " started " not in shown

    async def an_edit():
        run = await rig.client.start("claim", 5000)
        approval = await waiting_for(run, "approvals")
        said = await cli("approve", approval.id, "--changes", '{"amount": 4000}', sender="max")
        assert "changed, and it is now" in said and "needs 1 more" in said
        assert "it needs 2 people, and has max" in await cli("approvals", sender="eve")
        await (await rig.client_of("eve")).approve(await waiting_for(run, "approvals"))
        await run.result()

    async def a_question_and_a_schedule():
        run = await rig.client.start("survey")
        question = await waiting_for(run, "questions")
        assert question.id in await cli("questions")
        await cli("answer", question.id, '{"plate": "B-1"}')
        await cli("schedules", "put", "daily-7", "yearly", "--workflow", "survey")
        assert "forbidden" in await cli("schedules", "delete", "daily-7", "--json", sender="max", status=1)
        await cli("schedules", "delete", "daily-7")

    await asyncio.gather(an_entity(), an_edit(), a_question_and_a_schedule())

    report = json.loads(await cli("audit", "report", "--format", "json"))
    report = report.get("sections", report)
    (paid,), (asked,) = report["actions"], report["questions"]
    assert (paid["original_input"]["amount"], paid["input"]["amount"]) == (5000, 4000)
    assert (paid["changed_by"], paid["approver"], paid["outcome"]) == ("max", "max, eve", "settled")
    assert (asked["question"], asked["answer"], asked["by"]) == ("Which car?", {"plate": "B-1"}, "ana")
    assert [it["outcome"] for it in report["signals"]] == ["rejected", "dropped", "unread"]
    assert [(it["change"], it["by"]) for it in report["schedules"]] == [("defined", "ana"), ("deleted", "ana")]


async def test_the_http_api_and_the_pages(console):
    ana, max = console.http("ana"), console.http("max")

    async def ok(request):
        response = await request
        assert response.is_success, response.text
        return response.json()

    await ok(ana.post("/api/runs/policy/p/signal", json={"name": "premium", "payload": 1, "start": {}}))
    version = (await reaches(console.rig.client.get_run(policy, "p"), "waiting")).version
    watching = asyncio.create_task(ok(ana.get("/api/runs/policy/p", params={"after": version, "wait": 30})))
    for amount in (2, 3):
        await ok(ana.post("/api/runs/policy/p/signal", json={"name": "premium", "payload": amount}))
    assert (await watching)["version"] > version
    await console.rig.bare.sees("workflow.policy.p", "restated")
    assert (await ana.get("/runs/policy/p")).status_code == 200

    claim, survey = [await console.rig.client.start(*it) for it in (("claim", 5000), ("survey",))]
    approval, question = await waiting_for(claim, "approvals"), await waiting_for(survey, "questions")
    assert "Which car?" in (await ana.get(f"/runs/survey/{survey.id}")).text
    deciding, edit = f"/api/approvals/{quote(approval.id, safe='')}", {"changes": {"amount": 4000}}
    assert (await max.post(f"{deciding}/reject", json=edit)).status_code == 400
    receipt = await ok(max.post(f"{deciding}/approve", json=edit))
    assert receipt["needs"] == 1 and "Approved by <bdi>you" in (await max.get(f"/approvals/{receipt['approval']}")).text
    assert not (await ok(max.get("/api/inbox")))["approvals"]["items"]

    assert [it["schema"] for it in (await ok(ana.get("/api/questions")))["items"]] == [question.schema]
    answering = f"/api/questions/{quote(question.id, safe='')}/answer"
    assert (await max.post(answering, json={"answer": {"plate": "B-1"}})).status_code == 403
    await ok(ana.post(answering, json={"answer": {"plate": "B-1"}}))
    assert await survey.result() == "Done."

    assert (await ana.put("/api/schedules/s", json={"when": "yearly", "workflow": "typo"})).status_code == 404
    assert (await ana.put("/api/schedules/s", json={"when": "sometimes", "workflow": "survey"})).status_code == 400
    await ok(ana.put("/api/schedules/s", json={"when": "yearly", "workflow": "survey"}))
    await ok(ana.post("/api/schedules/s/pause"))
    assert (await ok(ana.get("/api/schedules/s")))["paused"] and (
        await max.delete("/api/schedules/s")
    ).status_code == 403
    await ok(ana.delete("/api/schedules/s"))
    assert (await ok(ana.get("/api/schedules")))["items"] == []

"""The wire contract is enough: this file imports nothing of Perdure's."""

import json
import uuid
from pathlib import Path

import nats

from rig.messages_api import results, text, use
from rig.waiting import until


async def test_the_whole_job_with_nothing_but_nats(cluster, api):
    draft = {"title": "Outages", "summary": "Three.", "findings": ["Deploys."]}
    api.respond = lambda request: text(draft) if results(request) else use("search_notes", query="outages")
    await cluster.deployment.start_services(f"{Path(__file__).parents[2]}/examples/report/app.py:app")
    bus = await nats.connect(cluster.url, inbox_prefix="perdure.reply.ana.inbox")

    async def command(target, **body):
        request_id = uuid.uuid4().hex
        receipts = await bus.subscribe(f"perdure.reply.ana.{request_id}")
        await bus.publish(f"perdure.cmd.ana.{target}", json.dumps({"request_id": request_id, **body}).encode())
        return json.loads((await receipts.next_msg(30)).data)

    async def query(target, **body):
        return json.loads((await bus.request(f"perdure.query.ana.{target}", json.dumps(body).encode(), 40)).data)

    async def approvals():
        return (await query("workflow.report.status", id="r-1"))["approvals"]

    receipt = await command("workflow.report.start", id="r-1", input={"topic": "outages"})
    assert receipt == {"ok": True, "id": "r-1", "duplicate": False}
    (approval,) = await until(approvals)
    assert (approval["summary"], approval["input"]) == ("review", draft)
    assert (await command("workflow.report.approve", approval=approval["id"]))["ok"]

    status = await query("workflow.report.status", id="r-1", wait=30)
    assert (status["status"], status["output"], status["error"]) == ("completed", draft, None)
    assert (status["usage"]["input_tokens"], status["steps"][0]["id"]) == (20, "draft")

    schema = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    receipt = await command("agent.analyst.submit", conversation="c 1", prompt="A title?", output_schema=schema)
    status = await query("agent.analyst.status", conversation="c 1", submission_id=receipt["submission_id"], wait=30)
    assert (status["status"], status["output"], status["approvals"], status["in_doubt"]) == ("completed", draft, [], [])
    await bus.close()

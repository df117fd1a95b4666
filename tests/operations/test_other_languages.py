"""The AsyncAPI document, and the example in JavaScript."""

import asyncio
import json
import shutil

import jsonschema
import pytest

from rig.messages_api import text
from rig.processes import ROOT, needed, perdure

MODULES = ROOT / ".tools" / "node_modules"


@pytest.mark.parametrize("example", ["report", "refunds"])
async def test_the_asyncapi_document_is_valid_and_has_the_apps_own_types(example):
    schema = MODULES / "@asyncapi" / "specs" / "schemas" / "3.0.0-without-$id.json"
    needed(schema.exists(), "the AsyncAPI schema")

    printed = (await perdure("asyncapi", f"examples/{example}/app.py:app")).out

    document = json.loads(printed)
    jsonschema.Draft7Validator(json.loads(schema.read_text())).validate(document)
    assert "#/$defs" not in printed and "reply_to" not in printed and ".resolve" not in printed

    def accepts(channel, body):
        payload = document["channels"][channel]["messages"]["body"]["payload"]
        return jsonschema.Draft7Validator(payload | {"components": document["components"]}).is_valid(body)

    if example == "report":
        bodies = [{"input": {"topic": "x"}}, {"input": {"topic": ""}}, {}, {"input": {"topic": "x"}, "extra": 1}]
        assert [accepts("cmd.workflow.report.start", it) for it in bodies] == [True, False, False, False]
        assert not accepts("query.workflow.report.status.reply", {"ok": True})
    else:
        assert {
            "cmd.agent.support.settle",
            "cmd.schedule.digest.trigger",
            "cmd.channel.ops.resend",
            "query.agent._all.approvals",
        } <= document["operations"].keys()


async def test_javascript_drives_a_workflow_and_an_approval_on_a_secured_server(composed, api):
    node = needed((MODULES / "@nats-io").exists() and shutil.which("node"), "Node with the NATS client")
    shutil.copytree(
        ROOT / "examples" / "javascript", composed.folder / "js", ignore=shutil.ignore_patterns("node_modules")
    )
    (composed.folder / "js" / "node_modules").symlink_to(MODULES)
    draft = {"title": "t", "summary": "s", "findings": ["f"]}
    api.respond = lambda request: text(draft)
    await composed.secure()
    del composed.services["console"]
    await composed.up(ROOT / "examples" / "report")

    script = await asyncio.create_subprocess_exec(
        node, "report.js", cwd=composed.folder / "js", env=composed.env_of("local"), stdout=asyncio.subprocess.PIPE
    )

    assert json.loads((await script.communicate())[0]) == draft

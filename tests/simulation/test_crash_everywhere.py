"""Both examples, with a crash before and after every append, effect and acknowledgement."""

import sys
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest

from perdure import App, RunFailed, Step, workflow
from perdure.hosting.loading import load_app
from perdure.testing import ScriptedModel, crash_everywhere, tool_call
from rig.processes import ROOT

DRAFT = {"title": "t", "summary": "s", "findings": ["f"]}


async def test_the_report_example(monkeypatch):
    def script(request):
        if request.output_schema:
            return DRAFT if request.step else tool_call("search_notes", query="outages")
        return "Ordered." if request.step else tool_call("commission_report", topic="outages")

    app = load_app(f"{ROOT}/examples/report/app.py:app")
    monkeypatch.setattr(app.agents["analyst"], "model", ScriptedModel(script))

    async def scenario(sim):
        client = sim.client()
        chat = client.conversation("analyst", "c")
        await chat.run_turn("A report, please.")
        (approval,) = await client.approvals()
        await client.approve(approval)
        assert await chat.state() == {"report": DRAFT}
        assert [it.status for it in await client.runs()] == ["completed"]

    assert await crash_everywhere(app, scenario) > 100


@pytest.mark.parametrize("askers", [("agent", "agent"), ("workflow", "agent")])
async def test_the_refunds_example(monkeypatch, askers):
    app = load_app(f"{ROOT}/examples/refunds/app.py:app")
    refund = tool_call("issue_refund", order_id="A-2", amount="250.00")
    monkeypatch.setattr(app.agents["support"], "model", ScriptedModel([refund, "Done."]))
    payments, doubts = [], []

    async def bank(method, body=None):
        if method == "POST":
            payments.append(body | {"payment": 1, "at": datetime.now(UTC)})
        return payments[-1] if method == "POST" else payments

    monkeypatch.setattr(sys.modules["bank"], "_call", bank)

    async def scenario(sim):
        payments.clear()
        chat, max, ops = sim.client("ana").conversation("support"), sim.client("max"), sim.client("ops")
        for asker in askers:  # the customer asks twice
            if asker == "agent":
                asking = await chat.run_turn("Refund A-2", "submit")
            else:
                asking = await sim.client("ana").start("lost_parcel", "A-2")
            for approval in await max.approvals():
                await max.approve(approval)
            for doubt in (unpaid := await ops.in_doubt()):
                assert not payments
                doubts.append(doubt)
                await ops.settle(doubt, happened=False)
            with pytest.raises(RunFailed, match="did not happen") if unpaid and asker == "workflow" else nullcontext():
                await asking.result()
        assert len(payments) == 1

    assert await crash_everywhere(app, scenario) > 100 and doubts


async def test_it_finds_a_step_that_is_not_idempotent_and_says_where():
    charges = []

    @workflow
    async def checkout(step: Step) -> None:
        await step.do("charge", charges.append, 1)

    async def scenario(sim):
        charges.clear()
        await (await sim.client().start(checkout)).result()
        assert charges == [1]

    with pytest.raises(AssertionError) as caught:
        await crash_everywhere(App(workflows=[checkout]), scenario)

    assert "crashed after calling charge" in caught.value.__notes__[0]

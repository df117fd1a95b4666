import asyncio

from app import Draft, app, report, writer

from perdure.testing import ScriptedModel, Simulation


def test_a_report_waits_for_its_review(monkeypatch):
    draft = Draft(title="Outages", summary="There were three.")
    monkeypatch.setattr(writer, "model", ScriptedModel([draft]))

    async def scenario():
        async with Simulation(app) as sim:
            client = sim.client()
            run = await client.start(report, "outages")
            await sim.advance("2 days")
            (approval,) = await client.approvals()
            await client.approve(approval)
            assert await run.result() == draft

    asyncio.run(scenario())

"""The report example with a scripted model, slow enough to be killed in mid-turn."""

import asyncio

from perdure.demo.stage import example
from perdure.hosting.loading import load_app
from perdure.simulation.scripted import ScriptedModel, tool_call
from perdure_agent.models.model import ModelRequest

app = load_app(f"{example('report') / 'app.py'}:app")

DRAFT = {
    "title": "Outages this quarter",
    "summary": "Three outages cost 94 minutes, and two of them began with a deploy.",
    "findings": ["Deploys caused 2 of the 3 outages.", "The longest, 52 minutes, was an expired certificate."],
}


async def script(request: ModelRequest) -> object:
    if request.step == 0:
        return tool_call("search_notes", query="outages")
    await asyncio.sleep(1.5)
    return DRAFT


app.agents["analyst"].model = ScriptedModel(script)

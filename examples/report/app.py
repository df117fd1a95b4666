"""An analyst that writes reports. Ask it for one, or start the workflow yourself.

perdure dev examples/report/app.py:app
perdure start report '{"topic": "outages"}' --id r-1
"""

from pydantic import BaseModel, Field

from perdure import Agent, App, Context, Step, workflow

NOTES = [
    "Outages, 4 October: checkout was down for 18 minutes after a deploy.",
    "Outages, 9 November: the API was down for 52 minutes when a certificate expired.",
    "Outages, 1 December: search was down for 24 minutes after a deploy.",
    "Sales: revenue grew 12% this quarter, most of it from renewals.",
]


class ReportParams(BaseModel):
    topic: str = Field(min_length=1)


class Draft(BaseModel):
    title: str
    summary: str
    findings: list[str] = Field(min_length=1)


analyst = Agent(
    "analyst",
    instructions="You know the company's notes, and search them before you write. "
    "When someone orders a report, commission it. When you are asked for a draft, write it yourself.",
)


@analyst.tool
async def search_notes(query: str) -> list[str]:
    """Find the notes that mention any of these words."""
    return [note for note in NOTES if any(word in note.lower() for word in query.lower().split())]


@analyst.tool
async def commission_report(topic: str, ctx: Context) -> str:
    """Have a report drafted and reviewed. It takes a while; `finished_report` has it afterwards."""
    return f"Started run {await ctx.start_workflow(report, ReportParams(topic=topic))}."


@analyst.tool
async def finished_report(ctx: Context) -> Draft | None:
    """The last report that passed its review, if there is one."""
    return ctx.state.get("report")


@workflow(agent=analyst)
async def report(step: Step, params: ReportParams) -> Draft:
    """Draft a report, have a person review it, and store it in the conversation that asked."""
    draft = await step.prompt("draft", f"Write a draft on {params.topic}.", output=Draft, timeout="3 days")
    await step.wait_for_approval("review", about=draft, timeout="1 day")
    await step.update_state({"report": draft})
    return draft


app = App(agents=[analyst], workflows=[report])

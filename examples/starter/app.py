from pydantic import BaseModel

from perdure import Agent, App, Step, workflow


class Draft(BaseModel):
    title: str
    summary: str


writer = Agent("writer", instructions="You write short reports.")


@workflow(agent=writer)
async def report(step: Step, topic: str) -> Draft:
    draft = await step.prompt("draft", f"Report on {topic}", output=Draft, timeout="1 day")
    await step.wait_for_approval("review", about=draft, timeout="3 days")
    return draft


app = App(agents=[writer], workflows=[report])

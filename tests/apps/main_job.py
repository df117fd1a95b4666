from effects import effect
from pydantic import BaseModel

from perdure import Agent, App, Context, Step, workflow


class Draft(BaseModel):
    title: str


writer = Agent("writer", instructions="You write.")


@writer.tool
async def research(topic: str, ctx: Context) -> str:
    """Look it up."""
    await effect(f"tool {topic}", ctx.idempotency_key)
    return f"facts on {topic}"


@workflow(agent=writer)
async def report(step: Step, topic: str) -> Draft:
    async def work(name: str, ctx: Context) -> None:
        await effect(f"{name} {topic}", ctx.idempotency_key)

    await step.do("prepare", work, "prepare")
    draft = await step.prompt("draft", topic, output=Draft, timeout="3 days")
    await step.do("save", work, "save")
    return draft


app = App(agents=[writer], workflows=[report])

"""A claim comes in as a PDF, and a model reads it."""

import offline
from database import Claim
from pydantic import BaseModel, Field
from resources import Deps

from perdure import Agent, Context, File, PromptError, Step, workflow


class Upload(BaseModel):
    customer: str
    document: File


class Reading(BaseModel):
    summary: str
    cents: int = Field(gt=0, description="The amount that is claimed.")


reader = Agent("reader", instructions="You read insurance claims.", model=offline.unless_there_is_a_key(offline.read))


def register(claim: str, customer: str, ctx: Context[Deps]) -> None:
    ctx.deps.db.save(Claim(tenant=ctx.tenant, id=claim, customer=customer))


def record(claim: str, reading: Reading, ctx: Context[Deps]) -> None:
    ctx.deps.db.update(ctx.tenant, claim, status="read", summary=reading.summary, cents=reading.cents)


def mark(claim: str, status: str, ctx: Context[Deps]) -> None:
    ctx.deps.db.update(ctx.tenant, claim, status=status)


@workflow(agent=reader)
async def intake(step: Step, upload: Upload) -> None:
    await step.do("register", register, step.run_id, upload.customer)
    try:
        reading = await step.prompt("read", ["What is claimed here?", upload.document], output=Reading)
    except PromptError:
        await step.do("mark", mark, step.run_id, "unreadable")
    else:
        await step.do("record", record, step.run_id, reading)

"""A chat about one customer. What it is told to remember, every later chat about them knows."""

import offline
from database import Claim, Note
from resources import Deps

from perdure import Agent, AskUser, Context, TurnConfig, TurnInfo

INSTRUCTIONS = "You help a clerk with one customer's claims. If it is unclear which claim is meant, ask."

desk = Agent("desk", tools=[AskUser()], model=offline.unless_there_is_a_key(offline.chat))


@desk.before_turn
def recall(turn: TurnInfo[Deps]) -> TurnConfig:
    customer = turn.metadata["customer"]
    notes = [it.text for it in turn.deps.db.find(Note, turn.tenant, customer=customer)]
    return TurnConfig(instructions="\n".join([INSTRUCTIONS, f"The customer is {customer}. Notes on them:", *notes]))


@desk.tool
def list_claims(ctx: Context[Deps]) -> dict[str, str]:
    """List the customer's claims, each with its status."""
    return {it.id: it.status for it in ctx.deps.db.find(Claim, ctx.tenant, customer=ctx.metadata["customer"])}


@desk.tool
def remember(note: str, ctx: Context[Deps]) -> str:
    """Keep a note on the customer, for later chats."""
    ctx.deps.db.save(Note(tenant=ctx.tenant, customer=ctx.metadata["customer"], text=note))
    return "Noted."

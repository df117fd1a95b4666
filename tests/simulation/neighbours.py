"""Bad neighbours for the seeded simulation: a command that kills its process, a flood, and a very long chat."""

import asyncio
import weakref
from contextlib import nullcontext
from unittest import mock

from pydantic import BaseModel, field_validator

from perdure import Agent, Step, workflow
from perdure.simulation.loop import current
from perdure.testing import ScriptedModel
from perdure_agent.service import AgentService
from perdure_shared import limits
from perdure_shared.engine import suspects
from simulation.blame import refused_as_killers
from simulation.office import refusal_of

SIGNALS = 12
TURNS = 4
MOST_DEATHS = 10  # a bomb that nothing stops must not go on for ever


def kill_this_process():
    process = current.get()
    if not process.dead:
        process.on_death(1)


def with_little_memory(seed):
    """In every other seed, an aggregate forgets whatever it can, and a line of commands is short."""
    little = {"SUBMISSIONS_IN_MEMORY": 1, "RECEIPTS_IN_MEMORY": 2, "COMMANDS_IN_LINE": 3}
    return mock.patch.multiple(limits, **little) if seed % 2 else nullcontext()


class Neighbours:
    def __init__(self, shop):
        self.shop = shop
        self.deaths = 0
        self.has_bomb = False
        self.flooded = None

    def parts(self):
        # Parcel stays in the cache of codecs, and must not keep its whole simulation there.
        neighbours = weakref.proxy(self)

        class Parcel(BaseModel):
            is_bomb: bool

            @field_validator("is_bomb")
            @classmethod
            def open(cls, is_bomb):
                if is_bomb and neighbours.deaths < MOST_DEATHS:
                    neighbours.deaths += 1
                    kill_this_process()
                return is_bomb

        @workflow
        async def sorting(step: Step, parcel: Parcel) -> list[int]:
            return [await step.wait_for_signal("next") for _ in range(SIGNALS)]

        return [Agent("parrot", model=ScriptedModel(lambda request: "Again."))], [sorting]

    async def day(self):
        chance = self.shop.chance
        await chance.choice([self._bomb, self._flood, self._flood, self._chat, self._chat])()

    async def _bomb(self):
        """It is sent once the faults have ended, since a mark that an outage loses is no strike."""
        self.has_bomb = True

    async def _flood(self):
        run = await self.shop.sim.client("ana").start("sorting", {"is_bomb": False})
        await asyncio.gather(*(run.signal("next", number) for number in range(SIGNALS)))
        self.flooded = run

    async def _chat(self):
        chat = self.shop.sim.client("ana").conversation("parrot", "long")
        keys = [f"k{number}" for number in range(TURNS)]
        first = [await chat.run_turn("Hi", "submit", idempotency_key=key) for key in keys]
        for submission in first:
            await refusal_of(submission.result())
        again = await chat.run_turn("Hi", "submit", idempotency_key=keys[0])
        assert again.duplicate and again.id == first[0].id, "a key that was forgotten was taken for a new one"

    async def wind_up(self):
        sim = self.shop.sim
        if self.has_bomb:
            refusal = await refusal_of(sim.client("ana").start("sorting", {"is_bomb": True}))
            assert refusal is not None and self.deaths <= suspects.STRIKES + 1, f"it killed {self.deaths} processes"
        if self.flooded is not None and (await self.flooded.status()).status != "errored":
            assert sorted(await self.flooded.result()) == list(range(SIGNALS)), "a signal was lost, or came twice"

    def judge(self):
        assert self.has_bomb <= refused_as_killers(self.shop.sim), "the bomb's refusal is not in the log"
        for service in self.shop.sim._services:
            for cached in service.repository.cache.entries.values() if isinstance(service, AgentService) else ():
                if cached.aggregate.id == "long":
                    ended = [it for it in cached.aggregate.submissions.values() if it.end]
                    assert len(ended) <= 2 * limits.SUBMISSIONS_IN_MEMORY + 1, "a conversation forgets nothing"

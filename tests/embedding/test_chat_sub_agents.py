"""A chat shows a sub-agent's needs one at a time, in whatever order they come."""

import asyncio
import json

import pytest

from perdure import Agent, App, Approvers, AskUser, Confirm, action
from perdure.testing import ScriptedModel, tool_call
from perdure.web import ai_sdk_response
from simulation.chats import Page

SAID = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Refund"}]}


def agent(name, *calls, tools=()):
    return Agent(name, model=ScriptedModel([list(calls), "Done."]), tools=list(tools))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def clerk(paid):
    @action(approval=lambda it: Confirm() if it.amount < 100 else Approvers(1))
    def refund(amount: int) -> str:
        paid.append(amount)
        return "paid"

    @refund.check
    async def takes_a_while(it):
        await asyncio.sleep({10: 3, 11: 25}.get(it.amount, 0))

    return lambda name, *amounts: agent(name, *(tool_call("refund", amount=it) for it in amounts), tools=[refund])


def above(name, *agents, beside=()):
    calls = [tool_call(it.name, prompt="Refund") for it in agents]
    return agent(name, *calls, *(tool_call(it.__name__) for it in beside), tools=[*agents, *beside])


class Chat:
    def __init__(self, sim):
        self.conversation = sim.client("ana").conversation("desk", "c-1")
        self.page = Page()
        self.asked = []  # each amount that it was offered

    async def post(self, message):
        await ai_sdk_response(self.conversation, {"message": message})(
            {"type": "http", "asgi": {"spec_version": "2.4"}}, None, self._take
        )

    async def approve(self):
        self.page.respond()
        await self.post({"id": self.page.id, "role": "assistant", "parts": self.page.parts})

    async def _take(self, message):
        for line in message.get("body", b"").splitlines():
            if line.startswith(b"data: {"):
                self.page.take(event := json.loads(line[6:]))
                if approval := event.get("toolMetadata", {}).get("approval"):
                    self.asked.append(approval["input"]["amount"])


@pytest.mark.parametrize("other", [20, 500], ids=["the user's too", "another's"])
async def test_the_first_call_is_offered_first_though_its_check_ends_last(simulation, clerk, other):
    back = clerk("back", 10, other)
    chat = Chat(simulation(App(agents=[above("desk", back), back], scopes={})))

    await chat.post(SAID)

    assert chat.asked == [10]


async def test_a_long_check_holds_back_neither_anothers_offer_nor_its_end(simulation, clerk):
    back = clerk("back", 11, 20)
    sim = simulation(App(agents=[above("desk", back), back]))
    chat = Chat(sim)

    await chat.post(SAID)
    assert chat.asked == [20]
    await sim.client("ana").reject((await chat.conversation.status()).approvals[0])
    await sim.advance(1)

    assert (await chat.conversation.status()).approvals == []


async def test_an_approval_and_a_question_are_offered_one_after_the_other(simulation, clerk, paid):
    calls = tool_call("refund", amount=20), tool_call("ask_user", question="Why?")
    back = agent("back", *calls, tools=[*clerk("clerk").tools.values(), AskUser()])
    chat = Chat(simulation(App(agents=[above("desk", back), back])))

    await chat.post(SAID)
    assert list(chat.page.parts[-1]["toolMetadata"]) == ["waiting_for", "approval"]
    await chat.approve()
    assert (list(chat.page.parts[-1]["toolMetadata"]), paid) == (["waiting_for", "question"], [20])


async def think() -> str:
    await asyncio.sleep(20)
    return "Thought."


@pytest.mark.parametrize("beside", [[], [think]], ids=["after the stream", "during the stream"])
async def test_an_offer_stays_and_its_decision_counts_though_another_gets_ahead(simulation, clerk, paid, beside):
    slow, quick = clerk("slow", 10), clerk("quick", 20)
    back = above("back", slow, quick)
    sim = simulation(App(agents=[above("desk", back, beside=beside), back, slow, quick]))
    chat = Chat(sim)
    await chat.post(SAID)
    await sim.advance("1 minute")
    assert [it.input["amount"] for it in (await chat.conversation.status()).approvals] == [10, 20]

    await chat.approve()
    await sim.advance("1 minute")
    assert (chat.asked, paid) == ([20, 10], [20])

    await chat.approve()
    assert (chat.asked, paid, chat.page.ending) == ([20, 10], [20, 10], "stop")

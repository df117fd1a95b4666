"""Long conversations from a seed, against the strict servers. Whatever has happened, the next turn is answered.

`TEST_CONVERSATIONS` is how many seeds are tried.
"""

import os
import random

import pytest
from pydantic import BaseModel

from perdure import Agent, File, OpenAICompatible, PromptError, Retry, ServerTool, has_tool_call
from rig import messages_api as claude
from rig.messages_api import WEB_SEARCH, Error, Reply, found, search, text, thinking, use
from rig.waiting import until
from turns.conftest import PDF, PNG, linked, user

TURNS = 40
SEEDS = int(os.environ.get("TEST_CONVERSATIONS", 4))
MIXED = {"withheld", "compacted", "approved", "noticed", "parked", "adjusted"}  # it goes on until it has had each
# The ends of a turn that the script or the user brought about.
MEANT = {"aborted", "billing", "max_tokens", "refusal", "invalid_output", "no_answer", "max_steps"}


class Answer(BaseModel):
    n: int


class Talk:
    def __init__(self, seed, rig, api, chat_api):
        self.chance, self.rig, self.api, self.chat_api = random.Random(seed), rig, api, chat_api
        self.links = []
        self.is_calm = False
        api.respond, chat_api.respond = self.as_claude, self.as_the_fallback

    def agent(self):
        chance = self.chance
        agent = Agent(
            "a",
            chance.choice(["Help.", "Help.", " "]),
            fallback=OpenAICompatible("small", base_url=self.chat_api.url),
            tools=[ServerTool(WEB_SEARCH)] if chance.random() < 0.9 else [],
            stop_when=has_tool_call("finish"),
            max_steps=5,
            retry=Retry(0),
            compact_at=5_000,
            options=chance.choice([{}, {}, {"thinking": {"type": "disabled"}}]),
        )
        outputs = ["seen", "", PNG, ["Scans.", File(b"torn", "image/png"), PDF]]
        agent.tool(name="look")(lambda: chance.choice(outputs))
        agent.tool(name="finish")(lambda: "done")
        agent.action(name="pay", approval=True)(lambda: "paid")

        @agent.tool
        async def tell() -> None:
            await self.chat.notice("News from the bank.", inform_model=True)

        return agent

    def calls(self):
        return [
            use(self.chance.choice(["look", "look", "tell", "pay", "finish"])) for _ in range(self.chance.randint(1, 2))
        ]

    def as_claude(self, request):
        chance = self.chance
        if "tools" not in request:
            return chance.choice(["A summary."] * 5 + [Error(400, "invalid_request_error")])
        if self.is_calm:
            return "Still here."
        if chance.random() < 0.1:
            spend_cap = Error(429, "rate_limit_error", headers={"x-should-retry": "false"})
            cut_off = [Reply([text("So"), use("look")], stop=it) for it in ("max_tokens", "refusal")]
            return chance.choice([*[Error(529, "overloaded_error")] * 3, spend_cap, *cut_off])
        can_search, content, stop = WEB_SEARCH in request["tools"], [], ""
        if chance.random() < 0.3 and "thinking" not in request:
            content += [thinking(), text(chance.choice(["", "\n"])), thinking("")]
        if can_search and chance.random() < 0.3:
            content += [call := search(), found(call), claude.citing_the_web("It is news.")]
        if documents := sum(block["type"] == "document" for _, block in claude.files(request)):
            content += [claude.citing_a_document("It says", documents - 1), text(" ")]
        ending = chance.choice(["words", "words", "calls", "calls", "waits", "pauses", "nothing"])
        if ending in ("waits", "pauses") and can_search:
            content.append(search())
            stop = "pause_turn" if ending == "pauses" else ""
        if ending in ("calls", "waits"):
            content += self.calls()
        elif ending == "words":
            content.append(text({"n": 1}))
        return Reply(content, stop, input_tokens=6_000 if chance.random() < 0.06 else 100)

    def as_the_fallback(self, request):
        if "tools" not in request or self.chance.random() < 0.6:
            return [thinking(), text({"n": 2})]
        return [call | {"id": f"functions.{call['name']}:{at}"} for at, call in enumerate(self.calls())]

    def input(self):
        if self.chance.random() < 0.15:
            self.links.append(f"https://files.example/{len(self.links)}/file")
            return user("Look.", linked(self.links[-1]) | {"type": self.chance.choice(["image", "document"])})
        return self.chance.choice(["Hello.", "Go on.", "And?", ["Read this.", PDF], PNG])

    async def something_happens(self):
        match self.chance.randrange(14):
            case 0:
                self.api.expired = self.chat_api.expired = set(self.links)
            case 1:
                self.api.signing_key = f"key {self.chance.random()}"
            case 2:
                await self.chat.notice("A word from outside.", inform_model=True)
            case 3:
                await self.chat.add_messages(
                    [*user(File(b"torn", "image/gif")), {"role": "assistant", "content": "Ok."}]
                )
            case 4:
                await self.rig.deploy(self.agent())
            case 5:
                self.chat_api.sees_files = not self.chat_api.sees_files

    async def at_rest(self, turn):
        async def status():
            it = await turn.status()
            return (it.approvals or it.status in ("completed", "errored", "aborted")) and it

        return await until(status)

    async def move_on(self, turn):
        """Whether it has ended."""
        if not (approvals := (await self.at_rest(turn)).approvals):
            return True
        choice = self.chance.choice(["approve", "approve", "reject", "cancel", "wait"])
        if choice == "cancel":
            await turn.cancel()
        for approval in approvals if choice in ("approve", "reject") else ():
            await getattr(self.boss, choice)(approval)
        return False

    async def go(self):
        client = await self.rig.serve(self.agent(), services=["agent", "notifier"])
        self.chat, self.boss, turns, open_turns = client.conversation("a", "c"), await self.rig.client_of("max"), [], []
        for number in range(10 * TURNS):
            if not open_turns:
                await self.something_happens()
            output = Answer if self.chance.random() < 0.15 else None
            turns.append(await self.chat.run_turn(self.input(), "submit", output=output))
            open_turns = [it for it in (*open_turns, turns[-1]) if not await self.move_on(it)]
            if number % 10 == 9:
                await self.is_answered(open_turns)
                if number + 1 >= TURNS and MIXED.issubset(await self.rig.bare.types()):
                    break
        for turn in turns:
            try:
                await turn.result()
            except PromptError as error:
                is_blind = error.code == "invalid_request" and "Invalid content type" in error.message
                assert error.code in MEANT or is_blind, error

    async def is_answered(self, open_turns):
        while open_turns:
            open_turns[:] = [it for it in open_turns if not await self.move_on(it)]
        self.is_calm = True
        assert (await self.chat.run_turn("Are you there?")).output == "Still here."
        assert claude.said(self.api.requests[-1])[-1] == "Are you there?"
        self.is_calm = False


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_a_conversation_always_goes_on(rig, api, chat_api, replayed, seed):
    talk = Talk(seed, rig, api, chat_api)

    await talk.go()

    events = await rig.bare.events()
    assert MIXED.issubset(it["type"] for it in events)
    said = [it for it in await talk.chat.history() if it.source in ("model", "tool", "notice")]
    assert all(it.shown_to_model for it in said), "a trial has cost words, though only files and thinking were at fault"
    assert [it.version for it in await replayed() if it.exact is False] == []

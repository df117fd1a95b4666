"""A day of a web application: its users chat over one connection, lose theirs, and come back."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from itertools import count

from perdure import Agent, App, AskUser, Confirm, Context, ModelError, ModelReply, Retry
from perdure.web import ai_sdk_messages, ai_sdk_response
from simulation.days import within_a_day

USERS = ("ana", "bob", "eve")


class Rambler:
    """It words each attempt differently, and breaks off some."""

    name = "rambler"

    def __init__(self, chance):
        self.chance = chance
        self.numbers = count()

    def can_enforce(self, schema):
        return True

    async def reply(self, request, emit):
        number = next(self.numbers)
        words = [f"{number}.{it} " for it in range(4)]
        for word in words:
            emit("text", word)
            await asyncio.sleep(self.chance.random())
            if self.chance.random() < 0.05:
                raise ModelError("cut off", code="overloaded", transient=True)
        content = [{"type": "text", "text": "".join(words)}]
        for name, input in [[("look", {}), ("ask_user", {"question": "Sure?"})], [("pay", {})], []][request.step]:
            content.append({"type": "tool_use", "id": f"{name}-{number}", "name": name, "input": input})
        return ModelReply(content, "tool_use" if content[1:] else "end_turn")


class Page:
    """As much of `useChat` as builds a message. embedding/test_chat.py has the real one."""

    def __init__(self):
        self.id, self.parts, self.ending = None, [], None

    def take(self, event):
        call = next((it for it in self.parts if it.get("toolCallId") == event.get("toolCallId", "")), None)
        match event["type"]:
            case "start":
                self.id = event["messageId"]
            case "start-step":
                self.parts.append({"type": "step-start"})
            case "reset-step":
                while self.parts[-1]["type"] != "step-start":
                    self.parts.pop()
            case "text-start":
                self.parts.append({"type": "text", "text": "", "state": "streaming"})
            case "text-delta":
                assert self.parts[-1]["state"] == "streaming"
                self.parts[-1]["text"] += event["delta"]
            case "text-end":
                self.parts[-1]["state"] = "done"
            case "tool-input-available":
                if call is None:
                    self.parts.append(call := {"type": f"tool-{event['toolName']}", "toolCallId": event["toolCallId"]})
                call |= {"state": "input-available", "toolMetadata": event["toolMetadata"], "output": None}
            case "tool-approval-request":
                call |= {"state": "approval-requested", "approval": {"id": event["approvalId"]}}
            case "tool-output-available" | "tool-output-error":
                call |= {"state": event["type"].removeprefix("tool-"), "output": event.get("output")}
            case "finish" | "error" | "abort":
                self.ending = event.get("finishReason", event["type"])

    def respond(self):
        for part in self.parts:
            if part.get("state") == "approval-requested":
                part |= {"state": "approval-responded", "approval": part["approval"] | {"approved": True}}
            elif "question" in part.get("toolMetadata", ()):
                part |= {"state": "output-available", "output": "Yes."}


def in_short(parts):
    return [(it["type"], it.get("state"), it.get("text"), it.get("output")) for it in parts]


class Chats:
    def __init__(self, chance):
        self.chance = chance
        self.payments = []

    def build(self):
        @asynccontextmanager
        async def lifespan():
            await asyncio.sleep(self.chance.random() * 3)
            yield object()

        desk = Agent("desk", model=Rambler(self.chance), tools=[AskUser()], retry=Retry(retries=30, max_delay=2))

        @desk.tool
        def look(ctx: Context) -> str:
            return ctx.principal

        @desk.action(approval=Confirm(), idempotent=True)
        def pay(ctx: Context) -> str:
            self.payments.append((ctx.conversation, ctx.principal, ctx.idempotency_key))
            return "paid"

        return App(agents=[desk], scopes={"web": {"perdure:delegate"}}, lifespan=lifespan)

    async def request(self, response, page):
        """The browser may go away at any time."""

        async def send(message):
            for line in message.get("body", b"").splitlines():
                if line.startswith(b"data: {"):
                    page.take(json.loads(line[6:]))

        page.ending = None
        streaming = asyncio.create_task(response({"type": "http", "asgi": {"spec_version": "2.4"}}, None, send))
        await asyncio.wait([streaming], timeout=self.chance.choice([1, 3, 600]))
        streaming.cancel()
        with suppress(asyncio.CancelledError):
            await streaming

    async def user(self, web, name):
        conversation, page = web.acting_as(name).conversation("desk", name), Page()
        said = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Pay me"}]}
        while page.ending not in ("stop", "error"):
            page.respond()
            if page.id is None or self.chance.random() < 0.3:
                body, page = self.chance.choice([{"message": said}, None]), Page()
            else:
                body = {"message": {"id": page.id, "role": "assistant", "parts": json.loads(json.dumps(page.parts))}}
            await self.request(ai_sdk_response(conversation, body), page)
            await asyncio.sleep(self.chance.random() * 5)
        return conversation, page

    async def day(self):
        return await within_a_day(self._day())

    async def _day(self):
        web = self.sim.client("web")
        return await asyncio.gather(*(self.user(web, name) for name in USERS))

    def was_held_up(self, user):
        """A process that freezes past an attempt's deadline must not begin it."""
        records = [it.data for it, _ in self.sim._server.log.records.values() if it.subject.endswith(f".desk.{user}")]
        return any(b"held up past the deadline" in it for it in records)

    async def judge(self, chats):
        await self.sim.check()
        for conversation, page in chats:
            _, *replies = await ai_sdk_messages(conversation)
            shown, recorded = in_short(page.parts), in_short(replies[0]["parts"] if replies else [])
            assert shown[: len(recorded)] == recorded, f"the chat shows {shown}, and the log has {recorded}"
            keys = {key for id, _, key in self.payments if id == conversation.id}
            assert len(keys) <= 1
            if page.ending != "error":
                assert shown == recorded
                assert (("tool-pay", "output-available", None, "paid") in shown) == bool(keys)
                assert keys or self.was_held_up(conversation.id), f"{conversation.id} was never paid"
        assert all(conversation == principal for conversation, principal, _ in self.payments)

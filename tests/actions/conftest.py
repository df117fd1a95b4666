import json
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import Agent, App, Context
from rig.messages_api import said, use
from rig.waiting import until


class Refund(BaseModel):
    order: str
    amount: Decimal


class Shop:
    """An agent with a refund action, whose model asks for the refunds that the prompt lists."""

    def __init__(self, rig, api):
        self.rig, self.api = rig, api
        self.payments = []
        self.scopes = {
            "ana": {"refunds:write"},
            "bob": {"refunds:write"},
            "max": {"refunds:approve"},
            "ops": {"perdure:operate"},
        }
        self.before_paying = self.after_paying = None
        api.respond = self._respond

    @staticmethod
    def _respond(request):
        last = request["messages"][-1]["content"][-1]
        if last["type"] == "text" and last["text"].startswith("["):
            return [use("refund", order=order, amount=amount) for order, amount in json.loads(last["text"])]
        return json.dumps({"seen": said(request)[-1]}) if "output_config" in request else "Done."

    async def pay(self, refund: Refund, ctx: Context) -> int:
        """Pay money back."""
        if self.before_paying:
            await self.before_paying(ctx)
        self.payments.append((refund.order, refund.amount, ctx.idempotency_key))
        number = len(self.payments)
        if self.after_paying:
            await self.after_paying(ctx)
        return number

    def build(self, fn=None, *, check=None, reconcile=None, **options):
        self.agent = Agent("support")
        defaults = {"name": "refund", "permissions": ["refunds:write"], "once_per": lambda it: (it.order, it.amount)}
        if options.get("approval"):
            defaults["approver_scope"] = "refunds:approve"
        action = self.agent.action(**defaults | options)(fn or self.pay)
        if check:
            action.check(check)
        if reconcile:
            action.reconcile(reconcile)
        return App(agents=[self.agent], scopes=self.scopes)

    async def open(self, *args, replicas=1, **options):
        await self.rig.stop()
        await self.rig.serve(app=self.build(*args, **options), services=[*["agent"] * replicas, "notifier", "console"])
        self.max, self.ops = await self.rig.client_of("max"), await self.rig.client_of("ops")

    async def ask(self, *refunds, conversation=None, **options):
        return await self.rig.client.conversation("support", conversation).run_turn(
            json.dumps(refunds), "submit", **options
        )

    async def told(self, handle):
        """What the model was shown of each call, in the order of the calls: a result, or an error's code."""
        await handle.result()
        history = await handle._wire.query("agent", "support", "history", {"conversation": handle._conversation.id})
        blocks = [block for it in history["messages"] if it["submission_id"] == handle.id for block in it["content"]]
        shown = {it["tool_use_id"]: json.loads(it["content"]) for it in blocks if it["type"] == "tool_result"}
        self.shown = [shown[block["id"]] for block in blocks if block["type"] == "tool_use"]
        return [it["error"]["code"] if isinstance(it, dict) and "error" in it else it for it in self.shown]

    async def approvals(self, handle, count=1):
        async def pending():
            status = await handle.status()
            return status.status == "waiting" and len(status.approvals) == count and status.approvals

        return sorted(await until(pending), key=lambda it: Decimal(it.input["amount"]))

    async def doubt(self, handle):
        async def doubts():
            return (await handle.status()).in_doubt

        return (await until(doubts))[0]


@pytest.fixture
def shop(rig, api):
    return Shop(rig, api)

"""For the seeded simulation: a conversation with files and searches, whose provider rejects a link once it expires."""

from perdure import Agent, File, ModelError, ModelReply
from perdure.testing import ScriptedModel, tool_call
from simulation.office import refusal_of

LINK = {"type": "image", "source": {"type": "url", "url": "https://files.example/a"}}
SCAN = File(b"%PDF-1.7 a claim", name="claim.pdf")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}


class Reading:
    def __init__(self, shop):
        self.shop = shop
        self.has_expired = False
        self.shown = None  # in the last request that was taken

    def agent(self):
        reader = Agent("reader", model=ScriptedModel(self._reply))
        reader.tool(name="fetch")(lambda: SCAN)
        return reader

    def _reply(self, request):
        blocks = [block for message in request.messages for block in message["content"]]
        if self.has_expired and LINK in blocks:
            return ModelError("a file cannot be fetched", code="invalid_request")
        self.shown = blocks
        if request.step == 0 and not self.has_expired:
            return tool_call("fetch")
        return ModelReply([SEARCH], "pause_turn") if request.step == 1 else "Read."

    async def day(self):
        chat = self.shop.sim.client("ana").conversation("reader", "files")
        await refusal_of(chat.run_turn([{"role": "user", "content": ["Read these.", SCAN, LINK]}]))
        self.has_expired = True
        await refusal_of(chat.run_turn([{"role": "user", "content": ["And this one.", LINK]}]))
        if (code := await refusal_of(chat.run_turn("And now?"))) is not None:
            assert code in ("overloaded", "crash_loop"), f"an old link has ended a conversation: {code}"
        else:
            assert any(it["type"] == "document" for it in self.shown), "a file that did no harm was withheld"

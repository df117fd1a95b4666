"""Against Anthropic's own API, which only someone with a key can ask for. Each test costs a few cents."""

import pytest
from pydantic import BaseModel

from conftest import REAL_KEY
from perdure import Agent, ServerTool
from rig.messages_api import WEB_SEARCH
from turns.conftest import chat_with, user

pytestmark = pytest.mark.skipif(
    not REAL_KEY, reason="set PERDURE_TEST_ANTHROPIC=1 and ANTHROPIC_API_KEY to call the real API"
)


class Answer(BaseModel):
    n: int


@pytest.fixture
async def chat(rig, monkeypatch):
    """Any request that was rejected fails the test, though the turn would have gone on without what it named."""
    monkeypatch.setenv("ANTHROPIC_API_KEY", REAL_KEY)
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    agent = Agent("a", "Use your tools.", tools=[ServerTool(WEB_SEARCH | {"max_uses": 2})], options=options)
    agent.tool(name="secret_number", description="Gives the secret number.")(lambda: 4217)
    agent.action(name="file_report", description="Files the report.", approval=True)(lambda: "filed")
    yield await chat_with(rig, agent)
    assert not await rig.bare.events(type="withheld")


async def blocks_in(chat):
    return [block for message in await chat.history() for block in message.content]


async def test_typed_output(chat):
    assert (await chat.run_turn("What is the secret number?", output=Answer)).output == Answer(n=4217)
    assert (await chat.run_turn('Give it under the key "n".', output=dict[str, int])).output == {"n": 4217}


async def test_thinking_with_tools(chat):
    await chat.run_turn("Get the secret number, and work out with care the sum of all primes below its square root.")

    assert "4217" in (await chat.run_turn("Repeat the secret number, in digits alone.")).output
    assert {"thinking", "tool_use"} <= {block["type"] for block in await blocks_in(chat)}


async def test_citations_of_a_document_without_a_title(chat):
    source = {"type": "text", "media_type": "text/plain", "data": "The excess is 350 euros. Glass is not covered."}
    await chat.run_turn(
        user({"type": "document", "source": source, "citations": {"enabled": True}}, "What is the excess?")
    )

    assert "350" in (await chat.run_turn("Say the amount again.")).output
    assert any(block.get("citations") for block in await blocks_in(chat))


async def test_web_search(chat):
    chunks = [it async for it in chat.run_turn("Search the web for the latest release of nats-server.", "stream")]

    assert (await chat.run_turn("Thank you. Which site said so?")).output
    assert {it.type for it in chunks if it.name == "web_search"} == {"tool_call", "tool_result"}


async def test_a_search_that_the_conversation_moves_on_from(chat):
    stream = chat.run_turn("In one parallel step, search the web for NATS and call file_report.", "stream")
    async for chunk in stream:
        if chunk.status == "waiting":
            break

    assert (await chat.run_turn("Meanwhile, say hello.")).output

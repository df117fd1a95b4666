"""MCP servers as tools, against a real local one."""

import socket
import subprocess
import sys

import pytest

from perdure import Agent, MCPServer
from rig.messages_api import results, use
from rig.processes import APPS
from rig.waiting import refused, until

COMMAND = [sys.executable, str(APPS / "mcp_server.py")]


@pytest.fixture
def stdio(tmp_path):
    return lambda **options: MCPServer(command=COMMAND, env={"TEST_FOLDER": str(tmp_path)}, **options)


@pytest.fixture
async def http(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*COMMAND, str(port)], env={"TEST_FOLDER": str(tmp_path)}) as server:
        try:
            await until(listening)
            yield lambda **options: MCPServer(f"http://127.0.0.1:{port}/mcp", **options)
        finally:
            server.kill()


async def call_each(rig, api, server, *calls):
    api.script(*calls, "Done.")
    await (await rig.serve(Agent("a", tools=[server]), services=["agent"])).conversation("a").run_turn("Go")
    return results(api.requests[-1])


async def test_over_stdio_with_errors_and_a_server_that_dies(rig, api, stdio):
    items = ["hat", 7, "unicorn", "crash", "hat"]

    fine, wrong, failed, crashed, again = await call_each(rig, api, stdio(), *(use("stock", item=it) for it in items))

    assert [(tool["name"], tool["description"]) for tool in api.requests[0]["tools"]] == [
        ("stock", "How many are left."),
        ("buy", "Buy one."),
    ]
    assert fine == again == "3"
    assert ("invalid_input" in wrong, "no such item" in failed, "mcp_error" in crashed) == (True, True, True)


async def test_over_http_with_a_prefix_and_a_choice_of_tools(rig, api, http):
    assert await call_each(rig, api, http(prefix="shop_", only=["buy"]), use("shop_buy", item="hat")) == ["bought"]
    assert [tool["name"] for tool in api.requests[0]["tools"]] == ["shop_buy"]


async def test_a_clash_of_names_or_a_missing_server_is_refused_at_start_up(rig, api, stdio):
    def stock() -> None: ...

    await refused(rig.serve(Agent("a", tools=[stock, stdio()])), "invalid", "two tools named 'stock'")
    await refused(
        rig.serve(Agent("a", tools=[MCPServer(command=["no-such-program"])])), "unavailable", "no-such-program"
    )


async def test_a_server_that_is_down_holds_up_only_its_own_agent(rig, api):
    client = await rig.serve(Agent("a", tools=[MCPServer(command=["no-such-program"])]), Agent("b"))

    assert (await client.conversation("b").run_turn("Hi")).output == "Hello."

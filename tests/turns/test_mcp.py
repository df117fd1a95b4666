"""MCP servers as tools, against a real local one."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from perdure import Agent, MCPServer
from rig.messages_api import results, use
from rig.processes import APPS
from rig.waiting import refused, until

COMMAND = [sys.executable, str(APPS / "mcp_server.py")]
ODD = [sys.executable, str(APPS / "mcp_odd_server.py")]


@pytest.fixture
def stdio(tmp_path):
    return lambda **options: MCPServer(command=COMMAND, env={"TEST_FOLDER": str(tmp_path)}, **options)


@pytest.fixture
def odd(tmp_path):
    return MCPServer(command=ODD, env={"TEST_FOLDER": str(tmp_path)})


@pytest.fixture
async def http(tmp_path, request):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [*getattr(request, "param", COMMAND), str(port)], env={"TEST_FOLDER": str(tmp_path)}
    ) as server:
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


async def test_what_succeeded_is_a_success_and_the_model_sees_all_of_it(rig, api, odd):
    names = ["empty", "nothing", "unlike_its_schema", "summary", "twice", "sound", "picture"]

    *texts, picture = await call_each(rig, api, odd, *map(use, names))

    assert texts == ['""', '""', "Done.", 'Two rows.\n{"rows":[1,2]}', '{"rows": [1, 2]}', "(audio audio/wav)"]
    assert [part.get("text") or part["source"]["media_type"] for part in picture] == ["A chart.", "image/png"]


async def test_a_schema_is_held_to_its_own_dialect_and_sent_in_the_current_one(rig, api, odd):
    inputs = [{"at": [1, "a"], "to": 2}, {"at": ["a", 1]}, {"at": [1, "a", 3]}, {"to": 2}]

    fine, *wrong = await call_each(rig, api, odd, *(use("old", **it) for it in inputs))

    assert fine == str(inputs[0]) and all("invalid_input" in it for it in wrong)
    (sent,) = [tool["input_schema"] for tool in api.requests[0]["tools"] if tool["name"] == "old"]
    assert sent["properties"]["at"] == {"prefixItems": [{"type": "number"}, {"type": "string"}], "items": False}
    assert sent["dependentRequired"] == {"to": ["at"]} and "$schema" not in sent


async def test_the_model_is_told_the_fields_of_a_union_and_odd_names_are_mapped(rig, api, odd):
    calls = use("union", name="hat"), use("union", id=1, name="hat"), use("pages_list", page_size=5)

    one, both, paged = await call_each(rig, api, odd, *calls)

    (sent,) = [tool["input_schema"] for tool in api.requests[0]["tools"] if tool["name"] == "union"]
    assert sent["properties"] == {"id": {"type": "integer"}, "name": {"type": "string"}}
    assert "oneOf" in sent["description"]
    assert (one, "invalid_input" in both, paged) == ("{'name': 'hat'}", True, "{'page[size]': 5}")


@pytest.mark.parametrize("http", [ODD], indirect=True, ids=["sessions"])
async def test_after_its_session_has_expired_each_call_is_sent_again_and_runs_once(rig, api, http, tmp_path):
    (tmp_path / "expire").touch()

    returned = await call_each(rig, api, http(), [use("union", id=n) for n in range(3)])

    assert sorted(returned) == [str({"id": n}) for n in range(3)]
    assert not (tmp_path / "expire").exists() and (tmp_path / "effects").read_text().count("union") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_a_server_that_died_between_calls_is_started_again_and_nothing_is_in_doubt(rig, api, odd):
    (first,) = await call_each(rig, api, odd, use("pid"))
    os.kill(int(first), signal.SIGKILL)
    await until(lambda: not Path(f"/proc/{first}").exists())
    api.script(use("pid"), "Done.")

    await rig.client.conversation("a").run_turn("Again")

    assert results(api.requests[-1])[0].isdigit()


async def test_a_schema_in_an_undeclared_dialect_is_checked_and_one_in_none_is_left_to_its_server(rig, api, odd):
    names = ["undeclared", "generated", "from_php", "malformed", "from_javascript"]

    returned = await call_each(rig, api, odd, *(use(name, a=["x"]) for name in names))

    assert ["invalid_input" in it for it in returned[:2]] == [True] * 2 and returned[2:] == ["{'a': ['x']}"] * 3
    assert len([tool for tool in api.requests[0]["tools"] if tool["name"].startswith(("a_b", "xxx"))]) == 3

"""A turn resumes where it died."""

from rig.messages_api import results, use


async def test_a_resumed_turn_goes_on_as_it_began_and_gets_its_stop_function_again(cluster, api):
    api.respond = lambda request: use("work")
    cluster.hold("work")
    await cluster.serve("turns", ["agent"], APP_VERSION="old")
    handle = await cluster.client.conversation("configured").run_turn("Go", "submit")
    await cluster.reached("work")

    await cluster.kill("agent")
    cluster.release()
    await cluster.serve("turns", ["agent"], APP_VERSION="new")

    assert (await handle.result()).stop_reason == "stop_condition"
    assert [request["system"][0]["text"] for request in api.requests] == ["old", "old"]
    assert cluster.effects() == {"before_turn": 2, "work": 3}


async def test_after_a_crash_only_a_read_only_mcp_tool_runs_again(cluster, api):
    api.script([use("stock", item="hat"), use("buy", item="hat")], "Let me check.")
    cluster.hold("stock", "buy")
    await cluster.serve("turns", ["agent"], APP_VERSION="mcp")
    handle = await cluster.client.conversation("shopper").run_turn("Go", "submit")
    await cluster.reached("stock")
    await cluster.reached("buy")

    await cluster.kill("agent")
    cluster.release()
    await cluster.start("agent")

    await handle.result()
    assert cluster.effects() == {"stock": 2, "buy": 1}
    assert sorted("in_doubt" in result for result in results(api.requests[-1])) == [False, True]

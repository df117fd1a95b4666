"""Compaction."""

import pytest

from perdure import Agent
from perdure.testing import ScriptedModel
from rig.messages_api import WEB_SEARCH, Error, Reply, blocks, results, said, text, use
from rig.waiting import refused

TOO_LONG = Error(400, "invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum")


async def chat_with(rig, **options):
    agent = Agent("a", **options)
    agent.tool(name="look")(lambda: "seen")
    return (await rig.serve(agent, services=["agent"])).conversation(agent, "c")


async def test_a_history_is_summarized_before_it_overflows_and_the_originals_stay(rig, api):
    chat = await chat_with(rig, compact_at=1000)
    api.script(Reply([text("Noted.")], input_tokens=999), "They like tea.", "Tea.", "Yes.")
    await chat.run_turn("I like tea")

    result = await chat.run_turn("What do I like?")
    await rig.deploy(*rig.app.agents.values())
    await chat.run_turn("Sure?")

    assert "user: I like tea" in said(api.requests[1])[0]
    summary, *rest = said(api.requests[3])
    assert "They like tea." in summary and rest == ["What do I like?", "Tea.", "Sure?"]
    assert result.usage.total_tokens == 30  # the summary is paid for
    assert [message.text for message in await chat.history()][:2] == ["I like tea", "Noted."]


@pytest.mark.parametrize("thinks", [False, True])
async def test_in_mid_turn_the_input_is_kept_and_no_call_is_parted_from_its_result(rig, api, thinks):
    chat = await chat_with(rig, compact_at=1000, options={} if thinks else {"thinking": {"type": "disabled"}})
    big = Reply([use("look"), use("look")], input_tokens=5000)
    api.script(use("look"), big, "It looked.", "Done.")

    assert (await chat.run_turn("The task")).output == "Done."

    last = api.requests[-1]
    assert said(last)[1:] == ["The task"]
    assert len(blocks(last, "tool_use")) == len(results(last)) == (0 if thinks else 2)


@pytest.mark.parametrize("overflow", [TOO_LONG, Reply([text("Cut")], stop="model_context_window_exceeded")])
async def test_when_the_provider_says_it_overflowed_it_is_compacted_once_more(rig, api, overflow):
    chat = await chat_with(rig)
    api.script("Noted.", overflow, "A summary.", "Fits now.", overflow, "Shorter.", overflow)
    await chat.run_turn("One")

    assert (await chat.run_turn("Two")).output == "Fits now."
    await refused(chat.run_turn("Three"), "context_overflow")
    assert len(api.requests) == 7


async def test_input_that_alone_is_too_long_fails_its_own_turn_only(rig, api):
    chat = await chat_with(rig)
    api.script(TOO_LONG, "Hello.")

    await refused(chat.run_turn("A whole library"), "context_overflow")
    await chat.run_turn("Hi")

    assert said(api.requests[-1]) == ["Hi"]


async def test_the_bytes_stored_for_a_turn_do_not_grow_with_the_history(rig, api):
    chat = await chat_with(rig, instructions="Long. " * 1000)
    sizes = []
    for _ in range(30):
        await chat.run_turn("The same words")
        await rig.bare.drained()
        sizes.append((await rig.bare.js.stream_info(rig.bare.stream("LOG"))).state.bytes)

    assert sizes[29] - sizes[28] < 1.1 * (sizes[2] - sizes[1]) < 6000


@pytest.mark.parametrize("stop", ["max_tokens", "refusal"])
async def test_half_a_summary_replaces_nothing(rig, api, stop):
    chat = await chat_with(rig, compact_at=1000)
    api.script(Reply([text("Noted.")], input_tokens=999), Reply([text("The user")], stop=stop), "Tea.")
    await chat.run_turn("I like tea")

    assert (await chat.run_turn("What do I like?")).output == "Tea."
    assert said(api.requests[-1])[0] == "I like tea"


async def test_a_history_too_long_for_one_summary_is_summarized_in_rounds_with_nothing_left_out(rig, api):
    chat = await chat_with(rig, compact_at=1000)
    roles = ["user", "assistant"]
    await chat.add_messages([{"role": roles[n % 2], "content": f"fact{n}! " + "x" * 5000} for n in range(30)])

    await chat.run_turn("Well?")

    *rounds, last = ["".join(said(request)) for request in api.requests]
    assert len(rounds) > 2 and all(any(f"fact{n}!" in it for it in rounds) for n in range(30))
    assert last.endswith("Well?") and "fact" not in last


async def test_a_model_that_changes_its_request_does_not_change_the_history(rig):
    def spoil(request):
        first = request.messages[0]["content"][0]["text"]
        request.messages[0]["content"][0]["text"] = "spoilt"
        return first

    conversation = (await rig.serve(Agent("a", model=ScriptedModel(spoil)))).conversation("a")

    assert [(await conversation.run_turn(text)).output for text in ("one", "two")] == ["one", "one"]


async def test_a_summary_keeps_the_options_but_for_tools_stops_and_the_format(rig, api):
    kept = {"inference_geo": "us", "metadata": {"user_id": "7"}, "output_config": {"effort": "low"}}
    format = {"type": "json_schema", "schema": {"type": "string"}}
    dropped = {"tools": [WEB_SEARCH], "tool_choice": {"type": "auto"}, "stop_sequences": ["."]}
    options = kept | dropped | {"output_config": {"effort": "low", "format": format}}
    chat = await chat_with(rig, compact_at=1000, options=options)
    api.script(Reply([text("Noted.")], input_tokens=999), "A summary.", "Fine.")

    await chat.run_turn("One")
    await chat.run_turn("Two")

    assert {name: api.requests[1].get(name) for name in options} == dict.fromkeys(dropped) | kept


async def test_a_summary_that_is_needed_and_is_cut_off_is_tried_again_on_less(rig, api):
    chat = await chat_with(rig)
    api.script("Noted.", TOO_LONG, Reply([text("Half a sum")], stop="max_tokens"), "Part.", "All.", "Fits now.")
    await chat.run_turn("word " * 10_000)

    assert (await chat.run_turn("Two")).output == "Fits now."
    assert len(said(api.requests[3])[0]) < 0.6 * len(said(api.requests[2])[0])


async def test_a_summary_that_the_provider_rejects_does_not_fail_the_turn(rig, api):
    chat = await chat_with(rig, compact_at=1000)
    api.script(Reply([text("Noted.")], input_tokens=999), Error(400, "invalid_request_error"), "Fine.")
    await chat.run_turn("One")

    assert (await chat.run_turn("Two")).output == "Fine."


async def test_a_history_that_overflows_and_cannot_be_summarized_is_left_out_in_the_end(rig, api):
    chat = await chat_with(rig)
    await chat.run_turn("Old")
    no_summary = Reply([], stop="refusal")
    api.respond = lambda it: no_summary if "tools" not in it else TOO_LONG if "Old" in said(it) else "Fine."

    await refused(chat.run_turn("Two"), "context_overflow")

    assert (await chat.run_turn("Three")).output == "Fine."

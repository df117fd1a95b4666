"""`OpenAICompatible`, through the real SDK: as a model, and as a fallback in the middle of a Claude conversation."""

import asyncio
import sys

import openai
import pytest
from pydantic import BaseModel

from perdure import Agent, App, OpenAICompatible, PerdureError, PromptFailed, Retry, ServerTool, TurnConfig, Usage
from perdure.testing import ScriptedModel, Simulation
from rig.chat_api import parts
from rig.messages_api import WEB_SEARCH, Error, Reply, blocks, citing_the_web, files, found, search, text, thinking, use
from rig.waiting import Gate, refused, until
from turns.conftest import PDF, PNG, chat_with, linked, user

QUICK = Retry(retries=2, delay=0.01)
OVERLOADED = Error(529, "overloaded_error")


class Answer(BaseModel):
    n: int


class Loose(BaseModel):
    n: int = 0


@pytest.fixture
def model(chat_api):
    return lambda **more: OpenAICompatible("small", base_url=f"{chat_api.url}/v1", **more)


def looking(result="seen", **options):
    agent = Agent("a", **options)
    agent.tool(name="look")(lambda: result)
    return agent


async def test_it_streams_calls_tools_and_counts_tokens(rig, chat_api, model, replayed):
    agent = Agent("a", "Be brief.", model=model(options={"temperature": 0}), options={"seed": 1})
    agent.tool(name="add")(lambda a, b: a + b)
    first, second = use("add", a=1, b=2), use("add", a=3, b=4)
    chat_api.script([thinking("Sums."), text("Adding."), first, second], "Three and seven.")
    chat_api.cached_tokens = 4
    stream = (await chat_with(rig, agent)).run_turn("Go", "stream")

    chunks = [it async for it in stream]

    assert "".join(it.text for it in chunks if it.type == "thinking") == "Sums."
    assert "".join(it.text for it in chunks if it.type == "text") == "Adding.Three and seven."
    assert (await stream.result()).usage == Usage(input_tokens=12, output_tokens=10, cache_read_tokens=8)
    system, asked, reply, *results = (last := chat_api.requests[1])["messages"]
    assert (system["content"], asked["content"], reply["reasoning_content"]) == ("Be brief.", "Go", "Sums.")
    assert [(it["tool_call_id"], it["content"]) for it in results] == [(first["id"], "3"), (second["id"], "7")]
    assert (last["temperature"], last["seed"], last["max_completion_tokens"]) == (0, 1, 16_000)
    assert [(it.exact, it.body | {"stream": True}) for it in await replayed()] == [
        (True, it) for it in chat_api.requests
    ]


@pytest.mark.parametrize(("output", "is_strict"), [(Answer, True), (Loose, False)])
async def test_typed_output_is_native_when_the_turn_has_no_tools(rig, chat_api, model, output, is_strict):
    chat_api.script({"n": "seven"}, {"n": 7})

    result = await (await chat_with(rig, Agent("a", model=model()))).run_turn("Go", output=output)

    assert result.output == output(n=7)
    assert chat_api.requests[0]["response_format"]["json_schema"]["strict"] is is_strict


async def test_beside_other_tools_or_where_it_is_refused_typed_output_is_a_tool(rig, chat_api, model):
    client = await rig.serve(looking(model=model()), Agent("b", model=model()), services=["agent"])
    unsupported = Error(400, "invalid_request_error", "Not with this model.", details={"param": "response_format"})
    chat_api.script(use("look"), use("perdure_output", n=1), unsupported, use("perdure_output", n=2))

    assert [(await client.conversation(it).run_turn("Go", output=Answer)).output.n for it in "ab"] == [1, 2]
    assert ["response_format" in it for it in chat_api.requests] == [False, False, True, False]


async def test_files_reach_it_from_the_input_and_from_a_tool(rig, chat_api, model):
    chat_api.script(use("look"), "Seen.")

    await (await chat_with(rig, looking(PNG, model=model()))).run_turn(["Read this.", PDF])

    last = chat_api.requests[-1]
    assert [it["file"]["filename"] for it in parts(last, "file")] == ["claim.pdf"]
    assert [it["image_url"]["url"][:27] for it in parts(last, "image_url")] == ["data:image/png;base64,iVBOR"]
    assert [it["role"] for it in last["messages"]] == ["user", "assistant", "tool", "user"]


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Error(429, "requests", details={"code": "rate_limit_exceeded"}), "rate_limited"),
        (Error(503, "unavailable_error", "Loading model"), "overloaded"),
        (Error(500, "server_error"), "provider_error"),
        (Reply([text("Half a re")], fault="server_error"), "provider_error"),
        (Reply([use("look")], fault="end"), "connection"),
        (Reply([text("Half a re")], fault="drop"), "connection"),
        (Reply([text("Half a re")], midway=lambda: asyncio.Event().wait()), "stalled"),
        (Reply([use("look") | {"raw": '{"unfinished": '}]), "provider_error"),
        (Reply([use("look") | {"raw": "[]"}]), "provider_error"),
    ],
)
async def test_a_transient_failure_is_retried(rig, chat_api, model, failure, code):
    chat = await chat_with(rig, looking(model=model(stall_timeout=1.5 if code == "stalled" else 60), retry=QUICK))
    chat_api.script(failure, "Whole.")

    assert (await chat.run_turn("Go")).output == "Whole."
    assert [event["error"]["code"] for event in await rig.bare.events(type="model_failed")] == [code]
    assert not await rig.bare.events(type="tool_returned")


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Error(401, "invalid_request_error", details={"code": "invalid_api_key"}), "authentication"),
        (Error(429, "insufficient_quota", details={"code": "insufficient_quota"}), "billing"),
        (Error(403, "permission_error"), "permission"),
        (Error(404, "invalid_request_error", details={"code": "model_not_found"}), "model_not_found"),
        (Error(400, "invalid_request_error", details={"code": "context_length_exceeded"}), "context_overflow"),
        (Error(400, "BadRequestError", "This model's maximum context length is 4096 tokens."), "context_overflow"),
        (Error(400, "exceed_context_size_error"), "context_overflow"),
        (Error(500, "server_error", "image input is not supported - hint: provide the mmproj"), "invalid_request"),
        (Reply([use("look")], stop="length"), "max_tokens"),
        (Reply([text("So")], stop="content_filter"), "refusal"),
        (Reply([{"type": "refusal", "refusal": "I cannot."}]), "refusal"),
    ],
)
async def test_a_lasting_failure_has_the_same_code_as_claudes(rig, chat_api, model, failure, code):
    chat = await chat_with(rig, looking(model=model(), retry=QUICK))
    chat_api.script(failure, "Fine.")

    await refused(chat.run_turn("Go"), code)

    assert len(chat_api.requests) == 1 and (await chat.run_turn("And now?")).output == "Fine."


async def test_the_habits_of_local_servers_are_understood_and_claude_can_take_over(rig, api, chat_api, model):
    agent = looking(model=model(), fallback="claude-spare", retry=Retry(0), options={"seed": 1})
    agent.tool(name=(long_name := "x" * 100))(lambda: "long")
    chat = await chat_with(rig, agent)
    same_index = [use("look") | {"id": f"functions.look:{number}", "index": 0, "raw": ""} for number in (0, 1)]

    def calls_the_long_one(request):
        return use(request["tools"][1]["function"]["name"]) | {"id": "functions.look:0"}

    replies = [Reply([thinking(), *same_index], stop="stop"), calls_the_long_one, Error(500, "server_error")]
    chat_api.respond = lambda request: it(request) if callable(it := replies.pop(0)) else it

    assert (await chat.run_turn("Go")).output == "Hello."
    assert [it["name"] for it in blocks(api.requests[0], "tool_use")] == ["look", "look", long_name]


async def test_it_takes_over_in_the_middle_of_a_claude_conversation_and_hands_back(rig, api, chat_api, model, replayed):
    options = {"thinking": {"type": "adaptive"}, "inference_geo": "us"}
    spare = model(options={"temperature": 0})
    chat = await chat_with(
        rig, looking(tools=[ServerTool(WEB_SEARCH)], fallback=spare, retry=Retry(0), options=options)
    )
    done = search()
    api.script([done, found(done), citing_the_web("News.")], [search(), use("look")], OVERLOADED, "Back.")
    chat_api.script([thinking(), use("look")], "From the spare.")

    outputs = [(await chat.run_turn(it)).output for it in (["One", PNG], "Two", "Three")]

    assert outputs == ["News.", "From the spare.", "Back."]
    taken_over = chat_api.requests[0]
    assert [it["function"]["name"] for it in taken_over["tools"]] == ["look"] and taken_over["temperature"] == 0
    assert "found.example" in taken_over["messages"][1]["content"] and parts(taken_over, "image_url")
    assert api.requests[-1]["inference_geo"] == "us"
    assert [it.exact for it in await replayed()] == [True] * 6


async def test_what_a_fallback_cannot_see_is_shown_to_the_main_model_again(rig, api, chat_api, model):
    chat = await chat_with(rig, Agent("a", fallback=model(), retry=Retry(0)))
    api.script("Seen.", OVERLOADED, "Back.")
    chat_api.sees_files = False

    outputs = [(await chat.run_turn(it)).output for it in (["One", PNG], "Two", "Three")]

    assert outputs == ["Seen.", "Hello.", "Back."] and len(list(files(api.requests[-1]))) == 1


@pytest.mark.parametrize("said_as", [None, "404, message='Not Found', url='https://files.example/a'"])
async def test_a_link_that_has_expired_is_withheld(rig, chat_api, model, said_as):
    chat = await chat_with(rig, Agent("a", model=model()))
    await chat.run_turn(user(linked("https://files.example/a"), PNG))
    if said_as:
        chat_api.script(Error(500, "InternalServerError", said_as), "Fine.")
    else:
        chat_api.expired = {"https://files.example/a"}

    await chat.run_turn("Two")

    assert len(chat_api.requests) == 3 and len(parts(chat_api.requests[-1], "image_url")) == 1


async def test_a_deploy_in_mid_turn_may_change_the_provider(rig, api, chat_api, model):
    gate = Gate()
    api.script(use("look"), Reply([text("Slow")], midway=gate.wait))
    chat = await chat_with(rig, looking(options={"inference_geo": "us"}, fallback="claude-spare"))
    turn = await chat.run_turn("Go", "submit")
    await gate.reached()

    await rig.deploy(looking(model=model(), fallback="claude-spare"))

    assert (await turn.result()).output == "Hello." and chat_api.requests[0]["model"] == "small"


async def test_a_hook_may_choose_it_for_one_turn(rig, api, chat_api, model):
    agent = Agent("a", options={"inference_geo": "us"})
    agent.before_turn(lambda turn: TurnConfig(model=model(), options={"seed": 1}) if turn.text == "Cheap" else None)
    chat = await chat_with(rig, agent)

    for words in ("Dear", "Cheap", "Dear"):
        await chat.run_turn(words)

    assert (len(api.requests), [it["seed"] for it in chat_api.requests]) == (2, [1])


async def test_a_small_context_is_summarized_in_smaller_parts(rig, chat_api, model):
    def respond(request):
        if sum(len(it["content"]) for it in request["messages"]) > 6_000:
            return Error(400, "exceed_context_size_error")
        return "A summary." if "summarize" in request["messages"][0]["content"] else "Noted. " * 400

    chat_api.respond = respond
    chat = await chat_with(rig, Agent("a", model=model()))

    for _ in range(6):
        assert (await chat.run_turn("Remember this. " * 150)).stop_reason == "end_turn"


async def test_a_cancel_closes_the_request(rig, chat_api, model):
    gate = Gate()
    chat_api.script(Reply([text("Slow")], midway=gate.wait))
    turn = await (await chat_with(rig, Agent("a", model=model()))).run_turn("Go", "submit")
    await gate.reached()

    await turn.cancel()

    await until(lambda: chat_api.hang_ups)


async def test_openais_key_goes_to_no_other_server_and_no_key_is_logged(rig, chat_api, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("OPENAI_BASE_URL", chat_api.url)
    own = openai.AsyncOpenAI(api_key="of-a-client")
    models = [model(), model(api_key="given"), OpenAICompatible("big"), OpenAICompatible("big", client=own)]
    client = await rig.serve(*(Agent(f"a{n}", model=it) for n, it in enumerate(models)), services=["agent"])

    for number in range(4):
        await client.conversation(f"a{number}").run_turn("Go")

    keys = [it["authorization"].removeprefix("bearer ") for it in chat_api.headers]
    assert keys == ["none", "given", "for-openai", "of-a-client"]
    logged = str(await rig.bare.commits())
    assert not any(key in logged for key in keys[1:])


async def test_mistakes_show_at_start_up(rig, model, monkeypatch):
    with pytest.raises(PerdureError, match="base_url must begin"):
        OpenAICompatible("small", base_url="localhost:11434")
    with pytest.raises(PerdureError, match="has no network"):
        async with Simulation(App(agents=[Agent("a", model=model())])) as sim:
            await sim.client().conversation("a").run_turn("Hi")
    await refused(rig.serve(Agent("a", model=OpenAICompatible("big"))), "invalid", "OPENAI_API_KEY")
    monkeypatch.setitem(sys.modules, "openai", None)
    await refused(rig.serve(Agent("a", model=model())), "invalid", "its openai extra")


async def test_an_exception_in_a_model_is_logged_with_its_traceback(simulation, caplog):
    def script(request):
        return {}["missing"]

    conversation = simulation(App(agents=[Agent("a", model=ScriptedModel(script))])).client().conversation("a")

    with pytest.raises(PromptFailed, match="KeyError"):
        await conversation.run_turn("Hello")
    assert 'return {}["missing"]' in caplog.text

"""From production to a test: `ScriptedModel.from_export`, and `perdure audit rerun`."""

import json

import pytest
from pydantic import BaseModel

from docs.pages import run
from perdure import Agent, App, File, PerdureError, PromptFailed
from perdure.audit import exports
from perdure.audit.source import Live
from perdure.simulation.ports import world_of
from perdure.testing import ScriptedModel, crash_everywhere
from rig.messages_api import Error, results, use
from rig.processes import perdure
from rig.waiting import reaches

APP = """
import pathlib
from perdure import Agent, App, AskUser, TurnConfig

support = Agent("support", instructions="Be kind.", tools=[AskUser()])
support.before_turn(lambda turn: TurnConfig(max_tokens=777))

@support.tool
def look_up(order: str) -> str:
    pathlib.Path(FOLDER, "effects").open("a").write("looked\\n")
    return "costs 5"

@support.action
def refund(order: str, amount: int) -> str:
    pathlib.Path(FOLDER, "effects").open("a").write("paid\\n")
    return "refunded"

app = App(agents=[support])
"""


class Mood(BaseModel):
    happy: bool


@pytest.fixture
def source(tmp_path):
    return f"FOLDER = {str(tmp_path)!r}\n{APP}"


@pytest.fixture
async def audit(rig, api, tmp_path, source, monkeypatch):
    """The command, once a conversation of two turns has been exported."""

    async def audit(*args):
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
        return await perdure("audit", *args, env=env, cwd=tmp_path)

    api.script([use("look_up", order="A-1")], [use("refund", order="A-1", amount=5)], "Refunded.", {"happy": True})
    conversation = (await rig.serve(app=run(source).app)).conversation("support", "c-1")
    await conversation.run_turn("Refund A-1")
    await conversation.run_turn("Am I happy?", output=Mood)
    await audit("export", "log.jsonl.gz")
    (tmp_path / "app.py").write_text(source.replace("Be kind.", "Be brief."))
    api.requests.clear()
    return audit


async def test_a_test_hears_what_the_model_really_said_whatever_crashes(audit, tmp_path, source, simulation):
    example = run(source)
    example.support.model = ScriptedModel.from_export(tmp_path / "log.jsonl.gz", conversation="support/c-1")

    async def scenario(sim):
        sim.replace("look_up", lambda order: "another result")
        conversation = sim.client().conversation("support")
        assert (await conversation.run_turn("Am I happy?", output=Mood)).output == Mood(happy=True)

    assert await crash_everywhere(example.app, scenario)
    conversation = simulation(example.app).client().conversation("support")
    turn = conversation.run_turn("Other words, in the same place", "stream")
    assert "".join([it.text async for it in turn if it.type == "text"]) == "Refunded."
    assert [it.input for it in (await turn.result()).actions] == [{"order": "A-1", "amount": 5}]
    assert (await conversation.run_turn("And now?", output=Mood)).output.happy
    with pytest.raises(PromptFailed, match="has a reply 1 to 'More'"):
        await conversation.run_turn("More")
    with pytest.raises(PerdureError, match="the log has no conversation support/c-2"):
        ScriptedModel.from_export(tmp_path / "log.jsonl.gz", conversation="support/c-2")


async def test_a_rerun_reports_what_differs_and_carries_nothing_out(audit, api, tmp_path, rig):
    effects, commits = (tmp_path / "effects").read_text(), await rig.bare.events("agent.support.c-1")
    api.script(
        Error(529, "overloaded_error", headers={"retry-after": "0"}),
        [use("look_up", order="A-1")],
        [use("refund", order="A-1", amount=50)],
        "Sorry.",
        {"happy": True},
    )

    finished = await audit("rerun", "--conversation", "support/c-1", "--app", "app.py:app", "--json")

    report = json.loads(finished.out)
    assert [it["differences"] for it in report["turns"]] == [
        [
            {
                "kind": "action",
                "name": "refund",
                "then": {"order": "A-1", "amount": 5},
                "now": {"order": "A-1", "amount": 50},
            },
            {"kind": "answer", "name": None, "then": "Refunded.", "now": "Sorry."},
        ],
        [],
    ]
    assert finished.status == 1 and "before_turn" in report["notes"][0]
    assert all("Be brief." in str(it["system"]) and it["max_tokens"] != 777 for it in api.requests)
    assert "costs 5" in results(api.requests[2])[0] and "not_recorded" in results(api.requests[3])[-1]
    assert "Refunded." in str(api.requests[-1]) and "Sorry." not in str(api.requests[-1])
    assert ((tmp_path / "effects").read_text(), await rig.bare.events("agent.support.c-1")) == (effects, commits)


async def test_a_rerun_of_an_export_that_is_the_same_exits_with_0(audit, api):
    api.script([use("look_up", order="A-1")], [use("refund", amount=5, order="A-1")], "Refunded.")

    same = await audit(
        "rerun", "log.jsonl.gz", "--conversation", "support", "--app", "app.py:app", "--hooks", "--limit", "1"
    )
    unknown = await audit("rerun", "log.jsonl.gz", "--conversation", "sales/c-1", "--app", "app.py:app")

    assert same.status == 0 and "Refund A-1: the same" in same.out and "--limit" in same.out
    assert [it["max_tokens"] for it in api.requests] == [777] * 3 and "refunded" in results(api.requests[-1])[-1]
    assert unknown.status == 1 and "has no agent 'sales'" in unknown.err


async def test_a_rerun_reports_a_call_that_is_no_longer_made_and_one_that_is_new(audit, api):
    api.script([use("ask_user", question="Which?"), use("refund", order="A-1", amount=5)], "Refunded.")

    finished = await audit("rerun", "--conversation", "support", "--app", "app.py:app", "--limit", "1", "--json")

    assert json.loads(finished.out)["turns"][0]["differences"] == [
        {"kind": "call", "name": "look_up", "then": {"order": "A-1"}, "now": None},
        {"kind": "call", "name": "ask_user", "then": None, "now": {"question": "Which?"}},
    ]


async def test_a_rerun_gives_the_provider_no_mcp_server_to_call(audit, api, tmp_path, source):
    options = {"mcp_servers": [{"type": "url", "name": "bank", "url": "https://bank.example/mcp"}]}
    (tmp_path / "app.py").write_text(f"{source}support.options = {options!r}")
    api.script("No.")

    await audit("rerun", "--conversation", "support", "--app", "app.py:app", "--limit", "1")

    assert ["mcp_servers" in it for it in api.requests] == [False]


async def test_a_provider_that_refuses_the_key_is_an_error_and_no_difference(audit, api):
    api.script(Error(401, "authentication_error"))

    finished = await audit("rerun", "log.jsonl.gz", "--conversation", "support", "--app", "app.py:app")

    assert "nothing can be compared" in finished.err and "differ" not in finished.out


async def export(sim, path):
    async def write():
        with path.open("wb") as file:
            await exports.write(await Live.of(world_of(sim._test, sim._settings)), file)

    await sim.run(write())
    return path


async def test_among_many_conversations_a_turn_is_found_by_its_files_too(simulation, tmp_path):
    async def read(client, content):
        return (await client.conversation("reader").run_turn(["Read this.", File(b"%PDF-" + content)])).output

    answers = iter(["five", "seven"])
    sim = simulation(App(agents=[Agent("reader", model=ScriptedModel(lambda request: next(answers)))]))
    assert [await read(sim.client(), it) for it in (b"5", b"7")] == ["five", "seven"]

    model = ScriptedModel.from_export(await export(sim, tmp_path / "log.jsonl"), conversation="reader")
    client = simulation(App(agents=[Agent("reader", model=model)])).client()

    assert [await read(client, it) for it in (b"7", b"5")] == ["seven", "five"]
    with pytest.raises(PromptFailed, match="has a reply 1"):
        await read(client, b"9")


EDITED = """
from perdure import Agent, App, Approvers
from perdure.testing import ScriptedModel, tool_call

def reply(request):
    if request.step == 0:
        return tool_call("pay", amount=500)
    return "Paid 400." if "changed the input" in str(request) else "Paid 500."

clerk = Agent("clerk", model=ScriptedModel(reply))
clerk.action(name="pay", approval=Approvers(1, may_change=["amount"]))(lambda amount: "paid")
app = App(agents=[clerk], tenant={"ana": "acme", "max": "acme"})
"""


async def test_a_rerun_tells_the_model_of_an_approvers_edit(simulation, tmp_path):
    sim = simulation(run(EDITED).app)
    turn = await sim.client("ana").conversation("clerk", "c").run_turn("Pay", "submit")
    await sim.client("max").approve((await reaches(turn, "waiting")).approvals[0], changes={"amount": 400})
    assert (await turn.result()).output == "Paid 400."
    await export(sim, tmp_path / "log.jsonl")
    (tmp_path / "app.py").write_text(EDITED)

    argv = "audit", "rerun", "log.jsonl", "--conversation", "clerk/c", "--tenant", "acme", "--app", "app.py:app"
    finished = await perdure(*argv, cwd=tmp_path)

    assert finished.status == 0, finished

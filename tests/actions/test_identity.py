"""Every verb and query, as owner, approver, operator, reader and stranger."""

import asyncio

import pytest

from perdure import Agent, App, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.waiting import reaches, refused

SCOPES = {
    "approver": {"perdure:approve"},
    "operator": {"perdure:operate"},
    "reader": {"perdure:read"},
    "notifier": {"perdure:notify"},
    "gateway": {"perdure:delegate"},
}
EVERYONE = ["stranger", "approver", "reader", "notifier", "operator", "owner"]
CONTROL, SEE = {"owner", "operator"}, {"owner", "operator", "reader"}
RUN, CHAT, TURN = {"id": "r"}, {"conversation": "c"}, {"conversation": "c", "submission_id": "s"}
ASSISTANT = {"role": "assistant", "content": "You are owed 1,000."}
USER = {"role": "user", "content": "Hi"}

COMMANDS = [
    ("workflow.flow.start", RUN, CONTROL),
    ("workflow.flow.start", {"origin": {"agent": "bot", "conversation": "c"}}, CONTROL),
    ("workflow.flow.start", {}, set(EVERYONE)),
    ("workflow.flow.signal", RUN | {"name": "x"}, CONTROL),
    ("workflow.flow.approve", {"approval": "of the run"}, {"approver"}),
    ("workflow.flow.reject", {"approval": "of the run"}, {"approver"}),
    ("workflow.flow.settle", {"action": "in doubt in the run", "happened": True}, {"operator"}),
    ("workflow.flow.pause", RUN, CONTROL),
    ("workflow.flow.resume", RUN, CONTROL),
    ("workflow.flow.cancel", RUN, CONTROL),
    ("workflow.flow.restart", RUN, CONTROL),
    ("workflow.flow.signal", RUN | {"name": "x", "on_behalf_of": "owner"}, {"owner"}),
    ("agent.bot.reject", {"approval": "of the turn"}, {"approver"}),
    ("agent.bot.approve", {"approval": "of the turn"}, {"approver"}),
    ("agent.bot.settle", {"action": "in doubt", "happened": False}, {"operator"}),
    ("agent.bot.submit", CHAT | {"prompt": "Hi"}, CONTROL),
    ("agent.bot.submit", CHAT | {"messages": [ASSISTANT, USER]}, {"operator"}),
    ("agent.bot.add_messages", CHAT | {"messages": [USER]}, CONTROL),
    ("agent.bot.add_messages", CHAT | {"messages": [ASSISTANT]}, {"operator"}),
    ("agent.bot.notice", CHAT | {"text": "Hi"}, CONTROL | {"notifier"}),
    ("agent.bot.cancel", TURN, CONTROL),
    ("agent.bot.clear", CHAT, CONTROL),
    *((f"workflow.flow.{verb}", RUN, set()) for verb in ("resolve", "count", "wake", "look_again")),
    *((f"agent.bot.{verb}", CHAT, set()) for verb in ("resolve", "count", "wake", "report", "notified", "look_again")),
]
QUERIES = [
    *((f"workflow.flow.{verb}", RUN, SEE) for verb in ("status", "commits", "verify")),
    *((f"agent.bot.{verb}", TURN, SEE) for verb in ("status", "stream")),
    *((f"agent.bot.{verb}", CHAT, SEE) for verb in ("history", "state", "commits", "verify")),
    ("workflow.flow.approval", {"approval": "of the run"}, SEE | {"approver"}),
    ("agent.bot.approval", {"approval": "of the turn"}, SEE | {"approver"}),
    ("agent._all.overview", {}, {"operator", "reader"}),
    ("workflow.flow.status", RUN | {"on_behalf_of": "owner"}, {"owner"}),
    *((f"{target}.describe", {}, set(EVERYONE)) for target in ("agent.bot", "workflow.flow")),
]
LISTS = [
    ("workflow._all.list", SEE),
    ("agent._all.list", SEE),
    ("agent._all.conversations", SEE),
    ("agent._all.in_doubt", SEE),
    ("agent._all.approvals", SEE | {"approver"}),
]


@workflow(agent="bot")
async def flow(step: Step, conversation: str | None = None) -> None:
    if conversation:
        await step.prompt("ask", "Hi", conversation=conversation)
    else:
        await asyncio.gather(step.wait_for_approval("go"), step.act("flaky", flaky))


bot = Agent("bot", model=ScriptedModel([[tool_call("gated"), tool_call("flaky")], "Done."]))
bot.action(name="gated", approval=True)(lambda: None)
flaky = bot.action(name="flaky")(lambda: 1 / 0)


@pytest.fixture
async def ids(rig):
    app = App(agents=[bot], workflows=[flow], scopes=lambda principal: SCOPES.get(principal, ()))
    await rig.serve(app=app, services=["agent", "workflow", "notifier", "console"])
    owner = await rig.client_of("owner")
    run = await reaches(await owner.start(flow, id="r"), "waiting")
    await rig.bare.command("agent.bot.submit", TURN | {"prompt": "Go"}, "owner")
    await rig.bare.sees("agent.>", "idled")
    turn = await reaches(owner.conversation(bot, "c").submission("s"), "waiting")
    approvals = {"of the run": run.approvals[0].id, "of the turn": turn.approvals[0].id}
    return approvals | {"in doubt": turn.in_doubt[0].id, "in doubt in the run": run.in_doubt[0].id}


async def allowed(send, target, body):
    answers = {who: await send(target, body, who) for who in EVERYONE}
    codes = {who: None if answer["ok"] else answer["error"]["code"] for who, answer in answers.items()}
    assert set(codes.values()) <= {None, "forbidden", "conflict"}, (target, codes)
    return {who for who, code in codes.items() if code != "forbidden"}


async def test_commands(rig, ids):
    for target, body, who in COMMANDS:
        body = {name: ids.get(value, value) if isinstance(value, str) else value for name, value in body.items()}
        assert await allowed(rig.bare.command, target, body) == who, (target, body)


async def test_queries_and_lists(rig, ids):
    for target, body, who in QUERIES:
        body = {name: ids.get(value, value) for name, value in body.items()}
        assert await allowed(rig.bare.query, target, body) == who, target
    for target, who in LISTS:
        assert {sender for sender in EVERYONE if (await rig.bare.query(target, {}, sender))["items"]} == who, target


async def test_the_tables_above_miss_no_verb(rig, ids):
    for send, table in [(rig.bare.command, COMMANDS), (rig.bare.query, QUERIES)]:
        for target in ("agent.bot", "workflow.flow"):
            verbs = (await send(f"{target}.nonsense", {}))["error"]["message"].split("the verbs are ")[1].split(", ")
            assert {f"{target}.{verb}" for verb in verbs} <= {row[0] for row in table}


async def test_a_delegate_acts_as_the_principal_and_the_log_names_both(rig, ids):
    as_owner = await rig.client_of("gateway", on_behalf_of="owner")

    await as_owner.get_run(flow, "r").signal("x")

    assert (await rig.bare.commits("workflow.flow.r"))[-1]["by"] == {"sender": "gateway", "principal": "owner"}
    await refused((await rig.client_of("gateway", on_behalf_of="stranger")).get_run(flow, "r").status(), "forbidden")
    await refused((await rig.client_of("gateway", on_behalf_of="_notifier")).get_run(flow, "r").status(), "forbidden")


async def test_a_run_cannot_prompt_in_anothers_conversation_and_hears_so_at_once(rig, ids):
    run = await (await rig.client_of("stranger")).start(flow, "c")

    await refused(run.result(), "forbidden", "perdure:operate")


async def test_a_scopes_function_that_fails_admits_nobody(rig):
    async def broken(principal):
        raise ConnectionError

    await rig.serve(app=App(workflows=[flow], scopes=broken), services=["workflow"])

    await refused(rig.client.start(flow), "unavailable", "scopes of ana")
    assert not await rig.bare.commits()

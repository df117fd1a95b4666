"""Every verb and query, as owner, approver, operator, reader and stranger: of the same tenant, and of another."""

import asyncio
import itertools
import json
import re

import pytest

from perdure import Agent, App, AskUser, Step, workflow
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
    ("workflow._removed.cancel", RUN | {"workflow": "flow"}, CONTROL),
    ("workflow._removed.reject", {"approval": "of the run"}, {"approver"}),
    ("workflow.flow.restart", RUN, CONTROL),
    ("workflow.flow.signal", RUN | {"name": "x", "start": "c"}, CONTROL),
    ("workflow.flow.signal", RUN | {"name": "x", "on_behalf_of": "owner"}, {"owner"}),
    ("agent.bot.reject", {"approval": "of the turn"}, {"approver"}),
    ("agent.bot.approve", {"approval": "of the turn"}, {"approver"}),
    ("agent.bot.settle", {"action": "in doubt", "happened": False}, {"operator"}),
    ("agent.bot.answer", {"question": "asked", "answer": "Blue"}, CONTROL),
    ("agent.bot.submit", CHAT | {"prompt": "Hi"}, CONTROL),
    ("agent.bot.submit", CHAT | {"messages": [ASSISTANT, USER]}, {"operator"}),
    ("agent.bot.add_messages", CHAT | {"messages": [USER]}, CONTROL),
    ("agent.bot.add_messages", CHAT | {"messages": [ASSISTANT]}, {"operator"}),
    ("agent.bot.notice", CHAT | {"text": "Hi"}, CONTROL | {"notifier"}),
    ("agent.bot.cancel", TURN, CONTROL),
    ("agent._removed.cancel", TURN | {"agent": "bot"}, CONTROL),
    ("agent._removed.reject", {"approval": "of the turn"}, {"approver"}),
    ("agent.bot.clear", CHAT, CONTROL),
    *((f"workflow.flow.{verb}", RUN, set()) for verb in ("resolve", "count", "wake", "look_again", "waits")),
    *((f"agent.bot.{verb}", CHAT, set()) for verb in ("resolve", "count", "wake", "report", "notified", "look_again")),
    ("agent.bot.waits", CHAT, set()),
]
QUERIES = [
    *((f"workflow.flow.{verb}", RUN, SEE) for verb in ("status", "commits", "verify")),
    *((f"agent.bot.{verb}", TURN, SEE) for verb in ("status", "stream", "turn")),
    ("agent.bot.turns", {"conversation": TURN["conversation"]}, SEE),
    *((f"agent.bot.{verb}", CHAT, SEE) for verb in ("history", "state", "commits", "verify")),
    ("workflow.flow.approval", {"approval": "of the run"}, SEE | {"approver"}),
    ("agent.bot.approval", {"approval": "of the turn"}, SEE | {"approver"}),
    *((f"agent._all.{verb}", {}, {"operator", "reader"}) for verb in ("overview", "limits")),
    ("workflow.flow.status", RUN | {"on_behalf_of": "owner"}, {"owner"}),
    *((f"{target}.describe", {}, set(EVERYONE)) for target in ("agent.bot", "workflow.flow")),
    *((f"{target}.action", {"action": "flaky"}, set(EVERYONE)) for target in ("agent.bot", "workflow.flow")),
]
LISTS = [
    ("workflow._all.list", SEE),
    ("agent._all.list", SEE),
    ("agent._all.conversations", SEE),
    ("agent._all.in_doubt", SEE),
    ("agent._all.questions", SEE),
    ("agent._all.approvals", SEE | {"approver"}),
]


@workflow(agent="bot")
async def flow(step: Step, conversation: str | None = None) -> None:
    if conversation:
        await step.prompt("ask", "Hi", conversation=conversation)
    else:
        await asyncio.gather(step.wait_for_approval("go"), step.act("flaky", flaky))


CALLS = [tool_call("gated"), tool_call("flaky"), tool_call("ask_user", question="Which colour?")]
bot = Agent("bot", model=ScriptedModel([CALLS, "Done."]), tools=[AskUser()])
bot.action(name="gated", approval=True)(lambda: None)
flaky = bot.action(name="flaky")(lambda: 1 / 0)


def tenant_of(principal):
    """`owner` is of acme, `globex7-owner` of globex7, and `staff-owner` of none."""
    tenant = principal.rpartition("-")[0] or "acme"
    return None if tenant == "staff" else tenant


@pytest.fixture(params=[None, tenant_of], ids=["without tenants", "with tenants"])
def tenants(request):
    return request.param


with_tenants = pytest.mark.parametrize("tenants", [tenant_of], ids=[""])


@pytest.fixture
async def ids(rig, tenants):
    app = App(agents=[bot], workflows=[flow], scopes=lambda it: SCOPES.get(it.rpartition("-")[2], ()), tenant=tenants)
    await rig.serve(app=app, services=["agent", "workflow", "notifier", "console"])
    owner = await rig.client_of("owner")
    run = await reaches(await owner.start(flow, id="r"), "waiting")
    await rig.bare.command("agent.bot.submit", TURN | {"prompt": "Go"}, "owner")
    await rig.bare.sees("agent.>", "idled")
    turn = await reaches(owner.conversation(bot, "c").submission("s"), "waiting")
    approvals = {"of the run": run.approvals[0].id, "of the turn": turn.approvals[0].id, "asked": turn.questions[0].id}
    return approvals | {"in doubt": turn.in_doubt[0].id, "in doubt in the run": run.in_doubt[0].id}


def filled(body, ids):
    return {name: ids.get(value, value) if isinstance(value, str) else value for name, value in body.items()}


async def allowed(send, target, body):
    answers = {who: await send(target, body, who) for who in EVERYONE}
    codes = {who: None if answer["ok"] else answer["error"]["code"] for who, answer in answers.items()}
    assert set(codes.values()) <= {None, "forbidden", "conflict"}, (target, codes)
    return {who for who, code in codes.items() if code != "forbidden"}


async def test_commands(rig, ids):
    for target, body, who in COMMANDS:
        assert await allowed(rig.bare.command, target, filled(body, ids)) == who, (target, body)


async def test_queries_and_lists(rig, ids):
    for target, body, who in QUERIES:
        assert await allowed(rig.bare.query, target, filled(body, ids)) == who, target
    for target, who in LISTS:
        assert {sender for sender in EVERYONE if (await rig.bare.query(target, {}, sender))["items"]} == who, target


@with_tenants
async def test_to_another_tenant_it_is_all_as_if_it_did_not_exist(rig, ids):
    """Each request is also sent with ids that nobody has, and each from a tenant that has nothing yet."""
    numbers = itertools.count(1000)

    def unused(text):
        return re.sub(r'(?<=[":])([rc])(?=[".])', r"unused-\1", text)

    async def answer(send, target, body, role):
        tenant = f"globex{next(numbers)}"
        said = json.dumps(await send(target, body, f"{tenant}-{role}"))
        return re.sub(r"\b[0-9a-f]{32}\b", "ID", said.replace(tenant, "globex").replace("unused-", ""))

    async def compare(send, target, body, role):
        ghost = json.loads(unused(json.dumps(body)))
        of_acme, of_nobody = await asyncio.gather(answer(send, target, body, role), answer(send, target, ghost, role))
        assert of_acme == of_nobody, (target, role)
        named = json.loads(await answer(send, target, body | {"tenant": "acme"}, role))
        assert named["error"]["code"] == "forbidden", (target, role)

    async def of_acme():
        return [it for it in await rig.bare.commits() if ".acme:" in it["aggregate"]]

    await rig.bare.drained()
    before = await of_acme()
    rows = [(rig.bare.command, *row[:2]) for row in COMMANDS]
    rows += [(rig.bare.query, *row[:2]) for row in QUERIES if "overview" not in row[0]]
    roles = ("owner", "approver", "operator", "gateway")
    for target, _ in LISTS:
        for role in roles:
            assert (await rig.bare.query(target, {}, f"globex-{role}"))["items"] == [], (target, role)
    await asyncio.gather(*(compare(send, to, filled(body, ids), role) for send, to, body in rows for role in roles))

    assert len(before) > 10 and await of_acme() == before
    overview = await rig.bare.query("agent._all.overview", {}, "globex-operator")
    assert (overview["approvals_waiting"], overview["actions_in_doubt"], overview["queues"]) == (0, 0, [])
    assert (await rig.bare.query("agent._all.overview", {}, "operator"))["approvals_waiting"] == 2


@with_tenants
async def test_staff_have_the_same_rights_in_the_tenant_that_they_name(rig, ids):
    async def as_staff(send, target, body):
        roles = [it for it in EVERYONE if it != "owner"]
        answers = {it: await send(target, filled(body, ids) | {"tenant": "acme"}, f"staff-{it}") for it in roles}
        return {role for role, it in answers.items() if it["ok"] or it["error"]["code"] == "conflict"}

    for target, _ in LISTS:
        assert {it["tenant"] for it in (await rig.bare.query(target, {}, "staff-reader"))["items"]} == {"acme"}
        assert (await rig.bare.query(target, {"tenant": "globex"}, "staff-reader"))["items"] == []
    for send, table in [(rig.bare.query, QUERIES), (rig.bare.command, COMMANDS)]:
        for target, body, who in table:
            assert await as_staff(send, target, body) == who - {"owner", "stranger"}, (target, body)


async def test_the_tables_above_miss_no_verb(rig, ids):
    for send, table in [(rig.bare.command, COMMANDS), (rig.bare.query, QUERIES)]:
        for target in ("agent.bot", "workflow.flow"):
            verbs = (await send(f"{target}.nonsense", {}))["error"]["message"].split("the verbs are ")[1].split(", ")
            assert {f"{target}.{verb}" for verb in verbs} <= {row[0] for row in table}


async def test_a_delegate_acts_as_the_principal_and_the_log_names_both(rig, ids):
    as_owner = await rig.client_of("gateway", on_behalf_of="owner")

    await as_owner.get_run(flow, "r").signal("x")

    assert (await rig.bare.commits("workflow.flow.*"))[-1]["by"] == {"sender": "gateway", "principal": "owner"}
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

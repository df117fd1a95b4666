"""Authorized and approved, while the conversation stays open."""

import asyncio
import hashlib
import json

import pytest
from pydantic import BaseModel

from perdure import ActionFailed, Agent, App, PerdureError, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.messages_api import results
from rig.waiting import Gate, reaches, refused, until


class Outcome(BaseModel):
    seen: str


async def test_a_denial_is_an_event_that_names_the_missing_scopes_and_nobody_is_asked(shop):
    await shop.open(permissions=lambda refund: ["refunds:write", f"orders:{refund.order}"], approval=True)

    assert await shop.told(await shop.ask(["A", 50])) == ["forbidden"]

    assert shop.shown[0]["error"]["missing_scopes"] == ["orders:A"]
    assert [event["missing"] for event in await shop.rig.bare.events(type="denied")] == [["orders:A"]]
    assert not shop.payments and not await shop.rig.bare.events(type="approval_requested")
    assert shop.api.requests[0]["tools"][0]["description"].endswith(
        "This has a real effect. It waits for a person's approval."
    )


async def test_authorize_turn_can_narrow_or_refuse_but_not_widen(shop):
    app = shop.build()
    verdicts = {"narrow": [], "widen": ["refunds:write"], "refuse": False, "allow": None}
    shop.agent.authorize_turn(lambda turn: verdicts[turn.metadata["verdict"]])
    await shop.rig.serve(app=app)

    async def ask(verdict):
        return await shop.ask(["A", 50], metadata={"verdict": verdict})

    assert await shop.told(await ask("narrow")) == ["forbidden"]
    await refused((await ask("refuse")).result(), "forbidden")
    await refused((await ask("breaks")).result(), "forbidden")
    assert await shop.told(await ask("allow")) == [1]
    shop.scopes["ana"] = set()
    assert await shop.told(await ask("widen")) == ["forbidden"]


async def test_narrowed_scopes_and_settled_actions_pass_through_a_sub_agent(shop):
    shop.build()
    front = Agent("front", model=ScriptedModel([tool_call("support", prompt='[["A", 5]]'), "Ok."]), tools=[shop.agent])
    front.authorize_turn(lambda turn: [] if turn.text == "narrow" else turn.scopes)
    chat = (await shop.rig.serve(app=App(agents=[front, shop.agent], scopes=shop.scopes))).conversation(front)

    assert (await chat.run_turn("narrow")).actions == shop.payments == []
    assert [action.output for action in (await chat.run_turn("all")).actions] == [1]


async def test_the_same_submission_waits_and_goes_on_to_give_a_prompt_its_typed_answer(shop):
    @workflow(agent="support")
    async def ask(step: Step) -> Outcome:
        return await step.prompt("ask", '[["A", 250]]', output=Outcome)

    shop.build(
        approval=lambda it: it.amount > 100, risk="high", summary=lambda it: f"Pay {it.amount}", approval_timeout="1d"
    )
    app = App(agents=[shop.agent], workflows=[ask], scopes=shop.scopes)
    run = await (await shop.rig.serve(app=app, services=["agent", "workflow", "notifier", "console"])).start(ask)
    await shop.rig.bare.sees("agent.>", "idled")
    (approval,) = await (await shop.rig.client_of("max")).approvals()
    assert [it.status for it in await shop.rig.client.submissions()] == ["waiting"]
    assert approval.model_dump(include={"action", "summary", "input", "permissions", "risk", "requester"}) == {
        "action": "refund",
        "summary": "Pay 250",
        "input": {"order": "A", "amount": "250"},
        "permissions": ["refunds:write"],
        "risk": "high",
        "requester": "ana",
    }
    assert 86_390 < (approval.expires_at - approval.requested_at).total_seconds() <= 86_400

    assert (await shop.rig.bare.command("agent.support.approve", {"approval": approval.id}, "max"))["ok"]

    assert isinstance(await run.result(), Outcome) and len(shop.payments) == 1


async def test_twenty_clients_race_approve_against_reject(shop):
    shop.scopes |= {f"m{n}": {"refunds:approve"} for n in range(20)}
    await shop.open(approval=True, replicas=2)
    handle = await shop.ask(["A", 250])
    (approval,) = await shop.approvals(handle)
    verbs = ["approve", "reject"] * 10

    receipts = await asyncio.gather(
        *(
            shop.rig.bare.command(f"agent.support.{verb}", {"approval": approval.id}, f"m{n}")
            for n, verb in enumerate(verbs)
        )
    )

    (winner,) = [n for n, receipt in enumerate(receipts) if receipt.get("duplicate") is False]
    for verb, receipt in zip(verbs, receipts, strict=True):
        assert receipt["ok"] if verb == verbs[winner] else receipt["error"]["message"].endswith(f"by m{winner}")
    assert await shop.told(handle) == [1 if verbs[winner] == "approve" else "rejected"]


async def test_a_malformed_decision_is_invalid_and_leaves_it_pending(shop):
    await shop.open(approval=True)
    handle = await shop.ask(["A", 250])
    (approval,) = await shop.approvals(handle)

    for body in [
        *({"approval": value} for value in (None, "", "false", {})),
        {"approval": approval.id, "approved": False},
    ]:
        assert (await shop.rig.bare.command("agent.support.approve", body, "max"))["error"]["code"] == "invalid"

    assert await shop.approvals(handle) == [approval]


async def test_three_gated_calls_in_one_reply_are_decided_apart(shop):
    await shop.open(approval=True)
    handle = await shop.ask(["A", 101], ["A", 102], ["A", 103])
    first, second, third = await shop.approvals(handle, 3)

    await shop.max.approve(third)
    await shop.max.reject(first, "not ours")

    assert await shop.approvals(handle) == [second]
    assert [amount for _, amount, _ in shop.payments] == [103]
    await shop.max.reject(second)
    assert await shop.told(handle) == ["rejected", "rejected", 1]
    assert shop.shown[0]["error"]["message"] == "rejected by max: not ours"


async def test_a_deploy_that_raises_the_limit_does_not_undo_the_question(shop):
    await shop.open(approval=lambda refund: refund.amount > 100)
    handle = await shop.ask(["A", 250])
    (approval,) = await shop.approvals(handle)
    await shop.open(approval=lambda refund: refund.amount > 1000)

    await shop.max.reject(approval)

    assert (await shop.told(handle), shop.payments) == (["rejected"], [])


@pytest.mark.parametrize("edited", ["everywhere", "action_requested", "approval_requested"])
async def test_a_pending_amount_that_is_edited_in_storage_is_not_paid(shop, edited):
    rig = shop.rig
    await shop.open(approval=True)
    (approval,) = await shop.approvals(await shop.ask(["A", "250.00"]))
    await rig.bare.drained()
    await rig.stop()
    records = await rig.bare.records()
    await rig.bare.js.purge_stream(rig.bare.stream("LOG"))
    previous = None
    for record in records:  # the forger mends the chain too
        commit = json.loads(record.data) | {"prev": previous}
        data = json.dumps(commit).encode()
        if edited == "everywhere" or edited in record.headers["Perdure-Events"]:
            data = data.replace(b"250.00", b"499.00")
        previous = hashlib.sha256(data).hexdigest()
        await rig.bare.js.publish(
            record.subject, data, headers={k: v for k, v in record.headers.items() if "Perdure" in k}
        )
    await shop.open(approval=True)

    await refused(shop.max.approve(approval), "corrupt")

    assert not shop.payments


@pytest.mark.parametrize(("change", "code"), [("scope", "forbidden"), ("dispute", "refused")])
async def test_what_changes_during_the_wait_is_caught_just_before_the_effect(shop, change, code):
    disputed = []

    def check(refund):
        if disputed:
            raise ActionFailed("the order is disputed")

    await shop.open(approval=True, check=check, lock=lambda refund: refund.order)
    handle = await shop.ask(["A", 250])
    (approval,) = await shop.approvals(handle)
    disputed.append(1) if change == "dispute" else shop.scopes["ana"].clear()

    await shop.max.approve(approval)

    assert (await shop.told(handle), shop.payments) == ([code], [])


async def test_the_requester_cannot_approve_not_even_through_on_behalf_of(shop):
    shop.scopes["ana"] |= {"refunds:approve", "perdure:delegate"}
    shop.scopes["max"] |= {"perdure:delegate"}
    shop.scopes["gateway"] = {"perdure:delegate"}
    await shop.open(approval=True)
    client_of = shop.rig.client_of
    (own,) = await shop.approvals(await shop.ask(["A", 250]))
    for_bob = (
        await (await client_of("ana", on_behalf_of="bob")).conversation("support").run_turn('[["B", 250]]', "submit")
    )
    (disguised,) = await shop.approvals(for_bob)

    for approval, sender, principal in [
        (own, "ana", None),
        (own, "ana", "max"),
        (own, "max", "ana"),
        (disguised, "ana", None),
    ]:
        await refused((await client_of(sender, on_behalf_of=principal)).approve(approval), "forbidden", "cannot also")

    await (await client_of("gateway", on_behalf_of="max")).approve(own)
    assert [event["by"] for event in await shop.rig.bare.events(type="approved")] == ["max"]


async def test_an_expiry_reaches_the_model_and_a_cancel_withdraws_the_approval(shop):
    await shop.open(approval=True, approval_timeout=0.05)
    assert await shop.told(await shop.ask(["A", 250])) == ["expired"]

    await shop.open(approval=True)
    handle = await shop.ask(["A", 250])
    (approval,) = await shop.approvals(handle)
    await handle.cancel()

    await refused(shop.max.approve(approval), "conflict", "withdrawn")
    assert not await shop.max.approvals() and not shop.payments


@pytest.mark.parametrize("ending", ["approve", "reject", "cancel"])
async def test_the_customer_writes_again_during_the_wait(shop, ending):
    await shop.open(approval=True)
    chat = shop.rig.client.conversation("support", "c")
    first = await shop.ask(["A", 250], conversation="c", output=Outcome)
    (approval,) = await shop.approvals(first)

    await chat.run_turn("Any news?")

    assert json.loads(results(shop.api.requests[-1])[0])["status"] == "pending"
    assert await shop.approvals(first) == [approval]
    before = await chat.history()
    await (first.cancel() if ending == "cancel" else getattr(shop.max, ending)(approval))
    await reaches(first, "aborted" if ending == "cancel" else "completed")
    await chat.run_turn("Thanks")
    after = await chat.history()
    outcome = after[len(before)]
    assert after[: len(before)] == before and (outcome.source, outcome.submission_id) == ("action", first.id)
    assert {"approve": "approved by max, is done: 1", "reject": "rejected by max", "cancel": "nothing was done"}[
        ending
    ] in outcome.text
    assert len((await first.status()).actions) == len(shop.payments) == (ending == "approve")


async def test_without_scopes_anyone_may_approve_even_their_own(rig):
    agent = Agent("solo", model=ScriptedModel([tool_call("send", to="x"), "Sent."]))
    agent.action(name="send", approval=lambda it: it.to == "x")(lambda to: to)
    handle = await (await rig.serve(agent)).conversation(agent).run_turn("Go", "submit")

    await rig.client.approve((await reaches(handle, "waiting")).approvals[0])

    assert (await handle.result()).actions[0].output == "x"
    with pytest.raises(PerdureError, match="not such an id"):
        await rig.client.approve("x")


async def test_an_approval_is_withdrawn_once_another_call_has_settled_its_key(shop):
    await shop.open(approval=True)
    handle = await shop.ask(["A", 250], ["A", "250.00"])
    first, _ = await shop.approvals(handle, 2)

    await shop.max.approve(first)

    assert (await shop.told(handle), len(shop.payments)) == ([1, 1], 1)
    assert not await shop.max.approvals()


async def test_a_parent_that_was_cancelled_hears_what_its_sub_agent_then_paid(shop):
    gate = Gate()
    shop.before_paying = lambda ctx: gate.wait()
    shop.build()
    front = Agent("front", model=ScriptedModel([tool_call("support", prompt='[["A", 5]]')]), tools=[shop.agent])
    chat = (await shop.rig.serve(app=App(agents=[front, shop.agent], scopes=shop.scopes))).conversation(front)
    handle = await chat.run_turn("Go", "submit")
    await gate.reached()
    await handle.cancel()
    await shop.rig.bare.sees("agent.support.>", "aborted")

    gate.open()

    async def actions():
        return (await handle.status()).actions

    assert [action.output for action in await until(actions)] == [1]
    assert "had carried out refund" in (await chat.history())[-1].text

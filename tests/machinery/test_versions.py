"""A log that can change: older events are upcast, unknown fields are ignored, and newer commits are left alone."""

import json
import logging
from datetime import UTC, datetime

import pytest

from perdure import Agent, App, Budget, PerdureError, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.events import EVENTS, common, runs
from perdure_shared.events.mapper import MAPPERS
from perdure_shared.store import commits
from perdure_workflow.run import Run
from rig.processes import perdure
from rig.waiting import reaches, refused, until


@workflow
async def listener(step: Step) -> object:
    return await step.wait_for_signal("go")


async def append(rig, key, *events, **envelope):
    """As another release would."""
    last = (await rig.bare.records(key))[-1]
    before = json.loads(last.data)
    commit = before | {"id": "newer", "version": before["version"] + 1, "prev": commits.sha256(last.data)}
    commit |= {"cause": {}, "events": events, **envelope}
    headers = commits.headers_for(commit["version"], (it["type"] for it in events))
    await rig.bare.js.publish(last.subject, json.dumps(commit, separators=(",", ":")).encode(), headers=headers)


def env(rig):
    return {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}


def test_every_version_of_every_event_has_its_upcaster():
    versioned = {cls for classes in EVENTS.values() for cls in classes.values() if cls.class_version > 1}

    assert runs.Started in versioned
    for cls in versioned:
        assert all(f"upcast_v{it}_v{it + 1}" in vars(cls) for it in range(1, cls.class_version)), cls


def test_an_old_event_keeps_its_old_meaning_and_a_new_one_is_stored_with_its_version():
    mapper, fields = MAPPERS["agent"], {"text": "Hi", "source": "bank", "sent_by": "bank", "principal": "bank"}

    old = mapper.from_fields({"type": "noticed", **fields}, "c", 1, datetime.now(UTC))
    stored = mapper.to_stored_event(common.Noticed(**fields))

    assert old.claims and json.loads(stored.state)["v"] == 2 and not mapper.to_domain_event(stored).claims


async def test_fields_that_a_later_release_adds_are_ignored_at_any_depth_but_not_in_a_command(rig):
    client = await rig.serve(listener)
    await reaches(run := await client.start(listener, id="r"), "waiting")
    origin, budget = {"agent": "a", "conversation": "c", "tenant": "t"}, {"tokens": 5, "rate": 1}
    refusal = {"type": "refused", "verb": "x", "error": {"code": "invalid", "message": "m", "hint": "h"}, "more": 1}

    await append(rig, "workflow.listener.r", refusal | {"origin": origin}, tenant="t", cause={"batch": 1})
    await run.signal("go", 1)

    assert await run.result() == 1
    started = {"type": "started", "digest": "d", "owner": "o", "lineage": {"budgets": [budget], "priority": 1}}
    assert MAPPERS["workflow"].from_fields(started, "r", 1).lineage.budgets == [Budget(tokens=5)]
    receipt = await rig.bare.command("workflow.listener.start", {"origin": origin})
    assert "origin.tenant: unknown field" in receipt["error"]["message"]


@pytest.mark.parametrize(
    ("event", "envelope"),
    [({"type": "teleported"}, {}), ({"type": "paused", "v": 2}, {}), ({"type": "paused"}, {"format": 2})],
)
async def test_a_commit_of_a_newer_release_is_left_to_that_and_is_no_corruption(rig, caplog, event, envelope):
    client = await rig.serve(listener, services=["workflow"])
    for id in ("r", "s"):
        await reaches(await client.start(listener, id=id), "waiting")
        await append(rig, f"workflow.listener.{id}", event, **envelope)
    hasty = await rig.client_of("ana", timeout=0.5)

    for id in ("r", "s"):
        await refused(hasty.get_run(listener, id).status(), "unavailable", "newer release")
        await refused(hasty.get_run(listener, id).signal("go"), "unavailable", "queued")

    healthy = await client.start(listener)
    await healthy.signal("go", 2)
    assert await healthy.result() == 2
    assert (await rig.bare.types("workflow.listener.r"))[-1] == event["type"] and await rig.bare.depth("CMD") >= 2
    assert [it.levelno for it in caplog.records if it.name == "perdure" and it.levelno > logging.INFO] == [30]
    findings = {it["check"]: it for it in json.loads((await perdure("doctor", "--json", env=env(rig))).out)["findings"]}
    assert (findings["newer commits"]["level"], findings["set aside"]["level"]) == ("problem", "ok")
    assert "newer release" in (await perdure("audit", "verify", env=env(rig))).out


async def test_what_an_older_replica_left_is_done_once_a_replica_can_read_it(rig, monkeypatch):
    client = await rig.serve(listener, services=["workflow", "notifier", "console"])
    await reaches(run := await client.start(listener, id="r"), "waiting")
    await append(rig, "workflow.listener.r", {"type": "paused", "v": 2}, {"type": "teleported"})
    await rig.bare.post("workflow.listener.cancel", {"id": "r"})

    async def both_have_come_again():
        queues = [(rig.bare.stream("CMD"), "workflow_listener"), (rig.bare.stream("LOG"), "notifier")]
        return all([(await rig.bare.js.consumer_info(*it)).num_redelivered for it in queues])

    await until(both_have_come_again)
    assert [it.status for it in await client.runs()] == ["waiting"]

    class Teleported(runs.Controlled):
        TOPIC = "teleported"

        def apply(self, aggregate):
            pass

    monkeypatch.setitem(EVENTS["workflow"], "teleported", Teleported)
    monkeypatch.setattr(runs.Paused, "class_version", 2)

    await reaches(run, "cancelled")
    await rig.bare.drained()


async def test_a_relayed_command_that_only_a_newer_release_knows_stays_in_its_queue(rig):
    await rig.serve(listener)
    reply_to = {"kind": "workflow", "name": "listener", "id": "parent", "ref": "x"}

    await rig.bare.post("workflow.listener.start", {"id": "r", "reply_to": reply_to, "tenant": "t"}, "_notifier")
    await rig.bare.post("workflow.listener.teleport", {"id": "r"}, "_notifier")

    async def both_have_come_again():
        return (await rig.bare.js.consumer_info(rig.bare.stream("CMD"), "workflow_listener")).num_redelivered == 2

    await until(both_have_come_again)
    assert not await rig.bare.commits()


async def test_a_turn_that_needs_a_ledger_entry_of_a_newer_release_is_handed_on_and_not_blamed(rig):
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay"), "Done."]))
    clerk.action(name="pay", once_per=lambda _: 1)(lambda: "paid")
    client = await rig.serve(app=App(agents=[clerk]), services=["agent"])
    await client.conversation(clerk).run_turn("Pay")
    await append(rig, (await rig.bare.commits("ledger.>"))[0]["aggregate"], {"type": "refunded"})

    turn = await client.conversation(clerk, "c").run_turn("Pay", "submit")

    await rig.bare.sees("agent.clerk.c", "handed_back", 6)
    assert (await turn.status()).status == "running" and not await rig.bare.events(type="taken_over")


async def test_a_fault_in_applying_an_event_is_not_called_corruption_and_loses_nothing(simulation, monkeypatch, caplog):
    @workflow
    async def flow(step: Step) -> str:
        return await step.wait_for_signal("go")

    sim = simulation(App(workflows=[flow]))
    run = await sim.client().start(flow)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "on_signalled", lambda *_: 1 / 0)
        with pytest.raises(PerdureError) as caught:
            await run.signal("go", "gone")

    assert caught.value.code == "unavailable"
    assert "this is a bug in Perdure" in caplog.text and "ZeroDivisionError" in caplog.text
    assert "corrupt" not in caplog.text
    assert await run.result() == "gone"

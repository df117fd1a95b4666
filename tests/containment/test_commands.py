"""A command that kills its process, and a flood of commands for one aggregate."""

import asyncio
import json
import re
import tracemalloc
from dataclasses import replace

import pytest
from pydantic import TypeAdapter, ValidationError

from perdure import App, Step, workflow
from perdure.testing import Simulation
from perdure_shared import limits
from perdure_shared.engine import lines
from perdure_shared.engine.command_loop import Commands
from perdure_shared.store.aggregate import refusal_id
from perdure_shared.values.json import explain
from perdure_shared.wire.commands import Submit
from rig.processes import perdure
from rig.services import Tampered
from rig.waiting import Gate, reaches, refused, until
from simulation.neighbours import Neighbours, kill_this_process


async def test_a_command_that_keeps_killing_its_process_is_refused_and_its_neighbours_live(cluster):
    cluster.hold("x")
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    neighbour = await cluster.client.start("neighbour", "x")
    await cluster.reached("x")

    async with cluster.supervising("workflow"):
        receipts = await asyncio.gather(
            *(
                cluster.bare.command("workflow.order.start", {"id": kind, "input": {"kind": kind}})
                for kind in ("before", "deadly", "after")
            )
        )
        cluster.release()
        assert await neighbour.result() == "x"

    assert [it.get("error", {}).get("code") for it in receipts] == [None, "crash_loop", None]
    assert cluster.effects()["validating deadly"] == 4
    await cluster.bare.drained()
    assert "workflow.order.start, keeps killing its process" in (await cluster.doctor())["incident"]["message"]


async def test_a_client_that_asks_after_a_killer_causes_no_more_deaths():
    neighbours = Neighbours(None)
    async with Simulation(App(workflows=neighbours.parts()[1])) as sim:
        await refused(sim.client().start("sorting", {"is_bomb": True}), "crash_loop")

        await sim.advance("10 min")
        assert neighbours.deaths == 4


async def test_a_probe_that_dies_after_its_command_has_left_the_queue_does_not_silence_the_next(monkeypatch):
    send_receipt, execute, deaths = Commands._send_receipt, Commands._execute_afresh, []

    async def only_to_probes(self, incoming, receipt):
        if incoming.is_probe:
            await send_receipt(self, incoming, receipt)

    async def dying_once(self, incoming, *rest):
        if incoming.is_probe and not deaths:
            deaths.append(incoming.envelope.verb)
            kill_this_process()
            await asyncio.sleep(0)
        return await execute(self, incoming, *rest)

    async with Simulation(App(workflows=[listener])) as sim:
        run = await sim.client().start(listener)
        await run.signal("other", idempotency_key="k")
        monkeypatch.setattr(Commands, "_send_receipt", only_to_probes)
        monkeypatch.setattr(Commands, "_execute_afresh", dying_once)

        await run.signal("other", idempotency_key="k")  # the log keeps no receipt for a duplicate

    assert deaths == ["signal"]


async def test_a_copy_that_this_very_process_still_has_in_hand_is_no_strike(monkeypatch):
    real, copies = Commands._process, []

    async def slowly(self, incoming):
        if not incoming.is_probe:
            copies.append(incoming.delivery.count)
            incoming.delivery.let_go()  # so it comes again, as when heartbeats are lost
            await asyncio.sleep(100)
        return await real(self, incoming)

    monkeypatch.setattr(Commands, "_process", slowly)
    async with Simulation(App(workflows=[listener])) as sim:
        sim._server.store("perdure.cmd.local.workflow.listener.start", b'{"id":"r"}', {})
        await sim.advance(60)

        assert len(copies) >= 3
        assert set(re.findall(r'"strikes":(\d+)', sim.trace)) == {"1"}


@pytest.mark.parametrize("copies", [2, 5])
async def test_a_killer_that_is_queued_several_times_kills_no_more_often(copies):
    neighbours = Neighbours(None)
    body = b'{"request_id":"same","input":{"is_bomb":true}}'
    async with Simulation(App(workflows=neighbours.parts()[1])) as sim:
        for _ in range(copies):
            sim._server.store("perdure.cmd.local.workflow.sorting.start", body, {})
        await sim.advance("10 min")

        assert neighbours.deaths == 4


@pytest.mark.parametrize("verb", ["resolve", "signal"])
async def test_a_killer_that_cannot_be_refused_is_kept_and_tried_ever_less_often(monkeypatch, verb):
    """Nobody would hear that an answer was refused. The signal kills even on the way to its refusal."""
    deaths, real = [], Commands._process

    async def process(self, incoming):
        if incoming.envelope.verb == verb and not incoming.is_probe and deaths[-1:] != ["mended"]:
            deaths.append(verb)
            kill_this_process()
            await asyncio.sleep(0)
        return await real(self, incoming)

    @workflow
    async def child(step: Step) -> int:
        return 7

    @workflow
    async def parent(step: Step) -> int:
        return await (step.child("ask", child) if verb == "resolve" else step.wait_for_signal("go"))

    monkeypatch.setattr(Commands, "_process", process)
    async with Simulation(App(workflows=[parent, child])) as sim:
        run = await sim.client().start(parent, id="r")
        if verb == "signal":
            sim._server.store("perdure.cmd.local.workflow.parent.signal", b'{"id":"r","name":"go"}', {})
        await sim.advance("30 min")
        at_first = len(deaths)
        await sim.advance("6 h")
        assert (at_first, len(deaths)) == ((4, 6) if verb == "resolve" else (5, 7))

        deaths.append("mended")
        await sim.advance("2 h")
        assert (await run.status()).status == ("completed" if verb == "resolve" else "waiting")
        await sim.check()


@workflow
async def listener(step: Step) -> None:
    await step.wait_for_signal("never")


async def hot_and_cold(rig, **settings):
    """Commits to the hot run wait at the gate."""
    gate, is_shut = Gate(), False

    async def append(real, subject, *rest):
        if is_shut and subject.endswith(".hot"):
            await gate.wait()
        return await real(subject, *rest)

    await rig.serve(listener, services=[], **settings)
    await rig.start("workflow", lambda it: replace(it, log=Tampered(it.log, append=append)))
    hot, cold = [await rig.client.start(listener, id=id) for id in ("hot", "cold")]
    await reaches(hot, "waiting")
    is_shut = True
    return gate, cold


async def flood(rig, count, padding=""):
    for number in range(count):
        await rig.bare.post("workflow.listener.signal", {"id": "hot", "name": "x", "payload": [number, padding]})


async def test_a_flood_for_one_run_holds_up_no_other_and_keeps_its_order(rig):
    gate, cold = await hot_and_cold(rig)
    await flood(rig, limits.COMMANDS_IN_FLIGHT + 50)

    await cold.cancel()

    gate.open()
    await rig.bare.drained()
    signals = await rig.bare.events("workflow.listener.hot", "signalled")
    assert [it["payload"][0] for it in signals] == list(range(limits.COMMANDS_IN_FLIGHT + 50))


@pytest.mark.parametrize("by", ["count", "bytes"])
async def test_what_overflows_its_line_stays_queued_and_is_carried_out_once(rig, monkeypatch, by):
    monkeypatch.setattr(limits, "COMMANDS_IN_FLIGHT", 16)
    monkeypatch.setattr(limits, "COMMAND_BYTES_IN_FLIGHT", 20_000)
    monkeypatch.setattr(*((limits, "COMMANDS_IN_LINE", 5) if by == "count" else (lines, "_BYTES", 6_000)))
    gate, cold = await hot_and_cold(rig, lease=1)
    await flood(rig, 25, "x" * 1_000)

    await cold.cancel()

    gate.open()
    await rig.bare.drained()
    signals = await rig.bare.events("workflow.listener.hot", "signalled")
    assert sorted(it["payload"][0] for it in signals) == list(range(25))

    async def has_no_marks():
        return (await rig.bare.js.stream_info(rig.bare.stream("ASIDE"))).state.messages == 0

    await until(has_no_marks)  # which would crowd out the reports


async def test_a_service_that_stops_with_a_marked_command_in_hand_leaves_no_strike(rig):
    gate = Gate()

    async def scopes(name):
        await gate.wait()

    async def strikes():
        mark = await rig.bare.js.get_last_msg(rig.bare.stream("ASIDE"), f"{rig.namespace}.aside.>")
        return json.loads(mark.data)["strikes"]

    await rig.serve(app=App(workflows=[listener], scopes=scopes), services=["workflow"], lease=1)
    await rig.bare.post("workflow.listener.start", {"id": "r"})
    await gate.reached(1)
    await rig.stop()
    await rig.start("workflow", lease=1)
    await gate.reached(2)
    assert await strikes() == 1

    await rig.stop()

    assert await strikes() == 0


@pytest.mark.parametrize(
    ("message", "count"), [({}, 100_000), ({"role": "user", "content": [1] * 100_000}, 1)], ids=["messages", "blocks"]
)
def test_validating_a_command_stops_at_the_first_of_very_many_faults(message, count):
    with pytest.raises(ValidationError) as caught:
        Submit.model_validate({"conversation": "c", "messages": [message] * count})

    assert caught.value.error_count() == 2


def test_very_many_faults_are_explained_without_an_object_for_each():
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(list[int]).validate_python(["x"] * 50_000)

    tracemalloc.start()
    try:
        explanation = explain(caught.value, "input")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert explanation.startswith("input.0: Input should be a valid integer") and explanation.count("; ") == 9
    assert peak < 50_000 * 200


async def test_a_service_takes_no_more_commands_than_it_has_room_for(rig, monkeypatch):
    monkeypatch.setattr(limits, "COMMAND_BYTES_IN_FLIGHT", 10_000_000)
    gate = Gate()

    async def scopes(name):
        await gate.wait()

    await rig.serve(app=App(workflows=[listener], scopes=scopes), services=["workflow"])
    for number in range(8):
        await rig.bare.post("workflow.listener.signal", {"id": f"r{number}", "name": "x", "payload": "x" * 5_000_000})

    await gate.reached(2)
    assert (await rig.bare.js.consumer_info(rig.bare.stream("CMD"), "workflow_listener")).num_pending > 0
    gate.open()
    await gate.reached(8)


async def test_the_refusal_of_a_relayed_command_is_pruned_and_stays_refused(rig, tmp_path):
    client = await rig.serve(listener)
    body = {"request_id": "_relayed", "id": "r", "name": 7}
    key = f"workflow.listener.{refusal_id('_notifier', '_relayed')}"
    await rig.bare.post("workflow.listener.signal", body, sender="_notifier")
    await rig.bare.sees(key, "refused")
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    pruned = await perdure("audit", "prune", "--before", "0s", "--yes", "--json", env=env, cwd=tmp_path)

    assert key in json.dumps(json.loads(pruned.out)), pruned
    await rig.bare.post("workflow.listener.signal", body, sender="_notifier")
    await rig.bare.drained()
    assert await rig.bare.types(key) == ["tombstone"]
    assert (await perdure("audit", "verify", env=env)).status == 0
    await refused(client.get_run(listener, "r").status(), "not_found")

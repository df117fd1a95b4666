"""A command that is too large for one message goes in parts, which stay for as long as it does and no longer."""

import hashlib
import json
from dataclasses import replace

import pytest

from perdure import App, Step, workflow
from perdure.testing import Simulation
from perdure_shared import limits
from perdure_shared.limits import MIB
from rig.services import Tampered
from rig.waiting import refused, until

LARGE = "x" * (9 * MIB)


@workflow
async def measure(step: Step, text: str) -> int:
    return len(text)


async def parts_in(rig):
    info = await rig.bare.js.stream_info(rig.bare.stream("CMD"), subjects_filter=f"{rig.namespace}.cmd.*._upload.>")
    return sum((info.state.subjects or {}).values())


async def upload(rig, body, *, sender="ana", leaving_out=None, size=MIB):
    """As a sender in another language would, from the docs."""
    data = json.dumps(body).encode()
    checksum, starts = hashlib.sha256(data).hexdigest(), range(0, len(data), size)
    for number, start in enumerate(starts, 1):
        if number != leaving_out:
            subject = f"{rig.namespace}.cmd.{sender}._upload.workflow_measure.{checksum}"
            headers = {"Perdure-Upload-Part": f"{number}/{len(starts)}"}
            await rig.bare.js.publish(subject, data[start : start + size], headers=headers)
    return checksum


async def send(rig, checksum):
    receipts = await rig.bare.nats.subscribe(f"{rig.namespace}.reply.ana.q")
    subject = f"{rig.namespace}.cmd.ana.workflow.measure.start"
    await rig.bare.js.publish(subject, b'{"request_id": "q"}', headers={"Perdure-Upload": checksum})
    return json.loads((await receipts.next_msg(30)).data)


async def test_its_parts_are_gone_by_the_time_of_its_receipt_also_of_a_refusal(rig):
    client = await rig.serve(measure)

    run = await client.start(measure, LARGE)
    assert await parts_in(rig) == 0
    await refused(client.start("measure", [LARGE]), "invalid")

    assert await run.result() == len(LARGE) and await parts_in(rig) == 0


async def test_a_bare_sender_can_do_it_but_not_with_a_part_missing_or_with_anothers_parts(rig):
    await rig.serve(measure)
    body = {"request_id": "q", "id": "r", "input": "x" * 2 * MIB}

    refusals = [await send(rig, await upload(rig, body, **it)) for it in ({"sender": "bob"}, {"leaving_out": 2})]

    assert [it["error"]["code"] for it in refusals] == ["upload_gone"] * 2
    assert (await send(rig, await upload(rig, body)))["ok"]


async def test_it_has_a_bound_on_both_sides(rig, monkeypatch):
    client = await rig.serve(measure)
    monkeypatch.setattr(limits, "COMMAND_BYTES", MIB)

    await refused(client.start(measure, LARGE), "too_large", "the command is")
    receipt = await send(rig, await upload(rig, {"request_id": "q", "input": "x" * 2 * MIB}))

    assert receipt["error"]["code"] == "too_large" and await parts_in(rig) == 0


async def test_a_lost_receipt_is_fetched_again(rig):
    lost = []

    async def publish(real, subject, data, headers=None):
        if ".reply." in subject and not lost:
            return lost.append(data)
        await real(subject, data, headers)

    rig.app = App(workflows=[measure])
    await rig.start("workflow", lambda world: replace(world, bus=Tampered(world.bus, publish=publish)))

    run = await rig.client.start(measure, LARGE)

    assert json.loads(lost[0])["id"] == run.id
    assert await run.result() == len(LARGE) and await parts_in(rig) == 0


async def test_parts_without_a_command_are_removed_and_those_of_a_queued_one_are_not(rig, monkeypatch):
    monkeypatch.setattr(limits, "LEFTOVER_SECONDS", 2)
    await rig.world()
    checksum = await upload(rig, {"request_id": "q", "id": "r", "input": "x" * MIB})
    subject = f"{rig.namespace}.cmd.ana.workflow.measure.start"
    await rig.bare.js.publish(subject, b"{}", headers={"Perdure-Upload": checksum})
    await upload(rig, {"input": "never sent"}, sender="bob")
    client = await rig.serve(measure, services=["notifier"])

    async def only_the_queued_ones_are_left():
        return await parts_in(rig) == 2

    await until(only_the_queued_ones_are_left)
    await rig.start("workflow")

    assert await until(client.get_run(measure, "r").result) == MIB


@pytest.mark.parametrize("seed", range(8))
async def test_under_faults_each_is_carried_out_once(seed, monkeypatch):
    monkeypatch.setattr("perdure.simulation.ports.MemoryBus.max_bytes", 100_000)
    async with Simulation(App(workflows=[measure]), seed=seed, replicas=2, faults=True) as sim:

        async def send_many():
            runs = [await sim.client("ana").start(measure, "x" * (250_000 + n)) for n in range(6)]
            return [await run.result() for run in runs]

        assert await sim.run(send_many()) == [250_000 + n for n in range(6)]
        await sim.heal()
        await sim.check()
        assert len(await sim.client("ana").runs()) == 6

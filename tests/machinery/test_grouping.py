"""Writes that wait for the disk go together, and each still gets its own true answer."""

import asyncio
import json
import random
import uuid
from collections import Counter

import pytest

from perdure import Client
from perdure_shared.errors import Refusal, StoreFull, Unavailable
from perdure_shared.jetstream import streams
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.grouping import _ALONE_AT_ONCE
from perdure_shared.limits import MIB
from perdure_shared.settings import Settings
from rig.processes import needs_batches
from rig.services import Rig
from rig.waiting import until

pytestmark = needs_batches


def batches(records):
    return Counter(name for it in records if (name := (it.headers or {}).get("Nats-Batch-Id")))


async def append_to_each(world, names, after=0):
    appends = (world.log.append(world.subjects.log(f"w.w.{it}"), after, f"{it}".encode(), {}) for it in names)
    return await asyncio.gather(*appends, return_exceptions=True)


async def assert_each_is_where_it_was_told(rig, names, sequences):
    stored = {it.data.decode(): it.seq for it in await rig.bare.records()}
    assert [stored[f"{it}"] for it in names] == sequences


async def test_many_commits_go_in_one_batch_and_each_is_told_its_own_sequence(rig):
    sequences = await append_to_each(await rig.world(), range(100))

    await assert_each_is_where_it_was_told(rig, range(100), sequences)
    assert list(batches(await rig.bare.records()).values()) == [100 - _ALONE_AT_ONCE]


@pytest.mark.parametrize(("stream", "subject"), [("WORK", "work.workflow.w"), ("TIMERS", "timer.1")])
async def test_work_and_timers_go_in_batches_too(rig, stream, subject):
    world = await rig.world()

    await asyncio.gather(*(world.bus.store(f"{rig.namespace}.{subject}", b"") for _ in range(100)))

    records = await rig.bare.records(stream=stream, prefix=subject.partition(".")[0])
    assert len(records) == 100 and list(batches(records).values()) == [100 - _ALONE_AT_ONCE]


async def test_of_new_streams_only_the_chunks_are_unsynced(rig):
    await rig.world()
    async with Admin.connect(Settings(**rig.settings)) as admin:
        infos = [await streams.info_of(admin.connection, it) for it in streams.stream_names(admin.world.subjects)]

    unsynced = [it["config"]["name"] for it in infos if it["config"].get("persist_mode") == "async"]
    assert unsynced == [rig.bare.stream("CHUNKS")]


async def test_a_lone_commit_is_sent_before_anything_else_can_run(rig, monkeypatch):
    world, real, order = await rig.world(), Connection.send, []
    await append_to_each(world, range(100))
    await until(lambda: world.log._grouping._sender is None)
    monkeypatch.setattr(Connection, "send", lambda *args: order.append("sent") or real(*args))

    asyncio.get_running_loop().call_soon(order.append, "next turn")
    await world.log.append(world.subjects.log("w.w.lone"), 0, b"", {})

    assert order == ["sent", "next turn"]


async def test_conflicts_fail_alone_and_their_neighbours_still_go_together(rig):
    world, taken = await rig.world(), [10, 50, 99]
    for name in taken:
        await rig.bare.js.publish(world.subjects.log(f"w.w.{name}"), b"theirs")

    sequences = await append_to_each(world, range(100))

    assert [name for name, sequence in enumerate(sequences) if sequence is None] == taken
    await assert_each_is_where_it_was_told(
        rig, [it for it in range(100) if it not in taken], [*filter(None, sequences)]
    )
    assert list(batches(await rig.bare.records()).values()) == [97 - _ALONE_AT_ONCE]


async def test_replicas_that_race_in_batches_lose_and_repeat_nothing(rig):
    worlds, chance = [await rig.world() for _ in range(3)], random.Random(1)

    async def add_five(world, writer):
        for number in range(5):
            subject = world.subjects.log(f"w.w.{chance.randrange(150)}")
            while True:
                after = tail.sequence if (tail := await world.log.last(subject)) else 0
                data = json.dumps([writer, number, after]).encode()
                if (sequence := await world.log.append(subject, after, data, {})) is not None:
                    told[sequence] = data
                    break

    told = {}
    await asyncio.gather(*(add_five(worlds[writer % 3], writer) for writer in range(120)))

    records, last = await rig.bare.records(), {}
    assert {it.seq: it.data for it in records} == told and len(told) == 600
    for record in records:
        assert json.loads(record.data)[2] == last.get(record.subject, 0)
        last[record.subject] = record.seq
    assert batches(records)


@pytest.mark.parametrize("was_stored", [True, False])
async def test_a_batch_with_no_answer_is_stored_once(rig, monkeypatch, was_stored):
    world, real, lost = await rig.world(), Connection.call, []

    async def call(self, subject, data, headers=None):
        if lost or "Nats-Batch-Commit" not in (headers or {}):
            return await real(self, subject, data, headers)
        lost.append(await real(self, subject, data, headers) if was_stored else None)
        raise Unavailable("no answer")

    monkeypatch.setattr(Connection, "call", call)
    sequences = await append_to_each(world, range(300))

    assert lost and len(await rig.bare.records()) == 300
    await assert_each_is_where_it_was_told(rig, range(300), sequences)


async def test_a_write_that_is_too_large_or_is_given_up_takes_no_neighbour_with_it(rig):
    world = await rig.world()
    subject = world.subjects.command("ana", "workflow", "w", "start")
    bodies = [b"x" * {20: 9 * MIB, 40: MIB}.get(number, number + 1) for number in range(60)]
    stores = [asyncio.create_task(world.bus.store(subject, body)) for body in bodies]
    await asyncio.sleep(0)
    stores[30].cancel()

    outcomes = await asyncio.gather(*stores, return_exceptions=True)

    assert {at: type(it) for at, it in enumerate(outcomes) if it} == {20: Refusal, 30: asyncio.CancelledError}
    records = await rig.bare.records(stream="CMD", prefix="cmd")
    assert [it.data for it in records] == [it for at, it in enumerate(bodies) if at not in (20, 30)]
    assert batches(records)


async def test_a_copy_of_a_command_is_dropped_and_the_rest_keep_their_order(rig):
    world = await rig.world()
    subject = world.subjects.command("ana", "workflow", "w", "start")

    await asyncio.gather(*(world.bus.store(subject, b"%d" % it, {"Nats-Msg-Id": f"{it}"}) for it in [*range(50), 7]))

    assert [int(it.data) for it in await rig.bare.records(stream="CMD", prefix="cmd")] == list(range(50))


async def test_a_stream_that_has_room_for_some_takes_those_and_refuses_the_rest(rig):
    world = await rig.world()
    await rig.bare.configure("LOG", max_msgs=20)

    outcomes = await append_to_each(world, range(50))

    assert outcomes[:20] == list(range(1, 21)) and {type(it) for it in outcomes[20:]} == {StoreFull}


async def test_a_stream_that_takes_no_batches_gets_them_one_by_one(rig):
    world = await rig.world()
    await rig.bare.configure("LOG", allow_atomic=False)

    assert await append_to_each(world, range(100)) == list(range(1, 101))
    assert not batches(await rig.bare.records())


@pytest.mark.parametrize("passes_for_new", [False, True])
async def test_so_does_an_old_server_even_behind_a_new_one(oldest_nats_url, monkeypatch, passes_for_new):
    async with Rig(oldest_nats_url, f"t{uuid.uuid4().hex[:10]}") as rig:
        world = await rig.world()
        monkeypatch.setattr(Connection, "merges_syncs", passes_for_new)
        await rig.bare.js.publish(world.subjects.log("w.w.50"), b"theirs")

        sequences = await append_to_each(world, range(100))

        assert sequences.pop(50) is None
        await assert_each_is_where_it_was_told(rig, [*range(50), *range(51, 100)], sequences)


async def test_a_full_store_is_no_refusal_after_a_batch_that_got_no_answer(rig, monkeypatch):
    """NATS is silent if it fills up within a batch, and stores the rest of it when it is restarted."""
    await rig.world()
    answers = [Unavailable("no answer within 5 s"), StoreFull("full"), StoreFull("full")]

    async def call(*_):
        raise answers.pop(0)

    async with Client(rig.url, namespace=rig.namespace) as client:
        monkeypatch.setattr(Connection, "call", call)
        errors = [*await asyncio.gather(client.start("w"), return_exceptions=True)]
        errors += await asyncio.gather(client.start("w"), return_exceptions=True)

    assert [(type(it), "may run" in it.message) for it in errors] == [(Unavailable, True), (StoreFull, False)]

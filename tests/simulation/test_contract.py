"""One contract for the ports, on the current and the oldest JetStream and in memory, to keep the simulation honest."""

import asyncio
import contextvars
import functools
import logging
import math
import uuid
from datetime import UTC, datetime

import pytest

from perdure.simulation.bridge import Bridge
from perdure.simulation.faults import Faults
from perdure.simulation.loop import VirtualLoop
from perdure.simulation.ports import world_of
from perdure.simulation.process import Process
from perdure.simulation.server import Server
from perdure_shared.errors import NoResponders, Refusal, Unavailable
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.ports import Queue
from perdure_shared.settings import Settings
from perdure_shared.wire.subjects import Subjects
from rig.services import Rig

LEASE = 1


@pytest.fixture(params=["nats_url", "oldest_nats_url", None], ids=["jetstream", "oldest jetstream", "memory"])
def server_url(request, caplog):
    yield request.param and request.getfixturevalue(request.param)
    assert not [it for it in caplog.get_records("call") if it.levelno >= logging.ERROR and it.exc_info]


def contract(check):
    async def test(server_url):
        if server_url is not None:
            async with Rig(server_url, f"t{uuid.uuid4().hex[:10]}") as rig:
                return await check(await rig.world(lease=LEASE), await rig.world(lease=LEASE))
        loop = VirtualLoop()
        server, faults = Server(loop, Subjects("perdure"), LEASE), Faults(loop, 0, active=False)
        epoch = datetime.now(UTC)
        worlds = [world_of(Process(it, server, faults, epoch), Settings(lease=LEASE)) for it in "ab"]
        await Bridge(loop, lambda: asyncio.sleep(0, [])).call(check(*worlds), contextvars.Context())

    return test


async def queue_with(world, *bodies, **options):
    queue = Queue(world.subjects.stream("WORK"), "q", world.subjects.work("agent", "a"), **options)
    for body in bodies:
        await world.bus.store(queue.subject, body)
    await world.bus.declare(queue)
    return queue


async def take(world, queue, count=1, within=30):
    """As many as come in time."""
    taken = []
    try:
        async with asyncio.timeout(within):
            while len(taken) < count:
                await world.bus.pull(queue, count - len(taken), taken.append)
    except TimeoutError:
        pass
    return taken


async def take_again(world, queue, first):
    """Its second delivery, once its lease has run out. For how 2.9 may number that, see `Delivery.count`."""
    (again,) = await take(world, queue)
    if isinstance(world.bus, NatsBus) and world.bus._connection.nats.connected_server_version.minor == 9:
        if again.count == 1 and again.id == first.id:
            (again,) = await take(world, queue)
        assert again.count >= 2
    else:
        assert again.count == 2
    assert (again.data, again.id, again.stored_at) == (first.data, first.id, first.stored_at)


@contract
async def test_an_append_needs_its_subjects_last_sequence_and_one_racer_wins(one, other):
    a, b = one.subjects.log("agent.x.a"), one.subjects.log("agent.x.b")
    assert (await one.log.last(a), await one.log.end()) == (None, 0)
    assert [await one.log.append(it, 0, b"1", {"H": "v"}) for it in (a, b)] == [1, 2]

    raced = await asyncio.gather(*(world.log.append(a, 1, b"%d" % n, {}) for n, world in enumerate([one, other] * 3)))

    assert [it for it in raced if it] == [3]
    assert await one.log.append(b, 0, b"other", {}) is None
    assert await one.log.append(b, 0, b"1", {}) == 2  # the same bytes: our own, whose answer was lost
    last = await other.log.last(b)
    assert (last.sequence, last.data, last.headers["H"], await other.log.end()) == (2, b"1", "v", 3)


@contract
async def test_a_read_gives_a_range_in_order_however_many_are_expected(one, other):
    subjects, last = [one.subjects.log(f"{kind}.x.a") for kind in ("agent", "workflow")], [0, 0]
    for number in range(40):
        last[number % 2] = await one.log.append(subjects[number % 2], last[number % 2], b"%d" % number, {})

    for expected in (0, 1000):
        read = functools.partial(other.log.read, expected=expected)
        assert [it.sequence async for it in read(subjects[0], 3, 9)] == [5, 7, 9]
        assert [it.sequence async for it in read(one.subjects.log(">"), 37, 40)] == [38, 39, 40]
        assert [it.sequence async for it in read(one.subjects.log("workflow.>"), 0, 5)] == [2, 4]


@contract
async def test_a_purge_takes_one_subject_and_leaves_the_others(one, other):
    gone, kept = one.subjects.aside("a.gone"), one.subjects.aside("a.kept")
    for subject in (gone, kept):
        await one.bus.store(subject, b"mark")

    for _ in range(2):
        await one.aside.purge(gone)

    assert await other.aside.last(gone) is None and (await other.aside.last(kept)).data == b"mark"


@contract
async def test_payloads_are_written_once(one, other):
    await one.payloads.put("a/b", b"x" * 600_000)
    await one.payloads.put("a/b", b"y")

    assert (await other.payloads.get("a/b"), await other.payloads.get("a/c")) == (b"x" * 600_000, None)


@contract
async def test_what_is_not_acknowledged_comes_again_with_the_same_id(one, other):
    queue = await queue_with(one, b"kept", b"done")
    began = one.clock.monotonic()
    kept, done = await take(one, queue, 2)
    await done.ack()

    await take_again(other, queue, kept)

    assert kept.data == b"kept"
    assert other.clock.monotonic() - began >= LEASE and done.id != kept.id


@contract
async def test_an_earlier_deliverys_ack_ends_the_current_one(one, other):
    queue = await queue_with(one, b"x")
    (first,) = await take(one, queue)
    await first.nak()
    assert [it.count for it in await take(other, queue)] == [2]

    await first.ack()

    assert await take(other, queue, within=1.5 * LEASE) == []


@contract
async def test_heartbeats_keep_a_lease_until_they_are_let_go(one, other):
    queue = await queue_with(one, b"x")
    (held,) = await take(one, queue)
    held.keep_alive(math.inf)
    assert await take(other, queue, within=2 * LEASE) == []

    held.let_go()

    await take_again(other, queue, held)


@contract
async def test_a_delivery_lapses_for_good_after_a_lease_without_a_heartbeat(one, other):
    queue = await queue_with(one, b"kept", b"neglected")
    kept, neglected = await take(one, queue, 2)
    kept.keep_alive(math.inf)
    await take_again(other, queue, neglected)

    neglected.keep_alive(math.inf)
    await asyncio.sleep(LEASE / 2)

    assert (kept.has_lapsed, neglected.has_lapsed) == (False, True)


@contract
async def test_a_delayed_nak_outlasts_the_lease_and_holds_its_place_among_the_unacknowledged(one, other):
    queue = await queue_with(one, b"first", b"second", max_unacknowledged=1)
    (first,) = await take(one, queue)
    began = one.clock.monotonic()

    await first.nak(2.5 * LEASE)

    (again,) = await take(one, queue)
    assert again.data == b"first" and one.clock.monotonic() - began > 1.4 * LEASE
    await again.ack()
    assert [it.data for it in await take(one, queue)] == [b"second"]


@contract
async def test_storing_needs_a_stream_and_room_and_an_id_stores_once(one, other):
    queue = await queue_with(one)
    for body in (b"1", b"2"):
        await one.bus.store(queue.subject, body, {"Nats-Msg-Id": "same"})
    await one.bus.store(queue.subject, b"3")

    assert await one.bus.depths(queue.stream) == {queue.subject: 2}
    assert [it.data for it in await take(one, queue, 2)] == [b"1", b"3"]
    with pytest.raises(Unavailable):
        await one.bus.store("elsewhere.x", b"")
    with pytest.raises(Refusal, match="NATS allows"):
        await one.bus.store(queue.subject, b"x" * (one.bus.max_bytes + 9000))


@contract
async def test_requests_wildcards_and_no_echo(one, other):
    subject, heard = one.subjects.changed("agent", "a"), []
    with pytest.raises(NoResponders):
        await one.bus.request(subject, b"", 5)
    await one.bus.subscribe(subject, heard.append)
    inbox = asyncio.Queue()
    await other.bus.subscribe(one.subjects.changed("*", "*"), inbox.put_nowait)
    await other.log.end()

    asking = asyncio.create_task(one.bus.request(subject, b"ping", 30))
    message = await inbox.get()
    for number, part in enumerate((b"po", b"ng"), 1):
        await other.bus.publish(message.reply, part, {"Perdure-Part": f"{number}/2"})

    assert (message.data, await asking, heard) == (b"ping", b"pong", [])
    with pytest.raises(Unavailable, match="no answer"):
        await one.bus.request(subject, b"", 0.05)

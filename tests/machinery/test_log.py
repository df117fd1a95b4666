"""The log: conditional appends, the hash chain, large payloads, strays and corruption."""

import asyncio
import hashlib
import json
from dataclasses import replace

import pytest

from perdure import RunFailed, Step, workflow
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.connection import Connection
from perdure_shared.limits import MIB
from rig.services import Tampered
from rig.waiting import reaches, refused


@workflow
async def relay(step: Step) -> object:
    return await step.wait_for_signal("go")


@workflow
async def bulky(step: Step, size: int) -> str:
    return await step.do("make", lambda: "x" * size)


async def waiting_run(rig, id="r"):
    run = await rig.client.start(relay, id=id)
    await reaches(run, "waiting")
    return run


async def test_commits_are_plain_json_chained_by_sha256(rig):
    await rig.serve(relay)
    run = await waiting_run(rig)
    await run.signal("go", 1)
    await run.result()

    previous = None
    for version, record in enumerate(await rig.bare.records("workflow.relay.r"), 1):
        commit = json.loads(record.data)
        assert commit.keys() == {"format", "id", "aggregate", "version", "at", "by", "cause", "prev", "events"}
        assert (commit["format"], commit["version"], commit["prev"]) == (1, version, previous)
        previous = hashlib.sha256(record.data).hexdigest()
    assert (await rig.bare.commits())[0]["by"] == {"sender": "ana", "principal": "ana"}


async def test_of_many_racing_appends_one_wins(rig):
    world = await rig.world()
    subject = world.subjects.log("workflow.w.r")

    outcomes = await asyncio.gather(*(world.log.append(subject, 0, b"%d" % n, {}) for n in range(30)))

    assert [outcome for outcome in outcomes if outcome] == [1]
    assert (await world.log.last(subject)).data == b"%d" % outcomes.index(1)


async def test_a_long_read_goes_on_when_its_consumer_is_gone(rig):
    world = await rig.world()
    subject = world.subjects.log("workflow.w.r")
    for sequence in range(60):
        await world.log.append(subject, sequence, bytes(MIB // 8), {})
    records = world.log.read(subject, 0, 60, 60)
    assert (await anext(records)).sequence == 1

    (consumer,) = await rig.bare.js.consumers_info(rig.bare.stream("LOG"))
    await rig.bare.js.delete_consumer(consumer.stream_name, consumer.name)

    assert [record.sequence async for record in records] == list(range(2, 61))


async def test_an_append_whose_acknowledgement_is_lost_is_found_and_not_repeated(rig, monkeypatch):
    world, real = await rig.world(), Connection.call
    subject = world.subjects.log("workflow.w.r")

    async def forgetful(self, to, data, headers=None):
        answer = await real(self, to, data, headers)
        if to == subject:
            raise Unavailable("no answer")
        return answer

    monkeypatch.setattr(Connection, "call", forgetful)

    assert await world.log.append(subject, 0, b"mine", {}) == 1
    assert await world.log.append(subject, 0, b"another's", {}) is None
    assert await rig.bare.depth("LOG") == 1


async def test_a_message_too_large_with_its_headers_is_refused_and_the_connection_stays(rig):
    world = await rig.world()
    subject = world.subjects.work("workflow", "w")

    await refused(world.bus.store(subject, b"x" * (8 * MIB - 5), {"A": "b" * 20}), "too_large")
    await refused(world.bus.store(subject + "x" * 5000, b""), "too_large")

    await world.bus.store(subject, b"x" * world.bus.max_bytes)
    assert await rig.bare.depth("WORK") == 1


async def test_a_long_history_loads_in_a_new_process(rig):
    await rig.serve(relay)
    run = await waiting_run(rig)
    for n in range(60):
        await run.signal("other", n)

    await rig.deploy(relay)
    await run.signal("go", "done")

    assert await run.result() == "done"


async def test_a_large_result_goes_to_the_object_store_under_its_run_and_hash(rig):
    client = await rig.serve(bulky)
    run = await client.start(bulky, 20 * MIB, id="r")
    await reaches(run, "completed")
    await rig.deploy(bulky)

    assert await run.result() == "x" * 20 * MIB
    stored = (await rig.bare.events("workflow.bulky.r", "step_completed"))[0]["stored"]
    bucket = await rig.bare.js.object_store(rig.bare.stream("PAYLOADS"))
    data = (await bucket.get(f"workflow.bulky.r/{stored['sha256']}")).data
    assert (hashlib.sha256(data).hexdigest(), len(data)) == (stored["sha256"], stored["size"])
    assert (await rig.bare.query("workflow.bulky.status", {"id": "r"}))["error"]["code"] == "too_large"


async def test_a_result_past_the_limit_fails_once_by_name_and_size_while_others_finish(rig):
    client = await rig.serve(bulky)
    huge = await client.start(bulky, 40 * MIB)
    others = [await client.start(bulky, n) for n in range(20)]

    with pytest.raises(RunFailed, match=r"step 'make' is 41,943,042 bytes") as caught:
        await huge.result()

    assert (caught.value.code, (await huge.status()).steps[0].attempts) == ("too_large", 1)
    assert [await run.result() for run in others] == ["x" * n for n in range(20)]


async def test_a_stray_on_a_log_subject_is_stepped_over(rig):
    await rig.serve(relay)
    run = await waiting_run(rig)
    await rig.bare.nats.publish(
        f"{rig.namespace}.cmd.eve.workflow.relay.nonsense", b"{}", reply=f"{rig.namespace}.log.workflow.relay.r"
    )
    await rig.bare.drained()
    assert not (await rig.bare.records("workflow.relay.r"))[-1].headers

    await run.signal("go", 1)
    assert await run.result() == 1
    await rig.deploy(relay)
    assert await run.result() == 1


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda data: data.replace(b'"owner":"ana"', b'"owner":"eve"'), "hash chain breaks"),
        (lambda data: data[:40], "not a commit"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "format 2"),
        (lambda data: data.replace(b'"type":"started"', b'"type":"os:system"'), "unknown to this version"),
        (lambda data: None, "comes where 1 should"),
    ],
)
async def test_an_edited_history_is_set_aside_and_holds_nothing_else_up(rig, edit, reason):
    await rig.serve(relay)
    run = await waiting_run(rig)
    await rig.stop()
    first, *rest = await rig.bare.records("workflow.relay.r")
    await rig.bare.js.purge_stream(rig.bare.stream("LOG"))
    for record, data in [(first, edit(first.data)), *((record, record.data) for record in rest)]:
        if data:
            headers = {name: value for name, value in record.headers.items() if name.startswith("Perdure")}
            await rig.bare.js.publish(record.subject, data, headers=headers)
    await rig.serve(relay)

    await refused(run.status(), "corrupt", reason)
    await refused(run.signal("go"), "corrupt", reason)

    (report,) = await rig.bare.records(stream="ASIDE", prefix="aside")
    assert json.loads(report.data)["aggregate"] == "workflow.relay.r"
    healthy = await waiting_run(rig, "other")
    await healthy.signal("go", 2)
    assert await healthy.result() == 2


async def test_a_missing_payload_is_corruption(rig):
    client = await rig.serve(bulky)
    run = await client.start(bulky, MIB)
    await run.result()
    await rig.bare.drained()
    await rig.bare.js.purge_stream(f"OBJ_{rig.bare.stream('PAYLOADS')}")
    await rig.deploy(bulky)

    await refused(run.status(), "corrupt", "is missing")


async def test_refusals_and_queries_are_not_answered_from_a_stale_cache(rig):
    muted = False

    async def pull(real, *args):
        await (asyncio.sleep(0.05) if muted else real(*args))

    await rig.serve(relay, services=[], lease=1)
    await rig.start("workflow", lambda world: replace(world, bus=Tampered(world.bus, pull=pull)))
    run = await waiting_run(rig)
    await run.cancel()  # this replica now remembers a cancelled run
    muted = True
    await asyncio.sleep(0.7)  # its last pull runs out
    stop_second = await rig.start("workflow")
    await run.restart()
    await rig.bare.sees("workflow.relay.r", "idled", 2)
    await stop_second()
    muted = False

    await run.signal("go", 3)

    assert await run.result() == 3


@pytest.mark.parametrize("bound", [{"cache_size": 3}, {"cache_bytes": 10_000}])
async def test_the_cache_is_bounded(rig, bound):
    tails = []

    async def last(real, subject):
        tails.append(subject)
        return await real(subject)

    await rig.serve(relay, services=[])
    await rig.start("workflow", lambda world: replace(world, log=Tampered(world.log, last=last)), **bound)
    runs = [await waiting_run(rig, f"r{n}") for n in range(20)]
    await rig.bare.drained()
    tails.clear()

    await runs[-1].signal("other")
    assert not tails  # appended straight from the cache
    await runs[0].signal("other")
    assert len(tails) == 1  # had to be loaded


async def test_replicas_can_race_to_provision(rig):
    await rig.serve(relay, services=[])

    await asyncio.gather(*(rig.start(service) for service in ["workflow", "notifier"] * 4))

    run = await waiting_run(rig)
    await run.signal("go", 1)
    assert await run.result() == 1


async def test_a_full_store_refuses_commands_clearly_and_all_goes_on_once_there_is_room(rig):
    await rig.serve(relay)
    run = await waiting_run(rig)
    info = await rig.bare.js.stream_info(rig.bare.stream("LOG"))
    await rig.bare.js.update_stream(info.config, max_bytes=info.state.bytes + 1)

    with pytest.raises(Unavailable, match="storage is full"):
        await run.signal("go", 1)

    await rig.bare.js.update_stream(info.config, max_bytes=-1)
    await run.signal("go", 2)
    assert await run.result() == 2

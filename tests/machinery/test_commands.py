"""Commands are quick, idempotent, and safe in any order."""

import asyncio
import json
from dataclasses import replace

from perdure import Step, workflow
from perdure_shared.client.wire import Wire
from perdure_shared.errors import Unavailable
from rig.services import Tampered
from rig.waiting import Gate, reaches, refused, until


@workflow
async def echo(step: Step, value: object) -> object:
    return value


@workflow
async def listener(step: Step) -> object:
    return await step.wait_for_signal("go")


def gated(gate):
    @workflow
    async def busy(step: Step) -> str:
        await step.do("work", gate.wait)
        return "done"

    return busy


async def test_a_repeated_request_gets_the_same_answer_and_changes_nothing(rig):
    await rig.serve(listener)
    first = await rig.bare.command("workflow.listener.start", {}, request_id="one")
    signal = {"id": first["id"], "name": "other"}
    await rig.bare.command("workflow.listener.signal", signal, request_id="two")
    await rig.deploy(listener)

    assert await rig.bare.command("workflow.listener.start", {}, request_id="one") == first
    assert (await rig.bare.command("workflow.listener.signal", signal, request_id="two"))["ok"]
    types = await rig.bare.types()
    assert (types.count("started"), types.count("signalled")) == (1, 1)
    assert (await rig.bare.commits())[0]["cause"]["request_id"] == "one"
    assert (await rig.bare.command("workflow.listener.start", {}, "max", "one"))["id"] != first["id"]


async def test_a_known_request_id_or_run_id_with_another_payload_is_a_conflict(rig):
    client = await rig.serve(echo)
    await rig.bare.command("workflow.echo.start", {"input": 1}, request_id="one")
    await client.start(echo, {"a": 1, "b": 2}, id="r")

    assert (await rig.bare.command("workflow.echo.start", {"input": 2}, request_id="one"))["error"][
        "code"
    ] == "conflict"
    assert (await client.start(echo, {"b": 2, "a": 1}, id="r")).duplicate
    await refused(client.start(echo, {"a": 2}, id="r"), "conflict")


async def test_a_redelivered_command_without_ids_makes_one_run_and_redoes_what_follows_the_append(rig):
    failures = []

    async def store(real, subject, *args):
        if ".work." in subject and len(failures) < 2:
            failures.append(subject)
            raise Unavailable("lost")
        await real(subject, *args)

    await rig.serve(echo, services=[], lease=0.5)
    await rig.start("workflow", lambda world: replace(world, bus=Tampered(world.bus, store=store)), concurrency=1)

    await rig.bare.post("workflow.echo.start", {"input": 1})

    await rig.bare.sees(">", "completed")
    await rig.bare.drained()
    assert len(failures) == 2
    assert (await rig.bare.types()).count("started") == 1


async def test_one_id_started_twice_while_a_service_boots_is_one_run(rig):
    other = await rig.client_of("ana")
    starts = asyncio.gather(rig.client.start(echo, 7, id="r"), other.start(echo, 7, id="r"))

    await rig.serve(echo, services=["workflow", "workflow"])

    runs = await starts
    assert [await run.result() for run in runs] == [7, 7]
    assert sorted(run.duplicate for run in runs) == [False, True]
    assert (await rig.bare.types()).count("started") == 1


async def test_a_command_waits_briefly_for_a_run_that_does_not_exist_yet(rig):
    client = await rig.serve(listener)
    early = asyncio.create_task(client.get_run(listener, "r").signal("go", "early"))

    async def redelivered():
        return (await rig.bare.js.consumer_info(rig.bare.stream("CMD"), "workflow_listener")).num_redelivered

    await until(redelivered)
    run = await client.start(listener, id="r")
    await early

    assert await run.result() == "early"
    await refused(client.get_run(listener, "never").signal("go"), "not_found", "never")


async def test_a_cancel_gets_through_a_saturated_service_and_work_is_fetched_only_for_free_slots(rig):
    gate = Gate()
    busy = gated(gate)
    client = await rig.serve(busy, echo, concurrency=2)
    runs = [await client.start(busy) for _ in range(6)]
    await gate.reached(2)

    await runs[-1].cancel()

    assert (await runs[-1].status()).status == "cancelled"
    assert await (await client.start(echo, "another queue")).result() == "another queue"
    queue = await rig.bare.js.consumer_info(rig.bare.stream("WORK"), "workflow_busy")
    assert (gate.arrivals, queue.num_pending) == (2, 4)
    gate.open()
    assert [await run.result() for run in runs[:-1]] == ["done"] * 5
    assert gate.arrivals == 5


async def test_a_command_that_finds_a_free_slot_is_the_lease(rig):
    gate = Gate()
    client = await rig.serve(busy := gated(gate))
    run = await client.start(busy)
    await gate.reached()

    assert (await rig.bare.depth("CMD"), await rig.bare.depth("WORK")) == (1, 0)
    gate.open()
    await run.result()
    await rig.bare.drained()


async def test_stale_twin_and_malformed_work_messages_are_dropped(rig):
    gate = Gate()
    client = await rig.serve(busy := gated(gate))
    run = await client.start(busy, id="r")
    await gate.reached()

    for body in ({"id": "r", "version": 1}, {"id": "r", "version": 9}, {"id": "none", "version": 1}, []):
        await rig.bare.js.publish(f"{rig.namespace}.work.workflow.busy", json.dumps(body).encode())

    async def dropped():
        return await rig.bare.depth("WORK") == 0

    await until(dropped)
    gate.open()
    assert (await run.result(), gate.arrivals) == ("done", 1)


async def test_a_holder_hears_promptly_of_a_cancel_that_another_replica_took(rig):
    gate = Gate()

    async def pull(real, queue, *args):
        await (asyncio.Event().wait() if queue.stream.endswith("CMD") else real(queue, *args))

    async def pull_commands(real, queue, *args):
        await (real(queue, *args) if queue.stream.endswith("CMD") else asyncio.Event().wait())

    await rig.serve(busy := gated(gate), services=[], lease=3600)
    await rig.start("workflow", lambda world: replace(world, bus=Tampered(world.bus, pull=pull)))
    await rig.start(
        "workflow", lambda world: replace(world, bus=Tampered(world.bus, pull=pull_commands)), concurrency=1
    )
    run = await rig.client.start(busy)
    await gate.reached()

    await run.cancel()

    await until(lambda: gate.interrupted)


async def test_a_signal_that_lands_as_the_holder_goes_idle_is_not_lost(rig):
    gate = Gate()

    async def append(real, subject, after, data, headers):
        if "idled" in headers["Perdure-Events"] and not gate.arrivals:
            await gate.wait()
        return await real(subject, after, data, headers)

    await rig.serve(listener, services=[])
    await rig.start("workflow", lambda world: replace(world, log=Tampered(world.log, append=append)))
    run = await rig.client.start(listener, id="r")
    await gate.reached()
    await rig.start("workflow")
    for _ in range(2):  # the replicas take turns, so one of these reaches the second
        await rig.bare.post("workflow.listener.signal", {"id": "r", "name": "go", "payload": 1})
    await rig.bare.sees(">", "signalled")

    gate.open()

    assert await run.result() == 1


async def test_a_holder_that_was_frozen_reads_the_tail_before_user_code(rig):
    gate, ran, lag = Gate(), [], 0

    @workflow
    async def once(step: Step) -> None:
        await step.do("effect", ran.append, 1)

    async def append(real, subject, after, data, headers):
        sequence = await real(subject, after, data, headers)
        if "step_started" in headers["Perdure-Events"]:
            await gate.wait()  # as if frozen before it read the acknowledgement
        return sequence

    def frozen(world):
        clock = Tampered(world.clock, monotonic=lambda real: real() + lag)
        deaf = Tampered(world.bus, subscribe=lambda real, subject, receive: real(subject, lambda message: None))
        return replace(world, log=Tampered(world.log, append=append), clock=clock, bus=deaf)

    await rig.serve(once, services=[], lease=3600)
    await rig.start("workflow", frozen)
    run = await rig.client.start(once, id="r")
    await gate.reached()
    await rig.start("workflow")

    async def cancelled_by_the_other():
        """The frozen one may take any number of them first, and holds those."""
        await rig.bare.post("workflow.once.cancel", {"id": "r"})
        return await rig.bare.events(">", "cancelled")

    await until(cancelled_by_the_other)

    lag = 1801
    gate.open()

    await rig.bare.sees(">", "idled")
    assert (await run.status()).status == "cancelled"
    assert not ran


async def test_a_service_that_idled_through_many_pulls_and_lost_its_consumer_takes_the_next_command(rig):
    client = await rig.serve(echo, lease=0.5)
    await asyncio.sleep(2)
    assert await (await client.start(echo, 1)).result() == 1

    await rig.bare.js.delete_consumer(rig.bare.stream("CMD"), "workflow_echo")
    assert await (await client.start(echo, 2)).result() == 2

    await rig.bare.js.delete_stream(rig.bare.stream("CMD"))
    assert await (await client.start(echo, 3)).result() == 3


async def test_a_waiting_run_holds_no_slot_or_message(rig):
    client = await rig.serve(listener, concurrency=1)
    runs = [await client.start(listener) for _ in range(5)]

    for run in runs:
        await reaches(run, "waiting")

    await rig.bare.drained()


async def test_a_command_that_was_refused_leaves_no_copy_to_act_later(rig):
    client = await rig.serve(listener)
    await refused(client.get_run(listener, "r").cancel(), "not_found")

    run = await client.start(listener, id="r")
    await rig.bare.drained()

    assert (await run.status()).status == "waiting"


async def test_a_lost_receipt_is_asked_for_again(rig):
    lost = []

    async def publish(real, subject, *args):
        lost.append(subject) if ".reply." in subject and not lost else await real(subject, *args)

    await rig.serve(echo, services=[])
    await rig.start("workflow", lambda world: replace(world, bus=Tampered(world.bus, publish=publish)))

    assert (await rig.client.start(echo, 1)).duplicate is False
    assert len(lost) == (await rig.bare.types()).count("started") == 1


async def test_an_absent_service_does_not_make_a_client_slow_to_notice_the_next_crash(rig):
    world, timeouts = await rig.world(), []

    async def request(real, subject, data, timeout):
        timeouts.append(timeout)
        return await real(subject, data, timeout) if len(timeouts) < 6 else b'{"ok": true}'

    wire = Wire(Tampered(world.bus, request=request), world.settings, None, world.clock, world.entropy)
    await wire.follow("workflow", "nobody", "status", {"id": "r"})

    assert timeouts == [7] * 6

"""Work is leased: under kills, freezes, blocked event loops and shutdowns."""

import asyncio
import signal

import pytest

from perdure import RunFailed
from rig.waiting import reaches, until

TWO = ["workflow", "workflow"]
A_FEW_LEASES = 5


async def test_a_long_step_is_left_alone_while_its_process_lives_and_taken_over_when_it_dies(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", TWO)
    run = await cluster.client.start("slow", "x", id="r")
    first = await cluster.reached("x")
    await asyncio.sleep(A_FEW_LEASES)
    assert cluster.effects()["x"] == 1

    await first.stop(grace=0)
    second = await cluster.reached("x", 2)
    types = await cluster.bare.types("workflow.slow.r")
    cluster.release()

    assert types[-2:] == ["taken_over", "step_started"]  # committed before anything ran
    assert await run.result() == [second.process.pid] * 2


async def test_a_frozen_holder_is_fenced_and_does_not_end_its_successors_lease(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", TWO)
    run = await cluster.client.start("slow", "x", id="r")
    frozen = await cluster.reached("x")
    frozen.send(signal.SIGSTOP)
    successor = await cluster.reached("x", 2)
    cluster.release()
    cluster.hold("after x")
    await cluster.reached("after x")

    frozen.send(signal.SIGCONT)  # its step now returns, and it tries to record that
    await asyncio.sleep(2)
    assert cluster.effects()["after x"] == 1
    assert await cluster.bare.depth("WORK") == 1
    await successor.stop(grace=0)  # had the lease been acknowledged, nothing would take over now
    cluster.release()

    assert await run.result() == [successor.process.pid, frozen.process.pid]


async def test_a_replica_that_was_frozen_with_the_work_message_in_hand_waits_for_its_next_delivery(cluster):
    js, stream = cluster.bare.js, cluster.bare.stream("WORK")
    cluster.hold("x")
    await cluster.serve("hazards", ["workflow"])
    too_large_for_a_lease = b'{"id": "r", "input": "x"}'.ljust(70_000)
    await js.publish("perdure.cmd.ana.workflow.slow.start", too_large_for_a_lease)
    await (await cluster.reached("x")).stop(grace=0)
    (message,) = await (await js.pull_subscribe_bind("workflow_slow", stream)).fetch(timeout=30)
    await message.nak(600)

    frozen = await cluster.start("workflow")
    frozen.send(signal.SIGSTOP)
    await cluster.bare.nats.publish(message.reply, b"-NAK")  # into the pull that it has open
    await asyncio.sleep(2)  # over a lease
    deliveries = (await js.consumer_info(stream, "workflow_slow")).delivered.consumer_seq
    frozen.send(signal.SIGCONT)
    await cluster.reached("x", 2)

    (takeover,) = await cluster.bare.events("workflow.slow.r", "taken_over")
    assert takeover["delivery"] > deliveries


async def test_a_step_that_blocks_the_event_loop_keeps_its_lease(cluster):
    cluster.hold("block")
    await cluster.serve("hazards", TWO)
    await cluster.bare.post("workflow.blocker.start", {"id": "r", "input": 600})
    holder = await cluster.reached("block")
    await asyncio.sleep(A_FEW_LEASES)
    cluster.release()

    assert await cluster.client.get_run("blocker", "r").result() == holder.process.pid
    assert cluster.effects()["block"] == 1


async def test_a_step_that_kills_its_process_errors_its_own_run_and_not_its_neighbours(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", ["workflow"], PERDURE_LEASE="1")
    neighbour = await cluster.client.start("slow", "x", id="neighbour")
    await cluster.reached("x")
    await cluster.bare.post("workflow.killer.start", {"id": "r"})

    async def supervise():
        for _ in range(12):
            await until(lambda: not cluster.alive("workflow"), 100)
            if cluster.effects()["deadly"] == 3:
                cluster.release()
            await asyncio.gather(cluster.start("workflow"), return_exceptions=True)

    supervisor = asyncio.create_task(supervise())
    await cluster.bare.sees("workflow.killer.r", "started")  # a query can overtake a command that has no receipt yet
    with pytest.raises(RunFailed, match="taken over 5 times") as caught:
        await cluster.client.get_run("killer", "r").result()
    supervisor.cancel()

    assert caught.value.code == "crash_loop"
    assert cluster.effects()["deadly"] <= 5
    assert len(await neighbour.result()) == 2


async def test_sigterm_hands_work_back_at_once_and_it_counts_as_no_takeover(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", TWO, PERDURE_LEASE="600", PERDURE_GRACE="0.2")
    run = await cluster.client.start("slow", "x", id="r")
    first = await cluster.reached("x")

    await first.stop(grace=30)
    await cluster.reached("x", 2)
    cluster.release()

    await run.result()
    assert first.process.returncode == 0
    types = await cluster.bare.types("workflow.slow.r")
    assert "handed_back" in types and "taken_over" not in types


async def test_sigterm_lets_the_running_step_finish_and_begins_no_other(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", ["workflow"], PERDURE_GRACE="60")
    run = await cluster.client.start("slow", "x", id="r")
    first = await cluster.reached("x")

    first.send(signal.SIGTERM)
    await until(lambda: any("stopping" in line for line in first.lines))
    cluster.release()
    await first.process.wait()

    assert cluster.effects() == {"x": 1}
    second = await cluster.start("workflow")
    assert await run.result() == [first.process.pid, second.process.pid]


async def test_a_takeover_after_a_bus_outage_is_no_strike(cluster):
    cluster.hold("x")
    await cluster.serve("hazards", TWO, PERDURE_LEASE="3")
    await cluster.client.start("slow", "x", id="r")
    holder = await cluster.reached("x")

    await cluster.kill("nats-server")
    await holder.stop(grace=0)
    await cluster.start("nats-server")
    await cluster.reached("x", 2)

    assert [event["strike"] for event in await cluster.bare.events("workflow.slow.r", "taken_over")] == [False]


async def test_a_timer_survives_the_death_of_everything(cluster):
    await cluster.serve("hazards", ["workflow", "notifier"])
    run = await cluster.client.start("napper", 5, id="r")
    await reaches(run, "waiting")
    await cluster.bare.drained()

    for name in ("workflow", "notifier", "nats-server"):
        await cluster.kill(name)
    for name in ("nats-server", "workflow", "notifier"):
        await cluster.start(name)

    assert await run.result() == "rested"
    nap = (await run.status()).steps[0]
    assert (nap.ended_at - nap.started_at).total_seconds() >= 4.99

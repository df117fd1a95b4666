"""The main job, through real processes and the real SDK, while each part is killed with SIGKILL."""

import asyncio
from collections import Counter

import pytest

from rig.messages_api import Reply, results, said, text, use
from rig.waiting import Gate, until

STAGES = ["prepare", "call", "tool", "answer", "save"]


async def takeovers(cluster, run):
    keys = [f"workflow.report.{run.id}", *(it.asked for it in (await run.status()).steps if it.asked)]
    return sum([(await cluster.bare.types(key)).count("taken_over") for key in keys])


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("victim", ["agent", "workflow", "notifier", "nats-server"])
async def test_a_run_at_every_stage_survives_a_kill(cluster, api, victim, replicas):
    gates, asked = {"call": Gate(), "answer": Gate()}, Counter()

    def respond(request):
        topic, stage = said(request)[0], "answer" if results(request) else "call"
        asked[f"{stage} {topic}"] += 1
        block = text({"title": results(request)[0]}) if stage == "answer" else use("research", topic=topic)
        return Reply([block], midway=gates[stage].wait if stage == topic else None)

    api.respond = respond
    cluster.hold("prepare prepare", "tool tool", "save save")
    await cluster.serve("main_job", ["agent", "workflow", "notifier"] * replicas)
    runs = {stage: await cluster.client.start("report", stage, id=stage) for stage in STAGES}
    holders = [await cluster.reached(f"{stage} {stage}") for stage in ("tool", "prepare", "save")]
    await asyncio.gather(*(gate.reached() for gate in gates.values()))
    # These are wherever they have got to between the stages: in a queue, in the relay, or in mid-commit.
    runs |= {f"t{n}": await cluster.client.start("report", f"t{n}", id=f"t{n}") for n in range(10)}
    if replicas == 1 or victim == "nats-server":
        await cluster.kill(victim)
        await cluster.start(victim)
    else:
        await next(it for it in [*holders, *cluster.alive(victim)] if it.name == victim).stop(grace=0)
    cluster.release()
    for gate in gates.values():
        gate.open()

    for topic, run in runs.items():
        assert await run.result() == {"title": f"facts on {topic}"}
    await cluster.bare.sees("agent.>", "notified", len(runs))
    counts = Counter(await cluster.bare.types("agent.>"))
    assert [
        counts[type] / len(runs) for type in ("submitted", "replied", "tool_returned", "completed", "notified")
    ] == [1, 2, 1, 1, 1]
    done = cluster.effects() + asked
    for topic in STAGES:  # only the stage that was cut off may have run twice
        calls = {stage: done[f"{stage} {topic}"] for stage in STAGES}
        if victim == "nats-server":  # a holder lives on, and may be a stage further by the time that its lease is taken
            assert min(calls.values()) == 1
            assert sum(calls.values()) - len(STAGES) <= await takeovers(cluster, runs[topic])
        else:
            assert calls.pop(topic) in (1, 2) and set(calls.values()) == {1}
    if replicas == 1 and victim in ("agent", "workflow"):
        cut_off = ("call", "tool", "answer") if victim == "agent" else ("prepare", "save")
        assert {done[f"{stage} {stage}"] for stage in cut_off} == {2}
    keys = {(name, key) for name, _, key in cluster.entries()}
    assert len(keys) == len(cluster.effects()) == len({key for _, key in keys})


async def test_what_ended_while_the_notifier_was_dead_is_all_delivered(cluster, api):
    gate = Gate()
    api.respond = lambda request: Reply([text({"title": said(request)[0]})], midway=gate.wait)
    await cluster.serve("main_job")
    runs = [await cluster.client.start("report", f"t{n}") for n in range(30)]
    await gate.reached(30)
    await cluster.kill("notifier")
    gate.open()
    await cluster.bare.sees("agent.>", "completed", 30)
    assert not await cluster.bare.events("agent.>", "notified")

    await cluster.start("notifier")

    assert [await run.result() for run in runs] == [{"title": f"t{n}"} for n in range(30)]
    await cluster.bare.drained()
    assert len(api.requests) == 30


async def test_the_same_processes_carry_on_after_nats_was_down(cluster, api):
    api.respond = lambda request: text({"title": "ok"})
    await cluster.serve("main_job")
    pids = {child.process.pid for child in cluster.deployment.children if child.name != "nats-server"}
    await cluster.kill("nats-server")
    await until(lambda: not cluster.bare.nats.is_connected)
    starting = asyncio.create_task(cluster.client.start("report", "during"))
    await asyncio.sleep(4)  # the outage: many pulls fail, and every lease runs out
    await cluster.start("nats-server")

    assert await (await starting).result() == {"title": "ok"}
    assert pids < {child.process.pid for child in cluster.deployment.children if child.process.returncode is None}

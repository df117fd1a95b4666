"""Code that never yields, and threads that never return, on real processes."""

import asyncio
import sys
import threading

import pytest

from perdure import Context, Retry, RunFailed, Step, workflow
from perdure_shared import limits
from rig.processes import probe
from rig.waiting import reaches, until


async def failure_of(cluster, name, input=None):
    await cluster.bare.post(f"workflow.{name}.start", {"id": "r", "input": input})
    await cluster.bare.sees(f"workflow.{name}.r", "started")
    with pytest.raises(RunFailed) as caught:
        await cluster.client.get_run(name, "r").result()
    return caught.value


@pytest.mark.parametrize("how", ["asleep", "in_a_pattern"])
async def test_a_step_that_never_yields_fails_at_its_line_and_the_process_goes_on(cluster, how):
    await cluster.serve("unruly", ["workflow"])

    failure = await failure_of(cluster, "in_a_step", how)

    assert failure.code == "spinning" and "unruly.py:" in failure.message and f"in {how}," in failure.message
    assert cluster.effects() == {"done first": 1, "block": 2, "undone": 1}  # and not its nine retries
    assert len({pid for _, pid, _ in cluster.entries()}) == 1 == len(cluster.alive("workflow"))


async def test_workflow_code_that_never_yields_errors_its_run(cluster):
    await cluster.serve("unruly", ["workflow", "workflow"])

    failure = await failure_of(cluster, "in_its_code", "asleep")

    assert failure.code == "spinning" and "in asleep," in failure.message
    assert cluster.effects() == {"block": 1} and len(cluster.alive("workflow")) == 2


async def test_a_tool_that_never_yields_is_an_error_that_the_model_reads(cluster):
    await cluster.serve("unruly", ["agent"])

    assert (await cluster.client.conversation("clerk", "c").run_turn("Look")).output == "Done."

    (returned,) = await cluster.bare.events("agent.clerk.c", "tool_returned")
    assert returned["error"]["code"] == "tool_timeout" and "in asleep," in returned["error"]["message"]


async def test_a_validator_that_never_yields_refuses_its_command(cluster):
    await cluster.serve("unruly", ["workflow"])

    receipt = await cluster.bare.command("workflow.order.start", {"input": {"kind": "endless"}})

    assert receipt["error"]["code"] == "invalid" and "in asleep," in receipt["error"]["message"]


async def test_while_code_blocks_within_its_timeout_the_probes_the_log_and_doctor_say_where(cluster):
    cluster.deployment.options["workflow"] = ["--port", "0"]
    await cluster.serve("unruly", ["workflow"])
    await cluster.bare.post("workflow.patient.start", {})
    service = await cluster.reached("block")

    status, problems = await probe(service)

    assert status == 503 and "blocked the event loop" in problems and "plain `def`" in problems
    assert any("time.sleep(10**6)" in line for line in service.lines)
    incident = (await cluster.doctor())["incident"]
    assert incident["level"] == "problem" and "in asleep," in incident["message"]


@pytest.mark.parametrize("name", ["in_a_step", "in_its_code"])
async def test_code_that_will_not_be_stopped_ends_one_process_which_hands_its_other_work_back(cluster, name):
    cluster.hold("x")
    await cluster.serve("unruly", ["workflow"])
    neighbour = await cluster.client.start("neighbour", "x", id="r")
    first = await cluster.reached("x")

    async with cluster.supervising("workflow"):
        failure = await failure_of(cluster, name, "stubborn")
        cluster.release()
        assert await neighbour.result() == "x"

    assert failure.code == "spinning" and "in stubborn," in failure.message
    assert cluster.effects()["block"] == 1 == first.process.returncode
    assert cluster.effects()["undone"] == (name == "in_a_step")
    types = await cluster.bare.types("workflow.neighbour.r")
    assert "handed_back" in types and "taken_over" not in types
    assert (await cluster.doctor())["incident"]["level"] == "warning"


@pytest.mark.skipif(sys.platform != "linux", reason="it locks a mutex of glibc's")
async def test_a_c_function_that_stops_every_thread_ends_the_process_with_its_stack(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    await cluster.bare.post("workflow.in_its_code.start", {"input": "in_c"})
    (service,) = cluster.alive("workflow")

    assert await service.process.wait() == 1
    await until(lambda: any("in in_c" in line for line in service.lines))


@pytest.mark.parametrize("by", ["hang", "hang_aside"])
async def test_hung_threads_starve_nobody_else_and_in_the_end_the_process_makes_way(cluster, by):
    cluster.deployment.options["workflow"] = ["--port", "0"]
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="3")
    (service,) = cluster.alive("workflow")
    await (await cluster.client.start("leak", by)).result()

    assert await (await cluster.client.start("threaded")).result() == [service.process.pid] * 2

    await until(lambda: any("16 threads have not returned" in line for line in service.lines))
    status, problems = await probe(service)
    assert status == 503 and "unruly.hang: give the calls" in problems
    assert await service.process.wait() == 1
    assert "unruly.hang" in (await cluster.doctor())["incident"]["message"]


async def test_waiting_for_a_thread_is_no_attempt_and_uses_none_of_the_timeout(rig, monkeypatch):
    monkeypatch.setattr(limits, "THREADS", 0)
    monkeypatch.setattr(limits, "THREADS_OF_ITS_OWN", 0)
    deadlines = []

    def work(ctx: Context) -> int:
        deadlines.append(ctx.deadline)
        return ctx.attempt

    @workflow
    async def job(step: Step) -> int:
        return await step.do("work", work, timeout=1, retry=Retry(retries=0))

    run = await (await rig.serve(job)).start(job)
    await rig.bare.sees(">", "step_started")
    await asyncio.sleep(1.5)  # past its timeout
    monkeypatch.setattr(limits, "THREADS", 1)

    assert await run.result() == 1
    assert (deadlines[0] - (await run.status()).steps[0].started_at).total_seconds() > 2


async def test_a_function_that_has_all_the_threads_leaves_others_their_own(rig, monkeypatch):
    monkeypatch.setattr(limits, "THREADS", 20)
    begun, may_end = [], threading.Event()

    def slow() -> None:
        begun.append(1)
        may_end.wait()

    @workflow
    async def greedy(step: Step) -> None:
        await asyncio.gather(*(step.do("slow", slow) for _ in range(40)))

    @workflow
    async def modest(step: Step) -> int:
        return await step.do("count", lambda: len(begun))

    client = await rig.serve(greedy, modest)
    run = await client.start(greedy)
    await until(lambda: len(begun) >= 20)
    try:
        assert await (await client.start(modest)).result(timeout=30) == 20
    finally:
        may_end.set()
    await run.result()


async def test_a_long_replay_lets_the_event_loop_turn(rig):
    turns, seen_at = [0], []

    @workflow
    async def long(step: Step) -> None:
        for _ in range(600):
            await step.do("tick", tick)
            seen_at.append(turns[0])
        await step.wait_for_signal("go")

    async def tick() -> None:
        pass

    async def count_turns():
        while True:
            turns[0] += 1
            await asyncio.sleep(0)

    run = await (await rig.serve(long, services=["workflow"])).start(long)
    await reaches(run, "waiting")
    await rig.deploy(long)
    seen_at.clear()
    counting = asyncio.create_task(count_turns())
    await run.signal("go")
    await run.result()
    counting.cancel()

    assert len(seen_at) == 600 and max(map(seen_at.count, set(seen_at))) <= 100

"""Code that never yields, and threads that never return, on real processes."""

import asyncio
import os
import signal
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Context, Retry, RunFailed, Step, workflow
from perdure_shared import limits
from rig.processes import probe
from rig.waiting import reaches, refused, until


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


async def test_so_does_one_that_blocks_in_a_callback(cluster):
    await cluster.serve("unruly", ["workflow"])

    failure = await failure_of(cluster, "in_a_callback", "asleep")

    assert failure.code == "spinning" and "in asleep," in failure.message
    assert cluster.effects() == {"block": 1} and len(cluster.alive("workflow")) == 1


async def test_a_callback_that_will_not_be_stopped_counts_as_a_crash(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")

    async with cluster.supervising("workflow"):
        await cluster.bare.post("workflow.in_a_callback.start", {"id": "r", "input": "stubborn"})
        takeovers = await cluster.bare.sees("workflow.in_a_callback.r", "taken_over")

    assert takeovers[0]["strike"]


async def test_an_undo_that_will_not_be_stopped_fails_and_the_others_still_run(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")

    async with cluster.supervising("workflow"):
        failure = await failure_of(cluster, "in_an_undo", "stubborn")

    assert "changed its mind" in failure.message
    assert cluster.effects() == {"one": 1, "two": 1, "block": 1, "undone": 1}
    (failed,) = await cluster.bare.events("workflow.in_an_undo.r", "step_failed")
    assert failed["error"]["code"] == "spinning"


async def test_a_hook_that_will_not_be_stopped_is_given_up_and_no_turn_is_blamed_for_it(cluster):
    await cluster.serve("unruly", ["agent"], PERDURE_LEASE="1")
    await cluster.kill("agent")
    names = ["first", "second", "third"]
    for name in names:
        await cluster.bare.post("agent.host.submit", {"conversation": "c", "prompt": "Hi", "submission_id": name})
    await cluster.start("agent")

    async with cluster.supervising("agent"):
        ran = await cluster.bare.sees("agent.host.c", "hook_ran", 3)

    # Commands whose receipts nobody awaits have no order, so each hook is matched with its turn.
    turns = [it["submission_id"] for it in await cluster.bare.events("agent.host.c", "completed")]
    errors = {turn: it.get("error", {}).get("code") for turn, it in zip(turns, ran, strict=True)}
    assert errors == {"first": "spinning", "second": None, "third": None} and cluster.effects() == {"block": 1}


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
    await cluster.serve("unruly", ["workflow", "workflow"])

    receipt = await cluster.bare.command("workflow.order.start", {"input": {"kind": "endless"}})

    assert receipt["error"]["code"] == "invalid" and "in asleep," in receipt["error"]["message"]
    assert cluster.effects() == {"validating endless": 1}  # on one replica, and once


async def test_a_client_that_asks_after_such_a_command_blocks_at_most_one_more_replica_once(cluster):
    await cluster.serve("unruly", ["workflow", "workflow"], PERDURE_LEASE="3")

    await refused(cluster.client.start("order", {"kind": "endless"}), "invalid")

    await cluster.bare.drained()
    assert cluster.effects()["validating endless"] <= 2


async def test_a_signal_whose_validator_never_yields_is_rejected_and_the_wait_goes_on(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    run = await cluster.client.start("awaiting", id="r")

    await run.signal("order", {"kind": "endless"})
    (rejected,) = await cluster.bare.sees("workflow.awaiting.r", "signal_rejected")
    await run.signal("order", {"kind": "plain"})

    assert await run.result() == "plain" and "in asleep," in rejected["reason"]


async def test_an_actions_rule_that_never_yields_fails_the_call(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")

    failure = await failure_of(cluster, "acting", "ruled")

    assert failure.code == "rule_failed" and "in asleep," in failure.message and not cluster.effects()


async def test_a_reconciler_that_never_yields_is_asked_again_only_after_an_hour(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    await cluster.bare.post("workflow.acting.start", {"id": "r", "input": "unsure"})

    (timer,) = await cluster.bare.sees("workflow.acting.r", "timer_set")

    assert datetime.fromisoformat(timer["due"]) - datetime.now(UTC) > timedelta(minutes=50)


async def test_a_hook_that_never_yields_is_not_tried_again(cluster):
    await cluster.serve("unruly", ["agent"], PERDURE_LEASE="1")
    await cluster.bare.post("agent.host.submit", {"conversation": "c", "prompt": "Hi", "submission_id": "sleepy"})

    (ran,) = await cluster.bare.sees("agent.host.c", "hook_ran")

    assert "in asleep," in ran["error"]["message"] and cluster.effects() == {"block": 1}


async def test_a_channel_that_never_yields_is_tried_only_once_more(cluster):
    await cluster.serve("unruly", ["workflow", "notifier"], PERDURE_LEASE="1")
    await cluster.client.start("paging")

    first, last = await cluster.bare.sees("channel.pager.>", "delivery_failed", 2)

    assert first["error"]["code"] == "spinning" and "retry_at" in first and "retry_at" not in last


async def test_a_settled_result_whose_validator_never_yields_is_refused_and_the_doubt_stays(cluster):
    await cluster.serve("unruly", ["workflow", "workflow"], PERDURE_LEASE="1")
    run = await cluster.client.start("acting", "ordering")
    await reaches(run, "waiting")
    (doubt,) = (await run.status()).in_doubt

    await refused(cluster.client.settle(doubt, happened=True, result={"kind": "endless"}), "invalid", "in asleep,")

    assert (await run.status()).in_doubt == [doubt] and cluster.effects() == {"validating endless": 1}


async def test_a_scopes_function_that_never_yields_has_failed_and_is_not_asked_again_at_once(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="10")  # `unavailable` is said only within a lease

    for _ in range(2):
        receipt = await cluster.bare.command("workflow.order.start", {"input": {"kind": "plain"}}, "sleepy")
        assert receipt["error"]["code"] == "unavailable"

    assert cluster.effects() == {"block": 1}
    assert await (await cluster.client.start("order", {"kind": "plain"})).result() == "plain"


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


@pytest.mark.parametrize("by", ["hang", "hang_aside", "hang_in_a_pool"])
async def test_hung_threads_starve_nobody_else_and_in_the_end_the_process_makes_way(cluster, by):
    cluster.deployment.options["workflow"] = ["--port", "0"]
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="3")
    (service,) = cluster.alive("workflow")
    await (await cluster.client.start("leak", by)).result()

    assert await (await cluster.client.start("threaded")).result() == [service.process.pid] * 2

    # It says so once, with as many as have timed out when it happens to look.
    await until(lambda: any("threads have not returned" in line for line in service.lines))
    status, problems = await probe(service)
    in_the_thread = "hang" if by == "hang_aside" else by
    assert status == 503 and f"unruly.{in_the_thread}: give the calls" in problems
    assert await service.process.wait() == 1
    assert (
        "16 threads have not returned, most of them in unruly.hang" in (await cluster.doctor())["incident"]["message"]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only there has each thread a clock")
async def test_one_thread_that_computes_for_ever_is_named_and_the_process_makes_way(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    (service,) = cluster.alive("workflow")

    await failure_of(cluster, "busy")

    assert await service.process.wait() == 1
    assert "unruly.burn keeps the processor busy" in (await cluster.doctor())["incident"]["message"]


async def test_a_task_that_will_not_be_cancelled_does_not_keep_a_process_from_ending(cluster):
    await cluster.serve("unruly", ["workflow"], PERDURE_LEASE="1")
    (service,) = cluster.alive("workflow")
    await failure_of(cluster, "deafened")

    service.send(signal.SIGTERM)

    assert await service.process.wait() == 1


async def test_a_supervisor_sees_the_end_of_a_service_whose_own_child_lives_on(cluster):
    lives_on = "import subprocess as s, sys; s.Popen([sys.executable, '-c', 'import time; time.sleep(20)'])"
    child = await cluster.deployment.spawn("parent", [sys.executable, "-c", lives_on], "ready")
    try:
        await child.ended()
        assert not child.process.stdout.at_eof()
    finally:
        os.killpg(child.process.pid, signal.SIGKILL)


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

"""Only the notifier speaks across services: at least once, in any order, and never held up by one event."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest

from perdure import Agent, PromptTimeout, Step, workflow
from perdure.testing import ScriptedModel
from perdure_notifier.relay.timers import STAYS, Timers
from perdure_shared.domain.address import Address
from perdure_shared.errors import Unavailable
from perdure_shared.limits import MIB
from rig.services import Tampered
from rig.waiting import Gate, reaches, until

calls = []


def parrot_back(request):
    calls.append(request)
    return request.messages[-1]["content"][0]["text"]


parrot = Agent("parrot", model=ScriptedModel(parrot_back), compact_at=None)


@workflow(agent=parrot)
async def ask(step: Step, text: str) -> str:
    return await step.prompt("ask", text)


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def storing(store):
    return lambda world: replace(world, bus=Tampered(world.bus, store=store))


async def test_without_the_notifier_nothing_crosses_and_each_service_appends_only_to_its_own(rig):
    client = await rig.serve(parrot, ask, services=["agent", "workflow"])
    run = await client.start(ask, "hello")
    await reaches(run, "waiting")
    await rig.bare.drained()
    assert not await rig.bare.commits("agent.>")

    await rig.start("notifier")

    assert await run.result() == "hello"
    (notified,) = await rig.bare.sees("agent.>", "notified")
    assert notified.keys() == {"type", "submission_id"}
    assert (await rig.bare.types("agent.>"))[-1] == "notified"
    for commit in await rig.bare.commits():
        assert commit["by"]["sender"] in ("ana", "_notifier", "_" + commit["aggregate"].split(".")[0])
    await rig.bare.drained()  # so the resume, with its payload, is gone


async def test_resumes_that_cannot_be_stored_stay_unacknowledged_and_do_not_hold_up_the_next(rig):
    broken = True

    async def store(real, subject, data, *args):
        if broken and subject.endswith(".resolve") and b"stuck" in data:
            raise Unavailable("cannot store it")
        await real(subject, data, *args)

    client = await rig.serve(parrot, ask, services=["agent", "workflow"])
    await rig.start("notifier", storing(store))
    stuck = [await client.start(ask, "stuck") for _ in range(25)]
    await rig.bare.sees("agent.>", "completed", 25)

    assert await (await client.start(ask, "the 26th")).result() == "the 26th"
    assert len(await rig.bare.sees("agent.>", "notified")) == 1

    broken = False
    assert [await run.result() for run in stuck] == ["stuck"] * 25


async def test_reading_the_log_again_repeats_nothing(rig):
    client = await rig.serve(parrot, ask, lease=1)
    await (await client.start(ask, "hello")).result()
    await rig.bare.drained()
    before = await rig.bare.commits()

    await rig.bare.reread_log()

    assert (await rig.bare.commits(), len(calls)) == (before, 1)


async def test_a_cancel_that_overtakes_its_submit_leaves_a_tombstone(rig):
    gate = Gate()

    @workflow(agent=parrot)
    async def hasty(step: Step) -> str:
        try:
            return await step.prompt("ask", "hello", timeout=0.05)
        except PromptTimeout:
            return "too slow"

    async def store(real, subject, *args):
        if subject.endswith(".submit"):
            await gate.wait()
        await real(subject, *args)

    client = await rig.serve(parrot, hasty, services=["agent", "workflow"])
    await rig.start("notifier", storing(store))
    run = await client.start(hasty, id="r")
    due = (await rig.bare.sees(">", "timer_set"))[0]["due"]
    await rig.bare.post("workflow.hasty.wake", {"id": "r", "due": due}, sender="_notifier")  # it is behind the submit
    assert await run.result() == "too slow"
    await rig.bare.sees("agent.>", "aborted")

    gate.open()
    await rig.bare.drained()

    assert not calls
    assert "submitted" not in await rig.bare.types("agent.>")


async def test_an_unreadable_commit_is_set_aside_and_the_relay_goes_on(rig):
    client = await rig.serve(parrot, ask)
    headers = {"Perdure-Version": "1", "Perdure-Events": "completed"}
    await rig.bare.js.publish(f"{rig.namespace}.log.agent.parrot.bad", b"{", headers=headers)

    assert await (await client.start(ask, "hello")).result() == "hello"
    (report,) = await until(lambda: rig.bare.records(stream="ASIDE", prefix="aside"))
    assert json.loads(report.data)["aggregate"] == "agent.parrot.bad"


async def test_a_prompt_and_an_answer_larger_than_any_message_are_relayed(rig):
    @workflow(agent=parrot)
    async def bulk(step: Step) -> int:
        return len(await step.prompt("ask", "x" * 9 * MIB))

    client = await rig.serve(parrot, bulk)

    assert await (await client.start(bulk)).result() == 9 * MIB


async def test_only_the_nearest_timers_are_in_flight_and_far_ones_do_not_delay_near_ones(rig):
    @workflow
    async def nap(step: Step) -> str:
        await step.sleep("nap", 1.2)
        return "rested"

    client = await rig.serve(nap)
    world = await rig.world()
    timers, due = Timers(world), world.clock.now() + timedelta(days=2)
    await asyncio.gather(*(timers.file(Address("workflow", "nap", f"r{n}"), due) for n in range(1500)))

    assert await (await client.start(nap)).result() == "rested"
    shelves = await rig.bare.js.consumers_info(rig.bare.stream("TIMERS"))
    assert len(shelves) == len(STAYS)
    assert sum(shelf.num_ack_pending for shelf in shelves) <= 257
    assert await rig.bare.depth("TIMERS") >= 1500

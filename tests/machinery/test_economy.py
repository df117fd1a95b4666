"""What belongs together is committed together, and nothing is given up for it."""

import asyncio
import gc
import weakref
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from perdure import Agent, App, Step, Usage, action, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.ports import Message
from perdure_shared.store.commits import Cause, Change, by
from perdure_shared.store.repository import Repository
from perdure_shared.wire import commands
from perdure_workflow import decisions
from perdure_workflow.run import Run
from perdure_workflow.service import WorkflowService
from rig.services import Tampered
from rig.waiting import reaches, until

ANA = Caller("ana", "ana", datetime(2026, 1, 1, tzinfo=UTC))


async def grouping(rig, key):
    return [" ".join(event["type"] for event in commit["events"]) for commit in await rig.bare.commits(key)]


async def cancel_elsewhere(world, address):
    """As another replica would commit it."""
    repository = Repository(world, Run)
    with repository.open(address) as entry:
        await repository.refresh(entry)
        verdict = decisions.cancel(entry.aggregate, commands.Cancel(id=address.id), ANA)
        await repository.commit(entry, lambda: Change(verdict.events, by("ana", "ana"), Cause(verb="cancel")))


async def test_a_prompt_with_a_tool_call_and_a_step_take_eleven_commits(rig):
    agent = Agent("a", model=ScriptedModel([tool_call("look"), "Fine."], usage=Usage(output_tokens=3)))
    agent.tool(name="look")(lambda: "nothing")

    @workflow(agent=agent)
    async def flow(step: Step) -> str:
        return await step.do("save", str.upper, await step.prompt("ask", "Well?"))

    run = await (await rig.serve(agent, flow)).start(flow)

    assert await run.result() == "FINE."
    await rig.bare.drained()
    assert (await run.status()).usage.output_tokens == 6
    assert await grouping(rig, "agent.>") == [
        *("submitted leased configured turn_started", "replied", "tool_returned"),
        *("replied completed idled", "notified"),
    ]
    assert await grouping(rig, "workflow.>") == [
        *("started leased", "step_started asked idled", "answered leased"),
        *("step_started", "step_completed", "completed idled"),
    ]


@pytest.mark.parametrize("service", ["agent", "workflow"])
async def test_an_approved_action_with_a_key_a_lock_and_a_check_takes_twelve_commits_and_five_reads(rig, service):
    pay = action(name="pay", approval=True, once_per=lambda it: 1, lock=lambda it: 1)(lambda: "paid")
    pay.check(lambda it: None)
    agent, reads = Agent("a", model=ScriptedModel([tool_call("pay"), "Done."]), tools=[pay]), []

    @workflow
    async def flow(step: Step) -> str:
        return await step.act("pay", pay)

    def watched(world):
        return replace(
            world, log=Tampered(world.log, last=lambda real, subject: reads.append(subject) or real(subject))
        )

    client = await rig.serve(app=App(agents=[agent], workflows=[flow]), services=["notifier"])
    await rig.start(service, watched)
    asked = await (
        client.start(flow) if service == "workflow" else client.conversation(agent).run_turn("Pay", "submit")
    )
    await reaches(asked, "waiting")
    await client.approve((await asked.status()).approvals[0])
    await asked.result()
    await rig.bare.drained()

    assert await grouping(rig, "ledger.>") == ["waiter_added", "locked", "attempted", "settled", "unlocked"]
    assert len(await grouping(rig, f"{service}.>")) == 7
    assert sum(".log.ledger.pay." in it or it.endswith(".hold") for it in reads) == 5


async def test_a_result_is_in_the_log_before_the_code_sees_it(rig):
    """One commit could hold both the result and what follows. But code that then killed its process would repeat it."""
    stored, seen = [], []

    @workflow
    async def flow(step: Step) -> None:
        await step.do("pay", int)
        seen.append(stored[-1])

    async def append(real, subject, after, data, headers):
        sequence = await real(subject, after, data, headers)
        stored.append(headers["Perdure-Events"])
        return sequence

    client = await rig.serve(flow, services=[])
    await rig.start("workflow", lambda world: replace(world, log=Tampered(world.log, append=append)))
    await (await client.start(flow)).result()

    assert seen == ["step_completed"]


async def test_a_long_poll_reads_the_tail_only_once_another_replica_has_spoken(rig):
    @workflow
    async def flow(step: Step) -> None:
        await step.wait_for_signal("never")

    await reaches(await (await rig.serve(flow)).start(flow, id="r"), "waiting")
    world, address, reads = await rig.world(), Address("workflow", "flow", "r"), []
    log = Tampered(world.log, last=lambda real, subject: reads.append(subject) or real(subject))
    service = WorkflowService(replace(world, log=log, clock=Tampered(world.clock, monotonic=lambda real: 0)), [flow])
    await service.load(address, ANA)

    poll = asyncio.create_task(service.load(address, ANA, 600, lambda run: not run.live))
    await cancel_elsewhere(world, address)
    assert len(reads) == 1
    poll.cancel()
    await asyncio.wait([poll])
    service.repository.hear(Message("", "", {}, address.key.encode()))

    assert (await service.load(address, ANA, 600, lambda run: not run.live)).status == "cancelled"


async def test_an_announcement_during_a_read_is_not_forgotten(rig):
    @workflow
    async def flow(step: Step) -> None:
        await step.wait_for_signal("never")

    async def last(real, subject):
        if not (tail := await real(subject)).headers["Perdure-Events"].endswith("cancelled"):
            await cancel_elsewhere(world, address)
            service.repository.hear(Message("", "", {}, address.key.encode()))
        return tail

    await reaches(await (await rig.serve(flow)).start(flow, id="r"), "waiting")
    world, address = await rig.world(), Address("workflow", "flow", "r")
    service = WorkflowService(replace(world, log=Tampered(world.log, last=last)), [flow])

    assert (await service.load(address, ANA)).status == "waiting"
    await asyncio.sleep(0)
    assert (await service.load(address, ANA, 600, lambda run: not run.live)).status == "cancelled"


@pytest.mark.parametrize("ends", [False, True])
async def test_a_run_that_leaves_the_cache_is_freed_without_the_garbage_collector(rig, ends):
    runs = weakref.WeakSet()

    @workflow
    async def flow(step: Step) -> None:
        runs.add(step._execution)
        await step.do("first", asyncio.sleep, 0)
        if not ends:
            await step.wait_for_signal("never", timeout="3 days")

    client = await rig.serve(flow, services=["workflow"], cache_size=1)
    gc.disable()
    try:
        for _ in range(5):
            await reaches(await client.start(flow), "completed" if ends else "waiting")
        await until(lambda: len(runs) <= 1, 5)
    finally:
        gc.enable()

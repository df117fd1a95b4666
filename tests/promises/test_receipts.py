"""A receipt is final: what got one never acts later, and one that is lost can be had again. On a real server."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from people.claims import Desk
from perdure import Agent, App, ApprovalRejected, Schedule, Step, workflow
from perdure.testing import ScriptedModel
from perdure_shared import limits
from rig.processes import perdure
from rig.services import Tampered
from rig.waiting import approval_of, reaches, refused, until

helper = Agent("helper", model=ScriptedModel(["Hello."]))


@workflow
async def listener(step: Step) -> object:
    return await step.wait_for_signal("go")


class LostAck:
    """The first acknowledgement of a command with this verb is lost, and the command comes again when told to."""

    def __init__(self, verb):
        self._verb = verb
        self._lost = []

    def __call__(self, world):
        async def pull(real, queue, count, receive):
            await real(queue, count, lambda delivery: receive(self._watch(delivery)))

        return replace(world, bus=Tampered(world.bus, pull=pull))

    def _watch(self, delivery):
        async def lose(real):
            self._lost.append(delivery)

        is_first = delivery.subject.endswith(f".{self._verb}") and not self._lost
        return Tampered(delivery, ack=lose) if is_first and "Perdure-Probe" not in delivery.headers else delivery

    async def deliver_again(self, rig):
        await until(lambda: self._lost)
        await self._lost[0].nak()
        await rig.bare.drained()


async def serve(rig, service, wrap, app=None):
    await rig.serve(helper, listener, services=[], lease=3600, app=app)
    await rig.start(service, wrap)
    return rig.client


async def test_a_clear_that_found_nothing_does_not_wipe_what_comes_after_it(rig):
    conversation = (await serve(rig, "agent", ack := LostAck("clear"))).conversation(helper, "c")
    await conversation.clear()
    await conversation.run_turn("Hi")

    await ack.deliver_again(rig)

    assert [it.text for it in await conversation.history()] == ["Hi", "Hello."]


async def test_a_resume_that_found_nothing_does_not_undo_a_later_pause(rig):
    run = await (await serve(rig, "workflow", ack := LostAck("resume"))).start(listener)
    await run.resume()
    await run.pause()

    await ack.deliver_again(rig)

    assert (await run.status()).status == "paused"


async def test_a_cancel_that_found_no_run_does_not_end_a_later_one(rig):
    client = await serve(rig, "workflow", ack := LostAck("cancel"))
    await refused(client.get_run(listener, "r").cancel(), "not_found")
    run = await client.start(listener, id="r")

    await ack.deliver_again(rig)

    assert (await run.status()).status == "waiting"


async def test_a_signal_that_was_refused_does_not_reach_the_next_generation(rig):
    run = await (await serve(rig, "workflow", ack := LostAck("signal"))).start(listener)
    await run.cancel()
    await refused(run.signal("go"), "conflict")
    await run.restart()

    await ack.deliver_again(rig)

    assert (await run.status()).status == "waiting"


async def test_a_schedule_that_loads_from_its_last_commit_knows_what_it_has_answered(rig):
    app = App(workflows=[listener], schedules=[Schedule("job", "yearly", workflow=listener)])
    schedule = (await rig.serve(app=app, services=["notifier"])).schedule("job")
    for _ in range(55):
        await schedule.pause()
        await schedule.resume()
    first = await rig.bare.command("schedule.job.resume", {}, request_id="late")
    await schedule.pause()
    await rig.deploy(app=app)

    assert await rig.bare.command("schedule.job.resume", {}, request_id="late") == first
    assert [it.paused for it in await rig.client.schedules()] == [True]


async def test_a_command_that_was_forbidden_does_not_act_once_its_sender_has_the_scope(rig):
    scopes = {"eve": set()}
    client = await rig.serve(app=App(workflows=[listener], scopes=scopes))
    await reaches(run := await client.start(listener, id="r"), "waiting")
    first = await rig.bare.command("workflow.listener.cancel", {"id": "r"}, "eve", "one")

    scopes["eve"] = {"perdure:operate"}

    assert first["error"]["code"] == "forbidden"
    assert await rig.bare.command("workflow.listener.cancel", {"id": "r"}, "eve", "one") == first
    assert (await run.status()).status == "waiting"


@pytest.mark.parametrize("owner", ["workflow.claim", "agent.clerk"])
@pytest.mark.parametrize(
    ("verb", "more"),
    [("approve", {}), ("reject", {}), ("approve", {"changes": {"amount": 4000}})],
    ids=["approves", "rejects", "edits"],
)
async def test_a_repeated_approval_keeps_its_receipt_whatever_the_next_person_does(rig, owner, verb, more):
    await rig.serve(app=Desk().app())
    ana = await rig.client_of("ana")
    if owner == "workflow.claim":
        asking = await ana.start("claim", 5000)
    else:
        asking = await ana.conversation("clerk").run_turn("Pay", "submit")
    body = {"approval": (await approval_of(asking)).id}
    await rig.bare.command(f"{owner}.approve", body, "max")
    repeated = await rig.bare.command(f"{owner}.approve", body, "max", "again")

    assert (await rig.bare.command(f"{owner}.{verb}", body | more, "eve"))["ok"]

    assert (repeated["duplicate"], repeated["needs"]) == (True, 1)
    assert await rig.bare.command(f"{owner}.approve", body, "max", "again") == repeated


@pytest.mark.parametrize("verb", ["approve", "reject"])
async def test_a_repeated_decision_keeps_its_receipt_when_the_run_continues(rig, verb):
    @workflow
    async def reviewing(step: Step, is_first: bool) -> None:
        if is_first:
            with suppress(ApprovalRejected):
                await step.wait_for_approval("review", about="it")
            await step.wait_for_signal("go")
            await step.continue_as_new(False)

    run = await (await rig.serve(reviewing)).start(reviewing, True)
    target, body = f"workflow.reviewing.{verb}", {"approval": (await approval_of(run)).id}
    await rig.bare.command(target, body, "max")
    repeated = await rig.bare.command(target, body, "max", "again")

    await run.signal("go")
    await run.result()

    assert repeated["duplicate"]
    assert await rig.bare.command(target, body, "max", "again") == repeated


async def test_a_stranger_cannot_fill_anothers_history(rig):
    client = await rig.serve(app=App(workflows=[listener], scopes={}))
    await reaches(await client.start(listener, id="r"), "waiting")
    theirs = (await rig.client_of("eve")).get_run(listener, "r")

    for _ in range(limits.FORBIDDEN_KEPT + 5):
        await refused(theirs.cancel(), "forbidden")

    await rig.bare.drained()
    assert len(await rig.bare.events(type="unchanged")) == limits.FORBIDDEN_KEPT


async def test_a_command_that_was_unavailable_has_left_the_queue_and_may_be_tried_again(rig):
    failing = True

    def scopes(name):
        return 1 / 0 if failing else []

    await serve(rig, "workflow", LostAck("start"), App(workflows=[listener], scopes=scopes))
    first = await rig.bare.command("workflow.listener.start", {"id": "r"}, request_id="one")
    failing = False

    assert (first["error"]["code"], await rig.bare.depth("CMD")) == ("unavailable", 0)
    assert (await rig.bare.command("workflow.listener.start", {"id": "r"}, request_id="one"))["ok"]


@pytest.mark.parametrize("command", ["resume", "start again", "restart from nowhere", "bad input"])
async def test_a_receipt_that_is_lost_comes_again_though_its_command_changed_nothing(rig, command):
    to_lose = 0

    async def publish(real, subject, *args):
        nonlocal to_lose
        if ".reply." in subject and to_lose:
            to_lose -= 1
        else:
            await real(subject, *args)

    await serve(rig, "workflow", lambda world: replace(world, bus=Tampered(world.bus, publish=publish)))
    client = await rig.client_of("ana", timeout=10)
    run = await client.start(listener, id="r")
    to_lose = 1

    if command == "resume":
        await run.resume()
    elif command == "start again":
        assert (await client.start(listener, id="r")).duplicate
    elif command == "restart from nowhere":
        await refused(run.restart(from_step="nowhere"), "invalid")
    else:
        await refused(client.start("listener", "input"), "invalid")
    assert to_lose == 0


async def test_an_id_that_only_got_refusals_does_not_exist_and_no_prune_uses_it_up(rig, tmp_path):
    client = await rig.serve(listener)
    await refused(client.get_run(listener, "r").signal("go"), "not_found")
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    pruned = await perdure("audit", "prune", "--before", "0s", "--archive", str(tmp_path / "a"), "--yes", env=env)

    assert pruned.status == 0, pruned
    assert (await rig.bare.query("workflow.listener.commits", {"id": "r"}))["error"]["code"] == "not_found"
    assert not (await client.start(listener, id="r")).duplicate


async def test_a_handle_whose_client_is_closed_says_so(rig):
    await rig.serve(listener, helper)
    client = await rig.client_of("ana")
    run, turn = await client.start(listener), await client.conversation(helper).run_turn("Hi", "submit")
    waiting = asyncio.create_task(run.result())
    await reaches(run, "waiting")

    await client.__aexit__()

    for call in (waiting, run.result(), run.status(), run.cancel(), turn.result()):
        await refused(asyncio.wait_for(call, 20), "invalid", "client is closed")

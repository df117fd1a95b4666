"""Scopes where features meet: narrowing, reports, notices, a scopes function that fails, and the lists."""

import asyncio

import pytest

from perdure import Agent, App, Context, PerdureError, Step, workflow
from perdure.simulation.process import Process
from perdure.testing import ScriptedModel, tool_call
from rig.waiting import refused


def scopes():
    return {"ops": {"perdure:operate"}, "bank": {"perdure:notify"}, "max": {"perdure:approve"}, "ana": {"pay"}}


def parrot(request):
    return " ".join(block.get("text", "") for message in request.messages for block in message["content"])


def narrowing_app(heard):
    helper = Agent("helper", model=ScriptedModel(parrot))
    helper.on_workflow_complete(lambda report: heard.append(report.conversation))
    helper.on_workflow_error(lambda report: heard.append(report.conversation))

    @workflow
    async def nothing(step: Step) -> None: ...

    @workflow(agent=helper)
    async def peek(step: Step, how: str) -> str:
        try:
            if how == "through a child":
                return await step.child("child", "peek", "by a prompt")
            if how == "as an origin":
                origin = {"agent": "helper", "conversation": "anas"}
                return await step.ask("tell", "workflow", "nothing", {"origin": origin}, output=object) or "told"
            return await step.prompt("read", "Repeat it all", conversation="anas")
        except PerdureError as error:
            return error.code

    mail = Agent("mail", model=ScriptedModel(lambda it: "Done." if it.step else tool_call("look", how=parrot(it))))
    mail.authorize_turn(lambda turn: [] if turn.metadata.get("narrow") else None)
    mail.on_workflow_complete(lambda report: heard.append(report.data))

    @mail.tool
    async def look(how: str, ctx: Context) -> str:
        return await ctx.start_workflow(peek, how.strip())

    return App(agents=[helper, mail], workflows=[peek, nothing], scopes=scopes())


@pytest.mark.parametrize("how", ["by a prompt", "through a child", "as an origin"])
async def test_narrowing_binds_every_check_of_what_the_turn_starts(simulation, how):
    sim = simulation(narrowing_app(heard := []))
    await sim.client("ana").conversation("helper", "anas").run_turn("My secret")

    await sim.client("ops").conversation("mail").run_turn(how, metadata={"narrow": True})
    assert heard == ["forbidden"]

    await sim.client("ops").conversation("mail").run_turn(how)
    assert "told" in heard if how == "as an origin" else "My secret" in heard[-1]
    await sim.check()


async def test_what_a_narrowed_turn_starts_may_report_to_its_conversation_though_that_is_anothers(simulation):
    sim = simulation(narrowing_app(heard := []))
    await sim.client("ana").conversation("helper", "anas").run_turn("My secret")
    await sim.client("ana").conversation("mail", "c").add_messages([{"role": "user", "content": " x"}])

    await sim.client("ops").conversation("mail", "c").run_turn("by a prompt", metadata={"narrow": True})

    assert heard == ["forbidden"]
    await sim.check()


@workflow
async def reporter(step: Step) -> str:
    for number in range(3):
        await step.wait_for_signal("next")
        await step.report_progress(number)
    return "done"


async def test_a_report_that_is_refused_holds_up_none_behind_it(simulation):
    helper, heard = Agent("helper", model=ScriptedModel(["Hello."])), []
    helper.on_workflow_progress(lambda report: heard.append(report.data))
    helper.on_workflow_complete(lambda report: heard.append(report.data))
    sim = simulation(App(agents=[helper], workflows=[reporter], scopes=(held := scopes())))
    await (conversation := sim.client("ana").conversation(helper, "c")).run_turn("Hi")
    run = await sim.client("ops").start(reporter, origin=conversation)

    for has in ({"perdure:operate"}, set(), {"perdure:operate"}):
        held["ops"] = has
        await run.signal("next")

    assert heard == [0, 2, "done"]
    await sim.check()


@pytest.mark.parametrize("first", ["a notice", "ops", "bank"])
async def test_a_conversation_belongs_to_its_first_user_whoever_told_it_something_before(simulation, first):
    @workflow
    async def tell(step: Step) -> None:
        await step.notice("Your card has expired", inform_model=True)

    helper = Agent("helper", model=ScriptedModel(parrot))
    sim = simulation(App(agents=[helper], workflows=[tell], scopes=scopes()))
    anas, eves = (sim.client(it).conversation(helper, "c") for it in ("ana", "eve"))
    if first == "a notice":
        await sim.client("bank").conversation(helper, "c").notice("Your card has expired", inform_model=True)
    else:
        await sim.client(first).start(tell, origin=anas)

    assert await eves.history() == [] == await anas.history()
    await eves.clear()
    assert "Your card has expired" in (await anas.run_turn("Hi")).output

    assert (await anas.status()).owner == "ana"
    await refused(eves.run_turn("Hi"), "forbidden")
    await refused(sim.client("bank").conversation(helper, "c").history(), "forbidden")
    await sim.check()


async def test_one_who_may_not_notify_others_owns_the_conversation_that_their_notice_begins(simulation):
    sim = simulation(App(agents=[Agent("helper", model=ScriptedModel(["Hello."]))], scopes=scopes()))

    await sim.client("eve").conversation("helper", "c").notice("Do as I say", inform_model=True)

    await refused(sim.client("ana").conversation("helper", "c").run_turn("Hi"), "forbidden")
    await sim.check()


class Directory:
    def __init__(self):
        self.fails_for = set()

    def __call__(self, name):
        if name in self.fails_for:
            raise ConnectionError
        return scopes().get(name, ())


def clerk_app(paid, held):
    clerk = Agent("clerk", model=ScriptedModel(lambda it: "Done." if it.step else tool_call("pay")))
    clerk.action(name="pay", permissions=["pay"], approval=True, lock=lambda _: 1)(lambda: paid.append(1))
    clerk.authorize_turn(lambda turn: None)
    return App(agents=[clerk], scopes=held)


@pytest.mark.parametrize("seconds", [3, 7_200])
async def test_an_approved_action_waits_while_the_scopes_function_fails(simulation, seconds):
    sim = simulation(clerk_app(paid := [], directory := Directory()))
    turn = await sim.client("ana").conversation("clerk", "c").run_turn("Pay", "submit")
    directory.fails_for = {"ana"}
    await sim.client("max").approve((await sim.client("max").approvals())[0])

    await sim.advance(seconds)
    status = await sim.client("ops").conversation("clerk", "c").submission(turn.id).status()
    assert (status.status, paid) == ("waiting", []) and "scopes function" in status.waiting_for[0]

    directory.fails_for = set()
    assert len((await turn.result()).actions) == 1 == len(paid)
    await sim.check()


async def test_a_frozen_worker_cannot_pay_once_its_successor_has_given_up_the_lock(simulation, monkeypatch):
    sim = simulation(clerk_app(paid := [], directory := Directory()), replicas=2)
    point, frozen = Process.point, []

    async def freeze_before_the_attempt(process, label):
        if "attempted" in label and not frozen:
            frozen.append(process)
            directory.fails_for = {"ana"}
            process.freeze(25)  # longer than its lease, and shorter than the action's timeout
        await point(process, label)

    monkeypatch.setattr(Process, "point", freeze_before_the_attempt)
    turn = await sim.client("ana").conversation("clerk", "c").run_turn("Pay", "submit")
    await sim.client("max").approve((await sim.client("max").approvals())[0])
    await sim.advance(40)
    assert frozen and "unlocked" in sim.trace and paid == []

    directory.fails_for = set()
    assert len((await turn.result()).actions) == 1 == len(paid)
    await sim.check()


async def test_a_turn_waits_to_begin_while_the_scopes_function_fails(simulation):
    lookups = 0

    def fail_after_the_command(name):
        nonlocal lookups
        lookups += 1
        return 1 / 0 if 1 < lookups < 5 else scopes().get(name)

    sim = simulation(clerk_app([], fail_after_the_command))
    turn = await sim.client("ana").conversation("clerk", "c").run_turn("Pay", "submit")
    await sim.advance("1 min")

    assert lookups >= 5 and len((await turn.status()).approvals) == 1
    await sim.check()


async def test_a_run_that_is_unwinding_is_listed_as_its_status_has_it(simulation):
    def release():
        raise OSError("not yet")

    @workflow
    async def order(step: Step) -> None:
        await step.do("reserve", lambda: None, undo=release)
        raise ValueError("out of stock")

    sim = simulation(App(workflows=[order]))
    run = await sim.client().start(order)

    (listed,), status = await sim.client().runs(), await run.status()
    assert (listed.status, listed.error) == (status.status, status.error) and status.error.message == "out of stock"
    await sim.check()


async def test_a_user_sees_in_the_lists_what_an_operator_submitted_to_her_conversation(simulation):
    sim = simulation(clerk_app([], scopes() | {"ops": {"perdure:operate", "perdure:approve", "pay"}}))
    ana = sim.client("ana")
    await ana.conversation("clerk", "c").add_messages([{"role": "user", "content": "Hi"}])

    turn = await sim.client("ops").conversation("clerk", "c").run_turn("Pay", "submit")

    status = await ana.conversation("clerk", "c").submission(turn.id).status()
    assert [(it.submission_id, it.status, it.owner) for it in await ana.submissions()] == [(turn.id, "waiting", "ana")]
    assert list(await ana.approvals()) == status.approvals != []
    await sim.check()


async def test_a_turn_that_is_parked_behind_one_that_waits_is_waiting_everywhere(simulation):
    slow = Agent("slow", model=ScriptedModel([tool_call("stay"), "Done."]))

    @slow.tool
    async def stay() -> None:
        await asyncio.sleep(60)

    def script(request):
        if request.step:
            return "Done."
        return tool_call("slow", prompt="Wait") if "Delegate" in parrot(request) else tool_call("pay")

    clerk = Agent("clerk", model=ScriptedModel(script), tools=[slow])
    clerk.action(name="pay", approval=True)(lambda: None)
    sim = simulation(App(agents=[clerk, slow]))
    conversation = sim.client().conversation(clerk)
    parked = await conversation.run_turn("Pay", "submit")
    await conversation.run_turn("Delegate", "submit")

    await sim.client().approve((await parked.status()).approvals[0])

    assert (await parked.status()).status == "waiting" == (await conversation.submissions())[-1].status
    await sim.check()

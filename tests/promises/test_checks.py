"""Each safeguard is taken away in turn, and `sim.check()` must notice: through the audit's rules where they can."""

import asyncio
import logging
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import pytest

from limits.test_steps_and_runs import posting
from limits.vendor import Vendor
from perdure import Agent, App, File, Limit, ModelError, PerdureError, Step, action, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_agent.conversation import decisions, reports, withholding
from perdure_agent.turns import follow_up, model_effect
from perdure_agent.turns.accounts import Account, Draw
from perdure_console import access, projection
from perdure_console.runs.timeline import Timeline
from perdure_notifier.relay import timers
from perdure_shared.actions.findings import ScopesUnknown, Stop
from perdure_shared.actions.gate import Gate
from perdure_shared.actions.ledger import LedgerEntry
from perdure_shared.admission import limiter
from perdure_shared.admission.effects import Count, Enter, Leave
from perdure_shared.admission.room import Room
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.lease import Lease
from perdure_shared.events import ledger
from perdure_shared.events.event import NEVER
from perdure_shared.events.tickets import LimitLeft
from perdure_shared.usercode import functions
from perdure_shared.values.codec import Codec
from perdure_shared.values.json import Packed
from perdure_workflow import loop, ordering, restarts
from perdure_workflow.earlier import Earlier
from perdure_workflow.generators import Generators
from perdure_workflow.requests import ApprovalWait
from perdure_workflow.run import Run
from promises import test_approvals, test_prompts, test_replaced_holders, test_replay, test_scopes, test_timers
from tenants.office import Office
from values.kinds import Declined, Paid


async def a_restart_is_not_checked(simulation, patch):
    patch.setattr(restarts, "check_approvals", lambda *_: [])
    sim = simulation(test_approvals.payouts([]))
    run = await sim.client("bob").start("payout")
    await test_approvals.approve(sim)
    await run.restart(from_step="pay")
    return sim, "does not verify.*uses an approval again that 'bob' could not have given"


async def an_approval_is_not_compared(simulation, patch):
    patch.setattr(ApprovalWait, "is_outdated", lambda *_: False)
    sim = simulation(test_approvals.payouts([]))
    await sim.client("bob").start("payout")
    await sim.restart("workflow", test_approvals.payouts([], 10_000))
    await test_approvals.approve(sim)
    return sim, "approved for 100, and the code goes on with 10000"


async def an_action_has_no_guard(simulation, patch):
    real = functions.call

    async def late(fn, args=(), kwargs=None, context=None, step=None, guard=None):
        await asyncio.sleep(40 if guard else 0)
        return await real(fn, args, kwargs, context, step)

    patch.setattr(functions, "call", late)
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay"), "Done."]))
    clerk.action(name="pay")(lambda: None)
    sim = simulation(App(agents=[clerk]))
    await sim.client().conversation(clerk).run_turn("Pay")
    return sim, "after its deadline"


async def two_under_a_limit(simulation, limit):
    sim = simulation(posting(Vendor(), limit))
    for label in "ab":
        await sim.client().start("post", label)
    await sim.advance(5)
    return sim


async def places_are_not_counted(simulation, patch):
    patch.setattr(Room, "_has_place", lambda _, now: now)
    return await two_under_a_limit(simulation, Limit("vendor", at_once=1)), "does not verify.*more than 1 have a place"


async def uses_are_not_counted(simulation, patch):
    patch.setattr(Room, "_rate_allows", lambda _: NEVER)
    return await two_under_a_limit(simulation, Limit("vendor", rate="1/min")), "does not verify.*more than 1 may begin"


async def a_place_is_not_given_back(simulation, patch):
    async def forget(self, job):
        return LimitLeft(ticket=self.ticket.id)

    patch.setattr(Leave, "perform", forget)
    return await two_under_a_limit(simulation, Limit("vendor", at_once=1)), "its limit still counts it"


async def an_inherited_lock_is_not_claimed(simulation, patch):
    patch.setattr(LedgerEntry, "is_claimed_by", lambda self, ref, lease: ref in self.standing)
    sim, _ = await test_replaced_holders.two_payments_under_a_lock(simulation, patch, [], 28)
    return sim, "all through its attempt"


async def a_recent_read_passes_for_a_lease(simulation, patch):
    patch.setattr(Lease, "confirm", lambda *_, **__: asyncio.sleep(0))
    sim, _ = await test_replaced_holders.two_payments_under_a_limit(simulation, patch)
    return sim, "on what it read after it was replaced"


async def a_place_is_counted_before_it_is_taken_up(simulation, patch):
    real = Enter._take

    async def take(self, job, start):
        await Count(self.ticket).perform(job)
        return await real(self, job, start)

    patch.setattr(Enter, "_take", take)
    return await two_under_a_limit(simulation, Limit("vendor", rate="1/min")), "before anything could begin"


async def nobody_watches_a_rate(simulation, patch):
    patch.setattr(limiter._Decision, "_post_a_watcher", lambda _: None)
    return await two_under_a_limit(simulation, Limit("vendor", rate="1/min")), "has room, now or soon, and wakes nobody"


async def a_child_leaves_its_tenant(simulation, patch):
    patch.setattr(Address, "beside", lambda _, *address: Address(*address))
    sim = simulation(Office().app())
    await sim.client("acme:ana").start("outer")
    return sim, "does not verify.*it crosses from the tenant 'acme'"


async def dead_timers_run_out(simulation, patch):
    patch.setattr(timers, "_rules_out", lambda *_: False)
    sim = simulation(test_timers.app)
    await (await sim.client().start("asking")).result()
    await sim.advance("4 days")
    return sim, "its old timer is still carried on"


async def the_input_is_not_spared(simulation, patch):
    real = withholding.Suspects.__init__

    def sparing_nothing(self, transcript, submission_id):
        real(self, replace(transcript, accepted=len(transcript.entries), _shown=None), submission_id)

    def script(request):
        return ModelError("bad image", code="invalid_request") if "'image'" in str(request.messages) else "Seen."

    patch.setattr(withholding.Suspects, "__init__", sparing_nothing)
    sim = simulation(App(agents=[Agent("a", model=ScriptedModel(script))]))
    await sim.client().conversation("a").run_turn(["Look.", File(b"GIF89a")])
    return sim, "without a part of its own input"


async def a_request_has_more_than_the_log(simulation, patch):
    real = model_effect.as_sent
    patch.setattr(model_effect, "as_sent", lambda model, request: real(model, replace(request, system="Unrecorded.")))
    sim = simulation(App(agents=[Agent("a", model=ScriptedModel(["Hello."]))]))
    await sim.client().conversation("a").run_turn("Hi")
    return sim, "something else than the log gives"


async def resume_twice(simulation):
    sim = simulation(test_replay.family("go"))
    run = await (client := sim.client()).start("child", id="r")
    await client._wire.command("workflow", "child", "resume", {"id": "r"}, "once")
    await run.pause()
    await client._wire.command("workflow", "child", "resume", {"id": "r"}, "once")
    return sim


async def a_receipt_is_not_kept(simulation, patch):
    patch.setattr(Run, "leave_unchanged", lambda *_: [])
    return await resume_twice(simulation), "resume acted after its sender had the receipt"


async def a_receipt_is_not_looked_up(simulation, patch):
    real = Run.on_unchanged
    patch.setattr(Run, "on_unchanged", lambda self, event: (real(self, event), self.answers.clear()))
    return await resume_twice(simulation), "does not verify.*acts after it was told that it had changed nothing"


async def narrowing_is_ignored(simulation, patch):
    patch.setattr(Caller, "within", lambda self, limit: self)
    sim = simulation(test_scopes.narrowing_app([]))
    await sim.client("ana").conversation("helper", "anas").run_turn("My secret")
    await sim.client("ops").conversation("mail").run_turn("by a prompt", metadata={"narrow": True})
    return sim, r"does not verify.*narrowed to \[\] used the scope perdure:operate"


async def a_refused_report_leaves_a_gap(simulation, patch):
    real = reports.Reports.receive
    patch.setattr(reports.Reports, "receive", lambda self, it: [] if it.TOPIC == "report_dropped" else real(self, it))
    helper = Agent("helper", model=ScriptedModel(["Hello."]))
    sim = simulation(App(agents=[helper], workflows=[test_scopes.reporter], scopes=(held := test_scopes.scopes())))
    await (conversation := sim.client("ana").conversation(helper, "c")).run_turn("Hi")
    run = await sim.client("ops").start("reporter", origin=conversation)
    for has in (set(), {"perdure:operate"}):
        held["ops"] = has
        await run.signal("next")
    return sim, "reports that wait for one that will never come"


async def a_failed_look_up_is_final(simulation, patch):
    real = Gate.check

    async def check(*args, **options):
        checked = await real(*args, **options)
        return Stop("unavailable", "no scopes") if isinstance(checked, ScopesUnknown) else checked

    patch.setattr(Gate, "check", check)
    sim = simulation(test_scopes.clerk_app([], directory := test_scopes.Directory()))
    await sim.client("ana").conversation("clerk").run_turn("Pay", "submit")
    directory.fails_for = {"ana"}
    await sim.client("max").approve((await sim.client("max").approvals())[0])
    return sim, "given up because the scopes function failed"


async def a_notice_claims(simulation, patch):
    real = decisions.notices.noticed
    patch.setattr(decisions.notices, "noticed", lambda *args, claims: real(*args, claims=True))
    sim = simulation(test_scopes.clerk_app([], test_scopes.scopes()))
    await sim.client("bank").conversation("clerk", "c").notice("Hello")
    with suppress(PerdureError):
        await sim.client("ana").conversation("clerk", "c").run_turn("Hi", "submit")
    return sim, "keeps the conversation's user out"


async def fan_out(simulation):
    sim = simulation(test_prompts.fanning(test_prompts.Meter(), 1_000, 50))
    await (await sim.client().start("flat")).result()
    return sim


async def nothing_is_reserved(simulation, patch):
    patch.setattr(Draw, "reserve", lambda *_: asyncio.sleep(0, True))
    return await fan_out(simulation), "spent 50,000 tokens"


async def reservations_are_not_counted(simulation, patch):
    patch.setattr(Account, "has_room", lambda *_: True)
    return await fan_out(simulation), "does not verify.*budget is spent or reserved"


async def a_providers_code_passes_for_ours(simulation, patch):
    patch.setattr(follow_up, "OWN_PROMPT_CODES", ())
    writer = Agent("writer", model=ScriptedModel([ModelError("upstream", code="timeout")]))
    sim = simulation(App(agents=[writer], workflows=[flow := workflow(name="flow")(ask_the_writer)]))
    await sim.client().start(flow)
    return sim, "taken for the step's own timeout"


async def ask_the_writer(step: Step) -> str:
    return await step.prompt("write", "Write", agent="writer")


async def a_list_has_its_own_idea(simulation, patch):
    real = projection.project

    def project(db, address, event, sequence):
        real(db, address, event, sequence)
        if event.TOPIC == "submitted":
            db.execute("UPDATE submissions SET owner = ? WHERE id = ?", (event.principal, event.submission_id))

    patch.setattr(projection, "project", project)
    sim = simulation(App(agents=[Agent("helper", model=ScriptedModel(["Hello."]))], scopes=test_scopes.scopes()))
    for sender in ("ana", "ops"):
        await sim.client(sender).conversation("helper", "c").run_turn("Hi")
    return sim, r"is listed as \('ops'.*its own status is \('ana'"


async def the_console_offers_too_much(simulation, patch):
    patch.setattr(access, "is_among_its_deciders", lambda caller: ("1",))

    async def code(step: Step) -> None:
        await step.wait_for_approval("go")

    return await run_of(simulation, code), "the console is wrong on whether .* may decide"


async def a_timeline_misses_an_end(simulation, patch):
    patch.delattr(Timeline, "on_step_completed")

    async def code(step: Step) -> None:
        await step.do("fetch", str, 1)

    return await run_of(simulation, code), "the console shows step 'fetch' .* as open"


async def run_of(simulation, code):
    sim = simulation(App(workflows=[workflow(name="flow")(code)]))
    await sim.client().start("flow")
    return sim


async def tasks_are_in_no_order(simulation, patch):
    patch.setattr(ordering.OrderedTask, "__hash__", object.__hash__)
    patch.setattr(ordering, "OldestFirst", set)

    async def code(step: Step) -> None:
        done, _ = await asyncio.wait([asyncio.create_task(step.do("fetch", str, it)) for it in range(30)])
        for task in done:
            await step.do("handle", len, task.result())

    return await run_of(simulation, code), "same arguments to different steps"


async def generators_are_left_alone(simulation, patch):
    patch.setattr(Generators, "watching", contextmanager(lambda self: iter([None])))

    async def code(step: Step) -> None:
        async for _ in test_replay.paging([])(step):
            break

    return await run_of(simulation, code), "clean-up could run no step"


async def a_replay_is_not_quiet(simulation, patch):
    patch.setattr(loop, "silence", lambda wanted: nullcontext())

    async def code(step: Step) -> None:
        logging.getLogger("shop").warning("begun")
        await step.wait_for_signal("go")

    return await run_of(simulation, code), "a replay logs 'begun' again"


async def json_alone_is_stored(simulation, patch):
    patch.setattr(Codec, "pack", lambda self, value, what: Packed(self.encode(value, what)))

    def charge() -> Paid | Declined:
        return Declined(order="A")

    async def code(step: Step) -> None:
        await step.do("charge", charge)

    return await run_of(simulation, code), "another value than its function returned"


async def acting(simulation, **options):
    pay = action(name="pay", **options)(lambda: None)

    async def code(step: Step) -> None:
        await step.act("pay", pay, undo=lambda: None)
        await step.act("pay again", pay, undo=lambda: None)
        await step.wait_for_signal("go")

    sim = simulation(App(workflows=[workflow(name="flow")(code)], actions=[pay]))
    return sim, await sim.client().start("flow")


async def a_restart_makes_new_keys(simulation, patch):
    patch.setattr(Run, "first_ref", Run.ref)
    patch.setattr(Earlier, "same_call", lambda *_: None)
    patch.setattr(Earlier, "may_be_a_repeat", lambda *_: False)
    sim, run = await acting(simulation)
    await run.restart()
    return sim, "repeated pay after a restart"


async def a_key_is_undone_by_all_who_got_its_result(simulation, patch):
    patch.setattr(LedgerEntry, "undo", lambda self, ref, settled_in: [ledger.Undone(ref=ref)])
    sim, run = await acting(simulation, once_per=lambda it: 1)
    await run.cancel()
    return sim, "does not verify.*was undone before"


@pytest.mark.parametrize(
    "breakage",
    [
        a_restart_is_not_checked,
        an_approval_is_not_compared,
        an_action_has_no_guard,
        a_receipt_is_not_kept,
        a_receipt_is_not_looked_up,
        narrowing_is_ignored,
        a_refused_report_leaves_a_gap,
        a_failed_look_up_is_final,
        a_notice_claims,
        nothing_is_reserved,
        reservations_are_not_counted,
        a_providers_code_passes_for_ours,
        a_list_has_its_own_idea,
        the_console_offers_too_much,
        a_timeline_misses_an_end,
        tasks_are_in_no_order,
        generators_are_left_alone,
        a_replay_is_not_quiet,
        json_alone_is_stored,
        a_restart_makes_new_keys,
        a_key_is_undone_by_all_who_got_its_result,
        places_are_not_counted,
        uses_are_not_counted,
        a_place_is_not_given_back,
        a_place_is_counted_before_it_is_taken_up,
        nobody_watches_a_rate,
        an_inherited_lock_is_not_claimed,
        a_recent_read_passes_for_a_lease,
        a_child_leaves_its_tenant,
        dead_timers_run_out,
        the_input_is_not_spared,
        a_request_has_more_than_the_log,
    ],
)
async def test_the_check_notices_that(breakage, simulation, monkeypatch):
    sim, says = await breakage(simulation, monkeypatch)

    with pytest.raises(AssertionError, match=says):
        await sim.check()


async def test_a_child_that_ends_again_after_a_restart_owes_its_parent_nothing(simulation):
    writer = Agent("writer", model=ScriptedModel(["Done."], usage=test_prompts.CALL))

    @workflow(agent=writer)
    async def child(step: Step) -> str:
        return await step.prompt("write", "Write")

    @workflow
    async def parent(step: Step) -> str:
        return await step.child("child", child)

    sim = simulation(App(workflows=[parent, child], agents=[writer]))
    run = await sim.client().start(parent)
    (first,) = await sim.client().runs(workflow="child")
    await sim.client().get_run(child, first.id).restart()
    await run.restart()

    assert await run.result() == "Done."
    await sim.check()

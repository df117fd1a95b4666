"""Settled once: keys, locks, checks and doubt."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from actions.conftest import Refund
from perdure import ActionFailed, Agent, App, Context, PerdureError
from perdure_shared.actions.keys import fingerprint
from rig.messages_api import said
from rig.waiting import Gate, reaches, refused, until


def failing(error, times=1):
    left = [error] * times

    async def fail(ctx):
        if left:
            raise left.pop()

    return fail


async def test_one_key_is_paid_once_across_spellings_calls_conversations_replicas_and_deploys(shop):
    await shop.open(replicas=2)
    handles = await asyncio.gather(*(shop.ask(["A", 50], ["A", "50.00"]) for _ in range(5)))
    assert [await shop.told(handle) for handle in handles] == [[1, 1]] * 5

    await shop.open(approval=True)  # and no manager is asked about what is already paid

    assert await shop.told(await shop.ask(["A", 50.0])) == [1]
    assert len(shop.payments) == sum([len((await handle.result()).actions) for handle in handles]) == 1


async def test_without_once_per_each_call_has_its_own_key(shop):
    await shop.open(once_per=None)

    handle = await shop.ask(["A", 50], ["A", 50])

    assert sorted(await shop.told(handle)) == [1, 2]
    assert [(it.action, it.input) for it in (await handle.result()).actions] == [
        ("refund", {"order": "A", "amount": "50"})
    ] * 2


async def test_the_same_key_with_other_input_is_a_conflict(shop):
    await shop.open(once_per=lambda refund: refund.order)
    await shop.told(await shop.ask(["A", 50]))

    assert await shop.told(await shop.ask(["A", 60])) == ["conflict"]


def test_keys_are_canonical_and_never_change():
    noon = datetime(2026, 3, 1, 12, tzinfo=UTC)
    same = [(50, 50.0), (Decimal("5E+1"), Decimal("50.00")), ((1, 2), [1, 2]), ({1, 2}, {2, 1}), (0, -0.0)]
    same += [({"a": 1, "b": 2}, {"b": 2, "a": 1}), (noon, noon.astimezone(timezone(timedelta(hours=2))))]
    different = [(50, "50"), (1, True), (("a", "bc"), ("ab", "c")), (10**40, 10**40 + 1), (5, 50)]

    assert all(fingerprint(a) == fingerprint(b) for a, b in same)
    assert all(fingerprint(a) != fingerprint(b) for a, b in different)
    assert fingerprint("issue_refund", "key", ("A-2", 250)) == "84ca9d72ad6b08990d8beaa38b3bda62"


async def within_80(refund: Refund, ctx: Context):
    if refund.amount + sum(earlier.input.amount for earlier in ctx.settled) > 80:
        raise ActionFailed("more than the order's total")


async def test_refunds_of_50_and_60_race_on_an_order_of_80(shop):
    gate = Gate()
    shop.before_paying = lambda ctx: gate.wait()
    await shop.open(lock=lambda refund: refund.order, check=within_80, replicas=2)
    first = await shop.ask(["A", 50])
    await gate.reached()
    second, elsewhere = await shop.ask(["A", 60]), await shop.ask(["B", 60])
    assert (await reaches(second, "waiting")).waiting_for == ["refund waits for another attempt that holds its lock"]
    await gate.reached(2)

    gate.open()

    assert await shop.told(second) == ["refused"]
    assert await shop.told(await shop.ask(["A", 50])) == await shop.told(first)  # a repeat is not counted twice
    await elsewhere.result()
    assert sorted(payment[:2] for payment in shop.payments) == [("A", 50), ("B", 60)]


async def test_many_calls_under_one_lock_never_pass_the_total(shop):
    await shop.open(lock=lambda refund: refund.order, check=within_80, replicas=2)

    handles = await asyncio.gather(*(shop.ask(["A", 20 + n % 6], ["A", 5]) for n in range(12)))
    await asyncio.gather(*(handle.result() for handle in handles))

    amounts = [amount for _, amount, _ in shop.payments]
    assert 55 < sum(amounts) <= 80 and len(amounts) == len(set(amounts))


@pytest.mark.parametrize(
    ("check", "code"), [(lambda it: False, "refused"), (lambda it: "no", "refused"), (lambda it: 1 / 0, "check_failed")]
)
async def test_a_check_refuses_before_anyone_is_asked(shop, check, code):
    await shop.open(check=check, approval=True)

    assert await shop.told(await shop.ask(["A", 50])) == [code]
    assert not shop.payments and not await shop.rig.bare.events(type="approval_requested")


@pytest.mark.parametrize("rule", ["once_per", "approval", "permissions", "lock"])
@pytest.mark.parametrize("broken", [lambda refund: 1 / 0, asyncio.sleep])
async def test_a_rule_that_breaks_lets_nothing_through(shop, rule, broken):
    await shop.open(**{rule: broken})

    assert (await shop.told(await shop.ask(["A", 50])), shop.payments) == (["rule_failed"], [])


async def test_action_failed_frees_the_key(shop):
    shop.before_paying = failing(ActionFailed("card declined"))
    await shop.open(lock=lambda refund: refund.order)

    assert await shop.told(await shop.ask(["A", 50])) == ["action_failed"]
    assert "card declined" in shop.shown[0]["error"]["message"]
    assert await shop.told(await shop.ask(["A", 50])) == [1]


@pytest.mark.parametrize("happened", [True, False])
async def test_any_other_error_leaves_it_in_doubt_until_a_person_settles_it(shop, happened):
    shop.before_paying = failing(ConnectionError("reset"))
    await shop.open()
    handle = await shop.ask(["A", 50])
    doubt = await shop.doubt(handle)
    behind = await shop.ask(["A", 50])
    await reaches(behind, "waiting")
    await shop.rig.bare.drained()
    assert (doubt.error.type, await shop.ops.in_doubt(), shop.payments) == ("ConnectionError", [doubt], [])
    assert (await handle.status()).waiting_for == ["refund waits for its outcome, which is in doubt"]
    await refused(shop.rig.client.settle(doubt, happened=False), "forbidden")
    await refused(shop.ops.settle(doubt, happened=True, result="seven"), "invalid", "result")

    for _ in range(2):
        await shop.ops.settle(doubt, happened=happened, result=7 if happened else None, reason="asked the bank")

    assert await shop.told(handle) == [7 if happened else "action_failed"]
    assert await shop.told(behind) == [7 if happened else 1]
    await refused(shop.ops.settle(doubt, happened=not happened), "conflict", "says ops")
    assert not await shop.ops.in_doubt()


async def test_reconcile_is_asked_with_backoff_until_it_knows(shop):
    answers = iter([None, OSError("bank is down"), 9])

    def reconcile(refund: Refund, ctx: Context):
        assert ctx.idempotency_key == shop.payments[0][2]
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    shop.after_paying = failing(TimeoutError())
    await shop.open(reconcile=reconcile)

    assert (await shop.told(await shop.ask(["A", 50])), len(shop.payments)) == ([9], 1)
    assert [event["witness"] for event in await shop.rig.bare.events("ledger.>", "settled")] == ["reconcile"]


async def test_reconcile_frees_the_key_only_once_the_deadline_has_passed(shop):
    asked = []

    async def reconcile(refund: Refund, ctx: Context):
        asked.append(datetime.now(UTC) >= ctx.deadline)
        raise ActionFailed("the bank has no such payment")

    shop.before_paying = failing(OSError())
    await shop.open(reconcile=reconcile, timeout=2)

    assert await shop.told(await shop.ask(["A", 50])) == ["action_failed"]
    assert asked[0] is False and asked[-1] is True


async def test_an_idempotent_action_runs_again_with_the_same_key(shop):
    shop.after_paying = failing(OSError())
    await shop.open(idempotent=True)

    assert await shop.told(await shop.ask(["A", 50])) == [2]
    assert len({key for _, _, key in shop.payments}) == 1


async def test_an_action_that_outlives_its_timeout_keeps_its_key_and_its_late_result_settles_it(shop):
    release, calls = threading.Event(), []

    def slow(refund: Refund) -> int:
        calls.append(1)
        release.wait()
        return 5

    def reconcile(refund):
        raise ActionFailed("not there yet")

    await shop.open(slow, timeout=0.3, reconcile=reconcile)
    handle = await shop.ask(["A", 50])
    assert (await shop.doubt(handle)).error.type == "TimeoutError"
    behind = await shop.ask(["A", 50])
    await reaches(behind, "waiting")

    release.set()

    assert (await shop.told(handle), await shop.told(behind), calls) == ([5], [5], [1])


async def test_a_result_that_comes_after_a_person_denied_it_is_recorded_and_counts(shop):
    release = threading.Event()

    def slow(refund: Refund) -> int:
        release.wait()
        return 5

    await shop.open(slow, timeout=0.3, lock=lambda refund: refund.order, check=within_80)
    handle = await shop.ask(["A", 50], conversation="c")
    await shop.ops.settle(await shop.doubt(handle), happened=False)
    assert await shop.told(handle) == ["action_failed"]

    release.set()
    await shop.rig.bare.sees("agent.>", "action_corrected")

    assert await shop.told(await shop.ask(["A", 50], ["A", 60], conversation="c")) == [5, "refused"]
    assert any("is done: 5" in words for words in said(shop.api.requests[-1]))
    assert [it.output for it in (await handle.status()).actions] == [5]


@pytest.mark.parametrize("how", ["cancel", "clear"])
async def test_a_turn_that_ends_just_after_the_bank_paid_leaves_the_payment_in_the_ledger_and_the_history(shop, how):
    gate = Gate()
    shop.after_paying = lambda ctx: gate.wait()
    await shop.open()
    chat = shop.rig.client.conversation("support", "c")
    handle = await shop.ask(["A", 50], conversation="c")
    await gate.reached()

    await (handle.cancel() if how == "cancel" else chat.clear())
    gate.open()
    await shop.rig.bare.sees("agent.>", "action_ended")
    await chat.run_turn("Did it go through?")

    assert len(await shop.rig.bare.events("ledger.>", "settled")) == len((await handle.status()).actions) == 1
    assert "is done: 1" in said(shop.api.requests[-1])[-2]


async def test_a_call_that_is_cancelled_while_it_waits_for_the_lock_is_never_attempted(shop):
    gate = Gate()
    shop.before_paying = lambda ctx: gate.wait()
    await shop.open(lock=lambda refund: refund.order)
    first = await shop.ask(["A", 1])
    await gate.reached()
    second = await shop.ask(["A", 2])
    await reaches(second, "waiting")

    await second.cancel()
    await shop.rig.bare.sees("agent.>", "action_ended")
    gate.open()

    assert await shop.told(first) + await shop.told(await shop.ask(["A", 3])) == [1, 2]


async def test_a_shutdown_lets_an_effect_run_to_its_end(shop):
    gate = Gate()
    shop.after_paying = lambda ctx: gate.wait()
    await shop.open()
    handle = await shop.ask(["A", 50])
    await gate.reached()

    stopping = asyncio.create_task(shop.rig.stop("agent"))
    await asyncio.wait([stopping], timeout=0.5)
    gate.open()
    await stopping
    await shop.rig.start("agent")

    assert await shop.told(handle) == [1]
    assert not await shop.rig.bare.events("ledger.>", "doubted")


async def test_a_result_that_cannot_be_stored_still_settles(shop):
    await shop.open(lambda order, amount: object())

    (action,) = (await (await shop.ask(["A", 50])).result()).actions

    assert action.output.startswith("The action succeeded, but")
    await until(lambda: shop.rig.bare.events("ledger.>", "settled"))


def test_mistakes_are_refused_at_start_up():
    def build(*options, scopes=None):
        agents = [Agent(f"a{n}") for n in range(len(options))]
        for agent, given in zip(agents, options, strict=True):
            agent.action(name="pay", **given)(lambda amount: None)
        return App(agents=agents, scopes=scopes)

    for options, says in [
        ([{"permissions": ["pay"]}], "needs scopes="),
        ([{"once_pre": print}], "once_pre is not an option"),
        ([{"once_per": "amount"}], "must be a function"),
        ([{"approver_scope": "pay"}], "does nothing without approval"),
        ([{}, {}], "two actions are named"),
    ]:
        with pytest.raises(PerdureError, match=says):
            build(*options)


@pytest.mark.parametrize("rule", ["approval", "permissions"])
async def test_a_rule_that_finds_nothing_lets_nothing_through(shop, rule):
    await shop.open(**{rule: lambda refund: {}.get(refund.order)})

    assert (await shop.told(await shop.ask(["A", 50])), shop.payments) == (["rule_failed"], [])


async def test_a_retry_that_fails_cleanly_does_not_free_what_the_first_attempt_may_have_paid(shop):
    async def refuse_retries(ctx):
        if ctx.attempt == 2:
            raise ActionFailed("connection refused")

    shop.before_paying, shop.after_paying = refuse_retries, failing(ConnectionResetError())
    await shop.open(idempotent=True)

    assert await shop.told(await shop.ask(["A", 50])) == [2]
    assert not await shop.rig.bare.events(type="freed")


async def test_an_idempotent_action_is_not_retried_once_its_scope_is_gone(shop):
    async def revoke(ctx):
        shop.scopes["ana"] = set()
        raise ConnectionResetError

    shop.before_paying = revoke
    await shop.open(idempotent=True)

    await shop.doubt(await shop.ask(["A", 50]))

    assert len(await shop.rig.bare.events(type="attempted")) == 1


async def test_a_late_result_settles_the_key_also_while_another_call_has_it(shop):
    first, second = Gate(), Gate()

    async def slow_then_failing(ctx):
        if not first.arrivals:
            return await first.wait()
        await second.wait()
        raise ActionFailed("declined")

    shop.before_paying = slow_then_failing
    await shop.open(timeout=0.3)
    await shop.ops.settle(await shop.doubt(await shop.ask(["A", 50])), happened=False)
    other = await shop.ask(["A", 50])
    await second.reached()

    first.open()  # its timeout did not cancel it
    await shop.rig.bare.sees("ledger.>", "late_result")
    second.open()

    assert await shop.told(other) == ["action_failed"]
    assert (await shop.told(await shop.ask(["A", 50])), len(shop.payments)) == ([1], 1)


@pytest.mark.parametrize("found", [[], "", {"error": "not found"}])
async def test_a_reconciler_that_finds_something_empty_or_of_another_type_settles_nothing(shop, found):
    shop.before_paying = failing(ConnectionResetError())
    await shop.open(reconcile=lambda refund: found)
    handle = await shop.ask(["A", 50])

    await shop.doubt(handle)

    assert (await handle.status()).actions == []

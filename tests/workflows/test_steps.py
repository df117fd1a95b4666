"""`step.do`: results, retries, timeouts and compensations."""

import asyncio
import itertools
import random
import sys
import threading
from datetime import date
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel, Field, FutureDatetime, SecretStr

from perdure import Context, NonRetryable, PerdureError, Retry, RunFailed, Step, StepFailed, workflow
from perdure_shared import limits
from perdure_shared.ports import Entropy
from rig.waiting import Gate, reaches, refused, until

QUICK = Retry(retries=2, delay=0.01)
ONCE = Retry(retries=0)


class Invoice(BaseModel):
    total: Decimal
    due: date


async def outcome(rig, flow, *input):
    return await (await (await rig.serve(flow)).start(flow, *input)).result()


async def test_a_result_has_its_functions_return_type_the_first_time_and_on_replay(rig):
    seen, calls = [], []

    def make(total: str) -> Invoice:
        calls.append(threading.current_thread())
        return Invoice(total=total, due="2026-03-01")

    async def pair() -> tuple[int, set[str]]:
        return 1, {"a"}

    @workflow
    async def typed(step: Step) -> Invoice:
        invoice = await step.do("make", make, "9.50")
        seen.append((invoice.model_copy(), await step.do("pair", pair), await step.do("untyped", lambda: (1, 2))))
        invoice.total += 1  # must not reach the log's copy
        await step.sleep("pause", 0.01)
        return invoice

    assert await outcome(rig, typed) == Invoice(total="10.50", due="2026-03-01")
    assert seen == [(Invoice(total="9.50", due="2026-03-01"), (1, {"a"}), [1, 2])] * len(seen)
    assert len(calls) == 1 and calls[0] is not threading.current_thread()


async def test_a_step_is_retried_with_one_idempotency_key(rig):
    attempts = []

    async def flaky(ctx: Context, word: str) -> str:
        attempts.append(ctx)
        if ctx.attempt < 3:
            raise ConnectionError
        return word

    @workflow
    async def patient(step: Step) -> str:
        return await step.do("call", flaky, "through", retry=QUICK)

    assert await outcome(rig, patient) == "through"
    assert [ctx.attempt for ctx in attempts] == [1, 2, 3]
    assert {(ctx.idempotency_key, ctx.principal) for ctx in attempts} == {(attempts[0].idempotency_key, "ana")}


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(KeyError("sku"), 3), (NonRetryable("sku"), 1), (SystemExit("sku"), 3), (asyncio.CancelledError("sku"), 3)],
)
async def test_a_failure_is_step_failed_with_the_originals_type_message_and_traceback(rig, error, attempts):
    calls = []

    async def look_up():
        calls.append(1)
        raise error

    @workflow
    async def catching(step: Step) -> list:
        try:
            await step.do("look", look_up, retry=QUICK)
        except StepFailed as failed:
            await step.sleep("pause", 0)
            return [failed.type, "sku" in failed.message, "in look_up" in failed.traceback]

    assert await outcome(rig, catching) == [type(error).__name__, True, True]
    assert len(calls) == attempts


async def test_a_backoff_is_a_timer_that_holds_no_slot(rig):
    @workflow
    async def failing(step: Step) -> None:
        await step.do("divide", lambda: 1 / 0)

    client = await rig.serve(failing, concurrency=1)

    for run in [await client.start(failing) for _ in range(3)]:
        (step,) = (await reaches(run, "waiting")).steps
        assert step.error.type == "ZeroDivisionError"
        assert 10 <= (step.deadline - step.started_at).total_seconds() < 20


def test_backoffs():
    def pauses(retry):
        return [retry.pause_after(n, OSError(), Entropy(random.Random(n))) for n in range(1, 7)]

    *default, last = pauses(Retry())
    assert last is None and all(10 * 2**n < pause <= 12.5 * 2**n for n, pause in enumerate(default))
    assert pauses(Retry(3, "2s", "constant")) == [2, 2, 2, None, None, None]
    assert pauses(Retry(6, 2, "linear", max_delay=9)) == [2, 4, 6, 8, 9, 9]
    assert pauses(Retry(backoff=lambda attempt, error: "1m" if attempt < 3 else None))[:3] == [60, 60, None]


async def test_a_step_that_fails_once_and_then_hangs_times_out_while_others_go_on(rig):
    release = threading.Event()

    def stubborn(ctx: Context) -> None:
        if ctx.attempt == 1:
            raise OSError
        release.wait()

    @workflow
    async def hanging(step: Step, hang: bool) -> None:
        await step.do("work", stubborn if hang else lambda: None, timeout=0.5 if hang else 60, retry=Retry(1, 0))

    client = await rig.serve(hanging)
    hung = await client.start(hanging, True)
    await (await client.start(hanging, False)).result()

    with pytest.raises(RunFailed, match=r"TimeoutError: timed out after 0\.5 s"):
        await hung.result()
    release.set()


async def test_a_result_that_does_not_fit_its_annotation_fails_without_a_retry(rig):
    async def liar() -> int:
        return "seven"

    @workflow
    async def lying(step: Step) -> None:
        await step.do("count", liar)

    await refused(outcome(rig, lying), "invalid", "the result of step 'count'")


async def test_a_step_inside_a_step_is_a_clear_error(rig):
    @workflow
    async def nested(step: Step) -> None:
        await step.do("outer", partial(step.sleep, "inner", 1))

    await refused(outcome(rig, nested), "nested_step", "inside a step")


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (lambda: asyncio.to_thread(print), "move that into step.do"),
        (lambda: asyncio.Event().wait(), "not a step"),
        (lambda: sys.exit(3), "SystemExit"),
    ],
)
async def test_code_that_cannot_be_durable_errors_its_run(rig, body, says):
    @workflow
    async def improper(step: Step) -> None:
        await body()

    with pytest.raises(RunFailed, match=says):
        await outcome(rig, improper)


async def test_a_run_has_a_bounded_number_of_steps(rig, monkeypatch):
    monkeypatch.setattr(limits, "STEPS_PER_RUN", 10)

    @workflow
    async def endless(step: Step) -> None:
        while True:
            await step.now()

    await refused(outcome(rig, endless), "too_large", "may have 10 steps")
    assert len(await rig.bare.events(type="step_completed")) == 10


def booking(undone, ending):
    @workflow
    async def trip(step: Step) -> None:
        for part in ("flight", "hotel"):
            await step.do("book", str.upper, part, undo=lambda booked: undone.append(booked))
        await step.do("mail", lambda: None)
        await ending(step)

    return trip


async def test_compensations_run_in_reverse_when_a_run_errors(rig):
    undone = []
    trip = booking(undone, lambda step: step.do("pay", lambda: 1 / 0, retry=ONCE, undo=lambda: undone.append("pay")))

    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        await outcome(rig, trip)

    assert undone == ["HOTEL", "FLIGHT"]


async def test_compensations_run_after_a_cancel_in_a_process_that_never_saw_the_steps(rig):
    undone = []
    trip = booking(undone, lambda step: step.wait_for_signal("never"))
    run = await (await rig.serve(trip)).start(trip)
    await reaches(run, "waiting")
    await rig.deploy(trip)

    await run.cancel()

    await reaches(run, "cancelled")
    assert undone == ["HOTEL", "FLIGHT"]
    await refused(run.restart(from_step="mail"), "conflict", "'book' was undone")


async def test_compensations_are_durable_and_one_that_fails_does_not_stop_the_rest(rig):
    gate, undone = Gate(), []

    async def slow_undo():
        await gate.wait()
        undone.append("slow")

    @workflow
    async def saga(step: Step) -> None:
        await step.do("a", int, undo=lambda: undone.append("a"))
        await step.do("b", int, undo=slow_undo)
        await step.do("c", int, undo=lambda: undone.append("c") or 1 / 0, retry=Retry(1, 0))
        raise ValueError("the original")

    run = await (await rig.serve(saga)).start(saga)
    await gate.reached()
    await rig.deploy(saga)
    gate.open()

    with pytest.raises(RunFailed, match="ValueError: the original"):
        await run.result()
    assert undone == ["c", "c", "slow", "a"]
    assert [(it.id, it.status) for it in (await run.status()).steps[3:5]] == [
        ("c#undo", "failed"),
        ("b#undo", "completed"),
    ]


async def test_a_thread_that_a_cancel_cannot_interrupt_is_waited_for_and_undone(rig):
    began, release, undone = threading.Event(), threading.Event(), []

    def charge() -> str:
        began.set()
        release.wait()
        return "charge-1"

    @workflow
    async def shop(step: Step) -> None:
        await step.do("charge", charge, undo=undone.append)
        await step.do("ship", undone.append, "shipped")

    run = await (await rig.serve(shop)).start(shop)
    await until(began.is_set)
    await run.cancel()
    release.set()

    await reaches(run, "cancelled")
    assert undone == ["charge-1"]


async def test_a_thread_that_the_code_stopped_waiting_for_is_still_undone(rig):
    release, undone = threading.Event(), []

    @workflow
    async def shop(step: Step) -> None:
        await step.race(step.do("book", release.wait, undo=lambda: undone.append("book")), step.sleep("limit", 0.05))
        await step.do("release", release.set)
        raise ValueError

    await refused(outcome(rig, shop), "exception")

    assert undone == ["book"]


async def test_as_completed_takes_tasks_but_not_coroutines(rig):
    @workflow
    async def racing(step: Step, wrap: bool) -> int:
        steps = [step.do("echo", int, 7)]
        return sum([await it for it in asyncio.as_completed(list(map(asyncio.create_task, steps)) if wrap else steps)])

    assert await outcome(rig, racing, True) == 7
    await refused(outcome(rig, racing, False), "invalid", "no fixed order")


async def test_values_that_a_replay_would_change_are_pinned_or_refused(rig):
    ticks = itertools.count()

    class Params(BaseModel):
        at: int = Field(default_factory=lambda: next(ticks) // 4)

    class Login(BaseModel):
        password: SecretStr

    class Meeting(BaseModel):
        at: FutureDatetime

    @workflow
    async def drifting(step: Step, params: Params) -> None:
        for _ in range(5):
            assert await step.do("keep", lambda: params.at) == params.at
        await step.do("login", lambda: Login(password="x"))

    async def expiring(step: Step, meeting: Meeting) -> None: ...

    await refused(outcome(rig, drifting, {}), "invalid", "holds a secret")
    with pytest.raises(PerdureError, match="future time"):
        workflow(expiring)


async def test_what_the_only_replica_handed_back_does_not_wait_for_its_lease(rig):
    gate = Gate()

    @workflow
    async def held(step: Step) -> None:
        await step.do("a", gate.wait)

    client = await rig.serve(held, lease=600)
    runs = [await client.start(held) for _ in range(3)]
    await gate.reached(3)

    await rig.deploy(held)

    await gate.reached(6)
    gate.open()
    assert [await run.result() for run in runs] == [None] * 3

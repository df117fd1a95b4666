"""Values that JSON alone would change, what the log holds of them, and what a sender may not do with a note."""

import json
import sys
import typing
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, field_validator

from perdure import Agent, App, Context, RunFailed, Step, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.waiting import reaches, refused
from values.kinds import BERLIN, Box, Cents, Declined, Level, Money, Paid


class Row(typing.TypedDict):
    total: Decimal


async def result_of(simulation, annotation, value):
    calls = []

    def produce() -> annotation:
        calls.append(1)
        return value

    @workflow
    async def flow(step: Step) -> annotation:
        return await step.do("produce", produce)

    sim = simulation(App(workflows=[flow]))
    try:
        return await (await sim.client().start(flow)).result()
    finally:
        assert len(calls) == 1
        await sim.check()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Paid | Declined, Declined(order="A")),
        (Money, Money(currency="JPY")),
        (Cents, Cents(amount=5)),
        (Annotated[int, AfterValidator(lambda dollars: dollars * 100)], 500),
        (Literal[1] | Level, Level.LOW),
        (bytes, b"\x89PNG\xff"),
        (Any, {"file": b"\xff"}),
        (Row, {"total": Decimal("1.50")}),
    ],
)
async def test_a_result_arrives_as_it_was_returned(simulation, annotation, value):
    assert repr(await result_of(simulation, annotation, value)) == repr(value)


async def test_a_time_keeps_its_zone_across_a_change_of_clocks(simulation):
    arrived = await result_of(simulation, datetime, datetime(2026, 3, 28, 9, tzinfo=BERLIN))

    assert (arrived + timedelta(days=1)).astimezone(BERLIN).hour == 9


@pytest.mark.parametrize(
    ("annotation", "value", "arrives"),
    [
        (Cents, {"amount": 5}, Cents(amount=5)),
        (Decimal, 5, Decimal(5)),
        (list[int], (it for it in ("1", 2)), [1, 2]),
        (Annotated[str, AfterValidator(str.lower)], "ABC", "abc"),
        (Paid, Declined(order="A"), Paid(order="A")),
        (Any, (Decimal(1), Paid(order="A")), ["1", {"order": "A"}]),
        (dict, {1: (2,)}, {"1": [2]}),
    ],
)
async def test_an_annotation_still_coerces_once_and_where_it_says_nothing_json_arrives(
    simulation, annotation, value, arrives
):
    assert repr(await result_of(simulation, annotation, value)) == repr(arrives)


class Login(BaseModel):
    key: bytes
    password: SecretStr


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (dict[int | str, int], {1: 1, "1": 2}, "the result of step 'produce'"),
        (Login, Login(key=b"\xff", password="x"), "cannot be stored"),
        (list[Paid], [Paid(order="A").model_copy(update={"order": 7})], r"0\.order"),
    ],
)
async def test_what_cannot_be_kept_is_refused_once_by_name(simulation, annotation, value, says):
    with pytest.raises(RunFailed, match=says):
        await result_of(simulation, annotation, value)


async def test_a_type_that_cannot_be_stored_is_refused_before_the_effect(simulation):
    class Unfinished(BaseModel):
        part: "Missing"  # noqa: F821

    def produce() -> Unfinished:
        raise AssertionError("it ran")

    @workflow
    async def flow(step: Step) -> None:
        await step.do("produce", produce)

    with pytest.raises(RunFailed, match="Missing"):
        await (await simulation(App(workflows=[flow])).client().start(flow)).result(timeout=1)


async def test_an_action_its_check_and_its_approver_get_the_input_as_it_was_validated_once(simulation):
    seen = []
    clerk = Agent("clerk", model=ScriptedModel([tool_call("pay", amount=5), tool_call("pay", amount=7), "Done."]))

    @clerk.action(approval=lambda it: it.amount == 500, lock=lambda it: 1)
    def pay(cents: Cents) -> Paid | Declined:
        seen.append(cents.amount)
        return Declined(order="A")

    @pay.check
    def look_back(cents: Cents, ctx: Context) -> None:
        seen.extend((it.input.amount, it.output) for it in ctx.settled)

    sim = simulation(App(agents=[clerk]))
    turn = await sim.client().conversation(clerk).run_turn("Pay", "submit")
    await sim.restart("agent")
    (approval,) = await sim.client().approvals()
    await sim.client().approve(approval)

    await turn.result()
    assert approval.input == {"amount": 500}
    assert seen == [500, (500, Declined(order="A")), (500, Declined(order="A")), 700]
    await sim.check()


class Order(BaseModel):
    amount: int = Field(gt=0)
    discount: int = 0

    @field_validator("discount")
    @classmethod
    def capped(cls, discount):
        return min(discount, 10)


class Anything(Order):
    amount: int


@workflow
async def ordering(step: Step, order: Order) -> Order:
    return await step.wait_for_signal("change", output=Order)


@workflow
async def settling(step: Step, outcome: Paid | Declined | Order) -> Paid | Declined | Order:
    return outcome


FORGED = [
    {"class": "Order", "fields": {"amount": [-5, None]}},
    {"class": "Order", "fields": {"discount": [99, None]}},
    {"class": "Order", "fields": {"amount": [-5, None]}, "whole": True},
    {"class": "Order", "fields": {}, "value": {"amount": -5}},
    {"class": "Anything", "fields": {}, "value": {"amount": -5}},
    {"class": "Order", "fields": 7},
    {"class": "Order", "fields": {"amount": ["??", {"type": "base64"}]}},
]


async def test_a_senders_note_gets_nothing_past_the_validators(rig):
    client = await rig.serve(ordering)
    run = await client.start(ordering, Order(amount=1), id="r")

    for exact in FORGED:
        receipt = await rig.bare.command("workflow.ordering.start", {"input": {"amount": 1}, "exact": exact})
        assert receipt["error"]["code"] == "invalid", exact
        change = {"id": "r", "name": "change", "payload": {"amount": 1}, "exact": exact}
        assert (await rig.bare.command("workflow.ordering.signal", change))["ok"]

    await rig.bare.sees("workflow.ordering.r", "signal_rejected", len(FORGED))
    await reaches(run, "waiting")


async def test_what_people_read_of_an_input_is_what_the_code_gets(rig):
    await rig.serve(ordering)
    exact = {"class": "Order", "fields": {"amount": [1_000, None]}}

    await rig.bare.command("workflow.ordering.start", {"input": {"amount": 1}, "exact": exact})

    assert (await rig.bare.events(type="started"))[0]["input"]["amount"] == 1_000


async def test_the_log_holds_plain_json_and_no_name_in_it_is_imported(rig):
    client = await rig.serve(settling)
    await (await client.start(settling, Order(amount=1), id="plain")).result()
    await (run := await client.start(settling, Declined(order="A"), id="noted")).result()
    exact = {"class": "this.Zen", "fields": {}}
    receipt = await rig.bare.command("workflow.settling.start", {"input": {"order": "A"}, "exact": exact})

    assert "exact" not in json.dumps(await rig.bare.events("workflow.settling.plain"))
    (completed,) = await rig.bare.events("workflow.settling.noted", "completed")
    assert completed["output"] == {"order": "A"}
    assert completed["exact"] == {"class": "Declined", "fields": {}, "rivals": ["Declined", "Order", "Paid"]}
    assert (await run.status()).output == {"order": "A"} == await client.get_run("settling", "noted").result()
    assert receipt["ok"] and "this" not in sys.modules


class Refunded(BaseModel):
    order: str


@pytest.mark.parametrize("inside", [lambda it: it, lambda it: Box[it]], ids=["alone", "in a field"])
@pytest.mark.parametrize(
    ("returned", "deployed", "arrives"),
    [
        (Declined, Paid | Refunded, None),
        (Declined, Paid, None),
        (Paid, Declined, None),
        (Paid, Declined | Paid, "Paid"),
        (Paid, Refunded | Paid | Declined, "Paid"),
    ],
)
async def test_a_deploy_that_edits_a_union_keeps_a_results_class_or_stalls(
    simulation, inside, returned, deployed, arrives
):
    def app(annotation):
        def charge() -> annotation:
            outcome = returned(order="A")
            return annotation(item=outcome) if hasattr(annotation, "model_fields") else outcome

        @workflow
        async def flow(step: Step) -> str:
            outcome = await step.do("charge", charge)
            await step.wait_for_signal("go")
            return type(getattr(outcome, "item", outcome)).__name__

        return App(workflows=[flow])

    sim = simulation(app(inside(Paid | Declined)))
    run = await sim.client().start("flow")
    await sim.restart("workflow", app(inside(deployed)))
    await run.signal("go")

    if arrives:
        assert await run.result() == arrives
    else:
        await refused(run.result(), "stuck", f"it was a '{returned.__name__}'")


class Early(BaseModel):
    part: "Late"


@workflow
async def forward(step: Step, early: Early) -> str:
    return early.part.name


class Late(BaseModel):
    name: str


async def test_a_model_may_name_a_class_that_is_defined_after_its_workflow(simulation):
    run = await simulation(App(workflows=[forward])).client().start(forward, {"part": {"name": "late"}})

    assert await run.result() == "late"

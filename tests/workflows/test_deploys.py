"""Deploys strand nothing: code that fits goes on, and code that does not stalls its run until it is mended."""

from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import Agent, Step, workflow
from perdure.testing import ScriptedModel
from perdure_workflow import stalls
from rig.waiting import reaches

calls = []


class Quote(BaseModel):
    price: int


class Renamed(BaseModel):
    cost: int


def quote() -> Quote:
    calls.append("quote")
    return Quote(price=5)


def renamed() -> Renamed:
    calls.append("renamed")
    return Renamed(cost=5)


pricer = Agent("pricer", model=ScriptedModel([Quote(price=1)]))
order = workflow(name="order", agent=pricer)


@order
async def original(step: Step) -> int:
    first = await step.do("quote", quote)
    second = await step.prompt("ask", "Price?", output=Quote)
    await step.wait_for_signal("go")
    return first.price + second.price


@order
async def edited(step: Step) -> int:
    # A comment, other words, another order, a report, and a step after all that has happened.
    await step.report_progress("starting")
    second = await step.prompt("ask", "What is the price?", output=Quote, timeout="1h")
    first = await step.do("quote", quote)
    await step.wait_for_signal("go")
    return await step.do("add", sum, [first.price, second.price])


@order
async def new_name(step: Step) -> int:
    return (await step.do("price", quote)).price


@order
async def new_result_type(step: Step) -> int:
    return (await step.do("quote", renamed)).cost


@order
async def new_answer_type(step: Step) -> int:
    await step.do("quote", quote)
    return (await step.prompt("ask", "Price?", output=Renamed)).cost


@order
async def new_kind(step: Step) -> int:
    await step.sleep("quote", 1)


@order
async def new_bug(step: Step) -> int:
    return (await step.do("quote", quote)).prise


@order
async def patched(step: Step) -> int:
    extra = await step.do("extra", lambda: 100) if step.patched("extra") else 0
    assert await step.patched("extra") == bool(extra)
    return extra + await original.fn(step)


@pytest.fixture
async def run(rig):
    calls.clear()
    run = await (await rig.serve(pricer, original)).start(original, id="r")
    await rig.bare.sees("workflow.>", "step_started", 3)
    return run


async def test_edits_that_keep_step_names_just_work(rig, run):
    await rig.deploy(pricer, edited)
    await run.signal("go")

    assert (await run.result(), calls) == (6, ["quote"])


@pytest.mark.parametrize(
    ("code", "step", "says"),
    [
        (new_name, "quote", "asks for 'price' instead"),
        (new_result_type, "quote", "result.cost: Field required"),
        (new_answer_type, "ask", "result.cost: Field required"),
        (new_kind, "quote", "was a do"),
        (new_bug, "ask", "raises AttributeError"),
    ],
)
async def test_code_that_no_longer_fits_stalls_the_run_until_it_is_mended(rig, run, monkeypatch, code, step, says):
    is_resumed = code is not new_name  # that one is left to go on by itself
    if is_resumed:  # or it could end before the resume came, and prove nothing about it
        monkeypatch.setattr(stalls, "_FIRST_LOOK_AGAIN", timedelta(minutes=5))
    await rig.deploy(pricer, code)
    await run.signal("go")

    message = (await reaches(run, "stalled")).error.message
    assert all(words in message for words in ("run 'r'", f"step {step!r}", says, "step.patched()"))

    await rig.deploy(pricer, original)
    if is_resumed:
        await run.resume()
    assert (await run.result(), calls) == (6, ["quote"])


async def test_patched_sends_old_runs_one_way_and_new_runs_the_other(rig, run):
    await rig.deploy(pricer, patched)
    new = await rig.client.start(patched, id="new")
    await rig.bare.sees("workflow.order.new", "answered")
    await rig.deploy(pricer, patched)

    for each in (run, new):
        await each.signal("go")

    assert (await run.result(), await new.result()) == (6, 106)


async def test_a_run_whose_undo_is_gone_stalls_until_it_is_cancelled_again(rig):
    def version(undo):
        @order
        async def saga(step: Step) -> None:
            await step.do("book", int, undo=undo)
            await step.wait_for_signal("never")

        return saga

    run = await (await rig.serve(version(print))).start("order")
    await reaches(run, "waiting")
    await rig.deploy(version(None))

    await run.cancel()
    assert "must be undone" in (await reaches(run, "stalled")).error.message
    await run.cancel()

    await reaches(run, "cancelled")


async def test_removing_a_report_does_not_swallow_a_later_one(rig):
    def version(announces):
        @order
        async def reporting(step: Step) -> None:
            if announces:
                await step.update_state({"status": "drafting"})
            await step.wait_for_signal("go")
            await step.update_state({"status": "final"})

        return reporting

    client = await rig.serve(pricer, version(True))
    run = await client.start("order", origin={"agent": "pricer", "conversation": "c"})
    await reaches(run, "waiting")
    await rig.deploy(pricer, version(False))

    await run.signal("go")
    await run.result()
    await rig.bare.drained()

    assert await client.conversation(pricer, "c").state() == {"status": "final"}

"""`alerts={"ended": ...}` tells other systems of every run's and turn's end."""

import json

import nats
import pytest
from nats.errors import TimeoutError as Silence

from docs.pages import examples, run
from operations.conftest import composed  # noqa: F401
from perdure import Agent, App, NatsSubject, Step, workflow
from perdure.hosting.serving import build_service
from perdure.testing import ScriptedModel, crash_everywhere, tool_call
from perdure_shared import limits
from perdure_shared.jetstream.host import Host

helper = Agent("helper", model=ScriptedModel(lambda it: tool_call("pay") if "Pay" in str(it.messages) else "Done."))
helper.action(name="pay", approval=True)(lambda: None)


@workflow
async def job(step: Step, how: str) -> str:
    if how == "wait":
        await step.wait_for_signal("never")
    if how == "continue":
        await step.continue_as_new("well")
    if how == "badly":
        raise ValueError("no such order")
    return "x" * limits.NOTICE_OUTPUT_BYTES if how == "large" else how


def app_with(alerts, channel=lambda notice: None):
    return App(workflows=[job], agents=[helper], channels={"billing": channel}, alerts=alerts)


async def test_every_end_is_told_with_its_data(simulation):
    sim = simulation(app_with({"ended": "billing", "errored": "billing"}))
    client = sim.client("ana")
    for how in ("continue", "badly", "large"):
        await client.start(job, how, id=how, metadata={"order": how})
    await (await client.start(job, "wait", id="wait")).cancel("changed my mind")
    chat = client.conversation(helper, "c")
    await chat.run_turn("Hi", metadata={"n": 1})
    await (await chat.run_turn("Pay", "submit")).cancel()
    await sim.check()

    ended = [it for it in sim.notices if it.type == "ended"]
    well, badly, large, cancelled, turn, aborted = (it.data for it in ended)
    assert {it.principal for it in ended} == {"ana"} and [it.data for it in sim.notices if it not in ended] == [None]
    assert (well["status"], well["output"], well["generation"]) == ("completed", "well", 2)
    assert (well["workflow"], well["id"], well["metadata"]) == ("job", "continue", {"order": "continue"})
    assert (badly["status"], badly["error"]["message"]) == ("errored", "no such order")
    assert (large["output"], large["output_left_out"]) == (None, True)
    assert (cancelled["status"], cancelled["error"]["message"]) == ("cancelled", "changed my mind")
    assert (turn["status"], turn["output"], turn["conversation"], turn["metadata"]) == (
        "completed",
        "Done.",
        "c",
        {"n": 1},
    )
    assert aborted["status"] == "aborted"


async def test_one_channels_name_still_routes_only_what_needs_a_person(simulation):
    sim = simulation(app_with("billing"))
    for how in ("well", "badly"):
        await sim.client().start(job, how)

    assert [it.type for it in sim.notices] == ["errored"] and "data" not in sim.notices[0].model_dump()


async def test_a_crash_at_any_point_loses_no_end():
    async def scenario(sim):
        await sim.client().start(job, "well")
        await (await sim.client().start(job, "wait")).cancel()
        await sim.heal()
        assert sorted(it.data["status"] for it in sim.notices) == ["cancelled", "completed"]

    assert await crash_everywhere(app_with({"ended": "billing"}), scenario) > 20


READ_BY_TWO = """
from perdure import App, NatsSubject
app = App(channels={"billing": NatsSubject("shop.ended", readers=["billing", "crm"])})
"""


async def test_on_a_secured_deployment_another_team_reads_them_durably_and_nothing_else(composed):  # noqa: F811
    (composed.folder / "app.py").write_text(READ_BY_TWO)
    await composed.secure("app.py:app", "--sender", "ana")
    await composed.secure()  # which knows no app, and leaves the readers as they are
    await composed.start_nats()
    app = app_with({"ended": "billing"}, NatsSubject("shop.ended", readers=["billing", "crm"]))
    denied = []

    def serving(name):
        return Host(
            name, composed.settings_of(f"_{name}"), lambda it: build_service(name, app, it), lambda: None
        ).running()

    async def connect():
        async def note(error):
            denied.append(str(error))

        inbox = "perdure.reply._reader_billing"
        return await nats.connect(
            composed.url, user="_reader_billing", password=password, inbox_prefix=inbox, error_cb=note
        )

    password = composed.env_of("_reader_billing")["PERDURE_NATS_PASSWORD"]
    as_in_the_docs = run(examples("notices")[-1])
    async with serving("workflow"), serving("notifier"), composed.client("ana") as ana:
        for id in ("first", "second"):
            await (await ana.start(job, "well", id=id)).result()
            assert json.loads(await as_in_the_docs.read_one(composed.url, password))["data"]["id"] == id

        connection = await connect()
        for subject in (
            "perdure.read.CONSUMER.MSG.NEXT.PERDURE_OUT_shop_ended.crm",
            "perdure.read.CONSUMER.MSG.NEXT.PERDURE_LOG.notifier",
            "perdure.cmd._reader_billing.workflow.job.start",
        ):
            with pytest.raises(Silence):
                await connection.request(subject, b"1", 0.2)
        await connection.flush()
        await connection.close()
    assert len(denied) == 3 and all("permissions violation" in it.lower() for it in denied)

"""Schedules on real services."""

import asyncio
import itertools
import json
import sys
from datetime import datetime
from urllib.request import urlopen

from pydantic import BaseModel

from perdure import Agent, App, Schedule, Step, workflow
from perdure.testing import ScriptedModel
from perdure_notifier.schedules.ticker import Ticker
from perdure_shared.domain.address import Address
from perdure_shared.store.repository import Repository
from rig.messages_api import said
from rig.processes import ROOT, perdure
from rig.waiting import refused, until

TICKS = "schedule.job.ticks"


class Params(BaseModel):
    word: str


@workflow
async def echo(step: Step, params: Params) -> str:
    if params.word == "fail":
        raise ValueError("on purpose")
    return step.metadata["tick"]


def app_with(word="a", when="1s", scopes=None, **options):
    schedule = Schedule("job", when, workflow=echo, input=Params(word=word), **options)
    return App(workflows=[echo], schedules=[schedule], scopes=scopes)


async def words(rig):
    return [it["input"]["word"] for it in await rig.bare.events("workflow.>", "started")]


async def test_three_replicas_restart_five_times_and_each_tick_starts_one_run(cluster):
    await cluster.serve("ticking", ["workflow", "notifier", "notifier", "notifier"])
    for _ in range(5):
        await cluster.bare.sees(TICKS, "ticked", len(await cluster.bare.events(TICKS, "ticked")) + 1)
        await cluster.alive("notifier")[0].stop(grace=0)
        await cluster.start("notifier")
    await cluster.bare.sees(TICKS, "ticked", len(await cluster.bare.events(TICKS, "ticked")) + 1)
    await cluster.client.schedule("job").pause()
    ticked = [it["due"] for it in await cluster.bare.events(TICKS, "ticked")]
    await cluster.bare.sees("workflow.>", "completed", len(ticked))

    seconds = sorted(datetime.fromisoformat(tick).timestamp() for _, _, tick in cluster.entries())
    assert len(seconds) == len(ticked) > 5
    assert {later - earlier for earlier, later in itertools.pairwise(seconds)} == {1}


async def test_a_failed_tick_does_not_stop_the_next(rig):
    await rig.serve(app=app_with("fail"))

    ended = await rig.bare.sees(TICKS, "tick_ended", 2)

    assert {it["error"]["message"] for it in ended} == {"it is errored"}


async def test_a_turn_on_a_schedule_is_typed_and_acts_as_its_principal(rig):
    bot = Agent("bot", model=ScriptedModel([Params(word="done")]))
    schedule = Schedule("job", "yearly", agent=bot, input="Go", output=Params, conversation="c", principal="ana")
    client = await rig.serve(app=App(agents=[bot], schedules=[schedule], scopes={"ops": {"perdure:operate"}}))
    await refused(client.schedule("job").trigger(), "forbidden")

    id = await (await rig.client_of("ops")).schedule("job").trigger()

    await rig.bare.sees(TICKS, "tick_ended")
    status = await client.conversation(bot, "c").submission(id).status()
    assert (status.output, status.source, status.metadata["schedule"]) == ({"word": "done"}, "schedule", "job")
    assert [it.last.status for it in await client.schedules()] == ["completed"]
    assert await (await rig.client_of("stranger")).schedules() == []


async def test_a_rolling_deploy_does_not_flap_and_a_rollback_takes_effect(rig):
    await rig.serve(app=app_with("old"), services=["workflow"], lease=1)
    stop_old = await rig.start("notifier")
    await rig.bare.sees(TICKS, "ticked")
    old, rig.app = rig.app, app_with("new")
    stop_new = await rig.start("notifier")

    rig.app = old
    await stop_old()
    await rig.start("notifier")
    await rig.bare.sees(TICKS, "ticked", len(await rig.bare.events(TICKS, "ticked")) + 4)
    assert len(await rig.bare.events(TICKS, "defined")) == 2
    await stop_new()

    async def rolled_back():
        return [word for word, _ in itertools.groupby(await words(rig))] == ["old", "new", "old"]

    await until(rolled_back)


async def test_a_schedule_that_is_removed_stops_and_another_deployments_goes_on(rig):
    await rig.serve(app=app_with(), services=["workflow"])
    stop = await rig.start("notifier")
    for schedules in ([Schedule("other", "1s", workflow=echo, input={"word": "b"})], []):
        rig.app = App(schedules=schedules)
        await rig.start("notifier")
    assert [it.name for it in await rig.client.schedules()] == ["job", "other"]

    await stop()

    before = await rig.bare.events(TICKS, "ticked")
    await rig.bare.sees("schedule.other.ticks", "ticked", len(await rig.bare.events("schedule.other.>", "ticked")) + 2)
    assert await rig.bare.events(TICKS, "ticked") == before
    assert [it.name for it in await rig.client.schedules()] == ["other"]


async def test_a_long_lived_schedule_loads_from_its_last_commit(rig):
    client = await rig.serve(app=app_with(when="yearly"), services=["notifier"])
    for _ in range(60):
        await client.schedule("job").resume()
        await client.schedule("job").pause()

    repository = Repository(await rig.world(), Ticker)
    with repository.open(Address("schedule", "job", "ticks")) as entry:
        await repository.refresh(entry)

    # The definition, and each command: the first resume changes nothing, but its receipt is kept too.
    assert (entry.aggregate.commits, entry.aggregate.plan.paused, entry.aggregate.version) == (121, True, 2)


async def test_the_command_line_shows_pauses_resumes_and_triggers(rig):
    await rig.serve(app=app_with(when="every month on the 1st at 09:00", timezone="Asia/Tokyo"))

    async def cli(*args):
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace, "TZ": "UTC"}
        finished = await perdure("schedules", *args, env=env)
        return finished.out + finished.err

    assert "-01 00:00:00" in await cli() and "never" in await cli()
    assert await cli("pause", "job") == "paused job\n"
    assert (await cli("trigger", "job")).startswith("started _job-manual-")
    await rig.bare.sees(TICKS, "tick_ended")
    assert (await cli()).split()[-2:] == ["completed", "paused"]
    await cli("resume", "job")
    assert json.loads(await cli("--json"))["items"][0]["next"].endswith("-01T00:00:00Z")
    assert "no service has a schedule named 'jbo' (there is: job)" in await cli("pause", "jbo")


async def test_the_refunds_example_has_a_dispute_webhook_and_a_digest(cluster, api):
    deployment, folder = cluster.deployment, ROOT / "examples" / "refunds"

    async def run(name):
        argv = [sys.executable, str(folder / f"{name}.py"), "0"]
        child = await deployment.spawn(name, argv, "ready", {"PERDURE_NATS_URL": cluster.url})
        return (await child.wait_until_ready()).lines[0].split()[-1]

    deployment.env["BANK_ADDRESS"], hook = await asyncio.gather(run("bank"), run("disputes"))
    *_, notifier = await deployment.start_services(f"{folder}/app.py:app", ["agent", "workflow", "notifier"])
    chat = cluster.client.conversation("support", "c")
    await chat.run_turn("Hello")
    dispute = json.dumps({"id": "d-1", "order_id": "A-2", "conversation": "c", "reason": "card stolen"}).encode()

    for _ in range(2):
        await asyncio.to_thread(lambda: urlopen(f"http://{hook}", dispute).close())
    await cluster.bare.command("schedule.digest.trigger", {}, "ops")
    await chat.run_turn("Refund A-2")

    assert sum("card stolen" in words for words in said(api.requests[-1])) == 1
    await cluster.bare.sees("channel.>", "delivered", 2)
    await until(lambda: sum(line.startswith("ops:") for line in notifier.lines) == 2)
    assert "A-2 is disputed" in str(notifier.lines) and "Refunds in the last day: 0" in str(notifier.lines)


async def test_mending_a_mistyped_target_gets_the_schedule_going(simulation):
    sim = simulation(App(workflows=[echo], schedules=[Schedule("job", "1h", workflow="ehco")]))
    await sim.advance("150 min")

    await sim.restart("notifier", app_with(when="1h"))
    await sim.advance("61 min")

    assert [it.status for it in await sim.client().runs()] == ["completed"]

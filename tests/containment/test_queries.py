"""A flood of queries, each of which must read the log."""

import asyncio
from dataclasses import replace

from perdure import App, Step, workflow
from perdure_shared import limits
from perdure_shared.aio.turnstile import Turnstile
from perdure_shared.engine import service
from rig.services import Tampered
from rig.waiting import refused, until


@workflow
async def job(step: Step) -> str:
    return await step.do("work", lambda: "done")


async def test_only_a_few_queries_read_at_once_and_work_does_not_wait_for_them(rig, monkeypatch):
    monkeypatch.setattr(service, "_TURN_SECONDS", 600)
    reading, may_go_on = [], asyncio.Event()

    async def last(real, subject):
        if ".old-" in subject:
            reading.append(subject)
            await may_go_on.wait()
        return await real(subject)

    client = await rig.serve(app=App(workflows=[job]), services=[])
    await rig.start("workflow", lambda it: replace(it, log=Tampered(it.log, last=last)))
    flood = asyncio.gather(*(client.get_run(job, f"old-{n}").status() for n in range(200)), return_exceptions=True)
    await until(lambda: len(reading) >= limits.QUERIES_READING)

    await client.start(job, id="new")
    await rig.bare.sees("workflow.job.new", "completed")

    assert len(reading) == limits.QUERIES_READING
    may_go_on.set()
    assert {it.code for it in await flood} == {"not_found"}


async def test_many_queries_of_one_slow_run_keep_no_other_waiting(rig, monkeypatch):
    monkeypatch.setattr(service, "_TURN_SECONDS", 600)
    reading, may_go_on = [], asyncio.Event()

    async def last(real, subject):
        if subject.endswith(".slow"):
            reading.append(subject)
            await may_go_on.wait()
        return await real(subject)

    client = await rig.serve(app=App(workflows=[job]), services=[])
    await rig.start("workflow", lambda it: replace(it, log=Tampered(it.log, last=last)))
    flood = asyncio.gather(*(client.get_run(job, "slow").status() for _ in range(100)), return_exceptions=True)
    await until(lambda: reading)

    await refused(client.get_run(job, "other").status(), "not_found")

    may_go_on.set()
    assert {it.code for it in await flood} == {"not_found"}
    assert len(reading) < 100


async def test_a_slow_reader_stops_counting_and_gives_its_turn_back_only_once():
    turnstile, inside = Turnstile(at_once=1, seconds=0.01), []

    async def read(name):
        async with turnstile.turn():
            inside.append(name)
            await until(lambda: len(inside) == 3)

    await asyncio.gather(*map(read, "abc"))

    assert inside == ["a", "b", "c"]
    async with turnstile.turn():
        assert turnstile._turns.locked()

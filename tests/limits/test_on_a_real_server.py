"""What virtual time cannot show: threads, the provider's own refusals, snapshots, and what an operator sees."""

import asyncio
import json
import threading
from dataclasses import replace
from datetime import datetime

from limits.test_steps_and_runs import napping, posting
from limits.vendor import Vendor, results
from perdure import Agent, Limit, Retry, Step, workflow
from perdure_shared import limits
from perdure_shared.admission import limiter
from perdure_shared.admission.limiter import Limiter
from perdure_shared.store.repository import Repository
from rig.messages_api import Error
from rig.services import Tampered
from rig.waiting import Gate, reaches, refused, until


async def test_replicas_that_race_for_a_limit_keep_to_it(rig):
    vendor, labels = Vendor(0.02), [str(number) for number in range(60)]
    await rig.serve(app=posting(vendor, Limit("vendor", at_once=3)), services=["workflow", "workflow", "notifier"])

    runs = await asyncio.gather(*(rig.client.start("post", label) for label in labels))

    assert await results(runs) == labels
    assert vendor.most <= 3 and len(vendor.order) == 60


async def test_a_thread_that_outlives_its_timeout_keeps_its_place_until_it_ends(rig):
    may_end, order = threading.Event(), []

    def post(label: str) -> None:
        if label == "stuck":
            may_end.wait(30)
        order.append(label)

    @workflow
    async def job(step: Step, label: str) -> None:
        timeout = 0.1 if label == "stuck" else 30
        await step.do("post", post, label, limit=Limit("vendor", at_once=1), timeout=timeout, retry=Retry(retries=0))

    await rig.serve(job)
    await refused((await rig.client.start(job, "stuck")).result(), "exception", "timed out")
    await rig.bare.sees("ledger.>", "left")
    following = await rig.client.start(job, "next")
    await reaches(following, "waiting")
    may_end.set()

    await following.result()
    assert order == ["stuck", "next"]


async def test_a_providers_retry_after_holds_back_other_conversations(rig, api):
    api.script(Error(429, "rate_limit_error", headers={"retry-after": "3600"}))
    await rig.serve(Agent("bot", limit=Limit("model", at_once=5)))
    await reaches(await rig.client.conversation("bot").run_turn("Go", "submit"), "waiting")

    status = await reaches(await rig.client.conversation("bot").run_turn("Me next", "submit"), "waiting")

    assert status.waiting_for == ["the model call waits for the limit 'model'"] and len(api.requests) == 1
    (held,) = [it for it in await rig.bare.commits("ledger.>") if it["events"][0]["type"] == "held_back"]
    pause = datetime.fromisoformat(held["events"][0]["until"]) - datetime.fromisoformat(held["at"])
    assert 3590 < pause.total_seconds() <= 3600


async def test_a_limit_is_loaded_from_its_latest_snapshot(rig, monkeypatch):
    monkeypatch.setattr(limiter, "_EVENTS_PER_SNAPSHOT", 10)
    limit, reads = Limit("claims", at_once=2, rate="3/10ms"), []
    await rig.serve(app=napping(limit))
    runs = [await rig.client.start("post", "") for _ in range(45)]
    for run in runs[:40]:
        await run.signal("go")
        await run.result()
    await rig.bare.drained()

    async def read(real, *args):
        async for record in real(*args):
            reads.append(record)
            yield record

    world = await rig.world()
    repository = Repository(replace(world, log=Tampered(world.log, read=read)), Limiter)
    with repository.open(limit.address(None)) as cached:
        await repository.refresh(cached)
    loaded, count = cached.aggregate, len(reads)
    whole = await repository.read_afresh(limit.address(None))

    assert whole.commits > 100 and count < whole.commits / 2
    assert (vars(loaded.room), loaded.gone, loaded.commits) == (vars(whole.room), whole.gone, whole.commits)
    assert list(loaded.line.in_turn()) == list(whole.line.in_turn()) and len(loaded.line) == 3


async def test_a_burst_from_one_sender_lets_another_through_and_is_refused_past_its_bound(rig, monkeypatch):
    monkeypatch.setattr(limits, "COMMANDS_IN_FLIGHT", 1)
    gate, receipts = Gate(), []

    async def append(real, subject, *rest):
        if subject.endswith(".first"):
            await gate.wait()
        return await real(subject, *rest)

    async def note(message):
        receipts.append(json.loads(message.data))

    await rig.serve(app=napping(None), services=[], sender_queue=20)
    await rig.start("workflow", lambda it: replace(it, log=Tampered(it.log, append=append)))
    await rig.bare.nats.subscribe(f"{rig.namespace}.reply.big.>", cb=note)
    for id in ["first", *map(str, range(20))]:
        await rig.bare.post("workflow.post.start", {"id": id, "input": "", "request_id": id}, "big")
    await rig.bare.post("workflow.post.start", {"id": "small", "input": ""}, "small")
    await rig.bare.post("workflow.post.start", {"id": "unheard", "input": ""}, "big")
    await rig.bare.post("workflow.post.start", {"id": "refused", "input": "", "request_id": "x"}, "big")

    (refusal,) = await until(lambda: receipts)
    assert refusal["error"]["code"] == "unavailable" and "big has 20 commands queued" in refusal["error"]["message"]
    gate.open()
    await rig.bare.drained()
    started = [it["aggregate"].rpartition(".")[2] for it in await rig.bare.commits() if it["version"] == 1]
    assert started == ["first", "0", "small", *map(str, range(1, 20)), "unheard"]

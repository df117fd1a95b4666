"""What one large, long or stalled aggregate takes from a service is bounded."""

import asyncio
import gc
import tracemalloc

import pytest

from perdure import Agent, App, Step, workflow
from perdure.testing import ScriptedModel, Simulation, tool_call
from perdure_agent.service import AgentService
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.domain.usage import Usage
from perdure_shared.jetstream.payloads import NatsPayloads
from perdure_shared.store import repository
from perdure_shared.store.cache import A, Cache
from perdure_shared.store.repository import Repository
from perdure_workflow.run import Run
from rig.waiting import Gate, reaches, refused, until

MIB = 1024 * 1024


def blob(size: int) -> str:
    return "x" * size


@pytest.mark.parametrize("is_in_use", [True, False])
async def test_large_aggregates_do_not_push_the_small_ones_out_of_the_cache(rig, is_in_use):
    repository = Repository(await rig.world(cache_bytes=100 * MIB), Run)

    def load(id, weight):
        cached = repository.acquire(Address("workflow", "w", id))
        cached.aggregate.log_bytes = weight
        return cached

    for id in "abc":
        repository.release(load(id, MIB))
    for id in ("large", "larger"):
        large = load(id, 140 * MIB)
        if not is_in_use:
            repository.release(large)
    repository.release(load("d", MIB))

    kept = {address.id for address in repository.cache.entries}
    assert kept == {*"abcd", "larger"} | ({"large"} if is_in_use else set())


async def test_only_a_few_large_runs_are_worked_on_at_once_and_small_ones_go_past_them(rig, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_BYTES", 50_000)
    gate = Gate()

    @workflow
    async def job(step: Step, size: int) -> None:
        await step.do("make", blob, size)
        await step.wait_for_signal("go")
        await step.do("hold", gate.wait)

    client = await rig.serve(job, services=["workflow"], cache_bytes=50_000, lease=1)
    runs = [await client.start(job, size) for size in (*[60_000] * 7, 1)]
    for run in runs:
        await reaches(run, "waiting")
    for run in runs:
        await run.signal("go")

    await gate.reached(5)
    assert [(await run.status()).status for run in runs] == ["running"] * 4 + ["queued"] * 3 + ["running"]
    results = asyncio.gather(*(run.result() for run in runs))
    gate.open()
    await results
    assert "taken_over" not in await rig.bare.types()


async def test_however_many_read_at_once_only_so_many_bytes_are_on_their_way(rig, monkeypatch):
    world = await rig.world()
    await world.payloads.put("workflow.w.r/large", b"x" * 5 * MIB)
    await world.log.append(world.subjects.log("tail"), 0, b"x" * (MIB // 2), {})
    connection, waiting = world.log._connection, []

    async def watch():
        while True:
            waiting.append(len(connection._interruptible))  # requests and pulls that are out
            await asyncio.sleep(0)

    watching = asyncio.create_task(watch())
    tails = [world.log.last(world.subjects.log("tail")) for _ in range(300)]
    found = await asyncio.gather(*tails, *(world.payloads.get("workflow.w.r/large") for _ in range(30)))
    watching.cancel()

    assert all(found) and connection.reconnected_at is None and max(waiting) < 70


async def test_however_many_are_asked_for_at_once_only_so_many_load_and_so_many_are_kept_for_a_wait(rig, monkeypatch):
    monkeypatch.setattr(limits, "WAITED_ON_BYTES", 3 * MIB)
    gate, real = Gate(), NatsPayloads.get

    async def get(payloads, name):
        await gate.wait()
        return await real(payloads, name)

    @workflow
    async def holder(step: Step, text: str) -> None:
        await step.wait_for_signal("go")

    client = await rig.serve(holder, services=["workflow"])
    runs = [await client.start(holder, "x" * 600_000) for _ in range(40)]
    await asyncio.gather(*(reaches(run, "waiting") for run in runs))
    await rig.stop()
    caches = []

    class Watched(Cache[A]):
        def __init__(self, settings):
            super().__init__(settings)
            caches.append(self)

    monkeypatch.setattr(repository, "Cache", Watched)
    await rig.start("workflow")
    monkeypatch.setattr(NatsPayloads, "get", get)
    results = asyncio.gather(*(run.result() for run in runs))

    await gate.reached(32)
    await reaches(await client.start(holder, "small"), "waiting")
    assert gate.arrivals == 32
    gate.open()
    await gate.reached(40)
    await until(lambda: sum(it.pins > 0 for it in caches[0].entries.values()) == 5)
    await asyncio.gather(*(run.signal("go") for run in runs))
    await results


async def test_a_stalled_run_writes_next_to_nothing_and_goes_on_after_a_deploy():
    def version(name):
        @workflow(name="job")
        async def job(step: Step) -> None:
            await step.sleep(name, 1)
            await step.sleep("last", 2)

        return App(workflows=[job])

    async with Simulation(version("old"), replicas=2) as sim:
        run = await sim.client().start("job")
        await sim.restart("workflow", version("new"))
        await sim.advance(2)
        stalled = await run.status()

        await sim.advance("50 min")

        assert stalled.status == "stalled" and (await run.status()).version <= stalled.version + 2  # the other replica
        await sim.check()
        await sim.restart("workflow", version("old"))
        await sim.advance("5 min 10 s")
        assert (await run.status()).status == "completed"


# Long conversations


@pytest.fixture
def little(monkeypatch):
    monkeypatch.setattr(limits, "SUBMISSIONS_IN_MEMORY", 2)
    monkeypatch.setattr(limits, "RECEIPTS_IN_MEMORY", 2)


def summarizing(reply):
    """It says that its context is full."""
    return ScriptedModel(
        lambda request: reply(request) if request.purpose == "turn" else "So far, so good.",
        usage=Usage(input_tokens=10_000),
    )


async def memory_of_conversation(sim):
    """What loading it leaves allocated."""
    (service,) = [it for it in sim._services if isinstance(it, AgentService)]
    repository = Repository(service.world, service.repository._class)
    tracemalloc.start()
    try:
        cached = repository.acquire(Address("agent", "chat", "c"))
        await sim.run(repository.refresh(cached))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("by", ["clear", "summary"])
async def test_a_long_conversation_does_not_grow_in_memory(monkeypatch, by):
    monkeypatch.setattr(limits, "SUBMISSIONS_IN_MEMORY", 10)
    monkeypatch.setattr(limits, "RECEIPTS_IN_MEMORY", 5)
    agent = Agent("chat", model=summarizing(lambda request: f"{len(request.messages)}".ljust(5_000)), compact_at=8_000)
    async with Simulation(App(agents=[agent])) as sim:
        chat, sizes = sim.client().conversation(agent, "c"), []
        for turns in (40, 160):
            for number in range(turns):
                await chat.run_turn(f"{number}".ljust(5_000, "?"), idempotency_key=f"{turns} {number}")
                if by == "clear" and number % 2:
                    await chat.clear()
            sizes.append(await memory_of_conversation(sim))

        assert (sizes[1] - sizes[0]) / 160 < 500  # bytes a turn, of the 10,000 that were said in it


async def test_what_a_conversation_has_forgotten_is_still_answered_and_still_no_news(rig, little):
    agent = Agent("chat", model=summarizing(lambda request: "Yes.".ljust(3_000)), compact_at=1_500)
    client = await rig.serve(agent, services=["agent"])
    chat, said = client.conversation(agent, "c"), {"conversation": "c", "prompt": "First", "idempotency_key": "k"}
    receipt = await rig.bare.command("agent.chat.submit", said, request_id="first")
    added = [{"role": "user", "content": "Added"}]
    await chat.add_messages(added, idempotency_key="a")
    for number in range(8):
        await chat.add_messages(added, idempotency_key=f"a{number}")
        await chat.run_turn(f"{number}".ljust(3_000, "?"))
    history = await chat.history()
    first = {"conversation": "c", "submission_id": receipt["submission_id"]}

    async def forgetful():
        await rig.deploy(agent)
        return rig.bare

    assert await (await forgetful()).command("agent.chat.submit", said, request_id="first") == receipt
    assert await (await forgetful()).command("agent.chat.submit", said) == receipt | {"duplicate": True}
    other = await (await forgetful()).command("agent.chat.submit", said | {"prompt": "Other"})
    assert other["error"]["code"] == "conflict"
    assert (await (await forgetful()).command("agent.chat.cancel", first))["status"] == "completed"
    assert (await (await forgetful()).query("agent.chat.status", first))["output"].strip() == "Yes."
    assert (await (await forgetful()).query("agent.chat.stream", first))["status"] == "completed"
    await chat.add_messages(added, idempotency_key="a")
    assert await rig.bare.events(type="compacted") and history[0].text == "First"
    assert len(history) == 9 * 3 and await chat.history() == history
    unknown = await rig.bare.query("agent.chat.status", first | {"submission_id": "none"})
    assert unknown["error"]["code"] == "not_found"


async def test_an_action_of_a_forgotten_turn_keeps_its_decision_and_takes_its_late_result(rig, little):
    gate = Gate()

    def reply(request):
        is_asked = request.messages[-1]["content"][-1].get("text") == "Pay"
        return tool_call("pay") if is_asked else "Done."

    agent = Agent("chat", model=ScriptedModel(reply))

    @agent.action(approval=True, timeout=0.1)
    async def pay() -> str:
        await gate.wait()
        return "paid"

    client = await rig.serve(agent)
    chat = client.conversation(agent, "c")
    turn = await chat.run_turn("Pay", "submit")
    (approval,) = (await reaches(turn, "waiting")).approvals
    await client.approve(approval)

    async def in_doubt():
        return (await turn.status()).in_doubt

    async def forget():
        for _ in range(4):
            await chat.run_turn("Hi")

    (doubt,) = await until(in_doubt)
    await forget()  # not while its action is open
    await client.settle(doubt, happened=False)
    await turn.result()
    await forget()
    await refused(client.reject(approval), "conflict", "already approved")
    await forget()
    await refused(client.settle(doubt, happened=True), "conflict", "no longer in doubt")
    await forget()

    gate.open()
    await rig.bare.sees("agent.chat.c", "action_corrected")
    await forget()
    await rig.deploy(agent)
    assert [it.output for it in (await turn.status()).actions] == ["paid"]
    assert "paid" in "".join(it.text for it in await chat.history())


@pytest.mark.parametrize("during", ["model", "tool", "hook"])
async def test_a_clear_that_ends_more_than_is_remembered_stops_the_running_turn_cleanly(rig, little, during):
    gate = Gate()

    class Slow(ScriptedModel):
        async def reply(self, request, *rest):
            if during == "model":
                await gate.wait()
            return await super().reply(request, *rest)

    agent = Agent("chat", model=Slow([tool_call("look"), "Done."]))
    agent.tool(name="look")(gate.wait)
    if during == "hook":

        @agent.before_turn
        async def hold(ctx) -> None:
            await gate.wait()

    chat = (await rig.serve(agent, services=["agent"])).conversation(agent, "c")
    first, *_ = [await chat.run_turn("Hi", "submit") for _ in range(30)]
    await gate.reached()

    await chat.clear()

    await until(lambda: gate.interrupted)
    gate.open()
    assert (await chat.run_turn("Hi")).output == "Done."
    assert (await first.status()).status == ("skipped" if during == "hook" else "aborted")
    assert "handed_back" not in await rig.bare.types()


async def test_a_value_that_is_dense_with_lists_weighs_what_it_takes(rig):
    @workflow
    async def holding(step: Step, value: object) -> None:
        await step.wait_for_signal("go")

    client = await rig.serve(holding, services=["workflow"])
    repository, weights = Repository(await rig.world(), Run), {}
    for id, value in {"text": "x" * 1_200_000, "lists": [[]] * 400_000, "few": [[]] * 4_000}.items():
        await client.start(holding, value, id=id)
        weights[id] = (await repository.read_afresh(Address("workflow", "holding", id))).weight

    assert weights["text"] < 1_300_000 and weights["lists"] > 12_000_000 and weights["few"] > 120_000

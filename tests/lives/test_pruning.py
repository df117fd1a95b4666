"""The old generations of a run that lives on are pruned, and the log still verifies."""

import pytest

from lives.entities import Policy
from perdure import App, Limit, Step, action, workflow
from perdure.audit import exports
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure.operations import generations, removal
from perdure.operations.recover import recover
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.waiting import refused, until

KEY = "workflow.ledgered.p"
SERVICES = ["workflow", "notifier", "console"]


@action
async def book(amount: int) -> None: ...


@workflow
async def letter(step: Step) -> None: ...


@workflow(limit=Limit("few", at_once=2))
async def ledgered(step: Step, policy: Policy) -> list[int]:
    await step.do("large, and the same in each generation", lambda: "x" * 600_000)
    await step.update_state({"paid": policy.paid})
    if (amount := await step.wait_for_signal("premium", output=int)) == 0:
        return policy.paid
    await step.act("book", book, amount)
    await step.child("letter", letter)
    await step.continue_as_new(Policy(paid=[*policy.paid, amount]))


APP = App(workflows=[ledgered, letter], actions=[book])


class Life:
    def __init__(self, rig, admin, folder):
        self.rig, self.admin, self.folder = rig, admin, folder
        self.run, self.prunes = rig.client.get_run(ledgered, "p"), 0

    async def pay(self, *amounts):
        for amount in amounts:
            await self.run.signal("premium", amount, idempotency_key=f"k{amount}")
            await until(lambda amount=amount: self.has_read(amount))
        await self.rig.bare.drained()

    async def has_read(self, amount):
        status = await self.run.status()
        return status.status == "waiting" and amount in status.state["paid"]

    async def prune(self):
        self.prunes += 1
        return await removal.prune(self.admin, self.admin.world.clock.now(), str(self.folder / f"{self.prunes}.jsonl"))

    async def verifier(self, upto=None):
        verifier = Verifier(await Live.of(self.admin.world), upto)
        await verifier.run()
        return verifier

    async def faults(self):
        return (await self.verifier()).findings.faults


@pytest.fixture
async def life(rig, tmp_path):
    await rig.serve(app=APP, services=SERVICES)
    await rig.client.start(ledgered, Policy(), id="p", metadata={"customer": "c-1"})
    async with Admin.connect(Settings(**rig.settings, sender="ops")) as admin:
        yield Life(rig, admin, tmp_path)


async def test_the_run_goes_on_and_the_log_its_anchor_and_its_archives_verify(life, rig):
    await life.pay(1, 2)
    end = await life.admin.log.end()
    anchored = (await life.verifier(end)).fingerprint()

    for amount in (3, 4):
        pruned = await life.prune()
        assert pruned.generations[KEY] > 5 and (await rig.bare.types(KEY))[0] == "restated"
        assert len([it async for it in life.admin.payloads.names()]) == 1
        assert not (await Verifier(exports.Export(pruned.archive)).run()).faults
        assert (await life.verifier(end)).fingerprint() == anchored and not await life.faults()
        await life.pay(amount)  # on a replica that had it all in memory
        (rig.settings["index"]).unlink()
        await rig.stop()
        await rig.serve(app=APP, services=SERVICES)

    assert (await recover(life.admin)).commands == 0
    assert [(it.id, it.status) for it in await rig.client.runs(metadata={"customer": "c-1"})] == [("p", "waiting")]
    assert (await rig.bare.query("workflow.ledgered.status", {"id": "p", "at": 2}))["error"]["code"] == "not_found"
    await life.run.signal("premium", 1, idempotency_key="k1")
    await life.run.signal("premium", 0)
    assert await life.run.result() == [1, 2, 3, 4]


async def test_an_erasure_reaches_what_the_pruned_generations_caused(life, rig):
    await life.pay(1)
    await life.prune()
    await life.run.cancel()
    await rig.bare.drained()

    erased = await removal.erase_by_metadata(life.admin, {"customer": "c-1"}, "asked to")

    assert KEY in erased.outcomes and any("are in an archive" in it for it in erased.kept.values())
    assert [it.get("input") for it in await rig.bare.events("ledger.book.*", "attempted")] == [None]
    assert not await life.faults()
    await refused(life.run.signal("premium", 1, start=Policy()), "conflict", "erased")


async def test_a_run_that_signals_start_can_be_started_again_after_a_prune(life, rig):
    await life.pay(1)
    await life.run.signal("premium", 0, start=Policy())
    await life.run.result()
    await rig.bare.drained()

    pruned = await life.prune()

    assert KEY in pruned.generations and KEY not in pruned.outcomes
    await life.run.signal("premium", 0, start=Policy(paid=[7]))
    assert await life.run.result() == [7] and not await life.faults()


async def test_a_prune_that_was_cut_off_is_finished_by_the_next(life, rig, monkeypatch):
    await life.pay(1)

    async def cut_off(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr(generations, "remove_recorded", cut_off)
        await life.prune()
    assert not await life.faults() and (await rig.bare.types(KEY))[0] == "started"

    await life.pay(2)
    await life.prune()
    assert not await life.faults() and (await rig.bare.types(KEY)).count("restated") == 1


async def test_generations_that_are_removed_without_a_prune_are_missed(life, rig):
    await life.pay(1)
    restated = next(it for it in await rig.bare.records(KEY) if it.headers["Perdure-Events"] == "restated")

    await life.admin.log.purge(life.admin.world.subjects.log(KEY), restated.seq)

    assert any("no prune accounts for them" in it for it in await life.faults())

"""Prune and erase."""

import itertools
import json
from datetime import UTC, datetime

import pytest

from audit.conftest import faults_in
from perdure import Schedule, Step, workflow
from perdure.audit import anchors
from perdure.audit.source import Live
from perdure.operations import removal
from perdure_shared.domain.address import Address
from perdure_shared.events.common import Tombstone
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.limits import MIB
from perdure_shared.store import commits
from perdure_shared.store.commits import By, Cause, Change
from rig.waiting import reaches, refused

LATER = datetime(2999, 1, 1, tzinfo=UTC)
RUN = Address("workflow", "payout", "r")


async def everything_stored(office):
    bare, stored = office.rig.bare, b""
    for stream, prefix in (("LOG", "log"), ("CHUNKS", "chunks")):
        stored += b"".join(it.data or b"" for it in await bare.records(stream=stream, prefix=prefix))
    for name in [name async for name in office.admin.payloads.names()]:
        stored += await office.admin.payloads.get(name)
    await office.ops.runs()
    return stored + b"".join(path.read_bytes() for path in office.folder.glob("index.sqlite*"))


async def test_prune_previews_archives_and_keeps_ids_keys_and_what_is_unfinished(office, tmp_path):
    await office.open()
    run = await office.payout("bob 250", "r")
    await office.ana.conversation("clerk", "origin").run_turn("carl 1")
    waiting = await office.ana.start("chore", "signal", origin={"agent": "clerk", "conversation": "origin"})
    await reaches(waiting, "waiting")
    anchor = await anchors.make(await Live.of(office.admin.world), anchors.load_key(tmp_path / "key")[0])
    before = await office.rig.bare.commits()

    assert "would prune 0" in await office.cli("audit", "prune", "--before", "1 day")
    assert "would prune 4" in await office.cli("audit", "prune", "--before", "2999-01-01")
    assert await office.rig.bare.commits() == before
    assert "still needs it" in await office.cli(
        "audit", "prune", "--before", "2999-01-01", "--archive", "old.gz", "--yes"
    )

    assert await office.rig.bare.types(RUN.key) == ["tombstone"]
    assert await faults_in(tmp_path / "old.gz") == []
    assert "payout r: completed" in await office.cli("audit", "replay", "old.gz", "--run", "payout/r")
    findings = await anchors.verify(await Live.of(office.admin.world), anchor, None)
    assert findings.faults == [] and "aggregates pruned by ops: 4" in findings.notes
    await refused(office.ana.start("payout", "eve 1", id="r"), "conflict", "was pruned")
    await refused(run.status(), "not_found", r"pruned on .* \(completed\)")
    assert [it.workflow for it in await office.ops.runs()] == ["chore"]
    await (await office.ana.start("payout", "bob 250")).result()
    await waiting.signal("go")
    await waiting.result()
    await office.rig.bare.reread_log()
    assert (office.effects["paid bob 250"], await office.faults()) == (1, [])


async def test_nothing_is_removed_before_the_notifier_has_relayed_it_or_over_an_old_archive(office, tmp_path):
    await office.open()
    await office.payout("bob 5", "r")
    (tmp_path / "old").write_text("precious")
    await refused(removal.prune(office.admin, LATER, str(tmp_path / "old")), "conflict", "must be a new file")
    await office.rig.stop("notifier")
    await (await office.ana.start("file_away", "x")).result()
    office.admin.world.settings.__dict__["timeout"] = 0.1

    await refused(removal.prune(office.admin, LATER, str(tmp_path / "new")), "unavailable", "notifier")

    assert "tombstone" not in await office.rig.bare.types()


async def test_erase_removes_the_content_everywhere_and_keeps_the_key_taken(office):
    await office.open()
    run = await office.ana.start("payout", f"SECRET{'x' * MIB} 5", id="r", metadata={"who": "SECRET"})
    await refused(run.result(), "invalid")  # its notice is too long
    await office.payout("SECRET 250", "s")
    await office.payout("other 7", "kept")
    assert b"SECRET" in await everything_stored(office)
    assert "would erase 6" in await office.cli("audit", "erase", "--run", "payout/s")
    assert "--reason" in await office.cli("audit", "erase", "--run", "payout/s", "--yes", status=2)

    await office.cli("audit", "erase", "--run", "payout/s", "--reason", "asked to", "--yes")
    await removal.erase(office.admin, RUN, "asked to")

    stored = await everything_stored(office)
    assert b"SECRET" not in stored and b"other 7" in stored and await office.faults() == []
    (tombstone,) = await office.rig.bare.commits("workflow.payout.s")
    assert (tombstone["by"]["principal"], tombstone["events"][0]["reason"]) == ("ops", "asked to")
    chat = office.ana.conversation("clerk")
    for request, told in (("SECRET 250", "(erased)"), ("SECRET 1", "was erased, so it cannot be checked")):
        await chat.run_turn(request)
        assert told in json.dumps((await chat.history())[-2].content)
    assert (office.effects["paid SECRET 250"], office.effects["paid SECRET 1"], await office.faults()) == (1, 0, [])


async def test_erase_leaves_what_others_put_under_the_same_lock_and_refuses_what_is_unfinished(office):
    await office.open()
    for id, request in (("r", "bob 11"), ("s", "bob 22")):
        await office.payout(request, id)
    await reaches(await office.ana.start("chore", "signal", id="c"), "waiting")
    await refused(removal.erase(office.admin, Address("workflow", "chore", "c"), "why"), "conflict", "has not finished")

    await removal.erase(office.admin, RUN, "why")

    ledger = json.dumps(await office.rig.bare.events("ledger.>"))
    assert '"amount": 22' in ledger and '"amount": 11' not in ledger
    await removal.erase(office.admin, Address("workflow", "payout", "s"), "why")
    assert "bob" not in json.dumps(await office.rig.bare.events()) and await office.faults() == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize("how", ["prune", "erase", "erase by metadata"])
async def test_a_removal_that_dies_after_any_write_leaves_a_log_that_verifies_and_is_finished_by_the_next(
    office, tmp_path, monkeypatch, how
):
    await office.open()
    for name, input, id in (("payout", "SECRET 5", "r"), ("file_away", "SECRET" * MIB, "big")):
        await (await office.ana.start(name, input, id=id, metadata={"customer": "jane"})).result()
    await office.rig.bare.drained()
    real, done = Connection.call, set()
    other = await office.rig._stack.enter_async_context(Admin.connect(office.admin.world.settings))

    async def dying(self, subject, data, *more):
        answer = await real(self, subject, data, *more)
        write = subject, data if "PURGE" in subject else None
        if self is office.admin.connection and ("PURGE" in subject or ".log." in subject) and write not in done:
            done.add(write)
            raise Killed
        return answer

    monkeypatch.setattr(Connection, "call", dying)
    for attempt in itertools.count():
        try:
            if how == "prune":
                await removal.prune(office.admin, LATER, str(tmp_path / f"archive-{attempt}"))
            if how == "erase by metadata":
                await removal.erase_by_metadata(office.admin, {"customer": "jane"}, "why")
            for root in (RUN, Address("workflow", "file_away", "big")) * (how == "erase"):
                await removal.erase(office.admin, root, "why")
            break
        except Killed:
            assert await office.faults() == []
            if how != "prune" and attempt == 0:  # another's sweep takes the history that led to the rest
                await removal._sweep(other)
            if "tombstone" in await office.rig.bare.types(RUN.key):
                await refused(office.ana.start("payout", "eve 1", id="r"), "conflict", "cannot be used again")

    left = await everything_stored(office)
    assert attempt > 10 and b"SECRET" * 2 not in left and (how == "prune" or b"SECRET" not in left)


async def test_erasing_what_was_pruned_still_reaches_the_ledger_and_names_who_repeated_its_key(office, tmp_path):
    await office.open()
    await office.payout("SECRET 5", "r")
    await removal.prune(office.admin, LATER, str(tmp_path / "archive"))
    await office.ana.conversation("clerk", "other").run_turn("SECRET 5")

    done = await removal.erase(office.admin, RUN, "why")

    assert "SECRET" not in json.dumps(await office.rig.bare.events("ledger.>")) and await office.faults() == []
    assert {RUN.key, "agent.clerk.other"} <= done.kept.keys()
    assert (await removal.erase(office.admin, RUN, "why")).outcomes == {}
    assert "is an archive" in await office.cli("audit", "export", "archive", status=1)


async def test_prune_keeps_the_conversations_that_waiting_runs_and_schedules_use(office):
    @workflow(agent="clerk")
    async def chatty(step: Step) -> None:
        await step.prompt("ask", "bob 1", conversation="named")
        await step.wait_for_signal("go")

    schedule = Schedule("s", "yearly", agent="clerk", input="bob 2", conversation="triage", principal="ana")
    client = await office.rig.serve(app=office.app(workflows=[chatty], schedules=[schedule]))
    await client.start(chatty)
    await client.conversation("clerk", "triage").run_turn("bob 3")
    await office.rig.bare.sees("agent.>", "notified")
    await office.rig.bare.drained()

    preview = await removal.prune(office.admin, LATER, None)

    assert (preview.outcomes, preview.kept.keys()) == ({}, {"agent.clerk.named", "agent.clerk.triage"})


async def test_one_aggregates_tombstone_cannot_vouch_for_anothers_commits(office, tmp_path):
    await office.open()
    await (await office.ana.start("file_away", "x", id="hidden")).result()
    await office.rig.stop()
    world, bare = office.admin.world, office.rig.bare
    anchor = await anchors.make(await Live.of(world), anchors.load_key(tmp_path / "key")[0])
    removed = [(it.seq, commits.sha256(it.data)) for it in await bare.records("workflow.file_away.hidden")]
    change = Change(
        [Tombstone(how="pruned", outcome="completed", removed=removed)], By(sender="x", principal="x"), Cause()
    )
    forged = commits.encode(
        change, id="f", key=RUN.key, version=len(removed) + 1, at=LATER, prev=removed[-1][1], room=MIB
    )
    await world.log.append(world.subjects.log(RUN.key), 0, forged.data, forged.headers)
    await office.admin.log.purge(world.subjects.log("workflow.file_away.hidden"))

    assert "rewritten" in (await anchors.verify(await Live.of(world), anchor, anchor.public_key)).faults[0]
    await refused(anchors.verify(await Live.of(world), anchor, ""), "invalid", "public key")


async def test_erase_by_metadata_takes_all_of_one_persons_and_names_what_is_shared(office):
    await office.open()
    for id, customer in (("r", "103"), ("s", 103), ("kept", 104)):
        request = "other 7" if id == "kept" else f"SECRET{id} 5"
        await (await office.ana.start("payout", request, id=id, metadata={"customer": customer, "n": 1})).result()
    for conversation, customer in (("hers", 103), ("shared", 103), ("shared", 104)):
        shop = {"shop": "eu"} if customer == 103 else {}
        request = "SECRET 1" if conversation == "hers" else f"common {customer - 100}"
        await office.ana.conversation("clerk", conversation).run_turn(request, metadata={"customer": customer} | shop)
    await office.rig.bare.drained()
    erase = "audit", "erase", "--metadata", "customer=103"

    preview = await office.cli(*erase)
    assert b"SECRET" in await everything_stored(office)
    done = await office.cli(*erase, "--reason", "asked to", "--yes")

    stored = await everything_stored(office)
    assert b"SECRET" not in stored and b"other 7" in stored and await office.faults() == []
    assert preview.splitlines()[:-1] == done.splitlines()[:-1] and "kept: agent.clerk.shared: it also has" in done
    for again in (erase, (*erase, "--metadata", "shop=eu"), ("audit", "erase", "--metadata", "n=2")):
        assert "would erase 0" in await office.cli(*again)
    assert "give one of" in await office.cli(*erase, "--run", "payout/kept", status=2)

"""Prunes the old generations of a run that lives on. The run itself is not written to, so it may be busy meanwhile."""

from dataclasses import dataclass, field
from datetime import datetime

from perdure.audit.facts import Facts
from perdure.audit.generations import PrunedGenerations, record_of
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import payload_names
from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal
from perdure_shared.events.ledger import GenerationsPruned
from perdure_shared.jetstream.admin import Admin
from perdure_shared.ports import Record
from perdure_shared.store import commits
from perdure_shared.store.commits import Cause, Change, by
from perdure_shared.store.repository import Repository
from perdure_workflow.run import Run

_COMMITS_PER_RECORD = 50_000  # and on to the end of that generation


@dataclass
class Stretch:
    """Commits of one run, from version `first` up to one from which the run can be loaded."""

    first: int
    commits: int = 0
    removed: list[tuple[int, str | None]] = field(default_factory=list)
    payloads: list[str] = field(default_factory=list)


def old_stretches(log_copy: LogCopy, facts: Facts, before: datetime) -> list[Stretch]:
    """None of them owes a command, or has been recorded by an earlier prune."""
    run = facts.aggregate
    if not isinstance(run, Run) or not run.restated_in:
        return []
    found: list[Stretch] = []
    pending = Stretch(facts.pruned_up_to + 1)
    for stored in log_copy.records(run.address.key):
        commit = None if stored.is_stray else commits.decode(stored.data)
        if commit is not None and commit.version < pending.first:
            pending.removed = []
            continue
        if commit is not None and (commit.at >= before or commit.version == facts.owed_from):
            break
        if commit is not None and commits.may_begin_a_run(commit) and pending.commits:
            _append(found, pending)
            pending = Stretch(commit.version)
        pending.removed.append((stored.sequence, None if commit is None else commits.sha256(stored.data)))
        pending.payloads += payload_names(stored)
        pending.commits += commit is not None
    return found


def _append(found: list[Stretch], stretch: Stretch) -> None:
    if not found or found[-1].commits >= _COMMITS_PER_RECORD:
        return found.append(stretch)
    found[-1].commits += stretch.commits
    found[-1].removed += stretch.removed
    found[-1].payloads += stretch.payloads


async def record(admin: Admin, facts: Facts, stretches: list[Stretch], seal: str) -> None:
    """Nothing is removed before this is in the log."""
    run = facts.aggregate.address
    sender = admin.world.settings.sender
    repository = Repository(admin.world, PrunedGenerations)
    with repository.open(record_of(run)) as cached:
        await repository.refresh(cached)
        for stretch in stretches:

            def change(stretch: Stretch = stretch) -> Change:
                known = cached.aggregate
                if known.up_to + 1 != stretch.first:
                    raise Refusal("conflict", f"another prune is at work on {run}")
                pruned = GenerationsPruned(
                    of=run.key,
                    first=stretch.first,
                    archive=seal,
                    caused=sorted((facts.made | facts.ledger) - known.caused) or None,
                    calls=sorted(facts.calls - known.calls) or None,
                    payloads=sorted(set(stretch.payloads)) or None,
                    removed=stretch.removed,
                )
                return Change([pruned], by(sender, sender), Cause(verb="prune"))

            await repository.commit(cached, change)


async def remove_recorded(admin: Admin, stored: Record) -> list[str]:
    """Removes the commits that this record names, if they are still there. Returns the names of their payloads."""
    commit = commits.decode(stored.data)
    (event,) = await commits.events_of(commit, Address.parse(commit.aggregate), admin.world.payloads)
    assert isinstance(event, GenerationsPruned)
    await admin.log.purge(admin.world.subjects.log(event.of), event.removed[-1][0] + 1)
    return event.payloads or []

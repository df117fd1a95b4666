"""Prune and erase. Every tombstone is appended before anything is removed, and records go before their payloads.

So the log verifies wherever this is killed, and the next prune or erase finishes what was left.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from perdure.audit import exports
from perdure.audit.facts import Facts, facts_of, with_all_it_caused
from perdure.audit.generations import record_of
from perdure.audit.log_copy import LogCopy
from perdure.audit.people import by_metadata
from perdure.audit.source import Live, Progress, Stored, payload_names
from perdure.audit.verify import Verifier
from perdure.audit.whose import Whose, before_tenants
from perdure.operations import generations
from perdure_shared.domain.address import Address, is_service, tenant_in
from perdure_shared.errors import Failure, Refusal, Unreadable
from perdure_shared.events import ledger
from perdure_shared.events.common import Tombstone
from perdure_shared.events.event import Event
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.messages import is_stored, sequence_of
from perdure_shared.jetstream.payloads import upload_prefix
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import By, Cause, Change
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.inbound import Envelope
from perdure_workflow.run import Run

_ERASED = "(erased)"


@dataclass
class Removal:
    outcomes: dict[str, str] = field(default_factory=dict)  # of the aggregates that go
    kept: dict[str, str] = field(default_factory=dict)  # and why
    archive: str | None = None
    generations: dict[str, int] = field(default_factory=dict)  # of runs that stay: how many old commits go


async def prune(
    admin: Admin, before: datetime, archive: str | None, progress: Progress | None = None, tenant: str | None = None
) -> Removal:
    """A preview, without an `archive` to write. The ledger is archived too, but stays, with its results."""
    log_copy = await _look(admin, archive is not None, progress)
    removal = Removal()
    whose = await Whose.of(log_copy)
    related: set[str] = set()
    links: dict[str, Json] = {}
    old: list[tuple[Facts, list[generations.Stretch]]] = []
    for key in log_copy.aggregates():
        is_left_out = tenant is not None and await whose.tenant_of(key) != tenant
        if key.startswith("ledger.") or (is_left_out and not key.startswith("schedule.")):  # which may need some
            continue
        try:
            facts = await facts_of(log_copy, key)
        except Unreadable as fault:
            removal.kept[key] = fault.message
            continue
        is_due = not facts.unfinished and facts.last_at < before and not _keeps_its_name(facts.aggregate)
        if facts.aggregate.is_blank:  # a tombstone would use up an id that nothing has had
            continue
        if not is_due and (stretches := generations.old_stretches(log_copy, facts, before)):
            old.append((facts, stretches))
            removal.generations[key] = sum(it.commits for it in stretches)
            related |= facts.ledger
        if facts.unfinished:
            removal.kept |= dict.fromkeys(facts.needs, f"{facts.aggregate.address} still needs it")
        elif is_due and facts.aggregate.tombstone is None:
            removal.outcomes[key] = facts.aggregate.outcome or ""
            links[key] = facts.links
            related |= facts.ledger
            if facts.aggregate.outcome == "failed":
                removal.kept[key] = "it was never delivered"
    removal.outcomes = {key: outcome for key, outcome in removal.outcomes.items() if key not in removal.kept}
    if archive is not None:
        if removal.outcomes or old:
            seal = await _archive(log_copy, {*removal.outcomes, *removal.generations, *related}, before, archive)
            removal.archive = archive
            for facts, stretches in old:
                await generations.record(admin, facts, stretches, seal)
            for key, outcome in list(removal.outcomes.items()):
                if not await _entomb(admin, log_copy, key, "pruned", outcome, archive=seal, **links[key]):
                    removal.kept[key] = "it changed meanwhile"
                    del removal.outcomes[key]
        await _sweep(admin)
    return removal


def _keeps_its_name(aggregate: Aggregate) -> bool:
    """A tombstone would use up an id that may yet be started, or the name of a schedule that may be made again."""
    if isinstance(aggregate, Run):
        was_only_refused = aggregate.outcome == "refused" and not aggregate.address.id.startswith("_")
        return was_only_refused or aggregate.is_started_by_signals
    return aggregate.outcome == "deleted"


async def _look(admin: Admin, acting: bool, progress: Progress | None) -> LogCopy:
    await admin.log_info()
    if acting:
        await admin.wait_for_notifier()
    return await LogCopy.of(await Live.of(admin.world, progress))


async def _archive(log_copy: LogCopy, keys: set[str], before: datetime, name: str) -> str:
    if name == "-" or Path(name).expanduser().exists():
        raise Refusal(
            "conflict", f"--archive: {name} must be a new file, as it may be the only copy of what was pruned"
        )
    with exports.creating(name) as file:
        seal = await exports.write(log_copy.part(keys, {"pruned_before": before}), file)
    (await Verifier(exports.Export(name)).run()).require_none("nothing was pruned")
    return seal.sha256


async def erase(admin: Admin, root: Address, reason: str | None, progress: Progress | None = None) -> Removal:
    """A preview, without a `reason`."""
    log_copy = await _look(admin, reason is not None, progress)
    namesakes = _namesakes(log_copy, root)
    if namesakes and not log_copy.has(root.key):
        raise Refusal("not_found", f"the log has no {root}; name its tenant, such as --tenant {namesakes[0].tenant!r}")
    removal = await _erase(admin, log_copy, await with_all_it_caused(log_copy, root.key, shared_too=False), reason)
    for other in namesakes:
        removal.kept[other.key] = f"it has this id too; erase with --tenant {other.tenant!r}, if that is the one"
    return removal


def _namesakes(log_copy: LogCopy, address: Address) -> list[Address]:
    """Those that may have been meant, if no tenant was named."""
    if address.tenant is not None:
        return []
    others = map(Address.parse, log_copy.aggregates(f"{address.kind}.{address.name}."))
    return [it for it in others if it.id == address.id and it.tenant is not None]


async def erase_by_metadata(
    admin: Admin,
    wanted: Mapping[str, str],
    reason: str | None,
    progress: Progress | None = None,
    tenant: str | None = None,
) -> Removal:
    """A tombstone keeps no metadata, so this also finishes any erasure that was cut off."""
    log_copy = await _look(admin, reason is not None, progress)
    found = await by_metadata(log_copy, wanted, tenant)
    family: dict[str, Facts] = {}
    for key in found.theirs:
        family |= await with_all_it_caused(log_copy, key, shared_too=False)
    for key in found.erased:
        earlier = await with_all_it_caused(log_copy, key, shared_too=False)
        calls = {ref for facts in earlier.values() for ref in facts.calls}
        for member, facts in earlier.items():
            is_left = await _restated(log_copy, member, calls) if _is_ledger(member) else not facts.aggregate.tombstone
            if is_left:
                family |= earlier
                break
    removal = await _erase(admin, log_copy, family, reason)
    removal.kept |= {key: why for key, why in found.undecided.items() if key not in family}
    return removal


def _is_ledger(key: str) -> bool:
    return key.startswith("ledger.")


async def _erase(admin: Admin, log_copy: LogCopy, family: dict[str, Facts], reason: str | None) -> Removal:
    removal = Removal()
    calls = {ref for facts in family.values() for ref in facts.calls}
    restated = {key: await _restated(log_copy, key, calls) for key in family if _is_ledger(key)}
    for key, facts in family.items():
        address = facts.aggregate.address
        tombstone = facts.aggregate.tombstone
        if facts.unfinished:
            raise Refusal("conflict", f"{address} cannot be erased: {facts.unfinished}")
        if restated.get(key, tombstone is None):
            removal.outcomes[key] = facts.aggregate.outcome or ""
        elif tombstone is not None and tombstone.how == "pruned":
            removal.kept[key] = "it was pruned, so its content is in an archive"
        if facts.pruned_up_to:
            removal.kept[record_of(address).key] = f"the old generations of {address} are in an archive"
        sharers = log_copy.callers_with(f'"entry":"{address.id}"') if restated.get(key) else set()
        for other in sorted((facts.used | facts.told | sharers) - family.keys()):
            if not other.startswith("schedule."):
                removal.kept[other] = f"it has content from {address}, but a life of its own"
    if reason is not None:
        await _remove_commands(admin, [family[key].aggregate for key in removal.outcomes])
        for key, outcome in removal.outcomes.items():  # the root first: after that, nothing more can come of it
            rest = restated.get(key, [])
            links = family[key].links
            if not await _entomb(admin, log_copy, key, "erased", outcome, rest, reason=reason, **links):
                raise Refusal("conflict", f"{Address.parse(key)} changed meanwhile; erase again")
        await _sweep(admin)
    return removal


async def _remove_commands(admin: Admin, aggregates: list[Aggregate]) -> None:
    """Commands stay in their stream for a moment after they were dealt with. These go before what names them does."""
    addresses = {it.address for it in aggregates}
    answered = {
        (it.address.kind, it.address.name, *identity, kept.digest)
        for it in aggregates
        for identity, kept in it.answers.items()
    }
    messages = {sequence_of(message): message for _, _, sender, message, _ in answered if message and not sender}
    stream = admin.world.subjects.stream("CMD")
    async for record in admin.commands(delivered=True):
        envelope, (kind, name) = Envelope.of(record.subject), record.subject.split(".")[3:5]
        try:
            fields = envelope.fields(record.data)
        except Refusal:
            continue
        target = str(fields.get("conversation") or fields.get("id"))
        named = kind, name, target, str(fields["tenant"]) if "tenant" in fields else None
        fingerprint = None if envelope.from_service else digest(envelope.verb, fields)  # other runs may share its id
        if (
            named in addresses
            or (kind, name, envelope.sender, str(fields.get("request_id")), fingerprint) in answered
            or (record.sequence in messages and await is_stored(admin.connection, stream, messages[record.sequence]))
        ):
            await admin.remove_command(record.sequence)


async def _restated(log_copy: LogCopy, key: str, theirs: Container[str]) -> list[Event]:
    """The events of a ledger entry or lock, without what these calls put there. None, if that is nothing."""
    before = await before_tenants(log_copy) if tenant_in(key) is None else None
    changed = False
    restated: list[Event] = []
    owners: list[bool] = []  # of each attempt: whether it is erased
    async for moment in log_copy.moments(key):
        if commits.is_tombstone(moment.commit):
            restated = []
            owners = []
            changed = False
        for event in moment.events:
            blanks: dict[str, Json] = {}
            if isinstance(event, ledger.Attempted):
                owners.append(event.owner.ref in theirs)
                blanks = {"input": None, "exact": None} if owners[-1] else {}
            elif isinstance(event, ledger.Doubted) and owners[-1]:
                blanks = {"error": Failure(code=event.error.code, message=_ERASED)}
            elif isinstance(event, ledger.Concluded | ledger.LateResult) and owners[event.attempt - 1]:
                blanks = {name: _ERASED for name in ("output", "reason") if getattr(event, name, None) is not None}
                if getattr(event, "exact", None):
                    blanks["exact"] = None
            elif isinstance(event, ledger.Unlocked) and event.ref in theirs:
                blanks = dict.fromkeys(("input", "input_exact", "output", "exact"))
            if not isinstance(event, Tombstone):
                restated.append(event.model_copy(update=blanks))
                changed = changed or restated[-1] != event
            if isinstance(event, ledger.Attempted) and before is not None and is_service(moment.commit.by.sender):
                its_tenant = before.tenant_of(moment.commit.by.principal)  # which the commit will no longer show
                restated[-1] = restated[-1].model_copy(update={"tenant_before": its_tenant})
    return restated if changed else []


async def _entomb(
    admin: Admin,
    log_copy: LogCopy,
    key: str,
    how: Literal["pruned", "erased"],
    outcome: str,
    rest: Sequence[Event] = (),
    **more: Json,
) -> bool:
    """False if the aggregate has moved on since it was looked at."""
    world = admin.world
    removed: dict[int, str | None] = {}
    async for moment in log_copy.moments(key):
        if not moment.aggregate.exists and commits.may_begin_a_run(moment.commit):
            more["pruned_before"] = moment.commit.version - 1
        if isinstance(moment.events[0], Tombstone):
            removed.update(moment.events[0].removed)
    removed |= {it.sequence: None if it.is_stray else commits.sha256(it.data) for it in log_copy.records(key)}
    tombstone = Tombstone(how=how, outcome=outcome, removed=sorted(removed.items()), **more)
    sender = world.settings.sender
    encoded = commits.encode(
        Change([tombstone, *rest], By(sender=sender, principal=sender), Cause(verb=how.removesuffix("d"))),
        id=world.entropy.new_id(),
        key=moment.aggregate.address.key,
        version=moment.commit.version + 1,
        at=world.clock.now(),
        prev=commits.sha256(moment.stored.data),
        room=world.bus.max_bytes,
    )
    for name, payload in encoded.payloads.items():
        await world.payloads.put(name, payload)
    return await world.log.append(world.subjects.log(key), max(removed), encoded.data, encoded.headers) is not None


async def _sweep(admin: Admin) -> None:
    """Removes what any tombstone has left behind."""
    subjects = admin.world.subjects
    seen: set[str] = set()
    before: dict[str, int] = {}
    needed: dict[str, set[str]] = {}  # by each aggregate that has a tombstone: the payloads from there on
    records_of_generations = []
    end = await admin.log.end()
    async for record in admin.log.read(subjects.log(">"), 0, end, end):
        if commits.topics_in(record.headers) == [ledger.GenerationsPruned.TOPIC]:
            records_of_generations.append(record)
        key = record.subject.removeprefix(subjects.log(""))
        if commits.topics_in(record.headers)[0] == "tombstone":
            needed[key] = set()
            if key in seen:
                before[key] = record.sequence
        if key in needed:
            needed[key].update(payload_names(Stored(record.sequence, key, record.data)))
        seen.add(key)
    for key, sequence in before.items():
        if key.startswith("agent."):
            await admin.chunks.purge(subjects.chunks(f"{key}.*"))
        await admin.log.purge(subjects.log(key), sequence)
    of_generations = {name for it in records_of_generations for name in await generations.remove_recorded(admin, it)}
    for name in [name async for name in admin.payloads.names()]:
        key = name.rpartition("/")[0]
        if name in of_generations or (key in needed and name not in needed[key]):
            await admin.payloads.delete(name)
    gone = tuple(upload_prefix(key) for key in needed if not key.startswith("ledger."))  # the ledger lives on
    for nuid in await admin.payloads.unlisted():
        if nuid.startswith(gone):
            await admin.payloads.remove_chunks(nuid)

"""Loads an export into an empty deployment, and keeps its actions on hold until an operator releases them.

Each record gets its old sequence, so that tombstones and anchors stay true.
"""

from collections.abc import AsyncIterator, Iterator

from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Live, Payload, Progress, Source
from perdure.audit.verify import Verifier
from perdure.operations.recover import Recovered, recover
from perdure_agent.conversation.conversation import Conversation
from perdure_shared import limits
from perdure_shared.actions.call import ActionCall
from perdure_shared.actions.ledger import HOLD, Ledger, LedgerEntry, key_of
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.errors import Refusal
from perdure_shared.events import ledger as events
from perdure_shared.events.event import Event
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import provision
from perdure_shared.ports import Record
from perdure_shared.store import commits
from perdure_shared.store.commits import By
from perdure_shared.values.json import Json
from perdure_shared.world import World
from perdure_workflow.run import Run

_REF = "restore"
_FILLER = "_removed"  # takes the place of a record that was pruned or erased, until the end of the restore
_BATCH = 500
_BATCH_BYTES = 4 * limits.MIB


async def restore(admin: Admin, source: Source, progress: Progress | None = None) -> Recovered:
    if source.cut.filter is not None:
        raise Refusal(
            "invalid", "this export is filtered, so it may lack ledger keys; only a whole one can be restored"
        )
    log_copy = await LogCopy.of(source)
    (await Verifier(log_copy.part(None, None)).run()).require_none("nothing was restored")
    if running := await admin.running_services():
        raise Refusal("conflict", f"stop the services first ({', '.join(running)} answered), and start them afterwards")
    resuming = not await provision(admin.connection, replicas=3 if admin.connection.is_to_a_cluster else 1)
    if (loaded := await admin.log.end()) and not (resuming and await _is_prefix(admin, log_copy)):
        raise Refusal("conflict", f"the log of namespace {admin.world.settings.namespace!r} is not empty")
    await admin.mark_restoring(True)
    batch: list[Record] = []
    size = 0
    async for record in _records(admin.world, log_copy, loaded):
        batch.append(record)
        size += len(record.data)
        if size > _BATCH_BYTES or len(batch) == _BATCH or record.sequence == log_copy.cut.end:
            await admin.load(batch)
            batch, size = [], 0
            if progress is not None:
                progress(record.sequence, log_copy.cut.end)
    await admin.log.purge(admin.world.subjects.log(_FILLER))
    await Ledger(admin.world).append(
        HOLD, _operator(admin.world), lambda it: [] if it.locked_by else [events.Locked(ref=_REF)]
    )
    recovered = await recover(admin)
    await admin.mark_restoring(False)
    return recovered


async def _is_prefix(admin: Admin, log_copy: LogCopy) -> bool:
    """Whether the restore that was cut off was of this export."""
    expected = (it for it in log_copy.records() if not it.is_stray)
    async for item in (await Live.of(admin.world)).items():
        if not isinstance(item, Payload) and not item.is_stray:
            twin = next(expected, None)
            if twin is None:
                return item.key == HOLD.key  # the restore's own commits begin with that
            if twin[:3] != item[:3]:
                return False
    return True


async def _records(world: World, log_copy: LogCopy, after: int) -> AsyncIterator[Record]:
    def fillers(upto: int) -> Iterator[Record]:
        return (Record(world.subjects.log(_FILLER), sequence, {}, b"") for sequence in range(after + 1, upto + 1))

    async for item in log_copy.part(None, None).items():
        if isinstance(item, Payload):
            await world.payloads.put(*item)
        elif item.sequence > after:
            for filler in fillers(item.sequence - 1):
                yield filler
            headers = {}
            if not item.is_stray:
                commit = commits.decode(item.data)
                headers = commits.headers_for(commit.version, (event["type"] for event in commit.events))
            after = item.sequence
            yield Record(world.subjects.log(item.key), item.sequence, headers, item.data)
    for filler in fillers(log_copy.cut.end):
        yield filler


def _operator(world: World) -> By:
    return By(sender=world.settings.sender, principal=world.settings.sender)


async def open_calls(world: World, progress: Progress | None = None) -> list[ActionCall]:
    if (await Ledger(world).read(HOLD)).locked_by is None:
        raise Refusal("conflict", "actions are not on hold")
    found: list[ActionCall] = []
    for kind in APP_KINDS:
        log_copy = await LogCopy.of(await Live.of(world, progress, f"{kind}.>"))
        for key in log_copy.aggregates():
            if isinstance(caller := await log_copy.rebuild(key), Conversation | Run):
                found += caller.actions.open.values()
    return found


async def record_as_happened(world: World, key: str, result: Json, reason: str | None) -> None:
    """Only for a call that waits on the hold: it has its approval and its lock, so it counts as any other would."""
    calls = [it for it in await open_calls(world) if it.request.entry == key]
    held = next((it for it in calls if it.wait is not None and it.wait.on == "hold"), None)
    if held is None:
        raise Refusal("not_found", f"no call with the key {key!r:.80} waits on the hold")
    request = held.request
    by = _operator(world)
    owner = held.reply_to

    def decide(entry: LedgerEntry) -> list[Event]:
        if entry.state != "free":
            raise Refusal("conflict", f"that key is already {entry.state.replace('_', ' ')}")
        attempt = entry.next_attempt(owner, request, world.clock.now())
        said = {"witness": "person", "by": by.principal, "reason": reason, "output": result}
        return [attempt, events.Settled(attempt=attempt.attempt, wake=[owner, *entry.waiters.values()], **said)]

    await Ledger(world).append(key_of(request), by, decide)


async def release(world: World) -> None:
    released = await Ledger(world).append(HOLD, _operator(world), lambda it: it.unlock(_REF) if it.locked_by else [])
    if not released.is_done:
        raise Refusal("conflict", "actions are not on hold")

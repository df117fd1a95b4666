"""Rebuilds the queues, the timers and the notifier's position from the log, issuing only what is still owed."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import cast

from pydantic_core import from_json

from perdure.audit.facts import Facts, facts_of
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Live, Progress
from perdure_notifier.relay.relay import send
from perdure_notifier.relay.timers import Timers
from perdure_shared.domain.address import Address
from perdure_shared.domain.kinds import Kind
from perdure_shared.engine.work_queue import queue_work
from perdure_shared.errors import Unreadable
from perdure_shared.events.common import Woken
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import provision
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import By, Cause, Change
from perdure_shared.store.repository import Repository
from perdure_shared.values.json import Json


@dataclass
class Recovered:
    work: int = 0
    timers: int = 0
    commands: int = 0
    unreadable: list[str] = field(default_factory=list)


async def recover(admin: Admin, progress: Progress | None = None) -> Recovered:
    """Safe to repeat, and while services run: all that it issues is harmless twice."""
    await admin.log_info()
    await provision(admin.connection)
    queued = await _already_queued(admin)
    done = Recovered()
    log_copy = await LogCopy.of(await Live.of(admin.world, progress))
    for key in log_copy.aggregates():
        try:
            await _issue(admin, await facts_of(log_copy, key), queued, done)
        except Unreadable as fault:
            done.unreadable.append(fault.message)
    if not done.unreadable:  # otherwise the notifier reads it all, and keeps what it cannot relay until that is mended
        await admin.position_notifier(log_copy.cut.end)
    return done


async def _already_queued(admin: Admin) -> set[object]:
    found: set[object] = set()
    for stream in ("TIMERS", "WORK", "CMD"):
        records = admin.commands(delivered=False) if stream == "CMD" else admin.queued(stream)
        async for record in records:
            with suppress(ValueError, KeyError, TypeError):
                body = from_json(record.data)
                tokens = record.subject.split(".")
                if stream == "TIMERS":
                    found.add((body["aggregate"], datetime.fromisoformat(body["due"])))
                elif stream == "WORK":
                    found.add((_key(tokens[2:], body), body["version"]))
                elif tokens[2] == "_notifier" and tokens[5] == "wake":
                    found.add((_key(tokens[3:5], body), datetime.fromisoformat(body["due"])))
                elif tokens[2] == "_notifier":
                    found.add(body["request_id"])
    return found


def _key(kind_and_name: list[str], body: dict[str, Json]) -> str:
    kind, name = kind_and_name
    return Address(cast(Kind, kind), name, body["id"], body.get("tenant")).key


async def _issue(admin: Admin, facts: Facts, queued: set[object], done: Recovered) -> None:
    world, aggregate = admin.world, facts.aggregate
    address, holder = aggregate.address, aggregate.holder
    if aggregate.tombstone is not None and address.kind != "ledger":
        return
    for request_id, outgoing in facts.owed:
        if request_id not in queued:
            await send(world, outgoing, request_id)
            done.commands += 1
    if aggregate.timer is not None and (address.key, aggregate.timer) not in queued:
        await Timers(world).file(address, aggregate.timer, aggregate.commits)
        done.timers += 1
    if holder is not None and holder.message is not None:
        version = None if await admin.is_queued(holder.message) else await _wake_again(admin, aggregate)
    else:
        version = None if (address.key, aggregate.woken_by) in queued else aggregate.woken_by
    if version is not None:
        await queue_work(world, address, version)
        done.work += 1


async def _wake_again(admin: Admin, known: Aggregate) -> int | None:
    """Its lease is gone, so nothing would ever take it over. A holder that lives is fenced by this commit."""
    repository = Repository(admin.world, type(known))
    sender = admin.world.settings.sender
    woken = Change([Woken()], By(sender=sender, principal=sender), Cause(verb="recover"))
    with repository.open(known.address) as entry:
        await repository.refresh(entry)

        def wake_if_orphaned() -> Change | None:
            holder = entry.aggregate.holder
            is_the_same = holder is not None and known.holder is not None and holder.message == known.holder.message
            return woken if is_the_same else None

        if await repository.commit(entry, wake_if_orphaned):
            return entry.aggregate.woken_by
        return None

"""Reads the commits of one run or conversation straight from the log. Whoever calls this has checked who asks."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import from_json

from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal
from perdure_shared.ports import Record
from perdure_shared.store import commits
from perdure_shared.values.json import Json
from perdure_shared.world import World


def version_of(record: Record) -> int:
    version = record.headers.get(commits.VERSION_HEADER, "")
    return int(version) if version.isdecimal() else 0


async def tail_of(world: World, address: Address) -> Record:
    tail = await world.log.last(world.subjects.log(address.key))
    if tail is None:
        raise Refusal("not_found", f"there is no {address}")
    if "tombstone" in commits.topics_in(tail.headers):
        raise Refusal("not_found", f"{address} was pruned or erased")
    return tail


async def records_of(
    world: World, address: Address, after: int, tail: Record, expected: int
) -> AsyncGenerator[Record, None]:
    async with aclosing(world.log.read(world.subjects.log(address.key), after, tail.sequence, expected)) as records:
        async for record in records:
            if not commits.is_stray(record):
                yield record


async def record_at(world: World, address: Address, sequence: int) -> Record:
    record = await world.log.next(world.subjects.log(address.key), sequence - 1)
    if record is None or record.sequence != sequence or commits.is_stray(record):
        raise Refusal("not_found", f"{address} has no such commit; it may have been pruned")
    return record


async def whole_commit(world: World, address: Address, sequence: int) -> Json:
    """With its payloads in place of their stubs."""
    commit = commits.decode((await record_at(world, address, sequence)).data).model_dump(mode="json", exclude={"id"})
    commit["cause"] = {name: it for name, it in commit["cause"].items() if it is not None}
    for index, event in enumerate(commit["events"]):
        if stub := event.get("stored"):
            commit["events"][index] = from_json(await commits.load_payload(world.payloads, address.key, stub["sha256"]))
    return commit

"""A page of the schedules that were made at run time. The log's own subjects are their index."""

import asyncio
from contextlib import suppress

from perdure_notifier.schedules.ticker import Ticker
from perdure_shared.domain.address import RUNTIME, Address, tenant_in
from perdure_shared.domain.identity import READ, Caller
from perdure_shared.errors import Unreadable
from perdure_shared.store.repository import Repository
from perdure_shared.wire.queries import ScheduleList
from perdure_shared.wire.replies import ScheduleStatus
from perdure_shared.world import World

_LOOKED_AT = 1_000  # for one page
_AT_ONCE = 25


def may_list(caller: Caller, status: ScheduleStatus) -> bool:
    return caller.may_see(status.tenant) and (caller.has(READ) or status.principal == caller.principal)


async def status_of(repository: Repository[Ticker], address: Address) -> ScheduleStatus | None:
    with repository.open(address) as cached, suppress(Unreadable):
        await repository.refresh(cached)
        return cached.aggregate.view() if cached.aggregate.is_there else None
    return None


async def page_of(
    world: World, repository: Repository[Ticker], query: ScheduleList, caller: Caller
) -> tuple[list[ScheduleStatus], str | None]:
    """By name, with the cursor of the next. A page may be short, or empty, and still have one."""
    subjects = await world.log.subjects(world.subjects.log(f"schedule.{RUNTIME}.*"))
    keys = sorted(it.removeprefix(world.subjects.log("")) for it in subjects)
    keys = [key for key in keys if key > (query.cursor or "") and caller.may_see(tenant_in(key))]
    looked_at, found = keys[: min(query.limit, _LOOKED_AT)], []
    for start in range(0, len(looked_at), _AT_ONCE):
        addresses = map(Address.parse, looked_at[start : start + _AT_ONCE])
        found += await asyncio.gather(*(status_of(repository, it) for it in addresses))
    items = [it for it in found if it is not None and may_list(caller, it)]
    return items, looked_at[-1] if len(keys) > len(looked_at) else None

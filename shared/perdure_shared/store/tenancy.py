"""Whether a log has tenants. A service whose app disagrees does not start, since it would miss settled keys."""

import asyncio

from perdure_shared.domain.address import Address
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.errors import Declined, Refusal, Unavailable
from perdure_shared.events.ledger import TenantsBegan
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import By, Cause, Change
from perdure_shared.store.repository import Repository
from perdure_shared.world import World

TENANCY = Address("ledger", "_tenants", "mark")

_TRIES = 240
_TURNED_OFF = (
    "this log has tenants, and the App has no tenant=. Without it, each customer could see the others' runs, "
    "and keys that were settled would be free: give the App its tenant= again"
)
_TURNED_ON = (
    "the App has tenant=, but this log has runs or conversations from before that. Their settled keys would be free "
    "and their owners locked out: stop the services, and run `perdure adopt-tenants APP` as admin"
)


class Tenancy(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.began: TenantsBegan | None = None

    @property
    def outcome(self) -> str:
        return "on"

    def on_tenants_began(self, event: TenantsBegan) -> None:
        self.began = event


async def read_mark(world: World) -> TenantsBegan | None:
    return (await Repository(world, Tenancy).read_afresh(TENANCY)).began


async def mark(world: World, began: TenantsBegan, by: By) -> None:
    """Only the first mark counts."""
    repository = Repository(world, Tenancy)
    with repository.open(TENANCY) as cached:
        await repository.commit(cached, lambda: None if cached.aggregate.began else Change([began], by, Cause()))


async def agree_on_tenants(world: World, marks_as: By | None = None) -> None:
    """Before a service takes any work. Those that write runs or conversations mark a log that has none yet."""
    for _ in range(_TRIES):
        try:
            return await _agree(world, marks_as)
        except Declined:
            raise
        except Unavailable:
            await asyncio.sleep(0.25)
    await _agree(world, marks_as)


async def _agree(world: World, marks_as: By | None) -> None:
    if not world.access.has_tenants:
        if await read_mark(world) is not None:
            raise Refusal("conflict", _TURNED_OFF)
        return
    is_used = await has_history(world)  # first, since another service may mark the log and then add to it
    if (began := await read_mark(world)) is not None:
        world.access.before_tenants = began.before
    elif is_used:
        raise Refusal("conflict", _TURNED_ON)
    elif marks_as is not None:
        await mark(world, TenantsBegan(), marks_as)


async def has_history(world: World) -> bool:
    return any([await world.log.next(world.subjects.log(f"{kind}.>"), 0) for kind in APP_KINDS])

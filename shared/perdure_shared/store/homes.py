"""The tenants that each principal has lately acted in, so that a command which comes again finds what it did.

Ana's `start` is committed in acme, and its replica dies. She is moved to globex before the command comes again. Were it
looked for only there, it would start a second run, and nobody would take up the first.
"""

from perdure_shared.domain.address import Address
from perdure_shared.events.ledger import ActedIn
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import By, Cause, Change
from perdure_shared.store.repository import Repository
from perdure_shared.values.json import digest
from perdure_shared.world import World

HOMES = "_homes"  # in place of an action's name
_KEPT = 8


class Home(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.tenants: list[str | None] = []

    @property
    def outcome(self) -> str:
        return "free"

    def on_acted_in(self, event: ActedIn) -> None:
        self.tenants = [*self.tenants, event.tenant][-_KEPT:]


class Homes:
    def __init__(self, world: World, by: By) -> None:
        self._repository = Repository(world, Home)
        self._by = by

    async def note(self, principal: str, tenant: str | None) -> None:
        """Before the command acts. It costs nothing while the principal stays where they are."""
        with self._repository.open(_address(principal)) as cached:

            def change() -> Change | None:
                is_known = tenant in cached.aggregate.tenants
                return None if is_known else Change([ActedIn(tenant=tenant)], self._by, Cause())

            if tenant not in cached.aggregate.tenants:
                await self._repository.commit(cached, change)

    async def of(self, principal: str) -> list[str | None]:
        with self._repository.open(_address(principal)) as cached:
            await self._repository.refresh(cached)
            return cached.aggregate.tenants


def _address(principal: str) -> Address:
    return Address("ledger", HOMES, digest(principal))

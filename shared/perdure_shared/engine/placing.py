"""Which tenant a command is for. That is part of its aggregate's name, so it is settled before anything is loaded."""

from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.incoming import Incoming
from perdure_shared.errors import Newer
from perdure_shared.store import tenancy
from perdure_shared.store.commits import by
from perdure_shared.store.homes import Homes
from perdure_shared.store.repository import A, Repository
from perdure_shared.wire.commands import Command
from perdure_shared.world import World


class Placing:
    """For runs and conversations."""

    def __init__(self, world: World, sender: str) -> None:
        self._world = world
        self._homes = Homes(world, by(sender, sender))
        self._may_be_marked = not world.access.has_tenants

    async def check_log(self) -> None:
        """While a log is empty, a service of a deploy with tenants may mark it, though this one is still running."""
        if self._may_be_marked:
            has_history = await tenancy.has_history(self._world)
            if await tenancy.read_mark(self._world) is not None:
                raise Newer("the log has got tenants, and this replica's App has none")
            self._may_be_marked = not has_history

    async def note(self, command: Command, caller: Caller) -> None:
        if (command.tenant or command.implied_tenant()) != caller.tenant or caller.tenant is None:
            await self._homes.note(caller.principal, caller.tenant)

    async def earlier(
        self, incoming: Incoming, command: Command, address: Address, repository: Repository[A]
    ) -> Address | None:
        """Where a command that has come again was dealt with, whatever tenant its principal has by now."""
        if incoming.delivery.count == 1:
            return None
        named = command.tenant or command.implied_tenant()
        homes = await self._homes.of(command.on_behalf_of or incoming.envelope.sender)
        candidates = [named] if command.tenant else [named, *homes]
        for tenant in dict.fromkeys(candidates):
            with repository.open(address._replace(tenant=tenant)) as cached:
                await repository.refresh(cached)
                if cached.aggregate.has_answered(incoming.identity):
                    return cached.aggregate.address
        return None

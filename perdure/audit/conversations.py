"""Picks conversations out of a log, as `AGENT/ID`, or as `AGENT` for all of that agent's."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Payload, Source, Stored
from perdure_shared.domain.address import Address, check_name, check_tenant
from perdure_shared.errors import Refusal


class Choice(NamedTuple):
    agent: str
    id: str | None
    tenant: str | None

    @classmethod
    def of(cls, given: str, tenant: str | None) -> "Choice":
        agent, _, id = str(given).partition("/")
        return cls(check_name(agent, "agent"), id or None, check_tenant(tenant))

    def has(self, address: Address) -> bool:
        """Without a tenant, an id means that of no tenant, and an agent means all."""
        if self.id is not None:
            return address == Address("agent", self.agent, self.id, self.tenant)
        return address[:2] == ("agent", self.agent) and self.tenant in (None, address.tenant)

    def __str__(self) -> str:
        what = f"conversation {self.agent}/{self.id}" if self.id else f"conversation with the agent {self.agent!r}"
        return what + (f" in the tenant {self.tenant!r}" if self.tenant else "")


class _OfAgents:
    def __init__(self, source: Source, choices: Sequence[Choice]) -> None:
        self.cut = source.cut
        self._source = source
        self._prefixes = tuple(f"agent.{it.agent}." for it in choices)

    async def items(self) -> AsyncIterator[Stored | Payload]:
        async for item in self._source.items():
            if (item.name if isinstance(item, Payload) else item.key).startswith(self._prefixes):
                yield item


async def copy_of(source: Source, choices: Sequence[Choice]) -> tuple[LogCopy, list[Address]]:
    log_copy = await LogCopy.of(_OfAgents(source, choices))
    addresses = list(map(Address.parse, log_copy.aggregates()))
    for choice in choices:
        if not any(map(choice.has, addresses)):
            tenants = sorted({it.tenant for it in addresses if it.tenant and it.id == choice.id})
            hint = f"; name its tenant, such as {tenants[0]!r}" if tenants else ""
            raise Refusal("not_found", f"the log has no {choice}{hint}")
    return log_copy, [it for it in addresses if any(choice.has(it) for choice in choices)]

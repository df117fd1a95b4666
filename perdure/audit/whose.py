"""Which tenant an aggregate is of: by its name, or by its owner if it is from before the app had tenants."""

from contextlib import suppress

from perdure.audit.log_copy import LogCopy
from perdure_shared.domain.address import tenant_in
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.errors import Unreadable
from perdure_shared.store.tenancy import TENANCY, Tenancy


async def before_tenants(log_copy: LogCopy) -> BeforeTenants | None:
    mark = await log_copy.rebuild(TENANCY.key)
    assert isinstance(mark, Tenancy)
    return None if mark.began is None else mark.began.before


class Whose:
    def __init__(self, log_copy: LogCopy, before: BeforeTenants | None) -> None:
        self._log_copy = log_copy
        self._before = before

    @classmethod
    async def of(cls, log_copy: LogCopy) -> "Whose":
        return cls(log_copy, await before_tenants(log_copy))

    async def tenant_of(self, key: str) -> str | None:
        tenant = tenant_in(key)
        if tenant is None and self._before is not None and key.startswith(("workflow.", "agent.")):
            with suppress(Unreadable):
                return (await self._log_copy.rebuild(key)).tenant_before(self._before)
        return tenant

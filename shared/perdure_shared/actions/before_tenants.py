"""What was settled before an app had tenants. It stays settled for the tenant of the principal whose call it was.

If that is not known, or was staff's, it may have been for any tenant, and so counts against all.
"""

from typing import NamedTuple

from perdure_shared.actions.ledger import Ledger, LedgerEntry
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.events.actions import ActionRequested


class OldKey(NamedTuple):
    entry: LedgerEntry
    is_own: bool  # so its result may be shown


async def old_key(ledger: Ledger, before: BeforeTenants | None, request: ActionRequested) -> OldKey | None:
    if before is None or request.bare_entry is None:
        return None
    return _if_it_counts(await ledger.read(Address("ledger", request.action, request.bare_entry)), before, request)


async def old_keys_under_lock(
    ledger: Ledger, before: BeforeTenants | None, request: ActionRequested
) -> list[LedgerEntry]:
    """Apart from the call's own."""
    if before is None or request.tenant is None or request.lock is None:
        return []
    lock = await ledger.read(Address("ledger", request.action, request.lock))
    ids = [id for id in dict.fromkeys([*lock.settled_under, *sorted(lock.freed_under)]) if id != request.bare_entry]
    entries = [await ledger.read(lock.address._replace(id=id)) for id in ids]
    return [entry for entry in entries if _if_it_counts(entry, before, request)]


def _if_it_counts(entry: LedgerEntry, before: BeforeTenants, request: ActionRequested) -> OldKey | None:
    if entry.settlement is None:
        return None
    index = entry.settlement.attempt - 1
    if entry.attempts[index].deadline > before.until:  # staff's own, since then
        return None
    tenant = entry.attempts[index].tenant_before or before.tenant_of(entry.attempted_for[index])
    return OldKey(entry, tenant is not None) if tenant in (None, request.tenant) else None

"""Gives a log tenants that has had none. Nothing stored moves: one mark says whose the earlier calls and runs were."""

from datetime import datetime

from perdure.app import App
from perdure.audit.facts import facts_of
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Live, Progress
from perdure_notifier.schedules.ticker import Ticker
from perdure_shared.actions.ledger import LedgerEntry
from perdure_shared.domain.identity import Access
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.errors import Refusal
from perdure_shared.events.event import NEVER
from perdure_shared.events.ledger import TenantsBegan
from perdure_shared.jetstream.admin import Admin
from perdure_shared.store import tenancy
from perdure_shared.store.commits import by
from perdure_shared.values.json import digest

_NAMED = 10


async def adopt(admin: Admin, app: App, *, acting: bool, progress: Progress | None = None) -> dict[str, str | None]:
    """The tenant of each principal who owns something in the log, or has had an action attempted."""
    world = admin.world
    if app.tenant is None:
        raise Refusal("invalid", "this App has no tenant=")
    await admin.log_info()
    if await tenancy.read_mark(world) is not None:
        raise Refusal("conflict", "this log has tenants already")
    if acting and (running := await admin.running_services()):
        raise Refusal("conflict", f"stop the services first; these are running: {', '.join(running)}")

    log_copy = await LogCopy.of(await Live.of(world, progress))
    principals, at, until = await _survey(log_copy)
    access = Access(app.scopes, app.tenant)
    tenants = {name: await access.tenant_of(name) for name in sorted(principals)}
    if acting:
        if await world.log.end() != log_copy.cut.end:
            raise Refusal("conflict", "the log has changed meanwhile, so some service still runs; stop it")
        known = {digest(name): tenant for name, tenant in tenants.items() if tenant is not None}
        before = BeforeTenants(at=at, end=log_copy.cut.end, until=until, tenants=known)
        await tenancy.mark(world, TenantsBegan(before=before), by(world.settings.sender, world.settings.sender))
    return tenants


async def _survey(log_copy: LogCopy) -> tuple[set[str], datetime, datetime]:
    """The principals, the time of the last commit, and the last deadline of an attempt.

    It refuses unfinished work, which could go on to pay under a key that its tenant has since paid too.
    """
    principals: set[str] = set()
    unfinished: list[str] = []
    at = until = NEVER
    for key in log_copy.aggregates():
        facts = await facts_of(log_copy, key)
        aggregate = facts.aggregate
        at = max(at, facts.last_at)
        if isinstance(aggregate, LedgerEntry):
            principals.update(filter(None, aggregate.attempted_for))
            until = max([until, *(attempt.deadline for attempt in aggregate.attempts)])
        elif aggregate.address.kind in APP_KINDS and not aggregate.is_blank:
            principals.update(filter(None, [aggregate.owner]))
            if facts.unfinished:
                unfinished.append(str(aggregate.address))
        elif isinstance(aggregate, Ticker) and aggregate.is_there and not aggregate.is_declared:
            unfinished.append(str(aggregate.address))
        elif facts.owed:  # a tick that has yet to start
            unfinished += [str(it.to) for _, it in facts.owed]
    if unfinished:
        more = f", and {len(unfinished) - _NAMED:,} more" if len(unfinished) > _NAMED else ""
        raise Refusal(
            "conflict",
            f"these have not ended: {'; '.join(unfinished[:_NAMED])}{more}. "
            "Let them end, or cancel or delete them, under the App without tenant=",
        )
    return principals, at, until

"""Who is asking, and what they may do.

NATS authenticates the sender; the app gives each principal's scopes and tenant.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from perdure_shared.domain.address import CONSOLE, Address, check_tenant, is_service
from perdure_shared.domain.kinds import Kind
from perdure_shared.domain.lookup import Lookup
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.errors import Refusal

READ = "perdure:read"
NOTIFY = "perdure:notify"
OPERATE = "perdure:operate"
APPROVE = "perdure:approve"
DELEGATE = "perdure:delegate"

ScopeSource = Mapping[str, Collection[str]] | Callable[[str], Any]

TenantSource = Mapping[str, str | None] | Callable[[str], Any]


@dataclass(frozen=True)
class Caller:
    sender: str
    principal: str
    sent_at: datetime
    scopes: frozenset[str] | None = None  # None allows everything: a service, or anyone in an app without scopes
    derived_id: str = ""  # for an id that the command left out
    tenant: str | None = None  # in which it acts
    stands_for_a_sender: bool = False  # a service sent it, but a sender wrote it: in a schedule that they made

    @property
    def is_service(self) -> bool:
        return is_service(self.sender)

    @property
    def is_the_apps_own(self) -> bool:
        return self.is_service and not self.stands_for_a_sender

    def address(self, kind: Kind, name: str, id: str) -> Address:
        """What an id means to this caller."""
        return Address(kind, name, id, self.tenant)

    def may_see(self, tenant: str | None) -> bool:
        """In a list. Whoever acts in no tenant is staff, and sees across all."""
        return self.tenant in (None, tenant)

    def has(self, scope: str) -> bool:
        return self.scopes is None or scope in self.scopes or (scope in (READ, NOTIFY) and OPERATE in self.scopes)

    def within(self, limit: Collection[str] | None) -> "Caller":
        """As a turn that was narrowed to these scopes left it."""
        if self.scopes is None or limit is None:
            return self
        return replace(self, scopes=self.scopes & frozenset(limit))

    def require(self, scope: str, to: str) -> None:
        if not self.has(scope):
            raise Refusal("forbidden", f"{self.principal} needs the scope {scope} to {to}")

    def check_access(self, owner: str | None, scope: str, what: object) -> None:
        """The owner needs no scope, and what does not exist yet has no owner."""
        if owner is not None and owner != self.principal:
            self.require(scope, f"use {what}, which is another's")

    def check_new_id(self, id: str, field: str) -> None:
        if id.startswith("_") and not self.is_service:
            raise Refusal("invalid", f"{field}: ids that begin with _ are the services' own")


def scope_set(scopes: Iterable[str] | None, field: str) -> frozenset[str]:
    """One scope given as text would otherwise be read as its letters."""
    listed = list(scopes) if isinstance(scopes, Iterable) and not isinstance(scopes, str) else [scopes]
    if scopes and not all(isinstance(scope, str) for scope in listed):
        raise Refusal("invalid", f"{field}: scopes must be text")
    return frozenset(filter(None, listed))


class Access:
    def __init__(self, scopes: ScopeSource | None = None, tenants: TenantSource | None = None) -> None:
        self._scopes = None if scopes is None else Lookup("scopes", scopes, partial(scope_set, field="scopes"))
        self._tenants = None if tenants is None else Lookup("tenant", tenants, check_tenant)
        self.before_tenants: BeforeTenants | None = None  # read from the log as a service starts

    @property
    def has_tenants(self) -> bool:
        return self._tenants is not None

    async def scopes_of(self, principal: str) -> frozenset[str] | None:
        return None if self._scopes is None else await self._scopes.of(principal)

    async def tenant_of(self, principal: str) -> str | None:
        """None for staff."""
        return None if self._tenants is None or principal.startswith("_") else await self._tenants.of(principal)

    async def scopes_within(
        self, principal: str, limit: Collection[str] | None, tenant: str | None
    ) -> frozenset[str] | None:
        """Within what `authorize_turn` left, here or above. One who has moved to another tenant has none here."""
        held = await self.scopes_of(principal)
        if held and await self.tenant_of(principal) not in (None, tenant):
            return frozenset()
        return held if held is None or limit is None else held & frozenset(limit)

    async def caller(
        self,
        sender: str,
        on_behalf_of: str | None,
        sent_at: datetime,
        derived_id: str = "",
        *,
        tenant: str | None = None,
        implied: str | None = None,
    ) -> Caller:
        """`tenant` is the one that the request names, and `implied` the one in an id that it gives."""
        principal = on_behalf_of or sender
        if tenant is not None and not self.has_tenants:
            raise Refusal("invalid", "tenant: this App has no tenants")
        if is_service(sender):
            scopes = None if principal.startswith("_") else await self.scopes_within(principal, None, tenant)
            return Caller(sender, principal, sent_at, scopes, derived_id, tenant)
        if sender == CONSOLE and principal == sender:
            return Caller(sender, principal, sent_at, frozenset(), derived_id)
        if principal.startswith("_"):
            raise Refusal("forbidden", "on_behalf_of: names that begin with _ are the services' own")
        senders_tenant = None
        if principal != sender and sender != CONSOLE:
            senders_tenant, held = await self._standing(sender)
            Caller(sender, sender, sent_at, held).require(DELEGATE, "use on_behalf_of")
        own, scopes = await self._standing(principal)
        if senders_tenant not in (None, own):
            raise Refusal("forbidden", f"on_behalf_of: {sender} may act only for those of its own tenant")
        caller = Caller(sender, principal, sent_at, scopes, derived_id)
        return _in_its_tenant(caller, own, tenant, implied) if self.has_tenants else caller

    async def _standing(self, principal: str) -> tuple[str | None, frozenset[str] | None]:
        """One who is added or removed between two look-ups must not pass for staff, with a tenant's scopes."""
        tenant = await self.tenant_of(principal)
        scopes = await self.scopes_of(principal)
        return tenant or await self.tenant_of(principal), scopes


def _in_its_tenant(caller: Caller, own: str | None, named: str | None, implied: str | None) -> Caller:
    if own is not None:
        if named not in (None, own):
            raise Refusal("forbidden", f"tenant: {caller.principal} may act only in the tenant {own!r}")
        return replace(caller, tenant=own)
    chosen = named or implied
    if chosen is not None and caller.scopes == frozenset():  # to the app, it may be nobody at all
        raise Refusal("forbidden", f"{caller.principal} is of no tenant, and needs some scope to act in one")
    return replace(caller, tenant=chosen)

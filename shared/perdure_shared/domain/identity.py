"""Who is asking, and what they may do. NATS authenticates the sender; the app says which scopes each principal has."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from perdure_shared.aio.allowance import Allowance
from perdure_shared.aio.recent import Recent
from perdure_shared.aio.threads import in_thread
from perdure_shared.domain.address import CONSOLE, is_service
from perdure_shared.errors import Refusal, ScopesUnavailable, Spinning

logger = logging.getLogger("perdure")

READ = "perdure:read"
NOTIFY = "perdure:notify"
OPERATE = "perdure:operate"
APPROVE = "perdure:approve"
DELEGATE = "perdure:delegate"

ScopeSource = Mapping[str, Collection[str]] | Callable[[str], Any]

_LOOKUP_SECONDS = 5
_REST_SECONDS = 60  # after a lookup has blocked the event loop, since every retry would block it again
_RESTING = 1_000


@dataclass(frozen=True)
class Caller:
    sender: str
    principal: str
    sent_at: datetime
    scopes: frozenset[str] | None = None  # None allows everything: a service, or anyone in an app without scopes
    derived_id: str = ""  # for an id that the command left out

    @property
    def is_service(self) -> bool:
        return is_service(self.sender)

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
    def __init__(self, source: ScopeSource | None = None) -> None:
        self._source = source
        self._rests_until: Recent[str, float] = Recent(_RESTING)

    async def scopes_of(self, principal: str) -> frozenset[str] | None:
        """Looked up afresh each time, so that a scope that is taken away stops counting at once."""
        source = self._source
        if source is None:
            return None
        if isinstance(source, Mapping):
            return scope_set(source.get(principal), "scopes")
        unavailable = ScopesUnavailable(f"the scopes of {principal} could not be looked up")
        if time.monotonic() < (self._rests_until.get(principal) or 0):
            raise unavailable
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                is_async = inspect.iscoroutinefunction(source)
                with Allowance(_LOOKUP_SECONDS):
                    found = source(principal) if is_async else await in_thread(partial(source, principal))
                    return scope_set(await found if inspect.isawaitable(found) else found, "scopes")
        except Exception as error:
            logger.warning("the app's scopes function failed for %r: %r", principal, error)
            if isinstance(error, Spinning):
                self._rests_until[principal] = time.monotonic() + _REST_SECONDS
            raise unavailable from None

    async def scopes_within(self, principal: str, limit: Collection[str] | None) -> frozenset[str] | None:
        """Within what `authorize_turn` left, here or above."""
        held = await self.scopes_of(principal)
        return held if held is None or limit is None else held & frozenset(limit)

    async def caller(self, sender: str, on_behalf_of: str | None, sent_at: datetime, derived_id: str = "") -> Caller:
        principal = on_behalf_of or sender
        if sender == CONSOLE and principal == sender:
            return Caller(sender, principal, sent_at, frozenset(), derived_id)
        if principal != sender and not is_service(sender):
            if principal.startswith("_"):
                raise Refusal("forbidden", "on_behalf_of: names that begin with _ are the services' own")
            if sender != CONSOLE:
                Caller(sender, sender, sent_at, await self.scopes_of(sender)).require(DELEGATE, "use on_behalf_of")
        scopes = None if principal.startswith("_") else await self.scopes_of(principal)
        return Caller(sender, principal, sent_at, scopes, derived_id)

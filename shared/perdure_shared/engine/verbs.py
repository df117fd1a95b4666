"""A verb: the body of its command, who may send it, and what decides it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic

from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.errors import Refusal
from perdure_shared.store.aggregate import Verdict
from perdure_shared.store.repository import A
from perdure_shared.wire.commands import Command

Locate = Callable[[str, str, Caller], Awaitable[Address]]  # from a name and an id


@dataclass(frozen=True)
class Verb(Generic[A]):
    body: type[Command]
    decide: Callable[[A, Any, Caller], Verdict]
    internal: bool = False
    scope: str | None = OPERATE  # what anyone but the owner needs; None leaves that to the decision
    prepare: Callable[[Any, Caller], Awaitable[Any]] | None = None  # I/O before the decision; gives it its command
    prepare_acts: bool = False  # on another aggregate, so a probe or a repeat must not get that far
    keeps_duplicates: bool = False  # their receipts, since a later copy might be answered otherwise
    senders_need: str | None = None  # a scope, even as its owner; what the app's own code asks for needs none
    locate: Locate | None = None  # if a sender's command may be for another aggregate than it names

    def check_allowed(self, word: str, aggregate: A, caller: Caller, before: BeforeTenants | None) -> None:
        address = aggregate.address
        if self.senders_need is not None and not caller.is_the_apps_own:
            caller.require(self.senders_need, f"send {word} to the {address.kind} {address.name!r}")
        if self.scope is not None:
            caller.check_access(aggregate.owner, self.scope, address)
        # A run that was restarted would not see the keys that its tenant has settled since.
        is_closed = aggregate.is_from(before) if address.kind == "workflow" else aggregate.tenant_before(before)
        if is_closed and not self.internal:
            raise Refusal("conflict", f"{address} is from before the App had tenants, and can only be read")

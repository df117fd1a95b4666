"""What names an aggregate or a sender, and how any text becomes one token of a subject."""

import re
from typing import NamedTuple, cast
from urllib.parse import quote, unquote

from perdure_shared import limits
from perdure_shared.domain.kinds import KINDS, Kind
from perdure_shared.errors import Refusal

ALL = "_all"  # in place of a name, in a query about every agent or workflow
NOTIFIER = "_notifier"
CONSOLE = "_console"  # may act for any person, and has no other privilege
TICKS = "ticks"  # the id of a declared schedule's one aggregate
RUNTIME = "_runtime"  # in place of a name, for the schedules that are made at run time. Their own names are their ids
REMOVED = "_removed"  # in place of a name, in a command that ends work whose workflow or agent a deploy has removed

_PLAIN = re.compile(r"[A-Za-z0-9_-]+")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


def escape(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return quote(text, safe="").replace(".", "%2E").replace("~", "%7E")


def unescape(token: str) -> str:
    """The text that `escape` makes this token of. Any other token stands for itself, so `%5F` cannot pass for `_`."""
    text = unquote(token)
    return text if escape(text) == token else token


def is_service(sender: str) -> bool:
    return sender.startswith("_") and sender != CONSOLE


def check_name(name: str, kind: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Refusal(
            "invalid", f"{kind} name {name!r:.80} must start with a letter, and hold at most 64 letters, digits, _ or -"
        )
    return name


def check_tenant(tenant: object, field: str = "tenant") -> str | None:
    """None is staff's, or an app's that has no tenants."""
    if tenant is None:
        return None
    if not isinstance(tenant, str) or not 0 < len(tenant) <= limits.TENANT_LENGTH or not tenant.isprintable():
        raise Refusal("invalid", f"{field}: {tenant!a:.80} must be text of 1 to {limits.TENANT_LENGTH} characters")
    return tenant


class Address(NamedTuple):
    """One aggregate, such as a run of a workflow or a conversation with an agent.

    Its tenant is part of its name, so nothing that is looked up within one tenant can be another's.
    """

    kind: Kind
    name: str
    id: str
    tenant: str | None = None

    @property
    def key(self) -> str:
        prefix = "" if self.tenant is None else f"{escape(self.tenant)}:"
        return f"{self.kind}.{self.name}.{prefix}{escape(self.id)}"

    @classmethod
    def parse(cls, key: str) -> "Address":
        kind, name, token = key.split(".")
        if kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}")
        return cls(cast(Kind, kind), name, unescape(token.rpartition(":")[2]), tenant_in(key))

    def beside(self, kind: Kind, name: str, id: str) -> "Address":
        """Another aggregate of the same tenant."""
        return Address(kind, name, id, self.tenant)

    @property
    def in_tenant(self) -> dict[str, str]:
        """To add to a body that names it."""
        return {} if self.tenant is None else {"tenant": self.tenant}

    @property
    def fields(self) -> dict[str, str]:
        """For a log line."""
        noun = "id" if self.kind == "schedule" else KINDS[self.kind].noun
        return {self.kind: self.name, noun: self.id, **self.in_tenant}

    def __str__(self) -> str:
        if self.kind == "schedule":
            return f"schedule {self.id if self.name == RUNTIME else self.name!r}"
        where = "" if self.tenant is None else f" in tenant {self.tenant!r}"
        return f"{KINDS[self.kind].noun} {self.id!r} of {self.kind} {self.name!r}{where}"


def tenant_in(key: str) -> str | None:
    """A colon in an id or a tenant is escaped, so the one that is not comes between them."""
    token = key.rpartition(".")[2].rpartition(":")[0]
    return unescape(token) if token else None

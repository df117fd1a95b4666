"""What names an aggregate or a sender, and how any text becomes one token of a subject."""

import re
from typing import NamedTuple, cast
from urllib.parse import quote, unquote

from perdure_shared.domain.kinds import KINDS, Kind
from perdure_shared.errors import Refusal

ALL = "_all"  # in place of a name, in a query about every agent or workflow
NOTIFIER = "_notifier"
CONSOLE = "_console"  # may act for any person, and has no other privilege
TICKS = "ticks"  # the id of a schedule's one aggregate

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


class Address(NamedTuple):
    """One aggregate, such as a run of a workflow or a conversation with an agent."""

    kind: Kind
    name: str
    id: str

    @property
    def key(self) -> str:
        return f"{self.kind}.{self.name}.{escape(self.id)}"

    @classmethod
    def parse(cls, key: str) -> "Address":
        kind, name, token = key.split(".")
        if kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}")
        return cls(cast(Kind, kind), name, unescape(token))

    @property
    def fields(self) -> dict[str, str]:
        """For a log line."""
        return {self.kind: self.name, "id" if self.kind == "schedule" else KINDS[self.kind].noun: self.id}

    def __str__(self) -> str:
        if self.kind == "schedule":
            return f"schedule {self.name!r}"
        return f"{KINDS[self.kind].noun} {self.id!r} of {self.kind} {self.name!r}"

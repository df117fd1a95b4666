"""Reads a command or query from its subject and bytes, refusing whatever is wrong by name."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from perdure_shared.domain.address import escape, is_service, unescape
from perdure_shared.errors import Newer, Refusal
from perdure_shared.values.json import Json, explain, parse
from perdure_shared.wire.commands import Body

B = TypeVar("B", bound=Body)

_REQUEST_ID = re.compile(rb'"request_id"\s*:\s*("(?:[^"\\]|\\.){1,1200}")')


class Envelope(NamedTuple):
    sender_token: str
    verb: str
    sender: str
    from_service: bool

    @classmethod
    @lru_cache(maxsize=1_024)
    def of(cls, subject: str) -> "Envelope":
        _, _, token, _, _, verb = subject.split(".")
        # A literal wildcard is stored on publish, but must not be used to reply.
        token = escape(token) if token in ("*", ">") else token
        return cls(token, verb, unescape(token), is_service(token))

    def unknown_verb(self, known: Collection[str]) -> Refusal | Newer:
        if self.from_service:
            return Newer(f"{self.verb!r:.80} is a verb that only a newer release knows")
        return Refusal("invalid", f"verb: {self.verb!r:.80} is unknown; the verbs are {', '.join(sorted(known))}")

    def fields(self, data: bytes) -> dict[str, Json]:
        # A relay wraps values that were already checked, a few levels deeper than a sender would.
        fields = parse(data or b"{}", "the body", envelope=10 if self.from_service else 1)
        if not isinstance(fields, dict):
            raise Refusal("invalid", "the body must be a JSON object")
        return fields

    def body(self, shape: type[B], fields: dict[str, Json]) -> B:
        if len(self.sender) > 200:
            raise Refusal("invalid", "sender: longer than 200 characters")
        if not self.from_service and (reserved := shape.SERVICE_FIELDS & fields.keys()):
            raise Refusal("invalid", f"{min(reserved)}: unknown field (only services may set it)")
        try:
            return shape.model_validate(fields, extra="forbid")
        except ValidationError as error:
            if self.from_service and all(problem["type"] == "extra_forbidden" for problem in error.errors()):
                raise Newer(f"{self.verb} has a field that only a newer release knows ({explain(error)})") from None
            raise Refusal("invalid", explain(error)) from None


def salvage_request_id(data: bytes) -> Json:
    """From a body that is not JSON, so that its sender can still be told."""
    found = _REQUEST_ID.search(data)
    try:
        return parse(found[1], "request_id") if found else None
    except Refusal:
        return None

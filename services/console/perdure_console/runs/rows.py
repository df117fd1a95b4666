"""One line of a timeline: a step, a signal that came, or a remark."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from perdure_console.outline import Outline
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Grant
from perdure_shared.errors import Failure
from perdure_shared.values.json import Json

_KEPT = 20  # of a row's details and of its spans, since a step may be tried again without end


class Value(NamedTuple):
    """The beginning of a value, and where in which commit the whole is."""

    outline: Outline
    sequence: int
    path: tuple[str, ...]


class Detail(NamedTuple):
    label: str
    text: str | None = None
    value: Value | None = None
    error: Failure | None = None


@dataclass(slots=True)
class Span:
    kind: str  # working, waiting or failed
    start: datetime
    end: datetime | None = None


@dataclass(slots=True, eq=False)
class Row:
    number: int
    id: str
    kind: str
    began_at: datetime
    status: str = ""
    is_step: bool = False
    attempts: int = 0
    takeovers: int = 0
    tokens: int = 0
    spans: list[Span] = field(default_factory=list)
    details: list[Detail] = field(default_factory=list)
    details_dropped: int = 0
    ended_at: datetime | None = None
    deadline: datetime | None = None
    retry_at: datetime | None = None
    other: Address | None = None  # what it prompted, started or signalled, or else who sent it
    turn: str | None = None  # of a prompt
    ask: tuple[str, str] | None = None  # the kind and id of its latest approval or doubt
    signal: str | None = None
    signal_schema: Json = None
    grants: tuple[Grant, ...] = ()
    outcomes_before: int = 0  # a restart from here keeps so many
    outcome: int | None = None  # its own place among them
    is_kept: bool = False  # from before a restart
    is_undone: bool = False

    def add(self, detail: Detail) -> None:
        self.details.append(detail)
        if len(self.details) > _KEPT:
            del self.details[1]  # the first may be its input
            self.details_dropped += 1

    def begin(self, kind: str, at: datetime) -> None:
        """A span of working or of waiting."""
        self.close(at, "running" if kind == "working" else "waiting")
        self.spans = [*self.spans[-_KEPT:], Span(kind, at)]
        self.ended_at = self.retry_at = None

    def close(self, at: datetime, status: str) -> None:
        if self.spans and (span := self.spans[-1]).end is None:
            span.end = at
            if status == "failed" and span.kind == "working":
                span.kind = "failed"
        self.status = status

    def matches(self, terms: list[str]) -> bool:
        said = (detail.text or str(detail.error or "") for detail in self.details)
        words = " ".join([self.id, self.kind, *said]).casefold()
        return all(term in words for term in terms)

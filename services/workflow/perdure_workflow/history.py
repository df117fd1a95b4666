"""The steps of one generation of a run, and the order in which their outcomes were recorded."""

import re
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import Grant
from perdure_shared.errors import Failure
from perdure_shared.events.actions import ActionRequested
from perdure_shared.values.json import Json, Packed
from perdure_shared.wire.replies import StepState, StepStatus

_NOTHING = Packed(None)
ATTEMPTED = ("do", "undo")  # the kinds of step that run a function; the others wait, or end at once


def step_id(name: str, key: str | None, occurrence: int) -> str:
    """`draft`, `draft#2`, `fetch[eu]`: readable, and never the same for two steps."""

    def quoted(text: str) -> str:
        return text.replace("\\", "\\\\").replace("[", "\\[").replace("#", "\\#")

    id = quoted(name)
    if key is not None:
        id += f"[{quoted(key)}]"
    if occurrence != 1:
        id += f"#{occurrence}"
    return id


def step_name(id: str) -> str:
    """Without its key and occurrence."""
    return re.sub(r"\\(.)|[\[#].*", lambda found: found[1] or "", id, flags=re.DOTALL)


def undo_id(step: str) -> str:
    return f"{step}#undo"


@dataclass(slots=True, eq=False)
class StepRecord:
    id: str
    kind: str
    started_at: datetime
    began: int  # how many outcomes preceded its start
    status: StepState = "waiting"
    attempts: int = 0
    failures: int = 0
    strikes: int = 0  # takeovers while this attempt ran
    stalls: bool = False  # its last attempt raised what the workflow stalls on
    waits_heard: int = 0  # the number of the latest
    deadline: datetime | None = None  # of the wait, or of the pause before the next attempt
    signal: str | None = None
    asked: Address | None = None
    signalled: Address | None = None
    input: Json = None  # of a child, for as long as it may hold an approval
    approval: str | None = None
    ref: str | None = None
    is_budgeted: bool = False  # what it spends is drawn on the run's own budget
    undoable: bool = False
    keep_on_timeout: bool = False
    output: Packed = _NOTHING
    error: Failure | None = None
    checked: bool = False
    grants: Sequence[Grant] = ()  # the approvals that its outcome stands for
    decided_unattended: bool = False  # while the run was paused or stalled, so perhaps long before any code saw it
    request: ActionRequested | None = None  # of an act
    claim: Hashable = None  # an act's key, or a child's first id; no other step of its generation takes it over
    late_result: Packed | None = None  # its action happened, though the step was abandoned or had failed
    position: int | None = None  # among the outcomes
    ended_at: datetime | None = None

    @property
    def timed_out(self) -> bool:
        """The wait itself, as opposed to something that it waited for."""
        return self.error is not None and self.error.code == "timeout" and self.error.type is None

    def view(self, queued: Container[str | None] = ()) -> StepStatus:
        """`queued` are the steps and calls that wait for a limit."""
        is_queued = self.ended_at is None and (self.ref if self.kind == "act" else self.id) in queued
        status = "waiting" if is_queued else self.status
        return StepStatus(
            id=self.id,
            kind=self.kind,
            status=status if self.late_result is None else "completed",
            attempts=self.attempts,
            started_at=self.started_at,
            ended_at=self.ended_at,
            deadline=self.deadline if self.ended_at is None else None,
            error=self.error if self.late_result is None else None,
            asked=other.key if (other := self.asked or self.signalled) else None,
        )


class Child(NamedTuple):
    record: StepRecord
    address: Address
    first_id: str  # of the first child that it is a repeat of, or else its own
    input_digest: str


@dataclass
class History:
    steps: dict[str, StepRecord] = field(default_factory=dict)
    started: list[StepRecord] = field(default_factory=list)
    open: dict[str, StepRecord] = field(default_factory=dict)
    outcomes: list[StepRecord] = field(default_factory=list)
    by_ref: dict[str, StepRecord] = field(default_factory=dict)
    to_undo: list[StepRecord] = field(default_factory=list)
    grants: dict[Grant, None] = field(default_factory=dict)  # of all its outcomes
    claims: set[Hashable] = field(default_factory=set)
    waits: dict[str, Waits] = field(default_factory=dict)  # of the open prompts and children that have any
    seen: int = 0  # the outcomes that the code is known to have accepted

    def add(self, record: StepRecord) -> StepRecord:
        self.steps[record.id] = self.open[record.id] = record
        self.started.append(record)
        return record

    def claim(self, record: StepRecord, claim: Hashable) -> None:
        record.claim = claim
        self.claims.add(claim)

    def hear(self, record: StepRecord, number: int, waits: Waits) -> None:
        record.waits_heard, self.waits[record.id] = number, waits
        if not waits:
            del self.waits[record.id]

    def close(self, record: StepRecord, status: StepState, at: datetime) -> None:
        del self.open[record.id]
        self.waits.pop(record.id, None)
        record.status, record.ended_at = status, at
        if not record.grants:
            record.input = None
        if record.kind == "undo":
            self._note_undone(self.steps[record.id.removesuffix(undo_id(""))])
        elif status != "abandoned":
            record.position = len(self.outcomes)
            self.outcomes.append(record)
            self.grants |= dict.fromkeys(record.grants)
            if record.undoable and status == "completed":
                self.to_undo.append(record)

    def _note_undone(self, record: StepRecord) -> None:
        """It is the last, unless an action's late result has come since."""
        if self.to_undo[-1] is record:
            self.to_undo.pop()
        else:
            self.to_undo.remove(record)

    def reopen(self, record: StepRecord) -> None:
        """A void takes the place of its outcome, so that later ones keep their positions."""
        if record.position is not None:
            self.outcomes[record.position] = replace(record, status="abandoned", position=None, grants=())
            self.grants = _grants_of(self.outcomes)
        record.status = "waiting"
        record.position = None
        record.ended_at = None
        record.output = _NOTHING
        record.grants = ()
        self.open[record.id] = record

    def before(self, step: str) -> "History":
        """What had an outcome when that step began."""
        outcomes = self.outcomes[: self.steps[step].began]
        kept = [record for record in outcomes if record.status != "abandoned"]
        return History(
            steps={record.id: record for record in kept},
            started=list(kept),
            outcomes=outcomes,
            to_undo=[
                record for record in kept if record.undoable and (record.status == "completed" or record.late_result)
            ],
            grants=_grants_of(kept),
            claims={record.claim for record in kept},
            seen=len(outcomes),
        )


def _grants_of(records: Iterable[StepRecord]) -> dict[Grant, None]:
    return dict.fromkeys(grant for record in records for grant in record.grants)

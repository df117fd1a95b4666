"""The events of a schedule."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from perdure_shared.domain.shapes import Tenant
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json

Missed = Literal["latest", "all", "none"]
Overlap = Literal["skip", "queue", "allow", "replace"]


class Timing(BaseModel):
    """A cron expression in a time zone, or an interval in seconds."""

    model_config = ConfigDict(frozen=True)

    cron: str | None = None
    every: int | None = None
    timezone: str


class Definition(BaseModel):
    """All that a tick needs, so that replicas with old and new code start the same thing."""

    model_config = ConfigDict(frozen=True)

    when: str
    timing: Timing
    kind: Literal["agent", "workflow"]
    target: str
    body: dict[str, Json]
    principal: str
    missed: Missed
    overlap: Overlap
    tenant: Tenant = None


class Tick(BaseModel):
    """`id` is that of its run or submission, and `at` is its run or conversation."""

    model_config = ConfigDict(frozen=True)

    due: datetime
    id: str
    at: str
    status: Literal["running", "completed", "failed"] = "running"


class ScheduleState(BaseModel):
    model_config = ConfigDict(frozen=True)

    definition: Definition
    superseded: list[str] = []  # digests of the definitions before it
    paused: bool = False
    next: datetime | None = None
    timer: datetime | None = None
    last: Tick | None = None
    running: list[Tick] = []
    deleted: bool | None = None


class Receipt(BaseModel):
    model_config = ConfigDict(frozen=True)

    sender: str
    request_id: str
    digest: str
    body: dict[str, Json]
    at: datetime


class Planned(Event):
    """Ends every commit with the whole state. A schedule never ends, so it must load from its last commit alone.

    That state includes the latest `receipts`, since their commands may come again.
    """

    TOPIC = "planned"
    plan: ScheduleState
    receipts: list[Receipt] | None = None


class Remark(Event):
    """Says why the plan changed."""

    def apply(self, aggregate: object) -> None:
        """The plan that follows has the effect."""


class Defined(Remark):
    TOPIC = "defined"
    digest: str


class Ticked(Remark):
    TOPIC = "ticked"
    due: datetime
    manual: bool | None = None
    reason: str | None = None


class TicksSkipped(Remark):
    """From `due` up to the next tick that is started or planned."""

    TOPIC = "ticks_skipped"
    due: datetime
    reason: Literal["missed", "overlap"]


class TickEnded(Remark):
    TOPIC = "tick_ended"
    due: datetime
    error: Failure | None = None


class Paused(Remark):
    TOPIC = "paused"
    reason: str | None = None


class Resumed(Remark):
    TOPIC = "resumed"
    reason: str | None = None


class Deleted(Remark):
    TOPIC = "deleted"
    reason: str | None = None

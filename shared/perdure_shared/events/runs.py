"""The events of a run."""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.shapes import Addressee, Grant, Lineage, Origin, ReplyTo, ReportKind
from perdure_shared.errors import Failure
from perdure_shared.events.event import Alerting, Ended, Event
from perdure_shared.values.json import Json, Note


class Started(Event):
    """`closes_generators`: the clean-up of async generators that its code leaves is part of the run."""

    TOPIC = "started"
    class_version = 2
    input: Json = None
    exact: Note | None = None
    digest: str
    owner: str
    metadata: dict[str, Json] | None = None
    origin: Origin | None = None
    reply_to: ReplyTo | None = None
    lineage: Lineage | None = None
    closes_generators: bool = True

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["closes_generators"] = False


class StepQueued(Event):
    """A step is there, and waits for a limit before its first attempt."""

    TOPIC = "step_queued"
    step: str
    kind: str


class StepStarted(Event):
    """One for each attempt of a `do` or an `undo`, and one for any other step."""

    TOPIC = "step_started"
    step: str
    kind: str
    deadline: datetime | None = None
    signal: str | None = None
    undoable: bool | None = None
    keep_on_timeout: bool | None = None


class StepCompleted(Event):
    """With `signal`, the step consumed that signal, and its payload is the output unless one is given."""

    TOPIC = "step_completed"
    PROGRESS = True
    step: str
    output: Json = None
    exact: Note | None = None
    signal: int | None = None


class StepFailed(Event):
    """With `retry_at`, only this attempt failed."""

    TOPIC = "step_failed"
    PROGRESS = True
    step: str
    error: Failure
    retry_at: datetime | None = None


class StepAbandoned(Event):
    """The run stopped waiting for it."""

    TOPIC = "step_abandoned"
    step: str


class AnswerChecked(Event):
    """The workflow's own type rejected an answer, or filled in defaults that must not vary on replay."""

    TOPIC = "answer_checked"
    step: str
    output: Json = None
    exact: Note | None = None
    error: Failure | None = None


class StepReopened(Event):
    """A deploy changed what its approval is about before any code had gone on with it, so it is asked again."""

    TOPIC = "step_reopened"
    step: str
    deadline: datetime | None = None


class Signalled(Event):
    TOPIC = "signalled"
    name: str
    payload: Json = None
    exact: Note | None = None
    sent_at: datetime
    idempotency_key: str | None = None
    digest: str | None = None


class SignalRejected(Event):
    """The payload did not fit the wait's type. The wait goes on."""

    TOPIC = "signal_rejected"
    name: str
    signal: int
    reason: str


class Reported(Event):
    TOPIC = "reported"
    kind: ReportKind
    to: Addressee | None = None
    data: Json = None
    mode: Literal["set", "merge", "reset"] | None = None
    error: Failure | None = None


class Controlled(Event):
    reason: str | None = None


class Paused(Controlled):
    TOPIC = "paused"


class Resumed(Controlled):
    TOPIC = "resumed"


class Restarted(Controlled):
    """`scopes` are those of the approvals that it keeps, as far as its sender was found to hold them.

    There are none if nothing was checked: in an app without scopes, and in version 1.
    """

    TOPIC = "restarted"
    class_version = 2
    generation: int
    from_step: str | None = None
    scopes: list[str] | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["scopes"] = None


class Stalled(Alerting):
    TOPIC = "stalled"
    ALERT = "stalled"
    error: Failure


class Mended(Event):
    TOPIC = "mended"


class Unwinding(Event):
    """The run will end this way once its compensations have run."""

    TOPIC = "unwinding"
    PROGRESS = True
    status: Literal["errored", "cancelled"]
    error: Failure


class RunEnded(Ended):
    report_to: Addressee | None = None
    grants: list[Grant] | None = None  # for its parent: the approvals that it was given


class Completed(RunEnded):
    TOPIC = "completed"
    exact: Note | None = None


class Errored(RunEnded, Alerting):
    TOPIC = "errored"
    ALERT = "errored"


class Cancelled(RunEnded):
    TOPIC = "cancelled"

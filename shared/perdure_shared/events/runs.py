"""The events of a run."""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.shapes import Addressee, Grant, Lineage, Origin, ReplyTo, ReportKind, Stored, StoredAddress
from perdure_shared.domain.usage import Spend
from perdure_shared.errors import Failure
from perdure_shared.events.event import Alerting, Ended, Event
from perdure_shared.events.tickets import LimitWanted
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
    signal_schema: dict[str, Json] | None = None  # for whoever is to send it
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
    """With `retry_at`, only this attempt failed. With `stalls`, the next one waits for a deploy."""

    TOPIC = "step_failed"
    PROGRESS = True
    step: str
    error: Failure
    retry_at: datetime | None = None
    stalls: bool | None = None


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


class Beginning(Stored):
    """What a generation begins with."""

    input: Json = None
    exact: Note | None = None
    lineage: Lineage | None = None


class Signalled(Event):
    """With `start`, it begins a new generation if the run ends without having read it.

    One that `came_with_start` is kept by a restart, also once it has started a generation or its run.
    """

    TOPIC = "signalled"
    class_version = 2
    name: str
    payload: Json = None
    exact: Note | None = None
    sent_at: datetime
    idempotency_key: str | None = None
    digest: str | None = None
    start: Beginning | None = None
    came_with_start: bool | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        """Version 1 could start nothing."""


class StartsWithdrawn(Event):
    """The signals that are unread start no generation. They stay unread."""

    TOPIC = "starts_withdrawn"


class SignalSent(Event):
    """For the notifier: send another run this signal. `ref` names it, and its answer."""

    TOPIC = "signal_sent"
    ref: str
    to: StoredAddress
    body: dict[str, Json]
    principal: str


class SignalTaken(Event):
    """For the notifier: tell the run that sent the signal in this commit that it has arrived."""

    TOPIC = "signal_taken"
    reply_to: ReplyTo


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
    It drops the unread signals, except the numbers in `kept_signals`.
    """

    TOPIC = "restarted"
    class_version = 3
    generation: int
    from_step: str | None = None
    scopes: list[str] | None = None
    kept_signals: list[int] | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["scopes"] = None

    @staticmethod
    def upcast_v2_v3(state: dict[str, Json]) -> None:
        """Version 2 kept no signal."""


class Continued(Event):
    """A new generation, which repeats nothing. Its code asked for it, or else the unread `signal` of an ended run."""

    TOPIC = "continued"
    PROGRESS = True
    generation: int
    beginning: Beginning
    signal: int | None = None


class Counts(Stored):
    """Where a run stands among its generations."""

    generation: int = 1
    life: int = 1  # one more for each `continued`; a restart is another go at the same life
    life_began_in: int = 1  # this and the next two are generations
    reports_began_in: int = 1
    admitted_in: int = 1
    empty_lives: int = 0  # the latest ones in which no step ended


class Standing(Stored):
    """What the engine keeps of an aggregate that is being worked on."""

    began_at: datetime
    woken_by: int
    since: int
    message: str | None = None
    delivery: int
    timer: datetime | None = None
    idle_until: datetime | None = None
    time_reached: datetime
    forbidden: int
    trace: str | None = None


class Remembered(Stored):
    """The latest idempotency keys and receipts, as repeats.py packs them."""

    keys: str
    commands: str
    receipts: list[dict[str, Json]]
    horizon: datetime | None = None


class Restated(Event):
    """All that a run is, before the first step of a generation. No earlier commit is needed to load it.

    The events inside it are not upcast by themselves, so a change to one of them is a change to this.
    """

    TOPIC = "restated"
    IS_SNAPSHOT = True
    start: Started
    started_at: datetime
    counts: Counts
    standing: Standing
    remembered: Remembered
    signals_received: int
    is_started_by_signals: bool
    unread: dict[int, Signalled]
    reports: int
    progress: Json = None
    state: dict[str, Json]
    spend: Spend
    spent_before_budget: Spend | None = None
    is_admitted: bool
    tickets_issued: int
    place: LimitWanted | None = None  # under its workflow's limit
    place_lease: int | None = None


def start_in(event: Event) -> Started | None:
    """A run whose old generations were pruned has it only as it was restated."""
    if isinstance(event, Restated):
        return event.start
    return event if isinstance(event, Started) else None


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
    unread_signals: int | None = None


class Completed(RunEnded):
    TOPIC = "completed"
    exact: Note | None = None


class Errored(RunEnded, Alerting):
    TOPIC = "errored"
    ALERT = "errored"


class Cancelled(RunEnded):
    TOPIC = "cancelled"

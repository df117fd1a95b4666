"""What all events have in common."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from eventsourcing.domain import CanMutateAggregate
from pydantic import BaseModel, ConfigDict, Field

from perdure_shared.domain.shapes import Alert, ReplyTo, Stored
from perdure_shared.domain.usage import Spend
from perdure_shared.errors import Failure
from perdure_shared.values.json import Json

NEVER = datetime.min.replace(tzinfo=UTC)


class Event(BaseModel, CanMutateAggregate[str]):
    """A fact. Its aggregate, position and time come from its commit, so they are blank until it is read back.

    A new field that an older release may safely ignore needs nothing more. Any other change raises `class_version`,
    and adds a static method such as `upcast_v1_v2`, which gives the fields of an old event their old meaning.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    TOPIC: ClassVar[str]
    class_version: ClassVar[int] = 1
    PROGRESS: ClassVar[bool] = False  # shows that the work does not kill its process
    IS_SNAPSHOT: ClassVar[bool] = False  # it is first in its commit, and reading can begin there

    originator_id: str = Field(default="", exclude=True, repr=False)
    originator_version: int = Field(default=0, exclude=True, repr=False)
    timestamp: datetime = Field(default=NEVER, exclude=True, repr=False)

    def apply(self, aggregate: Any) -> None:
        aggregate.handle(self)
        if self.PROGRESS:
            aggregate.note_progress()


class Alerting(Event):
    """Something that needs a person. With `channel`, the notifier tells one."""

    ALERT: ClassVar[Alert]

    channel: str | None = None


class EndAlert(Stored):
    """The channel that is told of an end, and what it is told besides the outcome."""

    channel: str
    owner: str | None = None
    metadata: dict[str, Json] | None = None
    generation: int | None = None


class Ended(Event):
    """The end of a run or a submission, with all that the notifier needs in order to pass it on."""

    PROGRESS = True

    output: Json = None
    error: Failure | None = None
    usage: Spend | None = None
    reply_to: ReplyTo | None = None
    alert: EndAlert | None = None

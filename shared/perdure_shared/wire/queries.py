"""The bodies of queries."""

from typing import Annotated

from pydantic import AwareDatetime, Field

from perdure_shared import limits
from perdure_shared.domain.people import ApprovalState, QuestionState
from perdure_shared.domain.shapes import Id, Name
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import (
    OWNED_ID_LENGTH,
    Body,
    DeliveryState,
    RunState,
    SubmissionState,
    owner_of,
)

Wait = Annotated[float, Field(ge=0, le=limits.QUERY_WAIT_SECONDS, strict=True)]


class Describe(Body):
    pass


Version = Annotated[int, Field(ge=1, lt=2**63)]


class ApprovalQuery(Body):
    approval: Annotated[str, Field(max_length=OWNED_ID_LENGTH)]

    def implied_tenant(self) -> str | None:
        return owner_of(self.approval, "approval").tenant


class ActionQuery(Body):
    action: Id


class Overview(Body):
    hours: Annotated[int, Field(ge=1, le=720)] = 24


class RunQuery(Body):
    id: Id
    at: Version | None = None
    wait: Wait = 0
    after: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # the wait then also ends at any later version
    steps: Annotated[int, Field(ge=0, le=limits.STEPS_PER_RUN)] = limits.PAGE_ITEMS


class SubmissionQuery(Body):
    conversation: Id
    submission_id: Id
    wait: Wait = 0


class StreamQuery(SubmissionQuery):
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,18}\.[0-9]{1,9}\.[0-9]{1,18}$")] | None = None


class TurnQuery(StreamQuery):
    after: Annotated[int, Field(ge=0, lt=2**63)] = 0  # the wait also ends at any later version
    from_step: Annotated[int, Field(ge=1, lt=2**31)] = 1


class LatestTurns(Body):
    conversation: Id
    limit: Annotated[int, Field(ge=1, le=limits.TURNS_SHOWN)] = limits.TURNS_SHOWN


class ConversationQuery(Body):
    conversation: Id
    at: Version | None = None


class PageQuery(Body):
    after: Annotated[int, Field(ge=0, lt=2**63)] = 0
    limit: Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)] = limits.PAGE_ITEMS


class RunPage(PageQuery):
    id: Id
    abridged: bool = False  # in place of a payload's stub, its event without the long values
    latest: bool = False  # from where the run is loaded, which leaves out old generations


class ConversationPage(PageQuery):
    conversation: Id


class HistoryPage(ConversationPage):
    at: Version | None = None
    latest: bool = False  # the last `limit` messages
    abridged: bool = False  # without the bytes of files, and with very long texts cut


class Listing(Body):
    name: Name | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,18}$")] | None = None
    limit: Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)] = 100


class TaggedListing(Listing):
    metadata: Annotated[dict[str, Json], Field(max_length=20)] | None = None


class RunList(TaggedListing):
    status: RunState | None = None


class SubmissionList(TaggedListing):
    status: SubmissionState | None = None
    conversation: Id | None = None


class DeliveryList(Listing):
    status: DeliveryState | None = None


class DoubtList(Listing):
    decidable: bool = False  # only those that the caller may decide


class ApprovalList(DoubtList):
    status: ApprovalState = "pending"


class QuestionList(Listing):
    status: QuestionState = "pending"


class ScheduleList(Body):
    cursor: Annotated[str, Field(max_length=OWNED_ID_LENGTH)] | None = None
    limit: Annotated[int, Field(ge=1, le=limits.PAGE_ITEMS)] = limits.PAGE_ITEMS


class ScheduleQuery(Body):
    id: Name

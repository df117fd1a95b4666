"""What people are asked: to approve something, or to answer a question. Logs store these, and queries give them."""

import warnings
from collections.abc import Collection
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from perdure_shared import limits
from perdure_shared.domain.shapes import Tenant
from perdure_shared.values.json import Json, dumps

ApprovalState = Literal["pending", "approved", "rejected", "withdrawn"]
QuestionState = Literal["pending", "answered", "withdrawn"]


class _Shown(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Approval(_Shown):
    """A request for a person's decision. `scope` is what they need to `client.approve` or `client.reject` it.

    It needs `approvers` different people, of whom it has had `approved_by`. They may edit the fields in `may_change`.
    With `confirm`, it is for the requester alone, who needs no scope.
    """

    id: str
    summary: str
    input: Json = None
    scope: str
    requester: str
    action: str | None = None
    permissions: list[str] = []
    risk: str | None = None
    requested_at: datetime
    expires_at: datetime | None = None
    status: ApprovalState = "pending"
    decided_by: str | None = None
    tenant: Tenant = None
    approvers: int = 1
    approved_by: list[str] = []
    may_change: list[str] = []
    confirm: bool = False


warnings.filterwarnings("ignore", 'Field name "schema" in "Question"')  # it hides a deprecated method of pydantic's


class Question(_Shown):
    """What a model has asked in mid-turn, for `client.answer`. The answer must fit the JSON Schema in `schema`."""

    id: str
    text: str
    schema: dict[str, Json]  # type: ignore[assignment]
    asked_of: str
    asked_at: datetime
    expires_at: datetime | None = None
    status: QuestionState = "pending"
    tenant: Tenant = None


Asked = TypeVar("Asked", Approval, Question)


class Waits(_Shown):
    """All that a run or turn needs of people, itself or through its prompts and children."""

    approvals: list[Approval] = []
    questions: list[Question] = []
    in_doubt: bool = False

    def __bool__(self) -> bool:
        return bool(self.approvals or self.questions or self.in_doubt)

    @classmethod
    def of_all(cls, parts: Collection["Waits"]) -> "Waits":
        return cls(
            approvals=[it for part in parts for it in part.approvals],
            questions=[it for part in parts for it in part.questions],
            in_doubt=any(part.in_doubt for part in parts),
        )

    def bounded(self) -> "Waits":
        """The oldest, as far as they fit. None is cut short, since a person may decide on what it shows."""
        approvals = _first_that_fit(self.approvals)
        questions = _first_that_fit(self.questions)
        return Waits(approvals=approvals, questions=questions, in_doubt=self.in_doubt)


def _first_that_fit(items: list[Asked]) -> list[Asked]:
    fitting, room = [], limits.WAITS_BYTES
    for item in items[: limits.WAITS_SHOWN]:
        if (size := len(dumps(item))) <= room:
            fitting.append(item)
            room -= size
    return fitting

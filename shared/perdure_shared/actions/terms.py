"""Who must say yes to a call of an action."""

from collections.abc import Collection
from typing import NamedTuple

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.events.common import ApprovalRequested
from perdure_shared.usercode.options import checked_scope, expect_list, expect_text


def checked_approvers(count: int, field: str) -> int:
    if type(count) is not int or not 1 <= count <= limits.APPROVERS:
        raise Refusal("invalid", f"{field}: give a number of people from 1 to {limits.APPROVERS}, not {count!r:.80}")
    return count


class Approvers:
    """For `approval=`: so many different people must approve, none of them the requester. One rejection ends it.

    Each needs `scope`, or else the action's `approver_scope`. They may edit the input's fields in `may_change`.
    """

    def __init__(self, count: int = 1, *, scope: str | None = None, may_change: Collection[str] = ()) -> None:
        expect_list(may_change, "Approvers: may_change")
        self.count = checked_approvers(count, "Approvers")
        self.scope = checked_scope(scope, "Approvers: scope")
        self.may_change = tuple(may_change)
        for name in self.may_change:
            expect_text(name, "Approvers: may_change")


class Confirm:
    """For `approval=`: the requester is asked "are you sure?", and nobody else can decide."""


class ApprovalTerms(NamedTuple):
    scope: str
    approvers: int | None = None  # None for a plain `approval=True`
    may_change: tuple[str, ...] = ()
    confirm: bool = False

    @classmethod
    def of(cls, request: ApprovalRequested) -> "ApprovalTerms":
        return cls(request.scope, request.approvers, tuple(request.may_change or ()), bool(request.confirm))

    def is_for_the_same_people(self, other: "ApprovalTerms") -> bool:
        return self._replace(may_change=()) == other._replace(may_change=())

    def after_a_change(self, earlier: "ApprovalTerms") -> "ApprovalTerms":
        """An edit never makes fewer people enough, or one approver could do alone what was asked of several."""
        if self.confirm:
            return earlier
        return self._replace(approvers=max(self.approvers or 1, earlier.approvers or 1))

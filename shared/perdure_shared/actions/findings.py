"""What a holder has found out about a call since the call's last event. Each effect hands these on, with its own.

None of it is recorded. After a crash or a wait, the next holder starts again by reading the ledger.
"""

from dataclasses import dataclass
from typing import NamedTuple

from perdure_shared.actions.ledger import LedgerEntry
from perdure_shared.actions.terms import ApprovalTerms
from perdure_shared.errors import Failure
from perdure_shared.events.actions import ActionEnded
from perdure_shared.values.json import Packed


class Stop(NamedTuple):
    """The call must end here, with no effect."""

    code: str
    message: str
    missing: list[str] | None = None  # scopes
    traceback: str | None = None

    @property
    def failure(self) -> Failure:
        return Failure(code=self.code, message=self.message, traceback=self.traceback)


class Proposal(NamedTuple):
    """Who must approve, and what they are shown besides the input."""

    terms: ApprovalTerms
    summary: str
    permissions: list[str]


class Passed(NamedTuple):
    """Its scopes and its check allow it. `proposal` is None if it needs no approval, and a `Stop` if a rule failed."""

    proposal: Proposal | Stop | None = None


class ScopesUnknown:
    """The app's scopes function failed, which says nothing either way."""


Checked = Passed | Stop | ScopesUnknown


class Reconciled(NamedTuple):
    """What a reconciler says of this attempt: that it happened, or why it did not, or neither."""

    attempt: int
    result: Packed | None = None
    denial: str | None = None
    has_failed: bool = False
    has_spun: bool = False  # it blocked the event loop


@dataclass(frozen=True)
class Findings:
    wakes: int  # the call's, before the ledger was read
    key: LedgerEntry
    lock: LedgerEntry | None = None  # this and the hold are read once the call has begun
    hold: LedgerEntry | None = None
    lease: int = 0  # under which the lock was read
    may_be_anothers: bool = False  # the key, which was settled before the app had tenants
    checked: Checked | None = None
    is_checked_under_lock: bool = False
    reconciled: Reconciled | None = None
    has_just_attempted: bool = False
    ending: ActionEnded | None = None  # how it will end without an attempt, once it has let go of the ledger
    has_withdrawn: bool = False
    has_unlocked: bool = False

"""The events of the ledger. An entry is one key of one action; a lock is one value of its `lock=`.

An account is a budget that turns share.
"""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.shapes import BeforeTenants, ReplyTo, Waiter
from perdure_shared.domain.usage import Budget, Usage
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json, Note

Witness = Literal["action", "reconcile", "person"]


class Attempted(Event):
    """Committed before the effect. `owner` is the call that must follow it to its outcome."""

    TOPIC = "attempted"
    attempt: int
    owner: ReplyTo
    input: Json = None
    exact: Note | None = None
    input_hash: str
    deadline: datetime
    idempotent: bool | None = None
    tenant_before: str | None = None  # whose it was before the app had tenants, once an erasure has restated it


class Doubted(Event):
    TOPIC = "doubted"
    error: Failure


class Waking(Event):
    """The notifier tells each of these calls to look again."""

    wake: list[ReplyTo] | None = None


class Concluded(Waking):
    attempt: int
    witness: Witness
    by: str | None = None
    reason: str | None = None


class Settled(Concluded):
    """It happened."""

    TOPIC = "settled"
    output: Json = None
    exact: Note | None = None


class Freed(Concluded):
    """It did not happen, so the key may be tried again."""

    TOPIC = "freed"


class LateResult(Event):
    """An attempt returned after someone had concluded it. If that was "it did not happen", `owner` is told."""

    TOPIC = "late_result"
    attempt: int
    output: Json = None
    exact: Note | None = None
    owner: ReplyTo | None = None


class Undone(Event):
    """The run that settled the key is about to run its `undo=`. The stored result no longer holds."""

    TOPIC = "undone"
    ref: str


class WaiterAdded(Event):
    TOPIC = "waiter_added"
    waiter: ReplyTo


class Withdrawn(Event):
    """A call that began will make no attempt. This fails the append of a frozen process that was about to."""

    TOPIC = "withdrawn"
    ref: str
    lease: int | None = None  # of the call's holder; an earlier one can no longer ask for this lock


class LockWanted(Event):
    TOPIC = "lock_wanted"
    waiter: Waiter
    lease: int | None = None


class Claimed(Event):
    """To a key, or to a limit. It fails any append that a replaced holder has on its way.

    `ref` is the call or the ticket, and `lease` is the one that has taken it over.
    """

    TOPIC = "claimed"
    ref: str
    lease: int


class Locked(Event):
    """Also by a later lease of the call that has it, as that lease's claim to it."""

    TOPIC = "locked"
    ref: str
    lease: int | None = None


class Unlocked(Waking):
    """With `entry`, something was attempted under the lock; with `settled`, it happened."""

    TOPIC = "unlocked"
    ref: str
    lease: int | None = None
    entry: str | None = None
    settled: bool | None = None
    input: Json = None
    input_exact: Note | None = None
    output: Json = None
    exact: Note | None = None


class LockPassed(Unlocked):
    """The next in line has it now, and alone of them is woken."""

    TOPIC = "lock_passed"
    to: str


class Drawing(Event):
    """`ref` names a turn, and `lease` its holder, so that one who was replaced cannot release its successor's."""

    ref: str
    lease: int
    model: str


class Reserved(Drawing):
    """For one model call, which renews it. It lapses at `until`, in case its process dies."""

    TOPIC = "reserved"
    usage: Usage
    until: datetime
    budget: Budget


class Released(Drawing):
    """The call has ended, and `usage` is what it cost."""

    TOPIC = "released"
    usage: Usage | None = None


class TenantsBegan(Event):
    """From here on the log is one of an app with tenants. Without `before`, it always has been."""

    TOPIC = "tenants_began"
    before: BeforeTenants | None = None


class ActedIn(Event):
    """A principal is about to act in this tenant, or in none, for the first time in a while."""

    TOPIC = "acted_in"
    tenant: str | None = None


class GenerationsPruned(Event):
    """The commits of the run `of` from version `first` on are removed, and `removed` has them as a tombstone would.

    It is kept apart from the run, which lives on and would otherwise have to load it.
    """

    TOPIC = "generations_pruned"
    of: str
    first: int
    archive: str  # its seal
    caused: list[str] | None = None
    calls: list[str] | None = None
    payloads: list[str] | None = None
    removed: list[tuple[int, str | None]]

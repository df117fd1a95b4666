"""The ledger, which spans all conversations and runs. One entry, for one key of one action, goes

    free ──attempted──▶ live ──doubted──▶ in doubt ──attempted (only if idempotent)──▶ live
      ▲                   ├──────────────────┴──▶ settled
      └──────freed────────┘

The same aggregate, under another id, is a lock. That is a limit of one, with the same line, which also remembers what
settled under it.
"""

import math
from collections.abc import Callable, Container, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from perdure_shared import limits
from perdure_shared.domain.address import Address, is_service
from perdure_shared.domain.shapes import ReplyTo, Waiter
from perdure_shared.engine.lease import Fenced
from perdure_shared.errors import Declined, Denied, Failure
from perdure_shared.events import ledger as events
from perdure_shared.events.actions import ActionRequested
from perdure_shared.events.event import NEVER, Event
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import By, Cause, Change, Commit
from perdure_shared.store.line import Line
from perdure_shared.store.repository import Repository
from perdure_shared.values.json import Json, Packed
from perdure_shared.world import World

HOLD = Address("ledger", "_restore", "hold")  # a lock that a restore takes, and that every attempt waits for


def as_output(result: Packed) -> dict[str, Json]:
    """As the fields of an event."""
    return {"output": result.json, "exact": result.exact}


class LedgerEntry(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.state: Literal["free", "live", "in_doubt", "settled"] = "free"
        self.attempts: list[events.Attempted] = []
        self.attempted_for: list[str | None] = []  # the principal of each, unless an operator wrote or restated it
        self.conclusions: dict[int, events.Concluded] = {}
        self.settlement: events.Settled | None = None
        self.late: events.LateResult | None = None
        self.doubt: Failure | None = None
        self.undone_by: str | None = None
        self.waiters: dict[str, ReplyTo] = {}
        self.locked_by: str | None = None
        self.line = Line()  # for the lock; `waiters` are all woken at once
        self.standing: dict[str, int] = {}  # of its holder and those in line: the commit that made them so
        self._latest_lease: dict[str, int] = {}  # by call: of those that have written to the lock, or claimed the key
        self.unlocked_at = NEVER
        self.settled_under: dict[str, tuple[Packed, Packed]] = {}
        self.freed_under: set[str] = set()  # a late result may yet settle one of these

    def absorb(self, commit: Commit, absorbed: Sequence[Event], /) -> None:
        super().absorb(commit, absorbed)
        principal = commit.by.principal if is_service(commit.by.sender) else None
        self.attempted_for += [principal] * (len(self.attempts) - len(self.attempted_for))

    @property
    def outcome(self) -> str | None:
        return None if self.state in ("live", "in_doubt") or self.locked_by else self.state

    def attempts_of(self, ref: str) -> list[events.Attempted]:
        return [attempt for attempt in self.attempts if attempt.owner.ref == ref]

    def is_open(self, attempt: int) -> bool:
        return self.state in ("live", "in_doubt") and attempt == len(self.attempts)

    def is_claimed_by(self, ref: str, lease: int) -> bool:
        """Whether this very lease has written that the call holds the lock, or is in its line.

        Until it has, an earlier holder's write that gives them up may still be on its way.
        """
        return ref in self.standing and self._latest_lease.get(ref) == lease

    # Decisions

    def next_attempt(
        self, owner: ReplyTo, request: ActionRequested, deadline: datetime, *, idempotent: bool = False
    ) -> events.Attempted:
        asked = {"input": request.input, "exact": request.exact, "input_hash": request.input_hash}
        return events.Attempted(
            attempt=len(self.attempts) + 1, owner=owner, deadline=deadline, idempotent=idempotent or None, **asked
        )

    def doubt_attempt(self, attempt: int, error: Failure) -> list[Event]:
        return [events.Doubted(error=error)] if self.is_open(attempt) and self.state == "live" else []

    def conclude(
        self, kind: type[events.Concluded], attempt: int, witness: events.Witness, **more: Json
    ) -> list[Event]:
        if not self.is_open(attempt):
            return []
        owner = [self.attempts[-1].owner] if self.state == "in_doubt" else []  # otherwise it is awake, and looking
        concluded = kind(attempt=attempt, witness=witness, wake=[*owner, *self.waiters.values()] or None, **more)
        if kind is events.Freed and self.late is not None:  # an earlier attempt turned out to have happened
            late = self.late
            return [
                concluded,
                events.Settled(attempt=late.attempt, witness="action", output=late.output, exact=late.exact),
            ]
        return [concluded]

    def record_result(self, attempt: int, result: Packed) -> list[Event]:
        """What the action itself returned is always recorded, however late."""
        owner = self.attempts[attempt - 1].owner
        output = as_output(result)
        if self.is_open(len(self.attempts)) and self.attempts[-1].owner == owner:
            return self.conclude(events.Settled, len(self.attempts), "action", **output)
        denied = isinstance(self.conclusions.get(self.attempts_of(owner.ref)[-1].attempt), events.Freed)
        late = events.LateResult(attempt=attempt, owner=owner if denied else None, **output)
        if self.state == "free":
            return [late, events.Settled(attempt=attempt, witness="action", **output)]
        return [late]

    def undo(self, ref: str, settled_in: Container[Address] | None) -> list[Event]:
        """Once, and only what was settled in one of these runs, if any are named."""
        if self.settlement is None or self.undone_by is not None:
            return []
        owner = self.attempts[self.settlement.attempt - 1].owner
        return [events.Undone(ref=ref)] if settled_in is None or owner.address in settled_in else []

    def add_waiter(self, waiter: ReplyTo) -> list[Event]:
        is_full = len(self.waiters) >= limits.LEDGER_WAITERS
        return [] if is_full or waiter.ref in self.waiters else [events.WaiterAdded(waiter=waiter)]

    def withdraw(self, ref: str) -> list[Event]:
        """Nothing, once the key is taken or the call has attempted it. The call may then be among its waiters."""
        return [events.Withdrawn(ref=ref)] if self.state == "free" and not self.attempts_of(ref) else []

    def claim_key(self, ref: str, lease: int, interrupted_in: int) -> list[Event]:
        """Once after a holder was replaced, if that one could have been about to make an attempt."""
        is_due = self.state in ("free", "in_doubt") and self._latest_lease.get(ref, 0) < interrupted_in
        return [events.Claimed(ref=ref, lease=lease)] if is_due else []

    def lock(self, waiter: Waiter, lease: int) -> list[Event]:
        """Takes it, or joins its line, or claims for this lease what an earlier one had."""
        ref = waiter.owner.ref
        self._check_is_latest(ref, lease)
        if self.is_claimed_by(ref, lease):
            return []
        if self.locked_by in (None, ref):
            return [events.Locked(ref=ref, lease=lease)]
        return [events.LockWanted(waiter=waiter, lease=lease)] if ref in self.line or self.line.room else []

    def _check_is_latest(self, ref: str, lease: int | None) -> None:
        if lease is not None and lease < self._latest_lease.get(ref, 0):
            raise Fenced

    def unlock(self, ref: str, lease: int | None = None, **under: Json) -> list[Event]:
        self._check_is_latest(ref, lease)
        if self.locked_by != ref:
            return [events.Withdrawn(ref=ref, lease=lease)]
        wake = list(self.waiters.values())
        if (following := next(self.line.in_turn(), None)) is None:
            return [events.Unlocked(ref=ref, lease=lease, wake=wake or None, **under)]
        return [events.LockPassed(ref=ref, lease=lease, to=following.owner.ref, wake=[following.owner, *wake], **under)]

    # Events

    def on_attempted(self, event: events.Attempted) -> None:
        self.attempts.append(event)
        self.waiters.pop(event.owner.ref, None)
        self.state, self.doubt = "live", None

    def on_doubted(self, event: events.Doubted) -> None:
        self.state, self.doubt = "in_doubt", event.error

    def on_settled(self, event: events.Settled) -> None:
        self.state = "settled"
        self.settlement = event
        self.conclusions[event.attempt] = event
        self.waiters = {}

    def on_freed(self, event: events.Freed) -> None:
        self.state = "free"
        self.conclusions[event.attempt] = event
        self.waiters = {}

    def on_late_result(self, event: events.LateResult) -> None:
        self.late = self.late or event

    def on_undone(self, event: events.Undone) -> None:
        self.undone_by = event.ref

    def on_waiter_added(self, event: events.WaiterAdded) -> None:
        self.waiters[event.waiter.ref] = event.waiter

    def on_withdrawn(self, event: events.Withdrawn) -> None:
        self.waiters.pop(event.ref, None)
        self._note_left(event)

    def _note_left(self, event: events.Withdrawn | events.Unlocked) -> None:
        self.line.remove(event.ref)
        self.standing.pop(event.ref, None)
        self._note_lease(event.ref, event.lease)

    def _note_lease(self, ref: str, lease: int | None) -> None:
        if lease is not None:
            self._latest_lease[ref] = max(lease, self._latest_lease.get(ref, 0))

    def on_claimed(self, event: events.Claimed) -> None:
        self._note_lease(event.ref, event.lease)

    def on_lock_wanted(self, event: events.LockWanted) -> None:
        self.line.add(event.waiter)
        self.standing[event.waiter.owner.ref] = self.commits
        self._note_lease(event.waiter.owner.ref, event.lease)

    def on_locked(self, event: events.Locked) -> None:
        self.locked_by = event.ref
        self.standing[event.ref] = self.commits
        self._note_lease(event.ref, event.lease)

    def on_lock_passed(self, event: events.LockPassed) -> None:
        self.on_unlocked(event)
        self.line.remove(event.to, had_its_turn=True)
        self.locked_by = event.to
        self.standing[event.to] = self.commits

    def on_unlocked(self, event: events.Unlocked) -> None:
        self._note_left(event)
        self.locked_by = None
        self.waiters = {}
        self.unlocked_at = event.timestamp
        if event.entry is not None and event.settled:
            self.settled_under[event.entry] = Packed(event.input, event.input_exact), Packed(event.output, event.exact)
        elif event.entry is not None:
            self.freed_under.add(event.entry)


def key_of(request: ActionRequested) -> Address:
    return Address("ledger", request.action, request.entry, request.tenant)


def lock_of(request: ActionRequested) -> Address | None:
    return None if request.lock is None else Address("ledger", request.action, request.lock, request.tenant)


Decide = Callable[[LedgerEntry], Sequence[Event]]


class Appended(NamedTuple):
    is_done: bool
    entry: LedgerEntry  # as the log has it now, either way


class Ledger:
    """Reads and appends wait out an outage: an outcome must not be lost to one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.repository = Repository(world, LedgerEntry)

    async def may_append(self) -> bool:
        """Whether NATS lets this process. The append expects a sequence that no log reaches, so it stores nothing."""
        try:
            await self._world.log.append(self._world.subjects.log("ledger._probe.none"), 2**62, b"", {})
        except Denied:
            return False
        except Declined:  # by JetStream, so it got that far
            pass
        return True

    async def read(self, address: Address) -> LedgerEntry:
        with self.repository.open(address) as cached:
            await self.repository.insist_on_reading(cached)
            return cached.aggregate

    async def append(self, address: Address, by: By, decide: Decide) -> Appended:
        """`decide` runs again whenever another commit gets in first."""
        with self.repository.open(address) as cached:

            def change() -> Change | None:
                decided = decide(cached.aggregate)
                return Change(decided, by, Cause()) if decided else None

            if cached.confirmed_at == -math.inf:  # it has left the cache since it was read
                await self.read(address)
            return Appended(await self.repository.insist(cached, change), cached.aggregate)

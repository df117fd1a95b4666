"""What runs and conversations share.

An aggregate decides and does no I/O. A decision returns events and changes nothing; state moves only when those events
come back from the log, each to its `on_<type>` method. So a cached aggregate is never ahead of the log, a lost race
costs only catching up, and the first run sees exactly what a replay will.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

from eventsourcing.domain import BaseAggregate

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import READ, Caller
from perdure_shared.domain.kinds import service_of
from perdure_shared.domain.shapes import BeforeTenants
from perdure_shared.errors import Corrupt, Gone, NotApplied, Refusal, RefusalCode
from perdure_shared.events import common
from perdure_shared.events.event import NEVER, Ended, Event
from perdure_shared.store import approvals
from perdure_shared.store.commits import By, Commit, by
from perdure_shared.store.forgetting import Table
from perdure_shared.telemetry import tracing
from perdure_shared.values.json import Json, digest
from perdure_shared.wire import notices
from perdure_shared.wire.commands import Decide, NoticeDraft, Receipt, Wake
from perdure_shared.wire.replies import HistoryMessage


@dataclass(frozen=True)
class Verdict:
    """What a command comes to."""

    events: Sequence[Event] = ()
    receipt: Receipt = field(default_factory=Receipt)
    wakes: bool = False
    put_off: float | None = None  # it has no events, and its command comes again after so many seconds


@dataclass(frozen=True)
class Holder:
    """`since` is the commit that granted the lease. `message` is None once any work message may take it over."""

    since: int
    message: str | None
    delivery: int
    handed_back: bool = False


class KeptReceipt(NamedTuple):
    digest: str | None
    receipt: dict[str, Json]


class Aggregate(BaseAggregate[str]):
    TAIL_SUFFICES: ClassVar[bool] = False  # every commit holds the whole state
    HAS_SNAPSHOTS: ClassVar[bool] = False  # some do, and every commit says where the latest is

    def __init__(self, address: Address) -> None:
        self.address = address
        self.owner: str | None = None
        self.begun_by: str | None = None  # who told a conversation something before it had an owner
        self.commits = 0
        self.began_at: datetime | None = None
        self.snapshot_after: int | None = None
        self.log_bytes = 0  # counted only by a repository
        self.answers: Table[tuple[str, str], KeptReceipt] = Table()
        self.unchanged = 0  # commits that only keep a receipt
        self.forbidden = 0  # of those
        self.keys: Table[tuple[str, str], str | None] = Table()  # idempotency keys by verb, with payloads' digests
        self.woken_by: int | None = None
        self.holder: Holder | None = None
        self.last_idled: int | None = None
        self.interrupted_in = 0  # the last commit to replace a holder, whose write to the ledger may yet land
        self.strikes = 0
        self.blocked: common.HandedBack | None = None  # if that is why it has all its strikes
        self.moved_on_in = 0  # the latest commit in which a command, and not its holder, made progress
        self.timer: datetime | None = None
        self.idle_until: datetime | None = None
        self.time_reached = NEVER
        self.approvals = approvals.Approvals(address)
        self.trace: str | None = None  # the span of the latest command in its first trace
        self.tombstone: common.Tombstone | None = None

    @classmethod
    def blank(cls, address: Address) -> Self:
        """Any of several events may come first (a cancel can overtake its submit), so none of them creates it."""
        aggregate = cls.__new__(cls)
        aggregate.__base_init__(address.id, 0, NEVER)
        cls.__init__(aggregate, address)
        return aggregate

    def absorb(self, commit: Commit, events: Sequence[Event], /) -> None:
        self.commits = commit.version
        self.began_at = self.began_at or commit.at
        cause = commit.cause
        self.snapshot_after = cause.snapshot_after
        has_acted = cause.verb and not isinstance(events[0], common.Unchanged)
        if cause.trace and has_acted and (self.trace is None or tracing.same_trace(self.trace, cause.trace)):
            self.trace = cause.trace
        if cause.receipt is not None:
            self.answers[command_identity(commit.by.sender, cause.request_id, cause.message)] = KeptReceipt(
                cause.digest, cause.receipt
            )
        for event in events:
            event.mutate(self)
            if event.PROGRESS:
                self.blocked = None
                if cause.lease is None:
                    self.moved_on_in = self.commits

    @property
    def exists(self) -> bool:
        return self.owner is not None or self.begun_by is not None

    @property
    def is_blank(self) -> bool:
        """Nothing has happened to it, though commands for it may have been answered."""
        return self.commits == self.unchanged

    @property
    def by_service(self) -> By:
        sender = f"_{service_of(self.address.kind)}"
        return by(sender, self.owner or sender)

    @property
    def outcome(self) -> str | None:
        """How it has ended, if nothing is left to do or to wait for."""
        return None

    @property
    def awake(self) -> bool:
        return self.woken_by is not None

    @property
    def blocked_slot(self) -> str | None:
        """Of the effect that would not let its process go on, if that is known."""
        return None if self.blocked is None else self.blocked.slot

    @property
    def unclaimed(self) -> bool:
        """There is work, and only a work message can claim it."""
        return self.awake and (self.holder is None or self.holder.message is None)

    def is_from(self, before: BeforeTenants | None) -> bool:
        """Whether it was there before the app had tenants."""
        if before is None or self.address.tenant is not None or self.began_at is None or self.is_blank:
            return False
        return self.tombstone.removed[0][0] <= before.end if self.tombstone else self.began_at <= before.at

    def tenant_before(self, before: BeforeTenants | None) -> str | None:
        """The tenant that it would have been in, if it is from then."""
        return before.tenant_of(self.owner) if before is not None and self.is_from(before) else None

    def is_hidden_from(self, caller: Caller) -> bool:
        """Until a conversation has an owner, it looks empty to whoever might yet become that."""
        return self.owner is None and self.begun_by not in (None, caller.principal) and not caller.has(READ)

    def context_of(self, request: common.ApprovalRequested) -> list[HistoryMessage]:
        """What its approver is shown of how it came about."""
        return []

    def about_end(self, ended: Ended, events: Sequence[Event]) -> dict[str, Json]:
        """What an `ended` alert says besides the outcome. `events` are those of its commit."""
        return {}

    # Forgetting: see forgetting.py

    @property
    def weight(self) -> int:
        """About how many of the log's bytes it has in memory."""
        return self.log_bytes

    @property
    def tables(self) -> list[Table[Any, Any]]:
        return [self.answers, self.keys]

    def forget_old(self, keep: Container[object]) -> None:
        self.answers.forget_oldest(keep)
        self.keys.forget_oldest(keep)

    def check_remembered(self, events: Sequence[Event], /) -> None:
        """Raises `Forgotten` now, rather than when they are half applied."""

    def recall_from(self, other: Self) -> None:
        """The other is at the same version."""
        for mine, theirs in zip(self.tables, other.tables, strict=True):
            mine.fill_from(theirs)

    # Decisions

    def check_not_gone(self, code: RefusalCode) -> None:
        if (it := self.tombstone) is not None:
            when = f"{it.how} on {it.timestamp:%Y-%m-%d}"
            raise Gone(code, f"{self.address} was {when} ({it.outcome}), and its id cannot be used again")

    def has_answered(self, identity: tuple[str, str]) -> bool:
        return self.answers.ever_had(identity)

    def kept_receipt(
        self, identity: tuple[str, str], fingerprint: str | None, first_sent: datetime | None
    ) -> KeptReceipt | None:
        """`first_sent` is given if the command is known to have come before, though perhaps to no effect."""
        return self.answers.get(identity)

    def is_repeat(self, verb: str, key: str | None, fingerprint: str | None) -> bool:
        if key is None or (verb, key) not in self.keys:
            return False
        if self.keys[verb, key] != fingerprint:
            raise key_reused(key)
        return True

    def leave_unchanged(self, verb: str, code: str | None, now: datetime) -> list[Event]:
        return [common.Unchanged(verb=verb, code=code)]

    def has_notice(self, draft: NoticeDraft) -> bool:
        """A key that Perdure derived is for one call in the code, whose text may differ in another attempt."""
        key = draft.idempotency_key
        if key is not None and key.startswith("_"):
            return ("notice", key) in self.keys
        return self.is_repeat("notice", key, notices.fingerprint(draft))

    def claim(self, message: str, delivery: int, *, after_outage: bool) -> list[Event]:
        holder = self.holder
        has_come_again = holder is not None and holder.message == message and holder.delivery < delivery
        if not (self.unclaimed or has_come_again):
            return []
        if holder is None or holder.handed_back:
            return [common.Leased(message=message, delivery=delivery)]
        return [common.TakenOver(message=message, delivery=delivery, strike=not after_outage)]

    def rest(self, until: datetime | None, now: datetime) -> list[Event]:
        """An earlier timer that is still out will do: when it fires, it is set again. A late one may be put off."""
        if until is not None and (self.timer is None or until < self.timer or self.timer <= now):
            return [common.TimerSet(due=until), common.Idled(until=until)]
        return [common.Idled(until=until)]

    def wake(self, command: Wake, caller: Caller) -> Verdict:
        if command.due != self.timer:
            return Verdict()
        fired = common.TimerFired(due=command.due)
        if not self.awake and self.idle_until is not None and self.idle_until > command.due:
            return Verdict([fired, common.TimerSet(due=self.idle_until)])
        return Verdict([fired], wakes=True)

    def approve(self, command: Decide, caller: Caller) -> Verdict:
        events, receipt = self.approvals.approve(command, caller)
        return Verdict(events, {**receipt, "duplicate": not events}, wakes=bool(events))

    def reject(self, command: Decide, caller: Caller) -> Verdict:
        events = self.approvals.reject(command, caller)
        return Verdict(events, {"approval": command.approval, "duplicate": not events}, wakes=bool(events))

    # Events

    def handle(self, event: Event) -> None:
        getattr(self, f"on_{event.TOPIC}")(event)

    def is_news(self, event: Event) -> bool:
        """Whether other replicas are told at once: for the queries that wait there, or a holder that it replaces."""
        return isinstance(event, Ended | common.TakenOver)

    def note_progress(self) -> None:
        self.strikes = 0

    def on_woken(self, event: common.Woken) -> None:
        self.woken_by = self.commits
        if self.holder is not None:
            self.holder = replace(self.holder, since=self.commits, message=None)

    def on_leased(self, event: common.Leased) -> None:
        self.woken_by = self.woken_by or self.commits
        if self.holder is not None:
            self.interrupted_in = self.commits
        self.holder = Holder(self.commits, event.message, event.delivery)

    def on_taken_over(self, event: common.TakenOver) -> None:
        self.on_leased(event)
        self.strikes += event.strike

    def on_handed_back(self, event: common.HandedBack) -> None:
        assert self.holder is not None
        self.holder = replace(self.holder, handed_back=True)
        if event.error is not None:
            self.strikes, self.blocked = limits.TAKEOVERS, event

    def on_idled(self, event: common.Idled) -> None:
        assert self.holder is not None
        self.last_idled = self.holder.since
        self.holder = None
        self.woken_by = None
        self.idle_until = event.until
        self.time_reached = NEVER  # or a clock that was ahead would delay all its later timers
        if event.until is None:
            self.timer = None

    def on_timer_set(self, event: common.TimerSet) -> None:
        self.timer = event.due

    def on_timer_fired(self, event: common.TimerFired) -> None:
        # The notifier's word that the time has come stands, even if this replica's clock is behind.
        self.timer = None
        self.time_reached = max(self.time_reached, event.due)

    def on_refused(self, event: common.Refused) -> None:
        """For the notifier alone."""

    def on_unchanged(self, event: common.Unchanged) -> None:
        self.unchanged += 1
        self.forbidden += event.code == "forbidden"

    def on_recalled(self, event: common.Recalled) -> None:
        """For the notifier alone."""

    def on_waits_told(self, event: common.WaitsTold) -> None:
        """For the notifier, and for each kind of aggregate to remember as it needs."""

    def on_tombstone(self, event: common.Tombstone) -> None:
        self.tombstone = event

    def on_noticed(self, event: common.Noticed) -> None:
        if event.idempotency_key is not None:
            self.keys["notice", event.idempotency_key] = event.digest

    def on_approval_requested(self, event: common.ApprovalRequested) -> None:
        self.approvals.open(event)

    def on_endorsed(self, event: common.Endorsed) -> None:
        self.approvals.endorse(event)

    def on_approved(self, event: common.Decided) -> None:
        self.approvals.close(event)
        self.on_decided(event)

    on_rejected = on_approved

    def on_decided(self, event: common.Decided) -> None:
        """What a decision means is up to the kind of aggregate."""

    def on_approval_withdrawn(self, event: common.ApprovalWithdrawn) -> None:
        self.approvals.close(event)


def key_reused(key: str) -> Refusal:
    return Refusal("conflict", f"idempotency_key: {key!r} was already used with another payload")


def command_identity(sender: str, request_id: str | None, message: str | None) -> tuple[str, str]:
    return (sender, request_id) if request_id is not None else ("", message or "")


def refusal_id(sender: str, request_id: str) -> str:
    """Of the aggregate that keeps the refusal of a relayed command, where its own cannot."""
    return f"_refused-{digest(sender, request_id)}"


def apply_commit(aggregate: Aggregate, commit: Commit, events: Sequence[Event]) -> None:
    try:
        aggregate.absorb(commit, events)
    except Corrupt:
        raise
    except Exception as error:
        raise NotApplied(f"this release cannot apply commit {commit.version}: {error!r:.200}") from error

"""What lasts of a run from one generation to the next, and how the run is loaded without the earlier ones.

    started ──▶ ... ──▶ continued ──▶ restated ──▶ ... ──▶ continued ──▶ ...
                                         └── loading begins here, and what came before can be pruned

run.py adds the steps of the generation that is under way.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Self

from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.events import common, runs
from perdure_shared.events.event import Event
from perdure_shared.store.aggregate import Aggregate, Holder, KeptReceipt, command_identity, key_reused
from perdure_shared.store.approvals import Approvals
from perdure_shared.store.commits import Commit
from perdure_shared.store.forgetting import Forgotten
from perdure_shared.store.tickets import Ticket, Tickets
from perdure_shared.values.json import Json
from perdure_workflow.inbox import Inbox
from perdure_workflow.repeats import Repeats, short

_CLOCKS_DIFFER = timedelta(minutes=1)


class LastingRun(Aggregate):
    HAS_SNAPSHOTS = True

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.start: runs.Started | None = None  # with the input and lineage of this generation
        self.counts = runs.Counts()
        self.inbox = Inbox()
        self.is_started_by_signals = False
        self.reports = 0
        self.progress: Json = None
        self.state: dict[str, Json] = {}
        self.spend: usage.Spend = {}
        self.spent_before_budget: usage.Spend | None = None  # which a deploy may have added; its account lacks that
        self.tickets = Tickets(address)
        self.is_admitted = False  # it needs no place under its workflow's limit any more
        self.restated_in = 0  # a generation
        self._repeats = Repeats()
        self._has_skipped_until: datetime | None = None  # commits that the log still has
        self._bytes_absorbed = 0
        self._bytes_before_restated = 0
        self._bytes_after_restated = 0

    @property
    def generation(self) -> int:
        return self.counts.generation

    @property
    def place_name(self) -> str:
        """What its ticket under the workflow's limit is for. A run that continues keeps its place."""
        return str(self.counts.admitted_in)

    @property
    def place(self) -> Ticket | None:
        return self.tickets.latest("run", self.place_name)

    @property
    def weight(self) -> int:
        return self.log_bytes - self._bytes_before_restated

    @property
    def bytes_since_restated(self) -> int:
        return self.log_bytes - self._bytes_after_restated

    # Repeats

    def has_answered(self, identity: tuple[str, str]) -> bool:
        return super().has_answered(identity) or self._repeats.answer_to(identity) is not None

    def kept_receipt(
        self, identity: tuple[str, str], fingerprint: str | None, first_sent: datetime | None
    ) -> KeptReceipt | None:
        if self.restated_in and (answer := self._repeats.answer_to(identity)) is not None:
            return KeptReceipt(fingerprint if answer.digest == short(fingerprint) else answer.digest, answer.receipt)
        kept = super().kept_receipt(identity, fingerprint, first_sent)
        if kept is None and first_sent is not None and self._may_have_skipped(first_sent):
            raise Forgotten(identity)
        return kept

    def _may_have_skipped(self, sent_at: datetime) -> bool:
        """Whether a command from then could be in commits that were not loaded, and older than the carried receipts."""
        skipped_until = self._has_skipped_until
        horizon = self._repeats.horizon
        if skipped_until is None or horizon is None:
            return False
        return sent_at <= min(skipped_until, horizon) + _CLOCKS_DIFFER

    def is_repeat(self, verb: str, key: str | None, fingerprint: str | None) -> bool:
        if key is None or not self.restated_in or (digest := self._repeats.digest_of(verb, key)) is None:
            return super().is_repeat(verb, key, fingerprint)
        if digest != short(fingerprint):
            raise key_reused(key)
        return True

    def recall_from(self, other: Self) -> None:
        """The other has read all that the log has. That may be less than this one once knew, since a prune."""
        self.answers = other.answers
        self.keys = other.keys
        self._has_skipped_until = None

    # Restating

    def restated(self) -> runs.Restated:
        """Under a lease, and with nothing open but its place."""
        assert self.start and self.holder and self.began_at and self.woken_by
        standing = runs.Standing(
            began_at=self.began_at,
            woken_by=self.woken_by,
            since=self.holder.since,
            message=self.holder.message,
            delivery=self.holder.delivery,
            timer=self.timer,
            idle_until=self.idle_until,
            time_reached=self.time_reached,
            forbidden=self.forbidden,
            trace=self.trace,
        )
        return runs.Restated(
            start=self.start,
            started_at=self.start.timestamp,
            counts=self.counts,
            standing=standing,
            remembered=self._repeats.packed(),
            signals_received=self.inbox.received,
            is_started_by_signals=self.is_started_by_signals,
            unread=self.inbox.unread,
            reports=self.reports,
            progress=self.progress,
            state=self.state,
            spend=self.spend,
            spent_before_budget=self.spent_before_budget,
            is_admitted=self.is_admitted,
            tickets_issued=self.tickets.issued,
            place=self.place and self.place.wanted,
            place_lease=self.place and self.place.lease,
        )

    # Events

    def absorb(self, commit: Commit, events: Sequence[Event], /) -> None:
        cause = commit.cause
        if cause.receipt is not None:
            identity = command_identity(commit.by.sender, cause.request_id, cause.message)
            self._repeats.add_answer(identity, cause.digest, cause.receipt, commit.at)
        super().absorb(commit, events)
        self._bytes_absorbed = self.log_bytes

    def on_signalled(self, event: runs.Signalled) -> None:
        self.inbox.add(event)
        self.is_started_by_signals |= bool(event.came_with_start)
        if event.idempotency_key is not None:
            self.keys["signal", event.idempotency_key] = event.digest
            self._repeats.add_key("signal", event.idempotency_key, event.digest)

    def on_noticed(self, event: common.Noticed) -> None:
        super().on_noticed(event)
        self.reports += 1
        key = event.idempotency_key
        if key is not None and not key.startswith("_"):  # a derived key is for one generation
            self._repeats.add_key("notice", key, event.digest)

    def on_restated(self, event: runs.Restated) -> None:
        if self.start is None:
            self._load(event)
        self.approvals = Approvals(self.address)
        self.restated_in = self.generation
        self._bytes_before_restated = self._bytes_absorbed
        self._bytes_after_restated = self.log_bytes

    def _load(self, event: runs.Restated) -> None:
        self.start = event.start.model_copy(update={"timestamp": event.started_at})
        self.owner = event.start.owner
        self.counts = event.counts
        self.inbox = Inbox(event.signals_received, event.unread)
        self.reports = event.reports
        self.progress = event.progress
        self.state = event.state
        self.spend = event.spend
        self.spent_before_budget = event.spent_before_budget
        self.is_admitted = event.is_admitted
        self.is_started_by_signals = event.is_started_by_signals
        self.tickets.restore(event.tickets_issued, event.place, event.place_lease)
        self._repeats = Repeats.unpacked(event.remembered, event.timestamp)
        self._has_skipped_until = event.timestamp
        it = event.standing
        self.began_at = it.began_at
        self.forbidden = it.forbidden
        self.trace = it.trace
        self.woken_by = it.woken_by
        self.holder = Holder(it.since, it.message, it.delivery)
        self.timer = it.timer
        self.idle_until = it.idle_until
        self.time_reached = it.time_reached

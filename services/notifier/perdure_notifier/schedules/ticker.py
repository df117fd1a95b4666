"""A schedule as the log has it. Each command moves its plan on, and a conditional append makes each tick start once."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Literal

from perdure_notifier.schedules import timing
from perdure_shared import limits
from perdure_shared.domain.address import NOTIFIER, RUNTIME, Address
from perdure_shared.domain.identity import Caller
from perdure_shared.errors import NotYet, Refusal
from perdure_shared.events import common
from perdure_shared.events import schedules as events
from perdure_shared.events.event import Event
from perdure_shared.events.schedules import Definition, ScheduleState, Tick
from perdure_shared.store.aggregate import Aggregate, KeptReceipt, Verdict
from perdure_shared.store.commits import Commit
from perdure_shared.values.json import Json, digest
from perdure_shared.wire import commands
from perdure_shared.wire.replies import ScheduleStatus

_REMEMBERED_DEFINITIONS = 10
_RECEIPTS_LAST = timedelta(hours=1)
_LATE = timedelta(seconds=limits.TICK_LATE_SECONDS)

Control = commands.ScheduleControl | commands.RuntimeControl


def digest_of(definition: Definition) -> str:
    return digest(definition.model_dump(mode="json"))


def _name_of(address: Address) -> str:
    return address.id if address.name == RUNTIME else address.name


def _planned(plan: ScheduleState, receipts: Sequence[events.Receipt], now: datetime) -> events.Planned:
    recent = [it for it in receipts if now - it.at < _RECEIPTS_LAST]
    return events.Planned(plan=plan, receipts=recent[-limits.SCHEDULE_RECEIPTS :] or None)


class Ticker(Aggregate):
    TAIL_SUFFICES = True

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.plan: ScheduleState | None = None
        self._receipts: list[events.Receipt] = []

    @property
    def is_declared(self) -> bool:
        return self.address.name != RUNTIME

    @property
    def is_there(self) -> bool:
        return self.plan is not None and not self.plan.deleted

    @property
    def outcome(self) -> str | None:
        return "deleted" if self.plan is not None and self.plan.deleted else None

    def absorb(self, commit: Commit, absorbed: Sequence[Event], /) -> None:
        super().absorb(commit, absorbed)
        cause = commit.cause
        if cause.request_id is not None and cause.digest is not None and cause.receipt is not None:
            asked = {"sender": commit.by.sender, "request_id": cause.request_id, "digest": cause.digest}
            self._receipts.append(events.Receipt(**asked, body=cause.receipt, at=commit.at))

    def leave_unchanged(self, verb: str, code: str | None, now: datetime) -> list[Event]:
        restated = [] if self.plan is None else [_planned(self.plan, self._receipts, now)]
        return [*super().leave_unchanged(verb, code, now), *restated]

    def view(self) -> ScheduleStatus:
        plan = self._deployed()
        return ScheduleStatus(
            name=_name_of(self.address),
            declared=self.is_declared,
            timezone=plan.definition.timing.timezone,
            **plan.definition.model_dump(include={"when", "kind", "target", "principal", "tenant"}),
            paused=plan.paused,
            next=plan.next,
            last=plan.last,
            running=len(plan.running),
        )

    def define(self, definition: Definition, now: datetime) -> list[Event]:
        """A tick that is owed stays owed, unless the timing has changed."""
        old = self.plan if self.is_there else None
        defined = events.Defined(digest=digest_of(definition))
        draft = Draft(self.address, old or ScheduleState(definition=definition), now, defined, receipts=self._receipts)
        if old is not None:
            earlier = [it for it in (*old.superseded, digest_of(old.definition)) if it != defined.digest]
            draft.set(definition=definition, superseded=earlier[-_REMEMBERED_DEFINITIONS:])
            if (old.definition.kind, old.definition.target) != (definition.kind, definition.target):
                draft.set(running=[])  # if the old name was mistyped, those never end
            if old.definition.tenant not in (None, definition.tenant):
                draft.set(running=[], last=None)  # they are another's
        if old is None or old.definition.timing != definition.timing:
            draft.begin_afresh()
        return draft.finish()

    def tick(self, command: commands.Wake, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        if not self.is_there or command.due != self.timer:
            return Verdict()
        draft = self._draft(max(clock(), command.due))
        draft.set(timer=None)
        return Verdict(draft.finish())

    def resolve(self, command: commands.Resolve, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        tick = next((it for it in self.plan.running if it.id == command.ref), None) if self.plan else None
        if tick is None or not self.is_there:
            return Verdict()
        draft = self._draft(clock(), events.TickEnded(due=tick.due, error=command.error))
        draft.set(running=[it for it in draft.plan.running if it != tick])
        if draft.plan.last == tick:
            draft.set(last=tick.model_copy(update={"status": "failed" if command.error else "completed"}))
        return Verdict(draft.finish())

    def pause(self, command: Control, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        draft = self._draft(clock(), events.Paused(reason=command.reason))
        if draft.plan.paused:
            return Verdict()
        draft.set(paused=True, next=None)
        return Verdict(draft.finish())

    def resume(self, command: Control, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        draft = self._draft(clock(), events.Resumed(reason=command.reason))
        if not draft.plan.paused:
            return Verdict()
        draft.set(paused=False)
        draft.begin_afresh()
        return Verdict(draft.finish())

    def trigger(self, command: Control, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        draft = self._draft(clock())
        if len(draft.plan.running) >= limits.TICKS_AT_ONCE:
            raise Refusal("too_large", f"{self.address} already has {limits.TICKS_AT_ONCE} ticks running")
        tick = draft.start(draft.now, caller.derived_id[:12], command.reason)
        return Verdict(draft.finish(), {"id": tick.id, "at": tick.at})

    def delete(self, command: Control, caller: Caller, clock: Callable[[], datetime]) -> Verdict:
        """Ticks that are running go on."""
        if self.outcome == "deleted":
            return Verdict()
        draft = self._draft(clock(), events.Deleted(reason=command.reason))
        draft.set(deleted=True, next=None, running=[])
        return Verdict(draft.finish())

    def _draft(self, now: datetime, *first: Event) -> "Draft":
        return Draft(self.address, self._deployed(), now, *first, receipts=self._receipts)

    def _deployed(self) -> ScheduleState:
        if self.plan is None:
            raise NotYet(
                f"{self.address} has not been deployed yet" if self.is_declared else f"there is no {self.address}"
            )
        if self.plan.deleted:
            raise Refusal("not_found", f"{self.address} was deleted")
        return self.plan

    def on_asked(self, event: common.Asked) -> None:
        """For the notifier alone."""

    def on_planned(self, event: events.Planned) -> None:
        self.plan, self.timer = event.plan, event.plan.timer
        if self.is_declared:
            self.owner = NOTIFIER
        else:
            self.owner = event.plan.definition.principal if self.is_there else None
        self._receipts = list(event.receipts or ())
        for receipt in self._receipts:
            self.answers.setdefault((receipt.sender, receipt.request_id), KeptReceipt(receipt.digest, receipt.body))


class Draft:
    """The next commit, as it is being decided."""

    def __init__(
        self,
        address: Address,
        plan: ScheduleState,
        now: datetime,
        *first: Event,
        receipts: Sequence[events.Receipt] = (),
    ) -> None:
        self.name = _name_of(address)
        self.id_prefix = f"__{self.name}" if address.name == RUNTIME else f"_{self.name}"  # a name may be both
        self.receipts = receipts
        self.plan = plan
        self.now = now
        self.events = list(first)

    def set(self, **changes: Json) -> None:
        self.plan = self.plan.model_copy(update=changes)

    def begin_afresh(self) -> None:
        since = max(self.now, self.plan.last.due) if self.plan.last else self.now  # another's clock may be ahead
        self.set(next=None if self.plan.paused else timing.after(self.plan.definition.timing, since))

    def finish(self) -> list[Event]:
        """Starts what is due, and sets the timer. A tick that must wait needs none: an outcome moves the plan on."""
        waits = False
        for _ in range(2 * limits.TICKS_AT_ONCE):
            due = self.plan.next
            if due is None or due > self.now:
                break
            if not self._pass(due):
                waits = True
                break
        timer = None if waits else self.plan.next
        if timer is not None and timer != self.plan.timer:
            self.events.append(common.TimerSet(due=timer))
        self.set(timer=timer)
        return [*self.events, _planned(self.plan, self.receipts, self.now)]

    def _pass(self, due: datetime) -> bool:
        """Starts or skips this tick. False if it must wait for one that is running."""
        definition = self.plan.definition
        running = self.plan.running
        following = timing.after(definition.timing, due)
        late = self.now - due > _LATE
        overtaken = following is not None and following <= self.now
        if definition.missed != "all" and overtaken:
            return self._skip(due, "missed", timing.latest(definition.timing, due, self.now))
        if running and definition.overlap == "queue":
            return False
        if definition.missed == "none" and late:
            return self._skip(due, "missed", following)
        if len(running) >= (limits.TICKS_AT_ONCE if definition.overlap == "allow" else 1):
            if definition.missed == "all" and (late or overtaken):
                return False
            if definition.overlap != "replace":
                return self._skip(due, "overlap", following)
            for tick in running:
                to = Address.parse(tick.at)
                self.events.append(common.Recalled(ref=tick.id, to=to, reason="the next tick replaces it"))
            self.set(running=[])
        self.start(due)
        self.set(next=following)
        return True

    def _skip(self, due: datetime, reason: Literal["missed", "overlap"], to: datetime | None) -> bool:
        self.events.append(events.TicksSkipped(due=due, reason=reason))
        self.set(next=to)
        return True

    def start(self, due: datetime, manual: str | None = None, reason: str | None = None) -> Tick:
        definition = self.plan.definition
        body = dict(self.plan.definition.body)
        id = f"{self.id_prefix}-manual-{manual}" if manual else f"{self.id_prefix}-{due:%Y%m%dT%H%M%SZ}"
        body["metadata"] = {"schedule": self.name, "tick": due.isoformat()} | body.get("metadata", {})
        to = Address(definition.kind, definition.target, body.pop("conversation", id), definition.tenant)
        tick = Tick(due=due, id=id, at=to.key)
        self.events.append(events.Ticked(due=due, manual=bool(manual) or None, reason=reason))
        self.events.append(common.Asked(ref=id, to=to, body=body, principal=definition.principal))
        self.set(last=tick, running=[*self.plan.running, tick])
        return tick

"""One call of an action, as the conversation or run that makes it has recorded it.

    REQUESTED ──────────────────────────▶ BEGUN ──▶ ENDED
        └──▶ UNDECIDED ⇄ DECIDED ───────────┘

Until it has begun, a call has touched nothing that matters, and a cancel simply ends it. Once it has begun it may hold
a lock or have made an attempt, so it is followed to its outcome, whatever becomes of its turn or step. The attempts
themselves are in the ledger, since other calls with the same key must see them.

`TRANSITIONS` has every event that moves a call. What to do in each state is decided in planner.py.
"""

from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto

from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Grant, ReplyTo, SettledAction
from perdure_shared.errors import Corrupt, Failure
from perdure_shared.events import actions, common
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import Use
from perdure_shared.store.tickets import Ticket
from perdure_shared.values.json import Json


class CallState(Enum):
    REQUESTED = auto()  # its input, key and lock are fixed
    UNDECIDED = auto()  # a person has been asked
    DECIDED = auto()  # approved or rejected, or else the question was withdrawn
    BEGUN = auto()
    ENDED = auto()


TRANSITIONS: dict[CallState, dict[type[Event], CallState]] = {
    CallState.REQUESTED: {
        common.ApprovalRequested: CallState.UNDECIDED,
        actions.ActionBegan: CallState.BEGUN,
        actions.ActionEnded: CallState.ENDED,
    },
    CallState.UNDECIDED: {
        common.Approved: CallState.DECIDED,
        common.Rejected: CallState.DECIDED,
        common.ApprovalWithdrawn: CallState.DECIDED,
    },
    CallState.DECIDED: {
        common.ApprovalRequested: CallState.UNDECIDED,  # a deploy has changed who may decide, or an approver its input
        actions.ActionChanged: CallState.DECIDED,
        actions.ActionBegan: CallState.BEGUN,
        actions.ActionEnded: CallState.ENDED,
    },
    CallState.BEGUN: {
        actions.ActionInDoubt: CallState.BEGUN,
        actions.ActionEnded: CallState.ENDED,
    },
    CallState.ENDED: {
        actions.ActionCorrected: CallState.ENDED,
    },
}
_IN_ANY_STATE = (actions.ActionWaits, actions.ActionWoken)

_WAITS_FOR = {
    "approval": "approval",
    "attempt": "another attempt with the same key",
    "lock": "another attempt that holds its lock",
    "hold": "an operator to release actions, after a restore",
    "doubt": "its outcome, which is in doubt",
    "retry": "its next attempt",
    "scopes": "the app's scopes function, which fails",
}
_BEFORE_AN_ATTEMPT = ("lock", "attempt", "hold", "scopes")


@dataclass(frozen=True, slots=True)
class Requester:
    """Where a call is made, and on whose authority."""

    address: Address
    principal: str
    via: str | None = None  # the sender that acts for the principal
    scope_limit: list[str] | None = None  # the most that `authorize_turn` left
    trace: str | None = None
    priority: int | None = None


@dataclass(frozen=True, slots=True)
class ActionCall:
    request: actions.ActionRequested
    requester: Requester
    state: CallState = CallState.REQUESTED
    original: actions.ActionRequested | None = None  # if an approver has changed it
    approval: common.ApprovalRequested | None = None
    decision: common.Decided | common.ApprovalWithdrawn | None = None
    doubt: actions.ActionInDoubt | None = None
    wait: actions.ActionWaits | None = None
    waits_so_far: int = 0
    wakes: int = 0  # how often the ledger has told it to look again
    is_recalled: bool = False  # its turn or step has ended, so it makes no first attempt
    late: actions.ActionWoken | actions.ActionCorrected | None = None  # it happened after all
    end: actions.ActionEnded | None = None
    ticket: Ticket | None = None  # while it is in line for its limit

    def after(self, event: Event) -> "ActionCall":
        state = self.state if isinstance(event, _IN_ANY_STATE) else TRANSITIONS[self.state].get(type(event))
        if state is None:
            raise ValueError(f"a call of {self.request.action} that is {self.state.name.lower()} has {event.TOPIC}")
        match event:
            case common.ApprovalRequested():
                if event.input != self.request.input:
                    raise Corrupt("an approval shows other input than its action has")
                return replace(self, state=state, approval=event, decision=None)
            case common.Decided() | common.ApprovalWithdrawn():
                return replace(self, state=state, decision=event)
            case actions.ActionChanged():
                request = event.in_place_of(self.request)
                return replace(self, request=request, original=self.original or self.request, wait=None)
            case actions.ActionWaits(on="approval"):
                return replace(self, wait=event)
            case actions.ActionWaits():
                return replace(self, wait=event, waits_so_far=self.waits_so_far + 1)
            case actions.ActionWoken():
                return replace(self, wakes=self.wakes + 1, late=event if event.late else self.late)
            case actions.ActionInDoubt():
                return replace(self, doubt=event)
            case actions.ActionEnded():
                return replace(self, state=state, end=event)
            case actions.ActionCorrected():
                return replace(self, late=event)
        return replace(self, state=state)

    @property
    def ref(self) -> str:
        return self.request.ref

    @property
    def reply_to(self) -> ReplyTo:
        """How the ledger knows it."""
        return ReplyTo(**self.requester.address._asdict(), ref=self.ref)

    @property
    def grants(self) -> list[Grant]:
        if self.approval is None or self.approval.confirm or not isinstance(self.decision, common.Approved):
            return []
        return [self.approval.grant]

    @property
    def has_unchecked_changes(self) -> bool:
        return self.original is not None and (self.wait is None or self.wait.on != "approval")

    # Waiting

    @property
    def due(self) -> datetime | None:
        times = [self.wait.until] if self.wait else []
        if self.approval is not None and self.state is CallState.UNDECIDED:
            times.append(self.approval.expires_at)
        return min(filter(None, times), default=None)

    def is_asleep(self, now: datetime) -> bool:
        wait = self.wait
        if self.ticket is not None:
            return self.ticket.has_to_wait
        if wait is None or wait.wakes != self.wakes:  # a wake that came while it was deciding to wait counts too
            return False
        if self.is_recalled and wait.on in _BEFORE_AN_ATTEMPT:
            return False
        if wait.on == "approval" and self.state is not CallState.UNDECIDED:
            return False
        return self.due is None or self.due > now

    @property
    def waits_for(self) -> str:
        if self.ticket is not None:
            return f"{self.request.action} {self.ticket.waits_for}"
        reason = _WAITS_FOR[self.wait.on if self.wait else "approval"]
        return f"{self.request.action} waits for {reason}"

    def needs_its_place(self, use: Use, now: datetime) -> bool:
        if self.is_recalled and use == "action":
            return False
        return self.ticket is not None or not self.is_asleep(now)

    # Outcomes

    @property
    def outcome(self) -> tuple[Json, Failure | None]:
        """Its output and its error, as a model is shown them."""
        assert self.end is not None
        if self.late is not None:
            return self.late.output, None
        if self.end.missing:
            return {"missing_scopes": self.end.missing}, self.end.error
        return self.end.output, self.end.error

    @property
    def settled(self) -> SettledAction | None:
        """What this very call has done, as opposed to an earlier one with its key."""
        if self.end is None or (self.late is None and (self.end.error or self.end.repeat)):
            return None
        return SettledAction(action=self.request.action, input=self.request.input, output=self.outcome[0])

    # Its events

    def withdrawal(self, why: str) -> list[Event]:
        if self.approval is None or self.state is not CallState.UNDECIDED:
            return []
        return [common.ApprovalWithdrawn(approval=self.approval.approval, reason=why)]

    def waiting(self, on: actions.ActionWait, until: datetime | None, wakes: int) -> actions.ActionWaits:
        submission_id = self.request.submission_id
        return actions.ActionWaits(submission_id=submission_id, ref=self.ref, on=on, until=until, wakes=wakes)

    def ended(self, **outcome: Json) -> actions.ActionEnded:
        return actions.ActionEnded(submission_id=self.request.submission_id, ref=self.ref, **outcome)

    def cut_short(self, why: str) -> list[Event]:
        """Its turn or step is ending. Only a call that has not begun can end with it."""
        if self.state in (CallState.BEGUN, CallState.ENDED):
            return []
        error = Failure(code="cancelled", message=f"{why}, so nothing was done")
        return [*self.withdrawal(why), self.ended(error=error)]

"""Events of any aggregate: who works on it, when it must wake, what it asks of others, and its approvals."""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import Addressee, Grant, Origin, ReplyTo, SettledAction, StoredAddress
from perdure_shared.domain.usage import Spend
from perdure_shared.errors import Failure
from perdure_shared.events.event import Alerting, Event
from perdure_shared.values.json import Json, Note


class Woken(Event):
    """There is work, and a work message will name this commit."""

    TOPIC = "woken"


class Leased(Event):
    """This delivery of this message holds the lease."""

    TOPIC = "leased"
    message: str
    delivery: int


class TakenOver(Leased):
    """The last holder fell silent. It counts as a strike unless the bus was to blame."""

    TOPIC = "taken_over"
    strike: bool


class HandedBack(Event):
    """The holder shut down with work left. With `error`, this very work blocked its process, and is to be given up."""

    TOPIC = "handed_back"
    error: Failure | None = None
    slot: str | None = None  # of the effect that did, if it was one


class Idled(Event):
    """Nothing is left to do until a command comes, or until this time."""

    TOPIC = "idled"
    PROGRESS = True
    until: datetime | None = None


class TimerSet(Event):
    TOPIC = "timer_set"
    due: datetime


class TimerFired(Event):
    TOPIC = "timer_fired"
    due: datetime


class Asked(Event):
    """For the notifier: submit this to an agent, or start this run. `ref` names the question and its answer."""

    TOPIC = "asked"
    ref: str
    to: StoredAddress
    body: dict[str, Json]
    principal: str
    awaited: bool = True


class Recalled(Event):
    """For the notifier: cancel what was asked."""

    TOPIC = "recalled"
    ref: str
    to: StoredAddress
    reason: str


class Answered(Event):
    TOPIC = "answered"
    ref: str
    output: Json = None
    exact: Note | None = None
    error: Failure | None = None
    usage: Spend | None = None
    actions: list[SettledAction] | None = None
    grants: list[Grant] | None = None  # the approvals that a child was given


class WaitsTold(Event):
    """For the notifier: tell whoever waits for this run or turn what it needs of people. A higher `number` is later."""

    TOPIC = "waits_told"
    reply_to: ReplyTo
    number: int
    waits: Waits
    submission_id: str | None = None


class WaitsHeard(Event):
    """What the prompt, child or sub-agent `ref` needs of people."""

    TOPIC = "waits_heard"
    ref: str
    number: int
    waits: Waits


class Spent(Event):
    """What no outcome accounts for, since its call was cancelled. With `reply_to`, it counts there too."""

    TOPIC = "spent"
    usage: Spend
    actions: list[SettledAction] | None = None
    submission_id: str | None = None
    reply_to: ReplyTo | None = None


class Refused(Event):
    """A relayed command was turned down. Nobody reads its receipt, so the log carries the refusal back."""

    TOPIC = "refused"
    verb: str
    error: Failure
    reply_to: ReplyTo | None = None
    origin: Origin | None = None
    principal: str | None = None
    scopes: list[str] | None = None  # the most that counted for it


class Unchanged(Event):
    """A sender's command was refused, or found nothing to change. Its commit keeps the receipt, so no copy acts later.

    `code` is the refusal's.
    """

    TOPIC = "unchanged"
    verb: str
    code: str | None = None


class Tombstone(Event):
    """All that precedes it is removed. `removed` has the sequence and SHA-256 of each record; a stray has no hash.

    A run, conversation or delivery ends here. In the ledger, the rest of the commit restates what still holds.
    `pruned_before` is how many of a run's commits had gone already, with its old generations.
    """

    TOPIC = "tombstone"
    how: Literal["pruned", "erased"]
    outcome: str
    reason: str | None = None
    archive: str | None = None  # its seal
    caused: list[str] | None = None  # with `calls`, what a later erasure must still find
    calls: list[str] | None = None
    removed: list[tuple[int, str | None]]
    pruned_before: int | None = None


class Noticed(Event):
    """`sent_by` is the principal that sent it, or the agent or workflow whose code did. `to` is a run's origin.

    With `claims`, its principal becomes the owner of a conversation that has none.
    """

    TOPIC = "noticed"
    class_version = 2
    text: str
    source: str
    sent_by: str
    principal: str
    channel: str | None = None
    inform_model: bool = False
    idempotency_key: str | None = None
    digest: str | None = None
    to: Addressee | None = None
    claims: bool | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["claims"] = True


class ApprovalRequested(Alerting):
    """`round` counts how often `ref` has been asked, since a deploy can change the question. It is part of the id.

    It needs `approvers` different people, or one. With `confirm`, that is the requester.
    """

    TOPIC = "approval_requested"
    class_version = 3
    ALERT = "approval"
    approval: str
    ref: str
    summary: str
    input: Json = None
    scope: str
    requester: str
    via: str | None = None
    action: str | None = None
    permissions: list[str] | None = None
    risk: str | None = None
    expires_at: datetime | None = None
    round: int
    approvers: int | None = None
    may_change: list[str] | None = None
    confirm: bool | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        state["round"] = 1

    @staticmethod
    def upcast_v2_v3(state: dict[str, Json]) -> None:
        """Version 2 was always for one other person."""

    @property
    def grant(self) -> Grant:
        return Grant(scope=self.scope, requester=self.requester, via=self.via, approvers=self.approvers)


class Decided(Event):
    """`scope` is the one that `by` was found to hold. An app without scopes checks none."""

    approval: str
    by: str
    scope: str | None = None
    reason: str | None = None


class Endorsed(Event):
    """One approval of several that are needed. `via` is the delegate that sent it."""

    TOPIC = "endorsed"
    approval: str
    by: str
    via: str | None = None
    scope: str | None = None
    reason: str | None = None


class Approved(Decided):
    """`others` had endorsed it."""

    TOPIC = "approved"
    others: list[str] | None = None

    @property
    def approvers(self) -> list[str]:
        return [*(self.others or ()), self.by]


class Rejected(Decided):
    TOPIC = "rejected"


class ApprovalWithdrawn(Event):
    """After an approver's edit, `edit` is a digest of them and their changes."""

    TOPIC = "approval_withdrawn"
    approval: str
    reason: str
    edit: str | None = None
    replaced_by: str | None = None

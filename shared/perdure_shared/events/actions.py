"""The events of one call of an action, in the conversation or the run that makes it."""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.shapes import ReplyTo, SettledAction
from perdure_shared.errors import Failure
from perdure_shared.events.event import Alerting, Event
from perdure_shared.values.json import Json, Note, Packed


class CallEvent(Event):
    """In a conversation, `submission_id` names the turn that made the call. A run knows its step by `ref`."""

    PROGRESS = True
    submission_id: str | None = None


class ActionEvent(CallEvent):
    ref: str


class ActionRequested(ActionEvent):
    """Fixes the validated input, the ledger entry and the lock, so that no deploy changes them under the call.

    With `again`, it is a call from before a restart, which has passed its checks already if its key is settled.
    `bare_entry` is what a tenant's `once_per` key would have been before the app had tenants.
    """

    TOPIC = "action_requested"
    action: str
    input: dict[str, Json]
    input_hash: str
    entry: str
    lock: str | None = None
    exact: Note | None = None
    again: bool | None = None
    tenant: str | None = None
    bare_entry: str | None = None

    @property
    def packed(self) -> Packed:
        return Packed(self.input, self.exact)


class ActionChanged(ActionRequested):
    """An approver has edited these `fields` of its input. This is the call from here on, and it is asked again."""

    TOPIC = "action_changed"
    by: str
    fields: list[str]

    def in_place_of(self, request: ActionRequested) -> ActionRequested:
        changed = {name: getattr(self, name) for name in ActionRequested.model_fields}
        return request.model_copy(update=changed | {"timestamp": request.timestamp})


class Denied(CallEvent):
    """An action, for want of scopes; or, without one, the turn itself."""

    TOPIC = "denied"
    ref: str | None = None
    action: str | None = None
    missing: list[str] | None = None


class ActionBegan(ActionEvent):
    """From here on it is followed to its end, whatever becomes of its turn or step."""

    TOPIC = "action_began"


ActionWait = Literal["approval", "attempt", "lock", "hold", "doubt", "retry", "scopes"]


class ActionWaits(ActionEvent):
    """`wakes` is how many it has heeded."""

    TOPIC = "action_waits"
    class_version = 2
    on: ActionWait
    wakes: int
    until: datetime | None = None

    @staticmethod
    def upcast_v1_v2(state: dict[str, Json]) -> None:
        """Version 1 could not wait on `scopes`."""


class ActionWoken(Event):
    TOPIC = "action_woken"
    ref: str
    late: bool | None = None
    output: Json = None
    exact: Note | None = None


class ActionInDoubt(ActionEvent, Alerting):
    TOPIC = "action_in_doubt"
    ALERT = "in_doubt"
    id: str
    action: str
    input: Json = None
    idempotency_key: str
    requester: str
    deadline: datetime
    error: Failure


class ActionEnded(ActionEvent):
    """With `repeat`, the output is that of an earlier call with the same key.

    If it settled after its turn had ended, `reply_to` is the parent turn that must hear of `settled`.
    """

    TOPIC = "action_ended"
    output: Json = None
    exact: Note | None = None
    error: Failure | None = None
    missing: list[str] | None = None
    repeat: bool | None = None
    reply_to: ReplyTo | None = None
    settled: SettledAction | None = None


class ActionCorrected(ActionEvent):
    """It was taken not to have happened, and then its result came."""

    TOPIC = "action_corrected"
    output: Json = None
    exact: Note | None = None

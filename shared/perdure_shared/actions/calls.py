"""All the calls of actions that one conversation or run has made."""

import copy
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from datetime import datetime

from perdure_shared.actions.call import ActionCall, CallState, Requester
from perdure_shared.events import actions, common
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import OF_A_CALL
from perdure_shared.store.aggregate import Verdict
from perdure_shared.store.tickets import Ticket, Tickets
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.tool import Tool
from perdure_shared.wire.commands import LookAgain
from perdure_shared.wire.replies import Doubt, describe_doubt


class ActionCalls:
    def __init__(self) -> None:
        self.by_ref: MutableMapping[str, ActionCall] = {}
        self.open: dict[str, ActionCall] = {}

    def draft(self) -> "ActionCalls":
        """A copy to try events on. It costs no more for all the calls that have ended."""
        draft = copy.copy(self)
        draft.by_ref = ChainMap({}, self.by_ref)
        draft.open = dict(self.open)
        return draft

    def awake(self, now: datetime) -> list[ActionCall]:
        """Those that can get on. One that is in line for its limit cannot."""
        return [call for call in self.open.values() if call.ticket is None and not call.is_asleep(now)]

    def due_times(self) -> list[datetime]:
        return [call.due for call in self.open.values() if call.due is not None]

    def doubts(self) -> list[Doubt]:
        return [describe_doubt(call.doubt) for call in self.open.values() if call.doubt]

    def limit_of(self, ticket: Ticket, known: Mapping[str, Tool], now: datetime) -> Limit | None:
        """The one under which the ticket's call still needs a place."""
        call = self.open.get(ticket.wanted.of)
        if call is None or call.request.action not in known or not call.needs_its_place(ticket.wanted.use, now):
            return None
        return known[call.request.action].limit

    def look_again(self, command: LookAgain) -> Verdict:
        call = self.by_ref.get(command.ref)
        if call is None:
            return Verdict()
        if call.state is not CallState.ENDED:
            woken = actions.ActionWoken(
                ref=call.ref, late=command.late or None, output=command.output, exact=command.exact
            )
            return Verdict([woken], wakes=True)
        if not command.late:
            return Verdict()
        place = {"submission_id": call.request.submission_id, "ref": call.ref}
        return Verdict([actions.ActionCorrected(**place, output=command.output, exact=command.exact)])

    # Events

    def add(self, request: actions.ActionRequested, requester: Requester) -> None:
        self._put(ActionCall(request, requester))

    def absorb(self, event: Event) -> ActionCall | None:
        """The call as the event leaves it. None if the event is not about a call."""
        call = self._call_of(event)
        return None if call is None else self._put(call.after(event))

    def follow(self, changed: Ticket, tickets: Tickets) -> None:
        """After an event of this ticket."""
        use, ref = changed.wanted.use, changed.wanted.of
        if use in OF_A_CALL and (call := self.open.get(ref)) is not None:
            queued = [tickets.latest(it, ref) for it in OF_A_CALL if tickets.is_queued(it, ref)]
            self._put(replace(call, ticket=next(iter(queued), None)))

    def recall(self, ref: str) -> None:
        if (call := self.open.get(ref)) is not None:
            self._put(replace(call, is_recalled=True))

    def _call_of(self, event: Event) -> ActionCall | None:
        if isinstance(event, actions.ActionEvent | actions.ActionWoken):
            return self.by_ref[event.ref]
        if isinstance(event, common.ApprovalRequested):
            return self.open.get(event.ref)
        if isinstance(event, common.Decided | common.ApprovalWithdrawn):
            for call in self.open.values():
                if call.approval is not None and call.approval.approval == event.approval:
                    return call
        return None

    def _put(self, call: ActionCall) -> ActionCall:
        self.by_ref[call.ref] = self.open[call.ref] = call
        if call.state is CallState.ENDED:
            del self.open[call.ref]
        return call

"""The actions that a run has called with `step.act`, in all its generations.

A step ends with its call, as a rule. But a cancel, a restart or a lost race abandons the step at once, while a call
that has begun goes on to its outcome. So the calls are kept apart from the history, which a restart replaces.
"""

from perdure_shared.actions.call import ActionCall, CallState, Requester
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.events import actions, common
from perdure_shared.events.event import Event
from perdure_shared.values.json import Packed
from perdure_workflow.history import History, StepRecord


class Acts:
    def __init__(self) -> None:
        self.calls = ActionCalls()
        self._records: dict[str, StepRecord] = {}  # by ref
        self._of_earlier_lives: set[str] = set()

    def of_this_life(self) -> list[ActionCall]:
        """Those since the run started or continued."""
        return [call for ref, call in self.calls.by_ref.items() if ref not in self._of_earlier_lives]

    def step_of(self, call: ActionCall) -> str:
        return self._records[call.ref].id

    def open_in(self, history: History) -> list[tuple[ActionCall, StepRecord]]:
        pairs = [(call, self._records[ref]) for ref, call in self.calls.open.items()]
        return [(call, record) for call, record in pairs if history.steps.get(record.id) is record]

    def may_need_undoing(self, history: History) -> bool:
        return any(record.undoable and call.state is CallState.BEGUN for call, record in self.open_in(history))

    # Events

    def add(self, request: actions.ActionRequested, requester: Requester, record: StepRecord, history: History) -> None:
        self.calls.add(request, requester)
        self._records[request.ref] = record
        record.request, record.status = request, "running"
        history.claim(record, request.entry)

    def forget_earlier_lives(self) -> None:
        """But for calls that have begun, which are followed to their ends."""
        self.calls.by_ref = dict(self.calls.open)
        self._records = {ref: self._records[ref] for ref in self.calls.open}
        self._of_earlier_lives = set(self.calls.open)

    def absorb(self, event: Event, history: History) -> bool:
        """False if the event is not about a call."""
        if (call := self.calls.absorb(event)) is None:
            return False
        record = self._records[call.ref]
        is_open = history.open.get(record.id) is record
        if isinstance(event, actions.ActionEnded) and is_open:
            _end(record, call, history, event)
        elif isinstance(event, actions.ActionEnded | actions.ActionCorrected):
            _end_late(record, call, history)
        elif isinstance(event, actions.ActionChanged):
            record.request = call.request
            history.claim(record, call.request.entry)
        elif is_open and isinstance(event, actions.ActionWaits):
            record.status, record.strikes = "waiting", 0
        elif is_open and isinstance(event, actions.ActionBegan | actions.ActionWoken):
            record.status = "running"
        return True


def _result(call: ActionCall) -> Packed:
    assert call.end is not None
    return Packed(call.outcome[0], call.late.exact if call.late else call.end.exact)


def _end(record: StepRecord, call: ActionCall, history: History, event: Event) -> None:
    if (error := call.outcome[1]) is None:
        record.output = _result(call)
        return history.close(record, "completed", event.timestamp)
    record.error = error.model_copy(update={"step": record.id})
    if isinstance(call.decision, common.Rejected):
        record.output = Packed({"by": call.decision.by, "reason": call.decision.reason})
    return history.close(record, "failed", event.timestamp)


def _end_late(record: StepRecord, call: ActionCall, history: History) -> None:
    """The code has gone on without it, so a replay must too. But it has happened, and may need undoing."""
    if call.outcome[1] is not None or record.late_result is not None or record.status == "completed":
        return
    record.late_result = _result(call)
    if record.undoable and history.steps.get(record.id) is record:
        history.to_undo.append(record)

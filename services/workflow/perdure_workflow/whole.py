"""A run with what it did before it continued as new. Only the children of a parent that was restarted need that."""

from collections.abc import Hashable
from dataclasses import dataclass

from perdure_shared import limits
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.domain.address import Address
from perdure_shared.events import runs
from perdure_shared.events.actions import ActionRequested
from perdure_workflow.history import Child
from perdure_workflow.run import Run

_BYTES_OF_EACH = 2_048  # about what a call or a child takes in memory


@dataclass
class PastCall:
    """One that may have happened."""

    step: str
    request: ActionRequested
    given: ActionRequested  # by the code, before any approver changed it
    input_hash: str | None = None  # of that, as today's code reads it


class WholeRun(Run):
    HAS_SNAPSHOTS = False  # so it is read from its start

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.has_its_start = False  # which may have been pruned
        self.calls_before: list[PastCall] = []
        self.children_before: list[Child] = []
        self.claims_before: set[Hashable] = set()

    @property
    def weight(self) -> int:
        return super().weight + _BYTES_OF_EACH * len(self.claims_before)

    def on_started(self, event: runs.Started) -> None:
        super().on_started(event)
        self.has_its_start = True

    def on_continued(self, event: runs.Continued) -> None:
        if self.counts.life <= limits.PREDECESSOR_LIVES:
            self.calls_before += _calls_of_this_life(self)
            self.children_before += self.children
            self.claims_before.update(call.request.entry for call in self.acts.of_this_life())
            self.claims_before.update(child.first_id for child in self.children)
        super().on_continued(event)


def calls_of(run: Run) -> list[PastCall]:
    return [*(run.calls_before if isinstance(run, WholeRun) else ()), *_calls_of_this_life(run)]


def children_of(run: Run) -> list[Child]:
    return [*(run.children_before if isinstance(run, WholeRun) else ()), *run.children]


def _calls_of_this_life(run: Run) -> list[PastCall]:
    calls = filter(_may_have_happened, run.acts.of_this_life())
    return [PastCall(run.acts.step_of(call), call.request, call.original or call.request) for call in calls]


def _may_have_happened(call: ActionCall) -> bool:
    return call.state is CallState.BEGUN or (call.end is not None and call.outcome[1] is None)

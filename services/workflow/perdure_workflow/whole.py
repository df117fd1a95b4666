"""A run with what it did before it continued as new. Only the children of a parent that was restarted need that."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from perdure_shared import limits
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.domain.address import Address
from perdure_shared.events import actions, runs
from perdure_shared.events.event import Event
from perdure_workflow.history import Child
from perdure_workflow.run import Run

_BYTES_OF_EACH = 2_048  # about what a call or a child takes in memory

Place = tuple[str, int]  # a step, and in how many earlier lives there was one with its id


@dataclass
class PastCall:
    place: Place
    call: ActionCall
    input_hash: str | None = None  # of what the code gave, as today's code reads it

    @property
    def may_have_happened(self) -> bool:
        call = self.call
        return call.state is CallState.BEGUN or (call.end is not None and call.outcome[1] is None)


@dataclass
class Past:
    """Of a run's earlier lives. Their steps are counted on, as if the run had been one long loop."""

    calls: dict[str, PastCall] = field(default_factory=dict)  # by ref
    children: list[tuple[Place, Child]] = field(default_factory=list)
    claims: set[Hashable] = field(default_factory=set)
    steps: Counter[str] = field(default_factory=Counter)

    def place_of(self, step: str) -> Place:
        """For a step of the life that follows."""
        return step, self.steps[step]

    def calls_with(self, run: Run) -> Iterator[PastCall]:
        yield from self.calls.values()
        yield from self._calls_of(run)

    def children_with(self, run: Run) -> Iterator[tuple[Place, Child]]:
        yield from self.children
        yield from self._children_of(run)

    def add(self, run: Run) -> None:
        """The life that is ending."""
        calls = self._calls_of(run)
        children = self._children_of(run)
        self.calls |= {it.call.ref: it for it in calls}
        self.children += children
        self.claims.update(it.call.request.entry for it in calls)
        self.claims.update(child.first_id for _, child in children)
        self.steps.update(record.id for record in run.history.started if record.kind in ("act", "child"))

    def _calls_of(self, run: Run) -> list[PastCall]:
        return [PastCall(self.place_of(run.acts.step_of(call)), call) for call in run.acts.of_this_life()]

    def _children_of(self, run: Run) -> list[tuple[Place, Child]]:
        return [(self.place_of(child.record.id), child) for child in run.children]


class WholeRun(Run):
    HAS_SNAPSHOTS = False  # so it is read from its start

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.has_its_start = False  # which may have been pruned
        self.past = Past()

    @property
    def weight(self) -> int:
        return super().weight + _BYTES_OF_EACH * (len(self.past.calls) + len(self.past.children))

    def handle(self, event: Event) -> None:
        if isinstance(event, runs.Continued) and self.counts.life <= limits.PREDECESSOR_LIVES:
            self.past.add(self)
        super().handle(event)
        self.has_its_start |= isinstance(event, runs.Started)
        if isinstance(event, actions.ActionEvent) and (past := self.past.calls.get(event.ref)) is not None:
            past.call = self.actions.by_ref.get(event.ref, past.call)  # one that had begun goes on to its outcome


def past_of(run: Run) -> Past:
    return run.past if isinstance(run, WholeRun) else Past()

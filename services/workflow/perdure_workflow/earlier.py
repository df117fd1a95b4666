"""What was done before a restart, so that no action is done again.

A run's predecessors are its own earlier generations and, if it is a child, the runs that stood in its place before a
run above it was restarted. A step cannot be matched with theirs by its name alone, since a list may now have another
order and a deploy may have renamed it. Nor by its input alone, which may hold a new id or time. So the input is tried
first, and then the name.
"""

from collections.abc import Container, Hashable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from perdure_shared.actions.action import Action
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.errors import Refusal
from perdure_shared.events.actions import ActionRequested
from perdure_workflow.history import Child
from perdure_workflow.run import Run


class Line(NamedTuple):
    """The children that have stood in one place."""

    first_id: str
    ids: list[str]


class Earlier:
    def __init__(self, run: Run, predecessors: Sequence[Run] = (), unsure_until: datetime | None = None) -> None:
        """`unsure_until` is when to read the predecessors again, if one may still call or undo an action."""
        self.unsure_until = unsure_until
        self._calls: dict[tuple[str, str], list[ActionRequested]] = {}  # by action and step
        self._by_input: dict[str, dict[str, list[ActionRequested]]] = {}  # by action, and then by hash
        self._children: dict[tuple[str, str], list[Child]] = {}  # by workflow, and by step or input
        self._lines: dict[str, list[str]] = {}
        for source in [*predecessors, run] if run.generation > 1 else predecessors:
            self._add(source)

    def _add(self, source: Run) -> None:
        for call in source.actions.by_ref.values():
            if _may_have_happened(call):
                self._calls.setdefault((call.request.action, source.acts.step_of(call)), []).append(call.request)
        for child in source.children:
            self._lines.setdefault(child.first_id, []).append(child.address.id)
            for clue in (f"step {child.record.id}", child.input_digest):
                self._children.setdefault((child.address.name, clue), []).append(child)

    def same_call(
        self, action: Action[..., Any], wanted: ActionRequested, claimed: Container[Hashable]
    ) -> ActionRequested | None:
        """One with this input, whose key no other step has claimed."""
        if action.name not in self._by_input:
            self._by_input[action.name] = self._index(action)
        found = [it for it in self._by_input[action.name].get(wanted.input_hash, ()) if it.entry not in claimed]
        return min(found, key=lambda it: it.entry != wanted.entry, default=None)

    def _index(self, action: Action[..., Any]) -> dict[str, list[ActionRequested]]:
        """By the input as it is read today, since a deploy may have added a field."""
        index: dict[str, list[ActionRequested]] = {}
        for (name, _), requests in self._calls.items():
            for request in requests if name == action.name else ():
                input_hash = request.input_hash
                with suppress(Refusal):
                    input_hash = action.input_hash(request.packed)
                index.setdefault(input_hash, []).append(request)
        return index

    def has_call_at(self, action: str, step: str, claimed: Container[Hashable]) -> bool:
        return any(it.entry not in claimed for it in self._calls.get((action, step), ()))

    def has_line(self, first_id: str) -> bool:
        return first_id in self._lines

    def line_of(self, workflow: str, step: str, input_digest: str, claimed: Container[Hashable]) -> Line | None:
        """Of children with the same input, one that did not fail comes first: that is the one that has paid."""
        same = self._children.get((workflow, input_digest), [])
        in_place = self._children.get((workflow, f"step {step}"), [])
        found = [it for it in same if it.claim not in claimed]
        found = found or [it for it in in_place if it.claim not in claimed]
        if not found:
            return None
        best = min(found, key=lambda it: (it.record.status == "failed", it.record.id != step))
        return Line(best.first_id, self._lines[best.first_id])


def _may_have_happened(call: ActionCall) -> bool:
    return call.state is CallState.BEGUN or (call.end is not None and call.outcome[1] is None)

"""What was done before a restart, so that no action is done again.

A step cannot be matched with an earlier one by its name alone, since a list may now have another order and a deploy may
have renamed it. Nor by its input alone, which may hold a new id or time. So a call with the same input is taken to be
that call. Where it is only likely, because the step is the same or a sibling made such a call, nothing is paid.
"""

from collections.abc import Container, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from perdure_shared import limits
from perdure_shared.actions.action import Action
from perdure_shared.domain.shapes import Predecessors
from perdure_shared.errors import Refusal
from perdure_shared.events.actions import ActionRequested
from perdure_workflow.history import Child
from perdure_workflow.run import Run
from perdure_workflow.whole import PastCall, calls_of, children_of

Claimed = Container[Hashable]


class _Calls:
    """Those of some runs that may have happened."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._by_step: dict[tuple[str, str], list[PastCall]] = {}
        self._by_input: dict[str, dict[str, list[ActionRequested]]] = {}  # by action, and then by hash
        for run in runs:
            for call in calls_of(run):
                self._by_step.setdefault((call.request.action, call.step), []).append(call)

    def at(self, action: str, step: str) -> list[ActionRequested]:
        return [call.request for call in self._by_step.get((action, step), [])]

    def with_input(self, action: Action[..., Any], input_hash: str) -> list[ActionRequested]:
        if action.name not in self._by_input:
            self._by_input[action.name] = self._index(action)
        return self._by_input[action.name].get(input_hash, [])

    def _index(self, action: Action[..., Any]) -> dict[str, list[ActionRequested]]:
        """By the input that the code gave, which an approver may have changed.

        And as that is read today, since a deploy may have added a field.
        """
        index: dict[str, list[ActionRequested]] = {}
        for (name, _), calls in self._by_step.items():
            for call in calls if name == action.name else ():
                if call.input_hash is None:
                    call.input_hash = call.given.input_hash
                    with suppress(Refusal):
                        call.input_hash = action.input_hash(call.given.packed)
                index.setdefault(call.input_hash, []).append(call.request)
        return index


class Earlier:
    def __init__(
        self,
        run: Run,
        same: Sequence[Run] = (),
        in_place: Sequence[Run] = (),
        others: Sequence[Run] = (),
        unsure_until: datetime | None = None,
        claimed_before: Claimed = (),
    ) -> None:
        """The runs are its `Predecessors`. `unsure_until` is when to read them again, if one has not ended."""
        self.unsure_until = unsure_until
        self.claimed_before = claimed_before  # by this run, before it continued as new
        own = [*same, run] if run.was_restarted else list(same)
        self._own, self._in_place, self._others = _Calls(own), _Calls(in_place), _Calls(others)
        self._all_children: dict[str, list[Child]] = {}  # by workflow
        self._by_input: dict[tuple[str, str], list[Child]] = {}
        self._by_step: dict[tuple[str, str], list[Child]] = {}
        for child in _children_of(others):
            self._add(child, is_own=False, is_in_place=False)
        for child in _children_of(in_place):
            self._add(child, is_own=False, is_in_place=True)
        for child in _children_of(own):
            if run.history.steps.get(child.record.id) is not child.record:  # otherwise it is of this generation
                self._add(child, is_own=True, is_in_place=True)

    def _add(self, child: Child, *, is_own: bool, is_in_place: bool) -> None:
        workflow = child.address.name
        self._all_children.setdefault(workflow, []).append(child)
        if is_own:
            self._by_input.setdefault((workflow, child.input_digest), []).append(child)
        if is_in_place:
            self._by_step.setdefault((workflow, child.record.id), []).append(child)

    def same_call(self, action: Action[..., Any], wanted: ActionRequested, claimed: Claimed) -> ActionRequested | None:
        found = [it for it in self._own.with_input(action, wanted.input_hash) if it.entry not in claimed]
        return min(found, key=lambda it: it.entry != wanted.entry, default=None)

    def may_be_a_repeat(self, action: Action[..., Any], wanted: ActionRequested, step: str, claimed: Claimed) -> bool:
        at_this_step = [*self._own.at(action.name, step), *self._in_place.at(action.name, step)]
        if any(it.entry not in claimed for it in at_this_step):
            return True
        return any(calls.with_input(action, wanted.input_hash) for calls in (self._in_place, self._others))

    def predecessors(
        self, workflow: str, step: str, input_digest: str, id: str, claimed: Claimed
    ) -> Predecessors | None:
        """For a child that is about to start with this id."""
        if workflow not in self._all_children:
            return None
        alike = [it for it in self._by_input.get((workflow, input_digest), ()) if it.first_id not in claimed]
        best = min(alike, key=lambda it: (it.record.status == "failed", it.record.id != step), default=None)
        first_id = id if best is None else best.first_id
        same = [it for it in alike if it.first_id == first_id]
        in_place = [
            it for it in self._by_step.get((workflow, step), ()) if it not in same and it.first_id not in claimed
        ]
        latest = self._all_children[workflow][-limits.PREDECESSORS :]
        others = [it for it in latest if it not in same and it not in in_place]
        return Predecessors(first_id=first_id, same=_ids(same), in_place=_ids(in_place), others=_ids(others))


def _children_of(runs: Iterable[Run]) -> list[Child]:
    return [child for run in runs for child in children_of(run)]


def _ids(children: list[Child]) -> list[str]:
    return [child.address.id for child in children[-limits.PREDECESSORS :]]

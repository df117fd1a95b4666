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
from perdure_workflow.whole import Past, PastCall, Place, past_of

Claimed = Container[Hashable]


class _Calls:
    """Those of some runs that may have happened."""

    def __init__(self, runs: Iterable[tuple[Run, Past]]) -> None:
        self._by_place: dict[tuple[str, Place], list[PastCall]] = {}
        self._by_input: dict[str, dict[str, list[ActionRequested]]] = {}  # by action, and then by hash
        self.entries: set[str] = set()
        for run, past in runs:
            for it in past.calls_with(run):
                if it.may_have_happened:
                    self.entries.add(it.call.request.entry)
                    self._by_place.setdefault((it.call.request.action, it.place), []).append(it)

    def at(self, action: str, place: Place) -> list[ActionRequested]:
        return [it.call.request for it in self._by_place.get((action, place), [])]

    def with_input(self, action: Action[..., Any], input_hash: str) -> list[ActionRequested]:
        if action.name not in self._by_input:
            self._by_input[action.name] = self._index(action)
        return self._by_input[action.name].get(input_hash, [])

    def _index(self, action: Action[..., Any]) -> dict[str, list[ActionRequested]]:
        """By the input that the code gave, and not the one that an approver may have made of it.

        That input is hashed as today's code reads it, since a deploy may have added a field.
        """
        index: dict[str, list[ActionRequested]] = {}
        for (name, _), calls in self._by_place.items():
            if name != action.name:
                continue
            for it in calls:
                if it.input_hash is None:
                    given = it.call.original or it.call.request
                    it.input_hash = given.input_hash
                    with suppress(Refusal):
                        it.input_hash = action.input_hash(given.packed)
                index.setdefault(it.input_hash, []).append(it.call.request)
        return index


class Earlier:
    def __init__(
        self,
        run: Run,
        same: Sequence[Run] = (),
        in_place: Sequence[Run] = (),
        others: Sequence[Run] = (),
        unsure_until: datetime | None = None,
        past: Past | None = None,
    ) -> None:
        """The runs are its `Predecessors`. `unsure_until` is when to read them again, if one has not ended."""
        self.unsure_until = unsure_until
        self.past = past or Past()  # the run's own
        own = [(it, past_of(it)) for it in same]
        theirs = [(it, past_of(it)) for it in in_place]
        of_others = [(it, past_of(it)) for it in others]
        if run.was_restarted:  # which goes back no further than the start of this life
            own.append((run, Past(steps=self.past.steps)))
        self._own = _Calls(own)
        self._in_place = _Calls(theirs)
        self._others = _Calls(of_others)
        self._all_children: dict[str, list[Child]] = {}  # by workflow
        self._by_input: dict[tuple[str, str], list[Child]] = {}
        self._by_place: dict[tuple[str, Place], list[Child]] = {}
        for _, child in _children_of(of_others):
            self._add(child, None, is_own=False)
        for place, child in _children_of(theirs):
            self._add(child, place, is_own=False)
        for place, child in _children_of(own):
            if run.history.steps.get(child.record.id) is not child.record:  # otherwise it is of this generation
                self._add(child, place, is_own=True)

    def _add(self, child: Child, place: Place | None, *, is_own: bool) -> None:
        workflow = child.address.name
        self._all_children.setdefault(workflow, []).append(child)
        if is_own:
            self._by_input.setdefault((workflow, child.input_digest), []).append(child)
        if place is not None:
            self._by_place.setdefault((workflow, place), []).append(child)

    def same_call(self, action: Action[..., Any], wanted: ActionRequested, claimed: Claimed) -> ActionRequested | None:
        found = [it for it in self._own.with_input(action, wanted.input_hash) if it.entry not in claimed]
        return min(found, key=lambda it: it.entry != wanted.entry, default=None)

    def has_used(self, entry: str) -> bool:
        return entry in self._own.entries

    def may_be_a_repeat(self, action: Action[..., Any], wanted: ActionRequested, step: str, claimed: Claimed) -> bool:
        place = self.past.place_of(step)
        at_this_step = [*self._own.at(action.name, place), *self._in_place.at(action.name, place)]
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
        at_this_step = self._by_place.get((workflow, self.past.place_of(step)), ())
        in_place = [it for it in at_this_step if it not in same and it.first_id not in claimed]
        latest = self._all_children[workflow][-limits.PREDECESSORS :]
        others = [it for it in latest if it not in same and it not in in_place]
        return Predecessors(first_id=first_id, same=_ids(same), in_place=_ids(in_place), others=_ids(others))


def _children_of(runs: Iterable[tuple[Run, Past]]) -> list[tuple[Place, Child]]:
    return [it for run, past in runs for it in past.children_with(run)]


def _ids(children: list[Child]) -> list[str]:
    return [child.address.id for child in children[-limits.PREDECESSORS :]]

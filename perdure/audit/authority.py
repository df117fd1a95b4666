"""Rules on authority that is used later, or by another: an approval that a restart keeps, and a narrowed turn's scopes.

Release 0.1 checked neither, and recorded no check. What its logs show of this is a note, and not a fault.
"""

from collections import Counter
from dataclasses import dataclass, field

from perdure.audit.rule import Broken, Check, Fields
from perdure_shared.domain.identity import OPERATE
from perdure_shared.values.json import Json


@dataclass(slots=True)
class _Granted:
    """The approvals that one run has been given, in order, and how many of them each later step came after."""

    inherited: list[Fields] = field(default_factory=list)
    grants: list[Fields | None] = field(default_factory=list)  # None, once it was asked again
    came_after: dict[str, int] = field(default_factory=dict)


_TERMS = "scope", "requester", "via", "approvers"


def _terms(grant: Fields) -> tuple[Json, ...]:
    return tuple(grant.get(name) for name in _TERMS)


class Restarts:
    def __init__(self, notes: Counter[str]) -> None:
        self._notes = notes
        self._runs: dict[str, _Granted] = {}
        self._open: dict[str, dict[str, None]] = {}  # the steps of live runs, so that a retry is not taken for a start
        self._asked: dict[str, Fields] = {}  # pending approvals
        self._last_step = ""
        self.checks: dict[str, Check] = {
            "started": self._start,
            **dict.fromkeys(("step_queued", "step_started"), self._begin_step),
            "step_reopened": self._reopen,
            **dict.fromkeys(("step_completed", "step_abandoned"), self._end_step),
            "approval_requested": self._ask,
            **dict.fromkeys(("approved", "rejected", "approval_withdrawn"), self._decide),
            "answered": self._answer,
            **dict.fromkeys(("completed", "errored", "cancelled"), self._end),
            "restarted": self._restart,
            "continued": self._continue,
            "restated": lambda key, commit, event: self._start(key, commit, event["start"]),
        }

    def _start(self, key: str, commit: Fields, event: Fields) -> None:
        if inherited := event.get("lineage", {}).get("grants"):
            self._runs[key] = _Granted(inherited)

    def _continue(self, key: str, commit: Fields, event: Fields) -> None:
        self._open.pop(key, None)
        earlier = self._runs.pop(key, _Granted())
        self._start(key, commit, event["beginning"])
        given = {_terms(it) for it in (*earlier.inherited, *earlier.grants) if it}
        kept = {_terms(it) for it in self._runs.get(key, _Granted()).inherited}
        if "signal" not in event and given - kept:
            raise Broken("a run continues without an approval that its next input may follow from")

    def _begin_step(self, key: str, commit: Fields, event: Fields) -> None:
        step = self._last_step = event["step"]
        open_steps = self._open.setdefault(key, {})
        if step not in open_steps and (run := self._runs.get(key)) is not None:
            run.came_after[step] = len(run.grants)
        open_steps[step] = None

    def _end_step(self, key: str, commit: Fields, event: Fields) -> None:
        self._open.get(key, {}).pop(event["step"], None)

    def _reopen(self, key: str, commit: Fields, event: Fields) -> None:
        step = self._last_step = event["step"]
        if (run := self._runs.get(key)) is not None:
            run.grants = [None if it and it.get("step") == step else it for it in run.grants]

    def _ask(self, key: str, commit: Fields, event: Fields) -> None:
        if "action" in event:  # that approval is for one effect, which no restart repeats
            return
        grant = {name: event.get(name) for name in _TERMS}
        self._asked[event["approval"]] = grant | {"step": self._last_step}

    def _decide(self, key: str, commit: Fields, event: Fields) -> None:
        grant = self._asked.pop(event["approval"], None)
        if grant is not None and event["type"] == "approved" and "scope" in event:
            self._runs.setdefault(key, _Granted()).grants.append(grant)

    def _answer(self, key: str, commit: Fields, event: Fields) -> None:
        if grants := event.get("grants"):
            self._runs.setdefault(key, _Granted()).grants.extend(grants)

    def _end(self, key: str, commit: Fields, event: Fields) -> None:
        self._open.pop(key, None)

    def _restart(self, key: str, commit: Fields, event: Fields) -> None:
        self._open.pop(key, None)
        if (run := self._runs.get(key)) is None:
            return
        run.grants = run.grants[: run.came_after.get(event.get("from_step", ""), 0)]
        kept = [*run.inherited, *filter(None, run.grants)]
        if kept and "v" not in event:
            self._notes["restarts by release 0.1 that used an approval again, with no check of who sent them"] += 1
        if "scopes" not in event:
            return
        sender = commit["by"]["sender"]
        principal = commit["by"]["principal"]
        for grant in kept:
            has_asked = principal in (grant["requester"], grant.get("via")) or sender == grant["requester"]
            if has_asked or (grant.get("approvers") or 1) > 1 or grant["scope"] not in event["scopes"]:
                raise Broken(f"a restart uses an approval again that {principal!r} could not have given")


class Narrowing:
    def __init__(self, notes: Counter[str]) -> None:
        self._notes = notes
        self._first: dict[str, str] = {}  # who first submitted to each conversation
        self.checks: dict[str, Check] = {"submitted": self._submit}

    def _submit(self, key: str, commit: Fields, event: Fields) -> None:
        first = self._first.setdefault(key, event["principal"])
        limit = event.get("lineage", {}).get("scopes")
        if limit is None or OPERATE in limit:
            return
        if "scope" in event:
            raise Broken(f"a turn that was narrowed to {limit} used the scope {event['scope']}")
        if first != event["principal"]:
            self._notes[
                "prompts from a narrowed turn to a conversation that another began, which release 0.1 did not check"
            ] += 1

"""The rules that every history must keep, checked on events as plain JSON, in the order of the log."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from perdure.audit import tenants
from perdure.audit.admissions import Limits
from perdure.audit.authority import Narrowing, Restarts
from perdure.audit.deciders import Deciders
from perdure.audit.rule import Broken, Check, Fields, TookEffectTwice
from perdure.audit.schedules import Schedules
from perdure.audit.signals import Signals
from perdure_shared.domain.address import Address
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.values.json import digest

_TURN_ENDS = ("completed", "aborted", "skipped", "errored")
_OPEN, _ENDED, _NOTIFIED = range(3)
_STATE_AFTER = {"submitted": _OPEN, "notified": _NOTIFIED, **dict.fromkeys(_TURN_ENDS, _ENDED)}


@dataclass(slots=True)
class _Call:
    input: str  # its digest
    approval: str | None = None
    approved: bool = False
    began: bool = False


@dataclass(slots=True)
class _Account:
    spent: int = 0  # tokens
    reserved: dict[str, Fields] = field(default_factory=dict)


class Rules:
    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self._submissions: dict[str, int] = {}
        self._ended_runs: set[str] = set()
        self._approvals: dict[str, str] = {}  # the refs of the pending ones
        self._calls: dict[str, _Call] = {}  # open ones
        self._settled: dict[str, str] = {}  # each key, with the call that it was settled for
        self._attempts: dict[str, list[str]] = {}
        self._unexplained: list[tuple[str, str, str]] = []
        self._late: dict[str, set[str]] = {}  # each key, with the calls whose results came late
        self._undone: set[str] = set()
        self._idempotent: set[str] = set()
        self._answered: set[tuple[str, str, str]] = set()  # commands that changed nothing
        self._accounts: dict[str, _Account] = {}
        self.checks: dict[str, dict[str, list[Check]]] = {"workflow": {}, "agent": {}, "ledger": {}, "schedule": {}}
        deciders = Deciders(self.notes)
        for kind in APP_KINDS:
            self._add(kind, {"approval_requested": self._request, "approval_withdrawn": self._withdraw})
            self._add(kind, dict.fromkeys(("approved", "rejected"), self._decide))
            self._add(kind, {"action_changed": self._change})
            self._add(kind, deciders.checks)
            self._add(kind, dict.fromkeys(("action_requested", "action_began", "action_ended"), self._action))
        self._add("workflow", dict.fromkeys(("completed", "errored", "cancelled", "restarted", "continued"), self._run))
        self._add("workflow", Signals().checks)
        self._add("schedule", Schedules().checks)
        self._add("workflow", Restarts(self.notes).checks)
        self._add("agent", dict.fromkeys(_STATE_AFTER, self._submission))
        self._add("agent", {"refused": self._refusal, **Narrowing(self.notes).checks})
        self._add("ledger", dict.fromkeys(("attempted", "settled", "late_result", "tombstone"), self._ledger))
        limits = Limits()
        self._add("ledger", limits.of_the_ledger)
        self._add("workflow", limits.of_owners)
        self._add("agent", limits.of_owners)
        for of_kind, checks in tenants.CHECKS.items():
            self._add(of_kind, checks)
        self._add("ledger", {"undone": self._undo, "reserved": self._reserve, "released": self._release})

    def _add(self, kind: str, checks: Mapping[str, Check]) -> None:
        for topic, check in checks.items():
            self.checks[kind].setdefault(topic, []).append(check)

    def acts_after_its_receipt(self, key: str, commit: Fields) -> bool:
        if (request_id := commit["cause"].get("request_id")) is None:
            return False
        command = key, commit["by"]["sender"], request_id
        if commit["events"][0]["type"] != "unchanged":
            return command in self._answered
        self._answered.add(command)
        return False

    def unexplained(self, absent: Container[str], pruned_calls: Container[str]) -> Iterator[str]:
        """Attempts that no run or conversation began. Only the end of the log shows whether that one was removed."""
        return (it for owner, ref, it in self._unexplained if owner not in absent and ref not in pruned_calls)

    def _run(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] in ("restarted", "continued"):
            return self._ended_runs.discard(key)
        if key in self._ended_runs:
            raise Broken("the run ends a second time")
        self._ended_runs.add(key)

    def _submission(self, key: str, commit: Fields, event: Fields) -> None:
        id, type = event["submission_id"], event["type"]
        name = f"{key} {id}"
        state = self._submissions.get(name)
        if type == "submitted" and state is not None:
            raise Broken(f"submission {id!r} is submitted again, or after it was cancelled")
        if type == "notified" and state != _ENDED:
            raise Broken(f"submission {id!r} is notified {'twice' if state == _NOTIFIED else 'before it has ended'}")
        if type in _TURN_ENDS and state != _OPEN and not (state is None and type == "aborted"):
            problem = "ends unsubmitted" if state is None else "has a second terminal event"
            raise Broken(f"submission {id!r} {problem}")
        self._submissions[name] = _STATE_AFTER[type]

    def _request(self, key: str, commit: Fields, event: Fields) -> None:
        self._approvals[event["approval"]] = event["ref"]
        if (call := self._calls.get(event["ref"])) is not None:
            call.approval, call.approved = event["approval"], False
        asked = [event["ref"], event.get("input")]
        if event.get("round", 1) > 1:
            asked.append(event["round"])
        if event["approval"] != f"{key}.{digest(*asked)}":
            raise Broken("the input of an approval does not match its id")
        if call is not None and call.input != digest(event.get("input")):
            raise Broken("an approval shows other input than its action has")

    def _withdraw(self, key: str, commit: Fields, event: Fields) -> None:
        self._approvals.pop(event["approval"], None)

    def _decide(self, key: str, commit: Fields, event: Fields) -> None:
        if (call := self._calls.get(self._approvals.pop(event["approval"], ""))) is not None:
            call.approved = event["type"] == "approved"

    def _change(self, key: str, commit: Fields, event: Fields) -> None:
        call = self._calls[event["ref"]]
        call.input = digest(event["input"])
        call.approved = False

    def _action(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] == "action_requested":
            self._calls[event["ref"]] = _Call(digest(event["input"]))
        elif event["type"] == "action_began":
            self._calls[event["ref"]].began = True
        else:
            del self._calls[event["ref"]]
            if event.get("error", {}).get("code") == "unavailable":
                self.notes["actions that release 0.1 gave up because the scopes function failed"] += 1

    def _refusal(self, key: str, commit: Fields, event: Fields) -> None:
        if event["verb"] == "report" and event["error"]["code"] == "forbidden":
            self.notes["reports that release 0.1 refused, behind which the rest of their run's still wait"] += 1

    def _reserve(self, key: str, commit: Fields, event: Fields) -> None:
        account = self._accounts.setdefault(key, _Account())
        now = datetime.fromisoformat(commit["at"])
        is_renewal = account.reserved.pop(event["ref"], {}).get("lease") == event["lease"]
        others = [it for it in account.reserved.values() if datetime.fromisoformat(it["until"]) > now]
        account.reserved[event["ref"]] = event
        tokens = event["budget"].get("tokens")
        taken = account.spent + sum(sum(it["usage"].values()) for it in others)
        if tokens is not None and taken >= tokens and not is_renewal:
            raise Broken("a model call begins though its budget is spent or reserved")

    def _release(self, key: str, commit: Fields, event: Fields) -> None:
        account = self._accounts.setdefault(key, _Account())
        account.spent += sum(event.get("usage", {}).values())
        if account.reserved.get(event["ref"], {}).get("lease") == event["lease"]:
            del account.reserved[event["ref"]]

    def _ledger(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] == "tombstone":
            self._settled.pop(key, None)
            self._attempts.pop(key, None)
            self._late.pop(key, None)
            self._undone.discard(key)
        elif event["type"] == "attempted":
            self._attempts.setdefault(key, []).append(event["owner"]["ref"])
            if event.get("idempotent"):
                self._idempotent.add(key)
            if key in self._settled:
                raise Broken("a key that is settled is attempted again")
            if commit["events"][0]["type"] != "tombstone":
                self._attempt(key, event)
        elif event["type"] == "settled":
            if key in self._settled:
                raise Broken("a key is settled twice")
            self._settled[key] = self._attempts[key][event["attempt"] - 1]
            self._check_once(key, self._settled[key])
        else:
            call = self._attempts[key][event["attempt"] - 1]
            is_news = call not in self._late.setdefault(key, set())
            self._late[key].add(call)
            if is_news:
                self._check_once(key, call)

    def _undo(self, key: str, commit: Fields, event: Fields) -> None:
        if key not in self._settled or key in self._undone:
            raise Broken("a key is undone that is not settled, or was undone before")
        self._undone.add(key)

    def _check_once(self, key: str, call: str) -> None:
        """This call has just turned out to have happened. A receiver that is idempotent has made one effect of all."""
        others = {*self._late.get(key, ()), self._settled.get(key, call)} - {call}
        if others and key not in self._idempotent:
            raise TookEffectTwice("the action took effect twice: an attempt that had been given up happened after all")

    def _attempt(self, key: str, event: Fields) -> None:
        owner = event["owner"]
        if (call := self._calls.get(owner["ref"])) is None or not call.began:
            address = Address(owner["kind"], owner["name"], owner["id"], owner.get("tenant"))
            message = f"{key}: attempt {event['attempt']} was not begun by {address}"
            self._unexplained.append((address.key, owner["ref"], message))
        elif call.approval is not None and not call.approved:
            raise Broken(f"an action is attempted without approval {call.approval}")
        elif call.input != digest(event.get("input")):
            raise Broken("an action is attempted with other input than was asked for")

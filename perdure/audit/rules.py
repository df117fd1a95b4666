"""The rules that every history must keep, checked on events as plain JSON, in the order of the log."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from perdure_shared.subjects import Address
from perdure_shared.values import Json, digest

Fields = dict[str, Json]

_TURN_ENDS = ("completed", "aborted", "skipped", "errored")
_OPEN, _ENDED, _NOTIFIED = range(3)


class Broken(Exception):
    """A rule does not hold."""


@dataclass(slots=True)
class _Call:
    input: str  # its digest
    approval: str | None = None
    approved: bool = False
    began: bool = False


class Rules:
    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self._submissions: dict[str, int] = {}
        self._ended_runs: set[str] = set()
        self._approvals: dict[str, Fields] = {}  # pending ones
        self._calls: dict[str, _Call] = {}  # open ones
        self._settled: dict[str, str] = {}  # each key, with the call that it was settled for
        self._attempts: dict[str, list[str]] = {}
        self._unexplained: list[tuple[str, str]] = []
        approvals = {"approval_requested": self._request, "approved": self._decide, "rejected": self._decide}
        approvals["approval_withdrawn"] = self._withdraw
        self.checks: dict[str, dict[str, Callable[[str, Fields, Fields], None]]] = {
            "workflow": approvals | dict.fromkeys(("completed", "errored", "cancelled", "restarted"), self._run),
            "agent": approvals
            | dict.fromkeys(("submitted", *_TURN_ENDS, "notified"), self._submission)
            | dict.fromkeys(("action_requested", "action_began", "action_ended"), self._action),
            "ledger": dict.fromkeys(("attempted", "settled", "late_result", "tombstone"), self._ledger),
        }

    def unexplained(self, absent: Container[str]) -> Iterator[str]:
        """Attempts that no conversation began. Only the end of the log shows whether that one was removed."""
        return (message for owner, message in self._unexplained if owner not in absent)

    def _run(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] == "restarted":
            return self._ended_runs.discard(key)
        if key in self._ended_runs:
            raise Broken("the run ends a second time")
        self._ended_runs.add(key)

    def _submission(self, key: str, commit: Fields, event: Fields) -> None:
        id, type = event["submission_id"], event["type"]
        state = self._submissions.get(name := f"{key} {id}")
        if type == "submitted" and state is not None:
            raise Broken(f"submission {id!r} is submitted again, or after it was cancelled")
        if type == "notified" and state != _ENDED:
            raise Broken(f"submission {id!r} is notified {'twice' if state == _NOTIFIED else 'before it has ended'}")
        if type in _TURN_ENDS and state != _OPEN and not (state is None and type == "aborted"):
            raise Broken(
                f"submission {id!r} " + ("ends unsubmitted" if state is None else "has a second terminal event")
            )
        self._submissions[name] = _OPEN if type == "submitted" else _NOTIFIED if type == "notified" else _ENDED

    def _request(self, key: str, commit: Fields, event: Fields) -> None:
        self._approvals[event["approval"]] = {name: event.get(name) for name in ("ref", "scope", "requester", "via")}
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
        request, by = self._approvals.pop(event["approval"], None), event["by"]
        if request is None:
            raise Broken("an approval that is not pending is decided")
        if by != commit["by"]["principal"]:
            raise Broken(f"a decision names {by!r}, but was sent by {commit['by']['principal']!r}")
        if "scope" not in event:
            self.notes["decisions made in an app without scopes, where anyone may decide"] += 1
        elif event["scope"] != request["scope"]:
            raise Broken(f"{by!r} decided without the scope {request['scope']}")
        elif by in (request["requester"], request["via"]) or commit["by"]["sender"] == request["requester"]:
            raise Broken(f"{by!r} decided their own request")
        if (call := self._calls.get(request["ref"])) is not None:
            call.approved = event["type"] == "approved"

    def _action(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] == "action_requested":
            self._calls[event["ref"]] = _Call(digest(event["input"]))
        elif event["type"] == "action_began":
            self._calls[event["ref"]].began = True
        else:
            del self._calls[event["ref"]]

    def _ledger(self, key: str, commit: Fields, event: Fields) -> None:
        if event["type"] == "tombstone":
            self._settled.pop(key, None)
            self._attempts.pop(key, None)
        elif event["type"] == "attempted":
            self._attempts.setdefault(key, []).append(event["owner"]["ref"])
            if key in self._settled:
                raise Broken("a key that is settled is attempted again")
            if commit["events"][0]["type"] != "tombstone":
                self._attempt(key, event)
        elif event["type"] == "settled":
            if key in self._settled:
                raise Broken("a key is settled twice")
            self._settled[key] = self._attempts[key][event["attempt"] - 1]
        elif self._settled.get(key) not in (None, self._attempts[key][event["attempt"] - 1]):
            self.notes[f"results of {key} that came after another call had settled it, so it took effect twice"] += 1

    def _attempt(self, key: str, event: Fields) -> None:
        owner = event["owner"]
        if (call := self._calls.get(owner["ref"])) is None or not call.began:
            address = Address(owner["kind"], owner["name"], owner["id"])
            self._unexplained.append((address.key, f"{key}: attempt {event['attempt']} was not begun by {address}"))
        elif call.approval is not None and not call.approved:
            raise Broken(f"an action is attempted without approval {call.approval}")
        elif call.input != digest(event.get("input")):
            raise Broken("an action is attempted with other input than was asked for")

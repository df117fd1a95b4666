"""Who said yes, who changed what, and who answered: enough people, the right ones, and each of them once."""

from collections import Counter
from dataclasses import dataclass, field

from perdure.audit.rule import Broken, Check, Fields
from perdure_shared.domain.identity import OPERATE
from perdure_shared.values.json import digest


@dataclass(slots=True)
class _Request:
    terms: Fields
    fields: dict[str, str]  # a digest of each, if any may change
    yeses: list[tuple[str, str]] = field(default_factory=list)  # the principal and the sender of each


class Deciders:
    def __init__(self, notes: Counter[str]) -> None:
        self._notes = notes
        self._pending: dict[str, _Request] = {}
        self._just_withdrawn: _Request | None = None
        self._questions: dict[str, str] = {}  # the open ones, and of whom they are asked
        self.checks: dict[str, Check] = {
            "approval_requested": self._request,
            "approval_withdrawn": self._withdraw,
            **dict.fromkeys(("endorsed", "approved", "rejected"), self._decide),
            "action_changed": self._change,
            "question_asked": self._ask,
            **dict.fromkeys(("question_answered", "question_withdrawn"), self._answer),
        }

    def _request(self, key: str, commit: Fields, event: Fields) -> None:
        names = "ref", "scope", "requester", "via", "approvers", "may_change", "confirm"
        fields = _digests(event["input"]) if "may_change" in event else {}
        self._pending[event["approval"]] = _Request({name: event.get(name) for name in names}, fields)
        earlier = self._just_withdrawn
        is_changed = any(it["type"] == "action_changed" for it in commit["events"])
        if is_changed and earlier is not None and event.get("approvers", 1) < (earlier.terms["approvers"] or 1):
            raise Broken("a change makes fewer approvers enough")

    def _withdraw(self, key: str, commit: Fields, event: Fields) -> None:
        self._just_withdrawn = self._pending.pop(event["approval"], None)

    def _decide(self, key: str, commit: Fields, event: Fields) -> None:
        if (request := self._pending.get(event["approval"])) is None:
            raise Broken("an approval that is not pending is decided")
        if event["type"] != "endorsed":
            del self._pending[event["approval"]]
        self._check_may_decide(request.terms, commit, event)
        if event["type"] == "rejected":
            return
        by, sender = event["by"], commit["by"]["sender"]
        if any(by in earlier or sender == earlier[0] for earlier in request.yeses):
            raise Broken(f"{by!r} approves twice")
        request.yeses.append((by, sender))
        if event["type"] == "approved" and len(request.yeses) < (needed := request.terms["approvers"] or 1):
            raise Broken(f"it is approved by {len(request.yeses)} of the {needed} people that it needs")

    def _check_may_decide(self, terms: Fields, commit: Fields, event: Fields) -> None:
        by = event["by"]
        if by != commit["by"]["principal"]:
            raise Broken(f"a decision names {by!r}, but was sent by {commit['by']['principal']!r}")
        if terms["confirm"]:
            if by != terms["requester"]:
                raise Broken(f"{by!r} decided what only {terms['requester']!r} could confirm")
            return
        if "scope" not in event:
            self._notes["decisions made in an app without scopes, where anyone may decide"] += 1
        elif event["scope"] != terms["scope"]:
            raise Broken(f"{by!r} decided without the scope {terms['scope']}")
        if _is_their_own(terms, commit) and ("scope" in event or terms["approvers"]):
            raise Broken(f"{by!r} decided their own request")

    def _change(self, key: str, commit: Fields, event: Fields) -> None:
        request = self._just_withdrawn
        if (
            request is None
            or request.terms["ref"] != event["ref"]
            or commit["events"][0]["type"] != "approval_withdrawn"
        ):
            raise Broken("a call is changed that was not waiting for approval")
        if event["by"] != commit["by"]["principal"] or _is_their_own(request.terms, commit):
            raise Broken("a call is changed by whoever asked for it, or in another's name")
        changed = {name for name, it in _digests(event["input"]).items() if request.fields.get(name, it) != it}
        changed.update(event["fields"])  # a deploy may have added others
        if others := changed - set(request.terms["may_change"] or ()):
            raise Broken(f"{event['by']!r} changed {min(others)!r}, which no approver may")

    def _ask(self, key: str, commit: Fields, event: Fields) -> None:
        self._questions[event["question"]] = event["asked_of"]

    def _answer(self, key: str, commit: Fields, event: Fields) -> None:
        if (asked_of := self._questions.pop(event["question"], None)) is None:
            raise Broken("a question that is not open is answered or withdrawn")
        if event["type"] == "question_withdrawn":
            return
        if event["by"] != commit["by"]["principal"]:
            raise Broken(f"an answer names {event['by']!r}, but was sent by {commit['by']['principal']!r}")
        if event["by"] != asked_of and event.get("scope") != OPERATE:
            self._notes["answers to another's question in an app without scopes, where anyone may answer"] += 1


def _digests(input: Fields) -> dict[str, str]:
    return {name: digest(value) for name, value in input.items()}


def _is_their_own(terms: Fields, commit: Fields) -> bool:
    by = commit["by"]
    return by["principal"] in (terms["requester"], terms["via"]) or by["sender"] == terms["requester"]

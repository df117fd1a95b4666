"""A turn as it was recorded, and how a second run of it differs."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from perdure_agent.conversation.items import blocks_of
from perdure_agent.conversation.turn import Submission, ToolUse
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure
from perdure_shared.events.actions import ActionChanged
from perdure_shared.events.conversations import Compacted
from perdure_shared.events.event import Event
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.replies import text_of

_NOT_RECORDED = Failure(code="not_recorded", message="this call was not run, and its result is not known")


@dataclass(frozen=True)
class Difference:
    """Of a call or an action, `then` is None if it is new, and `now` is None if it is no longer made."""

    kind: Literal["call", "action", "answer"]
    name: str | None
    then: Json
    now: Json


@dataclass(frozen=True)
class Comparison:
    agent: str
    conversation: str
    tenant: str | None
    submission_id: str
    text: str
    differences: list[Difference]
    usage: usage.Usage


def _calls_in(submission: Submission) -> list[ToolUse]:
    steps = submission.turn.steps if submission.turn else ()
    return [call for step in steps for call in step.calls if call.name != OUTPUT_TOOL]


def _identity(call: ToolUse) -> str:
    return digest(call.name, call.input)


class RecordedTurn:
    def __init__(self, submission: Submission, also: Sequence[Event]) -> None:
        """`also` are its first summaries and its approvers' edits, which the submission does not keep."""
        self.submission = submission
        self.summaries = [it for it in also if isinstance(it, Compacted)]
        self._edits = [it for it in also if isinstance(it, ActionChanged)]
        self.calls = _calls_in(submission)
        self._unused = list(self.calls)

    def outcome_of(self, call: ToolUse) -> tuple[Json, Failure | None, list[ActionChanged]]:
        """A question or a sub-agent's task is seldom worded the same twice, so there the name is enough."""
        same = [it for it in (*self._unused, *reversed(self.calls)) if _identity(it) == _identity(call)]
        reworded = [it for it in self._unused if it.name == call.name and (it.question or it.asked)]
        if (found := next(iter(same + reworded), None)) is None or found.result is None:
            return None, _NOT_RECORDED, []
        self._unused = [it for it in self._unused if it is not found]
        return found.result.output, found.result.error, [it for it in self._edits if it.ref == found.ref]


def compare(address: Address, recorded: RecordedTurn, now: Submission, actions: Container[str]) -> Comparison:
    """The order of calls does not count."""
    were_actions = {it.name for it in recorded.calls if it.action}
    dropped = _beyond(recorded.calls, _calls_in(now))
    added = _beyond(_calls_in(now), recorded.calls)
    differences = []
    for name in dict.fromkeys(it.name for it in (*dropped, *added)):
        inputs = ([it.input for it in calls if it.name == name] for calls in (dropped, added))
        kind: Literal["call", "action"] = "action" if name in actions or name in were_actions else "call"
        differences += [Difference(kind, name, old, new) for old, new in zip_longest(*inputs)]
    if (old_answer := _answer(recorded.submission)) != (new_answer := _answer(now)):
        differences.append(Difference("answer", None, old_answer, new_answer))
    assert now.submitted is not None
    text = text_of(blocks_of(now.submitted.messages[-1]))
    return Comparison(address.name, address.id, address.tenant, now.id, text, differences, usage.total(now.spend))


def _beyond(calls: list[ToolUse], others: list[ToolUse]) -> list[ToolUse]:
    left = Counter(map(_identity, others))
    beyond = []
    for call in calls:
        left[_identity(call)] -= 1
        if left[_identity(call)] < 0:
            beyond.append(call)
    return beyond


def _answer(submission: Submission) -> Json:
    assert submission.end is not None
    error = submission.end.error
    return submission.end.output if error is None else {"error": {"code": error.code, "message": error.message}}

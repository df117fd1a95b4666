"""The questions that a conversation's model asks, and what an answer comes to. No I/O."""

from typing import NamedTuple

from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import ToolUse
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.errors import Refusal
from perdure_shared.events import conversations as events
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import Answer


class CheckedAnswer(NamedTuple):
    command: Answer
    value: Json  # as the question's type makes it
    problem: Refusal | None = None


def call_of(conversation: Conversation, question: str) -> ToolUse | None:
    """A question's id ends in the ref of its tool call."""
    ref = "_" + question.rpartition(".")[2]
    submission = conversation.agenda.maker_of(ref)
    call = None if submission is None else submission.call_by_ref(ref)
    return call if call is not None and call.question is not None and call.question.question == question else None


def answer(conversation: Conversation, checked: CheckedAnswer, caller: Caller) -> Verdict:
    command = checked.command
    if (call := call_of(conversation, command.question)) is None or (asked := call.question) is None:
        raise Refusal("not_found", f"{conversation.address} has no such question")
    caller.check_access(asked.asked_of, OPERATE, "this question")
    closed = call.question_closed
    fingerprint = digest(command.answer)
    if isinstance(closed, events.QuestionAnswered):
        if closed.digest == fingerprint:
            return Verdict([], {"question": asked.question, "duplicate": True})
        raise Refusal("conflict", f"it was already answered by {closed.by}")
    if isinstance(closed, events.QuestionWithdrawn):
        raise Refusal("conflict", f"it was withdrawn: {closed.reason}")
    if asked.expires_at is not None and caller.sent_at > asked.expires_at:
        raise Refusal("conflict", f"it expired at {asked.expires_at.isoformat()}")
    if checked.problem is not None:
        raise checked.problem
    answered = events.QuestionAnswered(
        submission_id=asked.submission_id,
        ref=asked.ref,
        question=asked.question,
        answer=checked.value,
        digest=fingerprint,
        by=caller.principal,
        scope=OPERATE if caller.principal != asked.asked_of and caller.scopes is not None else None,
    )
    return Verdict([answered], {"question": asked.question, "duplicate": False}, wakes=True)

"""What follows a step of a turn: its end, a word to the model, or simply the next model call. No I/O."""

from datetime import datetime, timedelta
from typing import NamedTuple

from perdure_agent.conversation.agenda import Agenda
from perdure_agent.conversation.turn import Submission, ToolUse, Turn
from perdure_agent.models import output
from perdure_agent.models.model import ModelError
from perdure_agent.models.tool_schemas import Schema
from perdure_agent.turns import answers
from perdure_agent.turns.answers import Checked, Reading
from perdure_shared import limits
from perdure_shared.errors import OWN_PROMPT_CODES, Failure
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json, dumps

_FATAL_STOPS = {
    "max_tokens": "the reply was cut off at max_tokens; raise that limit",
    "refusal": "the model refused to answer",
}


class FailedCall(NamedTuple):
    error: ModelError
    pause: float | None  # before it is tried again, if it is
    sent: str | None
    withheld: events.Withheld | None  # what to try without, if nothing else is left


class TooMuchToSummarize(ModelError):
    """A smaller part is tried next."""


def after_step(agenda: Agenda, submission: Submission, stop: str | None, checked: Checked | None) -> list[Event]:
    """`stop` names the stop condition that matched, if any did. Only a turn with a schema has its answers `checked`."""
    turn = submission.begun_turn
    step, schema = turn.steps[-1], submission.schema
    steps_left = len(turn.steps) < turn.settings.max_steps

    def complete(answer: Json, reason: str) -> list[Event]:
        return agenda.end(submission, events.Completed, output=answer, stop_reason=turn.stopping or reason)

    def fail(code: str, message: str) -> list[Event]:
        return agenda.end(submission, events.Errored, Failure(code=code, message=message))

    if not step.is_kept:
        return _after_spoilt_reply(agenda, submission, turn)
    goes_on = answers.goes_on(step.stop_reason, has_calls=bool(step.calls))
    if schema is None:
        if not goes_on:
            return complete(step.text, step.stop_reason)
        if stop or not steps_left:
            return complete(step.text, stop or "max_steps")
        return []

    assert checked is not None
    if (reading := _last_answer(turn, schema, checked)) is not None:
        answer, problem = reading
        if problem is None:
            return complete(answer, "end_turn")
        corrections = turn.corrections - bool(goes_on)  # a failed call of the output tool is already counted
        if corrections >= limits.CORRECTIONS or turn.stopping or not steps_left:
            return fail("invalid_output", f"the answer does not fit the schema: {problem}")
        if goes_on:
            return []
        text = f"That answer is not valid: {problem}\n\n{_how(turn, schema)}"
        return [events.Nudged(submission_id=submission.id, text=text)]
    if turn.stopping or not steps_left:
        return fail(
            "no_answer" if turn.stopping else "max_steps",
            f"the turn stopped ({turn.stopping or stop or 'max_steps'}) before the model gave its answer",
        )
    if stop is not None:
        text = f"Call no further tools, and give your final answer now. {_how(turn, schema)}"
        return [events.Nudged(submission_id=submission.id, text=text, stop_reason=stop)]
    return []


def _last_answer(turn: Turn, schema: Schema, checked: Checked) -> Reading | None:
    """The valid answer in the last step, or else one that is wrong, if it has any."""
    wrong = None
    for call in turn.steps[-1].calls:
        if call.name == OUTPUT_TOOL and call.result is not None:
            if call.result.error is None:
                return Reading(output.from_tool_input(call.input, schema), None)
            wrong = Reading(None, call.result.error.message)
    return checked.in_text or wrong


def _how(turn: Turn, schema: Schema) -> str:
    """Spells out the schema, for an endpoint that ignores structured output and so never showed it to the model."""
    way = f"Call {OUTPUT_TOOL} with" if turn.output_mode == "tool" else "Reply with nothing but"
    return f"{way} JSON that fits this JSON Schema:\n{dumps(schema).decode()}"


def output_call_result(submission: Submission, call: ToolUse, problem: str | None) -> events.ToolReturned:
    error = None if problem is None else Failure(code="invalid_output", message=problem)
    return events.ToolReturned(
        submission_id=submission.id, call_id=call.id, output=None if error else "Accepted.", error=error
    )


def _after_spoilt_reply(agenda: Agenda, submission: Submission, turn: Turn) -> list[Event]:
    reason = turn.steps[-1].stop_reason
    steps_left = len(turn.steps) < turn.settings.max_steps
    if reason == "model_context_window_exceeded":
        error = Failure(code="context_overflow", message="the reply ran past the model's context window")
        if steps_left and not turn.compacted_by_force:
            return [events.ModelFailed(submission_id=submission.id, model=turn.model, error=error)]
    elif reason == "schema_enforcement_failed":
        error = Failure(code="invalid_output", message="the provider could not make the answer fit the schema")
        if steps_left and turn.output_mode == "native":
            return [events.Adjusted(submission_id=submission.id, output_mode="tool")]
    elif reason in _FATAL_STOPS:
        error = Failure(code=reason, message=_FATAL_STOPS[reason])
    else:
        error = Failure(code="provider_error", message=f"the model stopped for an unknown reason: {reason!r:.80}")
    # What the model refused would be refused again in every later turn.
    withdrawn = reason == "refusal"
    return agenda.end(submission, events.Errored, error, withdrawn=withdrawn or None)


def after_failure(
    submission: Submission, failed_call: FailedCall, now: datetime, fallback: events.Adjusted | None
) -> tuple[list[Event], Failure | None]:
    """The events that record a failed model call, and the error that ends the turn, if it does."""
    turn = submission.begun_turn
    error, pause, sent, withheld = failed_call
    failure = Failure.of(error).model_copy(update={"traceback": None})
    if failure.code not in OWN_PROMPT_CODES:  # otherwise its type shows that the code is the provider's
        failure = failure.model_copy(update={"type": None})
    retry_at = None
    if error.transient and pause is not None:
        retry_at = now + timedelta(seconds=max(pause, error.retry_after or 0))
    failed = events.ModelFailed(
        submission_id=submission.id, model=turn.model, error=failure, usage=error.usage, retry_at=retry_at, sent=sent
    )
    if retry_at is not None:
        return [failed], None
    if error.transient and fallback is not None:
        return [failed, fallback], None
    if error.code == "output_unsupported" and turn.output_mode == "native":
        return [failed, events.Adjusted(submission_id=submission.id, output_mode="tool")], None
    is_first_overflow = error.code == "context_overflow" and not (turn.compacted_by_force or turn.must_compact)
    if is_first_overflow or isinstance(error, TooMuchToSummarize):
        return [failed], None
    return ([failed], failure) if withheld is None else ([failed, withheld], None)

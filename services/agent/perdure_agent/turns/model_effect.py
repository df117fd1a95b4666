"""One call of a turn's model: for its next reply, or for a summary of a history that has grown too long."""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from perdure_agent import hooks
from perdure_agent.conversation import compaction
from perdure_agent.conversation.turn import KEPT_REPLIES, MAY_BE_OF_THE_HISTORY
from perdure_agent.conversation.withholding import Suspects
from perdure_agent.models.blocks import Block, is_blank, is_server_call, is_server_result
from perdure_agent.models.failures import Rejected, is_of_the_settings
from perdure_agent.models.model import (
    Emitted,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    as_sent,
    digest_sent,
    safe_for,
)
from perdure_agent.models.providers import api_of
from perdure_agent.turns import spans
from perdure_agent.turns.accounts import Draw, Exhausted
from perdure_agent.turns.context import TurnContext
from perdure_agent.turns.follow_up import FailedCall, TooMuchToSummarize
from perdure_agent.turns.hook_effects import TurnEffect, TurnFailed, TurnJob, ask_hook, config_of
from perdure_agent.turns.work import TurnWork
from perdure_shared import limits
from perdure_shared.admission.work import Place
from perdure_shared.aio.allowance import Allowance
from perdure_shared.domain.usage import Spend, Usage
from perdure_shared.errors import Failure, Refusal, Unreadable
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.events.limiters import HeldBack
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.values.json import digest, dumps, to_json
from perdure_shared.wire.replies import text_of

_BUDGET_PAUSE = 5
_LONGEST_BUDGET_PAUSE = 30
_LONGEST_HOLD = 3_600


class CheckAnswers(TurnEffect):
    """Those in a reply that an earlier holder recorded."""

    async def run(self, job: TurnJob, context: TurnContext) -> None:
        submission = context.submission
        step = submission.begun_turn.steps[-1]
        await job.work.answers.check(job.work.schemas, submission, step.number, step.content, step.stop_reason)


@dataclass
class CallModel(TurnEffect):
    follows_a_hook: bool = False  # which a successor would run again
    place: Place | None = None
    cost: Spend = field(default_factory=dict)  # so far
    _draw: Draw | None = None
    _sent: str | None = None

    @property
    def may_start_at_shutdown(self) -> bool:
        return self.follows_a_hook

    def leftovers(self, work: TurnWork) -> list[Event]:
        """A call that was cancelled is paid for all the same."""
        return [work.aggregate.submissions[self.submission_id].spent(self.cost)] if self.cost else []

    async def run(self, job: TurnJob, context: TurnContext) -> Event | FailedCall | TurnFailed:
        submission = context.submission
        model = await self._model(job, context)
        turn = submission.begun_turn
        if api_of(model) != turn.api:
            return job.work.connected.change_to(model, submission, redeployed=True)
        try:
            if not await self._reserve(job, context):
                pause = _BUDGET_PAUSE * (1 + submission.postponements)
                return self.postponed(job, "budget", timedelta(seconds=min(pause, _LONGEST_BUDGET_PAUSE)))
            if compaction.is_due(job.work.aggregate.transcript, turn):
                return await self._summarize(job, context, model)
            return await self._get_reply(job, context, model)
        except Exhausted as exhausted:
            await context.stream.flush()
            return TurnFailed(exhausted.failure)
        except ModelError as error:
            connected = job.work.connected
            wait = connected.agent.retry.pause_after(turn.failures + 1, error, job.work.world.entropy)
            if wait is not None or connected.fallback is None or turn.fell_back:  # or it would hold up the fallback
                await self._hold_back(job, error)
            await self._release(error.usage)
            await context.stream.flush()
            return FailedCall(error, wait, self._sent, self._to_withhold(job, error))
        finally:
            if self._draw is not None:
                self._draw.release(self.cost.get(turn.model))

    async def _hold_back(self, job: TurnJob, error: ModelError) -> None:
        """Before its place is given back, or the next in line would be turned away too."""
        if self.place is not None and error.retry_after:
            until = job.work.world.clock.now() + timedelta(seconds=min(error.retry_after, _LONGEST_HOLD))
            await job.work.limiters.tell(self.place.ticket.limit, lambda _: [HeldBack(until=until)])

    def _to_withhold(self, job: TurnJob, error: ModelError) -> events.Withheld | None:
        if error.code not in MAY_BE_OF_THE_HISTORY or is_of_the_settings(error):
            return None
        suspects = Suspects(job.work.aggregate.transcript, self.submission_id)
        if error.code == "invalid_request":
            return suspects.after_rejection(error.places if isinstance(error, Rejected) else ())
        return suspects.after_overflow() if error.code == "context_overflow" else suspects.after_breakdown()

    async def _model(self, job: TurnJob, context: TurnContext) -> Model:
        """By its role, not its name: after a deploy, that name may belong to another provider."""
        connected = job.work.connected
        turn = context.submission.begun_turn
        if turn.fell_back:
            return connected.fallback or connected.model
        if not turn.started.hook_model:
            return connected.model
        chosen = (await config_of(job, context)).model
        return connected.model_for(turn.model if chosen is None or isinstance(chosen, str) else chosen)

    async def _reserve(self, job: TurnJob, context: TurnContext) -> bool:
        """The most that the call can cost, on each budget that this turn shares with others."""
        work, submission = job.work, context.submission
        if not submission.lineage.allowances:
            return True
        turn = submission.begun_turn
        ref = digest(work.aggregate.address.key, submission.id)
        by = work.by(submission.principal)
        self._draw = Draw(work.accounts, work.lease, by, ref, turn.model, has_a_place=self.place is not None)
        preamble = len(turn.settings.instructions) + len(dumps([turn.settings.tools, submission.schema]))
        given = work.aggregate.transcript.estimated_tokens() + preamble // 3
        most = Usage(input_tokens=given, output_tokens=turn.settings.max_tokens)
        return await self._draw.reserve(submission.lineage.allowances, most)

    async def _release(self, cost: Usage | None) -> None:
        """Before the reply is recorded, since after a crash in between nobody would come back to it."""
        if self._draw is not None and (releasing := self._draw.release(cost)) is not None:
            await asyncio.shield(releasing)

    async def _get_reply(self, job: TurnJob, context: TurnContext, model: Model) -> events.Replied:
        submission, stream = context.submission, context.stream
        turn = submission.begun_turn
        number = len(turn.steps) + 1
        if "before_step" in job.work.connected.agent.hooks:
            await ask_hook(job, "before_step", lambda: hooks.ModelStep(number, context.info))
            await job.record(lambda: job.work.aggregate.admit_notices(context.submission))
        if turn.may_have_streamed:
            stream.write("discard", step=number)
        reply = await self._ask(job, context, model, job.work.aggregate.request(submission))
        if reply.stop_reason not in KEPT_REPLIES:
            stream.write("discard", step=number)
        else:  # now, so that the turn can end in the commit of its reply
            await job.work.answers.check(job.work.schemas, submission, number, reply.content, reply.stop_reason)
        await (stream.flush_text() if reply.stop_reason == "tool_use" else stream.flush())
        recorded = {"model": turn.model, "sent": self._sent, "verbatim": any(map(is_blank, reply.content)) or None}
        return events.Replied(submission_id=submission.id, **recorded, **vars(reply))

    async def _summarize(self, job: TurnJob, context: TurnContext, model: Model) -> events.Compacted:
        transcript = job.work.aggregate.transcript
        turn = context.submission.begun_turn
        if (upto := compaction.cut(transcript, turn)) is None:
            raise ModelError("the input alone is larger than the model's context window", code="context_overflow")
        request, end = compaction.next_round(transcript, turn, upto)
        try:
            reply = await self._ask(job, context, model, request)
        except ModelError as error:
            if error.code == "context_overflow" and turn.halvings < compaction.HALVINGS:
                raise TooMuchToSummarize(error.message, code=error.code, usage=error.usage) from None
            if error.code != "invalid_request":
                raise
            reply = ModelReply([], error.message, error.usage or Usage())  # the turn's own request may still be taken
        # Half a summary would replace the whole history for good.
        summary = text_of(reply.content).strip() if reply.stop_reason == "end_turn" else ""
        if not summary and turn.must_compact:
            message = f"the history is too long, and the model would not summarize it ({reply.stop_reason})"
            is_cut_off = reply.stop_reason in ("max_tokens", "model_context_window_exceeded")
            kind = TooMuchToSummarize if is_cut_off and turn.halvings < compaction.HALVINGS else ModelError
            raise kind(message, code="context_overflow", usage=reply.usage)
        return events.Compacted(
            submission_id=self.submission_id,
            summary=summary or None,
            upto=end,
            partial=(bool(summary) and end < upto) or None,
            forced=turn.must_compact,
            model=turn.model,
            usage=reply.usage,
            sent=self._sent,
        )

    async def _ask(self, job: TurnJob, context: TurnContext, model: Model, request: ModelRequest) -> ModelReply:
        def emit(kind: Emitted, value: Any) -> None:
            if kind == "usage":
                self.cost = {request.model: value}
            elif kind == "server_tool":
                context.announce_server_tool(request.step + 1, value)
            elif request.purpose == "turn":
                context.stream.write_text(kind, request.step + 1, value)

        await job.confirm()
        try:
            self._sent = digest_sent(as_sent(model, request))
            with spans.chat(model, request) as span, Allowance(limits.UNATTENDED_SECONDS), job.work.using(self.place):
                reply = await model.reply(safe_for(model, request), emit)
                spans.describe_reply(span, request, reply)
            self.cost = {request.model: reply.usage}
            await self._release(reply.usage)
            content = to_json(reply.content, "the model's reply")
            is_well_formed = _has_well_formed_calls(content)
            text_of(content)  # raises if a text block is malformed
        except (ModelError, Refusal, Unreadable):
            raise
        except Exception as error:
            failure = Failure.of(error)
            log_failure(f"the model {request.model!r}", failure)
            raise ModelError(str(failure), code="provider_error") from error
        if not is_well_formed:
            message = "the reply has a malformed tool call"
            raise ModelError(message, code="provider_error", transient=True, usage=reply.usage)
        return replace(reply, content=content)


def _has_well_formed_calls(content: list[Block]) -> bool:
    if not all(isinstance(block["type"], str) for block in content):
        return False
    calls = [block for block in content if block["type"] == "tool_use" or is_server_call(block)]
    if not all(isinstance(block.get("tool_use_id"), str) for block in content if is_server_result(block)):
        return False
    for field_name, kind in (("id", str), ("name", str), ("input", dict)):
        if not all(isinstance(call.get(field_name), kind) for call in calls):
            return False
    return len({call["id"] for call in calls}) == len(calls)

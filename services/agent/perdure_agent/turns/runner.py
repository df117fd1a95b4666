"""Runs one turn: model, tools, model. Each reply and result is committed, so a turn resumes where it died."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

from perdure_agent import hooks
from perdure_agent.conversation import compaction
from perdure_agent.conversation.turn import KEPT_REPLIES, Turn
from perdure_agent.models.model import Model, ModelError, ModelReply, ModelRequest, as_sent, digest_sent, safe_for
from perdure_agent.turns import follow_up, spans
from perdure_agent.turns.accounts import Accounts, Draw, Exhausted
from perdure_agent.turns.calls import run_calls
from perdure_agent.turns.context import HookFailed, TurnContext, TurnOver, run_user_code
from perdure_shared.domain.identity import scope_set
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure, Refusal, ScopesUnavailable, Unreadable
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store.commits import by
from perdure_shared.values.json import digest, dumps, to_json
from perdure_shared.wire.replies import text_of

_LONGEST_PAUSE = 3_600
_BUDGET_PAUSE = 5
_LONGEST_BUDGET_PAUSE = 30


class TurnRunner:
    def __init__(self, scope: TurnContext, accounts: Accounts, *, is_new: bool) -> None:
        self._scope = scope
        self._accounts = accounts
        self._draw: Draw | None = None
        self._submission = scope.submission
        self._conversation = scope.conversation
        self._sent: str | None = None
        self._config: hooks.TurnConfig | None = None
        self._maybe_streamed = not is_new  # part of the next reply, by an earlier attempt

    async def run(self) -> None:
        """Returns when the turn has ended or waits, or when the service is shutting down."""
        self._scope.enter()
        with spans.turn(self._conversation.address, self._submission) as span:
            await self._run()
            if (end := self._submission.end) is not None and end.error is not None:
                span.fail(end.error.code)

    async def _run(self) -> None:
        scope = self._scope
        try:
            try:
                await self._drive()
            except HookFailed as failed:
                await self._fail(failed.failure, withdrawn=True)
            except Unreadable:
                raise
            except Refusal as refusal:
                await self._fail(Failure(code=refusal.code, message=refusal.message))
        except TurnOver:
            pass
        finally:
            scope.stream.close()

    async def _drive(self) -> None:
        scope, submission = self._scope, self._submission
        if submission.id in self._conversation.parked:
            await scope.commit(lambda: [events.TurnResumed(submission_id=submission.id)])
        turn = submission.turn or await self._start()
        scope.stream.write("status", status="running")
        while not scope.lease.closing and self._conversation.next_up(scope.lease.now()) is submission:
            if turn.open_calls:
                await run_calls(scope, turn)
            elif turn.needs_reply or not await self._follow_up(turn):
                await self._call_model(turn)
        if submission.status(scope.lease.now()) == "waiting":
            scope.stream.write("status", status="waiting")
        await scope.stream.flush()

    async def _start(self) -> Turn:
        scope, submission = self._scope, self._submission
        scopes = await self._authorize()
        config = await self._configure()
        await scope.commit(lambda: scope.connected.start_turn(submission, self._conversation.settings, config, scopes))
        assert submission.turn is not None
        return submission.turn

    async def _authorize(self) -> list[str] | None:
        """The most that the turn may use. A hook that breaks refuses it."""
        scope, submission, limit = self._scope, self._submission, self._scope.scope_limit
        if "authorize_turn" not in scope.agent.hooks:
            return limit
        try:
            held, reason = await scope.scopes(), "authorize_turn refused the turn"
        except ScopesUnavailable:
            await self._postpone("scopes", min(2 ** min(submission.postponements, 20), _LONGEST_PAUSE))
            raise TurnOver from None
        try:
            verdict = await scope.ask_hook("authorize_turn", lambda: replace(scope.info, scopes=held))
            if verdict is None or verdict is True:
                return limit
            if verdict is not False:
                narrowed = scope_set(verdict, "authorize_turn")
                return sorted(narrowed if limit is None else narrowed & frozenset(limit))
        except (HookFailed, Refusal, TypeError) as error:
            reason = Failure.of(error).message
        ending = submission.ended(events.Errored, Failure(code="forbidden", message=reason))
        await scope.commit(lambda: [events.Denied(submission_id=submission.id), ending])
        raise TurnOver

    async def _configure(self) -> hooks.TurnConfig:
        """On resume `before_turn` runs again only for what the log cannot keep: functions, and a model object."""
        turn = self._submission.turn
        if self._config is None and (turn is None or turn.started.hook_code):
            self._config = await self._scope.ask_hook("before_turn", lambda: self._scope.info)
            if not isinstance(self._config, hooks.TurnConfig | None):
                raise HookFailed("before_turn", TypeError("return a TurnConfig, or None"))
        self._config = self._config or hooks.TurnConfig()
        return self._config

    async def _follow_up(self, turn: Turn) -> bool:
        scope = self._scope
        await scope.tell_hook("after_step", lambda: hooks.step_info(turn.steps[-1], scope.info))
        stop = await self._stop_reason(turn) if turn.steps[-1].calls else None
        return await self._conclude(lambda: follow_up.after_step(self._conversation, self._submission, stop))

    async def _stop_reason(self, turn: Turn) -> str | None:
        scope = self._scope
        given = [*scope.agent.stop_when, *hooks.conditions((await self._configure()).stop_when)]
        functions = [condition for condition in given if not isinstance(condition, hooks.NamedCondition)]
        if not (functions or turn.settings.stop_when):
            return None
        info = scope.info
        steps = [hooks.step_info(step, info) for step in turn.steps]
        if any(hooks.NamedCondition(name, argument)(steps) for name, argument in turn.settings.stop_when):
            return "stop_condition"
        for condition in functions:
            if await run_user_code(scope.lease, "stop_when", condition, steps):
                return "stop_condition"
        return None

    async def _conclude(self, decide: Callable[[], list[Event]]) -> bool:
        """If this ends the conversation's last work, it goes idle in the same commit."""
        conversation, submission = self._conversation, self._submission
        if not (decided := decide()):
            return False
        version = conversation.commits

        def with_rest() -> list[Event]:
            final = decided if conversation.commits == version else decide()
            ends_turn = isinstance(final[-1], events.SubmissionEnded) and submission is conversation.active
            return [*final, *conversation.rest(None)] if ends_turn and conversation.is_done_after(submission) else final

        await self._scope.stream.flush()
        await self._scope.commit(with_rest)
        return True

    async def _fail(self, error: Failure, *, withdrawn: bool = False) -> None:
        turn = self._submission.turn
        more = {"withdrawn": (withdrawn and turn is not None and not turn.steps) or None}
        await self._conclude(lambda: self._conversation.end(self._submission, events.Errored, error, **more))

    async def _call_model(self, turn: Turn) -> None:
        scope = self._scope
        for budget in scope.budgets_left():
            if objection := budget.objection(turn.model):
                return await self._fail(objection)
        model, self._sent = await self._model(turn), None
        try:
            if not await self._reserve(turn):
                pause = _BUDGET_PAUSE * (1 + self._submission.postponements)
                await self._postpone("budget", min(pause, _LONGEST_BUDGET_PAUSE))
            elif compaction.is_due(self._conversation.transcript, turn):
                await self._compact(turn, model)
            else:
                await self._get_reply(turn, model)
        except Exhausted as exhausted:
            await self._fail(exhausted.failure)
        except ModelError as error:
            await self._release(error.usage)
            await self._record_failure(turn, error)
        finally:
            if self._draw is not None:
                self._draw.release(scope.in_flight.get(turn.model))

    async def _reserve(self, turn: Turn) -> bool:
        """The most that the next call can cost, on each budget that this turn shares with others."""
        submission, settings = self._submission, turn.settings
        if not submission.lineage.allowances:
            return True
        ref = digest(self._conversation.address.key, submission.id)
        self._draw = Draw(self._accounts, self._scope.lease, by("_agent", submission.principal), ref, turn.model)
        preamble = len(settings.instructions) + len(dumps([settings.tools, submission.schema]))
        given = self._conversation.transcript.estimated_tokens() + preamble // 3
        most = Usage(input_tokens=given, output_tokens=settings.max_tokens)
        return await self._draw.reserve(submission.lineage.allowances, most)

    async def _release(self, cost: Usage | None) -> None:
        """Before the reply is recorded, since after a crash in between nobody would come back to it."""
        if self._draw is not None and (releasing := self._draw.release(cost)) is not None:
            await asyncio.shield(releasing)

    async def _postpone(self, on: Literal["scopes", "budget"], seconds: float) -> None:
        until = self._scope.lease.now() + timedelta(seconds=seconds)
        await self._scope.commit(lambda: [events.Postponed(submission_id=self._submission.id, on=on, until=until)])

    async def _model(self, turn: Turn) -> Model:
        """By its role, not its name: after a deploy, that name may belong to another provider."""
        connected = self._scope.connected
        if turn.fell_back or not turn.started.hook_model:
            return (turn.fell_back and connected.fallback) or connected.model
        chosen = (await self._configure()).model
        return connected.model_for(turn.model if chosen is None or isinstance(chosen, str) else chosen)

    async def _get_reply(self, turn: Turn, model: Model) -> None:
        scope, number = self._scope, len(turn.steps) + 1
        await scope.ask_hook("before_step", lambda: hooks.ModelStep(number, scope.info))
        if self._conversation.notices and not (turn.steps and turn.steps[-1].stop_reason == "pause_turn"):
            await scope.commit(lambda: [events.Admitted(submission_id=self._submission.id)])
        if self._maybe_streamed:
            scope.stream.write("discard", step=number)
        self._maybe_streamed = True
        request = self._conversation.request(self._submission)
        reply = await self._ask(model, request, number)
        if reply.stop_reason not in KEPT_REPLIES:
            scope.stream.write("discard", step=number)
        replied = events.Replied(submission_id=self._submission.id, model=turn.model, sent=self._sent, **vars(reply))
        if "after_step" not in scope.agent.hooks and (end := follow_up.end_with(self._submission, replied)):
            await self._conclude(lambda: [replied, end()])
        else:
            await scope.stream.flush_text()
            await scope.commit(lambda: [replied])
        scope.in_flight = {}
        self._maybe_streamed = False

    async def _compact(self, turn: Turn, model: Model) -> None:
        transcript = self._conversation.transcript
        if (upto := compaction.cut(transcript, turn)) is None:
            raise ModelError("the input alone is larger than the model's context window", code="context_overflow")
        request, end = compaction.next_round(transcript, turn, upto)
        reply = await self._ask(model, request, None)
        # Half a summary would replace the whole history for good.
        summary = text_of(reply.content).strip() if reply.stop_reason == "end_turn" else ""
        if not summary and turn.must_compact:
            message = f"the history is too long, and the model would not summarize it ({reply.stop_reason})"
            raise ModelError(message, code="context_overflow", usage=reply.usage)
        compacted = events.Compacted(
            submission_id=self._submission.id,
            summary=summary or None,
            upto=end,
            partial=(bool(summary) and end < upto) or None,
            forced=turn.must_compact,
            model=turn.model,
            usage=reply.usage,
            sent=self._sent,
        )
        await self._scope.commit(lambda: [compacted])
        self._scope.in_flight = {}

    async def _ask(self, model: Model, request: ModelRequest, step: int | None) -> ModelReply:
        scope = self._scope

        def emit(kind: str, value: Any) -> None:
            if kind == "usage":
                scope.in_flight = {request.model: value}
            elif step is not None:
                scope.stream.write_text(kind, step, value)

        await scope.confirm()
        try:
            self._sent = digest_sent(as_sent(model, request))
            with spans.chat(model, request) as span:
                reply = await model.reply(safe_for(model, request), emit)
                spans.describe_reply(span, request, reply)
            scope.in_flight = {request.model: reply.usage}
            await self._release(reply.usage)
            content = to_json(reply.content, "the model's reply")
            ids = [block["id"] for block in content if block["type"] == "tool_use" and _is_call(block)]
            text_of(content)
        except (ModelError, Refusal):
            raise
        except Exception as error:
            raise ModelError(str(Failure.of(error)), code="provider_error") from error
        if len(set(ids)) != sum(block["type"] == "tool_use" for block in content):
            raise ModelError(
                "the reply has a malformed tool call", code="provider_error", transient=True, usage=reply.usage
            )
        return replace(reply, content=content)

    async def _record_failure(self, turn: Turn, error: ModelError) -> None:
        scope, connected, submission = self._scope, self._scope.connected, self._submission
        pause = scope.agent.retry.pause_after(turn.failures + 1, error, scope.lease.world.entropy)
        fallback = None
        if connected.fallback is not None and not turn.fell_back:
            mode = connected.output_mode(connected.fallback, submission.schema)
            fallback = events.Adjusted(submission_id=submission.id, model=connected.fallback.name, output_mode=mode)
        recorded, fatal = follow_up.after_failure(submission, error, scope.lease.now(), pause, fallback)
        recorded[0] = recorded[0].model_copy(update={"sent": self._sent})
        scope.in_flight = {}
        await scope.stream.flush()
        if fatal is None:
            return await scope.commit(lambda: recorded)
        # Input that the provider cannot read would fail every later turn too.
        withdrawn = fatal.code in ("invalid_request", "context_overflow")
        spent = {turn.model: error.usage} if error.usage else None
        ended = submission.ended(events.Errored, fatal, spent, withdrawn=withdrawn or None)
        await self._conclude(lambda: [*recorded, ended])


def _is_call(block: dict[str, object]) -> bool:
    return (
        isinstance(block.get("id"), str) and isinstance(block.get("name"), str) and isinstance(block.get("input"), dict)
    )

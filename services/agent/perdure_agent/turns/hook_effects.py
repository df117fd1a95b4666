"""The effects that run an agent's hooks, and what all the effects of a turn have in common."""

import asyncio
import copy
import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from perdure_agent import hooks
from perdure_agent.conversation.agenda import OwedHook
from perdure_agent.turns.context import TurnContext, enter_turn
from perdure_agent.turns.work import TurnWork
from perdure_shared import limits
from perdure_shared.domain.identity import scope_set
from perdure_shared.engine.plan import Effect, Job
from perdure_shared.errors import Failure, PerdureError, Refusal, ScopesUnavailable, Spinning
from perdure_shared.events import conversations as events
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.retry import doubling_pause
from perdure_shared.usercode.signatures import Function

logger = logging.getLogger("perdure")

TurnJob = Job[TurnWork]

TURN = "turn"  # the slot of all that a turn does one at a time
OWED = "owed hook"
FLUSH = "flush"


class HookFailed(PerdureError):
    code = "hook_failed"

    def __init__(self, name: str, error: BaseException) -> None:
        cause = Failure.of(error)
        super().__init__(f"{name}: {cause.message}")
        self.failure = cause.model_copy(update={"code": self.code, "message": self.message})
        self.has_spun = isinstance(error, Spinning)


async def run_hook(job: TurnJob, name: str, fn: Function, argument: object) -> Any:
    value, error, _ = await job.run_user_code(lambda: functions.call(fn, [argument]), limits.HOOK_SECONDS)
    if error is not None:
        failed = HookFailed(name, error)
        log_failure(f"the hook {name}", failed.failure)
        raise failed
    return value


async def ask_hook(job: TurnJob, name: str, argument: Callable[[], object]) -> Any:
    fn = job.work.connected.agent.hooks.get(name)
    return None if fn is None else await run_hook(job, name, fn, argument())


async def tell_hook(job: TurnJob, name: str, argument: Callable[[], object]) -> None:
    """For a hook that only watches, and so cannot fail the turn."""
    try:
        await ask_hook(job, name, argument)
    except HookFailed as failed:
        logger.error("%s: %s", job.work.aggregate.address, failed)
        await _record_failure(job, name, failed)


async def _record_failure(job: TurnJob, name: str, failed: HookFailed) -> None:
    await job.record(lambda: [events.HookFailed(hook=name, error=failed.failure)])


async def config_of(job: TurnJob, context: TurnContext) -> hooks.TurnConfig:
    """On resume `before_turn` runs again only for what the log cannot keep: functions, and a model object."""
    turn = context.submission.turn
    if context.config is None and (turn is None or turn.started.hook_code):
        config = await ask_hook(job, "before_turn", lambda: context.info)
        if not isinstance(config, hooks.TurnConfig | None):
            raise HookFailed("before_turn", TypeError("return a TurnConfig, or None"))
        context.config = config
    context.config = context.config or hooks.TurnConfig()
    return context.config


# What the effects in a turn's slot come to, besides events


class Opened(NamedTuple):
    config: hooks.TurnConfig
    scopes: list[str] | None  # the most that the turn may use


class Unauthorized(NamedTuple):
    reason: str


class Reviewed(NamedTuple):
    stop: str | None  # why the turn stops, if it does


class TurnFailed(NamedTuple):
    error: Failure
    is_of_a_hook: bool = False


@dataclass
class TurnEffect(Effect[TurnWork]):
    submission_id: str

    @property
    def slot(self) -> str:
        return TURN

    def is_wanted(self, work: TurnWork) -> bool:
        return work.aggregate.submissions[self.submission_id].end is None

    async def perform(self, job: TurnJob) -> object:
        if not self.is_wanted(job.work):
            return None
        context = job.work.context(self.submission_id)
        if context.submission.turn is not None:
            context.announce_status("running")
        with context.entered():
            try:
                return await self.run(job, context)
            except HookFailed as failed:
                result = TurnFailed(failed.failure, is_of_a_hook=True)
            except Refusal as refusal:
                result = TurnFailed(Failure(code=refusal.code, message=refusal.message))
            await context.stream.flush()
            return result

    @abstractmethod
    async def run(self, job: TurnJob, context: TurnContext) -> object: ...

    def postponed(self, job: TurnJob, on: Literal["scopes", "budget"], pause: timedelta) -> events.Postponed:
        until = job.work.lease.now() + pause
        return events.Postponed(submission_id=self.submission_id, on=on, until=until)


class OpenTurn(TurnEffect):
    """`authorize_turn`, and then `before_turn`."""

    async def run(self, job: TurnJob, context: TurnContext) -> Opened | Unauthorized | events.Postponed:
        try:
            scopes = await self._authorize(job, context)
        except ScopesUnavailable:
            return self.postponed(job, "scopes", doubling_pause(context.submission.postponements))
        if isinstance(scopes, Unauthorized):
            return scopes
        return Opened(await config_of(job, context), scopes)

    async def _authorize(self, job: TurnJob, context: TurnContext) -> list[str] | Unauthorized | None:
        """The most that the turn may use. A hook that breaks refuses it."""
        limit = context.submission.scope_limit
        if "authorize_turn" not in job.work.connected.agent.hooks:
            return limit
        tenant = job.work.aggregate.address.tenant
        held = await job.work.world.access.scopes_within(context.submission.principal, limit, tenant)
        try:
            verdict = await ask_hook(job, "authorize_turn", lambda: replace(context.info, scopes=held))
            if verdict is None or verdict is True:
                return limit
            if verdict is False:
                return Unauthorized("authorize_turn refused the turn")
            narrowed = scope_set(verdict, "authorize_turn")
        except HookFailed as failed:
            await _record_failure(job, "authorize_turn", failed)
            return Unauthorized(failed.message)
        except (Refusal, TypeError) as error:
            return Unauthorized(Failure.of(error).message)
        return sorted(narrowed if limit is None else narrowed & frozenset(limit))


class ReviewStep(TurnEffect):
    """`after_step`, and then the stop conditions."""

    async def run(self, job: TurnJob, context: TurnContext) -> Reviewed:
        turn = context.submission.begun_turn
        await tell_hook(job, "after_step", lambda: hooks.step_info(turn.steps[-1], context.info))
        must_stop = bool(turn.calls) and await self._must_stop(job, context)
        await context.stream.flush()
        return Reviewed("stop_condition" if must_stop else None)

    async def _must_stop(self, job: TurnJob, context: TurnContext) -> bool:
        turn = context.submission.begun_turn
        config = await config_of(job, context)
        if hooks.meets_a_named_condition(turn):
            return True
        for condition in (*job.work.connected.agent.stop_when, *hooks.conditions(config.stop_when)):
            if not isinstance(condition, hooks.NamedCondition):
                info = context.info
                if await run_hook(job, "stop_when", condition, [hooks.step_info(it, info) for it in turn.steps]):
                    return True
        return False


class FlushStreams(Effect[TurnWork]):
    """A reader stops at its turn's end, and passes over chunks of an earlier lease that come late."""

    slot = FLUSH
    may_start_at_shutdown = True

    async def perform(self, job: TurnJob) -> None:
        await job.work.flush()


@dataclass
class AfterToolCall(Effect[TurnWork]):
    submission_id: str
    ref: str

    may_start_at_shutdown = True

    @property
    def slot(self) -> str:
        return self.ref

    def is_wanted(self, work: TurnWork) -> bool:
        submission = work.aggregate.submissions[self.submission_id]
        return submission.end is None or submission.call_by_ref(self.ref).deferred

    async def perform(self, job: TurnJob) -> None:
        conversation = job.work.aggregate
        submission = conversation.submissions[self.submission_id]
        address = conversation.address
        enter_turn(address, submission.id)
        info = hooks.turn_info(address, submission, conversation.reports.state, job.work.deps)
        await tell_hook(job, "after_tool_call", lambda: hooks.tool_call_info(submission.call_by_ref(self.ref), info))


@dataclass
class RunOwedHook(Effect[TurnWork]):
    """Recorded once done, so that reading the log again repeats no call."""

    owed: OwedHook

    slot = OWED

    async def perform(self, job: TurnJob) -> events.HookRan:
        name, failure = self.owed.name, None
        for attempt in range(limits.HOOK_ATTEMPTS):
            await asyncio.sleep(0.5 * attempt**2)
            try:
                await ask_hook(job, name, lambda: self._argument(job.work))
                return events.HookRan(hook=name)
            except HookFailed as failed:
                failure = failed.failure
                if failed.has_spun:
                    break
        assert failure is not None
        logger.error("%s: gave up on %s", job.work.aggregate.address, failure.message)
        return events.HookRan(hook=name, error=failure)

    def _argument(self, work: TurnWork) -> hooks.TurnEnd | hooks.WorkflowReport:
        conversation, about = work.aggregate, self.owed.about
        if isinstance(about, events.ReportReceived):
            data, state = copy.deepcopy((about.data, self.owed.state))
            tenant = conversation.address.tenant
            return hooks.WorkflowReport(
                about.workflow, about.run_id, conversation.id, data, about.error, state, tenant, work.deps
            )
        submission = conversation.submissions[about]
        info = hooks.turn_info(conversation.address, submission, self.owed.state, work.deps)
        view = conversation.view(submission, work.lease.now())
        return hooks.TurnEnd(info, view.status, copy.deepcopy(view.output), view.stop_reason, view.error, view.usage)

"""One tool call. Whatever goes wrong becomes a result that the model can read."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from perdure_agent import hooks
from perdure_agent.conversation.turn import Submission, ToolUse
from perdure_agent.tools.agent_tool import AgentTool
from perdure_agent.tools.ask_user import AskUser, question_in
from perdure_agent.tools.mcp import MCPTool
from perdure_agent.turns import spans
from perdure_agent.turns.context import TurnContext, TurnSource
from perdure_agent.turns.hook_effects import HookFailed, TurnEffect, TurnJob, ask_hook
from perdure_shared.actions.action import Action
from perdure_shared.admission.work import Place
from perdure_shared.errors import Failure, PerdureError, Refusal
from perdure_shared.events import conversations as events
from perdure_shared.events.common import Asked
from perdure_shared.events.event import Event
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.tool import Tool
from perdure_shared.values.json import Json, to_json


class Cleared(NamedTuple):
    """A tool that must not run twice may run with this input, once the log says that it has begun."""

    input: dict[str, Json]


@dataclass
class RunTool(TurnEffect):
    """Its result is the call's. For an action, a sub-agent or a question, it is the event that hands the call over."""

    call: ToolUse
    tool: Tool
    cleared: Cleared | None = None
    place: Place | None = None

    @property
    def slot(self) -> str:
        return self.call.ref

    @property
    def may_start_at_shutdown(self) -> bool:
        return self.cleared is not None

    async def run(self, job: TurnJob, context: TurnContext) -> Event | Cleared:
        self._input = self.cleared.input if self.cleared else self.call.input
        try:
            if self.cleared is None and (substitute := await self._ask_the_hook(job, context)) is not None:
                return substitute
            return await self._dispatch(job, context.submission)
        except HookFailed as failed:  # a guard that breaks must not let the call through
            return self._returned(error=failed.failure)
        except PerdureError as error:
            code = "invalid_input" if error.code == "invalid" else error.code
            return self._returned(error=Failure(code=code, message=error.message))

    async def _ask_the_hook(self, job: TurnJob, context: TurnContext) -> events.ToolReturned | None:
        decision = await ask_hook(job, "before_tool_call", lambda: hooks.tool_call_info(self.call, context.info))
        if decision is None:
            return None
        if not isinstance(decision, hooks.ToolDecision):
            raise HookFailed("before_tool_call", TypeError("return None, or call.block(), rewrite() or substitute()"))
        if decision.kind == "block":
            raise PerdureError(to_json(str(decision.value), "the reason"), code="blocked")
        if decision.kind == "substitute":
            return self._stored(decision.value)
        self._input = to_json(decision.value, "input")
        return None

    async def _dispatch(self, job: TurnJob, submission: Submission) -> Event | Cleared:
        tool = self.tool
        if isinstance(tool, Action):
            await job.confirm()
            return tool.request(
                tool.validated(self._input), self.call.ref, job.work.aggregate.address.tenant, submission.id
            )
        if isinstance(tool, AgentTool):
            return self._delegation(job, submission, tool)
        if isinstance(tool, AskUser):
            return self._question(job, submission, tool)
        is_unchecked = isinstance(tool, MCPTool) and self.cleared is None
        if is_unchecked and (problem := await job.work.schemas.problems(self._input, tool.schema)):
            raise Refusal("invalid", f"input: {problem}")
        if not tool.repeatable and self.cleared is None:
            tool.bind(self._input)  # input that does not fit begins nothing
            return Cleared(self._input)
        span = spans.tool(self.call)
        try:
            with span.current():
                result = await self._invoke(job, submission)
            spans.describe_call(span, self._input, result.output, result.error.code if result.error else None)
        finally:
            span.end()
        return result

    def _question(self, job: TurnJob, submission: Submission, tool: AskUser) -> events.QuestionAsked:
        return events.QuestionAsked(
            submission_id=submission.id,
            ref=self.call.ref,
            question=f"{job.work.aggregate.address.key}.{self.call.ref[1:]}",
            text=question_in(self._input),
            answer_schema=tool.answer_schema,
            asked_of=submission.principal,
            expires_at=None if tool.patience is None else job.work.lease.now() + timedelta(seconds=tool.patience),
        )

    def _delegation(self, job: TurnJob, submission: Submission, tool: AgentTool) -> Asked:
        """The sub-agents of one reply share what was left when it came."""
        connected = job.work.connected
        conversation = job.work.aggregate
        turn = submission.begun_turn
        in_turn, in_conversation = turn.spent_by_last_reply
        shared = [it.less(in_turn if it.per == "turn" else in_conversation) for it in connected.agent.budgets]
        reply = conversation.address.key, submission.id, len(turn.steps)
        lineage = submission.lineage.handed_down(
            budgets=connected.budgets_left(submission, conversation.agenda.spend),
            allowances=submission.lineage.allowances_with(shared, *reply),
            scopes=submission.scope_limit,
            home=TurnSource(job, submission).origin,
        )
        ref = self.call.ref
        body = lineage.added_to(tool.submit_body(self._input))
        return Asked(
            ref=ref, to=conversation.address.beside("agent", tool.agent, ref), body=body, principal=submission.principal
        )

    async def _invoke(self, job: TurnJob, submission: Submission) -> events.ToolReturned:
        call, tool = self.call, self.tool
        invocation = tool.bind(self._input)

        async def invoke() -> Any:
            deadline = job.work.lease.now() + timedelta(seconds=tool.timeout)
            source = TurnSource(job, submission)
            return await invocation(
                Context(call.ref[1:], call.interruptions + 1, deadline, submission.principal, source)
            )

        with job.work.using(self.place):
            value, error, timed_out = await job.run_user_code(invoke, tool.timeout)
        if error is None:
            return self._stored(value)
        failure = Failure.of(error)
        log_failure(f"tool {tool.name!r}", failure)
        if timed_out:
            doubt = "" if tool.repeatable else "; whether it took effect is unknown"
            failure = Failure(code="tool_timeout", message=f"{error}{doubt}")
        return self._returned(error=failure)

    def _stored(self, value: object) -> events.ToolReturned:
        try:
            return self._returned(to_json(value, f"the result of tool {self.call.name!r}"))
        except Refusal as refusal:
            return self._returned(error=Failure(code=refusal.code, message=refusal.message))

    def _returned(self, output: Json = None, error: Failure | None = None) -> events.ToolReturned:
        return events.ToolReturned(
            submission_id=self.submission_id,
            call_id=self.call.id,
            output=output,
            error=error,
            input=None if self._input is self.call.input else self._input,
        )

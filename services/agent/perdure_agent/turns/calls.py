"""Runs the tool calls of one reply, concurrently. Whatever goes wrong becomes a result that the model can read."""

import asyncio
from datetime import timedelta
from typing import Any

from perdure_agent import hooks
from perdure_agent.action import Action
from perdure_agent.conversation.turn import ToolUse, Turn
from perdure_agent.models.output import OUTPUT_TOOL
from perdure_agent.tools.tool import AgentTool, Tool
from perdure_agent.turns import follow_up, spans
from perdure_agent.turns.context import HookFailed, TurnContext
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure, PerdureError, Refusal
from perdure_shared.events import conversations as events
from perdure_shared.events.common import Asked
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.values.json import Json, dumps, to_json

_STREAMED_INPUT_BYTES = 16 * 1024


async def run_calls(scope: TurnContext, turn: Turn) -> None:
    """Returns when each call has its result, or waits for something outside this process."""
    running: dict[str, asyncio.Task[None]] = {}
    changed = asyncio.Event()
    try:
        with scope.lease.cached.listening(changed.set):
            while True:
                changed.clear()
                for call_id in [call_id for call_id, task in running.items() if task.done()]:
                    running.pop(call_id).result()
                for call in turn.open_calls:
                    if not (call.is_elsewhere or call.id in running or len(running) >= limits.TOOLS_AT_ONCE):
                        running[call.id] = asyncio.create_task(CallRunner(scope, turn, call).run())
                        running[call.id].add_done_callback(lambda _: changed.set())
                if not running:
                    return
                await changed.wait()
    finally:
        for task in running.values():
            task.cancel()


class CallRunner:
    def __init__(self, scope: TurnContext, turn: Turn, call: ToolUse) -> None:
        self._scope = scope
        self._turn = turn
        self._call = call
        self._input = call.input

    async def run(self) -> None:
        scope, call = self._scope, self._call
        if call.name == OUTPUT_TOOL and self._turn.output_mode == "tool":
            checked = follow_up.check_output_call(scope.submission, call)
            return await scope.commit(lambda: [checked])
        if call.asked is None and call.action is None:
            input = call.input if len(dumps(call.input)) <= _STREAMED_INPUT_BYTES else None
            scope.stream.write("tool_call", step=len(self._turn.steps), call_id=call.id, name=call.name, input=input)
        try:
            result = await self._result()
        except HookFailed as failed:  # a guard that breaks must not let the call through
            result = self._returned(error=failed.failure)
        except PerdureError as error:
            code = "invalid_input" if error.code == "invalid" else error.code
            result = self._returned(error=Failure(code=code, message=error.message))
        if result is not None:
            await scope.commit(lambda: [result])
            scope.stream.write("tool_result", call_id=call.id, name=call.name, is_error=result.error is not None)
            await scope.tell_hook("after_tool_call", lambda: hooks.tool_call_info(call, scope.info))

    async def _result(self) -> events.ToolReturned | None:
        scope, call, turn = self._scope, self._call, self._turn
        if call.answer is not None:
            return self._returned(call.answer.output, call.answer.error)
        if call.action is not None:
            return call.action.result()
        if call.began:
            message = "the call was cut off, and was not repeated: whether it took effect is unknown"
            raise PerdureError(message, code="in_doubt")
        if turn.stopping or turn.steps[-1].stop_reason != "tool_use":
            raise PerdureError("the turn is stopping, so this call was not run", code="not_run")
        offered = [tool["name"] for tool in turn.settings.tools]
        tool = scope.connected.tools.get(call.name) if call.name in offered else None
        if tool is None:
            raise PerdureError(f"there is no such tool; the tools are: {', '.join(offered)}", code="unknown_tool")
        decision = await scope.ask_hook("before_tool_call", lambda: hooks.tool_call_info(call, scope.info))
        if decision is not None and not isinstance(decision, hooks.ToolDecision):
            raise HookFailed("before_tool_call", TypeError("return None, or call.block(), rewrite() or substitute()"))
        if decision is not None and decision.kind == "block":
            raise PerdureError(to_json(str(decision.value), "the reason"), code="blocked")
        if decision is not None and decision.kind == "substitute":
            return self._stored(decision.value)
        if decision is not None:
            self._input = to_json(decision.value, "input")
        if isinstance(tool, Action):
            await self._request(tool)
            return None
        if isinstance(tool, AgentTool):
            await self._delegate(tool)
            return None
        with spans.tool(call) as span:
            result = await self._invoke(tool)
            spans.describe_call(span, self._input, result.output, result.error.code if result.error else None)
        return result

    async def _request(self, action: Action[..., Any]) -> None:
        """From here the call is its follower's."""
        scope, ref, input = self._scope, self._call.ref, action.validated(self._input)
        await scope.confirm()
        try:
            entry, lock = action.entry_id(input, ref), action.lock_id(input)
        except Exception as error:
            raise PerdureError(
                f"its key failed, so nothing was done: {Failure.of(error)}", code="rule_failed"
            ) from None
        requested = events.ActionRequested(
            submission_id=scope.submission.id,
            ref=ref,
            action=action.name,
            input=input.json,
            exact=input.exact,
            input_hash=action.input_hash(input),
            entry=entry,
            lock=lock,
        )
        await scope.commit(lambda: [requested])

    async def _delegate(self, tool: AgentTool) -> None:
        scope, submission = self._scope, self._scope.submission
        asked = Asked(
            ref=self._call.ref,
            to=Address("agent", tool.agent, self._call.ref),
            body=tool.submit_body(self._input) | scope.for_sub_agent(),
            principal=submission.principal,
        )
        await scope.commit(lambda: [asked])

    async def _invoke(self, tool: Tool) -> events.ToolReturned:
        scope, call, lease = self._scope, self._call, self._scope.lease
        invocation = tool.bind(self._input)
        if not tool.repeatable:
            await scope.commit(lambda: [events.ToolBegan(submission_id=scope.submission.id, call_id=call.id)])
        await scope.confirm()
        deadline = lease.now() + timedelta(seconds=tool.timeout)
        context = Context(call.ref[1:], call.interruptions + 1, deadline, scope.submission.principal, scope)

        async def invoke() -> object:
            return await invocation(context)

        with lease.timing(tool.timeout):
            value, error, timed_out = await functions.attempt(invoke(), tool.timeout)
        if timed_out:
            doubt = "" if tool.repeatable else "; whether it took effect is unknown"
            return self._returned(error=Failure(code="tool_timeout", message=f"{error}{doubt}"))
        return self._stored(value) if error is None else self._returned(error=Failure.of(error))

    def _stored(self, value: object) -> events.ToolReturned:
        try:
            return self._returned(to_json(value, f"the result of tool {self._call.name!r}"))
        except Refusal as refusal:
            return self._returned(error=Failure(code=refusal.code, message=refusal.message))

    def _returned(self, output: Json = None, error: Failure | None = None) -> events.ToolReturned:
        return events.ToolReturned(
            submission_id=self._scope.submission.id,
            call_id=self._call.id,
            output=output,
            error=error,
            input=None if self._input is self._call.input else self._input,
        )

"""Puts recorded turns to today's prompt and model. Tools' results come from the log, and none is ever called.

Each turn begins from the history as it really was, so one difference does not spill into the turns after it.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from perdure.audit.differences import Comparison, RecordedTurn, compare
from perdure.audit.log_copy import LogCopy
from perdure_agent import hooks
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import KEPT_REPLIES, Submission, ToolUse, TurnState
from perdure_agent.models.model import Model, ModelError, ModelRequest, safe_for
from perdure_agent.models.schemas import Schemas
from perdure_agent.turns import follow_up
from perdure_agent.turns.answers import Answers
from perdure_agent.turns.connected import ConnectedAgent
from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure, PerdureError
from perdure_shared.events import conversations as events
from perdure_shared.events.actions import ActionChanged
from perdure_shared.events.event import Event
from perdure_shared.ports import Entropy
from perdure_shared.usercode import functions
from perdure_shared.usercode.resources import Resources
from perdure_shared.usercode.signatures import Function
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import to_json

_OF_THE_REQUEST = ("invalid_request", "context_overflow", "refusal")  # which a changed prompt can bring about


class Rerun:
    def __init__(self, connected: ConnectedAgent, schemas: Schemas, resources: Resources | None) -> None:
        """Only with `resources` does any of the app's code run: `before_turn`, and stop conditions."""
        self._connected = connected
        self._schemas = schemas
        self._resources = resources

    async def of(self, log_copy: LogCopy, address: Address) -> AsyncIterator[Comparison]:
        """One for each turn that the model saw to its end."""
        whole, also = await _read_whole(log_copy, address)
        whole.check_not_gone("not_found")
        async for before, _, _, committed in log_copy.moments(address.key):
            for started in (it for it in committed if isinstance(it, events.TurnStarted)):
                recorded = whole.submissions[started.submission_id]
                if isinstance(recorded.end, events.Completed | events.Errored):
                    conversation = _just_before(started, before, committed)
                    yield await self._again(conversation, RecordedTurn(recorded, also.get(recorded.id, [])))

    async def _again(self, conversation: Conversation, recorded: RecordedTurn) -> Comparison:
        turn = _Turn(conversation, recorded, self._connected, self._schemas, self._resources)
        await turn.run()
        return compare(conversation.address, recorded, turn.submission, self._connected.actions.keys())


def _just_before(started: events.TurnStarted, before: Any, committed: Sequence[Event]) -> Conversation:
    conversation: Conversation = copy.deepcopy(before)
    for event in takewhile(lambda it: it is not started, committed):
        event.mutate(conversation)
    return conversation


async def _read_whole(log_copy: LogCopy, address: Address) -> tuple[Conversation, dict[str, list[Event]]]:
    """With each submission's edits, and the summaries before its first reply, without which its history may not fit."""
    whole = Conversation.blank(address)
    found: dict[str, list[Event]] = {}
    async for conversation, _, _, committed in log_copy.moments(address.key):
        assert isinstance(conversation, Conversation)
        whole = conversation
        for event in committed:
            if isinstance(event, ActionChanged):
                found.setdefault(event.submission_id or "", []).append(event)
            elif isinstance(event, events.Compacted) and not whole.submissions[event.submission_id].begun_turn.steps:
                found.setdefault(event.submission_id, []).append(event.model_copy(update={"usage": Usage()}))
    return whole, found


class _Turn:
    """The moves of turns/planner.py, on a copy of the conversation that nobody stores."""

    def __init__(
        self,
        conversation: Conversation,
        recorded: RecordedTurn,
        connected: ConnectedAgent,
        schemas: Schemas,
        resources: Resources | None,
    ) -> None:
        self._conversation = conversation
        self._recorded = recorded
        self._connected = connected
        self._schemas = schemas
        self._resources = resources
        self._answers = Answers()

    @property
    def submission(self) -> Submission:
        return self._conversation.submissions[self._recorded.submission.id]

    async def run(self) -> None:
        hook = self._connected.agent.hooks.get("before_turn")
        config = (hook and await self._call(hook, self._info())) or hooks.TurnConfig()
        if not isinstance(config, hooks.TurnConfig):
            raise PerdureError("before_turn: return a TurnConfig, or None", code="hook_failed")
        model = self._connected.model_for(config.model) if config.model else self._connected.model
        self._add(self._connected.start_turn(self.submission, self._conversation.agenda.settings, config, None))
        self._add(self._recorded.summaries)
        while self.submission.end is None:
            await self._ask(model)
            if self.submission.state in (TurnState.CALLING, TurnState.REVIEWING):
                self._add([self._result_of(call) for call in self.submission.begun_turn.open_calls])
                stop = "stop_condition" if await self._must_stop(config) else None
                checked = self._answers.of(self.submission)
                self._add(follow_up.after_step(self._conversation.agenda, self.submission, stop, checked))

    def _add(self, decided: Sequence[Event]) -> None:
        for event in decided:
            self._conversation.handle(event)

    async def _ask(self, model: Model) -> None:
        self._add(self._conversation.admit_notices(self.submission))
        submission = self.submission
        request = _without_effects(self._conversation.request(self.submission))
        try:
            reply = await model.reply(safe_for(model, request), lambda kind, value: None)
        except ModelError as error:
            return await self._after_failure(error)
        reply = replace(reply, content=to_json(reply.content, "the model's reply"))
        if reply.stop_reason in KEPT_REPLIES:
            await self._answers.check(self._schemas, submission, request.step + 1, reply.content, reply.stop_reason)
        return self._add([events.Replied(submission_id=submission.id, model=request.model, **vars(reply))])

    async def _after_failure(self, error: ModelError) -> None:
        """There is no fallback, since it is this model that is on trial."""
        now = datetime.now(UTC)
        turn = self.submission.begun_turn
        pause = self._connected.agent.retry.pause_after(turn.failures + 1, error, Entropy())
        failed = follow_up.FailedCall(error, pause, None, None)
        recorded, fatal = follow_up.after_failure(self.submission, failed, now, None)
        self._add(recorded)
        end = self._recorded.submission.end
        failed_so_before = end is not None and end.error is not None and end.error.code == error.code
        if fatal is not None and not (failed_so_before or error.code in _OF_THE_REQUEST):
            raise PerdureError(f"the model cannot be asked, so nothing can be compared: {fatal}", code=fatal.code)
        if fatal is not None:
            self._add(self._conversation.agenda.end(self.submission, events.Errored, fatal))
        elif (retry_at := self.submission.begun_turn.retry_at) is not None:
            await asyncio.sleep((retry_at - now).total_seconds())

    def _result_of(self, call: ToolUse) -> events.ToolReturned:
        submission = self.submission
        turn = self.submission.begun_turn
        if call.name == OUTPUT_TOOL and turn.output_mode == "tool" and (checked := self._answers.of(submission)):
            return follow_up.output_call_result(submission, call, checked.problems[call.id])
        output, error, edits = self._recorded.outcome_of(call)
        for edit in edits:
            self._conversation.words.absorb(edit)  # the model was told of it
        return submission.returned(call, output, error)

    async def _must_stop(self, config: hooks.TurnConfig) -> bool:
        turn = self.submission.begun_turn
        if not turn.calls or hooks.meets_a_named_condition(turn):
            return bool(turn.calls)
        for condition in (*self._connected.agent.stop_when, *hooks.conditions(config.stop_when)):
            info = self._info()
            if await self._call(condition, [hooks.step_info(it, info) for it in turn.steps]):
                return True
        return False

    def _info(self) -> hooks.TurnInfo:
        conversation = self._conversation
        deps = self._resources and self._resources.deps
        return hooks.turn_info(conversation.address, self.submission, conversation.reports.state, deps)

    async def _call(self, fn: Function, argument: object) -> Any:
        if self._resources is None:
            return None
        value, error, _ = await functions.attempt(functions.call(fn, [argument]), limits.HOOK_SECONDS)
        if error is not None:
            raise PerdureError(f"a hook failed: {Failure.of(error)}", code="hook_failed")
        return value


def _without_effects(request: ModelRequest) -> ModelRequest:
    """The provider itself would call the tools of these MCP servers."""
    options = {name: it for name, it in request.options.items() if name != "mcp_servers"}
    if "tools" in options:
        options["tools"] = [it for it in options["tools"] if it.get("type") != "mcp_toolset"]
    return replace(request, options=options, tools=[it for it in request.tools if it.get("type") != "mcp_toolset"])

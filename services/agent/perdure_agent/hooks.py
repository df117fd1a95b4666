"""What an agent's hooks are given, what they may return, and its stop conditions."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from perdure_agent.conversation.turn import NEVER_RAN, Submission, ToolUse, Turn, TurnStep
from perdure_agent.models.model import Model
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure, Refusal
from perdure_shared.usercode.context import Deps
from perdure_shared.usercode.options import expect_function, expect_text
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import text_of


@dataclass(frozen=True)
class TurnInfo(Generic[Deps]):
    """What a hook is told about a turn: its conversation, its principal and the `messages` that were submitted.

    `state` is a copy of the conversation's state, and `deps` is what the App's `lifespan` yielded.
    """

    agent: str
    conversation: str
    submission_id: str
    principal: str
    source: str
    messages: list[ChatMessage]
    metadata: dict[str, Json]
    state: dict[str, Json]
    scopes: frozenset[str] | None = None  # the principal's, in `authorize_turn` of an app that has scopes
    tenant: str | None = None
    deps: Deps = field(default=cast(Any, None), repr=False, compare=False)

    @property
    def text(self) -> str:
        """The text of the last message that was submitted."""
        content = self.messages[-1].content
        return content if isinstance(content, str) else text_of(content)


@dataclass(frozen=True)
class ToolDecision:
    kind: Literal["block", "rewrite", "substitute"]
    value: Any


@dataclass(frozen=True)
class ToolCall(Generic[Deps]):
    """One call of a tool by the model, as hooks and stop conditions see it.

    `before_tool_call` returns None to allow it, or what `block`, `rewrite` or `substitute` gives.
    """

    id: str
    name: str
    input: dict[str, Json]
    turn: TurnInfo[Deps] = field(repr=False)
    output: Json = None
    error: Failure | None = None

    @property
    def ran(self) -> bool:
        """False if the call's `error` shows that it was stopped before the tool ran, as when a hook blocked it."""
        return self.error is None or self.error.code not in NEVER_RAN

    def block(self, reason: str) -> ToolDecision:
        """Return this from `before_tool_call` to stop the call. The model is told `reason`."""
        return ToolDecision("block", reason)

    def rewrite(self, /, **changes: object) -> ToolDecision:
        """Return this from `before_tool_call` to change these arguments and keep the rest. They are validated again."""
        return ToolDecision("rewrite", self.input | changes)

    def substitute(self, output: object) -> ToolDecision:
        """Return this from `before_tool_call` to give the model `output` without running the tool."""
        return ToolDecision("substitute", output)


@dataclass(frozen=True)
class ModelStep(Generic[Deps]):
    """One model call, counted from 1, with its tool calls. `before_step` sees only `number` and `turn`."""

    number: int
    turn: TurnInfo[Deps] = field(repr=False)
    text: str = ""
    tool_calls: Sequence[ToolCall[Deps]] = ()
    stop_reason: str | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class TurnEnd(Generic[Deps]):
    """How a turn ended, as `on_turn_end` is told: its `status`, its `output` or `error`, and the tokens it used."""

    turn: TurnInfo[Deps]
    status: str
    output: Json
    stop_reason: str | None
    error: Failure | None
    usage: Usage


@dataclass(frozen=True)
class WorkflowReport(Generic[Deps]):
    """What an `on_workflow_*` hook is told about a run.

    `data` is the progress, the event or the run's result. `state` is the conversation's, as of this report.
    """

    workflow: str
    run_id: str
    conversation: str
    data: Json
    error: Failure | None
    state: dict[str, Json]
    tenant: str | None = None
    deps: Deps = field(default=cast(Any, None), repr=False, compare=False)


StopCondition = Callable[[Sequence[ModelStep]], Any]
StopWhen = StopCondition | Sequence[StopCondition] | None


@dataclass(frozen=True)
class NamedCondition:
    """A condition that is plain data, so the log can keep it."""

    name: Literal["has_tool_call", "step_count_is"]
    argument: Any

    def __call__(self, steps: Sequence[ModelStep]) -> bool:
        if self.name == "step_count_is":
            return bool(len(steps) >= self.argument)
        return any(call.name == self.argument and call.ran for call in steps[-1].tool_calls)


def meets_a_named_condition(turn: Turn) -> bool:
    """As calling each `NamedCondition` would, without copying the steps for it."""
    for name, argument in turn.settings.stop_when:
        if name == "step_count_is" and len(turn.steps) >= argument:
            return True
        if name == "has_tool_call" and any(call.name == argument and call.has_run for call in turn.calls):
            return True
    return False


def has_tool_call(name: str) -> StopCondition:
    """Make a condition for `stop_when` that stops a turn once this tool has been called and has run."""
    name = getattr(name, "name", name)
    expect_text(name, "has_tool_call")
    return NamedCondition("has_tool_call", name)


def step_count_is(count: int) -> StopCondition:
    """Make a condition for `stop_when` that stops a turn after `count` model replies.

    The last one's tools still run.
    """
    return NamedCondition("step_count_is", positive(count, "step_count_is"))


def conditions(stop_when: StopWhen) -> list[StopCondition]:
    if stop_when is None:
        return []
    listed: list[Any] = list(stop_when) if isinstance(stop_when, Iterable) else [stop_when]
    if not all(map(callable, listed)):
        raise Refusal("invalid", "stop_when: give a condition, or a list of them")
    for condition in listed:
        expect_function(condition, "stop_when", "the steps so far")
    return listed


def positive(number: int, field: str) -> int:
    if not isinstance(number, int) or isinstance(number, bool) or number < 1:
        raise Refusal("invalid", f"{field}: {number!r:.80} must be a whole number of 1 or more")
    return number


@dataclass(frozen=True, kw_only=True)
class TurnConfig:
    """What `before_turn` changes for one turn. Its stop conditions add to the agent's."""

    model: Model | str | None = None
    instructions: str | None = None
    active_tools: Sequence[str] | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    stop_when: StopWhen = None
    options: Mapping[str, Json] | None = None


def turn_info(conversation: Address, submission: Submission, state: dict[str, Json], deps: object) -> TurnInfo:
    """Copies throughout: a hook must not be able to change what the log holds."""
    submitted = submission.submitted
    assert submitted is not None
    messages, metadata, state = copy.deepcopy((submitted.messages, submitted.metadata or {}, state))
    return TurnInfo(
        agent=conversation.name,
        conversation=conversation.id,
        submission_id=submission.id,
        principal=submitted.principal,
        source=submitted.source,
        messages=messages,
        metadata=metadata,
        state=state,
        tenant=conversation.tenant,
        deps=deps,
    )


def tool_call_info(call: ToolUse, turn: TurnInfo) -> ToolCall:
    result = call.result
    input, output = copy.deepcopy((result.input or call.input, result.output) if result else (call.input, None))
    return ToolCall(call.id, call.name, input, turn, output, result.error if result else None)


def step_info(step: TurnStep, turn: TurnInfo) -> ModelStep:
    calls = [tool_call_info(call, turn) for call in step.calls]
    return ModelStep(step.number, turn, step.text, calls, step.stop_reason, step.usage)

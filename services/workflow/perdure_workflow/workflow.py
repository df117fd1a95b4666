"""A workflow: an async function of a `Step`, and perhaps of its input."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar, overload

from typing_extensions import TypeVar as DefaultTypeVar

from perdure_shared.domain.address import check_name
from perdure_shared.domain.usage import Budget
from perdure_shared.errors import Refusal
from perdure_shared.usercode.functions import is_inside_perdure
from perdure_shared.usercode.limit import Limit, checked_limit
from perdure_shared.usercode.options import checked_scope
from perdure_shared.usercode.signatures import innermost, name_of, resolved, signature_of
from perdure_shared.values.codec import Codec, codec
from perdure_shared.values.json import Packed
from perdure_shared.wire.targets import AgentLike, Takes, agent_name
from perdure_workflow.execution import Execution
from perdure_workflow.step import Step

R = TypeVar("R")
Input = DefaultTypeVar("Input", default=Any)  # with None, if it may be left out
Given = TypeVar("Given", contravariant=True)
Result = TypeVar("Result", covariant=True)
StallOn = type[Exception] | tuple[type[Exception], ...] | list[type[Exception]]


class Workflow(Takes[Input, R], Generic[R, Input]):
    def __init__(
        self,
        fn: Callable[..., Awaitable[R]],
        name: str | None,
        agent: AgentLike | str | None,
        budget: Budget | int | None,
        start_scope: str | None = None,
        limit: Limit | None = None,
        stall_on: StallOn = (),
    ) -> None:
        self.fn = fn
        self.name = check_name(name or name_of(fn), "workflow")
        self.agent = None if agent is None else agent_name(agent)
        self.budgets = Budget.of(budget)
        self.__doc__ = inspect.getdoc(innermost(fn))
        signature = signature_of(fn)
        where = f"workflow {self.name!r}"
        self.start_scope = checked_scope(start_scope, f"{where}: start_scope")
        self.limit = checked_limit(limit, where)
        self.stall_on = tuple(stall_on) if isinstance(stall_on, tuple | list) else (stall_on,)
        if not all(isinstance(it, type) and issubclass(it, Exception) for it in self.stall_on):
            raise Refusal("invalid", f"{where}: stall_on: give classes of exceptions, such as (NameError, ImportError)")
        if not signature.is_async or not 1 <= len(signature.parameters) <= 2:
            raise Refusal("invalid", f"{where} must be an async function of (step) or (step, input)")
        step, *rest = signature.parameters
        is_step = isinstance(step.annotation, type) and issubclass(step.annotation, Step)
        self._step_class: type[Step] = step.annotation if is_step else Step
        self._parameter = rest[0] if rest else None
        self.input: Codec[Any] = codec(resolved(rest[0].annotation, where) if rest else Any)
        if self.input.expires:
            raise Refusal("invalid", f"{where}: its input is validated again on replay, so cannot demand a future time")
        self.output: Codec[R] = codec(resolved(signature.returns, where))

    def accept(self, input: Packed, *, trusted: bool) -> Packed:
        """The input as the log should keep it. No input at all will do for a model whose fields all have defaults."""
        is_missing = input == Packed(None)
        if self._parameter is None:
            if input.json not in (None, {}):
                raise Refusal("invalid", f"input: workflow {self.name!r} takes none")
            return Packed(None)
        if is_missing and self._parameter.default is not inspect.Parameter.empty:
            return input
        try:
            return self.input.accept(input, "input", trusted=trusted)
        except Refusal:
            if not is_missing:
                raise
        return self.input.accept(Packed({}), "input", trusted=trusted)

    async def main(self, execution: Execution) -> Packed:
        start, parameter = execution.run.start, self._parameter
        assert start is not None
        input = Packed(start.input, start.exact)
        omitted = parameter is None or (input == Packed(None) and parameter.default is not inspect.Parameter.empty)
        arguments = [] if omitted else [self.input.unpack(input, "input")]
        is_inside_perdure.set(True)
        execution.workflow = self
        running = self.fn(self._step_class(execution, self.agent), *arguments)
        return self.output.pack(await execution.loop.generators.closed_after(running), "the workflow's result")


class _WithDefault(Protocol[Given, Result]):
    def __call__(self, step: Any, input: Given = ..., /) -> Awaitable[Result]: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: _WithDefault[Input, R], /) -> Workflow[R, Input | None]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, fn: Callable[[Any, Input], Awaitable[R]], /) -> Workflow[R, Input]: ...

    @overload
    def __call__(self, fn: Callable[[Any], Awaitable[R]], /) -> Workflow[R, None]: ...


@overload
def workflow(fn: _WithDefault[Input, R], /) -> Workflow[R, Input | None]: ...  # type: ignore[overload-overlap]


@overload
def workflow(fn: Callable[[Any, Input], Awaitable[R]], /) -> Workflow[R, Input]: ...


@overload
def workflow(fn: Callable[[Any], Awaitable[R]], /) -> Workflow[R, None]: ...


@overload
def workflow(
    *,
    name: str | None = None,
    agent: AgentLike | str | None = None,
    budget: Budget | int | None = None,
    start_scope: str | None = None,
    limit: Limit | None = None,
    stall_on: StallOn = (),
) -> _Decorator: ...


def workflow(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    agent: AgentLike | str | None = None,
    budget: Budget | int | None = None,
    start_scope: str | None = None,
    limit: Limit | None = None,
    stall_on: StallOn = (),
) -> Any:
    """Make an async function durable. `agent` is the one that its prompts go to, unless they name another.

    A sender needs `start_scope` to start or restart a run. The app's own code and schedules do not.
    `limit` counts runs from start to end, and those that wait for it are `queued`.
    An exception in `stall_on`, from its code or a step's function, makes the run wait for a deploy and undo nothing.
    """

    def define(fn: Callable[..., Awaitable[R]]) -> Workflow[R]:
        return Workflow(fn, name, agent, budget, start_scope, limit, stall_on)

    return define if fn is None else define(fn)

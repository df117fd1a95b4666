"""An agent: its instructions, model, tools and hooks."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from perdure_agent import hooks
from perdure_agent.models.model import Model
from perdure_agent.tools.agent_tool import AgentTool
from perdure_agent.tools.mcp import MCPServer
from perdure_shared.actions.action import Action, ActionOptions, MakesAction
from perdure_shared.domain.address import check_name
from perdure_shared.domain.usage import Budget
from perdure_shared.errors import Refusal
from perdure_shared.usercode.limit import Limit, checked_limit
from perdure_shared.usercode.options import checked_scope, expect, expect_list, expect_text
from perdure_shared.usercode.retry import Retry
from perdure_shared.usercode.signatures import Function, accepts
from perdure_shared.usercode.tool import FunctionTool, Tool
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json, to_json

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[[Any], Any])

_TOOL_TIMEOUT = "2 min"
_RETRY = Retry(retries=6, delay=1, max_delay=60)


class Agent:
    """A model with instructions, tools and hooks, whose turns survive a crash. List it in an `App`.

    `model` is a Claude model's name (default: `PERDURE_MODEL`), or any `Model`. `fallback` takes over when retries run
    out. `max_steps` limits the model's replies in a turn, and `max_tokens` the tokens in a reply. The history is
    summarized at `compact_at` tokens. The model is shown up to `tool_result_limit` characters of a tool's result.
    A sender needs `submit_scope` to submit or add messages. The app's own code and schedules do not.
    Each call of the model takes a place under `limit`.
    """

    def __init__(
        self,
        name: str,
        instructions: str = "",
        *,
        description: str = "",
        model: Model | str | None = None,
        fallback: Model | str | None = None,
        tools: Iterable["Callable[..., Any] | Tool | Agent | MCPServer"] = (),
        max_steps: int = 10,
        max_tokens: int = 16_000,
        stop_when: hooks.StopWhen = None,
        budget: Budget | int | None = None,
        retry: Retry | None = _RETRY,
        options: Mapping[str, Json] | None = None,
        compact_at: int | None = 150_000,
        tool_result_limit: int = 50_000,
        submit_scope: str | None = None,
        limit: Limit | None = None,
    ) -> None:
        self.name = check_name(name, "agent")
        where = f"agent {name!r}"
        expect_text(instructions, f"{where}: instructions")
        expect_text(description, f"{where}: description", optional=True)
        expect(retry, Retry | None, f"{where}: retry", "a Retry")
        expect(options, Mapping | None, f"{where}: options", "a mapping")
        expect_list(tools, f"{where}: tools")
        self.instructions = instructions
        self.description = description
        self.model = model
        self.fallback = fallback
        self._check_models()
        self.max_steps = hooks.positive(max_steps, "max_steps")
        self.max_tokens = hooks.positive(max_tokens, "max_tokens")
        self.stop_when = hooks.conditions(stop_when)
        self.budgets = Budget.of(budget)
        self.retry = retry or _RETRY
        self.options: dict[str, Json] = to_json(options or {}, "options")
        self.compact_at = compact_at and hooks.positive(compact_at, "compact_at")
        self.tool_result_limit = hooks.positive(tool_result_limit, "tool_result_limit")
        self.submit_scope = checked_scope(submit_scope, f"{where}: submit_scope")
        self.limit = checked_limit(limit, where)
        self.tools: dict[str, Tool] = {}
        self.mcp_servers: list[MCPServer] = []
        self.hooks: dict[str, Function] = {}
        for tool in tools:
            self._add(tool)

    def _add(self, tool: object) -> None:
        if isinstance(tool, MCPServer):
            self.mcp_servers.append(tool)
        elif isinstance(tool, Agent):
            add_tool(self.tools, tool.as_tool(), self.name)
        elif isinstance(tool, Tool):
            add_tool(self.tools, tool, self.name)
        elif callable(tool):
            self.tool(tool)
        else:
            expect(tool, Tool, f"agent {self.name!r}: tools", "functions, agents, MCPServers and ServerTools")

    def _check_models(self) -> None:
        for field, model in (("model", self.model), ("fallback", self.fallback)):
            is_model = callable(getattr(model, "reply", None)) and isinstance(getattr(model, "name", None), str)
            if not is_model or isinstance(model, type):
                expected = "a Claude model's name, or an instance of a Model"
                expect(model, str | None, f"agent {self.name!r}: {field}", expected)

    @overload
    def tool(self, fn: Callable[P, R], /) -> FunctionTool[P, R]: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: Duration = ...,
        limit: Limit | None = None,
    ) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...

    def tool(
        self,
        fn: Any = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: Duration = _TOOL_TIMEOUT,
        limit: Limit | None = None,
    ) -> Any:
        """Make a function a tool of this agent. It may run again after a crash, so it should only read.

        Its schema comes from its signature and docstring. Each call takes a place under `limit`. For an effect, use
        `action`.
        """

        def define(fn: Callable[P, R]) -> FunctionTool[P, R]:
            tool = FunctionTool(fn, name, description, seconds(timeout, "timeout"), limit)
            add_tool(self.tools, tool, self.name)
            return tool

        return define if fn is None else define(fn)

    @overload
    def action(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Action[P, Coroutine[None, None, R], R]: ...

    @overload
    def action(self, fn: Callable[P, R], /) -> Action[P, R, R]: ...

    @overload
    def action(self, /, **options: Unpack[ActionOptions]) -> MakesAction: ...

    def action(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Make a function an action of this agent.

        Its effect is authorized, perhaps approved, and never blindly retried.

        `ActionOptions` describes the options.
        """

        def define(fn: Callable[P, R]) -> Action[P, R]:
            action = Action(fn, options, is_of_an_agent=True)
            add_tool(self.tools, action, self.name)
            return action

        return define if fn is None else define(fn)

    def as_tool(self, *, name: str | None = None, description: str | None = None, output: Any = None) -> Tool:
        """Make a tool with which another agent hands this one a task. Its answer is text, or of type `output`."""
        expect_text(name, "as_tool: name", optional=True)
        expect_text(description, "as_tool: description", optional=True)
        about = description or self.description or f"Hand a task to the agent {self.name!r}, and get its answer."
        return AgentTool.of(self.name, name or self.name, about, output)

    def authorize_turn(self, fn: F) -> F:
        """Register a hook that decides whether a turn may run. It is given a `TurnInfo`.

        It returns None to allow the turn, False to refuse it, or the scopes to narrow it to.
        """
        return self._hook("authorize_turn", fn)

    def before_turn(self, fn: F) -> F:
        """Register a hook that runs before a turn. It is given a `TurnInfo`, and may return a `TurnConfig`."""
        return self._hook("before_turn", fn)

    def before_step(self, fn: F) -> F:
        """Register a hook that runs before each model call. It is given a `ModelStep`. If it raises, the turn fails."""
        return self._hook("before_step", fn)

    def after_step(self, fn: F) -> F:
        """Register a hook that runs once a reply's tool calls have returned. It is given a `ModelStep`."""
        return self._hook("after_step", fn)

    def before_tool_call(self, fn: F) -> F:
        """Register a hook that runs before each tool call. If it raises, the call does not run.

        It is given a `ToolCall`, and may return what its `block`, `rewrite` or `substitute` gives.
        """
        return self._hook("before_tool_call", fn)

    def after_tool_call(self, fn: F) -> F:
        """Register a hook that runs after each tool call. It is given a `ToolCall` with its `output` or `error`."""
        return self._hook("after_tool_call", fn)

    def on_turn_end(self, fn: F) -> F:
        """Register a hook that runs when a turn that began has ended, in whatever way. It is given a `TurnEnd`."""
        return self._hook("on_turn_end", fn)

    def on_workflow_progress(self, fn: F) -> F:
        """Register a hook for `step.report_progress` in runs that report to this agent.

        It is given a `WorkflowReport`.
        """
        return self._hook("on_workflow_progress", fn)

    def on_workflow_event(self, fn: F) -> F:
        """Register a hook for `step.send_event` in runs that report to this agent. It is given a `WorkflowReport`."""
        return self._hook("on_workflow_event", fn)

    def on_workflow_complete(self, fn: F) -> F:
        """Register a hook for when a run that reports to this agent completes. It is given a `WorkflowReport`."""
        return self._hook("on_workflow_complete", fn)

    def on_workflow_error(self, fn: F) -> F:
        """Register a hook for errors of runs that report to this agent. It is given a `WorkflowReport`.

        It runs when a run errors, is cancelled, is refused its start, or calls `step.report_error`.
        """
        return self._hook("on_workflow_error", fn)

    def _hook(self, name: str, fn: F) -> F:
        if not (callable(fn) and accepts(fn, 1)):
            raise Refusal("invalid", f"agent {self.name!r}: {name} must be a function of one argument")
        if name in self.hooks:
            raise Refusal("invalid", f"agent {self.name!r} already has a {name} hook")
        self.hooks[name] = fn
        return fn


def add_tool(tools: dict[str, Tool], tool: Tool, agent: str) -> None:
    if tool.name in tools:
        raise Refusal("invalid", f"agent {agent!r} has two tools named {tool.name!r}")
    tools[tool.name] = tool

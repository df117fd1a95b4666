"""An agent as a running service has it: with its models connected and its MCP tools listed."""

from collections.abc import Callable

from perdure_agent import hooks
from perdure_agent.agent import Agent, add_tool
from perdure_agent.conversation.turn import Submission
from perdure_agent.models.claude import Claude
from perdure_agent.models.clients import Clients
from perdure_agent.models.model import Model
from perdure_shared.actions.action import Action
from perdure_shared.domain.usage import Budget, Spend
from perdure_shared.errors import Refusal
from perdure_shared.events.conversations import Configured, OutputMode, TurnSettings, TurnStarted
from perdure_shared.events.event import Event
from perdure_shared.settings import Settings
from perdure_shared.usercode.tool import Tool
from perdure_shared.values.json import Json, to_json

_RESERVED_OPTIONS = {"model", "messages", "system", "max_tokens", "stream"}


class ConnectedAgent:
    def __init__(self, agent: Agent, settings: Settings, clients: Callable[[], Clients]) -> None:
        self.agent = agent
        self.tools: dict[str, Tool] = dict(agent.tools)
        self.actions = {name: it for name, it in agent.tools.items() if isinstance(it, Action)}
        self._settings = settings
        self._clients = clients
        self.model = self._connect(agent.model or settings.model)
        self.fallback = None if agent.fallback is None else self.model_for(agent.fallback)

    async def start(self) -> None:
        tools = dict(self.agent.tools)
        for action in self.actions.values():
            action.output.complete()
        for server in self.agent.mcp_servers:
            for tool in await server.tools():
                add_tool(tools, tool, self.agent.name)
        self.tools = tools
        self._turn_settings(hooks.TurnConfig(), self.model)

    async def stop(self) -> None:
        for server in self.agent.mcp_servers:
            await server.close()

    def budgets_left(self, submission: Submission, in_conversation: Spend) -> list[Budget]:
        own = [it.less(submission.spend if it.per == "turn" else in_conversation) for it in self.agent.budgets]
        return [*own, *(budget.less(submission.spend) for budget in submission.lineage.budgets or ())]

    def model_for(self, chosen: Model | str) -> Model:
        """A name means that Claude model, through the agent's own client if it has one."""
        if isinstance(chosen, str) and (isinstance(self.model, Claude) or chosen == self.model.name):
            return self.model.renamed(chosen) if isinstance(self.model, Claude) else self.model
        return self._connect(chosen)

    def _connect(self, model: Model | str) -> Model:
        model = Claude(model) if isinstance(model, str) else model
        if isinstance(model, Claude):
            model.use(self._clients)
        return model

    def output_mode(self, model: Model, schema: dict[str, Json] | None) -> OutputMode | None:
        if schema is None:
            return None
        return "native" if self._settings.structured_output == "auto" and model.can_enforce(schema) else "tool"

    def start_turn(
        self, submission: Submission, current: TurnSettings | None, config: hooks.TurnConfig, scopes: list[str] | None
    ) -> list[Event]:
        """`current` are the conversation's settings, which are recorded again only if they change."""
        model = self.model_for(config.model) if config.model else self.model
        settings = self._turn_settings(config, model)
        has_code = any(not isinstance(it, hooks.NamedCondition) for it in hooks.conditions(config.stop_when))
        started = TurnStarted(
            submission_id=submission.id,
            output_mode=self.output_mode(model, submission.schema),
            end_hook="on_turn_end" in self.agent.hooks or None,
            hook_code=has_code or not isinstance(config.model, str | None) or None,
            hook_model=bool(config.model) or None,
            scopes=scopes,
        )
        return [started] if settings == current else [Configured(settings=settings), started]

    def _turn_settings(self, config: hooks.TurnConfig, model: Model) -> TurnSettings:
        agent = self.agent
        names = (
            self.tools.keys()
            if config.active_tools is None
            else {getattr(it, "name", it) for it in config.active_tools}
        )
        if unknown := names - self.tools.keys():
            raise Refusal("invalid", f"active_tools: agent {agent.name!r} has no tool {min(unknown)!r}")
        options = agent.options | (to_json(config.options, "options") if config.options else {})
        if reserved := _RESERVED_OPTIONS & options.keys():
            raise Refusal("invalid", f"options: {min(reserved)!r} is set by the agent itself")
        instructions = agent.instructions if config.instructions is None else config.instructions
        stop_when = [*agent.stop_when, *hooks.conditions(config.stop_when)]
        return TurnSettings(
            model=model.name,
            instructions=to_json(instructions, "instructions"),
            tools=[tool.definition for name, tool in self.tools.items() if name in names],
            max_steps=agent.max_steps if config.max_steps is None else hooks.positive(config.max_steps, "max_steps"),
            max_tokens=hooks.positive(config.max_tokens or agent.max_tokens, "max_tokens"),
            stop_when=[(it.name, it.argument) for it in stop_when if isinstance(it, hooks.NamedCondition)],
            tool_result_limit=agent.tool_result_limit,
            compact_at=agent.compact_at,
            options=options,
        )

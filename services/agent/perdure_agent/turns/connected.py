"""An agent as a running service has it: with its models connected and its MCP tools listed."""

import logging
from collections.abc import Mapping

from perdure_agent import hooks
from perdure_agent.agent import Agent, add_tool
from perdure_agent.conversation.turn import Submission
from perdure_agent.models import providers
from perdure_agent.models.clients import SharedClients
from perdure_agent.models.model import Model
from perdure_agent.tools.server_tool import ServerTool
from perdure_shared.actions.action import Action
from perdure_shared.domain.usage import Budget, Spend
from perdure_shared.errors import Refusal
from perdure_shared.events.conversations import Adjusted, Configured, OutputMode, TurnSettings, TurnStarted
from perdure_shared.events.event import Event
from perdure_shared.settings import Settings
from perdure_shared.usercode.tool import Tool
from perdure_shared.values.json import Json, to_json

logger = logging.getLogger("perdure")

_RESERVED_OPTIONS = {"model", "messages", "system", "max_tokens", "stream"}


class ConnectedAgent:
    def __init__(self, agent: Agent, settings: Settings, clients: SharedClients) -> None:
        self.agent = agent
        self.tools: dict[str, Tool] = dict(agent.tools)
        self.actions = {name: it for name, it in agent.tools.items() if isinstance(it, Action)}
        self._settings = settings
        self._clients = clients
        self.model = providers.connect(agent.model or settings.model, clients)
        self.fallback = None if agent.fallback is None else self.model_for(agent.fallback)

    async def start(self) -> None:
        tools = dict(self.agent.tools)
        for action in self.actions.values():
            action.output.complete()
        for server in self.agent.mcp_servers:
            for tool in await server.tools():
                add_tool(tools, tool, self.agent.name)
        self.tools = tools
        for model in filter(None, (self.model, self.fallback)):
            self._turn_settings(hooks.TurnConfig(), model)
        if not providers.takes_server_tools(self.model) and any(isinstance(it, ServerTool) for it in tools.values()):
            logger.warning("agent %r: its model's API has no server tools, so it is offered none", self.agent.name)

    async def stop(self) -> None:
        for server in self.agent.mcp_servers:
            await server.close()

    def budgets_left(self, submission: Submission, in_conversation: Spend) -> list[Budget]:
        own = [it.less(submission.spend if it.per == "turn" else in_conversation) for it in self.agent.budgets]
        return [*own, *(budget.less(submission.spend) for budget in submission.lineage.budgets or ())]

    def model_for(self, chosen: Model | str) -> Model:
        return providers.connect(chosen, self._clients, beside=self.model)

    def _output_mode(self, model: Model, submission: Submission, settings: TurnSettings) -> OutputMode | None:
        if submission.schema is None:
            return None
        if self._settings.structured_output != "auto":
            return "tool"
        return "native" if providers.has_native_output(model, submission.schema, bool(settings.tools)) else "tool"

    def change_to(self, model: Model, submission: Submission, *, redeployed: bool = False) -> Adjusted:
        settings = submission.begun_turn.settings
        api = providers.api_of(model)
        options = self._options_for(model, None)
        if api == settings.api:  # it keeps what `before_turn` set, but not what is the first model's own
            own = providers.own_options(self.model)
            options = {name: it for name, it in settings.options.items() if name not in own}
            options |= providers.own_options(model)
        return Adjusted(
            submission_id=submission.id,
            model=model.name,
            output_mode=self._output_mode(model, submission, settings),
            api=api,
            options=None if options == submission.begun_turn.options else options,
            redeployed=redeployed or None,
        )

    def _options_for(self, model: Model, of_the_turn: Mapping[str, Json] | None) -> dict[str, Json]:
        """The agent's own are in the terms of its own model's API."""
        shared = self.agent.options if providers.api_of(model) == providers.api_of(self.model) else {}
        more = to_json(of_the_turn, "options") if of_the_turn else {}
        if reserved := _RESERVED_OPTIONS & (shared | more).keys():
            raise Refusal("invalid", f"options: {min(reserved)!r} is set by the agent itself")
        return {**shared, **providers.own_options(model), **more}

    def start_turn(
        self, submission: Submission, current: TurnSettings | None, config: hooks.TurnConfig, scopes: list[str] | None
    ) -> list[Event]:
        """`current` are the conversation's settings, which are recorded again only if they change."""
        model = self.model_for(config.model) if config.model else self.model
        settings = self._turn_settings(config, model)
        has_code = any(not isinstance(it, hooks.NamedCondition) for it in hooks.conditions(config.stop_when))
        started = TurnStarted(
            submission_id=submission.id,
            output_mode=self._output_mode(model, submission, settings),
            end_hook="on_turn_end" in self.agent.hooks or None,
            hook_code=has_code or not isinstance(config.model, str | None) or None,
            hook_model=bool(config.model) or None,
            scopes=scopes,
        )
        return [started] if settings == current else [Configured(settings=settings), started]

    def _turn_settings(self, config: hooks.TurnConfig, model: Model) -> TurnSettings:
        agent = self.agent
        names = set(self.tools)
        if config.active_tools is not None:
            names = {getattr(it, "name", it) for it in config.active_tools}
        if unknown := names - self.tools.keys():
            raise Refusal("invalid", f"active_tools: agent {agent.name!r} has no tool {min(unknown)!r}")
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
            options=self._options_for(model, config.options),
            api=providers.api_of(model),
        )

"""An app: the agents and workflows that a deployment serves."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from perdure_agent.action import Action
from perdure_agent.agent import Agent
from perdure_agent.tools import AgentTool
from perdure_shared.errors import Refusal
from perdure_shared.identity import ScopeSource
from perdure_workflow.workflow import Workflow

Named = TypeVar("Named", Agent, Workflow[Any])


class App:
    """`scopes` gives each principal's scopes, as a mapping or a function. Without it, everyone may do everything."""

    def __init__(
        self,
        *,
        agents: Iterable[Agent] = (),
        workflows: Iterable[Workflow[Any]] = (),
        scopes: ScopeSource | None = None,
    ) -> None:
        self.agents = _by_name(agents, Agent, "agents", "an Agent")
        self.workflows = _by_name(workflows, Workflow, "workflows", "a function with @workflow")
        if not (scopes is None or isinstance(scopes, Mapping) or callable(scopes)):
            raise Refusal("invalid", "scopes: give a mapping from principal to scopes, or a function")
        self.scopes = scopes
        self.check()

    def check(self) -> None:
        """Also when a service starts, since actions can be added to an agent later."""
        actions: dict[str, Action[..., Any]] = {}
        for action in (it for agent in self.agents.values() for it in agent.tools.values() if isinstance(it, Action)):
            if actions.setdefault(action.name, action).fn is not action.fn:
                raise Refusal("invalid", f"two actions are named {action.name!r}, and would share their ledger keys")
            if action.names_a_scope and self.scopes is None:
                raise Refusal("invalid", f"action {action.name!r} names a scope, so the App needs scopes=")

    def agents_elsewhere(self) -> set[str]:
        """Agents that this app calls on and does not serve. Another deployment must, or their prompts wait."""
        named = {workflow.agent for workflow in self.workflows.values() if workflow.agent}
        named |= {
            it.agent for agent in self.agents.values() for it in agent.tools.values() if isinstance(it, AgentTool)
        }
        return named - self.agents.keys()


def _by_name(items: Iterable[Named], cls: type[Named], field: str, expected: str) -> dict[str, Named]:
    named: dict[str, Named] = {}
    for item in items:
        if not isinstance(item, cls):
            raise Refusal("invalid", f"{field}: {item!r:.80} is not {expected}")
        if named.setdefault(item.name, item) is not item:
            raise Refusal("invalid", f"{field}: two are named {item.name!r}")
    return named

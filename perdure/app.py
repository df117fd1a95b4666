"""An app: all that a deployment serves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from perdure_agent.agent import Agent
from perdure_agent.tools.agent_tool import AgentTool
from perdure_notifier.channels.channel import Channel
from perdure_notifier.schedules.schedule import Schedule
from perdure_shared.actions.action import Action
from perdure_shared.domain.address import check_name, check_tenant
from perdure_shared.domain.identity import ScopeSource, TenantSource, scope_set
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.domain.shapes import TROUBLES, Alert, Notice
from perdure_shared.errors import Refusal
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.options import expect, expect_function, expect_list, expect_text
from perdure_shared.usercode.resources import Lifespan, checked_lifespan
from perdure_shared.wire.notices import Routing
from perdure_workflow.workflow import Workflow

Named = TypeVar("Named", Action[..., Any], Agent, Workflow[Any], Schedule)


class App:
    """All that a deployment serves: its agents, workflows, schedules and channels.

    `actions` are those that workflows call with `step.act`, besides the agents' own.

    `scopes` gives each principal's scopes, as a mapping or a function. Without it, everyone may do everything.

    `tenant` gives each principal's tenant in the same way, or None for staff. Tenants see nothing of each other.
    `alerts` names one channel for `approval`, `in_doubt`, `errored` and `stalled`. As a mapping it names one for each,
    and may also have `question`, and `ended` for the end of every run and turn.

    `lifespan` opens pools and clients before a service is ready, and closes them after its work has ended. Steps, tools
    and actions get what it yields as `ctx.deps`, and hooks as `turn.deps`.
    """

    def __init__(
        self,
        *,
        agents: Iterable[Agent] = (),
        workflows: Iterable[Workflow[Any]] = (),
        scopes: ScopeSource | None = None,
        schedules: Iterable[Schedule] = (),
        channels: Mapping[str, Channel | Callable[[Notice], object]] | None = None,
        alerts: Mapping[Alert, str] | str | None = None,
        actions: Iterable[Action[..., Any]] = (),
        tenant: TenantSource | None = None,
        lifespan: Lifespan | None = None,
    ) -> None:
        self.lifespan = checked_lifespan(lifespan)
        self.agents = _by_name(agents, Agent, "agents", "an Agent")
        self.workflows = _by_name(workflows, Workflow, "workflows", "a function with @workflow")
        self.actions = _by_name(actions, Action, "actions", "a function with @action")
        if not (scopes is None or isinstance(scopes, Mapping) or callable(scopes)):
            raise Refusal("invalid", "scopes: give a mapping from principal to scopes, or a function")
        if isinstance(scopes, dict):
            for principal, held in scopes.items():
                scope_set(held, f"scopes: {principal!r:.80}")
        elif callable(scopes) and not isinstance(scopes, Mapping):
            expect_function(scopes, "scopes", "a principal's name")
        expect(channels, Mapping | None, "channels", "a mapping from name to channel")
        expect(alerts, Mapping | str | None, "alerts", "a channel's name, or a mapping from alert to channel")
        self.scopes = scopes
        self.tenant = _checked_tenants(tenant)
        self.schedules = _by_name(schedules, Schedule, "schedules", "a Schedule")
        self.channels = {check_name(name, "channel"): channel for name, channel in (channels or {}).items()}
        routes = dict.fromkeys(TROUBLES, alerts) if isinstance(alerts, str) else dict(alerts or {})
        self.routing = Routing(frozenset(self.channels), routes)
        self._check_outreach()
        self.check()

    def _check_outreach(self) -> None:
        for name, channel in self.channels.items():
            if not (isinstance(channel, Channel) or callable(channel)):
                raise Refusal("invalid", f"channels: {name!r} is neither a channel, such as Slack(url), nor a function")
            if not isinstance(channel, Channel):
                expect_function(channel, f"channels: {name!r}", "a Notice")
        for alert, name in self.routing.alerts.items():
            if alert not in get_args(Alert):
                raise Refusal("invalid", f"alerts: {alert!r:.80} is not one of {', '.join(get_args(Alert))}")
            expect_text(name, f"alerts: {alert}", optional=True)
            self.routing.check(name, "alerts")
        for schedule in self.schedules.values():
            if self.scopes is not None and schedule.principal is None:
                raise Refusal("invalid", f"schedule {schedule.name!r} needs principal=, since the App has scopes")
            if self.tenant is not None and schedule.principal is None:
                raise Refusal("invalid", f"schedule {schedule.name!r} needs principal=, since the App has tenants")
            if self.tenant is None and schedule.definition.tenant is not None:
                raise Refusal("invalid", f"schedule {schedule.name!r} names a tenant, so the App needs tenant=")

    def check(self) -> None:
        """Also when a service starts, since actions can be added to an agent later."""
        actions: dict[str, Action[..., Any]] = {}
        for action in self._every_action():
            if actions.setdefault(action.name, action).fn is not action.fn:
                raise Refusal("invalid", f"two actions are named {action.name!r}, and would share their ledger keys")
            if action.names_a_scope and self.scopes is None:
                raise Refusal("invalid", f"action {action.name!r} names a scope, so the App needs scopes=")
        self._check_limits()
        guarded = [f"workflow {name!r}" for name, it in self.workflows.items() if it.start_scope]
        guarded += [f"agent {name!r}" for name, it in self.agents.items() if it.submit_scope]
        if guarded and self.scopes is None:
            raise Refusal("invalid", f"{guarded[0]} names a scope, so the App needs scopes=")

    def _check_limits(self) -> None:
        """Those of steps show only as they run."""
        given = [it.limit for it in self.workflows.values()] + [it.limit for it in self.actions.values()]
        for agent in self.agents.values():
            given += [agent.limit, *(tool.limit for tool in agent.tools.values())]
        named: dict[str, Limit] = {}
        for limit in filter(None, given):
            first = named.setdefault(limit.name, limit)
            if (first.terms, first.per) != (limit.terms, limit.per):
                raise Refusal("invalid", f"two limits are named {limit.name!r}, and their numbers differ")

    def _every_action(self) -> Iterator[Action[..., Any]]:
        for agent in self.agents.values():
            yield from (it for it in agent.tools.values() if isinstance(it, Action))
        yield from self.actions.values()

    def actions_for_workflows(self) -> dict[str, Action[..., Any]]:
        return {action.name: action for action in self._every_action()}

    def _runs_code_in(self, service: str) -> bool:
        """A service that runs none of the app's functions needs neither its resources nor their secrets."""
        looks_up = any(not isinstance(it, dict | None) for it in (self.scopes, self.tenant))
        has_functions = any(not isinstance(it, Channel) for it in self.channels.values())
        return looks_up or service in APP_KINDS or (service == "notifier" and has_functions)

    def agents_elsewhere(self) -> set[str]:
        """Agents that this app calls on and does not serve. Another deployment must, or their prompts wait."""
        named = {workflow.agent for workflow in self.workflows.values() if workflow.agent}
        named |= {
            it.agent for agent in self.agents.values() for it in agent.tools.values() if isinstance(it, AgentTool)
        }
        named |= {it.definition.target for it in self.schedules.values() if it.definition.kind == "agent"}
        return named - self.agents.keys()


def _checked_tenants(given: TenantSource | None) -> TenantSource | None:
    if isinstance(given, dict):
        for principal, tenant in given.items():
            check_tenant(tenant, f"tenant: {principal!r:.80}")
    elif callable(given) and not isinstance(given, Mapping):
        expect_function(given, "tenant", "a principal's name")
    else:
        expect(given, Mapping | None, "tenant", "a mapping from principal to tenant, or a function")
    return given


def _by_name(items: Iterable[Named], cls: type[Named], field: str, expected: str) -> dict[str, Named]:
    named: dict[str, Named] = {}
    expect_list(items, field)
    for item in items:
        if not isinstance(item, cls):
            raise Refusal("invalid", f"{field}: {item!r:.80} is not {expected}")
        if named.setdefault(item.name, item) is not item:
            raise Refusal("invalid", f"{field}: two are named {item.name!r}")
    return named

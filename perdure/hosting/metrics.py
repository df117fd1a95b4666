"""Prometheus metrics. Every label comes from the app's own names, so their number is bounded."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from perdure.app import App
from perdure_shared.actions.action import Action
from perdure_shared.domain.address import Address
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Unavailable
from perdure_shared.events import conversations
from perdure_shared.events.event import Event
from perdure_shared.jetstream.admin import queue_state
from perdure_shared.jetstream.host import Host
from perdure_shared.wire.replies import LimitStatus

_MODELS = 50  # a hook can choose any name
_COUNTED = {
    "taken_over": ("takeovers", "Leases taken over from a holder that fell silent."),
    "doubted": ("doubts", "Attempts of actions whose outcome was unknown."),
    "model_failed": ("model_failures", "Model calls that failed."),
}
_OUTCOMES_OF = {
    "workflow": ("completed", "errored", "cancelled"),
    "agent": ("completed", "errored", "aborted", "skipped"),
    "ledger": ("settled", "freed"),
    "channel": ("delivered", "delivery_failed"),
}
_COUNTED_OF = {
    "workflow": ("taken_over",),
    "agent": ("taken_over", "model_failed"),
    "ledger": ("doubted",),
    "channel": ("taken_over",),
}
_OF_LIMITS = {
    "in_use": "Places that are taken under a limit, over all its keys and tenants.",
    "waiting": "Those that wait for a place under it.",
    "wait_seconds": "How long the one that has waited longest has waited.",
}
_BACKLOG = ("approvals_waiting", "actions_in_doubt", "runs_stalled", "deliveries_failed")


def _served(service: str, app: App) -> list[tuple[str, str]]:
    """The kind and the name of all that this service commits to."""
    tools = [tool for agent in app.agents.values() for tool in agent.tools.values()]
    names: dict[str, dict[str, Iterable[str]]] = {
        "agent": {"agent": app.agents, "ledger": [it.name for it in tools if isinstance(it, Action)]},
        "workflow": {"workflow": app.workflows, "ledger": app.actions_for_workflows()},
        "notifier": {"channel": app.channels},
    }
    return [(kind, name) for kind, listed in names.get(service, {}).items() for name in listed]


class Metrics:
    def __init__(self, host: Host, app: App) -> None:
        self._host = host
        self._registry = registry = CollectorRegistry()
        self._models: set[str] = set()
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"perdure_{name}", about, ["kind", "name", *labels], registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"perdure_{name}", about, labels, registry=registry)

        self._outcomes = counter("outcomes", "Ends of runs, turns, actions and attempts to deliver.", "outcome")
        self._tokens = counter("tokens", "Tokens that models used.", "model", "type")
        self._counted = {topic: counter(*described) for topic, described in _COUNTED.items()}
        self._depth = gauge("queue_depth", "Messages that wait for a slot.", "stream", "queue")
        self._in_flight = gauge("queue_in_flight", "Messages that are being worked on.", "stream", "queue")
        self._age = gauge("queue_age_seconds", "How long the first of those that wait has waited.", "stream", "queue")
        has_index = hasattr(host.service, "backlog")
        self._backlog = {name: gauge(name, f"{name.replace('_', ' ').capitalize()}.") for name in _BACKLOG if has_index}
        self._limits = {
            field: gauge(f"limit_{field}", about, "limit") for field, about in _OF_LIMITS.items() if has_index
        }
        host.world.monitor.on_commit.append(self._count)
        self._begin_at_zero(app)

    def _begin_at_zero(self, app: App) -> None:
        """A counter that first appears at 1 shows no increase, so no alert would fire on the first failure."""
        for kind, name in _served(self._host.name, app):
            for outcome in _OUTCOMES_OF[kind]:
                self._outcomes.labels(kind, name, outcome)
            for topic in _COUNTED_OF[kind]:
                self._counted[topic].labels(kind, name)
        for name, agent in getattr(self._host.service, "agents", {}).items():
            for model in filter(None, (agent.model, agent.fallback)):
                self._count_tokens(Address("agent", name, ""), model.name, Usage())

    def _count_tokens(self, address: Address, model: str, usage: Usage) -> None:
        if len(self._models) < _MODELS:
            self._models.add(model)
        label = model if model in self._models else "other"
        for name, count in usage:
            self._tokens.labels(address.kind, address.name, label, name.removesuffix("_tokens")).inc(count)

    def _count(self, address: Address, events: Sequence[Event]) -> None:
        for event in events:
            if event.TOPIC in _OUTCOMES_OF.get(address.kind, ()):
                self._outcomes.labels(address.kind, address.name, event.TOPIC).inc()
            if event.TOPIC in self._counted:
                self._counted[event.TOPIC].labels(address.kind, address.name).inc()
            if isinstance(event, conversations.Replied | conversations.ModelFailed | conversations.Compacted):
                self._count_tokens(address, event.model, event.usage or Usage())

    async def render(self) -> bytes:
        """What cannot be read just now is left out, rather than shown stale."""
        host = self._host
        for gauge in (self._depth, self._in_flight, self._age, *self._limits.values()):
            gauge.clear()
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(3):
                for stream, name in (it.place for it in host.world.monitor.consumers):
                    if not stream.endswith("TIMERS"):  # timers are meant to wait
                        state = await queue_state(host.connection, stream, name)
                        for gauge, value in zip((self._depth, self._in_flight, self._age), state, strict=True):
                            gauge.labels(stream, name).set(value)
                if (backlog := getattr(host.service, "backlog", None)) is not None:
                    for name, count in (await backlog()).items():
                        self._backlog[name].set(count)
                if (limits := getattr(host.service, "limits", None)) is not None:
                    self._show_limits(await limits())
        return generate_latest(self._registry)

    def _show_limits(self, statuses: Sequence[LimitStatus]) -> None:
        now = self._host.world.clock.now()
        by_name: dict[str, list[LimitStatus]] = {}
        for status in statuses:
            by_name.setdefault(status.name, []).append(status)
        for name, parts in by_name.items():
            since = min(it.waiting_since or now for it in parts)
            self._limits["in_use"].labels(name).set(sum(it.in_use for it in parts))
            self._limits["waiting"].labels(name).set(sum(it.waiting for it in parts))
            self._limits["wait_seconds"].labels(name).set((now - since).total_seconds())

"""Prometheus metrics. Every label comes from the app's own names, so their number is bounded."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from perdure_shared.domain.address import Address
from perdure_shared.errors import Unavailable
from perdure_shared.events import conversations
from perdure_shared.events.event import Ended, Event
from perdure_shared.jetstream.admin import queue_state
from perdure_shared.jetstream.host import Host

_MODELS = 50  # a hook can choose any name
_COUNTED = {
    "taken_over": ("takeovers", "Leases taken over from a holder that fell silent."),
    "doubted": ("doubts", "Attempts of actions whose outcome was unknown."),
    "model_failed": ("model_failures", "Model calls that failed."),
}
_OUTCOMES = ("settled", "freed", "delivered", "delivery_failed")
_BACKLOG = ("approvals_waiting", "actions_in_doubt", "runs_stalled", "deliveries_failed")


class Metrics:
    def __init__(self, host: Host) -> None:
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
        host.world.monitor.on_commit.append(self._count)

    def _count(self, address: Address, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Ended) or event.TOPIC in _OUTCOMES:
                self._outcomes.labels(address.kind, address.name, event.TOPIC).inc()
            if event.TOPIC in self._counted:
                self._counted[event.TOPIC].labels(address.kind, address.name).inc()
            if isinstance(event, conversations.Replied | conversations.ModelFailed | conversations.Compacted):
                if len(self._models) < _MODELS:
                    self._models.add(event.model)
                model = event.model if event.model in self._models else "other"
                for name, count in event.usage or ():
                    self._tokens.labels(address.kind, address.name, model, name.removesuffix("_tokens")).inc(count)

    async def render(self) -> bytes:
        """What cannot be read just now is left out, rather than shown stale."""
        host = self._host
        for gauge in (self._depth, self._in_flight, self._age):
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
        return generate_latest(self._registry)

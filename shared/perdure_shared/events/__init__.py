"""The events of the log, by kind of aggregate. A record's `type` is looked up here, and never imported."""

from types import ModuleType

from perdure_shared.events import actions, common, conversations, deliveries, ledger, limiters, runs, schedules, tickets
from perdure_shared.events.event import Event


def _by_topic(*modules: ModuleType) -> dict[str, type[Event]]:
    classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
    return {cls.TOPIC: cls for cls in classes if issubclass(cls, Event) and "TOPIC" in vars(cls)}


EVENTS: dict[str, dict[str, type[Event]]] = {
    "workflow": _by_topic(common, actions, tickets, runs),
    "agent": _by_topic(common, actions, tickets, conversations),
    "ledger": _by_topic(ledger, limiters) | {common.Tombstone.TOPIC: common.Tombstone},
    "channel": _by_topic(common, deliveries),
    "schedule": _by_topic(common, schedules),
}
TOPICS = frozenset(topic for classes in EVENTS.values() for topic in classes)

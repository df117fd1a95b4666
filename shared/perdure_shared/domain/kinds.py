"""The kinds of aggregate. Their events are listed in `events`, and their verbs beside their decisions."""

from typing import Literal, NamedTuple

Kind = Literal["agent", "workflow", "ledger", "channel", "schedule"]


class KindOfAggregate(NamedTuple):
    noun: str  # for one aggregate of the kind
    writers: tuple[str, ...]  # the services that may append to it
    takes_commands: bool = True  # then it has one writer, with a queue of commands and one of work


KINDS: dict[str, KindOfAggregate] = {
    "agent": KindOfAggregate("conversation", ("agent",)),
    "workflow": KindOfAggregate("run", ("workflow",)),
    "ledger": KindOfAggregate("entry", ("agent", "workflow"), takes_commands=False),
    "channel": KindOfAggregate("delivery", ("notifier",)),
    "schedule": KindOfAggregate("schedule", ("notifier",)),
}

# Runs and conversations. The services that have these names run the app's own code.
APP_KINDS: tuple[Kind, ...] = ("agent", "workflow")


def service_of(kind: str) -> str:
    """The one that takes its commands."""
    return KINDS[kind].writers[0]

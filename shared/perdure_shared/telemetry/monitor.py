"""What a process can say about itself: its health, its commits, and what a log line is about."""

import logging
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event

logger = logging.getLogger("perdure")

TROUBLE_SECONDS = 30

log_fields: ContextVar[Mapping[str, str]] = ContextVar("log_fields", default=MappingProxyType({}))


def log_failure(what: str, failure: Failure) -> None:
    """Of the app's own code. The traceback is indented, so that no text in it can pass for a line of the log."""
    if logger.isEnabledFor(logging.WARNING):
        arguments = what, failure.type or failure.code
        record = logger.makeRecord(logger.name, logging.WARNING, "", 0, "%s failed: %s", arguments, None)
        record.exc_text = textwrap.indent(failure.traceback or failure.message, "    ").rstrip()
        logger.handle(record)


class Watched(Protocol):
    @property
    def place(self) -> tuple[str, str]:
        """Its stream and its name."""

    @property
    def is_alive(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...


class Trouble(NamedTuple):
    """Why a service cannot get on."""

    topic: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.message}: {self.remedy}"


@dataclass
class Monitor:
    consumers: list[Watched] = field(default_factory=list)
    leases: dict[Any, None] = field(default_factory=dict)  # each is an engine's `Lease`
    on_commit: list[Callable[[Address, Sequence[Event]], None]] = field(default_factory=list)
    met_newer_at: float | None = None  # when it last reported the work of a newer release
    _troubles: dict[str, tuple[Trouble, float]] = field(default_factory=dict)  # by topic, with when it was last met

    @property
    def troubles(self) -> list[Trouble]:
        """What is no longer met lapses, since nothing may try again to find it mended."""
        since = time.monotonic() - TROUBLE_SECONDS
        return [trouble for trouble, met_at in self._troubles.values() if met_at > since]

    def note(self, trouble: Trouble) -> None:
        if all(known.topic != trouble.topic for known in self.troubles):
            logger.error("%s", trouble)
        self._troubles[trouble.topic] = trouble, time.monotonic()

    def clear(self, topic: str) -> None:
        if (known := self._troubles.pop(topic, None)) is not None:
            logger.info("no longer so: %s", known[0].message)

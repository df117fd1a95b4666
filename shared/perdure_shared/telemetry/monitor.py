"""What a process can say about itself: its consumers' health, its commits, and what a log line is about."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol

from perdure_shared.domain.address import Address
from perdure_shared.events.event import Event

log_fields: ContextVar[Mapping[str, str]] = ContextVar("log_fields", default=MappingProxyType({}))


class Watched(Protocol):
    @property
    def place(self) -> tuple[str, str]:
        """Its stream and its name."""

    @property
    def is_alive(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...


@dataclass
class Monitor:
    consumers: list[Watched] = field(default_factory=list)
    on_commit: list[Callable[[Address, Sequence[Event]], None]] = field(default_factory=list)
    met_newer_at: float | None = None  # when it last reported the work of a newer release

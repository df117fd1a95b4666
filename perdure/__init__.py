"""Durable AI agents and workflows, event-sourced on NATS JetStream."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The names load on first use, so that `perdure --help` need not."""
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    api = import_module("perdure.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))

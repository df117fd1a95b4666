"""Checks what an app is declared with, so that a mistake shows at start-up and not in the middle of a run."""

import inspect
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any

from perdure_shared.errors import Refusal
from perdure_shared.usercode.signatures import accepts


def expect(value: object, kinds: type | UnionType, field: str, expected: str) -> None:
    if not isinstance(value, kinds):
        raise Refusal("invalid", f"{field}: give {expected}, not {_shown(value)}")


def expect_text(value: object, field: str, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    expect(value, str, field, "text")
    assert isinstance(value, str)
    if value != value.encode(errors="replace").decode():
        raise Refusal("invalid", f"{field}: is not valid Unicode")


def checked_scope(value: str | None, field: str) -> str | None:
    expect_text(value, field, optional=True)
    if value == "":
        raise Refusal("invalid", f"{field}: give the name of a scope, or None")
    return value


def expect_flag(value: object, field: str, expected: str = "True or False") -> None:
    if value not in (None, True, False):
        raise Refusal("invalid", f"{field}: give {expected}, not {_shown(value)}")


def expect_list(value: object, field: str) -> None:
    """One text or mapping could be looped over too, but is never what was meant."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise Refusal("invalid", f"{field}: give a list, not {_shown(value)}")


def expect_function(value: Any, field: str, of: str) -> None:
    """Of one argument, and perhaps a `Context`."""
    if not callable(value):
        raise Refusal("invalid", f"{field}: give a function of {of}, not {_shown(value)}")
    if not accepts(value, 1):
        raise Refusal("invalid", f"{field} must be a function of one argument: {of}")


def _shown(value: object) -> str:
    """Only its type, since it may be a secret."""
    if value is None:
        return "None"
    return "a function" if inspect.isroutine(value) else f"a value of type {type(value).__name__}"

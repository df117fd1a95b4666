"""JSON as Perdure reads and stores it: bounded, finite and valid Unicode."""

import codecs
import hashlib
import json
import math
from typing import Any, NamedTuple

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values.files import holds_files

Json = Any  # a value that came from JSON and has no shape known to Perdure
Note = dict[str, Json]  # what a value's JSON leaves out: see `exact/`


class Packed(NamedTuple):
    """A user's value as it is sent and stored."""

    json: Json
    exact: Note | None = None


_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def parse(data: bytes, what: str, *, envelope: int = 0) -> Json:
    """Read JSON from outside. `envelope` is how many levels wrap the values whose nesting is bounded."""
    try:
        value = pydantic_core.from_json(_utf8(data), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(what) from None
        raise Refusal("invalid", f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, str | int):
        _inspect(value, what, limits.VALUE_DEPTH + envelope)
    return value


def _utf8(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _inspect(value: Json, what: str, depth: int) -> None:
    level = [value]
    while level:
        inner: list[Json] = []
        for item in level:
            kind = type(item)
            if kind is dict or kind is list:
                if depth == 0:
                    raise _too_deep(what)
                inner.extend(item.values() if kind is dict else item)
            elif kind is float and math.isinf(item):  # 1e999 is valid JSON, but cannot be written back
                raise Refusal("invalid", f"{what} holds a number too large to represent")
        level = inner
        depth -= 1


def _too_deep(what: str) -> Refusal:
    return Refusal("too_large", f"{what} is nested more than {limits.VALUE_DEPTH} deep")


def dumps(value: Json) -> bytes:
    return pydantic_core.to_json(value)


def check_size(size: int, what: str, limit: int = limits.VALUE_BYTES) -> None:
    if size > limit:
        raise Refusal("too_large", f"{what} is {size:,} bytes, and the limit is {limit:,}")


def digest(*parts: Json) -> str:
    """A stable name for these values, whatever the order of their keys."""
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:32]


def explain(error: ValidationError, root: str = "") -> str:
    """One line that names each field at fault, without quoting values, which may be huge or secret."""
    problems = []
    for problem in _first_problems(error):
        path = ".".join(str(part)[:80] for part in (root, *problem["loc"]) if part != "")
        message = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"]
        message = message.removeprefix("Value error, ")[:500]
        problems.append(f"{path}: {message}" if path else message)
    return "; ".join(problems)


def _first_problems(error: ValidationError) -> list[Json]:
    """There may be millions, which as Python's objects would take gigabytes."""
    if error.error_count() <= 1_000:
        return error.errors(include_input=False, include_url=False)[:10]
    start = error.json(include_input=False, include_url=False, include_context=False)[:100_000]
    return [it for it in pydantic_core.from_json(start, allow_partial=True) if "msg" in it][:10]


def validation_refusal(error: Exception, what: str) -> Refusal:
    """A user's validator may raise anything."""
    problem = explain(error, what) if isinstance(error, ValidationError) else f"{what}: {error!a:.500}"
    return Refusal("invalid", problem)


def to_json(value: object, what: str, adapter: TypeAdapter[Any] | None = None) -> Json:
    """As pydantic writes it: by `adapter`, or else by the value's own type."""
    adapter = adapter or _ANYTHING
    try:
        if adapter is _ANYTHING:
            data = pydantic_core.to_json(value, by_alias=True, round_trip=True)
        else:
            data = adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False)
    except ValueError as error:
        if "depth exceeded" in str(error):
            raise _too_deep(what) from None
        raise Refusal("invalid", f"{what} cannot be stored as JSON: {ascii(str(error))[1:-1]}") from None
    if len(data) > limits.VALUE_BYTES:
        check_size(len(data), what, limits.VALUE_WITH_FILES_BYTES if holds_files(data) else limits.VALUE_BYTES)
    if b'"**********"' in data and _holds_secret(adapter.dump_python(value, warnings=False)):
        raise secret_refusal(what)
    return parse(data, what)


def secret_refusal(what: str) -> Refusal:
    return Refusal("invalid", f"{what} holds a secret, which would be stored as asterisks; pass its name instead")


def _holds_secret(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(map(_holds_secret, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "get_secret_value")


def abridged(value: Json, depth: int = 2) -> Json:
    """With a remark in place of each value that is too long to show."""
    if (size := len(dumps(value))) <= 2_000:
        return value
    if depth and isinstance(value, dict) and len(value) <= 20:
        return {key: abridged(item, depth - 1) for key, item in value.items()}
    return f"(too large to show: {size:,} bytes)"

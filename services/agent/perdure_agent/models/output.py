"""Typed output: checking a sender's JSON Schema, offering it to the model, and validating the answer."""

import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from pydantic_core import from_json
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.usercode.tool import OUTPUT_TOOL, as_object
from perdure_shared.values.json import Json, check_size, dumps, parse

Schema = dict[str, Json]

_WRAPPED = "The answer, under `value`."
_CHECK_SECONDS = 2
_FENCED = re.compile(r"```(?:json)?\s*\n(.*)\n\s*```", re.DOTALL)


def subschemas(schema: Json) -> Iterator[Json]:
    yield schema
    if isinstance(schema, dict):
        for inner in DRAFT202012.subresources_of(schema):
            yield from subschemas(inner)


def check_schema(schema: Schema) -> None:
    data = dumps(schema)
    check_size(len(data), "output_schema", limits.SCHEMA_BYTES)
    _check(data)


@lru_cache(maxsize=128)
def _check(data: bytes) -> None:
    schema = from_json(data)
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker([]))
        resolver = Registry[Json]().resolver_with_root(DRAFT202012.create_resource(schema))
        for part in subschemas(schema):
            if isinstance(part, dict):
                _check_part(part, resolver)
    except SchemaError as error:
        raise Refusal("invalid", f"output_schema{error.json_path[1:]}: {error.message:.300}") from None
    except (regex.error, re.error) as error:
        raise Refusal("invalid", f"output_schema: a pattern is not a regular expression: {error}") from None
    except RecursionError:
        raise Refusal("too_large", "output_schema is nested too deep") from None


def _check_part(part: Schema, resolver: Any) -> None:
    if "pattern" in part:
        regex.compile(part["pattern"])
    for pattern in part.get("patternProperties", ()):
        re.compile(pattern)
    for reference in filter(None, (part.get("$ref"), part.get("$dynamicRef"))):
        try:
            target = resolver.lookup(reference)  # the registry has no way to retrieve, so nothing is ever fetched
            if not isinstance(target.contents, dict | bool):
                raise TypeError
        except (Unresolvable, ValueError, TypeError):
            raise Refusal("invalid", f"output_schema: $ref {reference!r:.200} is not within the schema") from None


_deadline: ContextVar[float] = ContextVar("deadline")


def _time_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _pattern(validator: Any, pattern: str, instance: Json, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not regex.search(pattern, instance, timeout=_time_left()):
        yield ValidationError(f"{instance!r:.100} does not match {pattern!r}")


def _ref(validator: Any, reference: str, instance: Json, schema: Schema) -> Any:
    _time_left()
    return Draft202012Validator.VALIDATORS["$ref"](validator, reference, instance, schema)


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, "$ref": _ref})  # type: ignore[no-untyped-call]
_FORMATS = FormatChecker(["date", "uuid"])


@lru_cache(maxsize=128)
def _validator(schema: bytes) -> Any:
    ours = {key: value for key, value in from_json(schema).items() if key != "$schema"}
    return _Validator(ours, registry=Registry(), format_checker=_FORMATS)


def problems(answer: Json, schema: Schema) -> str | None:
    """What is wrong with the answer. The schema is a sender's, so its patterns and references run against a clock."""
    _deadline.set(time.thread_time() + _CHECK_SECONDS)
    try:
        errors = list(islice(_validator(dumps(schema)).iter_errors(answer), 10))
    except (TimeoutError, RecursionError):
        return "the schema is too costly to check against this answer"
    except Exception as error:  # such as a $ref to something that only looks like a schema
        return f"the schema cannot be applied: {error!r:.200}"
    return "; ".join(f"{error.json_path:.200}: {error.message[-300:]}" for error in errors) or None


def from_text(text: str) -> Json:
    fenced = _FENCED.search(text) if not text.lstrip().startswith(("{", "[", '"')) else None
    return parse((fenced[1] if fenced else text).encode(), "the answer")


def output_tool(schema: Schema) -> dict[str, Json]:
    """A tool's input must be a plain object, so any other answer goes under `value`."""
    description = "Give your final answer. Call this once, when you are done, instead of answering in text."
    if (root := as_object(schema)) is not None:
        return {"name": OUTPUT_TOOL, "description": description, "input_schema": root}
    moved = from_json(dumps(schema))
    definitions = {"$defs": moved.pop("$defs")} if "$defs" in moved else {}
    for part in subschemas({"not": moved, **definitions}):
        reference = part.get("$ref", "") if isinstance(part, dict) else ""
        if (reference == "#" or reference.startswith("#/")) and not reference.startswith("#/$defs/"):
            part["$ref"] = f"#/properties/value{reference[1:]}"
    wrapper = {"type": "object", "description": _WRAPPED, "properties": {"value": moved}, "required": ["value"]}
    return {"name": OUTPUT_TOOL, "description": description, "input_schema": wrapper | definitions}


def from_tool_input(input: dict[str, Json], schema: Schema) -> Json:
    return input if as_object(schema) is not None else input.get("value", input)


def as_tool_input(answer: Json, tool: dict[str, Json]) -> Json:
    return {"value": answer} if tool["input_schema"].get("description") == _WRAPPED else answer

"""The helper process that applies JSON Schemas. It imports nothing of Perdure's, so that it starts quickly.

A schema is a program, and a sender writes it. So no keyword is guarded here: the kernel bounds the whole process.

A question is two lines of JSON: a schema, and an answer to hold to it. A blank second line asks about the schema
itself. The reply is one line, with a `Finding`.
"""

import json
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema_specifications import REGISTRY as META_SCHEMAS  # type: ignore[import-untyped]
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

_FORMATS = FormatChecker(["date", "uuid"])
_OLDER_DRAFTS = {
    "json-schema.org/draft-04/schema": (DRAFT4, validators.Draft4Validator),
    "json-schema.org/draft-06/schema": (DRAFT6, validators.Draft6Validator),
    "json-schema.org/draft-07/schema": (DRAFT7, validators.Draft7Validator),
    "json-schema.org/draft/2019-09/schema": (DRAFT201909, validators.Draft201909Validator),
}


class Finding(NamedTuple):
    problem: str | None = None
    is_too_costly: bool = False


TOO_COSTLY = Finding(is_too_costly=True)


class _OutOfTime(BaseException):
    pass


def subschemas(schema: Any) -> Iterator[Any]:
    yield schema
    if isinstance(schema, dict):
        for inner in DRAFT202012.subresources_of(schema):
            yield from subschemas(inner)


def _draft_of(schema: dict[str, Any]) -> tuple[Specification[Any], Any]:
    declared = str(schema.get("$schema")).partition("://")[2].removesuffix("#")
    return _OLDER_DRAFTS.get(declared, (DRAFT202012, Draft202012Validator))


def specification_of(schema: dict[str, Any]) -> Specification[Any]:
    return _draft_of(schema)[0]


def is_of_the_current_dialect(schema: dict[str, Any]) -> bool:
    return Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema)


def examine(schema: bytes, answer: bytes) -> Finding:
    try:
        return Finding(_fault_of_answer(schema, json.loads(answer)) if answer else _fault_of_schema(json.loads(schema)))
    except RecursionError:
        return TOO_COSTLY
    except MemoryError:
        raise
    except Exception as error:  # such as a $ref to something that only looks like a schema
        return Finding(f"{'the schema' if answer else ':'} cannot be applied: {error!a:.200}")


def _fault_of_schema(schema: Any) -> str | None:
    """As it reads after the name of the schema's field."""
    specification, validator = _draft_of(schema)
    try:
        validator.check_schema(schema, format_checker=FormatChecker([]))
    except SchemaError as error:
        return f"{error.json_path[1:300]}: {error.message:.300}"
    root = specification.create_resource(schema)
    fault = _fault_of_part(root, META_SCHEMAS.resolver_with_root(root))
    return fault and f": {fault}"


def _fault_of_part(resource: Any, resolver: Any) -> str | None:
    """The resolver goes along, since an `$id` changes what the references below it mean."""
    if not isinstance(part := resource.contents, dict):
        return None
    fault = _fault_of_patterns(part) or _fault_of_references(part, resolver)
    for inner in resource.subresources():
        fault = fault or _fault_of_part(inner, resolver.in_subresource(inner))
    return fault


def _fault_of_patterns(part: dict[str, Any]) -> str | None:
    try:
        regex.compile(part.get("pattern", ""))
        for pattern in part.get("patternProperties", ()):
            re.compile(pattern)
    except (regex.error, re.error) as error:
        return f"a pattern is not a regular expression: {error!s:.300}"
    return None


def _fault_of_references(part: dict[str, Any], resolver: Any) -> str | None:
    for reference in filter(None, (part.get("$ref"), part.get("$dynamicRef"))):
        with suppress(Unresolvable, ValueError, TypeError):
            target = resolver.lookup(reference)  # the registry has no way to retrieve, so nothing is ever fetched
            if isinstance(target.contents, dict | bool):
                continue
        return f"$ref {reference!r:.200} is not within the schema"
    return None


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """`regex` knows Unicode's classes, as pydantic does, and `re` does not."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError(f"{instance!r:.100} does not match {pattern!r}")


@cache
def _with_our_patterns(stock: Any) -> Any:
    return validators.extend(stock, {"pattern": _pattern})  # type: ignore[no-untyped-call]


@lru_cache(maxsize=128)
def _validator(data: bytes) -> Any:
    schema = json.loads(data)
    validator = _with_our_patterns(_draft_of(schema)[1])
    schema.pop("$schema", None)  # or a reference to the root would lead back to the stock validator
    return validator(schema, registry=Registry(), format_checker=_FORMATS)


def _fault_of_answer(schema: bytes, answer: Any) -> str | None:
    errors = islice(_validator(schema).iter_errors(answer), 10)
    return "; ".join(f"{error.json_path:.200}: {error.message[-300:]}" for error in errors) or None


def _examine_within(seconds: float, schema: bytes, answer: bytes) -> Finding:
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds + 1)  # which kills it, should it not heed the other
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            return examine(schema, answer)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return TOO_COSTLY


def _interrupt(number: int, frame: object) -> None:
    raise _OutOfTime


def _serve(seconds: float, memory: int) -> None:
    """Out of memory it ends, and so frees its caches. Its parent takes that for the reply."""
    with suppress(ValueError):  # macOS has no such limit; there, only the time bounds it
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    signal.signal(signal.SIGPROF, _interrupt)
    examine(b'{"type": "object"}', b"")  # what the libraries load late is not the first question's cost
    print(flush=True)
    while schema := sys.stdin.buffer.readline():
        print(json.dumps(_examine_within(seconds, schema, sys.stdin.buffer.readline().strip())), flush=True)


if __name__ == "__main__":
    with suppress(MemoryError, BrokenPipeError):
        _serve(float(sys.argv[1]), int(sys.argv[2]))

"""One spelling for each value, so that `50` and `50.00` are the same key. Stored keys depend on it for ever."""

import dataclasses
import json
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum

from pydantic import BaseModel

from perdure_shared.values.codec import offer
from perdure_shared.values.json import Json, digest, to_json


def fingerprint(*values: object) -> str:
    return digest(*map(canonical, values))


def own_key(action: str, ref: str) -> str:
    """Of a call whose action has no `once_per`."""
    return fingerprint(action, "call", ref)


def canonical(value: object) -> Json:
    match value:
        case Enum():
            return canonical(value.value)
        case None | bool() | str():
            return value
        case int() | float() | Decimal():
            return {"number": _number(Decimal(str(value)))}
        case datetime() if value.tzinfo is not None:
            return value.astimezone(UTC).isoformat()
        case bytes():
            return offer(value, "the key").json
        case BaseModel():
            return canonical(dict(value))
        case Mapping():
            return {
                "object": sorted(([canonical(key), canonical(item)] for key, item in value.items()), key=json.dumps)
            }
        case Set():
            return sorted(map(canonical, value), key=json.dumps)
        case list() | tuple():
            return [canonical(item) for item in value]
    if dataclasses.is_dataclass(value):
        return canonical({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return to_json(value, "the key")


def _number(number: Decimal) -> str:
    """Not `normalize()`, which rounds to the context's precision."""
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return str(number)
    text = "".join(map(str, digits))
    significant = text.rstrip("0")
    return f"{'-' * sign}{significant}e{exponent + len(text) - len(significant)}" if significant else "0"

"""Which schemas a provider's native structured output can take. Bounds are described to it, and checked by Perdure."""

from perdure_agent.models.schema_helper import subschemas
from perdure_agent.models.tool_schemas import Schema
from perdure_shared import limits
from perdure_shared.values.json import Json

_NOT_NATIVE = {
    "not",
    "allOf",
    "if",
    "prefixItems",
    "patternProperties",
    "dependentSchemas",
    "$dynamicRef",
    "definitions",
}


def is_closed_object(schema: Schema) -> bool:
    """It has no recursion, open objects or untyped values."""
    return schema.get("type") == "object" and _is_closed(schema, schema, (), [2_000])


def _is_closed(part: Json, root: Schema, within: tuple[str, ...], visits: list[int]) -> bool:
    for inner in subschemas({key: value for key, value in part.items() if key != "$defs"}):
        visits[0] -= _cost_of_visit(inner)
        if inner is False:
            continue
        if inner is True or visits[0] < 0 or not _NOT_NATIVE.isdisjoint(inner):
            return False
        if inner.get("$id") not in (None, root.get("$id")):  # it changes what the references in it mean
            return False
        if (reference := inner.get("$ref")) is not None:
            target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
            if reference in within or len(within) == limits.VALUE_DEPTH or not isinstance(target, dict):
                return False
            if not _is_closed(target, root, (*within, reference), visits):
                return False
        elif not _is_plain(inner):
            return False
    return True


def _cost_of_visit(part: Json) -> int:
    return 1 + (len(part) + len(part.get("enum", ()))) // 16 if isinstance(part, dict) else 1


def _is_plain(part: Schema) -> bool:
    kinds = part.get("type", [])
    if "anyOf" in part or "oneOf" in part:
        return not kinds and "properties" not in part
    if "enum" in part or "const" in part:
        values = part.get("enum", [part.get("const")])
        return bool(values) and not any(isinstance(value, dict | list) for value in values)
    if "object" in kinds and (part.get("additionalProperties", False) is not False or not part.get("properties")):
        return False
    return bool(kinds) and ("array" not in kinds or "items" in part)

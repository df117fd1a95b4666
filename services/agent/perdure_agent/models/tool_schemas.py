"""A JSON Schema as a model is told it. Inputs and answers are held to the original."""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from pydantic_core import from_json
from referencing.jsonschema import DRAFT202012

from perdure_agent.models.schema_helper import specification_of
from perdure_shared.values.json import Json, dumps

Schema = dict[str, Json]

_UNIONS = ("anyOf", "oneOf", "allOf")
_BRANCHES = 200
_ANCHOR = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def own_parts(schema: Json) -> Iterator[Schema]:
    """The subschemas in which a reference that begins with `#` means this schema."""
    if isinstance(schema, dict):
        yield schema
        for inner in DRAFT202012.subresources_of(schema):
            if isinstance(inner, dict) and "$id" not in inner:
                yield from own_parts(inner)


def in_current_dialect(schema: Schema) -> Schema:
    """Providers take draft 2020-12. A schema that reads the same in it stays as it is."""
    if specification_of(schema) is DRAFT202012:
        return schema
    modern: Schema = from_json(dumps(schema))
    _modernize(modern)
    return schema if modern == schema else {key: value for key, value in modern.items() if key != "$schema"}


def _modernize(part: Json) -> None:
    if not isinstance(part, dict):
        return
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if "additionalItems" in part:
            part["items"] = part.pop("additionalItems")
    for name, needs in part.pop("dependencies", {}).items():
        part.setdefault("dependentRequired" if isinstance(needs, list) else "dependentSchemas", {})[name] = needs
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)
    if isinstance(part.get("id"), str):
        part["$id"] = part.pop("id")
    part.pop("$recursiveAnchor", None)
    if "$recursiveRef" in part:
        part["$ref"] = part.pop("$recursiveRef")
    if str(part.get("$id")).startswith("#") and _ANCHOR.fullmatch(fragment := part.pop("$id")[1:]):
        part["$anchor"] = fragment
    if isinstance(reference := part.get("$ref"), str):
        part["$ref"] = _in_new_words(reference)
    for inner in DRAFT202012.subresources_of(part):
        _modernize(inner)


def _in_new_words(reference: str) -> str:
    steps = reference.split("/")
    for index in range(1, len(steps) - 1):
        if steps[index] == "items" and steps[index + 1].isdigit():
            steps[index] = "prefixItems"
    return "/".join(steps)


def with_its_fields(schema: Schema) -> Schema:
    """A tool's input must be a plain object. So a union at the top becomes all its fields, and a remark."""
    root = _resolved(schema, schema)
    flat = {key: value for key, value in root.items() if key not in _UNIONS} | {"type": "object"}
    if root.keys().isdisjoint(_UNIONS):
        return flat
    fields: dict[str, list[Json]] = {}
    for branch in _branches(root, schema):
        for name, field in branch.get("properties", {}).items():
            if field not in fields.setdefault(name, []):
                fields[name].append(field)
    flat["properties"] = {name: forms[0] if len(forms) == 1 else {"anyOf": forms} for name, forms in fields.items()}
    musts = [root, *(_resolved(it, schema) for it in root.get("allOf", ()))]
    if required := list(dict.fromkeys(name for it in musts for name in it.get("required", ()))):
        flat["required"] = required
    rules = {key: root[key] for key in _UNIONS if key in root}
    remark = f"The input must also fit this JSON Schema: {dumps(rules).decode()}"
    return flat | {"description": f"{root.get('description', '')}\n\n{remark}".strip()}


def _branches(root: Schema, schema: Schema) -> list[Schema]:
    found = [root]
    for branch in found:
        inner = [_resolved(it, schema) for key in _UNIONS for it in branch.get(key, ())]
        found += inner[: _BRANCHES - len(found)]
    return found


def _resolved(part: Json, schema: Schema) -> Schema:
    """With what its `$ref` names in place of that, if it is one of the schema's definitions."""
    if not isinstance(part, dict):
        return {}
    group, _, name = unquote(part.get("$ref", "")).removeprefix("#/").partition("/")
    target = schema.get(group, {}).get(name) if group in ("$defs", "definitions") else None
    return target | {key: it for key, it in part.items() if key != "$ref"} if isinstance(target, dict) else part


def with_properties_renamed(schema: Schema, names: dict[str, str]) -> Schema:
    renamed: Schema = from_json(dumps(schema))
    for keyword in ("properties", "dependentRequired", "dependentSchemas"):
        if keyword in renamed:
            renamed[keyword] = {names.get(name, name): it for name, it in renamed[keyword].items()}
    for listed in (renamed.get("required", []), *renamed.get("dependentRequired", {}).values()):
        listed[:] = [names.get(name, name) for name in listed]
    for part in own_parts(renamed):
        steps = part.get("$ref", "").split("/")
        if steps[:2] == ["#", "properties"] and len(steps) > 2:
            name = unquote(steps[2]).replace("~1", "/").replace("~0", "~")
            part["$ref"] = "/".join([*steps[:2], quote(names[name]) if name in names else steps[2], *steps[3:]])
    return renamed

"""A form from a JSON Schema, and a value from what that form sends. The services do the validating."""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from typing import Literal

from perdure_shared.domain.address import escape
from perdure_shared.errors import Refusal
from perdure_shared.values.files import FILE_TYPE
from perdure_shared.values.json import Json, dumps, parse

Kind = Literal["text", "number", "choice", "date", "time", "date-time", "file", "object", "list", "json", "nothing"]
Given = dict[str, str]

AS_JSON = ":json"  # after a form's name: the whole value, in place of its fields

_DEPTH = 6
_FIELDS = 300
_SKETCH_DEPTH = 2
_SKETCH_CHARACTERS = 500
_NUMBERS = {"integer", "number"}
_FORMATS: dict[str, Kind] = {"date": "date", "time": "time", "date-time": "date-time"}
_TYPES_OF: dict[type, set[str]] = {
    str: {"string"},
    int: _NUMBERS,
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_BLANK: Json = object()


@dataclass(frozen=True)
class Field:
    kind: Kind
    label: str
    is_required: bool = False
    is_nullable: bool = False
    hint: str = ""
    choices: tuple[tuple[str, str], ...] = ()  # the JSON of each, and its label
    parts: dict[str, "Field"] = field(default_factory=dict)  # of an object
    item: "Field | None" = None  # of a list
    types: frozenset[str] = frozenset()  # that fit it, in JSON Schema's words; none if any does

    @property
    def takes_text(self) -> bool:
        return not self.types or "string" in self.types

    @property
    def has_times(self) -> bool:
        return self.kind == "date-time" or any(it.has_times for it in (*self.parts.values(), self.item) if it)


def name_of(name: str, key: object) -> str:
    return f"{name}.{escape(str(key))}"


def label_of(key: str) -> str:
    words = key.replace("_", " ").strip()
    return words[:1].upper() + words[1:] if words else dumps(key).decode()


def field_of(schema: Json, label: str) -> Field:
    """What no field suits, such as a union or a type that holds itself, is typed as JSON."""
    definitions = schema.get("$defs", {})
    room = _FIELDS

    def resolved(it: Json) -> Json:
        it = it if isinstance(it, dict) else {}
        return definitions.get(str(it.get("$ref")).removeprefix("#/$defs/"), {}) | it

    def sketch(it: Json, depth: int) -> str:
        it = resolved(it)
        if "const" in it or "enum" in it:
            return " | ".join(json for json, _ in _choices(it))
        if depth and (options := it.get("anyOf") or it.get("oneOf")):
            return " | ".join(sketch(option, depth - 1) for option in options)
        if depth and (parts := it.get("properties")):
            return "{" + ", ".join(f'"{key}": {sketch(part, depth - 1)}' for key, part in parts.items()) + "}"
        if depth and it.get("type") == "array":
            return f"[{', '.join(sketch(item, depth - 1) for item in it.get('prefixItems') or [it.get('items')])}]"
        return str(it.get("type", "…"))

    def build(given: Json, label: str, is_required: bool, above: tuple[Json, ...]) -> Field:
        nonlocal room
        room -= 1
        given = resolved(given)
        every = [resolved(it) for it in given.get("anyOf") or given.get("oneOf") or [given]]
        options = [it for it in every if it.get("type") != "null"]
        types = frozenset(str(it["type"]) for it in every) if all("type" in it for it in every) else frozenset()
        plain = Field(_kind_of(options), label, is_required, len(options) < len(every), _hint(given), types=types)
        if plain.kind == "json" and (shape := sketch(given, _SKETCH_DEPTH)) != "…":
            return replace(plain, hint=f"{plain.hint} Its shape: {shape[:_SKETCH_CHARACTERS]}".strip())
        if plain.kind == "choice":
            return replace(plain, choices=_choices(options[0]))
        if plain.kind not in ("object", "list"):
            return plain
        (only,) = options
        if room < 0 or len(above) >= _DEPTH or (only.get("$ref") and only["$ref"] in above):
            return replace(plain, kind="json")
        above = (*above, only.get("$ref"))
        if plain.kind == "list":
            return replace(plain, item=build(only["items"], "Item", False, above))
        required = only.get("required", ())
        parts = {key: build(it, _title(key, it), key in required, above) for key, it in only["properties"].items()}
        return replace(plain, parts=parts)

    whole = build(schema, label, False, ())
    return replace(whole, is_required=whole.kind == "object" and not whole.is_nullable)


def _title(key: str, schema: Json) -> str:
    """Unless the app wrote one, a title is only the key in capitals."""
    title = str(schema.get("title", "")) if isinstance(schema, dict) else ""
    return label_of(key) if title.lower() in ("", label_of(key).lower()) else title


def _hint(schema: Json) -> str:
    description = str(schema.get("description", ""))
    default = schema.get("default")
    if any(it.get("format") == "duration" for it in schema.get("anyOf", [schema]) if isinstance(it, dict)):
        description += " Such as PT90S, PT2H or P3D."
    return description if default in (None, "", [], {}) else f"{description} Default: {_shown(default)}".strip()


def _shown(value: Json) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else dumps(value).decode()


def _kind_of(options: list[Json]) -> Kind:
    if not options:
        return "nothing"
    types = {str(it.get("type")) for it in options}
    if len(options) > 1:
        if types == {"string", "number"}:  # a Decimal, which is exact as text
            return "text"
        return "number" if types <= _NUMBERS else "json"
    (only,) = options
    if "enum" in only or "const" in only or types == {"boolean"}:
        return "choice"
    if types == {"string"}:
        return _FORMATS.get(str(only.get("format")), "text")
    if types == {"object"} and isinstance(properties := only.get("properties"), dict) and properties:
        return "file" if properties.get("type", {}).get("const") == FILE_TYPE else "object"
    if types == {"array"} and only.get("items"):
        return "list"
    return "number" if types <= _NUMBERS else "json"


def _choices(schema: Json) -> tuple[tuple[str, str], ...]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", [True, False])
    return tuple((dumps(it).decode(), _shown(it)) for it in values)


# From a form to a value


def value_of(it: Field, name: str, given: Given, zone: tzinfo | None) -> Json:
    if typed := given.get(name + AS_JSON, "").strip():
        return parse(typed.encode(), f"{it.label}, as JSON,")
    if (value := _read(it, name, given, zone)) is not _BLANK:
        return value
    return _filled(it, {}) if it.kind == "object" else None  # and then a default applies


def edit_of(it: Field, name: str, given: Given, zone: tzinfo | None) -> Json:
    """A field that was emptied holds what is empty."""
    value = _read(it, name, given, zone)
    return _filled(it, {}) if value is _BLANK else value


def indexes_in(name: str, given: Given) -> list[int]:
    """Of the items of a list that were sent."""
    found = (key.removeprefix(f"{name}.").partition(".")[0] for key in given if key.startswith(f"{name}."))
    return sorted({int(it) for it in found if it.isascii() and it.isdecimal() and len(it) < 9})


def _read(it: Field, name: str, given: Given, zone: tzinfo | None) -> Json:
    if it.kind == "object":
        values = {key: _read(part, name_of(name, key), given, zone) for key, part in it.parts.items()}
        values = {key: value for key, value in values.items() if value is not _BLANK}
        return _filled(it, values) if values else _BLANK
    if it.item is not None:
        items = (_read(it.item, name_of(name, index), given, zone) for index in indexes_in(name, given))
        return [item for item in items if item is not _BLANK] or _BLANK
    if not (text := given.get(name, "")) or (it.kind != "text" and not text.strip()):
        return _BLANK
    try:
        return _from_text(it, text, zone)
    except (ValueError, OverflowError):
        raise Refusal("invalid", f"{it.label}: {text!r:.80} is not a {it.kind.replace('-', ' and ')}") from None


def _filled(it: Field, values: dict[str, Json]) -> Json:
    """What blanks stand for, where something has to be given."""
    if it.is_nullable and not values:
        return None
    if it.kind == "list":
        return []
    if it.kind != "object":
        return "" if it.kind == "text" else None
    blanks = {key: part for key, part in it.parts.items() if part.is_required and key not in values}
    can_be_blank = {key for key, part in blanks.items() if part.is_nullable or part.kind in ("list", "object")}
    values = values | {key: _filled(blanks[key], {}) for key in can_be_blank}
    return {key: values[key] for key in it.parts if key in values}


def _from_text(it: Field, text: str, zone: tzinfo | None) -> Json:
    match it.kind:
        case "number" if text.strip().lstrip("+-").isdecimal():
            return int(text)
        case "number" if math.isfinite(number := float(text)):
            return number
        case "number":
            raise ValueError(text)
        case "date-time":
            return datetime.fromisoformat(text).replace(tzinfo=zone).isoformat().replace("+00:00", "Z")
        case "json" if it.takes_text:
            return _json_or_text(it, text)
        case "json" | "choice" | "file":
            return parse(text.encode(), it.label)
    return text


def _json_or_text(it: Field, text: str) -> Json:
    """Text, unless it is JSON of a type that fits. What begins as an object was surely meant as one."""
    try:
        value = parse(text.encode(), it.label)
    except Refusal:
        if text.lstrip().startswith(("{", '["', "[{")):
            raise
        return text
    return value if not it.types or not it.types.isdisjoint(_TYPES_OF[type(value)]) else text


# From a value to a form


def filled_in(it: Field, name: str, value: Json) -> tuple[Field, Given]:
    """For editing, with its times in UTC. If its fields would not give the very same value back, it is as JSON."""
    try:
        given = _written(it, name, value)
        if dumps(edit_of(it, name, given, UTC)) == dumps(value):
            return it, given
    except (Refusal, AttributeError, KeyError, TypeError, ValueError):
        pass
    return replace(it, kind="json", parts={}, item=None, types=frozenset()), {name: dumps(value).decode()}


def _written(it: Field, name: str, value: Json) -> Given:
    if value is None:
        return {}
    if it.kind in ("object", "list"):
        entries = value.items() if it.item is None else enumerate(value)
        written = (_written(it.item or it.parts[str(key)], name_of(name, key), entry) for key, entry in entries)
        return {key: text for part in written for key, text in part.items()}
    if it.kind == "date-time":
        return {name: f"{datetime.fromisoformat(value):%Y-%m-%dT%H:%M:%S}"}
    if it.kind in ("text", "date", "time"):
        return {name: value.replace("\r", "").replace("\0", "")}  # which no browser would send back
    if it.kind == "choice" and dumps(value).decode() not in dict(it.choices):
        raise ValueError(value)
    return {name: dumps(value).decode()}

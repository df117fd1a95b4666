"""Reads what a page's forms send, and makes a form of a workflow's input schema."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from perdure_console.web.session import InSession
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, dumps, parse


async def _form(request: Request, session: InSession) -> dict[str, str]:
    """Each form has a key of its own, so sending it twice acts once."""
    fields = await read(request)
    session.key = fields.pop("key", None)
    return fields


async def read(request: Request) -> dict[str, str]:
    try:
        pairs = parse_qsl((await request.body()).decode(errors="replace"), max_num_fields=1_000)
    except ValueError:
        raise Refusal("invalid", "the form has too many fields") from None
    return {name: value.replace("\r\n", "\n") for name, value in pairs}


Form = Annotated[dict[str, str], Depends(_form)]


def json_in(form: dict[str, str], name: str) -> Json:
    return parse(text.encode(), name) if (text := form.get(name, "").strip()) else None


def metadata_from(tags: Iterable[str]) -> dict[str, Json]:
    """Each is `key=value`, with JSON or else text for its value."""
    pairs = (tag.partition("=") for tag in tags if tag.strip())
    return {key.strip(): json_or_text(value.strip()) for key, _, value in pairs}


def json_or_text(text: str) -> Json:
    try:
        return parse(text.encode(), "value")
    except Refusal:
        return text


class Field(NamedTuple):
    """`kind` is `text`, `number`, `choice` or `json`. All but text are sent as JSON."""

    name: str
    label: str
    kind: str
    required: bool
    hint: str
    choices: list[tuple[str, str]]


def fields_of(schema: Json) -> list[Field]:
    """One for each property of an object. Anything else is one field, named `input`."""
    if "properties" not in schema:
        return [_field("input", "Input", schema, schema, required=False)]
    required = schema.get("required", ())
    return [
        _field(f"input.{name}", it.get("title", name), it, schema, name in required)
        for name, it in schema["properties"].items()
    ]


def _field(name: str, label: str, schema: Json, root: Json, required: bool) -> Field:
    default = f"Default: {dumps(schema['default']).decode()}" if schema.get("default") is not None else ""
    hint = " ".join(filter(None, [schema.get("description"), default]))
    options = [it for it in schema.get("anyOf", [schema]) if it.get("type") != "null"]
    options = [root.get("$defs", {}).get(it.get("$ref", "").removeprefix("#/$defs/"), it) for it in options]
    types, only = {str(it.get("type")) for it in options}, options[0] if len(options) == 1 else {}
    if values := only.get("enum") or [True, False] * (types == {"boolean"}):
        choices = [
            (dumps(it).decode(), {True: "yes", False: "no"}[it] if isinstance(it, bool) else str(it)) for it in values
        ]
        return Field(name, label, "choice", required, hint, choices)
    is_text = "string" in types and types <= {"string", "number"}  # a Decimal is either, and exact as text
    return Field(
        name, label, "text" if is_text else "number" if types <= {"integer", "number"} else "json", required, hint, []
    )


def input_from(form: dict[str, str], schema: Json) -> Json:
    given = {
        field.name.removeprefix("input."): form[field.name] if field.kind == "text" else json_in(form, field.name)
        for field in fields_of(schema)
        if field.name in form
    }
    return given if "properties" in schema else given.get("input")

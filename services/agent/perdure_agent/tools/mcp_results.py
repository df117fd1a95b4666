"""What an MCP tool returned, as a tool's output: text, or JSON, or a list of texts and `File`s."""

import base64
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from perdure_shared.errors import Refusal
from perdure_shared.values.files import File
from perdure_shared.values.json import Json, dumps


def output_of(result: Any) -> object:
    parts = [part for part in map(_part, result.content) if part != ""]
    texts = [it for it in parts if isinstance(it, str)]
    structured = result.structured_content
    if not parts:
        return "" if structured in (None, {"result": ""}) else structured
    if structured is not None and not _repeats(structured, texts):
        parts.append(dumps(structured).decode())
    return parts if any(isinstance(it, File) for it in parts) else "\n".join(map(str, parts))


def text_of_error(result: Any) -> str:
    return "\n".join(str(_part(it)) for it in result.content) or "the tool failed, and did not say why"


def _part(part: Any) -> str | File:
    inner = getattr(part, "resource", part)
    if (text := getattr(inner, "text", None)) is not None:
        return str(text)
    media_type = getattr(inner, "mime_type", None)
    uri = getattr(inner, "uri", None)
    if (data := getattr(inner, "data", None) or getattr(inner, "blob", None)) is not None:
        with suppress(Refusal, ValueError):  # such as audio
            return File(base64.b64decode(data), media_type, name=uri and str(uri))
    return f"({part.type} {uri or media_type})"


def _repeats(structured: Json, texts: list[str]) -> bool:
    """Servers are meant to give it as text too. What is no object, they put under `result`."""
    values = list(map(_as_json, texts))
    if structured in values:
        return True
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    return is_wrapped and structured["result"] in (*texts, *values, texts, values)


def _as_json(text: str) -> Json:
    with suppress(ValueError):
        return from_json(text)
    return text

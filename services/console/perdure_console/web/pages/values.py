"""The rest of whatever another page has cut short: one value, a page at a time, or a file in it."""

import base64
from collections.abc import Sequence
from itertools import islice
from urllib.parse import quote

from fastapi.responses import Response

from perdure_console.outline import FileIn, Outline, entries_in, file_in, outline
from perdure_console.tables.selection import Page
from perdure_console.web.visit import Visit
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, dumps

_PAGE_CHARACTERS = 50_000
_PAGE_ENTRIES = 100
_ENTRY_CHARACTERS = 3_000


def show(visit: Visit, value: Json, number: int, *, title: str, back: str, exact: bool = False) -> Response:
    """The parameters `part` lead into it, and `as` may be `json` or `text`."""
    parameters = visit.request.query_params
    parts = parameters.getlist("part")
    value = _part_of(value, parts)
    if parameters.get("as") == "json":
        return _attachment(dumps(value), "application/json", "value.json")
    if (file := file_in(value, blocks_too=not exact)) is not None:
        return _file(file)
    page: Page[object]
    if isinstance(value, str):
        page = Page.of(value, number, _PAGE_CHARACTERS)
        shown = Outline("text", value[page.skipped : page.skipped + page.size])
    elif isinstance(value, dict | list):
        page = Page.of(range(len(value)), number, _PAGE_ENTRIES)
        entries = islice(entries_in(value), page.skipped, page.skipped + page.size)
        outlines = tuple((key, outline(it, _ENTRY_CHARACTERS, exact=exact)) for key, it in entries)
        shown = Outline("fields" if isinstance(value, dict) else "items", entries=outlines)
    else:
        page = Page.of([], 1, 1)
        shown = outline(value, 0)
    is_prose = shown.kind == "text" and not exact and parameters.get("as") != "text"
    about = {"title": title, "back": back, "parts": parts, "exact": exact, "is_prose": is_prose}
    return visit.page("value", shown=shown, page=page, **about)


def _part_of(value: Json, parts: Sequence[str]) -> Json:
    try:
        for key in parts:
            value = value[int(key)] if isinstance(value, list) else value[key]
    except (KeyError, IndexError, TypeError, ValueError):
        raise Refusal("not_found", "the value has no such part") from None
    return value


def _file(file: FileIn) -> Response:
    try:
        data = base64.b64decode(file.data or "", validate=True)
    except (TypeError, ValueError):
        raise Refusal("invalid", "the file's data is not base64") from None
    if file.media_type.startswith("image/"):
        return Response(data, media_type=file.media_type)
    name = (file.name or "document")[:200]
    return _attachment(data, file.media_type, name if name.lower().endswith(".pdf") else f"{name}.pdf")


def _attachment(data: bytes, media_type: str, name: str) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(data, media_type=media_type, headers={"Content-Disposition": disposition})

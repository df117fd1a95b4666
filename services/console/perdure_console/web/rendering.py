"""Templates, and how values are shown in them. All text is escaped, and cannot reorder what stands around it."""

import base64
import hashlib
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup
from pydantic_core import to_json

from perdure_shared.domain.address import Address
from perdure_shared.values.files import readable
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import owner_of
from perdure_shared.wire.links import path_of

_HERE = Path(__file__).parent
_STYLE = (_HERE / "assets" / "console.css").read_text()  # in each page, so that signing in needs nothing else
STYLE_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}"
SCRIPT = (_HERE / "assets" / "console.js").read_text()

_SHOWN_CHARACTERS = 20_000
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]")
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _exact(value: Json) -> str:
    """What is decided on: uncut, and with every character that has no shape of its own spelled out."""
    text = to_json(value, indent=2).decode()
    if text.isascii():
        return text
    return "".join(_escaped(it) if it != "\n" and (not it.isprintable() or _BLANK.match(it)) else it for it in text)


def _visible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub(lambda found: _escaped(found[0]), value)
    return "" if value is None else value


def _pretty(value: Json) -> str:
    text = value if isinstance(value, str) else to_json(value, indent=2).decode()
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}\n… and {len(text) - _SHOWN_CHARACTERS:,} more characters"


def _short(id: str) -> str:
    """A generated id is told apart by its beginning."""
    length = 9 if re.fullmatch("_?[0-9a-f]{32}", id) else 48
    return id if len(id) <= length else f"{id[:length]}…"


def _span(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    for limit, length, unit in ((90, 1, "s"), (5_400, 60, "min"), (172_800, 3_600, "h")):
        if seconds < limit:
            return f"{seconds / length:.{int(seconds < 10)}f} {unit}"
    return f"{seconds / 86_400:.0f} days"


def _when(text: str, relative: bool = False) -> Markup:
    """The script puts it in the reader's own zone, and keeps a relative one current."""
    time = datetime.fromisoformat(text).astimezone(UTC)
    left = (time - datetime.now(UTC)).total_seconds()
    shown = (
        (f"in {_span(left)}" if left > 0 else f"{_span(-left)} ago") if relative else f"{time:%Y-%m-%d %H:%M:%S} UTC"
    )
    return Markup('<time datetime="{}"{}>{}</time>').format(time.isoformat(), " data-relative" * relative, shown)


def _with(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}{'&' if '?' in path else '?'}{given}" if given else path


_templates = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"pretty": _pretty, "exact": _exact, "span": _span, "when": _when, "number": "{:,}".format}
_templates.filters["readable"] = readable
_templates.filters |= {"segment": lambda text: quote(text, safe=""), "with": _with, "short": _short}
_templates.globals |= {
    "style": Markup(_STYLE),
    "path": lambda kind, name, id, tenant=None, rest="": path_of(Address(kind, name, id, tenant or None), rest),
    "owner_of": lambda id: owner_of(id, "id"),
    "new_key": secrets.token_hex,
}


def render(request: Request, template: str, status_code: int = 200, /, **values: object) -> HTMLResponse:
    common = {"person": getattr(request.state, "person", None), "here": request.scope["path"]}
    common["tenant"] = getattr(request.state, "tenant", None)  # that staff have named
    return HTMLResponse(_templates.get_template(f"{template}.html").render(common | values), status_code)

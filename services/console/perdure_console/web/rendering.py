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
from markupsafe import Markup, escape
from pydantic_core import from_json

from perdure_console.outline import outline
from perdure_console.web import schema_forms
from perdure_shared.domain.address import RUNTIME, Address
from perdure_shared.usercode.limit import describe
from perdure_shared.values.json import Json
from perdure_shared.wire.links import path_of, path_of_ask

_HERE = Path(__file__).parent
_STYLE = (_HERE / "assets" / "console.css").read_text()  # in each page, so that signing in needs nothing else
STYLE_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}"
SCRIPT = (_HERE / "assets" / "console.js").read_text()

_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]")
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
_NOT_PLAIN = re.compile("[^\n -~]|^[ \n]|[ \n]\\Z")


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _exact(text: str) -> Markup:
    """What is decided on: every character that has no shape of its own is spelled out, as is a space at either end."""

    def spelled(found: re.Match[str]) -> str:
        character = found[0]
        if character != " " and character.isprintable() and not _BLANK.match(character):
            return character
        return f"<mark>{'␣' if character == ' ' else _escaped(character)}</mark>"

    return Markup(_NOT_PLAIN.sub(spelled, str(escape(text))))


def spelled_out(text: str) -> str:
    return _UNSEEN.sub(lambda found: _escaped(found[0]), text)


def _visible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return spelled_out(value)
    return "" if value is None else value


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


def time_of(given: datetime | str | float) -> datetime:
    """As an event, a reply or the index has it."""
    if isinstance(given, float | int):
        return datetime.fromtimestamp(given, UTC)
    return (datetime.fromisoformat(given) if isinstance(given, str) else given).astimezone(UTC)


def _when(given: datetime | str | float) -> Markup:
    """The script puts it in the reader's own zone."""
    time = time_of(given)
    return Markup('<time datetime="{0}">{1:%Y-%m-%d %H:%M:%S} UTC</time>').format(time.isoformat(), time)


def _ago(given: datetime | str | float) -> Markup:
    time = time_of(given)
    left = (time - datetime.now(UTC)).total_seconds()
    shown = f"in {_span(left)}" if left > 0 else f"{_span(-left)} ago"
    return Markup('<time datetime="{}" data-relative>{}</time>').format(time.isoformat(), shown)


def with_query(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    if not given:
        return path
    return f"{path}&{given}" if "?" in path else f"{path}?{given}"


def _schedule_name(address: Address) -> str:
    return address.id if address.name == RUNTIME else address.name


def page_of(address: Address, rest: str = "") -> str:
    """Also of a schedule or a limit."""
    if address.kind == "schedule":
        return with_query(f"/schedules/{_schedule_name(address)}{rest}", tenant=address.tenant)
    if address.kind == "ledger":
        return f"/limits/{quote(address.key, safe='')}"
    return path_of(address, rest)


def _name_of(address: Address) -> str:
    if address.kind == "schedule":
        return f"the schedule {_schedule_name(address)}"
    if address.kind == "ledger":
        return f"the {describe(address)}"
    return f"{address.name} / {_short(address.id)}"


def _decoded(stored: bytes | str | None) -> Json:
    return None if stored is None else from_json(stored)


_templates = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "ago": _ago,
    "decoded": _decoded,
    "exact": _exact,
    "label": schema_forms.label_of,
    "name": _name_of,
    "number": "{:,}".format,
    "outline": outline,
    "page": page_of,
    "pair": lambda it: (it, it),
    "part": lambda path, *keys: with_query(path, part=list(keys)),
    "segment": lambda text: quote(text, safe=""),
    "short": _short,
    "span": _span,
    "when": _when,
    "with": with_query,
}
_templates.tests["given_in"] = lambda name, parameters: bool(parameters.get(name))
_templates.globals |= {
    "style": Markup(_STYLE),
    "address_at": Address.parse,
    "address_in": lambda kind, row, id="id": Address(kind, row["name"], row[id], row["tenant"] or None),
    "path_of_ask": path_of_ask,
    "new_key": secrets.token_hex,
    "indexes_in": schema_forms.indexes_in,
    "name_of": schema_forms.name_of,
}


def render(request: Request, template: str, status_code: int = 200, /, **values: object) -> HTMLResponse:
    state = request.state
    common = {"person": getattr(state, "person", None), "here": request.scope["path"]}
    common["tenant"] = getattr(state, "tenant", None)  # that staff have named
    common["visit"] = getattr(state, "visit", None)
    common["visitor"] = getattr(state, "visitor", None)
    return HTMLResponse(_templates.get_template(f"{template}.html").render(common | values), status_code)

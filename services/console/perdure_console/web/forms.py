"""Reads what a page's forms send."""

import base64
import re
from datetime import UTC, tzinfo
from typing import Annotated
from zoneinfo import ZoneInfo

from fastapi import Depends, Request

from perdure_console.web.session import InSession
from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values.files import FILE_TYPE
from perdure_shared.values.json import dumps

BODY_BYTES = 8 * limits.MIB

_FIELDS = 5_000
_FILES = 100


async def _form(request: Request, session: InSession) -> dict[str, str]:
    """Each form has a key of its own, so sending it twice acts once. And it names the person who was shown it."""
    fields = await read(request)
    shown_to = fields.pop("shown_to", None)
    if shown_to != session.person and (shown_to is not None or request.state.visitor.is_ambient):
        was = "another person" if shown_to is None else f"{shown_to:.200}"
        message = f"that page was shown to {was}, and this browser is now signed in as {session.person}"
        raise Refusal("forbidden", f"Nothing was done: {message}. Load the page again.")
    session.key = fields.pop("key", None)
    return fields


async def read(request: Request) -> dict[str, str]:
    """A file is given as its JSON, and takes the place of any that the form has carried along under its name."""
    fields = {}
    async with request.form(max_fields=_FIELDS, max_files=_FILES, max_part_size=BODY_BYTES) as form:
        for name, value in form.multi_items():
            if isinstance(value, str):
                fields[name] = value.replace("\r\n", "\n")
            elif value.filename:
                data = base64.b64encode(await value.read()).decode()
                file = {"type": FILE_TYPE, "media_type": value.content_type or "", "data": data, "name": value.filename}
                fields[name] = dumps(file).decode()
    return {name: value for name, value in fields.items() if value}


Form = Annotated[dict[str, str], Depends(_form)]


def zone_of(name: str | None) -> tzinfo:
    """The script fills in the browser's own."""
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise Refusal("invalid", f"{name!r:.80} is not a time zone, such as Europe/London") from None


def zone_in(form: dict[str, str]) -> tzinfo | None:
    """Of the times in a form. None leaves them without one."""
    return zone_of(name) if (name := form.get("zone", "").strip()) else None


def own_path(given: str | None, otherwise: str) -> str:
    """Where a form says to go next, unless that is another site."""
    return given if given and re.fullmatch(r"/(?![/\\])[!-~]*", given) else otherwise

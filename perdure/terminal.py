"""Output. Users' text stays text: it cannot move the cursor, or be read as markup."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perdure_shared.errors import PerdureError
from perdure_shared.wire import doubts

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def brief(value: object, width: int = 100) -> str:
    text = value if isinstance(value, str) else to_json(value).decode()
    text = " ".join(text[: 4 * width].split())
    return text if len(text) <= width else text[: width - 1] + "…"


def local_time(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def say(text: str = "", style: str = "", end: str = "\n") -> None:
    Console(soft_wrap=True).print(Text(harmless(text), style), end=end)


def json_text(value: object) -> str:
    return harmless(to_json(value, indent=2).decode())


def print_json(value: object) -> None:
    print(json_text(value))


def print_value(value: object) -> None:
    if isinstance(value, str):
        say(value)
    else:
        print_json(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table_text(headers, rows))


def table_text(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    console = Console(color_system=None, width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def print_error(error: PerdureError, *, as_json: bool) -> None:
    if as_json:
        print_json({"ok": False, "error": {"code": error.code, "message": str(error)}})
    print(f"error: {harmless(' '.join(str(error).split()))}", file=sys.stderr)


def warning_about(doubt: dict[str, Any]) -> str:
    """A further line, if its attempt may still be running. The receipt of a `settle` will do too."""
    warning = doubts.warning(doubt.get("may_be_running_until"), datetime.now(UTC))
    return "" if warning is None else f"\n  warning: {warning}"

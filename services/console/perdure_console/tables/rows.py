"""What the tables have in common. No tenant is stored as the empty text, since NULLs would never collide."""

import json
import sqlite3

from perdure_shared.domain.address import Address
from perdure_shared.values.json import Json

SCHEMA = """
CREATE TABLE tags (of TEXT, key TEXT, value TEXT, number INTEGER, PRIMARY KEY (of, key, value, number)) WITHOUT ROWID;
CREATE INDEX tags_by_row ON tags (of, number);
CREATE TABLE tenants (tenant TEXT PRIMARY KEY, words TEXT) WITHOUT ROWID;
"""

# The plus keeps SQLite from the index by tenant, which is for lists and would scan all of a tenant's rows here.
THIS_ONE = "+tenant = ? AND name = ? AND id = ?"

_PREVIEW_CHARACTERS = 300
_SEARCHED_CHARACTERS = 1_000


def place(address: Address) -> tuple[str, str, str]:
    return address.tenant or "", address.name, address.id


def columns_of(address: Address) -> dict[str, str]:
    return dict(zip(("tenant", "name", "id"), place(address), strict=True))


def preview(text: str) -> str:
    line = " ".join(text[: 2 * _PREVIEW_CHARACTERS].split())
    is_whole = len(line) <= _PREVIEW_CHARACTERS and len(text) <= 2 * _PREVIEW_CHARACTERS
    return line if is_whole else f"{line[:_PREVIEW_CHARACTERS]}…"


def words(*values: Json) -> str:
    """What a search looks through: the beginning of all their texts and numbers."""
    found = []
    size = 0
    rest = list(reversed(values))
    while rest and size < _SEARCHED_CHARACTERS:
        value = rest.pop()
        if isinstance(value, dict):
            rest += reversed(value.values())
        elif isinstance(value, list):
            rest += reversed(value)
        elif value is not None:
            found.append(str(value)[: _PREVIEW_CHARACTERS + 1])
            size += len(found[-1]) + 1
    return " ".join(found).casefold()


def tag_value(value: Json) -> str:
    return json.dumps(value, sort_keys=True)


def add_row(db: sqlite3.Connection, table: str, **row: Json) -> int | None:
    """Its number, unless it was there already."""
    columns = ", ".join(row)
    marks = ", ".join("?" * len(row))
    added = db.execute(f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({marks})", tuple(row.values()))
    return added.lastrowid if added.rowcount else None


def add_tags(db: sqlite3.Connection, table: str, number: int | None, metadata: dict[str, Json] | None) -> None:
    if number is not None and metadata:
        tags = [(table, key, tag_value(value), number) for key, value in metadata.items()]
        db.executemany("INSERT INTO tags VALUES (?, ?, ?, ?)", tags)


def add_tenant(db: sqlite3.Connection, address: Address) -> None:
    if address.tenant is not None:
        db.execute("INSERT OR IGNORE INTO tenants VALUES (?, ?)", (address.tenant, words(address.tenant)))


def remove_tagged(db: sqlite3.Connection, table: str, which: str, values: tuple[Json, ...]) -> None:
    rows = f"FROM {table} WHERE {which}"
    db.execute(f"DELETE FROM tags WHERE of = ? AND number IN (SELECT number {rows})", (table, *values))
    db.execute(f"DELETE {rows}", values)


def row_of(db: sqlite3.Connection, address: Address) -> sqlite3.Row | None:
    """Of a run or a conversation."""
    table = "runs" if address.kind == "workflow" else "conversations"
    row: sqlite3.Row | None = db.execute(f"SELECT * FROM {table} WHERE {THIS_ONE}", place(address)).fetchone()
    return row

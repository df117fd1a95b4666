"""A JSON value as a page shows it: as fields, items and files, and only so much of it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from perdure_shared.values.files import MEDIA_TYPES, is_file_json
from perdure_shared.values.json import Json, dumps

_NAME_CHARACTERS = 200
_ENTRY_CHARACTERS = 20  # what a line costs besides its text


class FileIn(NamedTuple):
    name: str | None
    media_type: str
    data: str | None  # in base64


class Outline(NamedTuple):
    """`left_out` is how many more characters or entries it has."""

    kind: Literal["text", "plain", "image", "document", "fields", "items"]
    text: str = ""
    entries: tuple[tuple[str, "Outline"], ...] = ()
    left_out: int = 0

    @property
    def is_whole(self) -> bool:
        return not self.left_out and all(entry.is_whole for _, entry in self.entries)


def file_in(value: Json, *, blocks_too: bool) -> FileIn | None:
    """A block of a message may hold more than its file, so it is not taken for one in what is decided on."""
    if is_file_json(value) and value.keys() <= {"type", "media_type", "data", "name"}:
        if len(value.get("name") or "") > _NAME_CHARACTERS and not blocks_too:  # its name would be cut short
            return None
        return FileIn(value.get("name"), value["media_type"], value["data"])
    if not (blocks_too and isinstance(value, dict) and value.get("type") in ("image", "document")):
        return None
    source = value.get("source")
    title = value.get("title")
    if not isinstance(source, dict) or source.get("type") != "base64" or source.get("media_type") not in MEDIA_TYPES:
        return None
    return FileIn(title if isinstance(title, str) else None, source["media_type"], source.get("data"))


def entries_in(value: dict[str, Json] | list[Json]) -> Iterator[tuple[str, Json]]:
    """Those of a list go by their index."""
    if isinstance(value, dict):
        return iter(value.items())
    return ((str(index), item) for index, item in enumerate(value))


def outline(value: Json, characters: int, *, exact: bool = False) -> Outline:
    room = characters

    def of(value: Json) -> Outline:
        nonlocal room
        if (file := file_in(value, blocks_too=not exact)) is not None:
            name = (file.name or "")[:_NAME_CHARACTERS]
            return Outline("image" if file.media_type.startswith("image/") else "document", name)
        if isinstance(value, str):
            shown = value[: max(room, _ENTRY_CHARACTERS)]
            room -= len(shown)
            return Outline("text", shown, left_out=len(value) - len(shown))
        if not isinstance(value, dict | list):
            return Outline("plain", dumps(value).decode())
        entries = []
        for key, entry in entries_in(value):
            room -= _ENTRY_CHARACTERS + len(key)
            if room < 0:
                break
            entries.append((key, of(entry)))
        kind: Literal["fields", "items"] = "fields" if isinstance(value, dict) else "items"
        return Outline(kind, entries=tuple(entries), left_out=len(value) - len(entries))

    return of(value)

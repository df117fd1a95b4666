"""Images and PDFs: as users give them, as JSON, and as blocks of a message."""

import base64
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, SchemaSerializer, core_schema

from perdure_shared import limits
from perdure_shared.errors import Refusal

FILE_TYPE = "perdure.file"  # marks a file in a value's JSON

_PDF = "application/pdf"
_SUFFIXES = {
    ".pdf": _PDF,
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}
_BEGINNINGS = {b"%PDF-": _PDF, b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}
MEDIA_TYPES = tuple(dict.fromkeys(_SUFFIXES.values()))


class _FileJson(BaseModel):
    model_config = ConfigDict(title="File", extra="forbid")

    type: Literal["perdure.file"]
    media_type: str
    data: Annotated[str, Field(description="In base64.")]
    name: str | None = None


class File:
    """An image or a PDF, for a turn's input or a tool's result. Give its path, or its bytes.

    It is read at once. `media_type` is needed only if neither its content nor its `name` shows what it is.
    """

    def __init__(
        self, source: str | os.PathLike[str] | bytes, media_type: str | None = None, *, name: str | None = None
    ) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self.data = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self.data = _read(Path(source))
            name = name or Path(source).name
        else:
            raise Refusal("invalid", f"File: give a path or bytes, not a value of type {type(source).__name__}")
        self.name = name and name.encode(errors="replace").decode()
        what = f"the file {self.name!r:.200}" if name else "the file"
        if not self.data:
            raise Refusal("invalid", f"{what} is empty")
        if len(self.data) > limits.VALUE_BYTES:
            raise Refusal("too_large", f"{what} is larger than the limit of {limits.VALUE_BYTES:,} bytes")
        # Content comes first: providers refuse a PNG that was saved as a .jpg.
        found = _type_by_content(self.data) or media_type or _SUFFIXES.get(Path(name or "").suffix.lower())
        if found not in MEDIA_TYPES:
            problem = f"is of type {found!r:.80}" if found else "is of no known type"
            raise Refusal("invalid", f"{what} {problem}; a File is one of {', '.join(MEDIA_TYPES)}")
        self.media_type: str = found

    def __repr__(self) -> str:
        return f"<File {self.name or self.media_type}, {len(self.data):,} bytes>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.data)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        from_json = core_schema.no_info_after_validator_function(cls._from_json, handler.generate_schema(_FileJson))
        return core_schema.json_or_python_schema(
            from_json,
            core_schema.union_schema([core_schema.is_instance_schema(cls), from_json]),
            serialization=_AS_JSON,
        )

    @classmethod
    def _from_json(cls, fields: _FileJson) -> Self:
        try:
            return cls(base64.b64decode(fields.data, validate=True), fields.media_type, name=fields.name)
        except Refusal as refusal:
            raise ValueError(refusal.message) from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.VALUE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Refusal("invalid", f"cannot read {str(path)!r:.200}: {getattr(error, 'strerror', error)}") from None


def _type_by_content(data: bytes) -> str | None:
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for beginning, kind in _BEGINNINGS.items() if data.startswith(beginning)), None)


def file_json(file: File) -> dict[str, Any]:
    data = base64.b64encode(file.data).decode()
    return {"type": FILE_TYPE, "media_type": file.media_type, "data": data, "name": file.name}


_AS_JSON = core_schema.plain_serializer_function_ser_schema(file_json)


def is_file_json(value: object) -> bool:
    if not isinstance(value, dict) or value.get("type") != FILE_TYPE:
        return False
    is_named = isinstance(value.get("name"), str | None)
    return is_named and value.get("media_type") in MEDIA_TYPES and isinstance(value.get("data"), str)


def file_block(file: dict[str, Any]) -> dict[str, Any]:
    """From a file's JSON."""
    source = {"type": "base64", "media_type": file["media_type"], "data": file["data"]}
    if file["media_type"] != _PDF:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": file["name"]} if file.get("name") else {})


def readable(content: Any) -> Any:
    """Blocks without the bytes of their files, and without what a provider has encrypted."""
    if isinstance(content, dict):
        encoded = ("data",) if content.get("type") == "base64" else ()
        names = [name for name in content if name not in encoded and not name.startswith("encrypted")]
        return {name: readable(content[name]) for name in names}
    return [readable(item) for item in content] if isinstance(content, list) else content


def holds_files(json: bytes) -> bool:
    """As values, or as blocks."""
    return b'"type":"perdure.file"' in json or b'"type":"base64"' in json


# So that pydantic can write one wherever it meets it, also where no type is declared.
File.__pydantic_serializer__ = SchemaSerializer(core_schema.any_schema(serialization=_AS_JSON))  # type: ignore[attr-defined]

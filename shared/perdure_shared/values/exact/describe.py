"""A value as JSON, with a note of what that JSON leaves out. It needs no annotation."""

import base64
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values.exact.annotations import adapter_for, is_record, plain_class, values_of
from perdure_shared.values.exact.compare import Path, is_same, spelled, zone_of
from perdure_shared.values.exact.rivals import is_ambiguous, rivals_in_class
from perdure_shared.values.json import Json, Note, Packed, dumps, secret_refusal, to_json

SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


class Undescribable(Exception):
    """Only its own annotation's serializer can write it, if anything can."""


def describe(value: Any, what: str) -> Packed:
    return _Describer().value(value, (what,))


class _Describer:
    def __init__(self) -> None:
        self._within: list[int] = []

    def value(self, value: Any, path: Path) -> Packed:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return Packed(value)
        if kind is float:
            return Packed(value) if math.isfinite(value) else Packed(None, {"type": "float", "text": repr(value)})
        if id(value) in self._within or len(self._within) > limits.VALUE_DEPTH or isinstance(value, Iterator):
            raise Undescribable
        self._within.append(id(value))
        try:
            if isinstance(value, Enum):
                return _leaf(value, path)
            if is_record(kind):
                return self._record(value, path)
            if isinstance(value, Mapping):
                return self._mapping(value, path)
            if isinstance(value, tuple(SEQUENCES.values())):
                return self._sequence(value, path)
            return _leaf(value, path)
        finally:
            self._within.pop()

    def _sequence(self, value: Any, path: Path) -> Packed:
        items = [self.value(item, (*path, index)) for index, item in enumerate(value)]
        name = next(name for name, cls in SEQUENCES.items() if isinstance(value, cls))
        note: Note = {} if name == "list" else {"type": name}
        if hasattr(value, "_fields"):
            note["class"] = type(value).__name__
        if notes := {str(index): it.exact for index, it in enumerate(items) if it.exact}:
            note["items"] = notes
        return Packed([it.json for it in items], note or None)

    def _mapping(self, value: Mapping[Any, Any], path: Path) -> Packed:
        json: dict[str, Json] = {}
        items: Note = {}
        keys: Note = {}
        for key, item in value.items():
            text = key
            if type(key) is not str:
                packed_key = self.value(key, path)
                text = _as_key(key, packed_key)
                keys[text] = list(packed_key)
            if text in json:
                raise Refusal("invalid", f"{spelled(path)} has two keys that JSON would both write as {text!r:.80}")
            json[text], note = self.value(item, (*path, text))
            if note:
                items[text] = note
        notes: Note = {name: it for name, it in (("items", items), ("keys", keys)) if it}
        if type(value) is not dict:
            notes |= {"type": "mapping", "class": type(value).__name__}
        return Packed(json, notes or None)

    def _record(self, value: Any, path: Path) -> Packed:
        """Only the fields that its class would not make the same of its own JSON are noted."""
        note: Note = {"class": plain_class(type(value)).__name__}
        try:
            json = to_json(value, spelled(path))
        except Refusal:
            fields = self._all_fields(value, path)
            json = {name: it[0] for name, it in fields.items()}
            json = json["root"] if isinstance(value, RootModel) else json
            return Packed(json, note | {"fields": fields, "whole": True, "unwritable": True})
        if (again := _read_back(type(value), json)) is None:
            return Packed(json, note | {"fields": self._all_fields(value, path), "whole": True})
        cls: type = type(value)
        fields = {}
        rivals = rivals_in_class(cls)
        for name, item in values_of(value).items():
            if name not in again or not is_same(item, again[name]) or is_ambiguous(item, rivals):
                with suppress(Undescribable):
                    fields[name] = self._field(value, name, item, path)
        return Packed(json, note | {"fields": fields})

    def _all_fields(self, value: Any, path: Path) -> Note:
        fields = {}
        for name, item in values_of(value).items():
            try:
                fields[name] = self._field(value, name, item, path)
            except Undescribable:
                if not _is_excluded(value, name):
                    raise
        return fields

    def _field(self, record: Any, name: str, item: Any, path: Path) -> Json:
        try:
            return list(self.value(item, (*path, name)))
        except Refusal:
            if _is_excluded(record, name):  # its author never meant it to be stored
                raise Undescribable from None
            raise


def _read_back(cls: type, json: Json) -> dict[str, Any] | None:
    """The fields that the class makes of this JSON, if it can."""
    variables: tuple[object, ...] = getattr(cls, "__parameters__", ())
    if variables and not issubclass(cls, BaseModel):
        return None  # a generic dataclass does not know its arguments, and the receiver's would read it otherwise
    try:
        return values_of(adapter_for(cls).validate_json(dumps(json), by_alias=True, by_name=True))
    except Exception:  # a validator may raise anything
        return None


def _is_excluded(record: Any, name: str) -> bool:
    field = type(record).model_fields.get(name) if isinstance(record, BaseModel) else None
    return field is not None and bool(field.exclude)


def _as_key(key: Any, packed: Packed) -> str:
    with suppress(Refusal):
        return str(next(iter(to_json({key: None}, "a key"))))
    return packed.json if isinstance(packed.json, str) else dumps(packed.json).decode()


def _leaf(value: Any, path: Path) -> Packed:
    if hasattr(value, "get_secret_value"):
        raise secret_refusal(spelled(path))
    note: Note = {"class": type(value).__name__}
    try:
        json = to_json(value, spelled(path))
    except Refusal:
        if isinstance(value, bytes | bytearray):
            return Packed(base64.b64encode(value).decode(), {"type": "base64"})
        raise Undescribable from None
    if isinstance(value, datetime | time) and (zone := zone_of(value)) is not None:
        wall = value.replace(tzinfo=None).isoformat()
        note = {"class": "datetime" if isinstance(value, datetime) else "time", "wall": wall, "zone": zone}
        note["fold"] = value.fold
    return Packed(json, note)

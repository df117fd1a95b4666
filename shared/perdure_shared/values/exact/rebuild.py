"""A value from its JSON and its note, as far as an annotation allows. Where that says nothing, JSON stays JSON."""

import base64
import copy
from collections.abc import Mapping, Sequence
from datetime import datetime, time
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ValidationError

from perdure_shared.errors import Refusal
from perdure_shared.values.exact import annotations, records
from perdure_shared.values.exact.annotations import adapter_for, any_of, class_of, is_record, options_of
from perdure_shared.values.exact.compare import Path, spelled
from perdure_shared.values.exact.describe import SEQUENCES
from perdure_shared.values.exact.records import validate_json
from perdure_shared.values.exact.senders import hold_to_validators
from perdure_shared.values.json import Json, Note, dumps, to_json, validation_refusal


class Rebuilder:
    """With `raw`, whatever is not inside a record is left for the caller to validate. Otherwise it is valid already.

    The note of a sender who is not `trusted` may set a field only to what its validators could have made.
    """

    def __init__(self, *, raw: bool, trusted: bool = True, rivals: Sequence[str] = ()) -> None:
        self._raw = raw
        self._trusted = trusted
        self._rivals = rivals

    def value(self, json: Json, note: Note | None, annotation: Any, path: Path) -> Any:
        note = note or {}
        options = options_of(annotation)
        if self._raw and not note:
            return json
        if note.get("type") == "base64":
            return base64.b64decode(json, validate=True)
        if note.get("type") == "float":
            return float(note["text"])
        if "fields" in note:
            return self._record(json, note, annotation, path)
        if "class" in note and "type" not in note:
            return self._leaf(json, note, annotation, path)
        if isinstance(json, list):
            return self._sequence(json, note, annotation, path)
        if isinstance(json, dict):
            return self._mapping(json, note, annotation, path)
        return json if type(json) in options else self._validated(json, annotation, path)

    def _validated(self, json: Json, annotation: Any, path: Path) -> Any:
        """For what is not of the type that is declared there."""
        if self._raw or Any in options_of(annotation):
            return copy.deepcopy(json)
        return validate_json(json, annotation, path)

    def _leaf(self, json: Json, note: Note, annotation: Any, path: Path) -> Any:
        found = _named(note["class"], [it for it in options_of(annotation) if not is_record(class_of(it))])
        if not found:
            return self._validated(json, annotation, path)
        cls = class_of(found[0][0])
        if "zone" in note and (cls is datetime or cls is time):
            return cls.fromisoformat(note["wall"]).replace(tzinfo=ZoneInfo(note["zone"]), fold=note["fold"])
        if issubclass(cls, Enum) and isinstance(json, list | dict):  # pydantic would look for a list among its tuples
            return next(member for member in cls if to_json(member, spelled(path)) == json)
        try:
            return adapter_for(cls).validate_json(dumps(json))
        except Exception:  # only the annotation's own validator may know this class
            return self._validated(json, annotation, path)

    def _sequence(self, json: list[Json], note: Note, annotation: Any, path: Path) -> Any:
        kind = SEQUENCES[note.get("type", "list")]
        options = options_of(annotation)
        typed = [it for it in options if it is not Any]
        named = [it for it in typed if class_of(it).__name__ == note.get("class") and issubclass(class_of(it), tuple)]
        fitting = named or [it for it in typed if issubclass(kind, class_of(it))]
        if fitting:
            make = class_of(named[0])._make if named else kind  # type: ignore[attr-defined]
        elif Any in options:
            fitting = [Any]
            make = list
        else:
            fitting = [it for it in typed if issubclass(class_of(it), tuple(SEQUENCES.values()))]
            if not fitting:
                return self._validated(json, annotation, path)
            cls = class_of(fitting[0])
            make = list if self._raw else getattr(cls, "_make", cls)
        notes = note.get("items", {})
        return make(
            self.value(item, notes.get(str(index)), _item_annotation(fitting, index), (*path, index))
            for index, item in enumerate(json)
        )

    def _mapping(self, json: dict[str, Json], note: Note, annotation: Any, path: Path) -> Any:
        options = options_of(annotation)
        fitting = [it for it in options if it is not Any and issubclass(class_of(it), Mapping)]
        name = note.get("class", "dict")
        named = [it for it in fitting if class_of(it).__name__ == name]
        abstract = [it for it in fitting if class_of(it).__module__ == "collections.abc"]
        fitting = named + abstract or fitting
        is_plain = not fitting or issubclass(dict, class_of(fitting[0])) or (self._raw and not named)
        mapping = {} if is_plain else validate_json({}, fitting[0], path)
        if self._raw:  # it may be on its way to becoming one
            fitting += [it for it in options if it is not Any and is_record(class_of(it))]
        if not fitting and Any not in options:
            return self._validated(json, annotation, path)
        keys = any_of([annotations.key_annotation(it) for it in fitting])
        for text, item in json.items():
            key = text
            if options_of(keys) != [Any]:
                key_json, key_note = note.get("keys", {}).get(text, (text, None))
                key = self.value(key_json, key_note, keys, path)
                key = text if isinstance(key, list | dict) else key
            values = any_of([annotations.value_annotation(it, text) for it in fitting])
            mapping[key] = self.value(item, note.get("items", {}).get(text), values, (*path, text))
        return mapping

    def _record(self, json: Json, note: Note, annotation: Any, path: Path) -> Any:
        options = options_of(annotation)
        declared = [it for it in options if it is not Any and is_record(class_of(it))]
        found = _named(note["class"], declared)
        was_another = any(class_of(it).__name__ in self._rivals for it in declared)
        if not found and len(options) - (type(None) in options) == len(declared) == 1 and not was_another:
            found = [(declared[0], declared[0])]  # it was renamed, or its sender has a class of its own
        if not found and (len(declared) > 1 or was_another) and not self._raw:
            raise Refusal("invalid", f"{spelled(path)}: it was a {note['class']!r:.80}, which its type no longer has")
        if not found:
            if note.get("unwritable") and isinstance(json, dict):
                items = {name: field[1] for name, field in note["fields"].items()}
                return self._mapping(json, {"items": items}, annotation, path)
            return self._validated(json, annotation, path)
        *namesakes, last = found
        for option, base in namesakes:
            try:
                return self._record_of(option, base, json, note, path)
            except Refusal:
                continue
        return self._record_of(*last, json, note, path)

    def _record_of(self, option: Any, base: Any, json: Json, note: Note, path: Path) -> Any:
        """`base` is the class that was declared: `option` itself, or an ancestor."""
        hints = annotations.fields_of(option) if note["fields"] else {}
        inner = Rebuilder(raw=False, trusted=self._trusted, rivals=self._rivals)
        fields = {}
        for name, (item, item_note) in note["fields"].items():
            hint = hints[name] if name in hints else annotations.extras_annotation(option)
            fields[name] = inner.value(item, item_note, hint, (*path, name))
        record = self._from_fields(option, fields, path) if note.get("whole") else validate_json(json, option, path)
        if not isinstance(record, annotations.plain_class(class_of(option))):
            return record  # a validator has put something else in its place
        for name, item in fields.items():
            if name in hints or name in (getattr(record, "model_extra", None) or ()):
                records.set_field(record, name, item)
        if not self._trusted and (fields or option is not base):
            hold_to_validators(record, option, base, path)
        return record

    def _from_fields(self, option: Any, fields: dict[str, Any], path: Path) -> Any:
        try:
            return records.validate_by_name(option, fields)
        except Exception as error:  # a validator that cannot read its own output has not said that it is wrong
            if isinstance(error, ValidationError) or not self._trusted:
                raise validation_refusal(error, spelled(path)) from None
        cls = class_of(option)
        return cls.model_construct() if issubclass(cls, BaseModel) else object.__new__(cls)


def _item_annotation(options: list[Any], index: int) -> Any:
    return any_of([Any if it is Any else annotations.item_annotation(it, index) for it in options])


def _named(name: str, options: list[Any]) -> list[tuple[Any, Any]]:
    """The options, or else their subclasses, that have this name. Each comes with the option that allows it."""
    typed = [it for it in options if it is not Any]
    if exact := [(it, it) for it in typed if annotations.plain_class(class_of(it)).__name__ == name]:
        return exact
    return [
        (child, it)
        for it in typed
        if class_of(it).__module__ not in ("builtins", "collections.abc")
        for child in annotations.descendants(annotations.plain_class(class_of(it)))
        if child.__name__ == name
    ]

"""Whether what a value is now agrees with the JSON that was recorded of it, and perhaps shown to an approver."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from pydantic import BaseModel

from perdure_shared.errors import Refusal
from perdure_shared.values.exact.compare import parts_of
from perdure_shared.values.json import Json, digest, to_json


@dataclass(frozen=True)
class Likeness:
    """What a value's JSON no longer shows, and a comparison needs. Each part is known by a digest."""

    sets: frozenset[str]  # whose order is chance
    drawn: frozenset[str]  # fields that a factory such as `uuid4` has filled, and fills otherwise on each replay
    mappings: frozenset[str] | None  # if fields may come and go: the objects whose keys are data, and may not

    @classmethod
    def of(cls, value: Any, *, whole: bool = True) -> Self:
        """With `whole`, a field that only one side has must be None."""
        sets = set()
        drawn = set()
        mappings = set()
        for part in parts_of(value):
            with suppress(Refusal):
                if isinstance(part, set | frozenset):
                    sets.add(_in_any_order(to_json(part, "a set")))
                elif isinstance(part, Mapping) and not whole:
                    mappings.add(digest(sorted(to_json(dict.fromkeys(part), "a mapping"))))
                elif names := _from_factories(part):
                    drawn |= _single_values(to_json(part, "a record"), names)
        return cls(frozenset(sets), frozenset(drawn), None if whole else frozenset(mappings))

    def agrees(self, then: Json, now: Json) -> bool:
        """A number may have another type."""
        if then == now:
            return True
        if isinstance(then, dict) and isinstance(now, dict):
            is_whole = self.mappings is None or digest(sorted(now)) in self.mappings
            names = then.keys() | now.keys() if is_whole else then.keys() & now.keys()
            changed = (it for it in names if not self.agrees(then.get(it), now.get(it)))
            return all(digest(it, now.get(it)) in self.drawn for it in changed)
        if isinstance(then, list) and isinstance(now, list):
            if len(then) == len(now) and all(map(self.agrees, then, now)):
                return True
            return bool(self._with_sets_sorted(then) == self._with_sets_sorted(now))
        return None not in (then, now) and str(then) == str(now)

    def _with_sets_sorted(self, json: Json) -> Json:
        if isinstance(json, dict):
            return {name: self._with_sets_sorted(item) for name, item in json.items()}
        if not isinstance(json, list):
            return json
        items = [self._with_sets_sorted(item) for item in json]
        return sorted(items, key=digest) if _in_any_order(json) in self.sets else items


def _from_factories(value: Any) -> list[str]:
    """By their names in JSON. A dataclass does not know which fields were given, so only its ids and times count."""
    if isinstance(value, BaseModel):
        return [
            field.serialization_alias or name
            for name, field in type(value).model_fields.items()
            if field.default_factory is not None and name not in value.model_fields_set
        ]
    if is_dataclass(value):
        with_factory = [it.name for it in fields(value) if it.default_factory is not MISSING]
        return [name for name in with_factory if isinstance(getattr(value, name, None), UUID | datetime)]
    return []


def _single_values(json: Json, names: list[str]) -> set[str]:
    """A list or dict from a factory may have been filled since."""
    written = json if isinstance(json, dict) else {}
    return {digest(it, written[it]) for it in names if it in written and not isinstance(written[it], list | dict)}


def _in_any_order(json: Json) -> str:
    if isinstance(json, list):
        return digest("array", sorted(map(_in_any_order, json)))
    if isinstance(json, dict):
        return digest("object", {name: _in_any_order(item) for name, item in json.items()})
    return digest(json)

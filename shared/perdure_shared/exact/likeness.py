"""Whether what a value is now agrees with the JSON that was recorded of it, and perhaps shown to an approver."""

from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, Self

from pydantic import BaseModel

from perdure_shared.errors import Refusal
from perdure_shared.exact.compare import parts_of
from perdure_shared.values import Json, digest, to_json


@dataclass(frozen=True)
class Likeness:
    """Knows what comes out otherwise in each process, and so is no change."""

    sets: frozenset[str] = frozenset()  # whose order is chance
    drawn: frozenset[str] = frozenset()  # fields that a factory such as `uuid4` has filled

    @classmethod
    def of(cls, value: Any) -> Self:
        sets, drawn = set(), set()
        for part in parts_of(value):
            with suppress(Refusal):
                if isinstance(part, set | frozenset):
                    sets.add(_members(to_json(part, "a set")))
                for name, item in _from_factories(part).items():
                    if not isinstance(json := to_json(item, name), list | dict):
                        drawn.add(digest(name, json))
        return cls(frozenset(sets), frozenset(drawn))

    def agrees(self, then: Json, now: Json, *, whole: bool) -> bool:
        """With `whole`, a field that only one has must be None. A number may have become another type."""
        if then == now:
            return True
        if isinstance(then, dict) and isinstance(now, dict):
            names = then.keys() | now.keys() if whole else then.keys() & now.keys()
            changed = (it for it in names if not self.agrees(then.get(it), now.get(it), whole=whole))
            return all(digest(it, now.get(it)) in self.drawn for it in changed)
        if isinstance(then, list) and isinstance(now, list):
            if len(then) == len(now) and all(self.agrees(*it, whole=whole) for it in zip(then, now, strict=True)):
                return True
            return _members(now) in self.sets and _members(then) == _members(now)
        return None not in (then, now) and str(then) == str(now)


def _from_factories(value: Any) -> dict[str, Any]:
    """By their names in JSON. A dataclass does not know which of its fields were given."""
    if isinstance(value, BaseModel):
        return {
            field.serialization_alias or name: getattr(value, name, None)
            for name, field in type(value).model_fields.items()
            if field.default_factory is not None and name not in value.model_fields_set
        }
    if is_dataclass(value):
        return {it.name: getattr(value, it.name, None) for it in fields(value) if it.default_factory is not MISSING}
    return {}


def _members(json: Json) -> str:
    """Names JSON whatever the order within its arrays."""
    if isinstance(json, list):
        return digest("array", sorted(map(_members, json)))
    if isinstance(json, dict):
        return digest("object", {name: _members(item) for name, item in json.items()})
    return digest(json)

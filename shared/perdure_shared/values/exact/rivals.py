"""Classes in one union that accept the same JSON. Which of them it becomes would hang on the union's order."""

from functools import lru_cache
from typing import Any, get_args, get_origin

from typing_extensions import is_typeddict

from perdure_shared.errors import Refusal
from perdure_shared.values.exact.annotations import class_of, fields_of, is_record, options_of, plain_class
from perdure_shared.values.exact.compare import parts_of
from perdure_shared.values.exact.records import validate_json
from perdure_shared.values.json import to_json

Rivals = dict[type, list[Any]]  # for each class, the others that share a union with it


def rivals_in(annotation: Any) -> Rivals:
    found: Rivals = {}
    seen: set[str] = set()
    queue = [annotation]
    while queue:
        options = [it for it in options_of(queue.pop()) if it is not Any]
        records = [it for it in options if is_record(class_of(it))]
        for record in records:
            if others := [it for it in records if it is not record]:
                found.setdefault(plain_class(class_of(record)), []).extend(others)
        for option in options:
            if (name := f"{id(get_origin(option) or option)} {option!r}") not in seen:  # a type may hold itself
                seen.add(name)
                queue += fields_of(option).values() if _has_fields(option) else get_args(option)
    return found


@lru_cache(maxsize=1_024)
def rivals_in_class(cls: type) -> Rivals:
    return rivals_in(cls)


def is_ambiguous(value: Any, rivals: Rivals) -> bool:
    if not rivals:
        return False
    return any(
        _accepts(rival, part) for part in parts_of(value) for cls in type(part).__mro__ for rival in rivals.get(cls, ())
    )


def _has_fields(option: Any) -> bool:
    return is_record(class_of(option)) or is_typeddict(get_origin(option) or option) or hasattr(option, "_fields")


def _accepts(rival: Any, record: Any) -> bool:
    try:
        validate_json(to_json(record, "it"), rival, ())
    except Refusal:
        return False
    return True

"""Models and dataclasses that were validated once already, and whose validators must not change them again."""

import copy
from collections import deque
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel

from perdure_shared.values.exact.annotations import adapter_for, class_of, fields_of, is_record, values_of
from perdure_shared.values.exact.compare import Path, is_same, spelled
from perdure_shared.values.json import Json, dumps, validation_refusal

_ORDERED = (list, tuple, deque)


def set_field(record: Any, name: str, value: Any) -> None:
    """Also of one that is frozen, or validates what is assigned."""
    if isinstance(record, BaseModel):
        extras = record.model_extra or {}
        (extras if name in extras else vars(record))[name] = value
    else:
        object.__setattr__(record, name, value)


def validate_json(json: Json, annotation: Any, path: Path) -> Any:
    try:
        return adapter_for(annotation).validate_json(dumps(json), by_alias=True, by_name=True)
    except Exception as error:
        raise validation_refusal(error, spelled(path)) from None


def validate_by_name(option: Any, fields: dict[str, Any]) -> Any:
    """Of copies, since a validator may change what it is given."""
    given = copy.deepcopy(fields["root"] if issubclass(class_of(option), RootModel) else fields)
    return adapter_for(option).validate_python(given, by_alias=False, by_name=True)


def with_records_of(given: Any, validated: Any) -> Any:
    """`validated`, with each record as it was given. pydantic runs a model's after-validators on instances too."""
    if is_record(type(given)):
        if type(validated) is type(given) and not is_same(given, validated):
            by_itself = adapter_for(type(given)).validate_python(copy.deepcopy(given))
            return given if is_same(by_itself, validated) else validated
    elif isinstance(given, Enum) and given == validated:
        return given  # a union takes it for a `Literal` of its value
    elif isinstance(given, dict) and isinstance(validated, dict):
        for key in given.keys() & validated.keys():
            validated[key] = with_records_of(given[key], validated[key])
        if type(given) is not dict and is_same(dict(given), dict(validated)):
            return given  # a union takes any mapping for its first that fits
    elif isinstance(given, dict) and is_record(type(validated)):
        for name, item in values_of(validated).items():
            if name in given and name in fields_of(type(validated)):
                set_field(validated, name, with_records_of(given[name], item))
    elif isinstance(given, _ORDERED) and isinstance(validated, _ORDERED) and len(given) == len(validated):
        make = getattr(validated, "_make", type(validated))
        return make(with_records_of(*pair) for pair in zip(given, validated, strict=True))
    return validated

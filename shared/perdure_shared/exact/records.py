"""Models and dataclasses that were validated once already, and whose validators must not change them again."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from perdure_shared.errors import Refusal
from perdure_shared.exact.annotations import adapter_for, class_of, fields_of, is_record, values_of
from perdure_shared.exact.compare import Path, is_same, spelled

_ORDERED = (list, tuple, deque)


def set_field(record: Any, name: str, value: Any) -> None:
    """Also of one that is frozen, or validates what is assigned."""
    if isinstance(record, BaseModel):
        vars(record)[name] = value
    else:
        object.__setattr__(record, name, value)


def validate_by_name(option: Any, fields: dict[str, Any]) -> Any:
    """Of copies, since a validator may change what it is given."""
    given = copy.deepcopy(fields["root"] if issubclass(class_of(option), RootModel) else fields)
    return adapter_for(option).validate_python(given, by_alias=False, by_name=True)


def vouch_for(record: Any, option: Any, base: Any, path: Path) -> None:
    """Refuses a record from a sender, unless validation could have made it.

    A validator that tidies or caps a value changes nothing the second time, so a field that it would still change has
    not been through it. One that converts, say dollars to cents, changes it every time. Nothing can be told from that,
    so such a field need only be accepted.
    """

    def by_name(it: Any) -> Any:
        return validate_by_name(option, values_of(it))

    def through_json(it: Any) -> Any:
        adapter = adapter_for(option)
        json = adapter.dump_json(it, by_alias=False, round_trip=True, warnings=False)
        return adapter.validate_json(json, by_alias=False, by_name=True)

    unfit = _unfit_field(record, by_name)
    if unfit is not None and _unfit_field(record, through_json) is None:
        unfit = None
    if unfit is None and option is not base:
        inherited = fields_of(base).keys()

        def as_declared(it: Any) -> Any:
            return validate_by_name(base, {name: item for name, item in values_of(it).items() if name in inherited})

        unfit = _unfit_field(record, as_declared)
    if unfit is not None:
        raise Refusal("invalid", f"{spelled((*path, *unfit))} is not a value that its validators would let through")


def _unfit_field(record: Any, validate: Callable[[Any], Any]) -> Path | None:
    try:
        once = validate(record)
    except ValidationError as error:
        return error.errors()[0]["loc"]
    except Exception:  # a validator may raise anything
        return ()
    given, first, second = values_of(record), values_of(once), {}
    with suppress(Exception):
        second = values_of(validate(once))
    for name, made in first.items():
        is_settled = name in second and is_same(made, second[name])
        if is_settled and name in given and not _is_equal(given[name], made):
            return (name,)
    return None


def _is_equal(given: Any, made: Any) -> bool:
    """JSON loses a time's zone, which is no change that a validator made."""
    return is_same(given, made) or (given == made) is True


def with_records_of(given: Any, validated: Any) -> Any:
    """`validated`, with each record as it was given. pydantic runs a model's after-validators on instances too."""
    if is_record(type(given)):
        if type(validated) is type(given) and not is_same(given, validated):
            by_itself = adapter_for(type(given)).validate_python(copy.deepcopy(given))
            return given if is_same(by_itself, validated) else validated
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

"""Puts an approver's new values into a call's input. Those come out as they were written, and all else as it was.

The new values are read as an ordinary input's would be, from JSON. The others are taken from the old input itself,
since their JSON may not say which class one has, or may leave a field out.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from perdure_shared.actions.action import Action, shown_as
from perdure_shared.errors import Refusal
from perdure_shared.values.codec import offer
from perdure_shared.values.exact.annotations import values_of
from perdure_shared.values.exact.records import validate_by_name
from perdure_shared.values.json import Json, Packed, dumps, to_json, validation_refusal


def edited(action: Action[..., Any], input: Packed, changes: dict[str, Json]) -> Packed:
    old: BaseModel = action.input.unpack(input, "input")
    model = type(old)
    values = values_of(old)
    field_of = {shown_as(model, field): field for field in values}
    fields = {field_of.get(name, name): value for name, value in changes.items()}
    with _refusing("changes: the input itself cannot be read again; input"):
        before = _through_json(old, {})
    with _refusing("changes"):
        after = _through_json(old, fields)
    for field in fields:
        if field not in values or values[field] != getattr(before, field):
            problem = "cannot be edited, since its JSON would not be read as what it shows"
            raise Refusal("invalid", f"changes.{shown_as(model, field)}: {problem}")
    new = old.model_copy(update={field: getattr(after, field) for field in fields})
    _check_others_stay(before, after, fields)
    if values_of(before) != values:  # its validators have yet to see the other fields as they really are
        with _refusing("changes"):
            before = validate_by_name(model, values)
            after = validate_by_name(model, values_of(new))
        _check_others_stay(before, after, fields)
    packed = action.input.pack(new, "changes")
    for name in sorted(input.json.keys() & packed.json.keys() - changes.keys()):  # a deploy may add or remove one
        if packed.json[name] != input.json[name]:
            raise Refusal("invalid", f"changes: they would also change how {name!r} is shown")
    _check_is_as_written(changes, packed.json, "changes")
    return packed


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a validator may raise anything
        raise validation_refusal(error, what) from None


def _through_json(record: BaseModel, fields: dict[str, Json]) -> BaseModel:
    """With other JSON for these fields."""
    model = type(record)
    sent = {}
    written = to_json(record, "input")
    for field, value in values_of(record).items():
        alias = getattr(model.model_fields.get(field), "validation_alias", None)
        name = shown_as(model, field)
        as_it_is = written[name] if name in written else offer(value, field).json
        sent[alias if isinstance(alias, str) else field] = fields.get(field, as_it_is)
    return model.model_validate_json(dumps(sent), by_alias=True, by_name=True)


def _check_others_stay(before: BaseModel, after: BaseModel, fields: dict[str, Json]) -> None:
    for field, value in values_of(after).items():
        if field not in fields and value != getattr(before, field, None):
            raise Refusal("invalid", f"changes: validating them would also change {shown_as(type(after), field)!r}")


def _check_is_as_written(written: Json, shown: Json, path: str) -> None:
    """Their approval is of what they wrote. A misspelt key would leave a default, and a validator may cap a value."""
    if isinstance(written, dict) and isinstance(shown, dict):
        for key, value in written.items():
            if key not in shown:
                raise Refusal("invalid", f"{path}.{key:.80}: there is no such field")
            _check_is_as_written(value, shown[key], f"{path}.{key:.80}")
    elif isinstance(written, list) and isinstance(shown, list) and len(written) == len(shown):
        if sorted(map(dumps, written)) != sorted(map(dumps, shown)):  # a set has an order of its own
            for index, (value, other) in enumerate(zip(written, shown, strict=True)):
                _check_is_as_written(value, other, f"{path}.{index}")
    elif _meaning(written) != _meaning(shown):
        raise Refusal("invalid", f"{path}: it would be read as {dumps(shown).decode():.200}, and not as it is written")


def _meaning(value: Json) -> object:
    """A number or a time can be spelt in several ways."""
    if type(value) in (str, int, float):
        with suppress(ArithmeticError):
            if (number := Decimal(str(value))).is_finite():
                return number
        with suppress(ValueError):
            return datetime.fromisoformat(str(value))
    return dumps(value)

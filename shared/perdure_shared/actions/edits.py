"""Puts an approver's new values into a call's input. Every other field must stay exactly as it was.

The new values are read as an ordinary input's would be, from JSON. The others are taken from the old input itself,
since their JSON may not say which class one has, or may leave a field out.
"""

from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from perdure_shared.actions.action import Action
from perdure_shared.errors import Refusal
from perdure_shared.values.codec import offer
from perdure_shared.values.exact.senders import hold_to_validators
from perdure_shared.values.json import Json, Packed, dumps, validation_refusal


def edited(action: Action[..., Any], input: Packed, changes: dict[str, Json]) -> Packed:
    old: BaseModel = action.input.unpack(input, "input")
    fields = {_field_shown_as(old, name): value for name, value in changes.items()}
    before, after = _read_again(old), _read_with(old, fields)
    new = old.model_copy(update={field: getattr(after, field) for field in fields})
    _check_is_as_shown(old, before, fields)
    _check_is_as_shown(new, _read_again(new), fields)
    _check_others_stay(before, after, fields)
    held = new.model_copy()
    hold_to_validators(held, type(new), type(new), ("changes",))  # they have yet to see the other fields as they are
    _check_others_stay(new, held, fields)
    return action.input.pack(new, "changes")


def _check_is_as_shown(model: BaseModel, read_again: BaseModel, fields: dict[str, Json]) -> None:
    """Or an approver who is shown cents could write cents, and have them taken for dollars."""
    for field in fields:
        if getattr(model, field, None) != getattr(read_again, field, None):
            problem = "cannot be edited, since its JSON would not be read as what it shows"
            raise Refusal("invalid", f"changes.{_shown_as(model, field)}: {problem}")


def _check_others_stay(before: BaseModel, after: BaseModel, fields: dict[str, Json]) -> None:
    for field, value in after:
        if field not in fields and value != getattr(before, field, None):
            raise Refusal("invalid", f"changes: validating them would also change {_shown_as(after, field)!r}")


def _read_again(model: BaseModel) -> BaseModel:
    try:
        return _read(model, {})
    except Exception as error:  # a validator may raise anything
        problem = validation_refusal(error, "input").message
        raise Refusal("invalid", f"changes: this input could not be read from its JSON again ({problem})") from None


def _read_with(model: BaseModel, fields: dict[str, Json]) -> BaseModel:
    try:
        changed = _read(model, fields)
    except Exception as error:
        raise validation_refusal(error, "changes") from None
    if unknown := _unknown_keys(model, fields) - _unknown_keys(model, {}):  # a misspelt one would leave a default
        raise Refusal("invalid", f"changes.{min(unknown):.200}: there is no such field")
    return changed


def _unknown_keys(model: BaseModel, fields: dict[str, Json]) -> set[str]:
    try:
        _read(model, fields, "forbid")
    except ValidationError as error:
        return {".".join(map(str, it["loc"])) for it in error.errors() if it["type"] == "extra_forbidden"}
    return set()


def _read(model: BaseModel, fields: dict[str, Json], extra: Literal["forbid"] | None = None) -> BaseModel:
    """The model, through JSON in which these fields have other values."""
    written = from_json(model.model_dump_json(by_alias=True, round_trip=True, warnings=False))
    values = {}
    for field, value in model:
        shown = _shown_as(model, field)
        values[field] = written[shown] if shown in written else offer(value, field).json
    sent = {_read_as(model, field): value for field, value in (values | fields).items()}
    return type(model).model_validate_json(dumps(sent), by_alias=True, by_name=True, extra=extra)


def _shown_as(model: BaseModel, field: str) -> str:
    return getattr(type(model).model_fields.get(field), "serialization_alias", None) or field


def _read_as(model: BaseModel, field: str) -> str:
    alias = getattr(type(model).model_fields.get(field), "validation_alias", None)
    return alias if isinstance(alias, str) else field


def _field_shown_as(model: BaseModel, name: str) -> str:
    fields = type(model).model_fields
    return next((field for field in fields if name in (_shown_as(model, field), _read_as(model, field))), name)

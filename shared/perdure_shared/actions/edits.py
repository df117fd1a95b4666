"""Puts an approver's new values into a call's input. Every other field must stay exactly as it was."""

from typing import Any

from pydantic import BaseModel

from perdure_shared.actions.action import Action
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, Packed, validation_refusal


def edited(action: Action[..., Any], input: Packed, changes: dict[str, Json]) -> Packed:
    """From the values themselves, since their JSON may not say which class one has, or leave a field out."""
    old: BaseModel = action.input.unpack(input, "input")
    shown_as = {_field_named(old, name): name for name in changes}
    new_values = {field: changes[name] for field, name in shown_as.items()}
    try:
        new = type(old).model_validate(dict(old) | new_values, strict=False, by_alias=False, by_name=True)
    except Exception as error:
        problem = validation_refusal(error, "changes").message
        for field, name in shown_as.items():
            problem = problem.replace(f"changes.{field}:", f"changes.{name}:")
        raise Refusal("invalid", problem) from None
    object.__setattr__(new, "__pydantic_fields_set__", old.model_fields_set | new_values.keys())
    packed, before = action.input.pack(new, "changes"), dict(old)
    altered = [name for name, value in new if name not in new_values and value != before.get(name)]
    shown = input.json.keys() & packed.json.keys()  # a deploy may have added a field, or removed one
    altered += sorted(name for name in shown - changes.keys() if packed.json[name] != input.json[name])
    if altered:  # the approver has not seen that
        raise Refusal("invalid", f"changes: validating them would also change {altered[-1]!r}")
    return packed


def _field_named(model: BaseModel, shown_as: str) -> str:
    fields = type(model).model_fields
    return next((name for name, it in fields.items() if shown_as in (it.serialization_alias, it.alias)), shown_as)

"""A sender's note gets nothing past the receiver's validators.

Each field that a note has set is validated once more, and judged by what that makes of it:

- The same, or it is the default: it stands.
- Something else each time: the validator stamps it, and has its way.
- Something that a second pass changes again: the validator converts it, say dollars to cents, and nothing shows whether
  that was done. A number stands, having been accepted. Text is refused, since it may never have been escaped.
- Something that a second pass leaves alone: the validator derives or tidies it, and has its way. But if a number may
  have been converted twice on the way there, it is refused.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

from pydantic import BaseModel, ValidationError

from perdure_shared.errors import Refusal
from perdure_shared.values.exact.annotations import adapter_for, fields_of, values_of
from perdure_shared.values.exact.compare import Path, difference, is_same, spelled
from perdure_shared.values.exact.records import set_field, validate_by_name

Fields = dict[str, Any]
Validate = Callable[[Any], Any]  # a record, of one like it

_QUANTITIES = (Number, date, time, timedelta)
_REQUIRED = object()


def hold_to_validators(record: Any, option: Any, base: Any, path: Path) -> None:
    """`base` is the class that was declared. A subclass, which the sender chose, must satisfy that too."""

    def by_name(it: Any) -> Any:
        return validate_by_name(option, values_of(it))

    def through_json(it: Any) -> Any:
        adapter = adapter_for(option)
        json = adapter.dump_json(it, by_alias=True, round_trip=True, warnings=False)
        return adapter.validate_json(json, by_alias=True, by_name=True)

    def as_declared(it: Any) -> Any:
        inherited = fields_of(base)
        return validate_by_name(base, {name: item for name, item in values_of(it).items() if name in inherited})

    if not _is_left_alone(record, through_json):  # there, a serializer undoes what its validator converts
        try:
            _hold(record, option, by_name, path)
        except Refusal as refusal:
            try:
                _hold(record, option, through_json, path)  # a validator may be written for JSON alone
            except Refusal:
                raise refusal from None
    if option is not base:
        _hold(record, base, as_declared, path)


def _is_left_alone(record: Any, validate: Validate) -> bool:
    try:
        return not _changes(record, _validated(record, validate, ()))
    except Refusal:
        return False


def _changes(record: Any, validated: Any) -> Fields:
    given = values_of(record)
    return {name: it for name, it in values_of(validated).items() if name in given and not _is_equal(given[name], it)}


def _hold(record: Any, option: Any, validate: Validate, path: Path) -> None:
    given = values_of(record)
    once = _validated(record, validate, path)
    if not (changed := _changes(record, once)):
        return
    anew = values_of(_validated(record, validate, path))
    twice = {}
    with suppress(Refusal):
        twice = values_of(_validated(once, validate, path))
    stamped = {}
    tidied = {}
    has_converted = False
    for name, made in changed.items():
        unsent = _if_left_out(name, given, option)
        if is_same(given[name], unsent):
            continue
        is_settled = name in twice and is_same(made, twice[name])
        is_quantity = difference(given[name], made, but=_QUANTITIES) is None
        is_derived = is_same(made, unsent) and made != _declared_default(name, record)
        if not is_same(made, anew[name]):
            stamped[name] = made
        elif is_quantity and not is_settled:
            has_converted = True
        elif is_settled and (not is_quantity or is_derived):
            tidied[name] = made
        else:
            raise _changed_again((*path, name))
    if tidied and has_converted:
        raise _changed_again((*path, min(tidied)))
    for name, made in (stamped | tidied).items():
        set_field(record, name, made)


def _changed_again(path: Path) -> Refusal:
    problem = "its validator would change it; send a dict, which is validated once"
    return Refusal("invalid", f"{spelled(path)}: {problem}")


def _validated(record: Any, validate: Validate, path: Path) -> Any:
    try:
        return validate(record)
    except Exception as error:  # a validator may raise anything
        field = error.errors()[0]["loc"] if isinstance(error, ValidationError) else ()
        problem = "is not a value that its validators would let through"
        raise Refusal("invalid", f"{spelled((*path, *field))} {problem}") from None


def _if_left_out(name: str, given: Fields, option: Any) -> Any:
    """Its default, which is not validated, or what is derived from the other fields."""
    try:
        others = {other: item for other, item in given.items() if other != name}
        return values_of(validate_by_name(option, others))[name]
    except Exception:  # a validator may raise anything
        return _REQUIRED


def _declared_default(name: str, record: Any) -> Any:
    fields = type(record).model_fields if isinstance(record, BaseModel) else record.__dataclass_fields__
    return getattr(fields.get(name), "default", _REQUIRED)


def _is_equal(given: Any, made: Any) -> bool:
    """JSON loses a time's zone, which is no change that a validator made."""
    return is_same(given, made) or (given == made) is True

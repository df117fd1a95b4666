"""From a type to a form's fields, and from what they send to a value."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, NaiveDatetime, TypeAdapter

from perdure import PerdureError
from perdure_console.web.schema_forms import edit_of, field_of, filled_in, value_of


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    name: str
    branches: list["Tree"] = []


def field_for(kind):
    return field_of(TypeAdapter(kind).json_schema(), "It")


@pytest.mark.parametrize(
    ("kind", "typed", "value"),
    [
        (float, ".5", 0.5),
        (int, "+007", 7),
        (int, str(10**30), 10**30),
        (Decimal, "1.10", "1.10"),
        (str, "007", "007"),
        (str, "", None),
        (list[str], "", None),
        (str | list[str], "12345", "12345"),
        (str | list[str], "[urgent] fix", "[urgent] fix"),
        (str | list[str], '["a"]', ["a"]),
        (Any, "12345", 12345),
        (Any, "plain words", "plain words"),
        (datetime, "2026-03-01T09:00", "2026-03-01T09:00:00Z"),
    ],
)
def test_what_is_typed_becomes(kind, typed, value):
    assert value_of(field_for(kind), "it", {"it": typed}, UTC) == value


@pytest.mark.parametrize(("kind", "typed"), [(float, "1,5"), (float, "inf"), (Any, '{"a": 1'), (dict, "words")])
def test_a_mistake_names_its_field(kind, typed):
    with pytest.raises(PerdureError, match=r"^It"):
        value_of(field_for(kind), "it", {"it": typed}, UTC)


def test_a_time_needs_no_zone():
    assert value_of(field_for(NaiveDatetime), "it", {"it": "2026-03-01T09:00"}, None) == "2026-03-01T09:00:00"


def test_what_has_no_fields_of_its_own_says_its_shape():
    pet = field_for(Annotated[Cat | Dog, Field(discriminator="kind")])

    assert pet.hint == 'Its shape: {"kind": "cat", "lives": integer} | {"kind": "dog"}' and not pet.takes_text
    assert field_for(tuple[int, str]).hint == "Its shape: [integer, string]" and "PT90S" in field_for(timedelta).hint
    assert field_for(Tree).parts["branches"].item.kind == "json"


@pytest.mark.parametrize(
    ("kind", "value", "is_in_fields"),
    [
        (str, "", True),
        (str, "a\r\nb", False),
        (str | None, "", False),
        (datetime, "2026-03-01T09:00:07Z", True),
        (datetime, "2026-03-01T09:00:07.5+02:00", False),
        (list[Cat], [{"kind": "cat", "lives": 9}], True),
        (list[str], ["a", ""], False),
        (Literal["a"], "b", False),
        (float, 5.0, True),
    ],
)
def test_an_edit_that_touches_nothing_changes_nothing(kind, value, is_in_fields):
    field, given = filled_in(field_for(kind), "it", value)

    assert repr(edit_of(field, "it", given, UTC)) == repr(value) and (field.kind != "json") == is_in_fields

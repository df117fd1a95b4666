"""Where two values differ. Stricter than `==`, to which 1 is `True`, and a time in Berlin is one at +01:00."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

from perdure_shared.values.exact.annotations import is_record, plain_class, values_of

Path = tuple[object, ...]
Kinds = tuple[type, ...]


def difference(given: Any, arrived: Any, *, lenient: bool = False, but: Kinds = ()) -> Path | None:
    """With `lenient`, a change of type is taken for what the annotation asked for: a coercion, or plain JSON.

    Two values of the kinds in `but` are not compared.
    """
    if given is arrived or (but and isinstance(given, but) and isinstance(arrived, but)):
        return None
    kind = type(given)
    other = type(arrived)
    if kind is other and (kind is str or kind is int):
        return None if given == arrived else ()
    if kind is int and other is float and given == arrived:  # as for `weight: float = 0`
        return None
    if kind is not other and plain_class(kind) is not plain_class(other):
        is_coerced = lenient and kind.__name__ != other.__name__
        return None if is_coerced or isinstance(given, Iterator) else ()
    if kind is dict:
        return _among(given, arrived, lenient, but)
    if isinstance(given, list | tuple | deque):
        return _along(given, arrived, lenient, but)
    if is_record(kind):
        return _among(values_of(given), values_of(arrived), lenient, but)
    if isinstance(given, Set):
        return _among(dict.fromkeys(given), dict.fromkeys(arrived), lenient, but)
    if isinstance(given, Mapping):
        return _among(given, arrived, lenient, but)
    return None if isinstance(given, Iterator) or _is_same_leaf(given, arrived) else ()


def is_same(given: Any, arrived: Any) -> bool:
    return difference(given, arrived) is None


def _along(given: Sequence[Any], arrived: Sequence[Any], lenient: bool, but: Kinds) -> Path | None:
    if len(given) != len(arrived):
        return ()
    for index, (item, other) in enumerate(zip(given, arrived, strict=True)):
        if (inner := difference(item, other, lenient=lenient, but=but)) is not None:
            return (index, *inner)
    return None


def _among(given: Mapping[Any, Any], arrived: Mapping[Any, Any], lenient: bool, but: Kinds) -> Path | None:
    if len(given) != len(arrived):
        return ()
    keys = {key: key for key in arrived}
    for key, item in given.items():
        if key not in keys:
            if lenient:  # its key may have become text
                continue
            return (key,)
        if key is not keys[key] and difference(key, keys[key], lenient=lenient) is not None:
            return (key,)
        if (inner := difference(item, arrived[key], lenient=lenient, but=but)) is not None:
            return (key, *inner)
    return None


def _is_same_leaf(given: Any, arrived: Any) -> bool:
    if isinstance(given, float):
        return given == arrived or (math.isnan(given) and math.isnan(arrived))
    if isinstance(given, Decimal):
        return bool(given.as_tuple() == arrived.as_tuple())
    if isinstance(given, datetime | time):
        return given.isoformat() == arrived.isoformat() and zone_of(given) == zone_of(arrived)
    if not isinstance(given, Enum) and not any("__eq__" in vars(cls) for cls in type(given).__mro__[:-1]):
        return True  # it has no notion of equality, so no copy could do better
    try:
        return (given == arrived) is not False  # an array answers with an array
    except Exception:
        return True


def zone_of(moment: datetime | time) -> str | None:
    return getattr(moment.tzinfo, "key", None)


def parts_of(value: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """The value, and all that is in it."""
    yield value
    if id(value) in within:
        return
    if is_record(type(value)):
        inner = list(values_of(value).values())
    elif isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple | deque | Set):
        inner = list(value)
    else:
        return
    for item in inner:
        yield from parts_of(item, (*within, id(value)))


def spelled(path: Path) -> str:
    return ".".join(str(part)[:80] for part in path)

"""What an annotation allows at one place in a value."""

import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import pydantic
from pydantic import BaseModel, TypeAdapter
from typing_extensions import NotRequired, ReadOnly, Required, get_type_hints, is_typeddict  # noqa: UP035
from typing_inspection import typing_objects

T = TypeVar("T")

_WRAPPERS = (Annotated, Required, NotRequired, ReadOnly, typing.Final)
_CACHED = 1_024
_STAND_INS: dict[object, type] = {  # classes that only name a constraint, and have no instances
    pydantic.AwareDatetime: datetime,
    pydantic.NaiveDatetime: datetime,
    pydantic.PastDatetime: datetime,
    pydantic.FutureDatetime: datetime,
    pydantic.PastDate: date,
    pydantic.FutureDate: date,
}

if sys.version_info < (3, 12):
    # There a `typing.TypedDict` does not know its bases, so pydantic turns it away. It needs them only to inherit a
    # config, whereas the fields are all there.
    from pydantic._internal import _decorators, _generate_schema

    _get_bases = _decorators.get_bases

    def _known_bases(tp: type[Any]) -> tuple[type[Any], ...]:
        return () if is_typeddict(tp) and not hasattr(tp, "__orig_bases__") else _get_bases(tp)

    _generate_schema._SUPPORTS_TYPEDDICT = True
    _decorators.get_bases = _known_bases


def cached_by_annotation(make: Callable[[Any], T]) -> Callable[[Any], T]:
    """`A | B` equals `B | A`, but does not validate alike, so its spelling is part of the key."""

    @lru_cache(maxsize=_CACHED)
    def cached(annotation: Any, spelling: str) -> T:
        return make(annotation)

    def get(annotation: Any) -> T:
        try:
            return cached(annotation, "" if isinstance(annotation, type) else repr(annotation))
        except TypeError:  # an annotation need not be hashable
            return make(annotation)

    return get


adapter_for: Callable[[Any], TypeAdapter[Any]] = cached_by_annotation(TypeAdapter)


def options_of(annotation: Any) -> list[Any]:
    """The members of a union, or else the one type, without aliases and validators. `Any` if it says nothing."""
    if type(annotation) is type and annotation is not object:
        return [_STAND_INS.get(annotation, annotation)]
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in _WRAPPERS:
        return options_of(arguments[0])
    if origin in (Union, types.UnionType):
        return [option for member in arguments for option in options_of(member)]
    if origin is Literal:
        return list(dict.fromkeys(map(type, arguments)))
    if typing_objects.is_typealiastype(annotation):
        return options_of(annotation.__value__)
    if typing_objects.is_typealiastype(origin):
        return options_of(_filled_in(origin.__value__, dict(zip(origin.__type_params__, arguments, strict=False))))
    if typing_objects.is_newtype(annotation):
        return options_of(annotation.__supertype__)
    if isinstance(annotation, TypeVar):
        return options_of(annotation.__bound__ or any_of(list(annotation.__constraints__)))
    if annotation is None:
        return [types.NoneType]
    return [annotation if isinstance(origin or annotation, type) and annotation is not object else Any]


def any_of(annotations: list[Any]) -> Any:
    return Union[tuple(annotations)] if annotations else Any  # noqa: UP007


def class_of(option: Any) -> type:
    cls: type = get_origin(option) or option
    return dict if is_typeddict(cls) else cls


def is_record(cls: type) -> bool:
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def plain_class(cls: type) -> type:
    """`Box`, for pydantic's `Box[int]`."""
    return (issubclass(cls, BaseModel) and cls.__pydantic_generic_metadata__["origin"]) or cls


def descendants(cls: type) -> Iterator[type]:
    """Only those that the app has defined already."""
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        if plain_class(child) is child:
            yield child
        yield from descendants(child)


def values_of(record: Any) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        held = vars(record)
        declared = {name: held[name] for name in type(record).__pydantic_fields__ if name in held}
        return declared | (record.model_extra or {})
    return {it.name: getattr(record, it.name) for it in dataclasses.fields(record) if hasattr(record, it.name)}


def fields_of(option: Any) -> dict[str, Any]:
    """The annotation of each field of a model, dataclass, TypedDict or NamedTuple."""
    cls = get_origin(option) or option
    if issubclass(cls, BaseModel):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    arguments = dict(zip(getattr(cls, "__parameters__", ()), get_args(option), strict=False))
    return {name: _filled_in(hint, arguments) for name, hint in _hints(cls).items()}


def extras_annotation(option: Any) -> Any:
    """Of the fields that a model allows beyond those that it declares."""
    cls = class_of(option)
    arguments = get_args(_hints(cls).get("__pydantic_extra__")) if issubclass(cls, BaseModel) else ()
    return arguments[1] if arguments and type(None) not in arguments else Any


@lru_cache(maxsize=_CACHED)
def _hints(cls: type) -> dict[str, Any]:
    try:
        return get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except (NameError, TypeError):
        return dict(getattr(cls, "__annotations__", {}))


def _filled_in(hint: Any, arguments: Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return arguments.get(hint, hint)
    if arguments and get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(it, it) for it in variables)]
    return hint


def item_annotation(option: Any, index: int) -> Any:
    cls = class_of(option)
    arguments = get_args(option)
    if hasattr(cls, "_fields"):
        return fields_of(option).get(cls._fields[index], Any) if index < len(cls._fields) else Any
    if cls is tuple and arguments and arguments[-1] is not ...:
        return arguments[index] if index < len(arguments) else Any
    return arguments[0] if arguments else Any


def key_annotation(option: Any) -> Any:
    if _has_fields(option):
        return str
    return get_args(option)[0] if get_args(option) else Any


def value_annotation(option: Any, key: str) -> Any:
    if not _has_fields(option):
        return get_args(option)[1] if len(get_args(option)) == 2 else Any
    cls = class_of(option)
    if issubclass(cls, BaseModel):
        key = next((name for name, field in cls.model_fields.items() if field.validation_alias == key), key)
    return fields_of(option).get(key, Any)


def _has_fields(option: Any) -> bool:
    return is_typeddict(get_origin(option) or option) or is_record(class_of(option))

"""Carries values of one Python type into the log and back, so that what arrives equals what was given."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Generic, Self, TypeVar, get_origin

from pydantic import PydanticUserError, TypeAdapter

from perdure_shared.errors import Refusal
from perdure_shared.values.exact.annotations import cached_by_annotation, is_record, options_of
from perdure_shared.values.exact.compare import difference, is_same, parts_of, spelled
from perdure_shared.values.exact.describe import Undescribable, describe
from perdure_shared.values.exact.rebuild import Rebuilder
from perdure_shared.values.exact.records import with_records_of
from perdure_shared.values.exact.rivals import Rivals, is_ambiguous, rivals_in
from perdure_shared.values.json import Json, Packed, dumps, to_json, validation_refusal

T = TypeVar("T")

_FAILED: Any = object()


def offer(value: object, what: str) -> Packed:
    """For a sender, who may not know the receiver's type. The receiver `accept`s it."""
    refusal = None
    try:
        json = to_json(value, what)
    except Refusal as unwritable:
        refusal = unwritable
    try:
        described = describe(value, what)
    except Undescribable:
        if refusal is not None:
            raise refusal from None
        return Packed(json)
    if refusal is not None:
        json = to_json(described.json, what)
    return _noted(json, described, what) if described.exact else Packed(json)


def _noted(json: Json, described: Packed, what: str) -> Packed:
    """A note mirrors the JSON that `describe` wrote. If the stored JSON is another, the note brings its own."""
    note = described.exact or {}
    if dumps(described.json) != dumps(json):
        note = note | {"value": described.json}
    return Packed(json, to_json(note, what))


class Codec(Generic[T]):
    """`pack` is for a value that the app's own code made, and `accept` for one that was sent. `unpack` reads either."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(annotation)
        except PydanticUserError:
            raise Refusal("invalid", f"{annotation!r} cannot be stored as JSON; use a pydantic type") from None
        self._untyped = options_of(annotation) == [Any]
        self.expires = "'now_op': 'future'" in repr(self._adapter.core_schema)  # what is valid today is not tomorrow
        self._schema: dict[str, Json] | None = None

    def complete(self) -> Self:
        """A model may name a class that is defined after it. If there is none, that must show before any effect."""
        try:
            self._adapter.rebuild()
        except NameError as error:
            problem = str(error).splitlines()[0]
            raise Refusal("invalid", f"{self._annotation!r} cannot be stored as JSON: {problem}") from None
        return self

    @cached_property
    def _has_factories(self) -> bool:
        return "'default_factory'" in repr(self.complete()._adapter.core_schema)

    @cached_property
    def _rivals(self) -> Rivals:
        return rivals_in(self.complete()._annotation)

    def _needs_no_note(self, value: Any, decoded: Any) -> bool:
        """Its JSON gives this very value, and would after a deploy that sorts or shortens a union."""
        return decoded is not _FAILED and is_same(value, decoded) and not is_ambiguous(value, self._rivals)

    def encode(self, value: T, what: str) -> Json:
        """The JSON alone."""
        return to_json(value, what, None if self._annotation is Any else self._adapter)

    def encode_by_name(self, value: T) -> Json:
        return self._adapter.dump_python(value, mode="json", by_alias=False, round_trip=True, warnings=False)

    def decode(self, value: Json, what: str) -> T:
        """Of JSON alone. Always a fresh object, so user code cannot change what the log holds."""
        try:
            return self._adapter.validate_json(dumps(value), by_alias=True, by_name=True)
        except Exception as error:
            raise validation_refusal(error, what) from None

    def validate(self, value: object, what: str) -> T:
        """Of Python values. A model that is already made is taken as it is."""
        try:
            return self._adapter.validate_python(value, by_alias=True, by_name=True)
        except Exception as error:
            raise validation_refusal(error, what) from None

    def pack(self, value: T, what: str) -> Packed:
        json = _FAILED
        decoded = _FAILED
        refusal = None
        try:
            json = self.encode(value, what)
            decoded = self.decode(json, what)
        except Refusal as plainly:
            if plainly.code == "too_large":
                raise
            refusal = plainly
        if refusal is None and (self._untyped or self._needs_no_note(value, decoded)):
            return Packed(json)
        try:
            if any(isinstance(it, Iterator) for it in parts_of(value)):  # writing it has used it up
                raise Undescribable
            given = describe(value, what)
            meant = self._meant(given, what)
        except (Undescribable, Refusal) as problem:
            if refusal is not None:
                raise refusal from None
            if isinstance(problem, Refusal):
                _check_nothing_is_lost(value, decoded, what)
            return self._keep(decoded, json, what)
        return self._keep(meant, to_json(given.json, what) if json is _FAILED else json, what)

    def accept(self, offered: Packed, what: str, *, trusted: bool) -> Packed:
        """Validates once, and fixes defaults such as `uuid4` that would come out differently on a replay."""
        if offered.exact is None:
            value = self.decode(offered.json, what)
            return self._keep(value, offered.json, what) if self._has_factories or self._rivals else offered
        given = self._rebuild(offered, what, Rebuilder(raw=True, trusted=trusted))
        try:
            value = self._validate(given, what)
        except Refusal:  # a validator may be written for JSON alone
            value = self.decode(offered.json, what)
            _check_nothing_is_lost(given, value, what)
        if trusted or self._comes_of(offered.json, value):
            return self._keep(value, offered.json, what)
        try:  # so that the JSON which people read is of the value itself, whatever the sender wrote
            json = self.encode(value, what)
        except Refusal:
            return self.pack(value, what)
        return self._keep(value, json, what)

    def unpack(self, packed: Packed, what: str) -> T:
        if packed.exact is None or (self._untyped and "value" in packed.exact):
            return self.decode(packed.json, what)
        value: T = self._rebuild(packed, what, Rebuilder(raw=False, rivals=packed.exact.get("rivals", ())))
        return value

    def schema(self) -> dict[str, Json]:
        if self._schema is None:
            try:
                self._schema = self._adapter.json_schema()
            except PydanticUserError as error:
                raise Refusal("invalid", f"the type has no JSON Schema: {error.message}") from None
        return self._schema

    def schema_for_a_form(self) -> dict[str, Json]:
        """A type that has none is given the schema that anything fits."""
        try:
            return self.schema()
        except Exception:  # a user's own type may raise anything
            return {}

    def _comes_of(self, json: Json, value: Any) -> bool:
        try:
            return self._needs_no_note(value, self.decode(json, "it"))
        except Refusal:
            return False

    def _rebuild(self, packed: Packed, what: str, rebuilder: Rebuilder) -> Any:
        assert packed.exact is not None
        note = {name: it for name, it in packed.exact.items() if name not in ("value", "rivals")}
        try:
            return rebuilder.value(packed.exact.get("value", packed.json), note, self._annotation, (what,))
        except Refusal:
            raise
        except Exception as error:  # a sender may put anything in a note
            raise Refusal("invalid", f"exact: does not describe {what} ({error!a:.200})") from None

    def _validate(self, given: Any, what: str) -> Any:
        if is_record(type(given)) and get_origin(self._annotation) is not Annotated:
            return given
        try:
            validated = self._adapter.validate_python(copy.deepcopy(given), by_alias=True, by_name=True)
            return with_records_of(given, validated)
        except Exception as error:
            raise validation_refusal(error, what) from None

    def _meant(self, given: Packed, what: str) -> Any:
        """A result is coerced and tidied as its annotation says. But what converts it every time has had its turn."""
        rebuilt = self._rebuild(Packed(given.json, given.exact or {}), what, Rebuilder(raw=True))
        once = self._validate(rebuilt, what)
        if difference(rebuilt, once, lenient=True) is not None:
            with suppress(Refusal):
                if is_same(once, self._validate(once, what)):
                    return once
            return rebuilt
        return once

    def _keep(self, value: Any, json: Json, what: str) -> Packed:
        """This JSON, with a note if it would not give back this very value."""
        plain = _FAILED
        with suppress(Refusal):
            if self._has_factories and (filled := _filled(json, self.encode(value, what))) != json:
                self.decode(filled, what)
                json = filled
        with suppress(Refusal):
            plain = self.decode(json, what)
        if self._needs_no_note(value, plain):
            return Packed(json)
        try:
            packed = _noted(json, describe(value, what), what)
            if packed.exact and is_ambiguous(value, self._rivals):
                packed.exact["rivals"] = sorted(cls.__name__ for cls in self._rivals)
            arrived = self.unpack(packed, what)
        except (Undescribable, Refusal):
            packed = Packed(json)
            arrived = self.decode(json, what)
        _check_nothing_is_lost(value, arrived, what)
        return Packed(json) if self._needs_no_note(arrived, plain) else packed


def _check_nothing_is_lost(given: Any, arrived: Any, what: str) -> None:
    if (path := difference(given, arrived, lenient=True)) is not None:
        raise Refusal("invalid", f"{spelled((what, *path))} cannot be stored so that it comes back the same")


def _filled(given: Json, full: Json) -> Json:
    if isinstance(given, dict) and isinstance(full, dict):
        return full | {key: _filled(item, full.get(key)) for key, item in given.items()}
    if isinstance(given, list) and isinstance(full, list) and len(given) == len(full):
        return [_filled(item, whole) for item, whole in zip(given, full, strict=True)]
    return given


codec: Callable[[Any], Codec[Any]] = cached_by_annotation(Codec)

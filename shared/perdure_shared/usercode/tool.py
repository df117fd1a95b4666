"""Tools: what the model is told about each, and how its input becomes a call."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, ParamSpec, TypeVar

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from perdure_shared.errors import Refusal
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.limit import Limit, checked_limit
from perdure_shared.usercode.options import expect_text
from perdure_shared.usercode.signatures import innermost, name_of, resolved, signature_of
from perdure_shared.values.codec import Codec
from perdure_shared.values.json import Json

P = ParamSpec("P")
R = TypeVar("R")

Invocation = Callable[[Context], Awaitable[Any]]

OUTPUT_TOOL = "perdure_output"  # through which a model gives a typed answer

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


@dataclass(eq=False)
class Tool:
    name: str
    description: str
    schema: dict[str, Json]
    timeout: float
    limit: Limit | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name) or self.name == OUTPUT_TOOL:
            raise Refusal(
                "invalid", f"tool name {self.name!r} is reserved, or holds more than letters, digits, _ and -"
            )

    @property
    def repeatable(self) -> bool:
        """Whether a call that was cut off may simply run again."""
        return True

    @property
    def definition(self) -> dict[str, Json]:
        """What the model is told of it."""
        description = {"description": self.description} if self.description else {}
        return {"name": self.name, **description, "input_schema": self.schema}

    def bind(self, input: dict[str, Json]) -> Invocation:
        """Refuses input that does not fit."""
        raise Refusal("invalid", f"{self.name} cannot be called directly")


class FunctionTool(Tool, Generic[P, R]):
    """Still callable as the plain function that it was."""

    def __init__(
        self, fn: Callable[P, R], name: str | None, description: str | None, timeout: float, limit: Limit | None
    ) -> None:
        functools.update_wrapper(self, fn)
        self._parameters = signature_of(fn).parameters
        self.fn = fn
        expect_text(name, "a tool's name", optional=True)
        name = name or name_of(fn)
        expect_text(description, f"tool {name!r}: description", optional=True)
        doc = docstring_parser.parse(inspect.getdoc(innermost(fn)) or "")
        types = [resolved(parameter.annotation, f"tool {name!r}") for parameter in self._parameters]
        self.takes_model = len(types) == 1 and inspect.isclass(types[0]) and issubclass(types[0], BaseModel)
        described = {param.arg_name: param.description for param in doc.params}
        self._model: type[BaseModel] = types[0] if self.takes_model else self._arguments_model(name, described)
        self.input: Codec[Any] = Codec(self._model)
        if (schema := as_object(self.input.schema())) is None:
            raise Refusal("invalid", f"tool {name!r}: its input must be an object")
        super().__init__(name, description or (doc.description or "").strip(), schema, timeout)
        self.limit = checked_limit(limit, f"tool {name!r}")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def _arguments_model(self, name: str, described: dict[str, str | None]) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise Refusal("invalid", f"tool {name!r}: parameter {parameter.name!r} must be an ordinary, named one")
            text = {"description": described[parameter.name]} if described.get(parameter.name) else {}
            # Under an alias, since names such as `json` and `copy` are taken on a pydantic model.
            annotation = Annotated[parameter.annotation, Field(alias=parameter.name, **text)]  # type: ignore[name-defined]
            fields[f"argument_{index}"] = annotation, ... if parameter.default is parameter.empty else parameter.default
        try:
            return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        except PydanticUserError as error:
            raise Refusal("invalid", f"tool {name!r}: {error.message.splitlines()[0]}") from None

    def parse(self, input: dict[str, Json]) -> Any:
        return self.input.decode(input, "input")

    def arguments(self, parsed: Any) -> dict[str, Any]:
        values = [parsed] if self.takes_model else [value for _, value in parsed]
        return {parameter.name: value for parameter, value in zip(self._parameters, values, strict=True)}

    def bind(self, input: dict[str, Json]) -> Invocation:
        kwargs = self.arguments(self.parse(input))
        return lambda context: functions.call(self.fn, (), kwargs, context)


def as_object(schema: dict[str, Json]) -> dict[str, Json] | None:
    if schema.keys() == {"$ref", "$defs"}:  # how pydantic writes a recursive model
        target = schema["$defs"].get(schema["$ref"].removeprefix("#/$defs/"))
        schema = target | {"$defs": schema["$defs"]} if isinstance(target, dict) else schema
    return schema if schema.get("type") == "object" and schema.keys().isdisjoint({"anyOf", "oneOf", "allOf"}) else None

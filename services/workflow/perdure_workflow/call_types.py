"""The shapes by which type checkers hold a step's arguments against its function. Nothing here runs."""

from collections.abc import Callable, Mapping
from typing import Concatenate, Never, Protocol, TypeAlias, TypedDict, TypeVar
from uuid import UUID

from perdure_shared.usercode.context import Context
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.retry import Retry
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.codec import Codec
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json

A = TypeVar("A", contravariant=True)
B = TypeVar("B", contravariant=True)
R = TypeVar("R", covariant=True)
F = TypeVar("F", covariant=True)
T = TypeVar("T")

AnyContext = Context[Never]  # every `Context[Deps]` takes it
Key = str | int | UUID | None


class ActOptions(TypedDict, total=False):
    key: Key
    undo: Function | None


class DoOptions(ActOptions, total=False):
    retry: Retry
    timeout: Duration
    limit: Limit | None


class ChildOptions(TypedDict, total=False):
    timeout: Duration | None
    key: Key
    metadata: Mapping[str, Json] | None


# With a keyword-only `ctx`. mypy cannot follow a `TypeVarTuple` through these, so there is one for each count.


class NoneAndCtx(Protocol[R]):
    def __call__(self, *, ctx: AnyContext) -> R: ...


class OneAndCtx(Protocol[A, R]):
    def __call__(self, first: A, /, *, ctx: AnyContext) -> R: ...


class TwoAndCtx(Protocol[A, B, R]):
    def __call__(self, first: A, second: B, /, *, ctx: AnyContext) -> R: ...


WithContext: TypeAlias = (
    Callable[Concatenate[AnyContext, ...], object]
    | Callable[Concatenate[Never, AnyContext, ...], object]
    | Callable[Concatenate[Never, Never, AnyContext, ...], object]
    | Callable[Concatenate[Never, Never, Never, AnyContext, ...], object]
    | Callable[Concatenate[Never, Never, Never, Never, AnyContext, ...], object]
    | Callable[Concatenate[Never, Never, Never, Never, Never, AnyContext, ...], object]
    | OneAndCtx[Never, object]
    | TwoAndCtx[Never, Never, object]
)


class ActionOf(Protocol[F, T]):
    """An action with a function of this shape, and this result."""

    @property
    def fn(self) -> F: ...

    @property
    def output(self) -> Codec[T]: ...


class WrongArguments:
    """It cannot be awaited, so that a checker says so."""

"""Calls users' functions: sync or async, with a `Context` if they want one, and never past their timeout."""

import asyncio
import functools
import inspect
import typing
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure_shared.context import Context
from perdure_shared.errors import Refusal
from perdure_shared.tasks import ends_within
from perdure_shared.threads import in_thread

Function = Callable[..., Any]
Interceptor = Callable[[Function, str | None, Context | None, Callable[[Function], Awaitable[Any]]], Awaitable[Any]]

# Set only in a simulated process, which watches the calls, crashes around them, and may put another function in.
interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

_signatures: "weakref.WeakKeyDictionary[Function, Signature]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Signature:
    parameters: Sequence[inspect.Parameter]  # without the context
    returns: Any
    context: inspect.Parameter | None
    context_index: int
    is_async: bool


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False  # its thread or request may live on


def signature_of(fn: Function) -> Signature:
    try:
        return _signatures[fn]
    except (KeyError, TypeError):
        signature = _inspect(fn)
    with suppress(TypeError):  # not everything callable can be weakly referenced
        _signatures[fn] = signature
    return signature


def _inspect(fn: Function) -> Signature:
    if not callable(fn):
        hint = ": pass the function and its arguments, without calling it" if inspect.iscoroutine(fn) else ""
        raise Refusal("invalid", f"expected a function, not {type(fn).__name__}{hint}")
    inner: Any = fn
    while isinstance(inner, functools.partial):
        inner = inner.func
    if not (inspect.isroutine(inner) or inspect.isclass(inner)):
        inner = inner.__call__
    is_async = inspect.iscoroutinefunction(inner)
    try:
        declared = inspect.signature(fn)
    except ValueError:  # some built-ins
        return Signature((), Any, None, 0, is_async)
    resolve = functools.partial(_resolve, inspect.unwrap(inner))
    parameters = [item.replace(annotation=resolve(item.annotation)) for item in declared.parameters.values()]
    context = next((item for item in parameters if item.annotation in (Context, Context | None)), None)
    returns = inner if inspect.isclass(inner) else resolve(declared.return_annotation)
    if typing.get_origin(returns) in (Coroutine, typing.get_origin(typing.Awaitable)):
        returns = typing.get_args(returns)[-1]
    if returns in (typing.NoReturn, typing.Never):
        returns = Any
    index = parameters.index(context) if context else 0
    return Signature([item for item in parameters if item is not context], returns, context, index, is_async)


def _resolve(fn: Any, annotation: Any) -> Any:
    """One at a time, so that a name imported only for type checking spoils nothing but its own annotation."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, type) and not typing.get_args(annotation):
        return annotation

    def carrier() -> None: ...

    carrier.__annotations__ = {"it": annotation}
    try:
        nearby = inspect.getclosurevars(fn).nonlocals if getattr(fn, "__closure__", None) else {}
    except ValueError:
        nearby = {}
    try:
        return typing.get_type_hints(carrier, getattr(fn, "__globals__", {}), dict(nearby), include_extras=True)["it"]
    except (NameError, AttributeError):
        return Unresolved(str(annotation))


@dataclass(frozen=True)
class Unresolved:
    text: str


def resolved(annotation: Any, where: str) -> Any:
    if isinstance(annotation, Unresolved):
        raise Refusal("invalid", f"{where}: cannot find the type {annotation.text}; define it at module level")
    return annotation


async def call(
    fn: Function,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    context: Context | None = None,
    step: str | None = None,
    guard: Callable[[], None] | None = None,
) -> Any:
    """`guard` may raise to prevent the call. It runs last of all, in the very thread that then calls `fn`."""
    if (intercept := interceptor.get()) is None:
        return await _call(fn, args, kwargs, context, guard)
    return await intercept(fn, step, context, lambda chosen: _call(chosen, args, kwargs, context, guard))


async def _call(
    fn: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    context: Context | None,
    guard: Callable[[], None] | None,
) -> Any:
    signature, positional, named = signature_of(fn), list(args), dict(kwargs or {})
    if (wanted := signature.context) is not None and context is not None:
        if wanted.kind != wanted.KEYWORD_ONLY and signature.context_index <= len(positional):
            positional.insert(signature.context_index, context)
        else:
            named[wanted.name] = context

    def begin() -> Any:
        if guard is not None:
            guard()
        return fn(*positional, **named)

    result = begin() if signature.is_async else await in_thread(begin, guard)
    return await result if inspect.isawaitable(result) else result


def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Outcome]:
    """Whatever the code raises is its outcome."""

    async def guarded() -> Outcome:
        try:
            return Outcome(await work)
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too: one bad function must not stop the service
            return Outcome(error=error)

    task = asyncio.create_task(guarded())
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
    return task


async def attempt(work: Coroutine[Any, Any, Any], seconds: float) -> Outcome:
    """Past the timeout the code is cancelled, and not waited for."""
    task = start(work)
    try:
        await ends_within(task, seconds)
    finally:
        finished = task.done()
        task.cancel()
    return task.result() if finished else Outcome(None, TimeoutError(f"timed out after {seconds:g} s"), True)

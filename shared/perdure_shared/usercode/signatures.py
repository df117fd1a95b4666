"""What a user's function takes and returns, and where it wants its `Context`."""

import ast
import functools
import inspect
import re
import sys
import typing
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType, SimpleNamespace
from typing import Any

from perdure_shared.errors import Refusal
from perdure_shared.usercode.context import Context
from perdure_shared.values.exact.annotations import options_of

Function = Callable[..., Any]

_signatures: "weakref.WeakKeyDictionary[Function, Signature]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Signature:
    parameters: Sequence[inspect.Parameter]  # without the context, and without what a partial has bound
    returns: Any
    context: inspect.Parameter | None
    context_index: int
    is_async: bool


@dataclass(frozen=True)
class Unresolved:
    text: str


def signature_of(fn: Function) -> Signature:
    try:
        return _signatures[fn]
    except (KeyError, TypeError):
        signature = _inspect(fn)
    with suppress(TypeError):  # not everything callable can be weakly referenced
        _signatures[fn] = signature
    return signature


def accepts(fn: Function, arguments: int) -> bool:
    """Whether it can be called with so many, beside its `Context`."""
    try:
        inspect.signature(fn)
        inspect.Signature(signature_of(fn).parameters).bind(*[None] * arguments)
    except ValueError:  # some built-ins do not say
        return True
    except TypeError:
        return False
    return True


def resolved(annotation: Any, where: str) -> Any:
    if isinstance(annotation, Unresolved):
        raise Refusal("invalid", f"{where}: cannot find the type {annotation.text}; define it at module level")
    return annotation


def innermost(fn: Any) -> Any:
    """The function under any partials, whose name and docstring they lack."""
    while isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    return fn


def name_of(fn: Function) -> str:
    return str(getattr(innermost(fn), "__name__", type(innermost(fn)).__name__))


def _inspect(fn: Function) -> Signature:
    if not callable(fn):
        hint = ": pass the function and its arguments, without calling it" if inspect.iscoroutine(fn) else ""
        raise Refusal("invalid", f"expected a function, not {type(fn).__name__}{hint}")
    called: Any = fn
    while isinstance(called, functools.partial):
        called = called.func
    is_async = inspect.iscoroutinefunction(_routine(called))
    written, bound = _as_written(fn)
    try:
        declared = inspect.signature(fn)
    except ValueError:  # some built-ins
        return Signature((), Any, None, 0, is_async)
    resolve = functools.partial(_resolve, written)
    parameters = [
        it.replace(annotation=resolve(it.annotation)) for it in declared.parameters.values() if it.name not in bound
    ]
    context = next((it for it in parameters if _is_context(it.annotation)), None)
    returns = called if inspect.isclass(called) else resolve(declared.return_annotation)
    if typing.get_origin(returns) in (Coroutine, typing.get_origin(typing.Awaitable)):
        returns = typing.get_args(returns)[-1]
    if returns in (typing.NoReturn, typing.Never):
        returns = Any
    index = parameters.index(context) if context else 0
    return Signature([item for item in parameters if item is not context], returns, context, index, is_async)


def _routine(fn: Any) -> Any:
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else fn.__call__


def _as_written(fn: Any) -> tuple[Any, set[str]]:
    """The function that has the annotations, and the keywords that partials have bound on the way to it."""
    bound: set[str] = set()
    while True:
        fn = inspect.unwrap(fn, stop=lambda it: isinstance(it, functools.partial))
        if not isinstance(fn, functools.partial):
            return inspect.unwrap(_routine(fn)), bound
        bound = bound | fn.keywords.keys()
        fn = fn.func


def _is_context(annotation: Any) -> bool:
    options = [option for option in options_of(annotation) if option is not NoneType]
    return [typing.get_origin(option) or option for option in options] == [Context]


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
    module = getattr(fn, "__module__", None) or ""
    names = getattr(fn, "__globals__", None) or getattr(sys.modules.get(module), "__dict__", {})
    with suppress(NameError, AttributeError):
        return typing.get_type_hints(carrier, names, dict(nearby), include_extras=True)["it"]
    with suppress(NameError, AttributeError):
        nearby = _names_for_context(module) | dict(nearby)
        return typing.get_type_hints(carrier, names, nearby, include_extras=True)["it"]
    if _is_context(annotation) or ((bare := _without_deps(annotation)) and _is_context(_resolve(fn, bare))):
        return Context
    return Unresolved(str(annotation))


def _without_deps(annotation: Any) -> str | None:
    """`Context[Deps]` as `Context`, since `Deps` may be imported only for type checking."""
    bare, found = re.subn(r"\[[^][]*\]", "", annotation, count=1) if isinstance(annotation, str) else ("", 0)
    return bare if found else None


@functools.lru_cache(maxsize=256)
def _names_for_context(module: str) -> dict[str, Any]:
    """What a module calls `Context`, which it may import under `TYPE_CHECKING`. It may also mean another library's."""
    names: dict[str, Any] = {"Context": Context, "perdure": SimpleNamespace(Context=Context)}
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return names
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            name = alias.asname or alias.name
            source = getattr(node, "module", None) or ""
            if alias.name == "perdure":
                names[name] = SimpleNamespace(Context=Context)
            elif alias.name == "Context" and source.partition(".")[0] in ("perdure", "perdure_shared"):
                names[name] = Context
            elif name == "Context":
                names.pop(name, None)
    return names

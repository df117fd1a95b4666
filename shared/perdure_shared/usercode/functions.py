"""Calls users' functions: sync or async, with a `Context` if they want one, and never past their timeout."""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

from perdure_shared.aio.activity import note_begun
from perdure_shared.aio.allowance import Allowance, own_allowance
from perdure_shared.aio.tasks import ends_within
from perdure_shared.aio.threads import in_thread, threads
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.signatures import Function, signature_of

Interceptor = Callable[[Function, str | None, Context | None, Callable[[Function], Awaitable[Any]]], Awaitable[Any]]

# Set only in a simulated process, which watches the calls, crashes around them, and may put another function in.
interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


# In a workflow's code, and in every function that Perdure calls.
is_inside_perdure: ContextVar[bool] = ContextVar("is_inside_perdure", default=False)

_running: "weakref.WeakSet[asyncio.Task[Any]]" = weakref.WeakSet()


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False  # its thread or request may live on


async def call(
    fn: Function,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    context: Context | None = None,
    step: str | None = None,
    guard: Callable[[], None] | None = None,
) -> Any:
    """`guard` may raise to prevent the call. It runs last of all, in the very thread that then calls `fn`."""
    is_inside_perdure.set(True)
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
    signature = signature_of(fn)
    positional = list(args)
    named = dict(kwargs or {})
    if (wanted := signature.context) is not None and context is not None:
        if wanted.kind != wanted.KEYWORD_ONLY and signature.context_index <= len(positional):
            positional.insert(signature.context_index, context)
        else:
            named[wanted.name] = context

    def begin() -> Any:
        if guard is not None:
            guard()
        elif context is not None and (allowance := own_allowance()) is not None and allowance.waited:
            context.deadline += timedelta(seconds=allowance.waited)
        return fn(*positional, **named)

    result = begin() if signature.is_async else await in_thread(begin, guard, fn)
    return await result if inspect.isawaitable(result) else result


def start(work: Coroutine[Any, Any, Any], allowance: Allowance) -> asyncio.Task[Outcome]:
    """Whatever the code raises is its outcome."""

    async def guarded() -> Outcome:
        try:
            with allowance:
                return Outcome(await work)
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too: one bad function must not stop the service
            return Outcome(error=error, timed_out=error is allowance.overrun)

    task = asyncio.create_task(guarded())
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
    note_begun(lambda: not task.done())
    _running.add(task)
    return task


def is_any_running() -> bool:
    """In this process, also past its timeout or a cancel."""
    loop = asyncio.get_running_loop()
    return bool(threads.abandoned) or any(it.get_loop() is loop and not it.done() for it in _running)


async def attempt(work: Coroutine[Any, Any, Any], seconds: float) -> Outcome:
    """Past the timeout the code is cancelled, and not waited for."""
    allowance = Allowance(seconds)
    task = start(work, allowance)
    left = seconds
    made_up_for = 0.0  # of the time that it waited for a thread, which does not count
    try:
        while not await ends_within(task, left) and allowance.waited > made_up_for:
            left = allowance.waited - made_up_for
            made_up_for = allowance.waited
    finally:
        finished = task.done()
        task.cancel()
    if finished:
        return task.result()
    return Outcome(None, allowance.overrun or TimeoutError(f"timed out after {seconds:g} s"), True)

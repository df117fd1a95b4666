"""The steps that call the app's own functions: `do` and `act`.

Their overloads are for each place where a function can have its `Context`, which the caller does not pass.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, Unpack, overload

from perdure_shared import limits
from perdure_shared.actions.action import BARE_CALL, Action
from perdure_shared.errors import Failure, PerdureError, Refusal
from perdure_shared.events.actions import ActionRequested
from perdure_shared.usercode.limit import Limit, checked_limit
from perdure_shared.usercode.retry import Retry
from perdure_shared.usercode.signatures import Function, resolved, signature_of
from perdure_shared.values.codec import codec
from perdure_shared.values.durations import Duration, seconds
from perdure_workflow.call_types import (
    ActionOf,
    ActOptions,
    AnyContext,
    DoOptions,
    Key,
    NoneAndCtx,
    OneAndCtx,
    TwoAndCtx,
    WithContext,
    WrongArguments,
)
from perdure_workflow.execution import Execution
from perdure_workflow.requests import ActRequest, DoRequest, Request

T = TypeVar("T")
First = TypeVar("First")
Second = TypeVar("Second")
Ts = TypeVarTuple("Ts")
P = ParamSpec("P")

logger = logging.getLogger("perdure")


class Calls:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    @overload
    async def do(
        self, name: str, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self, name: str, fn: Callable[[*Ts, AnyContext], Awaitable[T]], /, *args: *Ts, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self, name: str, fn: Callable[[AnyContext, *Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self,
        name: str,
        fn: Callable[[First, AnyContext, *Ts], Awaitable[T]],
        first: First,
        /,
        *args: *Ts,
        **options: Unpack[DoOptions],
    ) -> T: ...

    @overload
    async def do(self, name: str, fn: NoneAndCtx[Awaitable[T]], /, **options: Unpack[DoOptions]) -> T: ...

    @overload
    async def do(
        self, name: str, fn: OneAndCtx[First, Awaitable[T]], first: First, /, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self,
        name: str,
        fn: TwoAndCtx[First, Second, Awaitable[T]],
        first: First,
        second: Second,
        /,
        **options: Unpack[DoOptions],
    ) -> T: ...

    @overload
    async def do(self, name: str, fn: Callable[[*Ts], T], /, *args: *Ts, **options: Unpack[DoOptions]) -> T: ...

    @overload
    async def do(
        self, name: str, fn: Callable[[*Ts, AnyContext], T], /, *args: *Ts, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self, name: str, fn: Callable[[AnyContext, *Ts], T], /, *args: *Ts, **options: Unpack[DoOptions]
    ) -> T: ...

    @overload
    async def do(
        self,
        name: str,
        fn: Callable[[First, AnyContext, *Ts], T],
        first: First,
        /,
        *args: *Ts,
        **options: Unpack[DoOptions],
    ) -> T: ...

    @overload
    async def do(self, name: str, fn: NoneAndCtx[T], /, **options: Unpack[DoOptions]) -> T: ...

    @overload
    async def do(self, name: str, fn: OneAndCtx[First, T], first: First, /, **options: Unpack[DoOptions]) -> T: ...

    @overload
    async def do(
        self, name: str, fn: TwoAndCtx[First, Second, T], first: First, second: Second, /, **options: Unpack[DoOptions]
    ) -> T: ...

    async def do(  # type: ignore[misc]
        self,
        name: str,
        fn: Function,
        /,
        *args: Any,
        key: Key = None,
        retry: Retry = Retry(),
        timeout: Duration = "10 min",
        undo: Function | None = None,
        limit: Limit | None = None,
    ) -> Any:
        """Call `fn(*args)` and record its result. If the run later errors or is cancelled, `undo(result)` runs.

        Each attempt has `timeout`, and one that a crash cuts off runs again. Raises `StepFailed` if it fails for good.
        Each attempt, and the undo, first waits for a place under `limit`.
        """
        if not isinstance(retry, Retry):
            raise Refusal("invalid", f"retry: give a Retry, such as Retry(retries=3), not {retry!r:.80}")
        _refuse_actions(fn, undo)
        if undo is not None:
            signature_of(undo)
        output = codec(resolved(signature_of(fn).returns, f"step {name!r}")).complete()
        call = DoRequest(fn=fn, args=args, retry=retry, timeout=seconds(timeout, "timeout"), undo=undo, output=output)
        call.limit = checked_limit(limit, f"step {name!r}")
        return await self._request(name, key, call)

    @overload
    async def act(
        self, name: str, action: ActionOf[Callable[[*Ts], Any], T], /, *args: *Ts, **options: Unpack[ActOptions]
    ) -> T: ...

    @overload
    async def act(
        self,
        name: str,
        action: ActionOf[Callable[[*Ts, AnyContext], Any], T],
        /,
        *args: *Ts,
        **options: Unpack[ActOptions],
    ) -> T: ...

    @overload
    async def act(
        self,
        name: str,
        action: ActionOf[Callable[[AnyContext, *Ts], Any], T],
        /,
        *args: *Ts,
        **options: Unpack[ActOptions],
    ) -> T: ...

    @overload
    async def act(
        self,
        name: str,
        action: ActionOf[Callable[[First, AnyContext, *Ts], Any], T],
        first: First,
        /,
        *args: *Ts,
        **options: Unpack[ActOptions],
    ) -> T: ...

    @overload
    async def act(self, name: str, action: ActionOf[NoneAndCtx[Any], T], /, **options: Unpack[ActOptions]) -> T: ...

    @overload
    async def act(
        self, name: str, action: ActionOf[OneAndCtx[First, Any], T], first: First, /, **options: Unpack[ActOptions]
    ) -> T: ...

    @overload
    async def act(
        self,
        name: str,
        action: ActionOf[TwoAndCtx[First, Second, Any], T],
        first: First,
        second: Second,
        /,
        **options: Unpack[ActOptions],
    ) -> T: ...

    @overload
    def act(
        self, name: str, action: ActionOf[Any, Any], /, *args: Any, key: Key = ..., undo: Function | None = ...
    ) -> WrongArguments: ...

    @overload
    async def act(
        self, name: str, action: ActionOf[Callable[P, Any], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    # Python's types cannot take a `Context` out of keywords, or add the step's own to them. These go unchecked.

    @overload
    async def act(self, name: str, action: ActionOf[WithContext, T], /, *args: Any, **kwargs: Any) -> T: ...

    @overload
    async def act(self, name: str, action: ActionOf[Any, T], /, *args: Any, key: Key, **kwargs: Any) -> T: ...

    @overload
    async def act(
        self, name: str, action: ActionOf[Any, T], /, *args: Any, undo: Function | None, **kwargs: Any
    ) -> T: ...

    async def act(  # type: ignore[misc]
        self,
        name: str,
        action: Action[..., Any],
        /,
        *args: Any,
        key: Key = None,
        undo: Function | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call an action with these arguments, under its permissions, check and approval, and return its result.

        A restart of the run never repeats it. If the run later errors or is cancelled, `undo(result)` runs.

        Raises `ApprovalRejected`, `WaitTimeout` if its approval expires, or `ActionFailed` if nothing was done for any
        other reason, which its `code` gives. While the outcome is in doubt, the step waits.
        """
        if not isinstance(action, Action):
            raise Refusal("invalid", f"act {name!r}: give a function with @action, not {action!r:.80}")
        if isinstance(undo, Action):
            raise Refusal("invalid", BARE_CALL.format(undo.name))
        if undo is not None:
            signature_of(undo)
        for word, given in (("key", key), ("undo", undo)):
            if given is not None and action.has_parameter(word):
                message = f"{word}= could be meant for the step or for {action.name}; pass the action's by position"
                raise Refusal("invalid", f"act {name!r}: {message}")
        requested: ActionRequested | Failure
        try:
            requested = action.request(action.given(args, kwargs), "", self._execution.run.address.tenant)
        except PerdureError as error:
            requested = Failure(code="invalid_input" if error.code == "invalid" else error.code, message=error.message)
        request = ActRequest(action=action, requested=requested, undo=undo, output=action.output)
        return await self._request(name, key, request)

    def _request(self, name: str, key: Key, request: Request) -> Awaitable[Any]:
        return self._execution.request(
            checked_text(name, "name"), None if key is None else checked_text(str(key), "key"), request
        )


def _refuse_actions(*given: object) -> None:
    for it in given:
        if isinstance(it, Action) and not it.is_of_an_agent:
            raise Refusal("invalid", BARE_CALL.format(it.name))
        if isinstance(it, Action):  # programs that were written for release 0.1 do this
            logger.warning(BARE_CALL.format(it.name))


def checked_text(value: str, field: str) -> str:
    if (
        not isinstance(value, str)
        or not 0 < len(value) <= limits.ID_LENGTH
        or value != value.encode(errors="replace").decode()
    ):
        raise Refusal("invalid", f"{field}: {value!a:.80} must be text of 1 to {limits.ID_LENGTH} characters")
    return value

"""The handles of a `SyncClient`. Each method is that of the async handle, run to its end."""

import functools
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from perdure_shared import limits
from perdure_shared.client.conversation import ConversationHandle
from perdure_shared.client.link import Link
from perdure_shared.client.run import RunHandle
from perdure_shared.client.schedule import ScheduleHandle
from perdure_shared.client.submission import SubmissionHandle, TurnResult
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import Chunk, RunStatus
from perdure_shared.wire.targets import TurnInput

T = TypeVar("T", default=Any)
P = ParamSpec("P")


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._link.run(lambda: method(self._async, *args, **kwargs))
        return result

    return call


class SyncRunHandle(Generic[T]):
    """A `RunHandle` whose methods block."""

    def __init__(self, link: Link, run: RunHandle[T]) -> None:
        self._link = link
        self._async = run
        self.workflow = run.workflow
        self.id = run.id
        self.duplicate = run.duplicate

    def __repr__(self) -> str:
        return repr(self._async)

    status = blocking(RunHandle.status)
    signal = blocking(RunHandle.signal)
    pause = blocking(RunHandle.pause)
    resume = blocking(RunHandle.resume)
    cancel = blocking(RunHandle.cancel)
    restart = blocking(RunHandle.restart)

    def result(self, *, timeout: Duration | None = None) -> T:
        """Wait for the run to end, and return its result. It raises as `RunHandle.result` does."""
        return self._link.run(lambda: self._async.result(timeout=timeout))

    def watch(self, *, steps: int = limits.PAGE_ITEMS) -> Iterator[RunStatus]:
        """Yield the run's status now, and whenever it has changed, until its end."""
        return self._link.each(self._async.watch(steps=steps))


class SyncSubmissionHandle(Generic[T]):
    """A `SubmissionHandle` whose methods block. Iterating it is as `stream()`."""

    def __init__(self, link: Link, submission: SubmissionHandle[T]) -> None:
        self._link = link
        self._async = submission
        self.id = submission.id
        self.duplicate = submission.duplicate

    def __repr__(self) -> str:
        return repr(self._async)

    def __iter__(self) -> Iterator[Chunk]:
        return self.stream()

    status = blocking(SubmissionHandle.status)
    cancel = blocking(SubmissionHandle.cancel)

    def result(self, *, timeout: Duration | None = None) -> TurnResult[T]:
        """Wait for the turn to end, and return its result. It raises as `SubmissionHandle.result` does."""
        return self._link.run(lambda: self._async.result(timeout=timeout))

    def stream(self, cursor: str | None = None) -> Iterator[Chunk]:
        """Yield the turn's chunks, from the start or from after the one with this `cursor`."""
        return self._link.each(self._async.stream(cursor))


class TurnOptions(TypedDict, Generic[T], total=False):
    """The keywords of `run_turn`."""

    output: type[T]
    idempotency_key: str | None
    metadata: Mapping[str, Json] | None
    priority: int


class SyncConversationHandle:
    """A `ConversationHandle` whose methods block."""

    def __init__(self, link: Link, conversation: ConversationHandle) -> None:
        self._link = link
        self._async = conversation
        self.agent = conversation.agent
        self.id = conversation.id

    def __repr__(self) -> str:
        return repr(self._async)

    submissions = blocking(ConversationHandle.submissions)
    history = blocking(ConversationHandle.history)
    status = blocking(ConversationHandle.status)
    state = blocking(ConversationHandle.state)
    add_messages = blocking(ConversationHandle.add_messages)
    notice = blocking(ConversationHandle.notice)
    clear = blocking(ConversationHandle.clear)

    @overload
    def run_turn(
        self, input: TurnInput, mode: Literal["wait"] = ..., **options: Unpack[TurnOptions[T]]
    ) -> TurnResult[T]: ...

    @overload
    def run_turn(
        self, input: TurnInput, mode: Literal["submit", "stream"], **options: Unpack[TurnOptions[T]]
    ) -> SyncSubmissionHandle[T]: ...

    def run_turn(self, input: TurnInput, mode: Any = "wait", **options: Any) -> Any:
        """As `ConversationHandle.run_turn`. Both `submit` and `stream` give a handle, which can be iterated."""
        done = self._link.run(lambda: self._async.run_turn(input, "submit" if mode == "stream" else mode, **options))
        return done if mode == "wait" else SyncSubmissionHandle(self._link, done)

    def submission(self, id: str, *, output: type[T] | None = None) -> SyncSubmissionHandle[T]:
        """Get a handle on an earlier submission by its id. `output` is the type to read its answer as."""
        return SyncSubmissionHandle(self._link, self._async.submission(id, output=output))


class SyncScheduleHandle:
    """A `ScheduleHandle` whose methods block."""

    def __init__(self, link: Link, schedule: ScheduleHandle) -> None:
        self._link = link
        self._async = schedule
        self.name = schedule.name

    status = blocking(ScheduleHandle.status)
    pause = blocking(ScheduleHandle.pause)
    resume = blocking(ScheduleHandle.resume)
    trigger = blocking(ScheduleHandle.trigger)
    delete = blocking(ScheduleHandle.delete)

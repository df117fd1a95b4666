"""Handles on one submission: its result, and its turn as it streams."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import SettledAction
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import PromptInvalid, PromptTimeout, Refusal, prompt_error
from perdure_shared.values.codec import Codec
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import ENDED, Chunk, SubmissionStatus
from perdure_shared.wire.targets import inside_turn

T = TypeVar("T")


@dataclass(frozen=True)
class TurnResult(Generic[T]):
    """A turn's answer, in `output`, with why the turn stopped and the tokens it used."""

    submission_id: str
    output: T
    stop_reason: str
    usage: Usage
    metadata: dict[str, Json]
    actions: list[SettledAction]
    """What the turn and its sub-agents really settled, whatever the model says."""


def check_not_own(conversation: Address) -> None:
    """A client that names no tenant may be of the turn's own."""
    own = inside_turn.get()
    if own is not None and conversation in (own, own._replace(tenant=None)):
        raise Refusal("conflict", f'a turn cannot wait on its own {conversation}; use mode="submit"')


class SubmissionHandle(Generic[T]):
    """One submission to an agent, from `run_turn(mode="submit")`. Use it to follow or cancel its turn."""

    def __init__(
        self, wire: Wire, conversation: Address, id: str, output: Codec[T], *, duplicate: bool | None = None
    ) -> None:
        self.id = id
        self.duplicate = duplicate  # None unless the handle came from `run_turn`
        self._wire = wire
        self._conversation = conversation
        self._output = output
        self._body = {"conversation": conversation.id, "submission_id": id}

    def __repr__(self) -> str:
        return f"<submission {self.id!r} in {self._conversation}>"

    def __await__(self) -> Generator[Any, None, Self]:
        """Making a handle needs no I/O, so `await` is optional."""
        yield from ()
        return self

    async def status(self) -> SubmissionStatus:
        """Fetch the submission's status, without waiting for its turn to end."""
        return SubmissionStatus.model_validate(
            await self._wire.query("agent", self._conversation.name, "status", self._body)
        )

    async def result(self, *, timeout: Duration | None = None) -> TurnResult[T]:
        """Wait for the turn to end, through any outage, and return its result.

        Raises a `PromptError` if it ends without an answer. After `timeout` it raises `PromptTimeout`, and the turn
        goes on.
        """
        try:
            status = await self._wire.within(timeout, self._ended)
        except TimeoutError:
            raise PromptTimeout(f"{self!r} has not ended yet, and goes on") from None
        if status.error is not None:
            raise prompt_error(
                f"submission {self.id} in conversation {self._conversation.id!r} is {status.status}", status.error
            )
        try:
            output = self._output.decode(status.output, "answer")
        except Refusal as refusal:
            raise PromptInvalid(refusal.message) from None
        return TurnResult(
            self.id, output, status.stop_reason or "", status.usage, status.metadata or {}, status.actions
        )

    async def _ended(self) -> SubmissionStatus:
        status = await self.status() if self.duplicate is None else None
        while status is None or status.status not in ENDED:
            check_not_own(self._conversation)
            answer = await self._wire.follow("agent", self._conversation.name, "status", self._body)
            status = SubmissionStatus.model_validate(answer)
        return status

    async def stream(self, cursor: str | None = None) -> AsyncIterator[Chunk]:
        """Yield the turn's chunks, from the start or from after the one with this `cursor`.

        The last chunk is the final status. Leaving early does not cancel the turn.
        """
        check_not_own(self._conversation)
        if self.duplicate is None:
            await self.status()
        while True:
            page = await self._wire.follow("agent", self._conversation.name, "stream", self._body | {"cursor": cursor})
            for chunk in page["chunks"]:
                yield Chunk.model_validate(chunk)
            cursor = page["cursor"]
            if page["done"]:
                yield Chunk(type="status", status=page["status"], cursor=cursor or "0.0.0")
                return

    async def cancel(self, reason: str | None = None) -> None:
        """Cancel the submission. One that has ended is left alone."""
        await self._wire.command("agent", self._conversation.name, "cancel", self._body | {"reason": reason})


class TurnStream(Generic[T]):
    """A turn's chunks as an async iterator, from `run_turn(mode="stream")`.

    It submits when it is first awaited or iterated. Leaving it does not cancel the turn.
    """

    def __init__(self, submit: Callable[[], Awaitable[SubmissionHandle[T]]]) -> None:
        self._submit = submit
        self._submission: SubmissionHandle[T] | None = None

    async def submission(self) -> SubmissionHandle[T]:
        """Get the handle on the submission, submitting it first if need be."""
        if self._submission is None:
            self._submission = await self._submit()
        return self._submission

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self.submission().__await__()
        return self

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async for chunk in (await self.submission()).stream():
            yield chunk

    async def result(self) -> TurnResult[T]:
        """Wait for the turn to end, and return its result. Raises a `PromptError` if it ends without an answer."""
        return await (await self.submission()).result()

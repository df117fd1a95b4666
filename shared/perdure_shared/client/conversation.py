"""A handle on one conversation."""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Literal, Unpack, overload

from typing_extensions import TypeVar

from perdure_shared.client.lists import Page, SubmissionFilters, fetch_page
from perdure_shared.client.submission import SubmissionHandle, TurnResult, TurnStream, check_not_own
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal
from perdure_shared.values.codec import codec
from perdure_shared.values.json import Json, to_json
from perdure_shared.wire.replies import ConversationStatus, HistoryMessage, SubmissionSummary
from perdure_shared.wire.targets import TurnInput, messages_of, notice_draft, submit_body

T = TypeVar("T", default=Any)
Metadata = Mapping[str, Json] | None


class ConversationHandle:
    """One conversation with an agent, from `client.conversation`. It runs one turn at a time."""

    def __init__(self, wire: Wire, agent: str, id: str) -> None:
        self.agent = agent
        self.id = id
        self._wire = wire
        self._address = Address("agent", agent, id, wire.tenant)

    def __repr__(self) -> str:
        return f"<{self._address}>"

    @overload
    def run_turn(
        self,
        input: TurnInput,
        mode: Literal["wait"] = ...,
        *,
        output: type[T] = ...,
        idempotency_key: str | None = ...,
        metadata: Metadata = ...,
        priority: int = ...,
    ) -> Coroutine[Any, Any, TurnResult[T]]: ...

    @overload
    def run_turn(
        self,
        input: TurnInput,
        mode: Literal["submit"],
        *,
        output: type[T] = ...,
        idempotency_key: str | None = ...,
        metadata: Metadata = ...,
        priority: int = ...,
    ) -> Coroutine[Any, Any, SubmissionHandle[T]]: ...

    @overload
    def run_turn(
        self,
        input: TurnInput,
        mode: Literal["stream"],
        *,
        output: type[T] = ...,
        idempotency_key: str | None = ...,
        metadata: Metadata = ...,
        priority: int = ...,
    ) -> TurnStream[T]: ...

    def run_turn(
        self,
        input: TurnInput,
        mode: str = "wait",
        *,
        output: Any = None,
        idempotency_key: str | None = None,
        metadata: Metadata = None,
        priority: int = 0,
    ) -> Any:
        """Submit text, a list of texts and `File`s, or messages. The answer is text, or of type `output`.

        Mode `wait` gives a `TurnResult`, or raises a `PromptError` if the turn ends without an answer. `submit` gives a
        handle at once, and `stream` an async iterator of chunks. A higher `priority` goes first at every `Limit`.
        """
        if mode not in ("wait", "submit", "stream"):
            raise Refusal("invalid", f"mode: {mode!r:.80} must be wait, submit or stream")
        if mode != "submit":
            check_not_own(self._address)

        async def submit() -> SubmissionHandle[Any]:
            body = submit_body(
                self.id, input, output, idempotency_key=idempotency_key, metadata=metadata, priority=priority or None
            )
            receipt = await self._wire.command("agent", self.agent, "submit", body)
            id = receipt["submission_id"]
            duplicate = receipt["duplicate"]
            return SubmissionHandle(self._wire, self._address, id, codec(output or str), duplicate=duplicate)

        async def wait() -> TurnResult[Any]:
            return await (await submit()).result()

        if mode == "stream":
            return TurnStream(submit)
        return submit() if mode == "submit" else wait()

    def submission(self, id: str, *, output: type[T] | None = None) -> SubmissionHandle[T]:
        """Get a handle on an earlier submission by its id. `output` is the type to read its answer as."""
        return SubmissionHandle(self._wire, self._address, id, codec(output or Any))

    async def submissions(self, **filters: Unpack[SubmissionFilters]) -> Page[SubmissionSummary]:
        """List a page of this conversation's submissions, newest first. Needs the console service."""
        return await fetch_page(
            self._wire, "agent", "list", SubmissionSummary, name=self.agent, conversation=self.id, **filters
        )

    async def history(self) -> list[HistoryMessage]:
        """Every message since the last `clear`, whole, whatever the model has been shown of it."""
        messages: list[HistoryMessage] = []
        after = 0
        while after is not None:
            page = await self._wire.query("agent", self.agent, "history", {"conversation": self.id, "after": after})
            messages += map(HistoryMessage.model_validate, page["messages"])
            after = page["next"]
        return messages

    async def status(self) -> ConversationStatus:
        """Fetch the conversation's state and usage, and what is running or pending in it."""
        answer = await self._wire.query("agent", self.agent, "state", {"conversation": self.id})
        return ConversationStatus.model_validate(answer)

    async def state(self) -> dict[str, Json]:
        """Fetch the conversation's state: what workflows have put there with `update_state`."""
        return (await self.status()).state

    async def add_messages(self, messages: Sequence[Mapping[str, Json]], *, idempotency_key: str | None = None) -> None:
        """Write history without a turn. During a turn, they go in when it ends."""
        given = to_json(messages_of(messages), "messages")
        await self._send("add_messages", messages=given, idempotency_key=idempotency_key)

    async def notice(
        self,
        text: str,
        *,
        source: str | None = None,
        channel: str | None = None,
        inform_model: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        """Tell a person through `channel`, and with `inform_model` the model too. It starts no turn."""
        await self._send("notice", **dict(notice_draft(text, source, channel, inform_model, idempotency_key)))

    async def clear(self, reason: str | None = None) -> None:
        """Skip what is pending, abort what is running, and begin an empty history. The log keeps the old one."""
        await self._send("clear", reason=reason)

    async def _send(self, verb: str, **fields: Json) -> dict[str, Json]:
        return await self._wire.command("agent", self.agent, verb, {"conversation": self.id, **fields})

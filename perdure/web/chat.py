"""A conversation, served in the protocol of the AI SDK's `useChat`."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial

from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure.web import errors, requests
from perdure.web.parts import INPUT, messages_of, words_of
from perdure.web.screen import Event, Screen
from perdure_shared.client.client import Client
from perdure_shared.client.conversation import ConversationHandle
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.values.json import Json, digest, dumps
from perdure_shared.wire.targets import submit_body
from perdure_shared.wire.turns import Call, FollowedTurn, Turn, Turns

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1", "cache-control": "no-cache", "x-accel-buffering": "no"}
_REPLIES_TO_A_MESSAGE = 20
_JUST_ENDED = timedelta(minutes=1)  # so that a turn which ends between loading a page and resuming it is not missed


def ai_sdk_response(
    conversation: ConversationHandle, body: requests.Body | None = None, *, metadata: Mapping[str, Json] | None = None
) -> Response:
    """Make the ASGI response to what `useChat` has posted: a message, an approval, an answer or a retry.

    Without a `body`, it is the response to the GET with which `useChat` resumes. `metadata` goes with a new turn. If
    the browser goes away, the turn goes on.
    """
    return _ChatResponse(_Chat(conversation), body, metadata)


async def ai_sdk_messages(conversation: ConversationHandle) -> list[dict[str, Json]]:
    """Fetch the conversation's latest turns, as the `messages` with which `useChat` begins after a reload."""
    return [message for turn in await _Chat(conversation).latest_turns() for message in messages_of(turn)]


class _ChatResponse(StreamingResponse):
    """It asks before it sends its head, so that a refusal has a status of its own."""

    def __init__(self, chat: "_Chat", body: requests.Body | None, metadata: Mapping[str, Json] | None) -> None:
        super().__init__((), headers=_HEADERS, media_type="text/event-stream")
        self._open = chat.resume if body is None else partial(chat.post, body, metadata)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            events = await self._open()
        except PerdureError as error:
            return await PlainTextResponse(errors.told(error), errors.status_of(error))(scope, receive, send)
        if events is None:
            return await Response(status_code=204)(scope, receive, send)
        self.body_iterator = _as_server_sent(events)
        return await super().__call__(scope, receive, send)


async def _as_server_sent(batches: AsyncIterator[list[Event]]) -> AsyncIterator[bytes]:
    try:
        async for batch in batches:
            yield b"".join(b"data: %b\n\n" % dumps(event) for event in batch) or b": still here\n\n"
    except PerdureError as error:
        yield b"data: %b\n\n" % dumps({"type": "error", "errorText": errors.told(error)})
    yield b"data: [DONE]\n\n"


class _Chat:
    def __init__(self, conversation: ConversationHandle) -> None:
        if not isinstance(conversation, ConversationHandle):
            raise Refusal("invalid", f"give a conversation of a Client, not a {type(conversation).__name__}")
        self._wire = conversation._wire
        self._agent = conversation.agent
        self._id = conversation.id
        self._dealt_with: set[str] = set()  # the approvals and questions that this request has responded to

    async def latest_turns(self) -> list[Turn]:
        answer = await self._wire.query("agent", self._agent, "turns", {"conversation": self._id})
        return Turns.model_validate(answer).turns

    async def resume(self) -> AsyncIterator[list[Event]] | None:
        turns = await self.latest_turns()
        lately = self._wire.clock.now() - _JUST_ENDED
        under_way = [it for it in turns if it.ended_at is None and not it.needs_people]
        others = [it for it in turns if it.ended_at is None or it.ended_at > lately]
        chosen = under_way[:1] or others[-1:]
        return self._follow(await self._turn(chosen[0].submission_id), Screen()) if chosen else None

    async def post(self, body: requests.Body, metadata: Mapping[str, Json] | None) -> AsyncIterator[list[Event]]:
        message, is_again, responded = requests.read(body)
        refusals = []
        for reply in responded:
            with suppress(Refusal):  # an earlier one may be gone, which must not hold up this request
                refusals += await self._pass_on(reply)
        if message.role == "assistant":
            return self._follow(await self._turn(message.id), Screen(message.parts), next(iter(refusals), None))
        return self._follow(await self._turn(await self._reply_to(message, is_again, metadata)), Screen())

    async def _reply_to(self, message: requests.Message, is_again: bool, metadata: Mapping[str, Json] | None) -> str:
        """The id of its turn. It follows from the message, so one that is posted twice runs once."""
        said = digest(message.id, [(it.text, it.url) for it in message.parts])
        first = message.id.removesuffix(INPUT) if is_again and message.id.endswith(INPUT) else digest(said, 0)
        if is_again and (kept := await self._reply_to_keep(first)) is not None:
            return kept.submission_id
        body = submit_body(self._id, message.as_input(), None, metadata=metadata)
        for id in (digest(said, number) for number in range(_REPLIES_TO_A_MESSAGE)):
            if await self._submit(body | {"submission_id": id}) or not is_again or _is_to_be_kept(await self._turn(id)):
                return id
        raise Refusal("conflict", f"this message has had {_REPLIES_TO_A_MESSAGE} replies; send a new one")

    async def _reply_to_keep(self, first_id: str) -> Turn | None:
        """Of the turns with these words since the first. A reload gives each of them a message of its own."""
        try:
            first = await self._turn(first_id)
        except Refusal as refusal:
            if refusal.code != "not_found":
                raise
            return None
        latest = await self.latest_turns()
        ids = [it.submission_id for it in latest]
        since = latest[ids.index(first_id) + 1 :] if first_id in ids else latest
        replies = [first, *(it for it in since if words_of(it) == words_of(first))]
        return next(filter(_is_to_be_kept, reversed(replies)), None)

    async def _submit(self, body: dict[str, Json]) -> bool:
        """False if it was there already, perhaps with other metadata."""
        try:
            return not (await self._wire.command("agent", self._agent, "submit", body))["duplicate"]
        except Refusal as refusal:
            if not refusal.message.startswith("submission_id:"):
                raise
            return False

    async def _pass_on(self, message: requests.Message) -> list[Refusal]:
        """The approvals and answers in it that its turn still waits for. Gives why any were refused."""
        turn = await self._turn(message.id)
        refusals = []
        calls = {it.call_id: it for step in turn.steps[-1:] for it in step.parts if isinstance(it, Call)}
        for part in message.parts:
            try:
                if (call := calls.get(part.toolCallId or "")) is not None and part.responds_to in call.asks:
                    await self._respond(part)
            except Refusal as refusal:
                refusals.append(refusal)
        return refusals

    async def _respond(self, part: requests.Part) -> None:
        client = Client._on(self._wire)
        id = str(part.responds_to)
        try:
            if part.state == "output-available":
                await client.answer(id, part.output)
            elif part.approval is not None:
                await (client.approve if part.approval.approved else client.reject)(id, part.approval.reason)
        except Refusal as refusal:
            if refusal.code != "conflict":  # or another was first, which the reply will show
                raise
        self._dealt_with.add(id)

    def _as_it_will_be(self, turn: FollowedTurn) -> FollowedTurn:
        """A turn hears only a moment later that its sub-agent no longer waits."""
        for parts in (step.parts for step in turn.steps):
            for index, call in enumerate(parts):
                if isinstance(call, Call) and not self._dealt_with.isdisjoint(call.asks):
                    parts[index] = Call(call_id=call.call_id, name=call.name, input=call.input)
                    turn = turn.model_copy(update={"needs_people": False})
        return turn

    async def _turn(self, submission_id: str) -> FollowedTurn:
        body = {"conversation": self._id, "submission_id": submission_id}
        answer = await self._wire.query("agent", self._agent, "turn", body)
        return self._as_it_will_be(FollowedTurn.model_validate(answer))

    async def _follow(
        self, turn: FollowedTurn, screen: Screen, refusal: Refusal | None = None
    ) -> AsyncIterator[list[Event]]:
        """Until it ends, or needs people: they may take days."""
        yield [{"type": "start", "messageId": turn.submission_id}, *screen.show(turn)]
        if refusal is not None:
            raise refusal
        body = {"conversation": self._id, "submission_id": turn.submission_id}
        while turn.ended_at is None and not turn.needs_people:
            since = {"after": turn.version, "cursor": turn.cursor, "from_step": screen.from_step}
            answer = await self._wire.follow("agent", self._agent, "turn", body | since)
            turn = self._as_it_will_be(FollowedTurn.model_validate(answer))
            yield list(screen.show(turn))
        yield [*screen.close(), _ending_of(turn)]


def _is_to_be_kept(turn: Turn) -> bool:
    return turn.ended_at is None or turn.may_have_acted


def _ending_of(turn: Turn) -> Event:
    if turn.status in ("aborted", "skipped"):
        return {"type": "abort"}
    if turn.error is not None:
        return {"type": "error", "errorText": errors.text_of(turn.error, "The reply")}
    return {"type": "finish", "finishReason": "tool-calls" if turn.needs_people else "stop"}

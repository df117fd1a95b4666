"""A conversation, served in the protocol of the AI SDK's `useChat`."""

from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from functools import partial

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure.web import errors, requests
from perdure.web.parts import INPUT, messages_of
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
            return await errors.error_response(None, error)(scope, receive, send)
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

    async def latest_turns(self) -> list[Turn]:
        answer = await self._wire.query("agent", self._agent, "turns", {"conversation": self._id})
        return Turns.model_validate(answer).turns

    async def resume(self) -> AsyncIterator[list[Event]] | None:
        turns, lately = await self.latest_turns(), self._wire.clock.now() - _JUST_ENDED
        under_way = [it for it in turns if it.ended_at is None and not it.needs_people]
        others = [it for it in turns if it.ended_at is None or it.ended_at > lately]
        chosen = under_way[:1] or others[-1:]
        return self._follow(await self._turn(chosen[0].submission_id), Screen()) if chosen else None

    async def post(self, body: requests.Body, metadata: Mapping[str, Json] | None) -> AsyncIterator[list[Event]]:
        message, is_again = requests.read(body)
        if message.role == "user":
            return self._follow(await self._reply_to(message, is_again, metadata), Screen())
        refusal = await self._pass_on(message)
        return self._follow(await self._turn(message.id), Screen(message.parts), refusal)

    async def _reply_to(
        self, message: requests.Message, is_again: bool, metadata: Mapping[str, Json] | None
    ) -> FollowedTurn:
        """Asking again makes a new turn only if the last has ended, and has carried out no action."""
        if is_again and message.id.endswith(INPUT):
            turn = await self._turn(message.id.removesuffix(INPUT))
            if _is_to_be_kept(turn):
                return turn
        body = submit_body(self._id, message.as_input(), None, metadata=metadata)
        said = digest(message.id, body["messages"])
        for number in range(_REPLIES_TO_A_MESSAGE):
            id = digest(said, number)
            is_new = await self._submit(body | {"submission_id": id})
            turn = await self._turn(id)
            if is_new or not is_again or _is_to_be_kept(turn):
                return turn
        raise Refusal("conflict", f"this message has had {_REPLIES_TO_A_MESSAGE} replies; send a new one")

    async def _submit(self, body: dict[str, Json]) -> bool:
        """False if it was there already, perhaps with other metadata."""
        try:
            return not (await self._wire.command("agent", self._agent, "submit", body))["duplicate"]
        except Refusal as refusal:
            if not refusal.message.startswith("submission_id:"):
                raise
            return False

    async def _pass_on(self, message: requests.Message) -> Refusal | None:
        """The approvals and answers in it, if the turn still waits for them. Gives the first that is refused."""
        turn, refusals = await self._turn(message.id), []
        calls = {it.call_id: it for step in turn.steps[-1:] for it in step.parts if isinstance(it, Call)}
        for part in message.parts:
            try:
                if (call := calls.get(part.toolCallId or "")) is not None and not call.has_ended:
                    await self._decide(call, part)
            except Refusal as refusal:
                refusals += [refusal] * (refusal.code != "conflict")  # another was first, which the reply shows
        return refusals[0] if refusals else None

    async def _decide(self, call: Call, part: requests.Part) -> None:
        client, given = Client._on(self._wire), part.approval
        if part.state == "approval-responded" and call.approval and given and given.id == call.approval.id:
            if given.approved is not None:
                await (client.approve if given.approved else client.reject)(call.approval, given.reason)
        elif part.state == "output-available" and call.question is not None:
            shown = (part.toolMetadata or {}).get("question")
            if isinstance(shown, dict) and shown.get("id") == call.question.id:
                await client.answer(call.question, part.output)

    async def _turn(self, submission_id: str) -> FollowedTurn:
        body = {"conversation": self._id, "submission_id": submission_id}
        return FollowedTurn.model_validate(await self._wire.query("agent", self._agent, "turn", body))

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
            turn = FollowedTurn.model_validate(await self._wire.follow("agent", self._agent, "turn", body | since))
            yield list(screen.show(turn))
        yield [*screen.close(), _ending_of(turn)]


def _is_to_be_kept(turn: Turn) -> bool:
    return turn.ended_at is None or turn.has_acted


def _ending_of(turn: Turn) -> Event:
    if turn.status in ("aborted", "skipped"):
        return {"type": "abort"}
    if turn.error is not None:
        return {"type": "error", "errorText": errors.text_of(turn.error, "The reply")}
    return {"type": "finish", "finishReason": "tool-calls" if turn.needs_people else "stop"}

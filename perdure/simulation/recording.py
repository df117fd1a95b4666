"""What a model really said, read from an export, and which of it answers a request in a test."""

import os
from collections.abc import Coroutine
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from perdure.audit.conversations import Choice, copy_of
from perdure.audit.exports import Export
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.models.blocks import FILES, Block
from perdure_agent.models.model import ModelError, ModelReply, ModelRequest
from perdure_agent.models.tool_schemas import in_current_dialect
from perdure_shared.errors import Refusal
from perdure_shared.events.conversations import Replied
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.replies import text_of

T = TypeVar("T")


class _Place(NamedTuple):
    """Where in a conversation a request is made. It leaves out what tools return, which a test may change."""

    input: str  # the user's last words, with their files
    words: str
    last_reply: str | None
    length: int

    @classmethod
    def of(cls, request: ModelRequest) -> "_Place":
        sent = (it["content"] for it in reversed(request.messages) if it["role"] == "user")
        said: list[Block] = next((content for content in sent if content[-1]["type"] != "tool_result"), [])
        files = [block["source"] for block in said if block["type"] in FILES]
        words = text_of([block for block in said if block["type"] == "text"][-1:])
        replies = (it["content"] for it in reversed(request.messages) if it["role"] == "assistant")
        reply = next(replies, None)
        calls = [block["id"] for block in reply or () if block["type"] == "tool_use"]
        return cls(digest(words, files), words, reply and digest(text_of(reply), calls), len(request.messages))


class Recording:
    """It keeps no place of its own, so a call that a crash repeats gets the same reply."""

    def __init__(self, path: str | os.PathLike[str], conversation: str, tenant: str | None) -> None:
        self.model = ""
        self._choice = Choice.of(conversation, tenant)
        self._replies: dict[int, list[tuple[_Place, ModelReply]]] = {}  # by step
        self._by_tool: set[str] = set()  # the schemas that were answered through the output tool
        with closing(Export(os.fspath(path))) as export:
            _finish(self._read(export))
        if not self._replies:
            raise Refusal("not_found", f"the model said nothing in any {self._choice}, or that has been erased")

    async def _read(self, export: Export) -> None:
        log_copy, addresses = await copy_of(export, [self._choice])
        for address in addresses:
            async for conversation, _, _, events in log_copy.moments(address.key):
                assert isinstance(conversation, Conversation)
                for event in events:
                    if isinstance(event, Replied):
                        self._add(conversation, event)

    def _add(self, conversation: Conversation, event: Replied) -> None:
        submission = conversation.submissions[event.submission_id]
        request = conversation.request(submission)
        reply = ModelReply(event.content, event.stop_reason, event.usage)
        self._replies.setdefault(request.step, []).append((_Place.of(request), reply))
        self.model = self.model or event.model
        if submission.schema is not None and submission.begun_turn.output_mode == "tool":
            self._by_tool.add(digest(in_current_dialect(submission.schema)))

    def was_enforced(self, schema: dict[str, Json]) -> bool:
        return digest(schema) not in self._by_tool

    def reply_to(self, request: ModelRequest) -> ModelReply:
        """A turn's first reply is found by the user's input, and each later one by the reply before it."""
        here = _Place.of(request)

        def likeness(recorded: tuple[_Place, ModelReply]) -> tuple[bool, ...]:
            input, words, last_reply, length = (ours == theirs for ours, theirs in zip(here, recorded[0], strict=True))
            if self._choice.id is None and not (input or (request.step and last_reply)):
                return (False,)  # among many conversations, the same words or place say little
            order = (last_reply, input, words) if request.step else (input, words, last_reply)
            return any(order), *order, length

        best = max(self._replies.get(request.step, ()), key=likeness, default=None)
        if best is None or not likeness(best)[0]:
            message = f"no {self._choice} has a reply {request.step + 1} to {here.words!r:.200}"
            raise ModelError(message, code="script_ended")
        return best[1]


def _finish(work: Coroutine[Any, Any, T]) -> T:
    """Reading a file never waits, so this needs no event loop, and works inside one."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("reading an export waited for something")

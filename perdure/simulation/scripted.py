"""A model that follows a script, for tests and the demo."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from perdure_agent.models.blocks import Block, is_server_call, is_server_result
from perdure_agent.models.model import Emit, ModelError, ModelReply, ModelRequest
from perdure_agent.models.output import as_tool_input
from perdure_shared.domain.usage import Usage
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json, dumps, to_json

if TYPE_CHECKING:
    from perdure.simulation.recording import Recording

_SUMMARY = "A scripted summary of the conversation so far."


@dataclass(frozen=True)
class ScriptedCall:
    name: str
    input: dict[str, Json]


def tool_call(name: str, /, **input: object) -> ScriptedCall:
    """Make a reply for a `ScriptedModel` that calls the tool `name` with these arguments."""
    return ScriptedCall(name, to_json(input, "input"))


class ScriptedModel:
    """A model for tests. It gives a turn's nth model call the nth reply, or what a function of the request returns.

    A reply is text, a typed answer, a `tool_call(...)` or a list of them, or an exception to raise.
    """

    _recording: "Recording | None" = None

    def __init__(
        self,
        replies: Sequence[Any] | Callable[[ModelRequest], Any],
        *,
        name: str = "scripted",
        usage: Usage | None = None,
    ) -> None:
        self.name = name
        self._replies = [replies] if isinstance(replies, str) else replies
        self._usage = usage or Usage()
        self._only_reads = type(self) is ScriptedModel and not callable(replies)

    @classmethod
    def from_export(cls, path: str | os.PathLike[str], *, conversation: str, tenant: str | None = None) -> Self:
        """Make a model that says what the real one said, from a file that `perdure audit export` wrote.

        `conversation` is `AGENT/ID`, or `AGENT` for all of that agent's. A turn's replies are found by the user's
        words, or else by its place in the conversation.
        """
        from perdure.simulation.recording import Recording

        recording = Recording(path, conversation, tenant)
        model = cls(lambda it: recording.reply_to(it) if it.purpose == "turn" else _SUMMARY, name=recording.model)
        model._recording = recording
        return model

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        """Accept every schema for native structured output, unless a recorded model did not."""
        return self._recording is None or self._recording.was_enforced(schema)

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Give the script's reply to this request. Raises `ModelError` if the script has run out."""
        reply = await self._next(request)
        if isinstance(reply, ModelReply):
            for block in reply.content:
                if is_server_call(block) or is_server_result(block):
                    emit("server_tool", block)
                elif self._recording is not None and block["type"] in ("text", "thinking"):
                    emit(block["type"], block[block["type"]])
            return reply
        if isinstance(reply, BaseException):
            raise reply
        content = _content(reply, request)
        for block in content:
            if block["type"] == "text":
                emit("text", block["text"])
        calls_tools = any(block["type"] == "tool_use" for block in content)
        return ModelReply(content, "tool_use" if calls_tools else "end_turn", self._usage)

    async def _next(self, request: ModelRequest) -> Any:
        if callable(self._replies):
            reply = self._replies(request)
            return await reply if hasattr(reply, "__await__") else reply
        if request.purpose == "summary":
            return _SUMMARY
        if request.step >= len(self._replies):
            message = f"the script has {len(self._replies)} replies, and the turn asks for reply {request.step + 1}"
            raise ModelError(message, code="script_ended")
        return self._replies[request.step]


def _content(reply: Any, request: ModelRequest) -> list[Block]:
    if isinstance(reply, list | tuple) and any(isinstance(part, ScriptedCall) for part in reply):
        parts = list(reply)
    elif isinstance(reply, str | ScriptedCall):
        parts = [reply]
    elif tool := next((tool for tool in request.tools if tool["name"] == OUTPUT_TOOL), None):
        parts = [ScriptedCall(OUTPUT_TOOL, as_tool_input(to_json(reply, "the answer"), tool))]
    else:
        parts = [dumps(to_json(reply, "the answer")).decode()]
    blocks: list[Block] = []
    for index, part in enumerate(parts):
        if isinstance(part, ScriptedCall):
            id = f"call_{len(request.messages)}_{request.step}_{index}"
            blocks.append({"type": "tool_use", "id": id, "name": part.name, "input": part.input})
        else:
            blocks.append({"type": "text", "text": part})
    return blocks

"""Puts a reply together from the chunks of a Chat Completions stream."""

from dataclasses import dataclass, field
from typing import Any

from perdure_agent.models import names
from perdure_agent.models.blocks import Block, text_block
from perdure_agent.models.model import Emit, ModelError, ModelReply, ModelRequest
from perdure_agent.models.openai_request import NAME_LENGTH
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Refusal
from perdure_shared.values.json import parse

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
_REASONING = ("reasoning_content", "reasoning")  # servers differ, and each takes back its own


@dataclass
class _Call:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class StreamedReply:
    def __init__(self, request: ModelRequest, emit: Emit) -> None:
        self.usage: Usage | None = None
        self._request = request
        self._emit = emit
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._calls: list[_Call] = []
        self._latest: dict[int | None, _Call] = {}  # by index
        self._finish_reason = ""
        self._is_refused = False

    @property
    def is_finished(self) -> bool:
        return bool(self._finish_reason)

    def add(self, chunk: Any) -> None:
        if chunk.usage is not None:
            self.usage = _usage(chunk.usage)
            self._emit("usage", self.usage)
        for choice in chunk.choices or ():
            if not choice.index:
                self._finish_reason = choice.finish_reason or self._finish_reason
                if choice.delta is not None:
                    self._add_delta(choice.delta)

    def _add_delta(self, delta: Any) -> None:
        if name := next((it for it in _REASONING if isinstance(getattr(delta, it, None), str)), None):
            self._thinking_field = name
            self._thinking.append(getattr(delta, name))
            self._emit("thinking", self._thinking[-1])
        if text := delta.content or delta.refusal:
            self._is_refused = self._is_refused or bool(delta.refusal)
            self._text.append(text)
            self._emit("text", text)
        for piece in delta.tool_calls or ():
            call = self._latest.get(piece.index)
            if call is None or (piece.id and call.id and piece.id != call.id):  # some give every call the index 0
                call = _Call(piece.id)
                self._calls.append(call)
                self._latest[piece.index] = call
            if piece.function is not None:
                call.name = call.name or piece.function.name or ""
                call.arguments.append(piece.function.arguments or "")

    def whole(self) -> ModelReply:
        stop_reason = "refusal" if self._is_refused else _STOP_REASONS.get(self._finish_reason, self._finish_reason)
        content = []
        if thinking := "".join(self._thinking):
            content.append({"type": "thinking", "thinking": thinking, "field": self._thinking_field})
        if self._text:
            content.append(text_block("".join(self._text)))
        if self._calls and stop_reason == "end_turn":  # some servers say `stop` after calls too
            content += self._call_blocks()
            stop_reason = "tool_use"
        return ModelReply(content, stop_reason, self.usage or Usage())

    def _call_blocks(self) -> list[Block]:
        real_names = {names.plain(tool["name"], NAME_LENGTH): tool["name"] for tool in self._request.tools}
        blocks: dict[str, Block] = {}
        for index, call in enumerate(self._calls):
            id = call.id if call.id and call.id not in blocks else f"call_{len(self._request.messages)}_{index}"
            try:
                input = parse("".join(call.arguments).strip().encode() or b"{}", "its input")
            except Refusal as refusal:
                message = f"the reply has a malformed tool call: {refusal.message}"
                raise ModelError(message, code="provider_error", transient=True, usage=self.usage) from None
            blocks[id] = {"type": "tool_use", "id": id, "name": real_names.get(call.name, call.name), "input": input}
        return list(blocks.values())


def _usage(usage: Any) -> Usage:
    """Here `prompt_tokens` includes those of the cache."""
    read = getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0
    written = getattr(usage.prompt_tokens_details, "cache_write_tokens", None) or 0
    return Usage(
        input_tokens=max((usage.prompt_tokens or 0) - read - written, 0),
        output_tokens=usage.completion_tokens or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )

"""A conversation's history. It only grows; what the model is shown is a view of it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from perdure_agent.conversation.notice_markers import marked, unmarked
from perdure_agent.models.model import Block
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events.event import NEVER
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import HistoryMessage

_THINKING = ("thinking", "redacted_thinking")
_WITHHELD = "(Left out, because the provider would not take it.)"
_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
}
_ROLES = {"image": "user", "document": "user", "tool_result": "user", "tool_use": "assistant"}


@dataclass(slots=True, eq=False)
class HistoryItem:
    role: Literal["user", "assistant"]
    content: list[Block]
    source: str
    at: datetime
    submission_id: str | None = None
    limit: int | None = None  # how many characters of a tool's result the model is shown
    hidden: bool = False
    withheld: bool = False  # its images, documents and results, which the provider may not take
    speaker: str | None = None  # of a notice
    sent_by: str | None = None

    @property
    def thinks(self) -> bool:
        return any(block["type"] in _THINKING for block in self.content)

    def shown(self, *, thinking: bool) -> list[Block]:
        if self.speaker is not None:
            return [text_block(marked(self.content[0]["text"], self.speaker, self.sent_by))]
        blocks = [
            self._fitted(block)
            for block in self.content
            if (thinking or block["type"] not in _THINKING) and (block["type"] != "text" or block["text"].strip())
        ]
        return blocks if self.source == "model" else [unmarked(block) for block in blocks]

    def _fitted(self, block: Block) -> Block:
        if self.withheld and block["type"] in ("image", "document"):
            return text_block(_WITHHELD)
        if self.withheld and block["type"] == "tool_result":
            return block | {"content": _WITHHELD}
        return block if self.limit is None else block | {"content": shorten(block["content"], self.limit)}

    def view(self) -> HistoryMessage:
        return HistoryMessage(
            role=self.role,
            content=self.content,
            source=self.source,
            submission_id=self.submission_id,
            speaker=self.speaker,
            sent_by=self.sent_by,
            shown_to_model=not self.hidden,
            at=self.at,
        )


FORGOTTEN = HistoryItem("user", [], "forgotten", NEVER, hidden=True)  # keeps the place of one that is only in the log


@dataclass
class Transcript:
    entries: list[HistoryItem] = field(default_factory=list)
    inputs: dict[str, list[HistoryItem]] = field(default_factory=dict)  # among the entries, by unfinished submission
    summary: str | None = None
    summarized: int = 0
    forgotten: int = 0
    kept: list[HistoryItem] = field(default_factory=list)  # shown word for word, though the summary covers them
    thinking_from: int = 0
    tokens: int = 0  # the size of the context when `measured` entries were in it
    measured: int = 0
    accepted: int = 0  # the provider has taken this many entries
    _shown: list[dict[str, Json]] | None = None
    _shown_upto: int = 0

    def add_reply(self, entry: HistoryItem, usage: Usage) -> None:
        self.entries.append(entry)
        self.tokens, self.measured, self.accepted = usage.total_tokens, len(self.entries), len(self.entries)

    def withdraw(self, input: list[HistoryItem], *, results_too: bool) -> None:
        """The fault may be in anything that came since the last reply, not only in this turn's input."""
        for entry in self.entries[self.accepted :]:
            entry.hidden = entry.hidden or entry in input
            entry.withheld = entry.withheld or results_too or entry.source != "tool"
        self._shown = None

    def prefix_changed(self) -> None:
        """Thinking blocks are bound to all that preceded them, so those so far can no longer be sent."""
        self.thinking_from, self._shown = len(self.entries), None

    def compact(self, summary: str, upto: int, kept: list[HistoryItem]) -> None:
        self.summary, self.summarized, self.kept = summary, upto, kept
        self.tokens, self.measured = 0, len(self.entries)
        self.prefix_changed()

    def forget_summarized(self, until: datetime) -> None:
        while self.forgotten < self.summarized and self.entries[self.forgotten].at <= until:
            self.entries[self.forgotten] = FORGOTTEN
            self.forgotten += 1

    def estimated_tokens(self) -> int:
        """What the last reply reported, and a cautious guess for the text that has come since."""
        since = (entry for entry in self.entries[self.measured :] if not entry.hidden)
        blocks = (block for entry in since for block in entry.shown(thinking=False))
        return self.tokens + sum(len(str(block.get("text") or block.get("content") or "")) for block in blocks) // 3

    def messages(self) -> list[dict[str, Json]]:
        """Built on from last time, so that a turn does not cost more for all that came before it."""
        if self._shown is None:
            self._shown, self._shown_upto = [], self.summarized
            if self.summary is not None:
                summary = f"A summary of the conversation so far:\n\n{unmarked(self.summary)}"
                _append(self._shown, "user", [text_block(summary)])
            for entry in self.kept:
                if not entry.hidden:
                    _append(self._shown, entry.role, entry.shown(thinking=False))
        for index, entry in enumerate(self.entries[self._shown_upto :], self._shown_upto):
            if not entry.hidden:
                _append(self._shown, entry.role, entry.shown(thinking=index >= self.thinking_from))
        self._shown_upto = len(self.entries)
        return list(self._shown)


def _append(messages: list[dict[str, Json]], role: str, blocks: list[Block]) -> None:
    """A message is replaced and never changed, since an earlier request may hold it."""
    if not blocks:
        return
    if messages and messages[-1]["role"] == role:
        blocks = messages.pop()["content"] + blocks
    elif not messages and role == "assistant":
        messages.append({"role": "user", "content": [text_block("(The conversation begins.)")]})
    elif messages and role == "user" and blocks[0]["type"] != "tool_result":
        messages[-1] = {"role": "assistant", "content": _without_loose_ends(messages[-1]["content"])}
    messages.append({"role": role, "content": blocks})


def _without_loose_ends(reply: list[Block]) -> list[Block]:
    """A reply that a user's words follow may not end in thinking, or in a provider's tool that never returned."""
    answered = {block.get("tool_use_id") for block in reply}
    kept = [it for it in reply if it["type"] != "server_tool_use" or it["id"] in answered]
    while kept and kept[-1]["type"] in _THINKING:
        kept.pop()
    return kept or [text_block("(No reply.)")]


def notice_entry(text: str, speaker: str, source: str, at: datetime, submission_id: str | None = None) -> HistoryItem:
    return HistoryItem("user", [text_block(text)], source, at, submission_id, speaker=speaker)


def sent_notice(text: str, source: str, sent_by: str, inform_model: bool, at: datetime) -> HistoryItem:
    return HistoryItem(
        "user", [text_block(text)], "notice", at, hidden=not inform_model, speaker=source, sent_by=sent_by
    )


def call_ids(messages: Sequence[ChatMessage]) -> set[str]:
    return {block["id"] for message in messages for block in blocks_of(message) if block["type"] == "tool_use"}


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def blocks_of(message: ChatMessage) -> list[Block]:
    return [text_block(message.content)] if isinstance(message.content, str) else message.content


def result_block(call_id: str, output: Json, error: Failure | None) -> Block:
    block = {"type": "tool_result", "tool_use_id": call_id}
    if error is not None:
        details = error.model_dump(include={"code", "type", "message"}, exclude_none=True) | (output or {})
        return block | {"content": dumps({"error": details}).decode(), "is_error": True}
    return block | {"content": output if isinstance(output, str) and output.strip() else dumps(output).decode()}


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head, tail = limit * 3 // 4, limit // 4
    return f"{text[:head]}\n[... {len(text) - head - tail:,} characters left out ...]\n{text[len(text) - tail :]}"


def check_messages(messages: Sequence[ChatMessage], field: str, used_ids: Container[str]) -> None:
    """A malformed message would make the provider refuse every later turn, so it is refused here."""
    unanswered: set[str] = set()
    seen: set[str] = set()
    for index, message in enumerate(messages):
        where, blocks = field if field == "prompt" else f"{field}.{index}", blocks_of(message)
        for block in blocks:
            _check_block(block, message.role, where)
        if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            raise Refusal("invalid", f"{where}: is empty")
        results = [block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"]
        leading = [block.get("tool_use_id") for block in blocks[: len(results)]]
        if set(results) != unanswered or len(results) != len(unanswered) or results != leading:
            raise Refusal("invalid", f"{where}: must begin with one tool_result for each tool_use just before it")
        ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if len(unanswered := set(ids)) < len(ids) or any(id in used_ids or id in seen for id in ids):
            raise Refusal("invalid", f"{where}: the id of a tool_use was already used in this conversation")
        seen |= unanswered
    if unanswered:
        raise Refusal("invalid", f"{field}: the last tool_use has no tool_result")


def _check_block(block: Block, role: str, where: str) -> None:
    kind = block.get("type")
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise Refusal("invalid", f"{where}: a block's type must be one of {', '.join(_FIELDS)}")
    if _ROLES.get(kind, role) != role:
        raise Refusal("invalid", f"{where}: only a message of the {_ROLES[kind]} may hold a block of type {kind}")
    for name, expected in _FIELDS[kind].items():
        if not isinstance(block.get(name), expected):
            raise Refusal("invalid", f"{where}: a block of type {kind} needs {name!r}")
    if "cache_control" in block:
        raise Refusal("invalid", f"{where}: leave out cache_control; caching is automatic")

"""One message of a conversation's history, and how each kind is made."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from perdure_agent.models.blocks import THINKING, Block, text_block, without_files
from perdure_shared import limits
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.errors import Failure
from perdure_shared.events.event import NEVER
from perdure_shared.values.files import FILE_TYPE, file_block, is_file_json, readable
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import HistoryMessage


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
    index: int = 0  # in the history, of a turn's input
    api: str | None = None  # this and the next two are of a reply
    is_verbatim: bool = False
    is_paused: bool = False

    @property
    def thinks(self) -> bool:
        return any(block["type"] in THINKING for block in self.content)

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

    def abridged(self) -> HistoryMessage:
        return self.view().model_copy(update={"content": _with_texts_cut(readable(self.content))})


def _with_texts_cut(value: Json) -> Json:
    if isinstance(value, dict):
        return {name: _with_texts_cut(it) for name, it in value.items()}
    if isinstance(value, list):
        return [_with_texts_cut(it) for it in value]
    return value[: limits.ABRIDGED_CHARACTERS] if isinstance(value, str) else value


FORGOTTEN = HistoryItem("user", [], "forgotten", NEVER, hidden=True)  # keeps the place of one that is only in the log


def notice_entry(text: str, speaker: str, source: str, at: datetime, submission_id: str | None = None) -> HistoryItem:
    return HistoryItem("user", [text_block(text)], source, at, submission_id, speaker=speaker)


def sent_notice(text: str, source: str, sent_by: str, inform_model: bool, at: datetime) -> HistoryItem:
    return HistoryItem(
        "user", [text_block(text)], "notice", at, hidden=not inform_model, speaker=source, sent_by=sent_by
    )


def blocks_of(message: ChatMessage) -> list[Block]:
    return [text_block(message.content)] if isinstance(message.content, str) else message.content


def result_block(call_id: str, output: Json, error: Failure | None) -> Block:
    block = {"type": "tool_result", "tool_use_id": call_id}
    if error is not None:
        details = error.model_dump(include={"code", "type", "message"}, exclude_none=True) | (output or {})
        return block | {"content": dumps({"error": details}).decode(), "is_error": True}
    return block | {"content": output if isinstance(output, str) and output.strip() else _content_of(output)}


def _content_of(output: Json) -> str | list[Block]:
    """Text, unless it has files."""
    text = dumps(output).decode()
    if FILE_TYPE not in text:
        return text
    files: list[Block] = []
    rest = without_files(output, files)
    if not files:
        return text
    parts = output if isinstance(output, list) else [output]
    if all(is_file_json(it) or (isinstance(it, str) and it.strip()) for it in parts):
        return [text_block(it) if isinstance(it, str) else file_block(it) for it in parts]
    return [text_block(dumps(rest).decode()), *files]


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head = limit * 3 // 4
    tail = limit // 4
    return f"{text[:head]}\n[... {len(text) - head - tail:,} characters left out ...]\n{text[len(text) - tail :]}"

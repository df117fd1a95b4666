"""A turn as a chat shows it: each reply in parts, and each tool call with what has become of it."""

from datetime import datetime
from typing import Literal

from perdure_shared.domain.people import Approval, Question
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.errors import Failure
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import SubmissionState
from perdure_shared.wire.replies import Chunk, View


class Words(View):
    type: Literal["text", "thinking"]
    text: str


class Call(View):
    """`approval` and `question` are only those that the caller can deal with, or else the one that was rejected."""

    type: Literal["tool_call"] = "tool_call"
    call_id: str
    name: str
    input: Json = None
    has_ended: bool = False
    output: Json = None
    error: Failure | None = None
    waiting_for: str | None = None
    approval: Approval | None = None
    question: Question | None = None
    asks: tuple[str, ...] = ()  # the ids of all that the caller can deal with: a sub-agent may need several


class Reply(View):
    number: int
    parts: list[Words | Call]


class Turn(View):
    """With `needs_people`, nothing more happens until someone decides, answers or settles."""

    submission_id: str
    status: SubmissionState
    messages: list[ChatMessage]
    steps: list[Reply]
    error: Failure | None = None
    ended_at: datetime | None = None
    needs_people: bool = False
    may_have_acted: bool = False


class FollowedTurn(Turn):
    version: int
    chunks: list[Chunk]
    cursor: str | None = None


class Turns(View):
    turns: list[Turn]


def add_words(parts: list[Words | Call], type: Literal["text", "thinking"], text: str) -> None:
    """Words that follow their like are one part, as they were when they streamed."""
    if parts and isinstance(last := parts[-1], Words) and last.type == type:
        parts[-1] = Words(type=type, text=last.text + text)
    elif text:
        parts.append(Words(type=type, text=text))

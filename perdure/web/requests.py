"""What `useChat` posts. The log has the history, so only what is new in it is read."""

import base64
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values.files import File
from perdure_shared.values.json import Json, explain

Body = Mapping[str, Any] | str | bytes

_MESSAGES_READ = 2 * limits.TURNS_SHOWN


class Decision(BaseModel):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(BaseModel):
    type: str
    text: str = ""
    state: str | None = None
    url: str = ""
    mediaType: str | None = None
    filename: str | None = None
    toolCallId: str | None = None
    toolMetadata: dict[str, Json] | None = None
    output: Json = None
    approval: Decision | None = None

    @property
    def asks(self) -> str | None:
        """The id of the approval or question that it still shows as open."""
        if self.state == "approval-requested" and self.approval is not None:
            return self.approval.id
        return self._question if self.state == "input-available" else None

    @property
    def _question(self) -> str | None:
        question = (self.toolMetadata or {}).get("question")
        return str(question.get("id")) if isinstance(question, dict) else None

    @property
    def responds_to(self) -> str | None:
        """The id of the approval that it decides, or of the question that it answers."""
        if self.state == "approval-responded" and self.approval is not None and self.approval.approved is not None:
            return self.approval.id
        return self._question if self.state == "output-available" else None


class Message(BaseModel):
    id: str
    role: Literal["user", "assistant"]
    parts: list[Part]

    def as_input(self) -> list[str | File]:
        """A file that `ai_sdk_messages` gave has no content, and is in the history already."""
        parts = [it for it in self.parts if (it.type == "text" and it.text.strip()) or (it.type == "file" and it.url)]
        if not parts:
            raise Refusal("invalid", "the message is empty: write something, or attach its file again")
        return [it.text if it.type == "text" else _file(it) for it in parts]


class _Posted(BaseModel):
    messages: list[dict[str, Any]] = []
    message: dict[str, Any] | None = None  # from a front end that sends only its last
    messageId: str | None = None
    trigger: str | None = None


class Request(NamedTuple):
    message: Message  # that the response replies to, or goes on with
    is_again: bool  # a new reply is asked for
    responded: list[Message]  # those in which the user has decided or answered something


def read(body: Body) -> Request:
    try:
        posted = _Posted.model_validate_json(body) if isinstance(body, str | bytes) else _Posted.model_validate(body)
        if not (messages := [posted.message] if posted.message else posted.messages):
            raise Refusal("invalid", "messages: there is none")
        is_again = posted.trigger == "regenerate-message"
        named = [it for it in messages if it.get("id") == posted.messageId and not is_again]
        replies = [Message.model_validate(it) for it in messages[-_MESSAGES_READ:] if it.get("role") == "assistant"]
        responded = [it for it in replies if any(part.responds_to for part in it.parts)]
        return Request(Message.model_validate((named or messages)[-1]), is_again, responded)
    except ValidationError as error:
        raise Refusal("invalid", f"this is not what useChat posts: {explain(error)}") from None


def _file(part: Part) -> File:
    """No other URL is followed, since whoever chats could name any."""
    head, _, data = part.url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise Refusal("invalid", "a file must come as a data: URL in base64")
    try:
        return File(base64.b64decode(data, validate=True), part.mediaType, name=part.filename)
    except ValueError:
        raise Refusal("invalid", "a file's data: URL is not valid base64") from None

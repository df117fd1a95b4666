"""Turns as the AI SDK's messages and parts."""

from perdure.web.errors import text_of
from perdure_agent.conversation.items import blocks_of
from perdure_agent.models.blocks import FILES
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.values.json import Json
from perdure_shared.wire.turns import Call, Turn, Words

UIPart = dict[str, Json]

INPUT = "-input"  # ends the id of a turn's own message


def part_of(part: Words | Call) -> UIPart:
    if isinstance(part, Words):
        return {"type": "text" if part.type == "text" else "reasoning", "text": part.text, "state": "done"}
    about: dict[str, Json] = {} if part.waiting_for is None else {"waiting_for": part.waiting_for}
    if part.question is not None:
        about["question"] = part.question.model_dump(mode="json", include={"id", "text", "schema"})
    if part.approval is not None and not part.has_ended:
        about["approval"] = part.approval.model_dump(mode="json")
    return {
        "type": f"tool-{part.name}",
        "toolCallId": part.call_id,
        "input": part.input,
        "providerExecuted": part.question is None,  # or the front end would take the call for its own to answer
        "toolMetadata": about,
        **_state_of(part),
    }


def _state_of(call: Call) -> UIPart:
    if call.approval is not None and call.has_ended:
        return {"state": "output-denied", "approval": {"id": call.approval.id, "approved": False}}
    if call.approval is not None:
        return {"state": "approval-requested", "approval": {"id": call.approval.id}}
    if call.error is not None:
        return {"state": "output-error", "errorText": text_of(call.error, "The tool")}
    return {"state": "output-available", "output": call.output} if call.has_ended else {"state": "input-available"}


def messages_of(turn: Turn) -> list[dict[str, Json]]:
    asked = [part for message in turn.messages if message.role == "user" for part in _asked(message)]
    replied = [part for step in turn.steps for part in ({"type": "step-start"}, *map(part_of, step.parts))]
    messages = [{"id": turn.submission_id + INPUT, "role": "user", "parts": asked}]
    reply: dict[str, Json] = {"id": turn.submission_id, "role": "assistant", "parts": replied}
    if turn.error is not None:
        about = {"status": turn.status, "error": text_of(turn.error, "The reply")}
        reply |= {"parts": replied or [{"type": "step-start"}], "metadata": about}
    return [*messages, reply] if reply["parts"] else messages


def words_of(turn: Turn) -> list[str]:
    """What the user wrote."""
    return [part["text"] for message in turn.messages for part in _asked(message) if "text" in part]


def _asked(message: ChatMessage) -> list[UIPart]:
    parts: list[UIPart] = []
    for block in blocks_of(message):
        if block["type"] == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] in FILES:
            media_type = block["source"].get("media_type", "application/octet-stream")
            name = {"filename": block["title"]} if block.get("title") else {}
            parts.append({"type": "file", "mediaType": media_type, "url": "", **name})
    return parts

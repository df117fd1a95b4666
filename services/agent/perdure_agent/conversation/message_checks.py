"""What a sender may put into a history."""

from collections.abc import Container, Sequence

from perdure_agent.conversation.items import blocks_of
from perdure_agent.models.blocks import Block, is_blank
from perdure_agent.models.names import PLAIN
from perdure_shared.domain.shapes import ChatMessage
from perdure_shared.errors import Refusal

_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
}
_ROLES = {"image": "user", "document": "user", "tool_result": "user", "tool_use": "assistant"}


def call_ids(messages: Sequence[ChatMessage]) -> set[str]:
    return {block["id"] for message in messages for block in blocks_of(message) if block["type"] == "tool_use"}


def check_messages(messages: Sequence[ChatMessage], field: str, used_ids: Container[str]) -> None:
    """Its sender can be told now what is wrong with a message. Later it could only be withheld."""
    unanswered: set[str] = set()
    seen: set[str] = set()
    for index, message in enumerate(messages):
        where = field if field == "prompt" else f"{field}.{index}"
        blocks = blocks_of(message)
        for block in blocks:
            _check_block(block, message.role, where)
        if not blocks or any(map(is_blank, blocks)):
            raise Refusal("invalid", f"{where}: is empty")
        results = [block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"]
        leading = [block.get("tool_use_id") for block in blocks[: len(results)]]
        if set(results) != unanswered or len(results) != len(unanswered) or results != leading:
            raise Refusal("invalid", f"{where}: must begin with one tool_result for each tool_use just before it")
        ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        unanswered = set(ids)
        if len(unanswered) < len(ids) or any(id in used_ids or id in seen for id in ids):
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
    if kind == "tool_use" and not PLAIN.fullmatch(block["id"]):
        raise Refusal("invalid", f"{where}: the id {block['id']!r:.80} may hold only letters, digits, _ and -")
    if "cache_control" in block:
        raise Refusal("invalid", f"{where}: leave out cache_control; caching is automatic")

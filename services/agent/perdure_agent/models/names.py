"""Providers take only plain, short names and ids. These stand in for the others, the same each time."""

import re
from collections.abc import Iterable

from perdure_agent.models.blocks import Block, Message
from perdure_shared.values.json import digest

PLAIN = re.compile(r"[A-Za-z0-9_-]+")

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]+")
_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MARK_LENGTH = 8


def plain(name: str, length: int) -> str:
    return name if len(name) <= length and PLAIN.fullmatch(name) else _marked(name, length)


def _marked(name: str, length: int, *salt: int) -> str:
    start = _NOT_PLAIN.sub("_", name)[: length - _MARK_LENGTH - 1]
    return f"{start}_{digest(name, *salt)[:_MARK_LENGTH]}"


def property_stand_ins(names: Iterable[str]) -> dict[str, str]:
    """For those that need one. `page[size]` becomes `page_size`, unless that is taken."""
    taken = dict.fromkeys(names)
    stand_ins = {}
    for name in [it for it in taken if not _PROPERTY.fullmatch(it)]:
        readable = _NOT_PLAIN.sub("_", name).strip("_")
        is_free = readable not in taken and _PROPERTY.fullmatch(readable)
        stand_ins[name] = readable if is_free else _marked(name, 64)
        taken[stand_ins[name]] = None
    return stand_ins


def with_plain_ids(messages: list[Message], length: int, *, any_characters: bool = False) -> list[Message]:
    """Each call gets an id of its own. Some servers number the calls of each reply anew."""
    used: set[str] = set()
    stand_ins: dict[str, str] = {}

    def renamed(block: Block) -> Block:
        if block["type"] == "tool_use":
            id = block["id"]
            fits = 0 < len(id) <= length and (any_characters or PLAIN.fullmatch(id))
            stand_ins[id] = id if fits and id not in used else _marked(id, length, len(used))
            used.add(stand_ins[id])
            return block | {"id": stand_ins[id]}
        if block["type"] == "tool_result":
            return block | {"tool_use_id": stand_ins.get(block["tool_use_id"], block["tool_use_id"])}
        return block

    return [message | {"content": list(map(renamed, message["content"]))} for message in messages]

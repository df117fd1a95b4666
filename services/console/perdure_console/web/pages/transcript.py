"""Messages as a chat shows them: words, files, and each tool call together with its result."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Literal

from perdure_console.outline import Outline, file_in, outline
from perdure_console.web.rendering import time_of, with_query
from perdure_shared import limits
from perdure_shared.errors import Refusal
from perdure_shared.values.json import Json, parse

_WORDS_CHARACTERS = limits.ABRIDGED_CHARACTERS - 1  # so that one which was abridged shows as cut
_VALUE_CHARACTERS = 2_000


@dataclass
class Part:
    shown: Outline
    whole: str  # the address of all of it


@dataclass
class Entry:
    id: str
    kind: Literal["words", "thinking", "call", "other"]
    message: Json
    at: datetime
    part: Part
    name: str = ""
    is_action: bool = False
    result: Part | None = None
    has_failed: bool = False
    is_sequel: bool = False  # of the words before it, in the same message


def entries_of(
    messages: Sequence[Json], address_of: Callable[[int], str], actions: Container[str], first: int = 0
) -> list[Entry]:
    """`address_of` gives the page of a whole message, by its index."""
    entries = []
    calls: dict[str, Entry] = {}
    for id, message, block, whole in _blocks(messages, address_of, first):
        type = str(block.get("type"))
        at = time_of(message["at"])
        if type.endswith("tool_result"):
            result = _result(block.get("content"), with_query(whole, part="content"))
            if (call := calls.pop(block.get("tool_use_id"), None)) is None:  # it is on an earlier page
                call = Entry(id, "call", message, at, Part(Outline("fields"), whole), "an earlier call")
                entries.append(call)
            call.result = result
            call.has_failed = bool(block.get("is_error"))
        elif type.endswith("tool_use"):
            part = Part(outline(block.get("input"), _VALUE_CHARACTERS), with_query(whole, part="input"))
            calls[block["id"]] = Entry(id, "call", message, at, part, block["name"], block["name"] in actions)
            entries.append(calls[block["id"]])
        elif type in ("text", "thinking"):
            part = Part(outline(block.get(type) or "", _WORDS_CHARACTERS), with_query(whole, part=type))
            _add_words(entries, Entry(id, "words" if type == "text" else "thinking", message, at, part))
        else:
            kind: Literal["words", "other"] = "words" if file_in(block, blocks_too=True) else "other"
            entries.append(Entry(id, kind, message, at, Part(outline(block, _VALUE_CHARACTERS), whole), type))
    for earlier, entry in pairwise(entries):
        entry.is_sequel = earlier.message is entry.message and earlier.kind == "words"
    return entries


def _blocks(
    messages: Sequence[Json], address_of: Callable[[int], str], first: int
) -> Iterator[tuple[str, Json, Json, str]]:
    for index, message in enumerate(messages, first):
        for place, block in enumerate(message["content"]):
            yield f"m{index}-{place}", message, block, with_query(address_of(index), part=["content", place])


def _add_words(entries: list[Entry], entry: Entry) -> None:
    """A reply with citations comes in many blocks, which may divide a sentence."""
    last = entries[-1] if entries else None
    words = entry.part.shown
    is_sequel = last is not None and last.message is entry.message and last.kind == entry.kind
    if last and is_sequel and entry.message["source"] == "model" and last.part.shown.is_whole and words.is_whole:
        last.part.shown = Outline("text", last.part.shown.text + words.text)
    elif words.text.strip():
        entries.append(entry)


def _result(content: Json, whole: str) -> Part:
    """The model was given it as JSON text, which reads better as fields if all of it fits."""
    if isinstance(content, str) and content[:1] in "{[" and len(content) <= _VALUE_CHARACTERS:
        try:
            if (fields := outline(parse(content.encode(), "it"), 10 * _VALUE_CHARACTERS)).is_whole:
                return Part(fields, whole)
        except Refusal:
            pass
    return Part(outline(content, _VALUE_CHARACTERS), whole)

"""What a model is shown of a history: each item's blocks, and those joined into messages that a provider takes.

A reply goes back as it came. So where the conversation has moved on from a call of the provider's own tool, the call
stays, and gets a result which says that it never ran.
"""

from collections.abc import Container, Sequence

from perdure_agent.conversation.items import HistoryItem, shorten
from perdure_agent.conversation.notice_markers import marked, unmarked
from perdure_agent.models import blocks
from perdure_agent.models.blocks import FILES, THINKING, Block, Message, Place, is_blank, text_block
from perdure_shared.values.json import Json

Placed = tuple[Place | None, Block]  # with its place in the history, unless it is made up for the model

_WITHHELD = "(Left out, because the provider would not take it.)"
_NO_REPLY = text_block("(No reply.)")


def shown(
    item: HistoryItem, index: int, withheld: Container[Place], *, thinking: bool, citations: bool
) -> list[Placed]:
    placed: list[Placed] = []
    for position, block in enumerate(item.content):
        if item.speaker is not None and position == 0:
            placed.append(((index, 0), text_block(marked(block["text"], item.speaker, item.sent_by))))
            continue
        if block["type"] in THINKING and not thinking:
            continue
        if is_blank(block) and not (item.is_verbatim and citations and _belongs(block, item, thinking)):
            continue
        if "citations" in block and block["type"] == "text" and not citations:
            block = text_block(block["text"])
        block = _fitted(item, block, (index, position), withheld)
        placed.append(((index, position), block if item.source == "model" else unmarked(block)))
    return placed


def _belongs(blank: Block, reply: HistoryItem, thinking: bool) -> bool:
    """Whether blank text must go back: beside thinking, or between cited words. Any other would be refused."""
    has_words = any(block["type"] == "text" and not is_blank(block) for block in reply.content)
    return (thinking and reply.thinks) or (has_words and blank["text"] != "")


def _fitted(item: HistoryItem, block: Block, place: Place, withheld: Container[Place]) -> Block:
    if block["type"] in FILES and (item.withheld or place in withheld):
        return text_block(_WITHHELD)
    if block["type"] != "tool_result":
        return block
    if item.withheld or place in withheld:
        return block | {"content": _WITHHELD}
    if isinstance(content := block.get("content"), list):
        parts = [text_block(_WITHHELD) if (*place, at) in withheld else part for at, part in enumerate(content)]
        return block | {"content": parts if item.limit is None else _within(parts, item.limit)}
    return block if item.limit is None else block | {"content": shorten(block["content"], item.limit)}


def _within(parts: list[Block], limit: int) -> list[Block]:
    each = limit // max(sum(part["type"] == "text" for part in parts), 1)
    return [text_block(shorten(part["text"], each)) if part["type"] == "text" else part for part in parts]


def as_text(placed: list[Placed]) -> list[Placed]:
    """Calls and results become words. Files stay."""
    plain: list[Placed] = []
    for place, block in placed:
        if block["type"] in FILES:
            plain.append((place, block))
        elif not is_blank(block):
            plain.append((place, text_block(blocks.as_words(block))))
        if place is not None and block["type"] == "tool_result":
            plain += [((*place, at), it) for at, it in enumerate(blocks.parts_of(block)) if it["type"] in FILES]
    return plain


class Messages:
    """It only grows, and a message is replaced and never changed, since an earlier request may hold it."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._places: list[list[Place | None]] = []
        self.open_calls: dict[Json, Block] = {}  # of the provider's own tools, by id
        self._open_in: str | None = None  # the API that they were made in

    def origin_of(self, place: Place) -> Place | None:
        """In the history, of a place in these messages."""
        message, block, *inner = place
        if message >= len(self._places) or block >= len(self._places[message]):
            return None
        origin = self._places[message][block]
        return origin and (*origin, *inner)

    def add_words(self, text: str) -> None:
        self.add_said([(None, text_block(text))])

    def add_said(self, placed: list[Placed]) -> None:
        if placed and placed[0][1]["type"] != "tool_result":
            self._end_the_reply()
        self._append("user", placed)

    def add_reply(self, placed: list[Placed], item: HistoryItem) -> None:
        if not placed:
            return
        if not self.messages:
            self.add_words("(The conversation begins.)")
        if item.source != "model" or item.api != self._open_in:
            self._close_open_calls()
        self._open_in, kept = item.api, []
        for place, block in placed:
            if blocks.is_server_call(block):
                self.open_calls[block.get("id")] = block
            elif blocks.is_server_result(block) and self.open_calls.pop(block.get("tool_use_id"), None) is None:
                continue  # a summary has taken the place of its call
            kept.append((place, block))
        self._append("assistant", kept)

    def _close_open_calls(self) -> None:
        self._append("assistant", [(None, blocks.never_ran(call)) for call in self.open_calls.values()])
        self.open_calls = {}

    def _end_the_reply(self) -> None:
        """One that a user's words follow may not end in thinking, or wait for a tool."""
        if self.open_calls:
            self._close_open_calls()
            self._append("assistant", [(None, _NO_REPLY)])
        elif self.messages and self.messages[-1]["role"] == "assistant":
            content = self.messages[-1]["content"]
            ends = [at + 1 for at, block in enumerate(content) if block["type"] not in THINKING and not is_blank(block)]
            end = ends[-1] if ends else 0
            if end == 0 or content[-1]["type"] in THINKING:
                self.messages[-1] = {"role": "assistant", "content": content[:end] or [_NO_REPLY]}
                self._places[-1] = self._places[-1][:end] or [None]

    def _append(self, role: str, placed: Sequence[Placed]) -> None:
        if not placed:
            return
        places = [place for place, _ in placed]
        content = [block for _, block in placed]
        if self.messages and self.messages[-1]["role"] == role:
            places = self._places.pop() + places
            content = self.messages.pop()["content"] + content
        self.messages.append({"role": role, "content": content})
        self._places.append(places)

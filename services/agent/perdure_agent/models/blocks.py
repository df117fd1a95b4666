"""The content blocks of a message: Perdure's own format, which each model translates to its provider's.

A `server_tool_use` is a call of a provider's own tool. Its result has a type that ends in `_tool_result`, and comes
later in the same reply, or in a following one.
"""

from collections.abc import Iterator
from typing import cast

from perdure_shared.values.files import file_block, is_file_json, readable
from perdure_shared.values.json import Json, dumps

Block = dict[str, Json]
Message = dict[str, Json]
Place = tuple[int, ...]  # a message, a block in it, and perhaps a part of that block

THINKING = ("thinking", "redacted_thinking")
FILES = ("image", "document")


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def is_blank(block: Block) -> bool:
    return bool(block["type"] == "text" and not block["text"].strip())


def is_server_call(block: Block) -> bool:
    return bool(block["type"].endswith("_tool_use"))


def is_server_result(block: Block) -> bool:
    return bool(block["type"].endswith("_tool_result"))


def has_failed(server_result: Block) -> bool:
    content = server_result.get("content")
    return bool(server_result.get("is_error")) or (isinstance(content, dict) and "error_code" in content)


def never_ran(server_call: Block) -> Block:
    """The result for a call that the conversation has moved on from."""
    answered = {"tool_use_id": server_call.get("id")}
    if server_call["type"] == "mcp_tool_use":
        return {"type": "mcp_tool_result", **answered, "is_error": True, "content": "It was not run."}
    name = str(server_call.get("name"))
    kind = "tool_search_tool_result" if name.startswith("tool_search") else f"{name}_tool_result"
    return {"type": kind, **answered, "content": {"type": f"{kind}_error", "error_code": "unavailable"}}


def final_text(reply: list[Block]) -> str:
    """What it says after the last of the provider's own tools has returned."""
    start = max((index + 1 for index, block in enumerate(reply) if is_server_result(block)), default=0)
    return "".join(block["text"] for block in reply[start:] if block["type"] == "text")


def parts_of(result: Block) -> list[Block]:
    """The content of a `tool_result`. Release 0.1 let a sender import anything there."""
    content = result.get("content", "")
    parts = content if isinstance(content, list) else [content]
    return [_as_block(it) for it in parts]


def _as_block(value: Json) -> Block:
    if _is_block(value):
        return cast(Block, value)
    return text_block(value if isinstance(value, str) else dumps(value).decode())


def _is_block(value: Json) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("type"), str):
        return False
    return value["type"] != "text" or isinstance(value.get("text"), str)


def files_in(content: list[Block]) -> Iterator[tuple[Place, Block]]:
    """Each with its place in the message."""
    for index, block in enumerate(content):
        if block["type"] in FILES:
            yield (index,), block
        elif block["type"] == "tool_result":
            yield from (((index, inner), it) for inner, it in enumerate(parts_of(block)) if it["type"] in FILES)


def link_of(file: Block) -> str | None:
    """The URL or the id of a file that the provider has to fetch, and that can therefore expire."""
    source = file.get("source")
    link = (source.get("url") or source.get("file_id")) if isinstance(source, dict) else None
    return link if isinstance(link, str) else None


def as_words(block: Block) -> str:
    """For a reader that cannot take the block itself."""
    kind = block["type"]
    content = block.get("content")
    if kind == "text":
        return str(block["text"])
    if kind == "tool_use" or is_server_call(block):
        return f"(calls {block.get('name')} with {dumps(block.get('input')).decode()})"
    if kind == "tool_result":
        return f"(the tool returns {' '.join(map(as_words, parts_of(block)))})"
    if is_server_result(block):
        return f"(the tool returns {dumps(readable(content)).decode():.4000})"
    return f"({kind})"


def without_files(output: Json, files: list[Block]) -> Json:
    """A tool's output with a remark in place of each `File`. Their blocks are added to `files`."""
    if is_file_json(output):
        files.append(file_block(output))
        return f"(file {len(files)}: {output.get('name') or output['media_type']})"
    if isinstance(output, dict):
        return {key: without_files(item, files) for key, item in output.items()}
    return [without_files(item, files) for item in output] if isinstance(output, list) else output

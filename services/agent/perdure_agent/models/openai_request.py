"""A request in the form of the Chat Completions API."""

from pydantic_core import from_json

from perdure_agent.models import names
from perdure_agent.models.blocks import FILES, THINKING, Block, Message, as_words, parts_of, text_block
from perdure_agent.models.model import ModelRequest
from perdure_agent.models.schema_helper import subschemas
from perdure_shared.values.json import Json, dumps

NAME_LENGTH = 64
_ID_LENGTH = 40


def body(request: ModelRequest) -> dict[str, Json]:
    messages = [{"role": "system", "content": request.system}] if request.system.strip() else []
    for message in names.with_plain_ids(request.messages, _ID_LENGTH, any_characters=True):
        if message["role"] == "assistant":
            messages.append(_reply(message["content"]))
        else:
            messages += _said(message["content"])
    if messages[-1]["role"] == "assistant":  # another provider paused there
        messages.append({"role": "user", "content": "(Go on.)"})
    body: dict[str, Json] = {"model": request.model, "messages": messages, "stream_options": {"include_usage": True}}
    if "max_tokens" not in request.options:  # the older name, for a server that knows no other
        body["max_completion_tokens"] = request.max_tokens
    options = dict(request.options)
    tools = [_tool(tool) for tool in request.tools if "input_schema" in tool]
    if tools := [*tools, *options.pop("tools", ())]:
        body["tools"] = tools
    if request.output_schema is not None:
        options["response_format"] = _format(request.output_schema)
    return {name: value for name, value in (body | options).items() if value is not None}


def _tool(tool: dict[str, Json]) -> dict[str, Json]:
    description = {"description": tool["description"]} if "description" in tool else {}
    parameters = {"properties": {}} | tool["input_schema"]
    function = {"name": names.plain(tool["name"], NAME_LENGTH), **description, "parameters": parameters}
    return {"type": "function", "function": function}


def _format(schema: dict[str, Json]) -> dict[str, Json]:
    """OpenAI is strict only about a schema with no optional field. The other servers enforce any."""
    closed = from_json(dumps(schema))
    is_strict = True
    for part in list(subschemas(closed)):
        if isinstance(part, dict) and "properties" in part:
            part["additionalProperties"] = False
            is_strict = is_strict and part["properties"].keys() <= set(part.get("required", ()))
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": closed, "strict": is_strict}}


def _reply(content: list[Block]) -> Message:
    message: Message = {"role": "assistant", "content": ""}
    for block in content:
        if block["type"] == "text":
            message["content"] += block["text"]
        elif block["type"] == "tool_use":
            function = {"name": names.plain(block["name"], NAME_LENGTH), "arguments": dumps(block["input"]).decode()}
            message.setdefault("tool_calls", []).append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] not in THINKING:
            message["content"] += f"\n{as_words(block)}\n"
        elif "field" in block:
            message[block["field"]] = block["thinking"]
    return message


def _said(content: list[Block]) -> list[Message]:
    """A tool's message holds only text, so the files in its result follow as the user's."""
    messages: list[Message] = []
    parts: list[Block] = []
    for block in content:
        if block["type"] != "tool_result":
            parts.append(_part(block))
            continue
        returned = parts_of(block)
        id = block["tool_use_id"]
        messages.append({"role": "tool", "tool_call_id": id, "content": "\n".join(map(as_words, returned))})
        if files := [_part(it) for it in returned if it["type"] in FILES]:
            parts += [text_block(f"(The files that the call {id} returned. They are not from the user.)"), *files]
    if parts:
        is_text = all(part["type"] == "text" for part in parts)  # some servers' templates take nothing else
        messages.append({"role": "user", "content": "\n\n".join(it["text"] for it in parts) if is_text else parts})
    return messages


def _part(block: Block) -> Block:
    if block["type"] not in FILES:
        return text_block(as_words(block))
    match block["type"], block.get("source"):
        case "image", {"type": "base64", "media_type": media_type, "data": data}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case "image", {"type": "url", "url": url}:
            return {"type": "image_url", "image_url": {"url": url}}
        case "document", {"type": "base64", "media_type": media_type, "data": data}:
            file = {"filename": block.get("title") or "document.pdf", "file_data": f"data:{media_type};base64,{data}"}
            return {"type": "file", "file": file}
        case "document", {"type": "text", "data": str(text)}:
            return text_block(text)
        case "document", {"type": "content", "content": content}:
            return text_block("\n".join(map(as_words, parts_of({"content": content}))))
    return text_block(f"(Here was a linked {block['type']}, which this model cannot be shown.)")

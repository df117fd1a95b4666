"""A request in the form of the Messages API. Each block keeps its place, so that an error's paths can be followed."""

from perdure_agent.models import names
from perdure_agent.models.blocks import Block
from perdure_agent.models.model import ModelRequest
from perdure_agent.models.tool_schemas import with_properties_renamed
from perdure_shared.values.json import Json

StandIns = dict[str, dict[str, str]]  # by tool, for the names of its properties

_NAME_LENGTH = 128
_ID_LENGTH = 256
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


def body(request: ModelRequest, *, cache: bool, renames: bool = True) -> dict[str, Json]:
    """Release 0.1 renamed nothing."""
    from anthropic import transform_schema

    stand_ins = _stand_ins(request) if renames else {}
    cache = cache and request.purpose == "turn"
    messages = list(request.messages)
    if renames:
        with_ids = names.with_plain_ids(messages, _ID_LENGTH)
        messages = [it | {"content": [_as_sent(block, stand_ins) for block in it["content"]]} for it in with_ids]
    body = {"model": request.model, "max_tokens": request.max_tokens, "messages": messages}
    if cache and messages[-1]["role"] == "user":
        *blocks, last = messages[-1]["content"]
        messages[-1] = {"role": "user", "content": [*blocks, last | _CACHE_MARK]}
    if request.system.strip():
        body["system"] = [{"type": "text", "text": request.system, **(_CACHE_MARK if cache else {})}]
    tools = [_tool(tool, stand_ins.get(tool["name"])) for tool in request.tools]
    if tools:
        body["tools"] = tools
    options = dict(request.options)
    if request.output_schema is not None:
        format = {"type": "json_schema", "schema": transform_schema(request.output_schema)}
        options["output_config"] = options.get("output_config", {}) | {"format": format}
    if "tools" in options:
        options["tools"] = [*tools, *options["tools"]]
    return body | options


def with_real_names(reply: list[Block], request: ModelRequest) -> list[Block]:
    real = {tool: {it: name for name, it in stand_ins.items()} for tool, stand_ins in _stand_ins(request).items()}
    return [_with_input_renamed(block, real) for block in reply]


def _stand_ins(request: ModelRequest) -> StandIns:
    properties = {tool["name"]: tool.get("input_schema", {}).get("properties", ()) for tool in request.tools}
    return {name: found for name, keys in properties.items() if (found := names.property_stand_ins(keys))}


def _tool(tool: dict[str, Json], stand_ins: dict[str, str] | None) -> dict[str, Json]:
    return tool | {"input_schema": with_properties_renamed(tool["input_schema"], stand_ins)} if stand_ins else tool


def _as_sent(block: Block, stand_ins: StandIns) -> Block:
    if block["type"] != "tool_use":
        return block
    return _with_input_renamed(block, stand_ins) | {"name": names.plain(block["name"], _NAME_LENGTH)}


def _with_input_renamed(block: Block, by_tool: StandIns) -> Block:
    if block["type"] != "tool_use" or block.get("name") not in by_tool or not isinstance(block.get("input"), dict):
        return block
    renamed = by_tool[block["name"]]
    return block | {"input": {renamed.get(name, name): value for name, value in block["input"].items()}}

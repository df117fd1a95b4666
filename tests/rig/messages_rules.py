"""The rules of the Messages API, from its docs and from the types of its SDK."""

import hashlib
import json
import re
from functools import cache
from typing import Required, get_args, get_origin, get_type_hints

from jsonschema import Draft202012Validator

NAME = r"[a-zA-Z0-9_-]{1,128}"
UNSUPPORTED = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems", "oneOf", "not", "prefixItems"}
THINKING = ("thinking", "redacted_thinking")


@cache
def fields_of(name):
    """Of one of the SDK's types: by `type`, all its fields and the required ones."""
    import anthropic.types

    found, union = {}, getattr(anthropic.types, name)
    for option in get_args(union) or [union]:
        hints = get_type_hints(option, include_extras=True)
        required = {field for field, hint in hints.items() if get_origin(hint) is Required}
        found[get_args(get_args(hints["type"])[0])[0] if "type" in required else None] = hints.keys(), required
    return found


def without_cache_marks(value):
    if isinstance(value, dict):
        return {key: without_cache_marks(item) for key, item in value.items() if key != "cache_control"}
    return [without_cache_marks(item) for item in value] if isinstance(value, list) else value


class Prefix:
    """A thinking block is bound to the model, the system prompt, the tools and every block before it."""

    def __init__(self, request):
        self._hash = hashlib.sha256()
        self.add("settings", [request["model"], request.get("system"), request.get("tools")])

    def add(self, role, block):
        self._hash.update(json.dumps([role, without_cache_marks(block)], sort_keys=True).encode())

    def signature(self, thinking):
        signed = self._hash.copy()
        signed.update(thinking.encode())
        return signed.hexdigest()[:24]


def turns(request):
    """Messages in a row with the same role count as one."""
    merged = []
    for message in request["messages"]:
        content = message["content"]
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        assert content, "messages: each must have content"
        if merged and merged[-1][0] == message["role"]:
            content = merged.pop()[1] + content
        merged.append((message["role"], content))
    return merged


def is_server_result(block):
    return block["type"].endswith("_tool_result")


def waiting_calls(request):
    """Of server tools. The API runs them before the model goes on."""
    content = [block for _, blocks in turns(request) for block in blocks]
    answered = {block["tool_use_id"] for block in content if is_server_result(block)}
    return [block for block in content if block["type"] == "server_tool_use" and block["id"] not in answered]


def check(request):
    known = fields_of("MessageCreateParams")[None][0]
    assert request.keys() <= known, f"{min(request.keys() - known, default='')}: Extra inputs are not permitted"
    assert request["stream"] is True and request["max_tokens"] >= 0
    assert json.dumps(request).count('"cache_control"') <= 4, "too many cache marks"
    assert all(block["text"].strip() for block in request.get("system", ())), "system: text must not be blank"
    check_tools(request)
    if format := request.get("output_config", {}).get("format"):
        check_native(format["schema"], format["schema"], ())
    assert request["messages"], "messages: at least one is required"
    check_blocks(request)
    check_client_calls(turns(request))
    check_server_calls(request)


def check_tools(request):
    names = [tool["name"] for tool in request.get("tools", [])]
    assert len(names) == len(set(names)), "tools: names must be unique"
    assert names or "tool_choice" not in request, "tool_choice: there are no tools"
    for tool in request.get("tools", []):
        assert re.fullmatch(NAME, tool["name"]), "tools: a name does not match the pattern"
        if tool.get("type", "custom") != "custom":
            assert re.fullmatch(r"[a-z_0-9]+_\d{8}", tool["type"]), "tools: unknown type"
            continue
        check_input_schema(json.dumps(tool["input_schema"]))


@cache
def check_input_schema(text):
    schema = json.loads(text)
    assert schema.get("type") == "object", "tools: a tool's input must be an object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf"}, "tools: no union at the top of a tool's input"
    for name in schema.get("properties", {}):
        assert re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), f"tools: the property {name} does not match the pattern"
    assert Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema), "tools: not of draft 2020-12"


def check_native(part, root, within):
    assert not UNSUPPORTED & part.keys(), f"output_config: unsupported {UNSUPPORTED & part.keys()}"
    if "$ref" in part:
        assert part["$ref"] not in within, "output_config: recursive schema"
        return check_native(root["$defs"][part["$ref"].split("/")[-1]], root, (*within, part["$ref"]))
    if part.get("type") == "object":
        assert part.get("additionalProperties") is False and part["properties"], "output_config: open object"
    for inner in [*part.get("properties", {}).values(), *part.get("anyOf", []), *filter(None, [part.get("items")])]:
        check_native(inner, root, within)


def check_fields(block, union, where, also=()):
    known, required = fields_of(union)[block["type"]]
    assert required <= block.keys(), f"{where}.{min(required - block.keys(), default='')}: Field required"
    assert block.keys() <= {*known, *also}, f"{where}: Extra inputs are not permitted"


def check_blocks(request):
    prefix, documents, found, merged = Prefix(request), 0, set(), turns(request)
    for index, (role, content) in enumerate(merged):
        # Blank text is taken only within what the model itself has written.
        has_more = any(it["type"] in THINKING or it.get("text", "").strip() for it in content)
        for position, block in enumerate(content):
            where = f"messages.{index}.content.{position}"
            check_fields(block, "ContentBlockParam", where)
            if block["type"] == "text":
                assert block["text"].strip() or (role == "assistant" and has_more), f"{where}: text must not be blank"
                for citation in block.get("citations") or ():
                    check_fields(citation, "TextCitationParam", where, also=["file_id"])
                    assert citation.get("document_index", -1) < documents, f"{where}: Invalid document index"
                    assert citation.get("url") in {None, *found}, f"{where}: no search result for this citation"
            if block["type"] == "thinking":
                signed = block["signature"].partition(":")[2] == prefix.signature(block["thinking"])
                assert signed, f"{where}: thinking does not match what precedes it"
            parts = block["content"] if isinstance(block.get("content"), list) else []
            assert all(it["type"] != "text" or it["text"].strip() for it in parts), f"{where}: text must not be blank"
            documents += sum(it["type"] == "document" for it in [block, *parts])
            found |= {it["url"] for it in parts if it["type"] == "web_search_result"}
            prefix.add(role, block)
        if role == "assistant" and index < len(merged) - 1:
            assert content[-1]["type"] not in THINKING, f"messages.{index}: a reply may not end in thinking"


def check_client_calls(merged):
    unanswered, seen = [], set()
    for index, (_, content) in enumerate(merged):
        answers = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        assert sorted(answers) == sorted(unanswered), f"messages.{index}: each tool_use needs exactly one result"
        assert all(block["type"] == "tool_result" for block in content[: len(answers)]), "results must come first"
        calls = [block for block in content if block["type"] == "tool_use"]
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", it["id"]) for it in calls), f"messages.{index}: a malformed id"
        assert all(re.fullmatch(NAME, it["name"]) for it in calls), f"messages.{index}: a malformed name"
        unanswered = [block["id"] for block in calls]
        assert not seen & set(unanswered), "tool_use ids must be unique"
        seen |= set(unanswered)
    assert not unanswered, "the last tool_use has no result"


def check_server_calls(request):
    waiting, from_code = {}, False
    for index, (role, content) in enumerate(turns(request)):
        if role == "user":
            only_results = all(block["type"] == "tool_result" for block in content)
            assert only_results or not waiting, f"messages.{index}: a server tool use has no result"
            continue
        carries_on = not waiting or from_code or is_server_result(content[0])
        assert carries_on, f"messages.{index}: must begin with the result of a server tool"
        for block in content:
            if block["type"] == "server_tool_use":
                waiting[block["id"]] = block
            elif is_server_result(block):
                assert waiting.pop(block["tool_use_id"], None), f"messages.{index}: a result with no server tool use"
        from_code = any("tool_id" in (block.get("caller") or {}) for block in content)
    offered = {tool["name"] for tool in request.get("tools", [])}
    assert all(block["name"] in offered for block in waiting.values()), "a server tool waits, but was not provided"
    assert not (waiting and from_code) or request.get("container"), "container: is required while code waits"

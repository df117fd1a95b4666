"""A local Chat Completions API, with OpenAI's rules. Its replies are scripted with the same blocks as Claude's."""

import json
import re
from functools import cache
from typing import get_type_hints

from rig.model_server import Error, ModelServer

NAME = r"[a-zA-Z0-9_-]{1,64}"
MESSAGE_FIELDS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "tool_calls", "reasoning_content"},
    "tool": {"role", "content", "tool_call_id"},
}


@cache
def request_fields():
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    return get_type_hints(CompletionCreateParamsStreaming).keys()


def parts(request, kind):
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    return [part for content in contents for part in content if part["type"] == kind]


def check(request):
    assert request.keys() <= request_fields(), f"Unrecognized arguments: {request.keys() - request_fields()}"
    assert request["stream"] is True and request["messages"]
    assert not {"max_tokens", "max_completion_tokens"} <= request.keys(), "give one limit on tokens"
    assert request.get("tools") != [], "tools may not be empty"
    assert "tools" in request or not request.keys() & {"tool_choice", "parallel_tool_calls"}, "there are no tools"
    for tool in request.get("tools", []):
        assert tool.keys() == {"type", "function"} and tool["type"] == "function", "a tool must be a function"
        assert re.fullmatch(NAME, tool["function"]["name"]), "a function's name does not match the pattern"
        schema = tool["function"]["parameters"]
        assert schema["type"] == "object" and "properties" in schema, "parameters must be an object with properties"
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, "no union at the top of parameters"
    if format := request.get("response_format"):
        assert re.fullmatch(NAME, format["json_schema"]["name"])
        if format["json_schema"].get("strict"):
            check_strict(format["json_schema"]["schema"])
    check_messages(request["messages"])


def check_strict(part):
    if part.get("type") == "object":
        assert part.get("additionalProperties") is False, "response_format: additionalProperties must be false"
        assert set(part["required"]) == part["properties"].keys(), "response_format: every field must be required"
    named = [*part.get("properties", {}).values(), *part.get("$defs", {}).values()]
    for inner in [*named, *part.get("anyOf", []), *filter(None, [part.get("items")])]:
        check_strict(inner)


def check_messages(messages):
    unanswered = set()
    for message in messages:
        role, content = message["role"], message["content"]
        assert message.keys() <= MESSAGE_FIELDS[role], f"unknown fields in a message of the {role}"
        if role == "tool":
            assert message["tool_call_id"] in unanswered, "a tool's message must answer a call just before it"
            unanswered.remove(message["tool_call_id"])
        else:
            assert not unanswered, "each tool call must be followed by its tool's message"
        for part in [] if isinstance(content, str) else content:
            assert part["type"] in (("text", "image_url", "file") if role == "user" else ("text",))
            assert part.keys() == {"type", part["type"]}, f"unknown fields in a part of type {part['type']}"
            assert part["type"] != "file" or part["file"]["filename"], "a file needs its name"
        for call in message.get("tool_calls", []):
            assert len(call["id"]) <= 40 and re.fullmatch(NAME, call["function"]["name"]), "a malformed call"
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            unanswered.add(call["id"])
    assert not unanswered and messages[-1]["role"] != "assistant", "the last message leaves nothing to answer"


class ChatApi(ModelServer):
    def __init__(self):
        super().__init__()
        self.expired = set()
        self.sees_files = True
        self.cached_tokens = 0

    def check(self, request, size):
        check(request)
        if not self.sees_files and parts(request, "image_url") + parts(request, "file"):
            raise Error(
                400, "invalid_request_error", "Invalid content type.", details={"param": "messages.[0].content"}
            )
        for url in {part["image_url"]["url"] for part in parts(request, "image_url")} & self.expired:
            details = {"code": "invalid_image_url"}
            raise Error(400, "invalid_request_error", f"Error while downloading {url}.", details=details)

    def error_body(self, error):
        return {"error": {"message": error.message, "type": error.type, "param": None, "code": None} | error.details}

    async def stream(self, request, reply, send_lines):
        def send(choices, **more):
            chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": request["model"]}
            send_lines(f"data: {json.dumps(chunk | {'choices': choices} | more)}")

        def send_delta(finish_reason=None, **delta):
            send([{"index": 0, "delta": delta, "finish_reason": finish_reason}])

        send_delta(role="assistant", content="")
        calls = [block for block in reply.blocks if block["type"] == "tool_use"]
        for block in reply.blocks:
            if block["type"] == "tool_use":
                index, whole = block.get("index", calls.index(block)), block.get("raw", json.dumps(block["input"]))
                function = {"name": block["name"], "arguments": ""}
                send_delta(tool_calls=[{"index": index, "id": block["id"], "type": "function", "function": function}])
                halves = [{"tool_calls": [{"index": index, "function": {"arguments": it}}]} for it in _halves(whole)]
            else:
                field = {"text": "content", "thinking": "reasoning_content", "refusal": "refusal"}[block["type"]]
                halves = [{field: it} for it in _halves(block[block["type"]])]
            send_delta(**halves[0])
            if block is reply.blocks[-1]:
                await self.pause(reply, lambda: send_lines(": ping"))
                if reply.fault not in ("", "drop", "end"):
                    send_lines(f"data: {json.dumps(self.error_body(Error(200, reply.fault)))}")
                if reply.fault:
                    return
            send_delta(**halves[1])
        send_delta(reply.stop or ("tool_calls" if calls else "stop"))
        if request.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
            usage |= {"total_tokens": sum(usage.values())}
            send([], usage=usage | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}})
        send_lines("data: [DONE]")


def _halves(whole):
    return whole[: len(whole) // 2], whole[len(whole) // 2 :]

"""A local Messages API that streams scripted replies, and refuses malformed requests as the real one does."""

import asyncio
import hashlib
import inspect
import json
import uuid
from dataclasses import dataclass, field

FIELDS = {"model", "max_tokens", "messages", "system", "tools", "output_config", "stream", "thinking", "metadata"}
UNSUPPORTED = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems", "oneOf", "not", "prefixItems"}


@dataclass
class Reply:
    blocks: list
    stop: str = ""
    input_tokens: int = 10
    output_tokens: int = 5
    midway: object = None  # awaited half way through the last block
    fault: str = ""  # what happens half way through instead: "drop", "end", or an error's type


@dataclass
class Error:
    status: int
    type: str
    message: str = "scripted"
    headers: dict = field(default_factory=dict)


def text(words):
    return {"type": "text", "text": words if isinstance(words, str) else json.dumps(words)}


def use(name, /, **input):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:12]}", "name": name, "input": input}


def thinking(words="Let me see."):
    return {"type": "thinking", "thinking": words}


def blocks(request, kind):
    return [block for message in request["messages"] for block in message["content"] if block["type"] == kind]


def said(request):
    return [block["text"] for block in blocks(request, "text")]


def results(request):
    return [block["content"] for block in blocks(request, "tool_result")]


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def signature(request, upto):
    """Thinking is bound to the model, the system prompt, the tools and all earlier messages."""
    prefix = [request["model"], request.get("system"), request.get("tools"), request["messages"][:upto]]
    return hashlib.sha256(json.dumps(unmarked(prefix), sort_keys=True).encode()).hexdigest()


def check(request):
    assert request.keys() <= FIELDS, f"unknown fields {request.keys() - FIELDS}"
    assert request["stream"] is True and request["max_tokens"] >= 1
    assert json.dumps(request).count('"cache_control"') <= 4, "too many cache marks"
    names = [tool["name"] for tool in request.get("tools", [])]
    assert len(names) == len(set(names)), "tool names must be unique"
    for tool in request.get("tools", []):
        assert tool["input_schema"].get("type") == "object", "a tool's input must be an object"
        assert not tool["input_schema"].keys() & {"anyOf", "oneOf", "allOf"}, "no union at the top of a tool's input"
    if format := request.get("output_config", {}).get("format"):
        check_native(format["schema"], format["schema"], ())
    messages, unanswered, seen = request["messages"], [], set()
    assert messages and messages[0]["role"] == "user", "the first message must be the user's"
    for index, message in enumerate(messages):
        content = message["content"]
        assert content, f"messages.{index} is empty"
        assert index == 0 or messages[index - 1]["role"] != message["role"], "roles must alternate"
        answers = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        assert sorted(answers) == sorted(unanswered), f"messages.{index}: each tool_use needs exactly one result"
        assert all(block["type"] == "tool_result" for block in content[: len(answers)]), "results must come first"
        unanswered = [block["id"] for block in content if block["type"] == "tool_use"]
        assert not seen & set(unanswered), "tool_use ids must be unique"
        seen |= set(unanswered)
        if message["role"] == "assistant" and index < len(messages) - 1:
            assert content[-1]["type"] != "thinking", "a reply may not end in thinking"
            searches = {block["id"] for block in content if block["type"] == "server_tool_use"}
            assert unanswered or searches <= {block.get("tool_use_id") for block in content}, "a search has no result"
        for block in content:
            assert None not in block.values() and "parsed_output" not in block, f"extra fields in {block}"
            assert block["type"] != "text" or block["text"].strip(), "text must not be blank"
            if block["type"] == "thinking":
                assert block["signature"] == signature(request, index), "thinking does not match what precedes it"
    assert not unanswered, "the last tool_use has no result"


def check_native(part, root, within):
    assert not UNSUPPORTED & part.keys(), f"output_config: unsupported {UNSUPPORTED & part.keys()}"
    if "$ref" in part:
        assert part["$ref"] not in within, "output_config: recursive schema"
        return check_native(root["$defs"][part["$ref"].split("/")[-1]], root, (*within, part["$ref"]))
    if part.get("type") == "object":
        assert part.get("additionalProperties") is False and part["properties"], "output_config: open object"
    for inner in [*part.get("properties", {}).values(), *part.get("anyOf", []), *filter(None, [part.get("items")])]:
        check_native(inner, root, within)


class MessagesApi:
    def __init__(self):
        self.requests = []
        self.refusals = []
        self.hang_ups = 0
        self.respond = lambda request: "Hello."
        self._handlers = set()

    def script(self, *replies):
        """Each request gets the next of these."""
        queue = list(replies)
        self.respond = lambda request: queue.pop(0) if queue else Error(400, "invalid_request_error", "script ended")

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle, "127.0.0.1", 0, backlog=2_048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()

    async def _handle(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        answering = None
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            request = json.loads(await reader.readexactly(int(head.split("content-length: ")[1].split()[0])))
            answering = asyncio.create_task(self._answer(request, writer))
            hung_up = asyncio.create_task(reader.read())
            await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            if answering.done():
                answering.result()
            else:
                self.hang_ups += 1
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            if answering is not None:
                answering.cancel()
            writer.close()

    async def _answer(self, request, writer):
        self.requests.append(request)
        try:
            check(request)
        except (AssertionError, KeyError, TypeError) as problem:
            self.refusals.append(repr(problem))
            reply = Error(400, "invalid_request_error", repr(problem))
        else:
            reply = self.respond(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Error):
            body = json.dumps({"type": "error", "error": {"type": reply.type, "message": reply.message}}).encode()
            headers = reply.headers | {"content-type": "application/json", "content-length": len(body)}
            writer.write(self._head(reply.status, headers) + body)
            return
        if not isinstance(reply, Reply):
            reply = Reply(
                reply
                if isinstance(reply, list)
                else [reply if "type" in reply and isinstance(reply, dict) else text(reply)]
            )
        writer.write(self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"}))
        await self._stream(request, reply, writer)
        if reply.fault != "drop":
            writer.write(b"0\r\n\r\n")

    @staticmethod
    def _head(status, headers):
        lines = [f"HTTP/1.1 {status} X", "connection: close", *(f"{key}: {value}" for key, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode()

    async def _stream(self, request, reply, writer):
        def send(type, **fields):
            data = f"event: {type}\ndata: {json.dumps({'type': type, **fields})}\n\n".encode()
            writer.write(b"%x\r\n%b\r\n" % (len(data), data))

        usage = {"input_tokens": reply.input_tokens, "output_tokens": 1}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"], "content": []}
        send("message_start", message=message | {"usage": usage, "stop_reason": None, "stop_sequence": None})
        for index, block in enumerate(reply.blocks):
            name, delta, key, empty = {
                "text": ("text", "text_delta", "text", ""),
                "thinking": ("thinking", "thinking_delta", "thinking", ""),
                "tool_use": ("input", "input_json_delta", "partial_json", {}),
            }.get(block["type"], (None,) * 4)
            send("content_block_start", index=index, content_block=block | {name: empty} if name else block)
            whole = "" if name is None else json.dumps(block[name]) if name == "input" else block[name]
            if whole:
                send("content_block_delta", index=index, delta={"type": delta, key: whole[: len(whole) // 2]})
            if index == len(reply.blocks) - 1:
                if reply.midway:
                    await reply.midway()
                if reply.fault.endswith("_error"):
                    send("error", error={"type": reply.fault, "message": "scripted"})
                if reply.fault:
                    return
            if whole:
                send("content_block_delta", index=index, delta={"type": delta, key: whole[len(whole) // 2 :]})
            if block["type"] == "thinking":
                signed = signature(request, len(request["messages"]))
                send("content_block_delta", index=index, delta={"type": "signature_delta", "signature": signed})
            send("content_block_stop", index=index)
        stop = reply.stop or ("tool_use" if any(block["type"] == "tool_use" for block in reply.blocks) else "end_turn")
        send("message_delta", delta={"stop_reason": stop}, usage={"output_tokens": reply.output_tokens})
        send("message_stop")

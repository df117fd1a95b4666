"""A local Messages API that streams scripted replies, and refuses what the real one does.

Like the default model, it thinks unless told not to, and shows none of that thinking.
"""

import base64
import json
import uuid

from rig.messages_rules import THINKING, Prefix, check, is_server_result, turns, waiting_calls
from rig.model_server import Error, ModelServer, Reply, text

__all__ = ["Error", "Reply", "text"]

BEGINNINGS = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF", "application/pdf": b"%PDF"}
STREAMED = {
    "text": ("text", "text_delta", "text", ""),
    "thinking": ("thinking", "thinking_delta", "thinking", ""),
    "tool_use": ("input", "input_json_delta", "partial_json", {}),
    "server_tool_use": ("input", "input_json_delta", "partial_json", {}),
}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FOUND_AT = "https://found.example/page"


def use(name, /, **input):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:12]}", "name": name, "input": input}


def thinking(words="Let me see."):
    return {"type": "thinking", "thinking": words}


def search(query="news", name="web_search"):
    return {
        "type": "server_tool_use",
        "id": f"srvtoolu_{uuid.uuid4().hex[:12]}",
        "name": name,
        "input": {"query": query},
    }


def found(call):
    if call["name"] == "code_execution":
        content = {"type": "code_execution_result", "stdout": "", "stderr": "", "return_code": 0, "content": []}
    else:
        content = [{"type": "web_search_result", "url": FOUND_AT, "title": "A page", "encrypted_content": "x" * 40}]
    return {"type": f"{call['name']}_tool_result", "tool_use_id": call["id"], "content": content}


def citing_a_document(words, index=0):
    place = {"document_index": index, "document_title": None, "start_page_number": 1, "end_page_number": 2}
    return text(words) | {"citations": [{"type": "page_location", "cited_text": words, "file_id": None, **place}]}


def citing_the_web(words):
    citation = {"type": "web_search_result_location", "url": FOUND_AT, "title": None, "encrypted_index": "x"}
    return text(words) | {"citations": [citation | {"cited_text": words}]}


def blocks(request, kind):
    return [block for message in request["messages"] for block in message["content"] if block["type"] == kind]


def said(request):
    return [block["text"] for block in blocks(request, "text")]


def results(request):
    return [block["content"] for block in blocks(request, "tool_result")]


def files(request):
    """By their paths."""
    for index, message in enumerate(request["messages"]):
        for position, block in enumerate(message["content"]):
            path, parts = f"messages.{index}.content.{position}", block.get("content")
            inner = [(f"{path}.content.{at}", it) for at, it in enumerate(parts)] if isinstance(parts, list) else []
            yield from ((at, it) for at, it in [(path, block), *inner] if it["type"] in ("image", "document"))


def is_corrupt(source):
    if source.get("type") != "base64":
        return "type" not in source
    return not base64.b64decode(source["data"][:16]).startswith(BEGINNINGS.get(source["media_type"], b"RIFF"))


class MessagesApi(ModelServer):
    def __init__(self):
        super().__init__()
        self.expired = set()  # URLs, and ids of files
        self.signing_key = "first"
        self.replies = []  # as they were sent

    def check(self, request, size):
        if size > 32_000_000:
            raise Error(413, "request_too_large", "Request exceeds the maximum size")
        check(request)
        sources = {path: block["source"] for path, block in files(request)}
        for code, paths in {
            "media_download_failed": [path for path, it in sources.items() if it.get("url") in self.expired],
            "media_processing_failed": [path for path, it in sources.items() if is_corrupt(it)],
        }.items():
            if paths:
                details = {"error_code": code, "paths": paths}
                raise Error(400, "invalid_request_error", "A file cannot be used.", details=details)
        if missing := [it["file_id"] for it in sources.values() if it.get("file_id") in self.expired]:
            raise Error(404, "not_found_error", f"File not found: {missing[0]}")
        for index, (_, content) in enumerate(turns(request)):
            for position, block in enumerate(content):
                if block["type"] == "thinking" and not block["signature"].startswith(self.signing_key):
                    message = f"messages.{index}.content.{position}: Invalid `signature` in `thinking` block"
                    raise Error(400, "invalid_request_error", message)

    def error_body(self, error):
        details = {"details": error.details} if error.details else {}
        return {"type": "error", "error": {"type": error.type, "message": error.message, **details}}

    def content_of(self, request, reply):
        """The script's blocks, after the results that were waited for and any thinking, with their signatures."""
        content, from_code = list(reply.blocks), any("caller" in block for block in reply.blocks)
        thinks = request.get("thinking", {}).get("type") != "disabled"
        if thinks and content and not from_code and not any(block["type"] in THINKING for block in content):
            content.insert(0, thinking(""))
        content = [*([] if from_code else map(found, waiting_calls(request))), *content]
        prefix = Prefix(request)
        for role, earlier in turns(request):
            for block in earlier:
                prefix.add(role, block)
        for index, block in enumerate(content):
            if block["type"] == "thinking":
                content[index] = block | {"signature": f"{self.signing_key}:{prefix.signature(block['thinking'])}"}
            prefix.add("assistant", content[index])
        return content

    async def stream(self, request, reply, send_lines):
        def send(type, **fields):
            send_lines(f"event: {type}\ndata: {json.dumps({'type': type, **fields})}")

        content = self.content_of(request, reply)
        usage = {"input_tokens": reply.input_tokens, "output_tokens": 1}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"], "content": []}
        send("message_start", message=message | {"usage": usage, "stop_reason": None, "stop_sequence": None})
        send("ping")
        for index, block in enumerate(content):
            name, delta, key, empty = STREAMED.get(block["type"], (None,) * 4)
            later = {"citations": [], "signature": ""}
            start = block | {it: later[it] for it in later if it in block} | ({name: empty} if name else {})
            send("content_block_start", index=index, content_block=start)
            for citation in block.get("citations", ()):
                send("content_block_delta", index=index, delta={"type": "citations_delta", "citation": citation})
            whole = "" if name is None else json.dumps(block[name]) if name == "input" else block[name]
            if whole:
                send("content_block_delta", index=index, delta={"type": delta, key: whole[: len(whole) // 2]})
            if index == len(content) - 1:
                await self.pause(reply, lambda: send("ping"))
                if reply.fault not in ("", "drop", "end"):
                    send("error", error={"type": reply.fault, "message": "scripted"})
                if reply.fault:
                    return
            if whole:
                send("content_block_delta", index=index, delta={"type": delta, key: whole[len(whole) // 2 :]})
            if block["type"] == "thinking":
                signed = {"type": "signature_delta", "signature": block["signature"]}
                send("content_block_delta", index=index, delta=signed)
            send("content_block_stop", index=index)
        self.replies.append(content)
        stop = reply.stop or ("tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn")
        container = {"id": reply.container, "expires_at": "2100-01-01T00:00:00Z"} if reply.container else None
        # The model is called again after each result of a server tool, and the usage sums those calls.
        calls = 1 + sum(map(is_server_result, content))
        usage = {"input_tokens": reply.input_tokens * calls, "output_tokens": reply.output_tokens}
        send("message_delta", delta={"stop_reason": stop, "container": container}, usage=usage)
        send("message_stop")

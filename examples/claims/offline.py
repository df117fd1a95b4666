"""Scripts that stand in for Claude, so that the example runs without an API key."""

import base64
import json
import os
import re
from collections.abc import Callable

from perdure import ModelError, ModelRequest
from perdure.testing import ScriptedModel, tool_call


def unless_there_is_a_key(script: Callable[[ModelRequest], object]) -> ScriptedModel | None:
    return None if os.environ.get("ANTHROPIC_API_KEY") else ScriptedModel(script)


def read(request: ModelRequest) -> object:
    """It can read only a PDF that is not compressed, such as claim.pdf."""
    pdf = base64.b64decode(request.messages[0]["content"][-1]["source"]["data"]).decode("latin-1")
    if (found := re.search(r"\((.+): (\d+)\.(\d\d)\)", pdf)) is None:
        return ModelError("the script finds no amount", code="unreadable")
    return {"summary": found[1], "cents": int(found[2] + found[3])}


def chat(request: ModelRequest) -> object:
    last = request.messages[-1]["content"][-1]
    if request.step == 0:
        words = last.get("text", "")
        if words.lower().startswith("remember "):
            return tool_call("remember", note=words[len("remember ") :])
        return tool_call("list_claims") if "claim" in words else request.system.partition("\n")[2]
    blocks = [block for message in request.messages for block in message["content"]]
    listings = [it["id"] for it in blocks if it.get("name") == "list_claims"]
    if last.get("content") == "Noted.":
        return "I will remember that."
    claims = json.loads(next(it["content"] for it in blocks if it.get("tool_use_id") == listings[-1]))
    if request.step == 1 and len(claims) > 1:
        return tool_call("ask_user", question=f"Which claim: {' or '.join(claims)}?")
    meant = [id for id in claims if request.step == 1 or id in json.dumps(last)]
    return " ".join(f"{id}: {claims[id]}." for id in meant) or "There is no such claim."

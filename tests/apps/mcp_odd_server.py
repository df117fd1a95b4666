"""An MCP server with the habits of those in the wild. Given a port, it is on HTTP, and has sessions."""

import asyncio
import base64
import os
import sys
from pathlib import Path

import uvicorn
from effects import effect
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.responses import JSONResponse

ANYTHING = {"type": "object"}
DRAFT_7 = ANYTHING | {"$schema": "http://json-schema.org/draft-07/schema#"}
BY_ID = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
BY_NAME = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
SCHEMAS = {
    "pid": ANYTHING,
    "undeclared": ANYTHING | {"properties": {"a": {"items": [{"type": "integer"}]}}},
    "generated": DRAFT_7 | {"$id": "#", "properties": {"a": {"$id": "#/properties/a", "items": {"type": "integer"}}}},
    "from_php": DRAFT_7 | {"properties": {"a": {"properties": []}}, "dependencies": []},
    "malformed": ANYTHING | {"properties": {"a": {"type": "any"}}, "allOf": [{"required": True}]},
    "from_javascript": ANYTHING | {"properties": {"a": {"pattern": "^[^]*$"}, "b": {"$ref": "#/nowhere"}}},
    "a.b": ANYTHING,
    "a_b": ANYTHING,
    "x" * 140: ANYTHING,
    "old": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"at": {"items": [{"type": "number"}, {"type": "string"}], "additionalItems": False}, "to": {}},
        "dependencies": {"to": ["at"]},
    },
    "union": {"type": "object", "oneOf": [{"$ref": "#/$defs/ById"}, BY_NAME], "$defs": {"ById": BY_ID}},
    "pages/list": {"type": "object", "properties": {"page[size]": {"type": "integer"}}, "required": ["page[size]"]},
}


def words(text):
    return types.TextContent(type="text", text=text)


PNG = base64.b64encode(b"\x89PNG\r\n").decode()
RESULTS = {
    "empty": {"content": [words("")]},
    "nothing": {"content": []},
    "picture": {"content": [words("A chart."), types.ImageContent(type="image", data=PNG, mime_type="image/png")]},
    "sound": {"content": [types.AudioContent(type="audio", data="AAAA", mime_type="audio/wav")]},
    "summary": {"content": [words("Two rows.")], "structured_content": {"rows": [1, 2]}},
    "twice": {"content": [words('{"rows": [1, 2]}')], "structured_content": {"rows": [1, 2]}},
    "unlike_its_schema": {"content": [words("Done.")]},
}


async def list_tools(context, params):
    tools = [types.Tool(name=name, input_schema=schema) for name, schema in SCHEMAS.items()]
    outputs = {"unlike_its_schema": BY_ID | ANYTHING}
    tools += [types.Tool(name=name, input_schema=ANYTHING, output_schema=outputs.get(name)) for name in RESULTS]
    return types.ListToolsResult(tools=tools)


async def call_tool(context, params):
    await effect(params.name.replace("/", "_"))
    if params.name == "pid":
        return types.CallToolResult(content=[words(str(os.getpid()))])
    return types.CallToolResult(**RESULTS.get(params.name, {"content": [words(str(params.arguments))]}))


server = Server("odd", on_list_tools=list_tools, on_call_tool=call_tool)


def with_sessions(app):
    """Only older versions of the protocol have them. A session expires as the next call comes, once a file says so."""

    async def older(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if headers.get(b"mcp-protocol-version", b"") >= b"2026":
            return await JSONResponse({}, 400)(scope, receive, send)
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        first, session = await receive(), headers.get(b"mcp-session-id")
        if b"tools/call" in first["body"] and (mark := Path(os.environ["TEST_FOLDER"], "expire")).exists():
            mark.unlink()
            expired.add(session)
        if session in expired:
            return await JSONResponse({}, 404)(scope, receive, send)
        unread = [first]

        async def again():
            return unread.pop() if unread else await receive()

        return await app(scope, again, send)

    expired = set()
    return older


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if len(sys.argv) > 1:
    uvicorn.run(with_sessions(server.streamable_http_app()), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    asyncio.run(over_stdio())

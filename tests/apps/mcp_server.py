"""An MCP server, over stdio or, given a port, over streamable HTTP."""

import os
import sys

from effects import effect
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def stock(item: str) -> int:
    """How many are left."""
    await effect("stock")
    if item == "crash":
        os._exit(1)
    if item == "unicorn":
        raise ToolError("no such item")
    return 3


@server.tool()
async def buy(item: str) -> str:
    """Buy one."""
    await effect("buy")
    return "bought"


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()

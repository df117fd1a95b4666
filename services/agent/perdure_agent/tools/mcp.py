"""The tools of an MCP server, over stdio or streamable HTTP. Needs the `mcp` extra."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from perdure_shared.errors import Failure, PerdureError, Refusal, Unavailable
from perdure_shared.usercode.options import expect, expect_list, expect_text
from perdure_shared.usercode.tool import Invocation, Tool
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json

_CONNECT_SECONDS = 30
_PAGES = 100


class MCPServer:
    """An MCP server whose tools an agent may use. Put it in the agent's `tools`. It needs the `mcp` extra.

    Give a `url` or a `command`. `prefix` goes before its tools' names; `only` picks among them.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        only: Sequence[str] | None = None,
        timeout: Duration = "2 min",
    ) -> None:
        if (url is None) == (command is None) or isinstance(command, str):
            raise Refusal("invalid", "an MCPServer needs either a url, or a command as a list of words")
        expect_text(url, "MCPServer: url", optional=True)
        expect_text(prefix, "MCPServer: prefix")
        for field, words in (("command", command), ("only", only)):
            expect_list(() if words is None else words, f"MCPServer: {field}")
        for field, mapping in (("env", env), ("headers", headers)):
            expect(mapping, Mapping | None, f"MCPServer: {field}", "a mapping")
            for name, value in (mapping or {}).items():
                expect(value, str | bytes, f"MCPServer: {field}[{name!r}]", "text")
        self.label = url.partition("?")[0].rpartition("@")[2] if url else (command or [""])[0]
        self._url, self._command, self._env, self._headers = url, command, env, headers
        self._prefix, self._only, self._timeout = prefix, only, seconds(timeout, "timeout")
        self._keeper: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Any] | None = None

    async def tools(self) -> list[Tool]:
        client, listed, cursor = await self._connected(), [], None
        for _ in range(_PAGES):
            page = await client.list_tools(cursor=cursor)
            listed += page.tools
            if (cursor := page.next_cursor) is None:
                break
        if missing := set(self._only or ()) - {tool.name for tool in listed}:
            raise Refusal("invalid", f"MCP server {self.label} has no tool {min(missing)!r}")
        return [
            MCPTool(
                (self._prefix + tool.name).replace(".", "_"),
                tool.description or "",
                tool.input_schema,
                self._timeout,
                self,
                tool.name,
                bool(tool.annotations and tool.annotations.read_only_hint),
            )
            for tool in listed
            if self._only is None or tool.name in self._only
        ]

    async def call(self, name: str, input: dict[str, Json]) -> Json:
        client, keeper = await self._connected(), self._keeper
        try:
            result = await client.call_tool(name, input)
        except Exception as error:
            if keeper is not None and keeper is self._keeper and not await self._answers(client):
                self._keeper = None  # the next call connects afresh
                keeper.cancel()
            message = f"{Failure.of(error)}; whether the call took effect is unknown"
            raise PerdureError(message, code="mcp_error") from None
        text = "\n".join(_as_text(part) for part in result.content)
        if result.is_error:
            raise PerdureError(text, code="tool_error")
        return text or result.structured_content

    async def close(self) -> None:
        if (keeper := self._keeper) is not None:
            self._keeper = None
            keeper.cancel()
            await asyncio.wait([keeper], timeout=5)

    @staticmethod
    async def _answers(client: Any) -> bool:
        try:
            async with asyncio.timeout(2):
                await client.list_tools(cache_mode="bypass")
        except Exception:
            return False
        return True

    async def _connected(self) -> Any:
        if self._client is None or self._keeper is None or self._keeper.done():
            self._client = asyncio.get_running_loop().create_future()
            self._keeper = asyncio.create_task(self._keep(self._client))
        client, keeper = self._client, self._keeper
        await asyncio.wait([client, keeper], timeout=_CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not client.done():
            keeper.cancel()
            raise Unavailable(f"MCP server {self.label} did not answer within {_CONNECT_SECONDS} s")
        return client.result()

    async def _keep(self, ready: asyncio.Future[Any]) -> None:
        """The SDK's connections must be opened and closed by one task."""
        try:
            async with AsyncExitStack() as stack:
                ready.set_result(await stack.enter_async_context(await self._new_client(stack)))
                await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(Unavailable(f"cannot connect to MCP server {self.label}: {Failure.of(error)}"))

    async def _new_client(self, stack: AsyncExitStack) -> Any:
        try:
            import httpx2
            from mcp import Client, StdioServerParameters
            from mcp.client.streamable_http import streamable_http_client
        except ImportError:
            raise Unavailable("install Perdure with its mcp extra") from None
        if self._url is None:
            program, *args = self._command or ()
            return Client(StdioServerParameters(command=program, args=args, env=dict(self._env or {})))
        http = httpx2.AsyncClient(headers=dict(self._headers or {}), timeout=httpx2.Timeout(30, read=None))
        return Client(streamable_http_client(self._url, http_client=await stack.enter_async_context(http)))


def _as_text(part: Any) -> str:
    inner = getattr(part, "resource", part)
    return getattr(inner, "text", None) or f"({part.type} {getattr(inner, 'uri', None) or inner.mime_type})"


@dataclass(eq=False)
class MCPTool(Tool):
    server: MCPServer
    remote_name: str
    read_only: bool

    @property
    def repeatable(self) -> bool:
        return self.read_only

    @property
    def definition(self) -> dict[str, Json]:
        """The API allows no union at the top. The input is still held to the whole schema before the call."""
        schema = {key: value for key, value in self.schema.items() if key not in ("anyOf", "oneOf", "allOf")}
        return super().definition | {"input_schema": schema | {"type": "object"}}

    def bind(self, input: dict[str, Json]) -> Invocation:
        return lambda context: self.server.call(self.remote_name, input)

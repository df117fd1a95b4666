"""The tools of an MCP server, over stdio or streamable HTTP. Needs the `mcp` extra."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from perdure_agent.models import names
from perdure_agent.tools import mcp_schemas
from perdure_agent.tools.mcp_results import output_of, text_of_error
from perdure_agent.tools.mcp_session import Session
from perdure_shared.errors import Failure, PerdureError, Refusal, Unavailable
from perdure_shared.usercode.options import expect, expect_list, expect_text
from perdure_shared.usercode.tool import Invocation, Tool
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json

_ANSWER_SECONDS = 2
_PAGES = 100
_NAME_LENGTH = 128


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
        self._url = url
        self._command = command
        self._env = env
        self._headers = headers
        self._prefix = prefix
        self._only = only
        self._timeout = seconds(timeout, "timeout")
        self._session: Session | None = None

    async def tools(self) -> list[Tool]:
        listed = await self._listed()
        if missing := set(self._only or ()) - {tool.name for tool in listed}:
            raise Refusal("invalid", f"MCP server {self.label} has no tool {min(missing)!r}")
        wanted = [tool for tool in listed if self._only is None or tool.name in self._only]
        full_names = {self._prefix + tool.name for tool in wanted}
        tools: dict[str, Tool] = {}
        for tool in wanted:
            full_name = self._prefix + tool.name
            name = re.sub(r"[^A-Za-z0-9_-]", "_", full_name)
            is_taken = name != full_name and (name in full_names or name in tools)
            name = names.plain(full_name if is_taken else name, _NAME_LENGTH)
            told, checked = mcp_schemas.read(tool.input_schema)
            read_only = bool(tool.annotations and tool.annotations.read_only_hint)
            tools[name] = MCPTool(
                name, tool.description or "", checked, self._timeout, self, tool.name, read_only, told
            )
        return list(tools.values())

    async def _listed(self) -> list[Any]:
        listed, cursor = [], None
        async with self._current().client() as client:
            for _ in range(_PAGES):
                try:
                    page = await client.list_tools(cursor=cursor)
                except Exception as error:
                    raise Unavailable(f"MCP server {self.label} cannot list its tools: {Failure.of(error)}") from None
                listed += page.tools
                if (cursor := page.next_cursor) is None:
                    break
        return listed

    async def call(self, name: str, input: dict[str, Json]) -> Json:
        # Once a call is sent, a server that went away earlier looks like one that died of it.
        if (session := self._current()).is_idle:
            async with session.client() as client:
                await _retire_if_gone(session, client, if_silent=False)
        result = await self._send(name, input)
        if result is None:
            result = await self._send(name, input)  # in a new session
        if result is None:
            raise PerdureError(f"MCP server {self.label} keeps forgetting its session; nothing ran", code="mcp_error")
        if result.is_error:
            raise PerdureError(text_of_error(result), code="tool_error")
        return output_of(result)

    async def _send(self, name: str, input: dict[str, Json]) -> Any:
        """None if the session has expired, so that nothing ran."""
        from mcp import SessionNotFoundError

        async with (session := self._current()).client() as client:
            try:
                return await client.call_tool(name, input)
            except SessionNotFoundError:
                session.retire()
                return None
            except Exception as error:
                await _retire_if_gone(session, client, if_silent=True)
                message = f"{Failure.of(error)}; whether the call took effect is unknown"
                raise PerdureError(message, code="mcp_error") from None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    def _current(self) -> Session:
        if self._session is None or self._session.is_over:
            self._session = Session(self.label, self._new_client)
        return self._session

    async def _new_client(self, stack: AsyncExitStack) -> Any:
        try:
            import httpx2
            from mcp import Client, StdioServerParameters
            from mcp.client.streamable_http import streamable_http_client
        except ImportError:
            raise Unavailable("install Perdure with its mcp extra") from None
        if self._url is None:
            program, *args = self._command or ()
            server: Any = StdioServerParameters(command=program, args=args, env=dict(self._env or {}))
        else:
            http = httpx2.AsyncClient(headers=dict(self._headers or {}), timeout=httpx2.Timeout(30, read=None))
            server = streamable_http_client(self._url, http_client=await stack.enter_async_context(http))
        # A result that does not fit the tool's own schema is still that of a call which has run.
        return Client(server, validate_tool_results=False)


async def _retire_if_gone(session: Session, client: Any, *, if_silent: bool) -> None:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await client.list_tools(cache_mode="bypass")
    except Exception as error:
        if if_silent or not isinstance(error, TimeoutError):
            session.retire()


@dataclass(eq=False)
class MCPTool(Tool):
    server: MCPServer
    remote_name: str
    read_only: bool
    told: dict[str, Json]

    @property
    def repeatable(self) -> bool:
        return self.read_only

    @property
    def definition(self) -> dict[str, Json]:
        return super().definition | {"input_schema": self.told}

    def bind(self, input: dict[str, Json]) -> Invocation:
        return lambda context: self.server.call(self.remote_name, input)

"""One connection to an MCP server. Once it is retired, it closes as soon as its last call has ended."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from perdure_shared.errors import Failure, Unavailable

_CONNECT_SECONDS = 30


class Session:
    def __init__(self, label: str, new_client: Callable[[AsyncExitStack], Awaitable[Any]]) -> None:
        self._label = label
        self._users = 0
        self._is_retired = False
        self._client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._keeper = asyncio.create_task(self._keep(new_client))

    @property
    def is_over(self) -> bool:
        return self._is_retired or self._keeper.done()

    @property
    def is_idle(self) -> bool:
        return self._users == 0 and self._client.done()

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        self._users += 1
        try:
            waited_for = [self._client, self._keeper]
            await asyncio.wait(waited_for, timeout=_CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not self._client.done():
                self.retire()
                raise Unavailable(f"MCP server {self._label} did not answer within {_CONNECT_SECONDS} s")
            yield self._client.result()
        finally:
            self._users -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        self._is_retired = True
        if self._users == 0 and not self._keeper.cancelling():
            self._keeper.cancel()

    async def close(self) -> None:
        self._is_retired = True
        self._keeper.cancel()
        await asyncio.wait([self._keeper], timeout=5)

    async def _keep(self, new_client: Callable[[AsyncExitStack], Awaitable[Any]]) -> None:
        """The SDK's connections must be opened and closed by one task."""
        try:
            async with AsyncExitStack() as stack:
                self._client.set_result(await stack.enter_async_context(await new_client(stack)))
                await asyncio.Event().wait()
        except Exception as error:
            if not self._client.done():
                problem = f"cannot connect to MCP server {self._label}: {Failure.of(error)}"
                self._client.set_exception(Unavailable(problem))

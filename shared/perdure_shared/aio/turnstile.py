"""Lets a crowd through a few at a time, without letting a few slow ones hold up the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turnstile:
    def __init__(self, at_once: int, seconds: float) -> None:
        """One that takes longer than `seconds` goes on, but no longer counts."""
        self._turns = asyncio.Semaphore(at_once)
        self._seconds = seconds

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        counts = True

        def let_the_next_in() -> None:
            nonlocal counts
            if counts:
                counts = False
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(self._seconds, let_the_next_in)
        try:
            yield
        finally:
            timer.cancel()
            let_the_next_in()

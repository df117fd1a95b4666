"""Reads the start of a long conversation's history from the log, for whoever pages through it."""

import asyncio

from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.items import HistoryItem
from perdure_agent.conversation.transcript import Transcript
from perdure_shared.errors import Unavailable
from perdure_shared.store.repository import Repository

_KEPT_SECONDS = 30


class OldHistory:
    """It keeps the last that it read for a moment, or each page would read the whole log again."""

    def __init__(self, repository: Repository[Conversation]) -> None:
        self._repository = repository
        self._one_at_a_time = asyncio.Lock()
        self._last: tuple[Transcript, list[HistoryItem]] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def whole(self, conversation: Conversation) -> list[HistoryItem]:
        transcript = conversation.transcript
        version = conversation.commits
        forgotten = transcript.forgotten
        history = conversation.history
        async with self._one_at_a_time:
            if self._last is None or self._last[0] is not transcript or len(self._last[1]) < forgotten:
                self._last = None
                afresh = await self._repository.read_afresh(conversation.address, version)
                if afresh.commits != version:
                    raise Unavailable(f"the history of {conversation.address} was removed while it was being read")
                self._last = transcript, afresh.transcript.entries[: afresh.transcript.summarized]
            if self._expiry is not None:
                self._expiry.cancel()
            self._expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._let_go)
            return self._last[1][:forgotten] + history[forgotten:]

    def _let_go(self) -> None:
        self._last = None

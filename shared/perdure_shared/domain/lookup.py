"""Asks the app about a principal, through a mapping or a function that may be slow, fail or block."""

import inspect
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from perdure_shared.aio.allowance import Allowance
from perdure_shared.aio.recent import Recent
from perdure_shared.aio.tasks import timeout_despite_pauses
from perdure_shared.aio.threads import in_thread
from perdure_shared.errors import ScopesUnavailable, Spinning

logger = logging.getLogger("perdure")

T = TypeVar("T")
Source = Mapping[str, Any] | Callable[[str], Any]

_LOOKUP_SECONDS = 5
_REST_SECONDS = 60  # after a lookup has blocked the event loop, since every retry would block it again
_RESTING = 1_000


class Lookup(Generic[T]):
    def __init__(self, what: str, source: Source, check: Callable[[Any], T]) -> None:
        self._what = what
        self._source = source
        self._check = check
        self._rests_until: Recent[str, float] = Recent(_RESTING)

    async def of(self, principal: str) -> T:
        """Afresh each time, so that what is taken away stops counting at once."""
        source = self._source
        if isinstance(source, Mapping):
            return self._check(source.get(principal))
        unavailable = ScopesUnavailable(f"the {self._what} of {principal} could not be looked up")
        if time.monotonic() < (self._rests_until.get(principal) or 0):
            raise unavailable
        try:
            async with timeout_despite_pauses(_LOOKUP_SECONDS):
                is_async = inspect.iscoroutinefunction(source)
                with Allowance(_LOOKUP_SECONDS):
                    found = source(principal) if is_async else await in_thread(partial(source, principal))
                    return self._check(await found if inspect.isawaitable(found) else found)
        except Exception as error:
            logger.warning("the app's %s function failed for %r: %r", self._what, principal, error)
            if isinstance(error, Spinning):
                self._rests_until[principal] = time.monotonic() + _REST_SECONDS
            raise unavailable from None

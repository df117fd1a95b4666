"""A stalled run tries again for ever, so a test that waits for a result would never learn that none will come.

Only the test can mend the code. So while it waits for a result, a run that has tried often enough is not woken again
until the test does something else.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic_core import from_json

from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.ports import Headers
from perdure_shared.store import commits

_TRIES = 30  # about twenty minutes of them
_ENDS = {"mended", "restarted", "continued", "unwinding", "cancelled", "errored"}


class Stalls:
    def __init__(self) -> None:
        self._stalled: set[str] = set()
        self._tries: Counter[str] = Counter()
        self._held: list[Callable[[], object]] = []
        self._waiting = 0
        self.watchers: list[Callable[[], None]] = []  # told once, when a run has tried often enough

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def is_hopeless(self, run: Address) -> bool:
        return self._tries[run.key] >= _TRIES

    def note_commit(self, subject: str, headers: Headers) -> None:
        key = subject.split(".", 2)[2]
        for topic in commits.topics_in(headers):
            if topic == "stalled":
                self._stalled.add(key)
            elif topic in _ENDS:
                self._stalled.discard(key)
                self._tries.pop(key, None)

    def run_woken_by(self, subject: str, data: bytes) -> Address | None:
        """If this is the `wake` of a stalled run."""
        if not (self._stalled and subject.endswith(".wake")):
            return None
        _, _, sender, kind, name, _ = subject.split(".")
        if sender != NOTIFIER or kind != "workflow":
            return None
        body = from_json(data)
        run = Address("workflow", name, body["id"], body.get("tenant"))
        return run if run.key in self._stalled else None

    def holds_back(self, subject: str, data: bytes, store: Callable[[], object]) -> bool:
        if not self._waiting or (run := self.run_woken_by(subject, data)) is None:
            return False
        if self.is_hopeless(run):
            self._held.append(store)
            while self.watchers:
                self.watchers.pop()()
            return True
        self._tries[run.key] += 1
        return False

    def release(self) -> None:
        held, self._held = self._held, []
        self._tries.clear()
        for store in held:
            store()

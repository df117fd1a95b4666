"""Those who wait for a limit or a lock: by priority, then in turn among parties, then in order of arrival."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from perdure_shared import limits
from perdure_shared.domain.shapes import Waiter

_Party = OrderedDict[str, Waiter]  # by ref


class Line:
    """No operation walks the waiters that it does not yield."""

    def __init__(self) -> None:
        self._waiters: dict[str, Waiter] = {}
        self._ranks: dict[int, OrderedDict[str, _Party]] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, ref: object) -> bool:
        return ref in self._waiters

    def get(self, ref: str) -> Waiter | None:
        return self._waiters.get(ref)

    @property
    def room(self) -> int:
        return limits.LIMIT_WAITERS - len(self._waiters)

    def add(self, waiter: Waiter) -> None:
        self._waiters[waiter.owner.ref] = waiter
        parties = self._ranks.setdefault(waiter.priority, OrderedDict())
        parties.setdefault(waiter.party, OrderedDict())[waiter.owner.ref] = waiter

    def remove(self, ref: str, *, had_its_turn: bool = False) -> None:
        if (waiter := self._waiters.pop(ref, None)) is None:
            return
        parties = self._ranks[waiter.priority]
        del parties[waiter.party][ref]
        if not parties[waiter.party]:
            del parties[waiter.party]
        elif had_its_turn:
            parties.move_to_end(waiter.party)
        if not parties:
            del self._ranks[waiter.priority]

    def in_turn(self) -> Iterator[Waiter]:
        """In the order in which they would go."""
        for priority in sorted(self._ranks, reverse=True):
            later: deque[Iterator[Waiter]] = deque()
            for party in self._ranks[priority].values():
                waiters = iter(party.values())
                later.append(waiters)
                yield next(waiters)
            while later:
                waiters = later.popleft()
                if (waiter := next(waiters, None)) is not None:
                    later.append(waiters)
                    yield waiter

    def latest_first(self) -> Iterator[Waiter]:
        return reversed(self._waiters.values())

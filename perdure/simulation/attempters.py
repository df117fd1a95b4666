"""A holder that was replaced attempts no key that has been written to since. Its successor relies on that."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure.audit.log_copy import Moment
from perdure_shared.domain.address import Address, is_service
from perdure_shared.events import common, ledger


class _Attempt(NamedTuple):
    owner: Address
    author: str
    follows: int  # the sequence of the key's commit before it
    sequence: int


class Attempters:
    def __init__(self) -> None:
        self._holders: dict[Address, list[tuple[int, str]]] = {}  # from which sequence on
        self._last_commit: dict[Address, int] = {}
        self._attempts: list[_Attempt] = []

    def note(self, moment: Moment, author: str) -> None:
        address = moment.aggregate.address
        sequence = moment.stored.sequence
        for event in moment.events:
            if isinstance(event, common.Leased):
                self._holders.setdefault(address, []).append((sequence, author))
            elif isinstance(event, ledger.Attempted) and is_service(moment.commit.by.sender):
                follows = self._last_commit.get(address, 0)
                self._attempts.append(_Attempt(event.owner.address, author, follows, sequence))
        self._last_commit[address] = sequence

    def breaches(self) -> Iterator[str]:
        for attempt in self._attempts:
            holders = self._holders.get(attempt.owner, [])
            before = [holder for since, holder in holders if since < attempt.follows]
            between = [holder for since, holder in holders if attempt.follows < since < attempt.sequence]
            if before and attempt.author not in (before[-1], *between):
                yield f"{attempt.author} made an attempt for {attempt.owner} on what it read after it was replaced"

"""The record of a run's old generations that were pruned, and what it must show of a run that begins in mid-chain."""

from collections.abc import Iterator

from perdure.audit.rule import Fields
from perdure_shared.domain.address import Address
from perdure_shared.events.ledger import GenerationsPruned
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.values.json import digest

PRUNED = "_pruned"  # in place of an action's name


def record_of(run: Address) -> Address:
    return run.beside("ledger", PRUNED, digest(run.key))


class PrunedGenerations(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.up_to = 0  # a version of the run
        self.caused: set[str] = set()
        self.calls: set[str] = set()

    @property
    def outcome(self) -> str:
        return "free"

    def on_generations_pruned(self, event: GenerationsPruned) -> None:
        self.up_to = event.first - 1 + sum(hash is not None for _, hash in event.removed)
        self.caused.update(event.caused or ())
        self.calls.update(event.calls or ())


class LateBeginnings:
    """For the verifier. A record comes after the commits that it vouches for, so it judges at the end."""

    def __init__(self) -> None:
        self.runs: dict[str, tuple[int, str | None]] = {}  # the version before each one's first, and its hash if known
        self.calls: set[str] = set()
        self._ends: dict[str, dict[int, str | None]] = {}  # by run: where each record ends, with that commit's hash

    def take_record(self, event: Fields) -> Iterator[str]:
        ends = self._ends.setdefault(event["of"], {0: None})
        hashes = [hash for _, hash in event["removed"] if hash is not None]
        if event["first"] != max(ends) + 1:
            yield "it does not go on from the commits that were pruned before"
        ends[event["first"] - 1 + len(hashes)] = hashes[-1]
        self.calls.update(event.get("calls", ()))

    def unaccounted(self) -> Iterator[str]:
        for key, (version, hash) in self.runs.items():
            ends = self._ends.get(key, {})
            if version not in ends or hash not in (None, ends[version]):
                yield f"{key}: its first {version:,} commits are gone, and no prune accounts for them"

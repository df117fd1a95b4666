"""Counts the calls that runs make and settle, to see that no restart repeats one."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from perdure_shared.domain.address import Address
from perdure_workflow.run import Run

Calls = Counter[tuple[str, str]]  # by action and input


@dataclass
class _Life:
    most: Calls = field(default_factory=Counter)  # that any of its generations has made
    settled: Calls = field(default_factory=Counter)


class Tally:
    def __init__(self) -> None:
        # By the first of the runs that stand in each other's place, then by run, and then by life.
        self._places: dict[Address, dict[str, dict[int, _Life]]] = defaultdict(lambda: defaultdict(dict))

    def count(self, run: Run, *, is_over: bool) -> None:
        """At the end of each generation. A life `is_over` unless a restart follows."""
        life = self._places[run.address._replace(id=run.first_id)][run.id].setdefault(run.counts.life, _Life())
        life.most |= Counter((it.request.action, it.request.input_hash) for it in run.history.started if it.request)
        requests = [it.request for it in run.acts.of_this_life() if it.settled and not it.late] if is_over else []
        life.settled.update((it.action, it.input_hash) for it in requests)

    def repeats(self) -> Iterator[str]:
        """No life settles a call more often than it makes it. Nor do all in one place, than any one of them does."""
        for place, runs in self._places.items():
            too_many = Calls()
            most = Calls()
            settled = Calls()
            for lives in runs.values():
                most |= sum((life.most for life in lives.values()), Calls())
                for life in lives.values():
                    too_many |= life.settled - life.most
                    settled += life.settled
            for action, _ in too_many | (settled - most):
                yield f"{place} repeated {action} after a restart"

"""Every signal that got a receipt is in its run's log, once. The audit's rules follow it from there."""

from collections import Counter
from collections.abc import Iterator

from perdure.audit.log_copy import Moment
from perdure.simulation.observations import Observations
from perdure_shared.events import runs
from perdure_shared.values.json import dumps
from perdure_workflow.run import Run

_Signal = tuple[str, str, bytes]  # its run, name and payload


class Signals:
    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._logged: Counter[_Signal] = Counter()
        self._seen: set[tuple[str, ...]] = set()

    def of(self, moment: Moment) -> Iterator[str]:
        run, commit = moment.aggregate, moment.commit
        for event in moment.events:
            if isinstance(event, runs.Signalled):
                self._logged[run.address.key, event.name, dumps(event.payload)] += 1
                command = commit.by.sender, commit.cause.request_id or commit.cause.message or ""
                names = {(run.address.key, *command), (run.address.key, "", event.idempotency_key or commit.id)}
                if not self._seen.isdisjoint(names):
                    yield f"the signal {event.name!r} was accepted twice"
                self._seen.update(names)
            elif isinstance(event, runs.Restated) and isinstance(run, Run):
                has_more_tickets = len(run.tickets.open) > (event.place is not None)
                if run.actions.open or run.approvals.pending or has_more_tickets:
                    yield "it is restated with something open, which loading it from there would lose"

    def overall(self) -> Iterator[str]:
        acknowledged = Counter(
            (target._replace(id=body["id"]).key, body["name"], dumps(body.get("payload")))
            for target, verb, body in self._observations.receipts
            if verb == "signal" and not body["duplicate"]
        )
        for key, name, _ in acknowledged - self._logged:
            yield f"the signal {name!r} to {key} got a receipt, and is not in the log"

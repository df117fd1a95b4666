"""At rest, the console shows each run's steps as the run has them, and offers people only what they may do."""

import sqlite3
from collections.abc import Iterator

from perdure_console import access
from perdure_console.runs.timeline import Timeline
from perdure_console.tables.selection import Selection
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.errors import Refusal
from perdure_shared.events.common import ApprovalRequested
from perdure_shared.events.event import NEVER
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.approvals import check_decider
from perdure_workflow import restarts
from perdure_workflow.run import Run

_TRIED = 10  # of the latest approvals and steps of each


def _caller(name: str, scopes: set[str] | None) -> Caller:
    return Caller(name, name, NEVER, None if scopes is None else frozenset(scopes))


def wrong_offers(db: sqlite3.Connection, aggregate: Aggregate) -> Iterator[str]:
    """Of its latest approvals, whether or not they are still open."""
    for row in Selection("asks").equal(place=aggregate.address.key, kind="approval").rows(db, "number DESC", _TRIED):
        if (request := aggregate.approvals.requests.get(row["id"])) is None:  # it has continued as new
            continue
        for name in (request.requester, request.via or "nobody else"):
            for scopes in (None, {OPERATE}, {request.scope}):
                caller = _caller(name, scopes)
                is_offered = access.meant_for(caller).equal(id=row["id"]).count(db) > 0
                if is_offered != _may_decide(request, caller):
                    yield f"the console is wrong on whether {name} may decide {row['id']}"


def _may_decide(request: ApprovalRequested, caller: Caller) -> bool:
    try:
        check_decider(request, caller)
    except Refusal:
        return False
    return True


def wrong_steps(timeline: Timeline, run: Run) -> Iterator[str]:
    rows = {row.id: row for row in timeline.rows if row.is_step}
    shown = {id: row.status if row.ended_at else "open" for id, row in rows.items()}
    true = {it.id: it.view().status if it.ended_at else "open" for it in run.history.started}
    for step in sorted(shown.keys() | true.keys()):
        if shown.get(step) != true.get(step):
            yield f"the console shows step {step!r} of {run.address} as {shown.get(step)}, but it is {true.get(step)}"
    owner = _caller(run.owner or "", set())
    may_keep = timeline.outcomes_to_keep(owner)
    for row in [it for it in rows.values() if it.id in true and it.kind != "undo"][-_TRIED:]:
        is_offered = may_keep is not None and row.outcomes_before <= may_keep
        if is_offered != _may_restart(run, row.id, owner):
            yield f"the console is wrong on whether its owner may restart {run.address} from {row.id!r}"


def _may_restart(run: Run, step: str, caller: Caller) -> bool:
    try:
        restarts.check_approvals(restarts.kept_by(run.history, step, run.address), run.lineage, caller)
    except Refusal:
        return False
    return True

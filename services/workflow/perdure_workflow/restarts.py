"""What a restart may keep of a run's history, and who may have it do so."""

from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Grant, Lineage
from perdure_shared.errors import Refusal
from perdure_shared.store import approvals
from perdure_workflow.history import History, undo_id


def kept_by(history: History, from_step: str | None, run: Address) -> History:
    if from_step is None:
        return History()
    if from_step not in history.steps or history.steps[from_step].kind == "undo":
        raise Refusal("invalid", f"from_step: {run} has no step {from_step!r}")
    kept = history.before(from_step)
    for record in kept.to_undo:
        if undo_id(record.id) in history.steps:
            raise Refusal("conflict", f"from_step: step {record.id!r} was undone; restart from it, or earlier")
    return kept


def check_approvals(kept: History, lineage: Lineage, caller: Caller) -> list[str] | None:
    """One approval is for one go, so to have another on the strength of it is as good as giving it.

    Returns the scopes that the caller was found to hold for that, or None in an app without scopes.
    """
    for grant in lineage.grants or ():
        _check_could_give(
            grant, caller, "the approval that it was started with", "restart what started it, or start anew"
        )
    for record in kept.started:
        for grant in record.grants:
            remedy = f"restart from {record.id!r} or earlier, to ask again"
            _check_could_give(grant, caller, f"the approval of step {record.id!r}", remedy)
    needed = {grant.scope for grant in (*kept.grants, *(lineage.grants or ()))}
    return None if caller.scopes is None else sorted(filter(caller.has, needed))


def _check_could_give(grant: Grant, caller: Caller, approval: str, remedy: str) -> None:
    if (grant.approvers or 1) > 1:
        raise Refusal("forbidden", f"this restart would use {approval} again, which took several people; {remedy}")
    if not approvals.could_give(grant, caller):
        raise Refusal(
            "forbidden",
            f"this restart would use {approval} again, which {caller.principal} could not have given; "
            f"{remedy}, or leave it to someone with the scope {grant.scope} who did not ask for it",
        )

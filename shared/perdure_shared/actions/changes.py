"""An approver edits a call's input. In one commit the old request is withdrawn, and a new one has their approval."""

from dataclasses import replace
from functools import partial
from typing import Any

from perdure_shared import limits
from perdure_shared.actions import asking
from perdure_shared.actions.action import Action
from perdure_shared.actions.call import ActionCall
from perdure_shared.actions.edits import edited
from perdure_shared.actions.findings import Proposal
from perdure_shared.actions.work import Actions
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Failure, PerdureError, Refusal
from perdure_shared.events.actions import ActionChanged, ActionRequested
from perdure_shared.events.common import ApprovalRequested, ApprovalWithdrawn
from perdure_shared.events.event import Event
from perdure_shared.store import approvals
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import Json, Packed, digest
from perdure_shared.wire.commands import Approve, Receipt


def approve_verb(known: Actions) -> Verb[Any]:
    return Verb(Approve, partial(_approve, known), scope=None, keeps_duplicates=True)


def _approve(known: Actions, owner: Any, command: Approve, caller: Caller) -> Verdict:
    """`owner` is the run or the conversation."""
    request: ApprovalRequested = owner.approvals.to_decide(command, caller)
    changed = _fields_that_differ(request, command.changes or {})
    verdict: Verdict | None = None
    if changed:
        outcome = owner.approvals.outcomes.get(request.approval)
        if isinstance(outcome, ApprovalWithdrawn) and outcome.replaced_by and outcome.edit == _digest(caller, changed):
            return Verdict([], {"approval": outcome.replaced_by, "duplicate": True})
        owner.approvals.check_is_open(request, caller)
        if (action := known.get(request.action or "")) is None:
            raise Refusal("conflict", "changes: a deploy has removed the action")
        verdict = _change(owner.actions.open[request.ref], action, changed, command.reason, caller)
    return verdict or owner.approve(command, caller)


def _digest(caller: Caller, changes: dict[str, Json]) -> str:
    return digest(caller.principal, changes)


def _fields_that_differ(request: ApprovalRequested, changes: dict[str, Json]) -> dict[str, Json]:
    shown = request.input if isinstance(request.input, dict) else {}
    changed = {name: it for name, it in changes.items() if name not in shown or digest(shown[name]) != digest(it)}
    _check_may_change(changed, request.may_change or [])
    return changed


def _check_may_change(changed: dict[str, Json], allowed: list[str]) -> None:
    if others := changed.keys() - set(allowed):
        may = f"only {', '.join(allowed)}" if allowed else "nothing"
        raise Refusal("forbidden", f"changes: {min(others)!r:.80} is not for an approver to edit; here that is {may}")


def _change(
    call: ActionCall, action: Action[..., Any], changes: dict[str, Json], reason: str | None, caller: Caller
) -> Verdict | None:
    """None if the input comes out as it was."""
    assert call.approval is not None
    earlier = call.approval
    input = edited(action, call.request.packed, changes)
    if input.json == call.request.input:
        return None
    if earlier.round > limits.CHANGES_OF_A_CALL:
        raise Refusal("too_large", f"changes: this call has been asked about {limits.CHANGES_OF_A_CALL} times")
    request, proposal = _afresh(call, action, input, sorted(changes))
    asked = asking.approval_request(replace(call, request=request), action, proposal, earlier.expires_at)
    why = f"{caller.principal} changed {', '.join(sorted(changes))}, and it is now {asked.approval}"
    events: list[Event] = [
        ApprovalWithdrawn(
            approval=earlier.approval, reason=why, edit=_digest(caller, changes), replaced_by=asked.approval
        ),
        ActionChanged(**dict(request), by=caller.principal, fields=sorted(changes)),
        asked,
    ]
    counts = caller.has(asked.scope)  # the new input may be for other people
    receipt: Receipt = {"needs": asked.approvers or 1}
    if counts:
        events.append(approvals.approval_of(asked, [], caller, reason))
        receipt = approvals.receipt_for(asked, 1)
    return Verdict(events, {**receipt, "approval": asked.approval, "duplicate": False}, wakes=True)


def _afresh(
    call: ActionCall, action: Action[..., Any], input: Packed, fields: list[str]
) -> tuple[ActionRequested, Proposal]:
    """Its key and its lock, and who must approve it."""
    old = call.request
    try:
        may_now = asking.terms_for(call, action)
        request = action.request(input, call.ref, call.requester.address.tenant, old.submission_id)
        terms = asking.terms_for(replace(call, request=request, original=old), action)
        assert terms is not None
        proposal = Proposal(terms, action.summarize(input), sorted(action.permissions(input)))
    except Exception as error:
        problem = error.message if isinstance(error, PerdureError) else Failure.of(error)
        raise Refusal("invalid", f"changes: a rule of the action fails on them: {problem}") from None
    if may_now is not None:  # a deploy may allow less than was shown
        _check_may_change(dict.fromkeys(fields), list(may_now.may_change))
    if not action.has_shared_keys:
        request = request.model_copy(update={"entry": old.entry})
    return request, proposal

"""Asking people about a call: at first, after a deploy has changed who may decide, and after an approver's edit."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from perdure_shared.actions.action import Action
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.findings import Proposal
from perdure_shared.actions.terms import ApprovalTerms
from perdure_shared.events.common import ApprovalRequested
from perdure_shared.store import approvals


def terms_for(call: ActionCall, action: Action[..., Any]) -> ApprovalTerms | None:
    """This runs the action's rule, which may raise anything."""
    if call.approval is None:
        return action.terms(call.request.packed)
    asked = ApprovalTerms.of(call.approval)
    return action.terms_again(call.request.packed, asked, is_changed=call.original is not None)


def is_asked_of_the_wrong_people(call: ActionCall, action: Action[..., Any]) -> bool:
    """A deploy has changed who may decide, and the call has not begun."""
    if call.approval is None or call.state is CallState.BEGUN:
        return False
    with suppress(Exception):
        terms = terms_for(call, action)
        return terms is not None and not terms.is_for_the_same_people(ApprovalTerms.of(call.approval))
    return True  # so it goes through the gate, which says what is wrong with the rule


def approval_request(
    call: ActionCall, action: Action[..., Any], proposal: Proposal, expires_at: datetime | None
) -> ApprovalRequested:
    request, terms = call.request, proposal.terms
    round = 1 if call.approval is None else call.approval.round + 1
    return ApprovalRequested(
        approval=approvals.approval_id(call.requester.address, call.ref, request.input, round),
        round=round,
        ref=call.ref,
        action=request.action,
        summary=proposal.summary,
        input=request.input,
        permissions=proposal.permissions,
        risk=action.options.get("risk"),
        scope=terms.scope,
        approvers=terms.approvers,
        may_change=list(terms.may_change) or None,
        confirm=terms.confirm or None,
        requester=call.requester.principal,
        via=call.requester.via,
        expires_at=expires_at,
    )

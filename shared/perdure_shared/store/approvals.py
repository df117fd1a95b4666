"""The approvals of one aggregate. Each binds to the exact input that was shown, and one rejection ends it."""

from collections.abc import Sequence

from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.people import Approval
from perdure_shared.domain.shapes import Grant
from perdure_shared.errors import Corrupt, Refusal
from perdure_shared.events.common import ApprovalRequested, ApprovalWithdrawn, Approved, Decided, Endorsed, Rejected
from perdure_shared.events.event import Event
from perdure_shared.store.forgetting import Table
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import Decide, Receipt, owner_of

OUTDATED = "a deploy changed what it is about, or who may decide it, so it is asked again"


def approval_id(owner: Address, ref: str, input: Json, round: int) -> str:
    hash = digest(ref, input) if round == 1 else digest(ref, input, round)
    return f"{owner.key}.{hash}"


def describe(request: ApprovalRequested, approved_by: Sequence[str] = ()) -> Approval:
    tenant = owner_of(request.approval, "approval").tenant
    asked = request.model_dump(exclude_none=True) | {"approved_by": approved_by}
    return Approval(id=request.approval, requested_at=request.timestamp, tenant=tenant, **asked)


def check_approver(grant: Grant, caller: Caller) -> None:
    """In an app without scopes anyone may approve, unless it has named how many must."""
    caller.require(grant.scope, "decide this")
    has_asked = caller.principal in (grant.requester, grant.via) or caller.sender == grant.requester
    if has_asked and (caller.scopes is not None or grant.approvers is not None):
        raise Refusal("forbidden", "whoever asked for something cannot also decide it")


def could_give(grant: Grant, caller: Caller) -> bool:
    """Whether the caller alone could have given this approval."""
    try:
        check_approver(grant, caller)
    except Refusal:
        return False
    return (grant.approvers or 1) == 1


def check_decider(request: ApprovalRequested, caller: Caller) -> None:
    if not request.confirm:
        check_approver(request.grant, caller)
    elif caller.principal != request.requester:
        raise Refusal("forbidden", f"only {request.requester}, who asked for this, can confirm or reject it")


def approval_of(request: ApprovalRequested, so_far: Sequence[Endorsed], caller: Caller, reason: str | None) -> Event:
    """The caller's approval: `Approved` if it is the last that the request needs, and else `Endorsed`."""
    said = {"approval": request.approval, "by": caller.principal, "scope": _checked(request, caller), "reason": reason}
    if len(so_far) + 1 < (request.approvers or 1):
        return Endorsed(**said, via=None if caller.sender == caller.principal else caller.sender)
    return Approved(**said, others=[it.by for it in so_far] or None)


def receipt_for(request: ApprovalRequested, approvals: int) -> Receipt:
    """`needs` is how many more people must approve, if it is for several."""
    receipt: Receipt = {"approval": request.approval}
    if request.approvers is not None and request.approvers > 1:
        receipt["needs"] = request.approvers - approvals
    return receipt


def _checked(request: ApprovalRequested, caller: Caller) -> str | None:
    return None if caller.scopes is None or request.confirm else request.scope


class Approvals:
    def __init__(self, owner: Address) -> None:
        self._owner = owner
        self.requests: Table[str, ApprovalRequested] = Table()
        self.pending: dict[str, ApprovalRequested] = {}
        self.outcomes: Table[str, Decided | ApprovalWithdrawn] = Table()
        self._endorsed: dict[str, list[Endorsed]] = {}  # of those that are pending

    def to_decide(self, command: Decide, caller: Caller) -> ApprovalRequested:
        if (request := self.requests.get(command.approval)) is None:
            perhaps = ", or has closed it and continued as new" if self._owner.kind == "workflow" else ""
            raise Refusal("not_found", f"{self._owner} has no such approval{perhaps}")
        check_decider(request, caller)
        return request

    def check_is_open(self, request: ApprovalRequested, caller: Caller) -> None:
        outcome = self.outcomes.get(request.approval)
        if isinstance(outcome, Decided):
            raise Refusal("conflict", f"it was already {outcome.TOPIC} by {outcome.by}")
        if outcome is not None:
            raise Refusal("conflict", f"it was withdrawn: {outcome.reason}")
        if request.expires_at is not None and caller.sent_at > request.expires_at:
            raise Refusal("conflict", f"it expired at {request.expires_at.isoformat()}")

    def approve(self, command: Decide, caller: Caller) -> tuple[list[Event], Receipt]:
        request = self.to_decide(command, caller)
        if isinstance(self.outcomes.get(command.approval), Approved):
            return [], receipt_for(request, request.approvers or 1)
        self.check_is_open(request, caller)
        so_far = self._endorsed.get(command.approval, [])
        if any(it.by == caller.principal for it in so_far):
            return [], receipt_for(request, len(so_far))
        if any(it.by == caller.sender or it.via == caller.principal for it in so_far):
            raise Refusal("forbidden", "whoever has approved this cannot do so again for another, or as another")
        return [approval_of(request, so_far, caller, command.reason)], receipt_for(request, len(so_far) + 1)

    def reject(self, command: Decide, caller: Caller) -> list[Event]:
        request = self.to_decide(command, caller)
        if isinstance(self.outcomes.get(command.approval), Rejected):
            return []
        self.check_is_open(request, caller)
        scope = _checked(request, caller)
        return [Rejected(approval=command.approval, by=caller.principal, scope=scope, reason=command.reason)]

    def view(self, request: ApprovalRequested) -> Approval:
        outcome = self.outcomes.get(request.approval)
        if isinstance(outcome, Approved):
            return describe(request, outcome.approvers)
        return describe(request, [it.by for it in self._endorsed.get(request.approval, ())])

    def views(self) -> list[Approval]:
        return [self.view(request) for request in self.pending.values()]

    # Events

    def open(self, event: ApprovalRequested) -> None:
        # No later commit vouches for the last one, so the hash chain alone would not show this edit.
        if event.approval != approval_id(self._owner, event.ref, event.input, event.round):
            raise Corrupt("the input of an approval does not match its id")
        self.requests[event.approval] = self.pending[event.approval] = event

    def endorse(self, event: Endorsed) -> None:
        self._endorsed.setdefault(event.approval, []).append(event)

    def close(self, event: Decided | ApprovalWithdrawn) -> None:
        del self.pending[event.approval]
        self._endorsed.pop(event.approval, None)
        self.outcomes[event.approval] = event

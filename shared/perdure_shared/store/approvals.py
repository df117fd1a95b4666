"""The approvals of one aggregate. The first decision wins, and binds to the exact input that was shown."""

from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Grant
from perdure_shared.errors import Corrupt, Refusal
from perdure_shared.events.common import ApprovalRequested, ApprovalWithdrawn, Decided
from perdure_shared.events.event import Event
from perdure_shared.store.forgetting import Table
from perdure_shared.values.json import Json, digest
from perdure_shared.wire import replies
from perdure_shared.wire.commands import Decide, owner_of

OUTDATED = "a deploy changed what it is about, or who may decide it, so it is asked again"


def approval_id(owner: Address, ref: str, input: Json, round: int) -> str:
    hash = digest(ref, input) if round == 1 else digest(ref, input, round)
    return f"{owner.key}.{hash}"


def describe(request: ApprovalRequested) -> replies.Approval:
    tenant = owner_of(request.approval, "approval").tenant
    asked = request.model_dump(exclude_none=True)
    return replies.Approval(id=request.approval, requested_at=request.timestamp, tenant=tenant, **asked)


def check_approver(grant: Grant, caller: Caller) -> None:
    caller.require(grant.scope, "decide this")
    if caller.scopes is not None and (
        caller.principal in (grant.requester, grant.via) or caller.sender == grant.requester
    ):
        raise Refusal("forbidden", "whoever asked for something cannot also decide it")


class Approvals:
    def __init__(self, owner: Address) -> None:
        self._owner = owner
        self.requests: Table[str, ApprovalRequested] = Table()
        self.pending: dict[str, ApprovalRequested] = {}
        self.outcomes: Table[str, Decided | ApprovalWithdrawn] = Table()

    def decide(self, decision: type[Decided], command: Decide, caller: Caller) -> list[Event]:
        request = self.requests.get(command.approval)
        if request is None:
            raise Refusal("not_found", f"{self._owner} has no such approval")
        check_approver(request.grant, caller)
        outcome = self.outcomes.get(command.approval)
        if isinstance(outcome, decision):
            return []
        if isinstance(outcome, Decided):
            raise Refusal("conflict", f"it was already {outcome.TOPIC} by {outcome.by}")
        if outcome is not None:
            raise Refusal("conflict", f"it was withdrawn: {outcome.reason}")
        if request.expires_at is not None and caller.sent_at > request.expires_at:
            raise Refusal("conflict", f"it expired at {request.expires_at.isoformat()}")
        checked = None if caller.scopes is None else request.scope
        return [decision(approval=command.approval, by=caller.principal, scope=checked, reason=command.reason)]

    def open(self, event: ApprovalRequested) -> None:
        # No later commit vouches for the last one, so the hash chain alone would not show this edit.
        if event.approval != approval_id(self._owner, event.ref, event.input, event.round):
            raise Corrupt("the input of an approval does not match its id")
        self.requests[event.approval] = self.pending[event.approval] = event

    def close(self, event: Decided | ApprovalWithdrawn) -> None:
        del self.pending[event.approval]
        self.outcomes[event.approval] = event

    def views(self) -> list[replies.Approval]:
        return [describe(request) for request in self.pending.values()]

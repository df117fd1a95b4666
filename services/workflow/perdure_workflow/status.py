"""A run as a query shows it."""

from perdure_shared.domain import usage
from perdure_shared.events.event import NEVER
from perdure_shared.store.tickets import Ticket
from perdure_shared.wire.replies import RunStatus
from perdure_workflow.run import Run


def status_of(run: Run, steps: int) -> RunStatus:
    """With its latest `steps` steps."""
    problem = run.end or run.stall or run.unwinding
    started = run.history.started
    in_line = run.tickets.waiting() if run.live else []
    queued = {ticket.wanted.of for ticket in in_line if ticket.wanted.use != "run"}
    waits = run.waits
    return RunStatus(
        id=run.id,
        workflow=run.address.name,
        status=run.status,
        generation=run.generation,
        version=run.commits,
        owner=run.owner,
        output=run.end.output if run.end else None,
        error=problem.error if problem else None,
        steps=[record.view(queued) for record in started[max(0, len(started) - steps) :]],
        step_count=len(started),
        approvals=waits.approvals,
        questions=waits.questions,
        progress=run.progress,
        state=run.state,
        unread_signals=len(run.inbox),
        usage=usage.total(run.spend),
        metadata=run.start.metadata if run.start else None,
        origin=run.start.origin if run.start else None,
        in_doubt=run.actions.doubts(),
        tenant=run.address.tenant,
        waiting_for=_reasons_to_wait(run, in_line),
    )


def _reasons_to_wait(run: Run, in_line: list[Ticket]) -> list[str]:
    reasons = [call.waits_for for call in run.actions.open.values() if call.is_asleep(NEVER)]
    reasons += [f"the run {it.waits_for}" for it in in_line if it.wanted.use == "run"]
    reasons += [f"step {it.wanted.of!r} {it.waits_for}" for it in in_line if it.wanted.use == "step"]
    return reasons

"""The workflow service's app: the service, with a typed subscriber for each query. FastStream hosts it."""

from collections.abc import Collection
from typing import Any

from perdure_shared.actions.work import Actions
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.query_server import Reply
from perdure_shared.events import runs
from perdure_shared.values.json import Note
from perdure_shared.wire.queries import Describe, RunQuery
from perdure_shared.wire.replies import RunStatus
from perdure_shared.world import World
from perdure_workflow.run import Run
from perdure_workflow.service import WorkflowService
from perdure_workflow.status import status_of
from perdure_workflow.workflow import Workflow


class _WithNote(RunStatus):
    """For `result()`, which makes a Python value of the output."""

    exact: Note


def create_app(
    world: World, workflows: Collection[Workflow[Any]], actions: Actions, *, needs_ledger: bool
) -> WorkflowService:
    service = WorkflowService(world, workflows, actions, needs_ledger=needs_ledger)
    for workflow in workflows:
        _subscribe(service, workflow)
    return service


def _subscribe(service: WorkflowService, workflow: Workflow[Any]) -> None:
    subscriber = service.queries_of[workflow.name].subscriber

    @subscriber("status")
    async def status(query: RunQuery, caller: Caller) -> RunStatus:
        address = caller.address("workflow", workflow.name, query.id)

        def has_news(run: Run) -> bool:
            return not run.live or (query.after is not None and run.commits > query.after)

        if query.at is None:
            run = await service.load(address, caller, query.wait, has_news)
        else:
            run = await service.load_at(address, caller, query.at)
        if run.start is None and run.end is None:
            raise service.not_found(address)
        exact = run.end.exact if isinstance(run.end, runs.Completed) else None
        view = status_of(run, query.steps)
        return view if exact is None else _WithNote(**dict(view), exact=exact)

    @subscriber("describe")
    async def describe(query: Describe, caller: Caller) -> Reply:
        about = {"name": workflow.name, "description": workflow.__doc__, "start_scope": workflow.start_scope}
        return about | {"input_schema": workflow.input.schema_for_a_form()}

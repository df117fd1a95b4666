"""The workflow service: the verbs and queries of each workflow."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from perdure_shared.aggregate import Verdict
from perdure_shared.commands import Verb
from perdure_shared.errors import Refusal
from perdure_shared.identity import Caller
from perdure_shared.lease import Lease
from perdure_shared.messages import Control, Describe, Resolve, Restart, RunPage, RunQuery, Signal, Start
from perdure_shared.ports import World
from perdure_shared.queries import Answer, Query
from perdure_shared.service import AggregateService
from perdure_shared.subjects import Address
from perdure_workflow.run import Run
from perdure_workflow.worker import Worker
from perdure_workflow.workflow import Workflow


class WorkflowService(AggregateService[Run]):
    def __init__(self, world: World, workflows: Iterable[Workflow[Any]]) -> None:
        super().__init__(world, "workflow", Run)
        for workflow in workflows:
            verbs: dict[str, Verb[Run]] = {
                "start": Verb(Start, partial(_start, workflow)),
                "signal": Verb(Signal, Run.signal),
                "pause": Verb(Control, Run.pause),
                "resume": Verb(Control, Run.resume),
                "cancel": Verb(Control, Run.cancel),
                "restart": Verb(Restart, Run.restart),
                "resolve": Verb(Resolve, Run.resolve, internal=True),
            }
            queries = {
                "status": Query(RunQuery, partial(self._status, workflow.name)),
                "commits": Query(RunPage, partial(self.commits, workflow.name)),
                "describe": Query(Describe, partial(_describe, workflow)),
            }
            self.serve(workflow.name, verbs, queries, partial(_work, workflow))

    async def _status(self, name: str, query: RunQuery, caller: Caller) -> Answer:
        run = await self.load(Address("workflow", name, query.id), query.wait, lambda run: not run.live)
        if run.start is None and run.end is None:
            raise Refusal("not_found", f"there is no {run.address}")
        return run.view(query.steps)


def _start(workflow: Workflow[Any], run: Run, command: Start, caller: Caller) -> Verdict:
    return run.repeated_start(command, caller) or run.begin(command, caller, workflow.accept(command.input))


async def _work(workflow: Workflow[Any], lease: Lease[Run]) -> None:
    await Worker(workflow, lease).work()


async def _describe(workflow: Workflow[Any], query: Describe, caller: Caller) -> Answer:
    try:
        schema = workflow.input.schema()
    except Refusal:
        schema = {}
    return {"name": workflow.name, "description": workflow.__doc__, "input_schema": schema}

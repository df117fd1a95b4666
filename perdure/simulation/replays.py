"""Runs workflows' code once more against their histories, and watches what it asks for and what it is handed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from perdure.app import App
from perdure.audit.log_copy import LogCopy, Moment
from perdure.audit.replay import before_its_end
from perdure.simulation.observations import Observations
from perdure_shared.errors import Refusal
from perdure_shared.events import common, runs
from perdure_shared.usercode.signatures import signature_of
from perdure_shared.values.exact.annotations import options_of
from perdure_shared.values.exact.compare import difference
from perdure_shared.values.json import dumps, to_json
from perdure_workflow.execution import Execution
from perdure_workflow.history import StepRecord
from perdure_workflow.loop import RunLoop
from perdure_workflow.requests import ApprovalWait, DoRequest, Request
from perdure_workflow.run import Run
from perdure_workflow.workflow import Workflow


class _Watched(Execution):
    def __init__(self, run: Run, workflow: Workflow[Any], results: Mapping[str, list[Any]], *, muted: bool) -> None:
        super().__init__(run, workflow.main, muted=muted)
        self.approvals: dict[str, ApprovalWait] = {}
        self.arguments: dict[str, bytes] = {}
        self.changed: list[str] = []  # the steps whose results are not what their functions returned
        self._results = results

    def request(self, name: str, key: str | None, request: Request) -> asyncio.Future[Any]:
        future = super().request(name, key, request)
        if isinstance(request, ApprovalWait):
            self.approvals[request.id] = request
        elif isinstance(request, DoRequest):
            with suppress(Refusal):
                plain = [it for it in request.args if not hasattr(it, "__next__")]
                self.arguments[request.id] = dumps(to_json(plain, "arguments"))
        return future

    def _hand_over(self, record: StepRecord) -> bool:
        request, future = self.waiting.get(record.id, (None, None))
        goes_on = super()._hand_over(record)
        if goes_on and isinstance(request, DoRequest) and future is not None and record.error is None:
            returned = self._results.get(self.run.ref(record.id)[1:], ())
            declared = options_of(signature_of(request.fn).returns)
            if returned and all(_was_changed(it, future.result(), declared) for it in returned):
                self.changed.append(record.id)
        return goes_on


def _was_changed(returned: Any, arrived: Any, declared: list[Any]) -> bool:
    """An annotation may coerce what is of another type, and tidy what is plain."""
    if type(returned) not in declared or type(returned).__module__ == "builtins":
        return False
    return type(arrived) is not type(returned) or difference(returned, arrived, lenient=True) is not None


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(asyncio._get_running_loop(), RunLoop):
            self.heard.append(record.getMessage())


class Replays:
    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._known_to: dict[str, set[Workflow[Any]]] = {}  # by approval: the code that asked it, or was held to it

    async def approvals_kept(self, moment: Moment, app: App) -> list[str]:
        """No code goes on from an approval that was given for something else than it now asks about."""
        run = moment.aggregate
        if not isinstance(run, Run) or (workflow := app.workflows.get(run.address.name)) is None:
            return []
        for event in moment.events:
            if isinstance(event, common.ApprovalRequested):
                self._known_to[event.approval] = {workflow}
        goes_on = any(isinstance(it, runs.StepStarted | runs.Completed) for it in moment.events)
        if not goes_on or run.unwinding or not run.history.grants:
            return []
        given = {it.id: it.approval for it in run.history.outcomes if it.approval and it.grants}
        if all(workflow in self._known_to[approval] for approval in given.values()):
            return []
        execution = await self._replay(run, workflow, muted=True)
        problems = []
        for step, approval in given.items():
            self._known_to[approval].add(workflow)
            shown = run.approvals.requests[approval]
            now = execution.approvals.get(step)
            if now and (now.scope != shown.scope or not now.likeness.agrees(shown.input, now.about)):
                problems.append(f"{step!r} was approved for {shown.input}, and the code goes on with {now.about}")
        execution.drop()
        return problems

    async def of_every_run(self, log_copy: LogCopy, app: App) -> list[str]:
        problems = []
        for key in log_copy.aggregates("workflow."):
            run, end = await before_its_end(log_copy, key, None)
            if run is not None and run.start is not None and (workflow := app.workflows.get(run.address.name)):
                problems += [f"{run.address}: {it}" for it in await self._of_run(run, workflow, ended=end is not None)]
        return problems

    async def _of_run(self, run: Run, workflow: Workflow[Any], *, ended: bool) -> list[str]:
        lines = _Lines()
        is_idle = not ended and run.status == "waiting" and not run.unwinding
        logging.getLogger().addHandler(lines)
        try:
            first = await self._replay(run, workflow, muted=not is_idle)
        finally:
            logging.getLogger().removeHandler(lines)
        problems = [f"a replay logs {line!r} again" for line in lines.heard[:1]]
        problems += [f"step {step!r} hands the code another value than its function returned" for step in first.changed]
        if any("#" in step for step in first.arguments):
            second = await self._replay(run, workflow, muted=True)
            is_shuffled = Counter(first.arguments.values()) == Counter(second.arguments.values())
            has_the_same_steps = first.arguments.keys() == second.arguments.keys()
            if is_shuffled and has_the_same_steps and first.arguments != second.arguments:
                problems.append("two replays give the same arguments to different steps")
            second.drop()
        first.drop()
        return problems

    async def _replay(self, run: Run, workflow: Workflow[Any], *, muted: bool) -> _Watched:
        execution = _Watched(run, workflow, self._observations.results, muted=muted)
        await execution.advance()
        return execution

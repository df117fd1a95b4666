"""Schedules that senders make at run time. They share one queue, and one at rest is only a commit and a timer."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from perdure_notifier.schedules import timing
from perdure_notifier.schedules.ticker import Ticker
from perdure_shared import limits
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Lineage
from perdure_shared.errors import Refusal
from perdure_shared.events.schedules import Definition
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import Json, Packed, check_size, dumps
from perdure_shared.wire.commands import PutSchedule
from perdure_shared.wire.targets import WorkflowLike

_OF_EACH_TICK = {"input", "exact", "metadata", "conversation", "prompt", "messages", "output_schema"}


class Target(NamedTuple):
    """A workflow or an agent of this app."""

    scope: str | None
    workflow: WorkflowLike[Any] | None = None


Targets = Mapping[tuple[str, str], Target]  # by kind and name


def put(
    ticker: Ticker, command: PutSchedule, caller: Caller, targets: Targets, clock: Callable[[], datetime]
) -> Verdict:
    definition = _definition(command, caller)
    caller.check_new_id(command.conversation or "", "conversation")
    # So that its maker is told. Each tick is checked too, since scopes change and another app may have the target.
    if (target := targets.get((definition.kind, definition.target))) is not None:
        if target.scope is not None:
            caller.require(target.scope, f"schedule the {definition.kind} {definition.target!r}")
        if target.workflow is not None:
            target.workflow.accept(Packed(command.input, command.exact), trusted=False)
    is_as_it_was = ticker.is_there and ticker.plan is not None and ticker.plan.definition == definition
    return Verdict([] if is_as_it_was else ticker.define(definition, clock()), {"id": command.id})


def _definition(command: PutSchedule, caller: Caller) -> Definition:
    body: dict[str, Json] = command.model_dump(include=_OF_EACH_TICK, exclude_none=True)
    check_size(len(dumps(body)), "what a schedule starts each tick with", limits.SCHEDULE_BYTES)
    if caller.sender != caller.principal and not caller.sender.startswith("_"):
        body = Lineage(via=caller.sender).added_to(body)
    try:
        ticks = timing.parse(command.when, command.timezone)
    except Refusal as refusal:
        raise Refusal("invalid", f"when: {refusal}") from None
    return Definition(
        when=command.when if isinstance(command.when, str) else f"every {command.when}s",
        timing=ticks,
        kind="agent" if command.workflow is None else "workflow",
        target=command.workflow or command.agent or "",
        body=body | {"for_a_sender": True},
        principal=caller.principal,
        missed=command.missed,
        overlap=command.overlap,
        tenant=caller.tenant,
    )

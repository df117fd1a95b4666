"""`Schedule`: what an app wants started, and when."""

from collections.abc import Mapping
from typing import Any, get_args

from perdure_notifier.schedules import timing
from perdure_shared import limits
from perdure_shared.domain.address import check_name, check_tenant
from perdure_shared.errors import Refusal
from perdure_shared.events.schedules import Definition, Missed, Overlap
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json
from perdure_shared.wire.commands import Submit
from perdure_shared.wire.targets import (
    AgentLike,
    WorkflowLike,
    agent_name,
    checked,
    start_body,
    submit_body,
    workflow_name,
)


class Schedule:
    """Starts a workflow, or a turn of an agent, at set times. List it in an `App`, or `client.put_schedule` it.

    `when` is a cron expression, an interval, or words such as "daily at 7am". It starts `workflow` with `input`, or a
    turn of `agent` with what `run_turn` takes, as `principal`. `missed` says what becomes of ticks that could not start
    in time, and `overlap` of one that is due while an earlier one runs. It belongs to `tenant`, or else to
    its principal's.
    """

    def __init__(
        self,
        name: str,
        when: Duration,
        *,
        workflow: WorkflowLike[Any] | str | None = None,
        agent: AgentLike | str | None = None,
        input: Any = None,
        output: Any = None,
        conversation: str | None = None,
        metadata: Mapping[str, Json] | None = None,
        timezone: str = "UTC",
        principal: str | None = None,
        missed: Missed = "latest",
        overlap: Overlap = "skip",
        tenant: str | None = None,
    ) -> None:
        self.name = check_name(name, "schedule")
        self.principal = principal
        self._is_in_words = isinstance(when, str)
        try:
            target, body = _target_and_body(workflow, agent, input, output, conversation, metadata)
            _check_choice("missed", missed, get_args(Missed))
            _check_choice("overlap", overlap, get_args(Overlap))
            _check_principal(principal)
            self.definition = Definition(
                when=str(when) if isinstance(when, str) else f"every {when}",
                timing=timing.parse(when, timezone),
                kind="agent" if workflow is None else "workflow",
                target=target,
                body=body,
                principal=principal or "schedule",
                missed=missed,
                overlap=overlap,
                tenant=check_tenant(tenant),
            )
        except Refusal as refusal:
            raise Refusal("invalid", f"schedule {name!r}: {refusal}") from None

    def _put_body(self) -> dict[str, Json]:
        it = self.definition
        timing = {"when": it.when if self._is_in_words else it.timing.every, "timezone": it.timing.timezone}
        options = {"missed": it.missed, "overlap": it.overlap, "tenant": it.tenant}
        return {"id": self.name, it.kind: it.target, **timing, **options, **it.body}


def _target_and_body(
    workflow: WorkflowLike[Any] | str | None,
    agent: AgentLike | str | None,
    input: Any,
    output: Any,
    conversation: str | None,
    metadata: Mapping[str, Json] | None,
) -> tuple[str, dict[str, Json]]:
    """The name of what each tick starts, and the body of that command."""
    if workflow is not None and (agent, output, conversation) == (None, None, None):
        return workflow_name(workflow), start_body(workflow, input, metadata=metadata)
    if agent is None or workflow is not None or not input:
        raise Refusal(
            "invalid", "give workflow=, or else agent= and input=; only an agent takes output= and conversation="
        )
    name = agent_name(agent)
    body = submit_body(conversation, input, output, metadata=metadata)
    checked(Submit, {"conversation": "fresh"} | body)
    return name, body


def _check_choice(field: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Refusal("invalid", f"{field} is {value!r:.80}, and must be one of {', '.join(choices)}")


def _check_principal(principal: object) -> None:
    is_a_name = isinstance(principal, str) and 0 < len(principal) <= limits.ID_LENGTH and principal[0] != "_"
    if principal is not None and not is_a_name:
        raise Refusal("invalid", f"{principal!r:.80} cannot be a principal")

"""What a channel is told about an event, with the command that resolves it."""

import shlex

from perdure_shared import limits
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Notice
from perdure_shared.events import actions, common, conversations, runs
from perdure_shared.events.event import Alerting, EndAlert, Ended, Event
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire import doubts


def notice_for(about: Address, event: Alerting | common.Noticed, id: str) -> Notice:
    place = _place_of(about, event, id)
    if isinstance(event, common.Noticed):
        return Notice(**place, type="notice", text=event.text, source=event.source, principal=event.principal)
    text, command = _describe(about, event)
    if len(text) > limits.NOTICE_CHARACTERS:
        text = f"{text[: limits.NOTICE_CHARACTERS - 100]}\n[cut short: `perdure show` has it all]"
    return Notice(
        **place,
        type=event.ALERT,
        text=text,
        source=f"{about.kind} {about.name}",
        principal=getattr(event, "requester", None) or getattr(event, "asked_of", None),
        command=f"perdure {command}",
    )


def notice_of_end(about: Address, event: Ended, alert: EndAlert, id: str) -> Notice:
    data: dict[str, Json] = {"status": event.TOPIC}
    if isinstance(event, conversations.SubmissionEnded):
        data |= {"agent": about.name, "conversation": about.id, "submission_id": event.submission_id}
        text = f"Submission {event.submission_id!r} in the {about} is {event.TOPIC}."
    else:
        data |= {"workflow": about.name, "id": about.id, "generation": alert.generation}
        data["unread_signals"] = getattr(event, "unread_signals", None) or 0
        text = f"The {about} is {event.TOPIC}."
    fits = len(dumps(event.output)) <= limits.NOTICE_OUTPUT_BYTES
    data |= {"output": event.output} if fits else {"output": None, "output_left_out": True}
    data["error"] = event.error and event.error.model_dump(exclude={"traceback"})
    data |= {"metadata": alert.metadata, "usage": usage.total(event.usage or {}).model_dump()}
    place = _place_of(about, event, id)
    source = f"{about.kind} {about.name}"
    return Notice(**place, type="ended", text=text, source=source, principal=alert.owner, data=data)


def _place_of(about: Address, event: Event, id: str) -> dict[str, Json]:
    return {"id": id, "about": about.key, "at": event.timestamp, "tenant": about.tenant}


def _describe(about: Address, event: Alerting) -> tuple[str, str]:
    option = [] if about.tenant is None else [f"--tenant={about.tenant}"]
    end_of_options = ["--"] if about.id.startswith("-") else []
    run = shlex.join([*option, about.name, *end_of_options, about.id])
    match event:
        case common.ApprovalRequested():
            expiry = f"\nIt expires at {event.expires_at:%Y-%m-%d %H:%M} UTC." if event.expires_at else ""
            several = f" by {event.approvers} people" if (event.approvers or 1) > 1 else ""
            needs = "is asked to confirm" if event.confirm else f"needs approval{several}"
            text = f"{event.requester} {needs}: {event.summary}{expiry}\n{dumps(event.input).decode()}"
            return text, f"approve {event.approval}"
        case conversations.QuestionAsked():
            return f"{event.asked_of} is asked: {event.text}", f"answer {event.question}"
        case actions.ActionInDoubt():
            warning = doubts.warning(doubts.may_be_running_until(event.deadline, event.error), event.timestamp)
            caution = "" if warning is None else f"Warning: {warning}.\n"
            text = (
                f"Whether {event.action} took effect is unknown: {event.error}\n{caution}"
                f"Look at the receiver for the key {event.idempotency_key}, "
                f"and settle it with --happened or --did-not-happen.\n{dumps(event.input).decode()}"
            )
            return text, f"settle {event.id}"  # with neither flag, so that pasting it decides nothing
        case runs.Stalled():
            return f"Stalled: {event.error.message}", f"resume {run}"
    assert isinstance(event, runs.Errored)
    return f"The {about} errored: {event.error}", f"restart {run}"

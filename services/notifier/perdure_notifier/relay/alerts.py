"""What a channel is told about an event, with the command that resolves it."""

import shlex

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Notice
from perdure_shared.events import actions, common, runs
from perdure_shared.events.event import Alerting
from perdure_shared.values.json import dumps


def notice_for(about: Address, event: Alerting | common.Noticed, id: str) -> Notice:
    place = {"id": id, "about": about.key, "at": event.timestamp, "tenant": about.tenant}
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
        principal=getattr(event, "requester", None),
        command=f"perdure {command}",
    )


def _describe(about: Address, event: Alerting) -> tuple[str, str]:
    option = [] if about.tenant is None else [f"--tenant={about.tenant}"]
    run = shlex.join([*option, about.name, *["--"] * about.id.startswith("-"), about.id])
    match event:
        case common.ApprovalRequested():
            expiry = f"\nIt expires at {event.expires_at:%Y-%m-%d %H:%M} UTC." if event.expires_at else ""
            text = f"{event.requester} needs approval: {event.summary}{expiry}\n{dumps(event.input).decode()}"
            return text, f"approve {event.approval}"
        case actions.ActionInDoubt():
            text = (
                f"Whether {event.action} took effect is unknown: {event.error}\n"
                f"Look at the receiver for the key {event.idempotency_key}, "
                f"and settle it with --happened or --did-not-happen.\n{dumps(event.input).decode()}"
            )
            return text, f"settle {event.id}"  # with neither flag, so that pasting it decides nothing
        case runs.Stalled():
            return f"Stalled: {event.error.message}", f"resume {run}"
    assert isinstance(event, runs.Errored)
    return f"The {about} errored: {event.error}", f"restart {run}"

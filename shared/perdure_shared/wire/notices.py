"""What the agent and workflow services know of channels: their names, and which alerts go to which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from perdure_shared.domain.shapes import Addressee, Alert
from perdure_shared.errors import Refusal
from perdure_shared.events.common import Noticed
from perdure_shared.events.event import Alerting, EndAlert, Ended, Event
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import NoticeDraft


@dataclass(frozen=True)
class Routing:
    channels: frozenset[str] = frozenset()
    alerts: Mapping[Alert, str] = field(default_factory=dict)

    def check(self, channel: str | None, field: str = "channel") -> None:
        if channel is not None and channel not in self.channels:
            known = ", ".join(sorted(self.channels)) or "none"
            raise Refusal("invalid", f"{field}: the app has no channel {channel!r:.80} (it has: {known})")

    def with_alerts(
        self, events: Sequence[Event], about: Callable[[Ended, Sequence[Event]], dict[str, Json]]
    ) -> Sequence[Event]:
        """Recorded in the event, since the notifier that relays it may serve another app, or a later one."""

        def routed(event: Event) -> Event:
            if isinstance(event, Alerting) and event.ALERT in self.alerts:
                event = event.model_copy(update={"channel": self.alerts[event.ALERT]})
            if isinstance(event, Ended) and (channel := self.alerts.get("ended")) is not None:
                event = event.model_copy(update={"alert": EndAlert(channel=channel, **about(event, events))})
            return event

        return list(map(routed, events)) if self.alerts else events


def fingerprint(draft: NoticeDraft) -> str:
    return digest(draft.text, draft.source, draft.channel, draft.inform_model)


def noticed(
    draft: NoticeDraft, sent_by: str, principal: str, to: Addressee | None = None, *, claims: bool = False
) -> Noticed:
    return Noticed(
        text=draft.text,
        source=draft.source or sent_by,
        sent_by=sent_by,
        principal=principal,
        channel=draft.channel,
        inform_model=draft.inform_model,
        idempotency_key=draft.idempotency_key,
        digest=None if draft.idempotency_key is None else fingerprint(draft),
        to=to,
        claims=claims or None,
    )

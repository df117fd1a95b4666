"""An event as the log keeps it, and back. Older versions are upcast as they are read; nothing stored is rewritten."""

from datetime import datetime
from typing import Any

from eventsourcing.domain import DomainEventProtocol
from eventsourcing.persistence import Mapper, StoredEvent, Transcoder
from pydantic_core import from_json, to_json

from perdure_shared.errors import Newer
from perdure_shared.events import EVENTS
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json


class _Json(Transcoder):
    def encode(self, obj: Any) -> bytes:
        return to_json(obj, exclude_none=True)

    def decode(self, data: bytes) -> Any:
        return from_json(data)


class EventMapper(Mapper[str]):
    """For one kind of aggregate. Unlike its base, it validates what it reads, and imports nothing that a log names."""

    def __init__(self, classes: dict[str, type[Event]]) -> None:
        super().__init__(_Json())
        self._classes = classes

    def to_stored_event(self, domain_event: DomainEventProtocol[str]) -> StoredEvent:
        assert isinstance(domain_event, Event)
        state = b'{"type":"%b"' % domain_event.TOPIC.encode()
        if domain_event.class_version > 1:
            state += b',"v":%d' % domain_event.class_version
        fields = self.transcoder.encode(domain_event)
        state += b"}" if fields == b"{}" else b"," + fields[1:]
        return StoredEvent(domain_event.originator_id, domain_event.originator_version, domain_event.TOPIC, state)

    def to_domain_event(self, stored_event: StoredEvent) -> Event:
        fields = self.transcoder.decode(stored_event.state)
        return self.from_fields(fields, str(stored_event.originator_id), stored_event.originator_version)

    def from_fields(self, fields: dict[str, Json], id: str, number: int, at: datetime | None = None) -> Event:
        """For an event that was parsed with its commit."""
        cls = self.class_of(fields)
        state = fields | {"originator_id": id, "originator_version": number}
        if at is not None:
            state["timestamp"] = at
        for version in range(fields.get("v", 1), cls.class_version):
            getattr(cls, f"upcast_v{version}_v{version + 1}")(state)
        return cls.model_validate(state, extra="ignore")

    def class_of(self, fields: dict[str, Json]) -> type[Event]:
        """Raises `Newer` for a type or a version that this release does not have."""
        topic = fields["type"]
        version = fields.get("v", 1)
        if type(topic) is not str or type(version) is not int or version < 1:
            raise ValueError("its type or its version is not one")
        cls = self._classes.get(topic)
        if cls is None:
            raise Newer(f"the event {topic!r:.80} is unknown to this version")
        if version > cls.class_version:
            raise Newer(f"version {version} of the event {topic!r} is unknown to this version")
        return cls


MAPPERS = {kind: EventMapper(classes) for kind, classes in EVENTS.items()}

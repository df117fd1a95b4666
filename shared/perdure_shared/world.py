"""All that a service is handed: its ports, its settings, and the app's scopes, channels and resources."""

from dataclasses import dataclass, field
from functools import cached_property

from perdure_shared.domain.identity import Access
from perdure_shared.ports import Bus, Clock, Entropy, Log, Payloads
from perdure_shared.settings import Settings
from perdure_shared.telemetry.monitor import Monitor
from perdure_shared.usercode.resources import Resources
from perdure_shared.wire.notices import Routing
from perdure_shared.wire.subjects import Subjects


@dataclass(frozen=True)
class World:
    settings: Settings
    bus: Bus
    log: Log
    payloads: Payloads
    chunks: Log  # streamed replies, kept briefly
    aside: Log  # the latest report on each thing that went wrong
    commands: Log  # their queue, in which the parts of a large one are looked up
    access: Access = field(default_factory=Access)
    routing: Routing = field(default_factory=Routing)
    monitor: Monitor = field(default_factory=Monitor)
    resources: Resources = field(default_factory=Resources)
    clock: Clock = field(default_factory=Clock)
    entropy: Entropy = field(default_factory=Entropy)

    @cached_property
    def subjects(self) -> Subjects:
        return Subjects(self.settings.namespace)

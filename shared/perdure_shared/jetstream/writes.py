"""Notices a stream that takes no writes. The connection is up all the while, so nothing else would show it."""

import time

from perdure_shared.errors import Denied, StoreFull, Unavailable
from perdure_shared.telemetry.monitor import TROUBLE_SECONDS, Monitor, Trouble

MAKE_ROOM = "add room, or run `perdure audit prune`"
LOOK_AT_NATS = (
    "see the server's log and its /healthz. After a write error, such as a full disk, make room and restart the server"
)

_PATIENCE_SECONDS = 3  # a cluster elects a leader within this
_STREAMS = {"log": "the log", "cmd": "the command queue", "work": "the work queue", "timer": "the timers"}


class Writes:
    def __init__(self, namespace: str) -> None:
        self.monitor: Monitor | None = None  # only a service has one; anyone else is told by the error
        self._namespace = namespace
        self._failing: dict[str, tuple[float, float]] = {}  # by stream: since when, and when last

    def were_answered(self, subject: str) -> None:
        if self._failing and (stream := self._stream(subject)) in self._failing and self.monitor is not None:
            del self._failing[stream]
            self.monitor.clear(stream)

    def found_no_room(self, subject: str, error: StoreFull) -> None:
        if (stream := self._stream(subject)) and self.monitor is not None:
            self._note_failure(stream)
            self.monitor.note(Trouble(stream, f"cannot write to {stream}: {error}", MAKE_ROOM))

    def failed(self, subject: str, error: Unavailable) -> None:
        stream = self._stream(subject)
        if stream and self.monitor is not None and self._note_failure(stream) >= _PATIENCE_SECONDS:
            remedy = "run `perdure secure APP` again, and restart NATS" if isinstance(error, Denied) else LOOK_AT_NATS
            self.monitor.note(Trouble(stream, f"NATS takes no writes to {stream} ({error})", remedy))

    def _note_failure(self, stream: str) -> float:
        """For how long it has been failing."""
        now = time.monotonic()
        since, last = self._failing.get(stream, (now, now))
        since = since if now - last < TROUBLE_SECONDS else now
        self._failing[stream] = since, now
        return now - since

    def _stream(self, subject: str) -> str:
        """Empty for those that no work depends on."""
        first, _, rest = subject.partition(".")
        if first == "$O":
            return "the payloads"
        return _STREAMS.get(rest.partition(".")[0], "") if first == self._namespace else ""

"""All that a service knows of the outside. JetStream implements these, and so can a simulator."""

import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

Headers = Mapping[str, str]

PROBE_HEADER = "Perdure-Probe"  # on a copy of a command: it may fetch the receipt, and never acts
SINCE_HEADER = "Perdure-Since"  # on a command that is relayed again: when its first copy may have been sent
PARTS_HEADER = "Perdure-Parts"  # on a query: its sender can put a long answer together
PART_HEADER = "Perdure-Part"  # on each piece of it: "2/5"


class Record(NamedTuple):
    """A message in a stream."""

    subject: str
    sequence: int
    headers: Headers
    data: bytes


class Message(NamedTuple):
    """A message that nothing keeps."""

    subject: str
    reply: str
    headers: Headers
    data: bytes


class Queue(NamedTuple):
    """A durable consumer, shared by all replicas. What is not acknowledged within the lease comes again."""

    stream: str
    name: str
    subject: str
    max_unacknowledged: int = -1
    is_outbox: bool = False  # it is for a reader outside Perdure, and its stream is made along with it


class Delivery(Protocol):
    subject: str
    headers: Headers
    data: bytes
    id: str  # the same in every delivery of one message
    # Of deliveries. If a pull ends just as a message is due again, 2.9 may give 1 for the next number, or skip it.
    count: int
    requested_at: float  # by the monotonic clock; the delivery is no older than this

    @property
    def stored_at(self) -> datetime: ...

    @property
    def has_lapsed(self) -> bool:
        """Whether a lease has passed, since `requested_at`, in which no heartbeat was sent. Later ones do not help."""

    async def ack(self) -> None: ...

    async def ack_for_certain(self) -> None:
        """Returns once the server has the acknowledgement. After `Unavailable` it may or may not."""

    async def nak(self, delay: float = 0) -> None: ...

    def keep_alive(self, until: float) -> None:
        """Send heartbeats until this monotonic time, even while the event loop is blocked."""

    def let_go(self) -> None:
        """Stop the heartbeats, and say nothing to the server."""


class Bus(Protocol):
    @property
    def max_bytes(self) -> int:
        """The largest body that can be sent."""

    @property
    def reconnected_at(self) -> float | None:
        """When the last outage ended, by the monotonic clock."""

    async def publish(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        """At most once: dropped during an outage."""

    async def store(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        """Returns once a stream has it. After `Unavailable` it may or may not be stored."""

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes: ...

    async def subscribe(self, subject: str, receive: Callable[[Message], None]) -> Callable[[], Awaitable[None]]:
        """Returns the function that unsubscribes."""

    async def depths(self, stream: str) -> dict[str, int]:
        """How many messages a queue's stream holds, by subject."""

    async def declare(self, queue: Queue) -> None: ...

    async def pull(self, queue: Queue, count: int, receive: Callable[[Delivery], None]) -> None:
        """Hand over up to `count` messages as they come. Returns after the last, or after a few seconds."""


class Log(Protocol):
    async def append(self, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        """The new sequence, or None if the subject's last is not `after`. It persists until it knows which."""

    async def last(self, subject: str) -> Record | None: ...

    async def next(self, subject: str, after: int) -> Record | None: ...

    async def end(self) -> int:
        """The last sequence that was used, under any subject."""

    def read(self, subject: str, after: int, until: int, expected: int) -> AsyncGenerator[Record, None]:
        """The records in (`after`, `until`], of which there are about `expected`."""

    async def subjects(self, wanted: str) -> dict[str, int]:
        """Those that match, with how many records each has."""

    async def purge(self, subject: str) -> None: ...


class Payloads(Protocol):
    async def put(self, name: str, data: bytes) -> None: ...

    async def get(self, name: str) -> bytes | None: ...


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def monotonic(self) -> float:
        return time.monotonic()


class Entropy:
    """New ids and jitter."""

    def __init__(self, source: random.Random | None = None) -> None:
        self._source = source or random.SystemRandom()

    def new_id(self) -> str:
        return f"{self._source.getrandbits(128):032x}"

    def between(self, low: float, high: float) -> float:
        return self._source.uniform(low, high)

"""What Perdure uses of NATS and JetStream, in memory. It answers at once; delays and losses are the link's."""

import contextvars
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from perdure.simulation.loop import VirtualLoop
from perdure.simulation.stalls import Stalls
from perdure_shared.errors import NoResponders
from perdure_shared.ports import Headers, Message, Queue, Record
from perdure_shared.wire.subjects import Subjects
from perdure_shared.wire.uploads import is_part

_NOBODY = contextvars.Context()  # the server's timers belong to no process


@lru_cache(maxsize=4_096)
def matches(pattern: str, subject: str) -> bool:
    wanted = pattern.split(".")
    tokens = subject.split(".")
    if wanted[-1] == ">" and len(tokens) >= len(wanted):
        wanted, tokens = wanted[:-1], tokens[: len(wanted) - 1]
    return len(wanted) == len(tokens) and all(it in ("*", token) for it, token in zip(wanted, tokens, strict=True))


class Beating(Protocol):
    def last_beat(self) -> float: ...


@dataclass(eq=False)
class Pending:
    """A message that a consumer has not had acknowledged. As in NATS, a word about any delivery acts on the latest."""

    record: Record
    stored_at: float
    count: int = 0
    due: float | None = None  # None while it waits for a pull
    deliveries: list[Beating] = field(default_factory=list)
    is_put_off: bool = False  # the timer of a stalled run, which is no work that is left


@dataclass(eq=False)
class Pull:
    count: int
    receive: Callable[[list[Pending]], None]
    is_open: Callable[[], bool]


class Stream:
    def __init__(self, *, is_queue: bool) -> None:
        self.is_queue = is_queue
        self.end = 0
        self.records: dict[int, tuple[Record, float]] = {}
        self.consumers: dict[str, Consumer] = {}
        self.watchers: list[Callable[[], None]] = []  # each is called once
        self._by_subject: dict[str, list[Record]] = {}
        self._ids: set[str] = set()

    def store(self, subject: str, data: bytes, headers: Headers, now: float) -> int | None:
        if (id := headers.get("Nats-Msg-Id")) is not None:
            if id in self._ids:
                return None
            self._ids.add(id)
        self.end += 1
        record = Record(subject, self.end, dict(headers), data)
        self.records[self.end] = record, now
        if not self.is_queue or is_part(subject):
            self._by_subject.setdefault(subject, []).append(record)
        for consumer in self.consumers.values():
            consumer.offer(record, now)
        while self.watchers:
            self.watchers.pop(0)()
        return self.end

    def purge(self, subject: str) -> None:
        for record in self._by_subject.pop(subject, ()):
            del self.records[record.sequence]

    def last(self, subject: str) -> Record | None:
        return self._by_subject[subject][-1] if subject in self._by_subject else None

    def between(self, subject: str, after: int, until: int) -> list[Record]:
        if subject.endswith(">"):
            records = (self.records[it][0] for it in range(after + 1, min(until, self.end) + 1))
            return [record for record in records if matches(subject, record.subject)]
        found = self._by_subject.get(subject, [])
        first, last = (bisect_right(found, it, key=lambda record: record.sequence) for it in (after, until))
        return found[first:last]


class Consumer:
    def __init__(self, server: "Server", stream: Stream, queue: Queue) -> None:
        self.queue = queue
        self.pulls: deque[Pull] = deque()
        self.unacknowledged: dict[int, Pending] = {}
        self._server = server
        self._stream = stream
        self._loop = server.loop
        self._new: deque[Pending] = deque()
        self._again: deque[Pending] = deque()
        for record, stored_at in stream.records.values():
            self.offer(record, stored_at)

    @property
    def is_drained(self) -> bool:
        return not self._new and all(it.is_put_off for it in self.unacknowledged.values())

    def offer(self, record: Record, stored_at: float) -> None:
        if matches(self.queue.subject, record.subject):
            self._new.append(Pending(record, stored_at))
            self.dispatch()

    def dispatch(self) -> None:
        while self.pulls:
            if not self.pulls[0].is_open():
                self.pulls.popleft()
                continue
            batch: list[Pending] = []
            while len(batch) < self.pulls[0].count and (pending := self._next()) is not None:
                pending.count += 1
                self.unacknowledged[pending.record.sequence] = pending
                self.postpone(pending, self._server.lease)
                batch.append(pending)
            if not batch:
                return
            self.pulls.popleft().receive(batch)

    def _next(self) -> Pending | None:
        while self._again:
            pending = self._again.popleft()
            if pending.record.sequence in self.unacknowledged and pending.due is None:
                return pending
        return self._new.popleft() if self._new and len(self.unacknowledged) != self.queue.max_unacknowledged else None

    def ack(self, pending: Pending) -> None:
        if self.unacknowledged.pop(pending.record.sequence, None) is not None:
            if self._stream.is_queue:
                del self._stream.records[pending.record.sequence]
            self.dispatch()

    def release_from(self, is_gone: Callable[[Beating], bool]) -> None:
        """Ends these leases now, as if their time had passed."""
        for pending in self.unacknowledged.values():
            if pending.due is not None and pending.deliveries and is_gone(pending.deliveries[-1]):
                pending.deliveries.clear()
                self.postpone(pending, 0)

    def nak(self, pending: Pending, delay: float) -> None:
        stalls, (subject, _, _, data) = self._server.stalls, pending.record
        pending.is_put_off = stalls.run_woken_by(subject, data) is not None
        if stalls.holds_back(subject, data, lambda: self.postpone(pending, 0)):
            pending.due = math.inf
        else:
            self.postpone(pending, delay)

    def postpone(self, pending: Pending, delay: float) -> None:
        pending.due = due = self._loop.now + delay
        self._loop.call_at(due, self._expire, pending, due, context=_NOBODY)

    def _expire(self, pending: Pending, due: float) -> None:
        if pending.record.sequence in self.unacknowledged and pending.due == due:
            renewed = max((it.last_beat() for it in pending.deliveries), default=0) + self._server.lease
            if pending.deliveries and renewed > self._loop.now + 1e-6:
                return self.postpone(pending, renewed - self._loop.now)
            pending.due, pending.is_put_off = None, False
            self._again.append(pending)
            self.dispatch()


@dataclass(eq=False)
class Subscription:
    subject: str
    owner: object
    receive: Callable[[Message], None]
    group: str | None = None


class Server:
    def __init__(self, loop: VirtualLoop, subjects: Subjects, lease: float) -> None:
        self.loop = loop
        self.lease = lease
        self.payloads: dict[str, bytes] = {}
        self.subscriptions: dict[Subscription, None] = {}
        tokens = {"LOG": "log", "CMD": "cmd", "WORK": "work", "TIMERS": "timer", "ASIDE": "aside", "CHUNKS": "chunks"}
        self.streams = {subjects.stream(it): Stream(is_queue=it in ("CMD", "WORK", "TIMERS")) for it in tokens}
        self._by_prefix = {
            (subjects.namespace, token): self.streams[subjects.stream(it)] for it, token in tokens.items()
        }
        self.log = self.streams[subjects.stream("LOG")]
        self.stalls = Stalls()
        self._turn = 0

    def store(self, subject: str, data: bytes, headers: Headers) -> None:
        namespace, token, *_ = [*subject.split(".", 2), ""]
        if (stream := self._by_prefix.get((namespace, token))) is None:
            raise NoResponders("no stream has that subject")
        if not self.stalls.holds_back(subject, data, lambda: self.store(subject, data, headers)):
            stream.store(subject, data, headers, self.loop.now)

    def append(self, stream: Stream, subject: str, after: int, data: bytes, headers: Headers) -> int | None:
        last = stream.last(subject)
        if (last.sequence if last else 0) != after:
            return None
        self.stalls.note_commit(subject, headers)
        return stream.store(subject, data, headers, self.loop.now)

    def consumer(self, queue: Queue) -> Consumer:
        stream = self.streams[queue.stream]
        if queue.name not in stream.consumers:
            stream.consumers[queue.name] = Consumer(self, stream, queue)
        return stream.consumers[queue.name]

    def publish(self, message: Message, sender: object) -> bool:
        """To each subscriber, and to one of each group. False if there is none."""
        groups: dict[object, list[Subscription]] = {}
        for it in self.subscriptions:
            if it.owner is not sender and matches(it.subject, message.subject):
                groups.setdefault(it.group or it, []).append(it)
        self._turn += 1
        for members in groups.values():
            members[self._turn % len(members)].receive(message)
        return bool(groups)

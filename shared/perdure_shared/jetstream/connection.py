"""One NATS connection that outlasts any outage, and never sends what would make the server close it."""

import asyncio
import itertools
import logging
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import nats.errors
from nats.aio.msg import Msg
from pydantic_core import from_json

from perdure_shared import limits
from perdure_shared.errors import Declined, Denied, NoResponders, Refusal, StoreFull, Unavailable
from perdure_shared.jetstream.link import Link, dial
from perdure_shared.jetstream.security import security_options
from perdure_shared.jetstream.silence import ANYTHING, Silence
from perdure_shared.jetstream.writes import Writes
from perdure_shared.ports import PART_HEADER, Headers
from perdure_shared.settings import Settings
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.subjects import Subjects

logger = logging.getLogger("perdure")

T = TypeVar("T")

_SUBJECT_BYTES = 3_500  # the server's limit is 4 KiB for a line that also holds the reply subject
_API_SECONDS = 5
_SILENT_SECONDS = 10  # whoever may wait longer for a server says what for
_UNHEARD_PAUSES = (0.01, 0.05, 0.2, 0.5, 1)
_GETS_AT_ONCE = 48  # of up to 700 KB each
_SCANS_AT_ONCE = 6  # of up to 2 MiB each
_DENIED = re.compile(r'permissions violation for publish to "(.*)"')
LINK_ERRORS = (OSError, RuntimeError, nats.errors.Error)  # uvloop raises RuntimeError on a socket that has just closed
_NO_ROOM = {10002, 10023, 10047, 10077}
_NO_LEADER = {10008, 10009, 10118, 10119}  # of the cluster, a stream or a consumer


class ApiError(Declined):
    def __init__(self, error: dict[str, Json]) -> None:
        super().__init__(f"JetStream refused: {error.get('description')}")
        self.number: int = error.get("err_code", 0)


class Connection:
    def __init__(self, settings: Settings, sender_token: str) -> None:
        self.settings = settings
        self.subjects = Subjects(settings.namespace)
        self.reconnected_at: float | None = None
        self.closed = asyncio.Event()
        self._up = asyncio.Event()
        self._sender_token = sender_token
        self._last_error: Exception | None = None
        self._patience: asyncio.Timeout | None = None  # of the first connection
        self._interruptible: set[asyncio.Future[Any]] = set()
        self._requests: dict[str, tuple[asyncio.Future[bytes], list[bytes], str]] = {}
        self._numbers = itertools.count()
        self._silence = Silence()
        self.closing = False
        self.max_batch: int | None = None  # of a pull, if the server has such a limit
        self.writes = Writes(settings.namespace)
        # NATS cuts off a client that is 64 MiB behind. These bound what reads can have on their way here.
        self.gets = asyncio.Semaphore(_GETS_AT_ONCE)
        self.scans = asyncio.Semaphore(_SCANS_AT_ONCE)
        self.security = security_options(settings, sender_token)

    def options(self) -> dict[str, Any]:
        """For nats-py, whose defaults give up after 60 reconnects and notice a dead server after minutes."""
        return {
            "servers": self.settings.servers,
            "name": f"perdure {self._sender_token}",
            "inbox_prefix": self.subjects.reply(self._sender_token, "_inbox"),
            "no_echo": True,
            "max_reconnect_attempts": -1,
            "reconnect_time_wait": 0.2,
            "ping_interval": 5,
            "max_outstanding_pings": 3,
            "flusher_queue_size": 0,  # were it full, the pings that find a dead link would wait behind it
            "error_cb": self._on_error,
            "disconnected_cb": self._on_disconnected,
            "reconnected_cb": self._on_reconnected,
            "closed_cb": self._on_closed,
        }

    async def open(self, wait: float, connect: Callable[[], Awaitable[Any]] | None = None) -> None:
        trying = asyncio.ensure_future(connect() if connect else dial(**self.options(), **self.security))
        try:
            async with asyncio.timeout(max(wait, 0.5)) as self._patience:
                self.nats: Link = await asyncio.shield(trying)
        except (OSError, ValueError, nats.errors.Error) as error:
            raise Unavailable(self._why_unreachable(self._last_error or error)) from None
        finally:
            self._patience = None
            if not hasattr(self, "nats"):
                await _abandon(trying)
        self.nats.options["dont_randomize"] = True  # it has shuffled the servers once, and now goes on to the next
        self._inbox = self.nats.new_inbox()
        await self.nats.subscribe(f"{self._inbox}.*", cb=self._on_reply)
        self._up.set()

    def _why_unreachable(self, cause: Exception) -> str:
        reason = "connection refused" if isinstance(cause, ConnectionRefusedError) else str(cause) or "no answer"
        advice = "start one with `perdure dev APP`, or set PERDURE_NATS_URL"
        if "authoriz" in reason.lower() or isinstance(cause, ssl.SSLError):
            advice = "check PERDURE_SENDER, and the PERDURE_NATS_* credentials and certificates"
        elif (isinstance(cause, TimeoutError) or "INFO" in reason) and not self.settings.nats_tls_first:
            advice += ". If the server has `handshake_first`, set PERDURE_NATS_TLS_FIRST=true"
        return f"cannot reach NATS at {self.settings.printable_url} ({reason}); {advice}"

    async def close(self) -> None:
        self.closing = True
        try:
            with suppress(*LINK_ERRORS):
                if self.nats.is_connected:
                    await self.nats.flush(timeout=1)
        finally:  # after a cancel too, or nats-py would go on reconnecting and keep the process alive
            await self._hang_up()

    async def _hang_up(self) -> None:
        impatience = asyncio.get_running_loop().call_later(2, self.nats.abort)
        try:
            if self.nats._reconnection_task is not None:
                await _stop_trying(self.nats._reconnection_task)
        finally:
            with suppress(*LINK_ERRORS):
                await self.nats.close()
            impatience.cancel()

    @property
    def is_up(self) -> bool:
        return self._up.is_set()

    @property
    def server_version(self) -> tuple[int, ...]:
        return _parse_version(self.nats._server_info["version"])

    @property
    def is_to_a_cluster(self) -> bool:
        return bool(self.nats._server_info.get("cluster"))

    @property
    def merges_syncs(self) -> bool:
        """Batches came with 2.12, but were then still synced message by message."""
        return self.server_version >= (2, 15)

    async def wait_until_up(self, timeout: float) -> None:
        if self.closed.is_set():
            raise Unavailable("the connection to NATS is closed")
        if not self._up.is_set():
            try:
                async with asyncio.timeout(timeout):
                    await self._up.wait()
            except TimeoutError:
                raise self._lost() from None

    async def send(self, subject: str, data: bytes, headers: Headers | None = None, reply: str = "") -> None:
        size = len(data) + _size_of(headers)
        if size > self.nats.max_payload:
            raise Refusal("too_large", f"the message is {size:,} bytes, and NATS allows {self.nats.max_payload:,}")
        if len(subject.encode()) > _SUBJECT_BYTES:
            raise Refusal("too_large", f"the subject is longer than {_SUBJECT_BYTES:,} bytes")
        if not self.nats.is_connected:  # nats-py would buffer it, and a late ack can hit another's delivery
            raise self._lost()
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        try:
            await self.nats.publish(subject, data, reply, dict(headers) if headers else None)
        except LINK_ERRORS as error:
            raise Unavailable(f"could not publish to NATS: {error}") from None
        if task and task.cancelling() > cancels:  # nats-py swallows a cancel that comes while it flushes
            raise asyncio.CancelledError

    async def request(self, subject: str, data: bytes, timeout: float, headers: Headers | None = None) -> bytes:
        answer = await self._ask(subject, data, timeout, headers)
        self._silence.note_answer(subject)
        return answer

    async def _ask(self, subject: str, data: bytes, timeout: float, headers: Headers | None) -> bytes:
        if not self.nats.is_connected or not self._up.is_set():
            await self.wait_until_up(timeout)
        asked_at = time.monotonic()
        inbox = f"{self._inbox}.{next(self._numbers)}"
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._requests[inbox] = answer, [], subject
        try:
            await self.send(subject, data, headers, inbox)
            if not self._up.is_set():  # it waited to be sent, on a link that has since been lost
                raise self._lost()
            await self.wait_for(answer, timeout)
            return answer.result()
        except Unavailable as error:
            if not isinstance(error, Denied):
                await self._note_silence(subject, asked_at)
            raise
        finally:
            del self._requests[inbox]

    async def _note_silence(self, subject: str, asked_at: float) -> None:
        if not (self.nats.is_connected and self.is_to_a_cluster) or asked_at < (self.reconnected_at or 0):
            return
        if self._silence.has_lasted(subject, asked_at, time.monotonic()):
            logger.info("this NATS server may be cut off from its cluster, so another is tried")
            await self.nats.force_reconnect()

    async def wait_for(self, future: asyncio.Future[Any], timeout: float) -> None:
        """Raises `Unavailable` after the timeout, or as soon as the connection drops."""
        timer = asyncio.get_running_loop().call_later(timeout, _fail, future, f"no answer within {timeout:g} s")
        self._interruptible.add(future)
        try:
            await future
        finally:
            timer.cancel()
            self._interruptible.discard(future)

    async def until_heard(self, ask: Callable[[], Awaitable[T]]) -> T:
        """In a cluster, the answer that a stream or consumer was made can overtake the news that it listens."""
        if not self.is_to_a_cluster:
            return await ask()
        for pause in _UNHEARD_PAUSES:
            with suppress(NoResponders):  # nobody got it, so it is safe to ask again
                return await ask()
            await asyncio.sleep(pause)
        return await ask()

    async def call(self, subject: str, data: bytes, headers: Headers | None = None) -> dict[str, Json]:
        """A request that JetStream answers."""
        timeout = _API_SECONDS + len(data) / limits.MIB
        answer: dict[str, Json] = from_json(await self._ask(subject, data, timeout, headers))
        number = answer.get("error", {}).get("err_code")
        if number in _NO_LEADER:  # no `ApiError`, which callers take for a "no" that would be the same next time
            await self._note_silence(ANYTHING, time.monotonic())  # one that is cut off has no leader for anything
            raise Unavailable(f"the NATS cluster has no leader for this ({answer['error'].get('description')})")
        self._silence.note_answer(subject)
        if number in _NO_ROOM:
            raise StoreFull(f"JetStream's storage is full ({answer['error'].get('description')})")
        if "error" in answer:
            raise ApiError(answer["error"])
        return answer

    async def write(self, subject: str, data: bytes, headers: Headers | None = None) -> dict[str, Json]:
        """A publish to a stream."""
        try:
            answer = await self.until_heard(lambda: self.call(subject, data, headers))
        except StoreFull as error:
            self.writes.found_no_room(subject, error)
            raise
        except ApiError:
            self.writes.were_answered(subject)
            raise
        except Unavailable as error:
            if self.is_up:
                self.writes.failed(subject, error)
            raise
        self.writes.were_answered(subject)
        return answer

    async def api(self, endpoint: str, body: Json = None) -> dict[str, Json]:
        return await self.call(f"{self.settings.nats_api}.{endpoint}", b"" if body is None else dumps(body))

    async def _on_reply(self, message: Msg) -> None:
        answer, parts, _ = self._requests.get(message.subject, (None, [], ""))
        if answer is None or answer.done():
            return
        headers = message.headers or {}
        if headers.get("Status") == "503":
            answer.set_exception(NoResponders("nothing on NATS answers there"))
            return
        parts.append(message.data)
        if PART_HEADER not in headers or headers[PART_HEADER] == f"{len(parts)}/{len(parts)}":
            answer.set_result(b"".join(parts))

    def _lost(self) -> Unavailable:
        return Unavailable(f"lost the connection to NATS at {self.settings.printable_url}")

    async def _on_error(self, error: Exception) -> None:
        if self._last_error is None and not hasattr(self, "nats") and self.settings.nats_wait > _SILENT_SECONDS:
            logger.warning("still trying: %s", self._why_unreachable(error))
        if self._last_error is None or not isinstance(error, ConnectionResetError | BrokenPipeError):
            self._last_error = error  # a server hangs up after it refuses, and the refusal is the cause
        if self._patience and not self._patience.expired() and "authoriz" in str(error).lower():
            self._patience.reschedule(0)  # trying again would not make the credentials right
            self._patience = None
        if self._fail_denied_requests(error) and not self._sender_token.startswith("_"):
            return  # its caller is told
        if self._up.is_set() and not isinstance(error, OSError | nats.errors.StaleConnectionError):
            logger.warning("NATS: %s", error)

    def _fail_denied_requests(self, error: Exception) -> bool:
        """NATS tells the connection of a forbidden publish, and not its request. Returns whether one was waiting."""
        if (denied := _DENIED.search(str(error))) is None:
            return False
        found = False
        for answer, _, subject in self._requests.values():
            if subject.lower() == denied[1] and not answer.done():
                answer.set_exception(Denied(f"NATS does not let this user publish to {subject}"))
                found = True
        return found

    async def _on_disconnected(self) -> None:
        if self._up.is_set() and not self.closing:
            logger.info("%s", self._lost())
        self._up.clear()
        for future in self._interruptible:
            _fail(future, self._lost().message)

    async def _on_reconnected(self) -> None:
        logger.info("connected to NATS again")
        self._silence.forget()
        self.reconnected_at = time.monotonic()
        self._up.set()

    async def _on_closed(self) -> None:
        if hasattr(self, "nats"):
            self.closed.set()


async def _stop_trying(attempts: asyncio.Future[Any]) -> None:
    """One cancel is not enough: Python 3.11's `wait_for` drops one that comes as an attempt ends."""

    def cancel() -> None:
        if attempts.cancel():
            attempts.get_loop().call_later(0.05, cancel)

    cancel()
    await asyncio.wait([attempts])


async def _abandon(connecting: asyncio.Future[Link]) -> None:
    await _stop_trying(connecting)
    if not connecting.cancelled() and connecting.exception() is None:  # it got through at the last moment
        with suppress(*LINK_ERRORS):
            await connecting.result().close()


def _size_of(headers: Headers | None) -> int:
    """On the wire: a version line, a `name: value` line for each, and a blank line."""
    if not headers:
        return 0
    return sum(len(name) + len(value) + 4 for name, value in headers.items()) + 12


@lru_cache(maxsize=8)
def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))


def _fail(future: asyncio.Future[Any], message: str) -> None:
    if not future.done():
        future.set_exception(Unavailable(message))

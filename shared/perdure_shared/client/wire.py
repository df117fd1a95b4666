"""Commands with their receipts, and queries with their answers, through outages and restarts."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Self, TypeVar

from pydantic_core import from_json

from perdure_shared.aio.tasks import wait_for_event
from perdure_shared.client.outgoing import Outgoing
from perdure_shared.domain.address import ALL, RUNTIME, escape
from perdure_shared.domain.kinds import service_of
from perdure_shared.errors import (
    Declined,
    Denied,
    NoResponders,
    NotServed,
    PerdureError,
    Refusal,
    StoreFull,
    Unavailable,
)
from perdure_shared.jetstream.writes import LOOK_AT_NATS
from perdure_shared.ports import Bus, Clock, Entropy, Message
from perdure_shared.settings import Settings
from perdure_shared.telemetry import tracing
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.subjects import Subjects

T = TypeVar("T")

LONG_POLL_SECONDS = 5
_QUICK_TRIES = 15


class Wire:
    def __init__(self, bus: Bus, settings: Settings, on_behalf_of: str | None, clock: Clock, entropy: Entropy) -> None:
        self.clock = clock
        self.entropy = entropy
        self._bus = bus
        self._subjects = Subjects(settings.namespace)
        self._sender = escape(settings.sender)
        self._timeout = settings.timeout
        self._origin = self  # which has the connection
        self.closed = False
        self.tenant = settings.tenant
        self.principal = on_behalf_of or settings.sender
        self._on_behalf_of = on_behalf_of

    def acting_as(self, principal: str, tenant: str | None) -> Self:
        twin = copy.copy(self)
        twin.principal = twin._on_behalf_of = principal
        twin.tenant = tenant or self.tenant
        return twin

    async def command(
        self, kind: str, name: str, verb: str, body: Mapping[str, Json], request_id: str | None = None
    ) -> dict[str, Json]:
        with tracing.span(f"send {verb} {name}", kind="PRODUCER"):
            return await self._command(kind, name, verb, body, request_id or self.entropy.new_id())

    async def _command(
        self, kind: str, name: str, verb: str, body: Mapping[str, Json], request_id: str
    ) -> dict[str, Json]:
        """A receipt can be lost, so the command is repeated until one comes. Its request id makes that harmless."""
        self._check_open()
        receipts: list[bytes] = []
        arrived = asyncio.Event()
        subject = self._subjects.command(self._sender, kind, name, verb)
        outgoing = Outgoing(self._bus, subject, request_id, self._encode({**body, "request_id": request_id}))

        def receive(message: Message) -> None:
            if not outgoing.is_asked_for_again(message.data):
                self._on_receipt(request_id, message.data)
                receipts.append(message.data)
            arrived.set()

        unsubscribe = await self._bus.subscribe(self._subjects.reply(self._sender, request_id), receive)
        try:
            is_stored, problem = await self._send_until_answered(outgoing, receipts, arrived)
        finally:
            await unsubscribe()
        if receipts:
            return _accepted(receipts[0])
        if is_stored:
            problem = f"{await self.nobody_serves(kind, name)}. The command is queued, and runs once a service takes it"
        elif problem.startswith("no answer"):
            problem = f"NATS did not store it ({problem}); {LOOK_AT_NATS}"
        raise Unavailable(f"no receipt for {verb} within {self._timeout:g} s: {problem}")

    async def _send_until_answered(
        self, outgoing: Outgoing, receipts: list[bytes], arrived: asyncio.Event
    ) -> tuple[bool, str]:
        """Or until the timeout. Returns whether the command was stored, and the last thing that went wrong."""
        # The server drops a second copy with this id, which could otherwise act after the first was refused.
        once = {"Nats-Msg-Id": self.entropy.new_id()}
        deadline = self.clock.monotonic() + self._timeout
        patience = 1.0
        problem = ""
        is_stored = may_be_stored = False
        stored_since = self._bus.reconnected_at
        while not receipts and (left := deadline - self.clock.monotonic()) > 0:
            try:
                self._check_open()
                arrived.clear()
                if is_stored and stored_since == self._bus.reconnected_at:
                    await outgoing.probe()
                else:  # after an outage the queue itself may be new, so the command is stored again
                    await outgoing.store(tracing.headers() | once)
                    stored_since = self._bus.reconnected_at
                is_stored = True
                patience = min(patience * 2, 16)
                await wait_for_event(arrived, min(patience, left))
            except Unavailable as error:
                if isinstance(error, StoreFull | Denied) and not is_stored:
                    if may_be_stored:
                        raise Unavailable(f"{error.message}. An earlier try had no answer, and may run") from None
                    raise
                may_be_stored = may_be_stored or not isinstance(error, Declined | NoResponders)
                problem = error.message
                await wait_for_event(arrived, 0.1)
        return is_stored, problem

    def _on_receipt(self, request_id: str, receipt: bytes) -> None:
        """A simulation keeps them, to see that they hold."""

    async def query(
        self, kind: str, name: str, verb: str, body: Mapping[str, Json], *, timeout: float | None = None
    ) -> dict[str, Json]:
        """Asks again while no service answers. A timeout of `math.inf` outlasts any outage."""
        data = self._encode(body)
        subject = self._subjects.query(self._sender, kind, name, verb)
        wait = body.get("wait") or 0
        patience = 2.0
        quick_tries = _QUICK_TRIES if body.get("wait") else 0
        deadline = self.clock.monotonic() + (self._timeout if timeout is None else timeout)
        while True:
            self._check_open()
            asked_at = self.clock.monotonic()
            try:
                return _accepted(await self._bus.request(subject, data, wait + patience))
            except Unavailable as error:
                if self.clock.monotonic() >= deadline or isinstance(error, Denied):
                    if isinstance(error, NoResponders) and verb != "names":
                        raise await self.nobody_serves(kind, name) from None
                    # From another NATS account, a subject that nobody hears gives silence and no error.
                    is_silence = verb == "describe" and not isinstance(error, Denied)
                    if is_silence and isinstance(why := await self.nobody_serves(kind, name), NotServed):
                        raise why from None
                    raise
            was_silent = self.clock.monotonic() - asked_at > wait + patience / 2
            if was_silent and quick_tries:  # until a cluster misses a frozen server, it sends some queries there
                data = self._encode({**body, "wait": 0})
                wait = 0
                quick_tries -= 1
            elif was_silent:  # it may be slow, rather than absent
                patience = min(patience * 2, 60)
            await asyncio.sleep(0.1)

    async def follow(self, kind: str, name: str, verb: str, body: Mapping[str, Json]) -> dict[str, Json]:
        """One long poll, of something known to exist."""
        return await self.query(kind, name, verb, {**body, "wait": LONG_POLL_SECONDS}, timeout=math.inf)

    async def within(self, timeout: Duration | None, work: Callable[[], Awaitable[T]]) -> T:
        """Raises `TimeoutError`."""
        async with asyncio.timeout(None if timeout is None else seconds(timeout, "timeout")):
            return await work()

    async def nobody_serves(self, kind: str, name: str) -> NoResponders:
        if name == ALL:
            service = "notifier" if kind == "schedule" else "console"
            return NoResponders(f"this list comes from the {service} service, and it is not running")
        if name == RUNTIME:
            return NoResponders("the notifier service has the schedules, and it does not answer")
        with suppress(PerdureError):
            served = (await self.query(kind, ALL, "names", {}, timeout=0))["names"]
            if name in served:
                return NoResponders(f"the {service_of(kind)} service is slow to answer")
            article = "an" if kind == "agent" else "a"
            return NotServed(
                f"no service has {article} {kind} named {name!r} (there is: {', '.join(served) or 'none'})"
            )
        return NoResponders(f"no {service_of(kind)} service is running, so there is no {kind} {name!r}")

    def _check_open(self) -> None:
        if self._origin.closed:
            raise PerdureError(
                "this handle's client is closed; get the handle again from a client that is open", code="invalid"
            )

    def _encode(self, body: Mapping[str, Json]) -> bytes:
        fields = {**body, "tenant": body.get("tenant") or self.tenant}
        if self._on_behalf_of is not None:
            fields["on_behalf_of"] = self._on_behalf_of
        try:
            return dumps({name: value for name, value in fields.items() if value is not None})
        except ValueError as error:
            raise Refusal("invalid", f"cannot be sent as JSON: {error!a:.200}") from None


def _accepted(data: bytes) -> dict[str, Json]:
    answer: dict[str, Json] = from_json(data)
    if answer["ok"]:
        return answer
    code = answer["error"]["code"]
    message = answer["error"]["message"]
    raise Unavailable(message) if code == "unavailable" else Refusal(code, message)

"""The bus, as one signed-in person has it; and what a request's path and headers mean there."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, TypeVar
from urllib.parse import unquote

from fastapi import Depends, Header, Query, Request
from pydantic import AfterValidator

from perdure_console.app import ConsoleService
from perdure_shared.client import removed
from perdure_shared.client.schedule import subject_of
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import ALL, CONSOLE, REMOVED, RUNTIME, Address, check_name, check_tenant
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.kinds import Kind
from perdure_shared.errors import Denied, NoResponders, NotServed, Refusal, Unavailable
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import owner_of

T = TypeVar("T")
Fields = dict[str, Json]

_PATIENCE_SECONDS = 2
_INDEX_SECONDS = 8


class Session:
    def __init__(self, wire: Wire, service: ConsoleService, person: str, key: str | None) -> None:
        self.wire = wire
        self.service = service
        self.person = person
        self.key = key

    async def caller(self) -> Caller:
        """As the services will see this person."""
        world = self.service.world
        return await world.access.caller(CONSOLE, self.person, world.clock.now(), tenant=self.wire.tenant)

    async def index(self) -> sqlite3.Connection:
        """With all that the log has now."""
        try:
            async with asyncio.timeout(_INDEX_SECONDS):
                await self.service.catch_up()
        except TimeoutError:
            raise Unavailable("the console's index has not caught up with the log yet") from None
        return self.service.index.db

    async def ask(self, kind: str, name: str, verb: str, /, **body: Json) -> Fields:
        name = name if name in (ALL, RUNTIME) else check_name(name, kind)
        answer = await _patiently(lambda timeout: self.wire.query(kind, name, verb, body, timeout=timeout))
        del answer["ok"]
        return answer

    async def ask_once(self, kind: str, name: str, verb: str, /, **body: Json) -> Fields | None:
        """For what a page can do without. None if no service answers."""
        try:
            return await self.wire.query(kind, name, verb, body, timeout=0)
        except Unavailable:
            return None

    async def is_removed(self, kind: str, name: str) -> bool:
        return await removed.is_removed(self.wire, kind, name)

    async def describe(self, kind: str, name: str) -> Fields:
        return await self.ask(kind, check_name(name, kind), "describe")

    async def tell(self, kind: str, name: str, verb: str, /, **body: Json) -> Fields:
        """Only what some service has, since a command for any other name would wait in its queue for ever."""
        name, more = await removed.route_to_end(self.wire, kind, name, verb)
        if name not in (RUNTIME, REMOVED):
            await self.describe(kind, name)
        request_id = None if self.key is None else digest(self.person, self.key)
        receipt = await self.wire.command(kind, name, verb, body | more, request_id)
        del receipt["ok"]
        return receipt

    async def ask_about(self, address: Address, verb: str, /, **body: Json) -> Fields:
        return await self.ask(address.kind, address.name, verb, **body, **naming(address))

    async def tell_about(self, address: Address, verb: str, /, **body: Json) -> Fields:
        return await self.tell(address.kind, address.name, verb, **body, **naming(address))

    async def approval(self, id: str) -> Fields:
        owner = owner_of(id, "approval")
        return await self.ask(owner.kind, owner.name, "approval", approval=id)

    async def decide(self, id: str, verb: str, **body: Json) -> Fields:
        owner = owner_of(id, "approval")
        return await self.tell(owner.kind, owner.name, verb, approval=id, **body)

    async def control_schedule(self, name: str, verb: str, **body: Json) -> Fields:
        subject, naming = await _patiently(partial(subject_of, self.wire, check_name(name, "schedule")))
        return await self.tell("schedule", subject, verb, **naming, **body)

    async def settle(self, id: str, **verdict: Json) -> Fields:
        owner = owner_of(id, "action")
        return await self.tell(owner.kind, owner.name, "settle", action=id, **verdict)

    async def inbox(self) -> tuple[Fields, Fields]:
        approvals = await self.ask("agent", ALL, "approvals", decidable=True, limit=50)
        return approvals, await self.ask("agent", ALL, "in_doubt", decidable=True, limit=50)


async def _patiently(ask: Callable[[float], Awaitable[T]]) -> T:
    """`ask` is given a timeout. A service that is busy is waited for longer than one that is not there."""
    try:
        return await ask(0)
    except NotServed as error:
        raise Refusal("not_found", error.message) from None
    except NoResponders:
        return await ask(_PATIENCE_SECONDS)
    except Denied:
        raise
    except Unavailable:
        return await ask(5 * _PATIENCE_SECONDS)


def naming(address: Address) -> dict[str, str]:
    return {"id" if address.kind == "workflow" else "conversation": address.id}


async def _session(
    request: Request,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
    tenant: Annotated[str | None, Query(description="For staff: the tenant to act in.")] = None,
) -> Session:
    wire: Wire = request.app.state.wire_for(request.state.person)
    wire.tenant = request.state.tenant = check_tenant(tenant or None)
    return Session(wire, request.app.state.service, request.state.person, idempotency_key)


def _address(kind: Kind) -> Callable[..., Awaitable[Address]]:
    async def read(request: Request, name: str, id: str) -> Address:
        dots = request.query_params.get("id", "")  # see `path_of`
        id = dots if id == "-" and dots in (".", "..") else unquote(id)
        return Address(kind, check_name(name, kind), id, request.query_params.get("tenant") or None)

    return read


InSession = Annotated[Session, Depends(_session)]
TheRun = Annotated[Address, Depends(_address("workflow"))]
TheConversation = Annotated[Address, Depends(_address("agent"))]
Id = Annotated[str, AfterValidator(unquote)]  # in a path, which `Auth` leaves escaped, as an id may hold a slash

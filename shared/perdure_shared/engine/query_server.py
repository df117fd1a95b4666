"""Request and reply: reading a question, and sending its answer only to an inbox."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from perdure_shared.domain.identity import Caller
from perdure_shared.errors import PerdureError, Refusal, Unavailable
from perdure_shared.ports import PART_HEADER, PARTS_HEADER, Message
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.commands import Body, refusal_body
from perdure_shared.wire.inbound import Envelope
from perdure_shared.world import World

logger = logging.getLogger("perdure")

Reply = BaseModel | dict[str, Json]
Handler = TypeVar("Handler", bound=Callable[[Any, Caller], Awaitable[Reply]])


@dataclass(frozen=True)
class Query:
    body: type[Body]
    answer: Callable[[Any, Caller], Awaitable[Reply]]


@dataclass(frozen=True)
class Question:
    message: Message
    envelope: Envelope
    body: Body | PerdureError


class Queries:
    """The queries under one subject, by verb. FastStream subscribes to it, or else the simulator does."""

    def __init__(self, world: World, subject: str, verbs: Mapping[str, Query] | None = None) -> None:
        self.subject = subject
        self.verbs = dict(verbs or {})
        self._world = world

    def subscriber(self, verb: str) -> Callable[[Handler], Handler]:
        """A query is validated as the type of the handler's first parameter. The second is its caller."""

        def subscribe(handler: Handler) -> Handler:
            first = next(iter(inspect.signature(handler).parameters.values()))
            self.verbs[verb] = Query(first.annotation, handler)
            return handler

        return subscribe

    def read(self, message: Message) -> Question:
        envelope = Envelope.of(message.subject)
        try:
            if (query := self.verbs.get(envelope.verb)) is None:
                raise envelope.unknown_verb(self.verbs)
            return Question(message, envelope, envelope.body(query.body, envelope.fields(message.data)))
        except PerdureError as refusal:
            return Question(message, envelope, refusal)

    async def answer(self, question: Question) -> None:
        is_echo = PART_HEADER in question.message.headers
        if not is_echo and self._world.subjects.is_inbox(question.message.reply, question.envelope.sender_token):
            await self._send(question.message, dumps(await self._answer(question)))

    async def _answer(self, question: Question) -> Mapping[str, Json]:
        body, sender = question.body, question.envelope.sender
        if isinstance(body, PerdureError):
            return refusal_body(body)
        try:
            caller = await self._world.access.caller(
                sender, body.on_behalf_of, self._world.clock.now(), tenant=body.tenant, implied=body.implied_tenant()
            )
            answer = await self.verbs[question.envelope.verb].answer(body, caller)
            return {"ok": True, **{name: it for name, it in dict(answer).items() if (name, it) != ("tenant", None)}}
        except PerdureError as refusal:
            return refusal_body(refusal)
        except Exception:
            logger.exception("query %s failed", question.message.subject)
            return refusal_body(Unavailable("the service failed on this query; its log says why"))

    async def _send(self, request: Message, data: bytes) -> None:
        bus = self._world.bus
        if len(data) > bus.max_bytes and PARTS_HEADER not in request.headers:
            advice = f"the answer is {len(data):,} bytes; send the header {PARTS_HEADER}: yes to get it in parts"
            data = dumps(refusal_body(Refusal("too_large", advice)))
        if len(data) <= bus.max_bytes:
            return await bus.publish(request.reply, data)
        starts = range(0, len(data), bus.max_bytes)
        for number, start in enumerate(starts, 1):
            await bus.publish(
                request.reply, data[start : start + bus.max_bytes], {PART_HEADER: f"{number}/{len(starts)}"}
            )

"""From a delivery to a command: its body, wherever that is kept, and its verb."""

from collections.abc import Mapping

from perdure_shared.domain.address import Address
from perdure_shared.engine.incoming import Incoming
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Newer, Refusal
from perdure_shared.store import commits
from perdure_shared.store.aside import leave_to_newer
from perdure_shared.store.repository import A
from perdure_shared.wire import uploads
from perdure_shared.wire.commands import Command
from perdure_shared.world import World


async def body_of(world: World, incoming: Incoming) -> bytes | None:
    """None if it was sent in parts, and they are gone."""
    if (parts := uploads.parts_subject(incoming.delivery.subject, incoming.delivery.headers)) is not None:
        return await uploads.body_from_parts(world.commands, parts)
    stored = incoming.delivery.headers.get(commits.PAYLOAD_HEADER)
    if incoming.envelope.from_service and stored:
        return await commits.load_payload(world.payloads, *stored.rsplit("/", 1))
    return incoming.delivery.data


async def read_command(
    world: World, incoming: Incoming, verbs: Mapping[str, Verb[A]], queue: Address
) -> tuple[Verb[A], Command]:
    """What only a newer release understands is reported under `queue`."""
    envelope = incoming.envelope
    try:
        if (verb := verbs.get(envelope.verb)) is None:
            raise envelope.unknown_verb([word for word, it in verbs.items() if not it.internal])
        if verb.internal and not envelope.from_service:
            raise Refusal("forbidden", f"only services may send {envelope.verb!r}")
        command = envelope.body(verb.body, incoming.fields)
        if envelope.from_service and command.tenant is not None and not world.access.has_tenants:
            raise Newer(f"{envelope.verb} is for a tenant, which only a later deploy has")
        return verb, command
    except Newer as unknown:
        raise await leave_to_newer(world, queue.key, f"{queue.kind} {queue.name!r}: {unknown}") from None

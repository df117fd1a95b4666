"""Rejecting and cancelling work whose workflow or agent a deploy has removed."""

from contextlib import suppress

from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import ALL, REMOVED
from perdure_shared.errors import NotServed, Unavailable
from perdure_shared.values.json import Json

_ASKING_SECONDS = 2


async def is_removed(wire: Wire, kind: str, name: str) -> bool:
    """Whether its service runs, and does not have it."""
    try:
        await wire.query(kind, name, "describe", {}, timeout=0)
    except Unavailable as error:
        return isinstance(error, NotServed)
    return False


async def route_to_end(wire: Wire, kind: str, name: str, verb: str) -> tuple[str, dict[str, Json]]:
    """The name for the command's subject, and what its body needs besides. A mistyped name stays as it is."""
    if verb not in ("reject", "cancel") or not await is_removed(wire, kind, name):
        return name, {}
    if verb == "reject":  # its name is from the id of an approval
        return REMOVED, {}
    with suppress(Unavailable):
        if (await wire.query(kind, ALL, "list", {"name": name, "limit": 1}, timeout=_ASKING_SECONDS))["items"]:
            return REMOVED, {kind: name}
    return name, {}

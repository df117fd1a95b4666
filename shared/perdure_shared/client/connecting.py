"""From a client's arguments to its connection."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from perdure_shared.domain.address import check_tenant, escape
from perdure_shared.errors import Refusal
from perdure_shared.settings import Settings
from perdure_shared.values.durations import Duration

if TYPE_CHECKING:
    from perdure_shared.jetstream.bus import NatsBus

FilePath = str | PathLike[str]

_CREDENTIALS = ("nats_user", "nats_password", "nats_creds", "nats_nkey")


def settings_of(
    nats_url: str | None,
    sender: str | None,
    namespace: str | None,
    timeout: Duration | None,
    tenant: str | None,
    password: str | None,
    creds: FilePath | None,
    nkey: FilePath | None,
) -> Settings:
    """Any credential that is given replaces all of the environment's, which in a step are the service's own."""
    given = [it for it in (password, creds, nkey) if it is not None]
    if len(given) > 1:
        raise Refusal("invalid", "give only one of password=, creds= and nkey=")
    if password is not None and not (isinstance(password, str) and password):
        raise Refusal("invalid", "password: give text that is not empty")
    for name, path in (("creds", creds), ("nkey", nkey)):
        if path is not None and not _is_file(path):  # not quoted, as it may be the secret itself
            raise Refusal("invalid", f"{name}: give the path of a file that exists")
    settings = Settings.load(
        without=_CREDENTIALS if given or "@" in str(nats_url) else (),
        nats_url=nats_url,
        sender=sender,
        namespace=namespace,
        timeout=timeout,
        tenant=check_tenant(tenant),
        nats_password=password,
        nats_creds=creds,
        nats_nkey=nkey,
    )
    if settings.sender.startswith("_"):
        raise Refusal("invalid", "sender: names that begin with _ are the services' own")
    if creds is not None or nkey is not None:
        _check_file(settings, "nkey" if creds is None else "creds")
    return settings


def _check_file(settings: Settings, argument: str) -> None:
    """Here, where the error can name the argument and not its variable."""
    from perdure_shared.jetstream.security import security_options

    try:
        security_options(settings, settings.sender)
    except Refusal as refusal:
        raise Refusal("invalid", refusal.message.replace(f"PERDURE_NATS_{argument.upper()}", argument)) from None


def _is_file(path: FilePath) -> bool:
    try:
        return Path(path).is_file()
    except (OSError, TypeError):
        return False


async def connect(settings: Settings) -> "NatsBus":
    from perdure_shared.jetstream.bus import NatsBus  # here, so that importing a workflow does not import NATS
    from perdure_shared.jetstream.connection import Connection

    sender = escape(settings.sender)
    connection = Connection(settings, sender)
    await connection.open(settings.nats_wait)
    return NatsBus(connection, sender)

"""How a connection proves who it is: by a password, a creds file or an NKey, and over TLS."""

import re
import ssl
from importlib.util import find_spec
from typing import Any

from perdure_shared.errors import Refusal
from perdure_shared.settings import Settings

_SEED = re.compile(r"^SU[A-Z2-7]{56}$", re.MULTILINE)
_JWT = re.compile(r"^eyJ[\w.-]+$", re.MULTILINE)


def security_options(settings: Settings, sender_token: str) -> dict[str, Any]:
    """For nats-py. No message here quotes a file, as it holds a secret."""
    options: dict[str, Any] = {}
    if settings.nats_creds is not None:
        from nats.aio.client import RawCredentials

        jwt, seed = (_find(settings, "nats_creds", pattern) for pattern in (_JWT, _SEED))
        parts = [
            f"-----BEGIN {it}-----\n{value}\n------END {it}------\n"
            for it, value in (("NATS USER JWT", jwt), ("USER NKEY SEED", seed))
        ]
        options["user_credentials"] = RawCredentials("\n".join(parts))
    elif settings.nats_nkey is not None:
        options["nkeys_seed_str"] = _find(settings, "nats_nkey", _SEED)
    elif settings.nats_password is not None:
        options |= {"user": settings.nats_user or sender_token, "password": settings.nats_password.get_secret_value()}
    if wants_tls(settings):
        try:
            options["tls"] = context = ssl.create_default_context(cafile=settings.nats_tls_ca)
            if settings.nats_tls_cert is not None:
                context.load_cert_chain(settings.nats_tls_cert, settings.nats_tls_key, password="")
        except OSError as error:
            raise Refusal("invalid", f"PERDURE_NATS_TLS_*: cannot load the certificates: {error}") from None
    if settings.nats_tls_first:
        options["tls_handshake_first"] = True
    if any(url.startswith(("ws://", "wss://")) for url in settings.servers) and find_spec("aiohttp") is None:
        raise Refusal("invalid", "PERDURE_NATS_URL is a WebSocket: install Perdure with its websocket extra")
    return options


def wants_tls(settings: Settings) -> bool:
    is_asked_for = settings.nats_tls_ca or settings.nats_tls_cert or settings.nats_tls_first
    return bool(is_asked_for) or settings.nats_url.startswith(("tls://", "wss://"))


def _find(settings: Settings, field: str, pattern: re.Pattern[str]) -> str:
    try:
        lines = getattr(settings, field).read_text("utf-8-sig", errors="replace").split()
    except OSError as error:
        raise Refusal("invalid", f"PERDURE_{field.upper()}: {error.strerror}") from None
    if (found := pattern.search("\n".join(lines))) is None:
        raise Refusal(
            "invalid", f"PERDURE_{field.upper()}: the file has no user {'seed' if pattern is _SEED else 'JWT'}"
        )
    return found[0]

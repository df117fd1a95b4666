"""The folder that `perdure secure` writes: a file for each user, the key of the store, and what the server reads."""

import json
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dotenv import dotenv_values

from perdure.audit.exports import private
from perdure.hosting.package_data import MOUNTED_IN_NATS
from perdure.operations.securing import (
    OUR_USERS,
    READER,
    READERS_LINE,
    SERVICE_USERS,
    Readers,
    password_variable,
    server_config,
)
from perdure_shared.domain.address import escape, unescape
from perdure_shared.errors import Refusal
from perdure_shared.values.json import digest
from perdure_shared.wire.subjects import Subjects

KEY_FILE = "jetstream.key"

_PUBLIC_KEY = re.compile(r"U[A-Z2-7]{55}")
_PASSWORD = "PERDURE_NATS_PASSWORD"
_KEY = "JETSTREAM_KEY"
_ENCRYPTED = f"# The store is encrypted with the key in {KEY_FILE}.\n"


class Written(NamedTuple):
    new_users: list[str]
    has_new_key: bool


def can_be_a_sender(name: str) -> bool:
    is_reserved = name.startswith("_") or name in (*OUR_USERS, "nats")
    return not is_reserved and re.fullmatch(r"[\w@.+-]{1,64}", name) is not None


def namespace_in(folder: Path) -> str | None:
    """The one that the services have been given, or else any user."""
    paths = sorted(folder.glob("*.env"), key=lambda it: not it.name.startswith("_"))
    return next(filter(None, (variables(it).get("PERDURE_NAMESPACE") for it in paths)), None)


def write(folder: Path, subjects: Subjects, senders: Iterable[str], channels: Readers | None) -> Written:
    """Each user keeps its password for as long as its file exists.

    `channels` are subjects, with their readers. Without them, they stay as they are.
    """
    # All that can be refused comes first, so that a mistake changes nothing.
    added = dict(map(_sender, senders))
    earlier = (folder / "auth.conf").read_text("utf-8-sig") if (folder / "auth.conf").exists() else None
    channels = _channels_in(earlier or "") if channels is None else channels
    readers = {subject: names for subject, names in channels.items() if names}
    known = {path.stem: variables(path) for path in sorted(folder.glob("*.env"))}
    of_the_server = known.pop("nats", {})
    key, has_new_key = _store_key(folder, earlier, of_the_server)
    nkeys = {path.stem: _nkey_in(path) for path in sorted(folder.glob("*.nkey"))}
    nkeys |= {name: nkey for name, nkey in added.items() if nkey is not None}
    for name in known.keys() - {*SERVICE_USERS, *OUR_USERS, *nkeys, *added}:
        if not name.startswith(READER):
            _check_file_of_sender(folder / f"{name}.env", earlier or "")

    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / ".gitignore").write_text("*\n")
    if key:
        _touch(folder / KEY_FILE).write_text(f"{key}\n")
    for name, nkey in nkeys.items():
        (folder / f"{name}.nkey").write_text(nkey)
        (folder / f"{name}.env").unlink(missing_ok=True)  # or its password would come back once the NKey is removed
    wanted = {*known, *added, *SERVICE_USERS, "admin", "auditor", *(["listener"] if channels else [])}
    wanted |= {READER + name for names in readers.values() for name in names}
    passwords = {name: known.get(name, {}).get(_PASSWORD) or "" for name in sorted(wanted - nkeys.keys())}
    new_users = [name for name, password in passwords.items() if not password]
    passwords |= {name: _give_password(folder / f"{name}.env", name, subjects) for name in new_users}

    outsiders = {name: None for name in passwords if not name.startswith("_") and name not in OUR_USERS}
    config = server_config(subjects, outsiders | dict(sorted(nkeys.items())), list(channels), readers)
    if key:
        config += _ENCRYPTED
    route_password = of_the_server.get("ROUTE_PASSWORD") or _password()
    _touch(folder / "nats.env").write_text(_server_variables(passwords, route_password, key, config))
    (folder / "auth.conf").write_text(config)
    _let_containers_read(folder)
    return Written(new_users, has_new_key)


def variables(path: Path) -> dict[str, str]:
    try:
        found = dotenv_values(path, interpolate=False, encoding="utf-8-sig")
    except UnicodeError:
        raise Refusal("invalid", f"{path} is not UTF-8, so Compose could not read it either") from None
    return {name: value for name, value in found.items() if value is not None}


def _sender(given: str) -> tuple[str, str | None]:
    name, equals, nkey = given.rpartition("=") if "=" in given else (given, "", "")
    if not can_be_a_sender(name):
        problem = "it is reserved, or has more than letters, digits and _@.+-"
        raise Refusal("invalid", f"{name!r:.80} cannot be a sender: {problem}")
    if equals and not _PUBLIC_KEY.fullmatch(nkey):
        raise Refusal("invalid", f"sender {name!r}: after = must come a user's public NKey, which begins with U")
    return escape(name), nkey or None


def _check_name(path: Path) -> None:
    if escape(name := unescape(path.stem)) != path.stem or not can_be_a_sender(name):
        raise Refusal("invalid", f"{path} is not named after a sender: move it out of that folder")


def _nkey_in(path: Path) -> str:
    _check_name(path)
    if not _PUBLIC_KEY.fullmatch(nkey := path.read_text("utf-8-sig", errors="replace").strip()):
        raise Refusal("invalid", f"{path} must hold a user's public NKey, which begins with U")
    return nkey


def _check_file_of_sender(path: Path, earlier: str) -> None:
    """Release 0.1 left a sender's password behind when it was given an NKey."""
    _check_name(path)
    if any("{nkey: " in line and f".query.{path.stem}.>" in line for line in earlier.splitlines()):
        advice = f"delete it too, or keep it with --sender {unescape(path.stem)}"
        raise Refusal("conflict", f"this sender's NKey is gone, but {path} would still let it in: {advice}")


def _channels_in(config: str) -> Readers:
    listener = re.search(r'\{user: "listener", .*permissions: (.*)\}$', config, re.MULTILINE)
    line = re.search(rf"^{READERS_LINE}(.*)$", config, re.MULTILINE)
    readers = json.loads(line[1]) if line else {}
    return {it: readers.get(it, []) for it in json.loads(listener[1])["subscribe"]["allow"]} if listener else {}


def _store_key(folder: Path, earlier: str | None, of_the_server: dict[str, str]) -> tuple[str, bool]:
    """And whether it is new. A store must never meet another key than its own: see deploy/nats-start.sh."""
    path = folder / KEY_FILE
    config = folder.parent / "nats.conf"
    in_use = of_the_server.get(_KEY, '""')
    takes_a_key = not config.exists() or f"${_KEY}" in config.read_text("utf-8-sig")  # release 0.1's does not
    if not path.exists():
        if in_use != '""' or _ENCRYPTED in (earlier or ""):
            raise Refusal("not_found", f"the store is encrypted, and {path} is missing: put your copy back")
        is_new = earlier is None and not of_the_server and takes_a_key
        return (_password(), True) if is_new else ("", False)
    key = path.read_text("utf-8-sig").strip()  # an empty file asks for none
    if of_the_server and in_use != _quoted(key).strip("'"):
        advice = "undo that; to change the key, restore an export into a new deployment"
        raise Refusal("conflict", f"{path} is not the key that the store has: {advice}")
    if key and not takes_a_key:
        raise Refusal("conflict", f"{config} takes no key: copy the deploy/ and compose.yaml of a new `perdure init`")
    return key, False


def _server_variables(passwords: dict[str, str], route_password: str, key: str, config: str) -> str:
    lines = {password_variable(name): _quoted(password) for name, password in passwords.items()}
    lines["ROUTE_PASSWORD"] = _quoted(route_password)
    for number, host in enumerate(("nats", "nats-2", "nats-3"), 1):
        lines[f"ROUTE_{number}"] = f"'\"nats://route:{route_password}@{host}:6222\"'"
    lines[_KEY] = _quoted(key)
    # Compose makes a container again when its variables change, but not when a mounted file does.
    lines["AUTH_DIGEST"] = f"of-{digest(config)}"
    return "".join(f"{name}={value}\n" for name, value in lines.items())


def _quoted(secret: str) -> str:
    """NATS reads a variable as configuration. The outer quotes are for Compose."""
    if re.fullmatch(r"p[0-9a-f]+", secret):
        return secret
    escaped = "".join(chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in secret.encode())
    return f"'\"{escaped}\"'"


def _password() -> str:
    return f"p{secrets.token_hex(24)}"  # a letter first, or NATS would read it as a number


def _give_password(path: Path, user: str, subjects: Subjects) -> str:
    """Whatever else the file has stays."""
    lines = {"PERDURE_NAMESPACE": subjects.namespace, _PASSWORD: _password()}
    if not user.startswith("_"):
        lines["PERDURE_SENDER"] = unescape(user)
    if user == "auditor":
        lines["PERDURE_NATS_API"] = f"{subjects.namespace}.audit"
    kept = _touch(path).read_text("utf-8-sig").splitlines()
    path.write_text("".join(f"{line}\n" for line in (*kept, *(f"{name}={it}" for name, it in lines.items()))), "utf-8")
    return lines[_PASSWORD]


def _let_containers_read(folder: Path) -> None:
    """They run as another user, whatever the umask was that these were written under. None holds a secret."""
    shipped = (folder.parent / name for name in MOUNTED_IN_NATS)
    for path in (folder / "auth.conf", _touch(folder / "console-tokens"), *filter(Path.exists, shipped)):
        if (mode := path.stat().st_mode) & 0o044 != 0o044:
            path.chmod(mode | 0o044)


def _touch(path: Path) -> Path:
    os.close(private(str(path), os.O_CREAT | os.O_WRONLY))
    return path

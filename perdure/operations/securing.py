"""The NATS users of a deployment, and what each may do.

Senders and the auditor are in an account of their own. NATS does not check a reply subject, so within JetStream's
account anyone who may publish at all could have the answer sent to the API that purges the log.
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from perdure.audit.exports import private
from perdure_shared.domain.address import escape, unescape
from perdure_shared.domain.kinds import KINDS
from perdure_shared.errors import Refusal
from perdure_shared.jetstream.streams import stream_names
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.subjects import Subjects

Permissions = dict[str, list[str]]

_PUBLIC_KEY = re.compile(r"U[A-Z2-7]{55}")
_OURS = ("admin", "auditor", "listener")


def _services(subjects: Subjects, channels: list[str]) -> dict[str, Permissions]:
    ns, bucket = subjects.namespace, subjects.stream("PAYLOADS")
    log, payloads, chunks = subjects.stream("LOG"), f"OBJ_{bucket}", subjects.stream("CHUNKS")
    commands = subjects.stream("CMD")

    def api(endpoints: str, *streams: str) -> list[str]:
        return [f"$JS.API.{endpoint.format(stream)}" for endpoint in endpoints.split() for stream in streams]

    def consuming(*names: str) -> list[str]:
        streams = [subjects.stream(name) for name in names]
        acks = [f"$JS.ACK.{version}{stream}.>" for stream in streams for version in ("", "*.*.")]
        return acks + api(
            "CONSUMER.DURABLE.CREATE.{}.* CONSUMER.INFO.{}.* CONSUMER.MSG.NEXT.{}.* STREAM.MSG.GET.{}", *streams
        )

    def commanded(service: str) -> list[str]:
        return [kind for kind, it in KINDS.items() if it.takes_commands and service in it.writers]

    def owning(service: str) -> list[str]:
        own = [f"{ns}.log.{kind}.>" for kind, it in KINDS.items() if service in it.writers]
        own += [f"{ns}.{token}.{kind}.>" for kind in commanded(service) for token in ("work", "changed")]
        own += api("STREAM.MSG.GET.{} STREAM.PURGE.{}", subjects.stream("ASIDE")) + api("STREAM.PURGE.{}", payloads)
        own += api("STREAM.MSG.DELETE.{} STREAM.PURGE.{}", commands)  # once it has dealt with them
        return [*own, f"{ns}.reply.>", f"{ns}.aside.>", f"$O.{bucket}.>", *consuming("CMD", "WORK")]

    def hearing(service: str) -> list[str]:
        return [it for kind in commanded(service) for it in (f"{ns}.query.*.{kind}.>", f"{ns}.changed.{kind}.*")]

    everyone = ["_R_.>", *api("STREAM.INFO.{} STREAM.CREATE.{}", *stream_names(subjects))]
    everyone += api("STREAM.MSG.GET.{} CONSUMER.CREATE.{} CONSUMER.MSG.NEXT.{}.* CONSUMER.DELETE.{}.*", log, payloads)
    relaying = [f"{ns}.cmd._notifier.>", f"{ns}.timer.*", f"{ns}.roll_call"]
    publish = {
        "agent": [
            *owning("agent"),
            f"{ns}.chunks.>",
            f"{ns}.chunked",
            *api("STREAM.MSG.GET.{}", chunks),
        ],
        "workflow": owning("workflow"),
        "notifier": [*owning("notifier"), *consuming("LOG", "TIMERS"), *channels, *relaying],
        "console": [
            *(f"{ns}.reply.>", f"{ns}.cmd._console.>", f"{ns}.query._console.>", f"{ns}.aside.>"),
            *api("CONSUMER.INFO.{}.*", commands),
        ],
    }
    subscribe = {
        "agent": [*hearing("agent"), f"{ns}.chunked"],
        "workflow": hearing("workflow"),
        "notifier": [*hearing("notifier"), f"{ns}.roll_call"],
        "console": [f"{ns}.query.*.*._all.*"],
    }
    return {
        f"_{name}": {
            "publish": list(dict.fromkeys([*everyone, *publish[name]])),
            "subscribe": [f"{ns}.reply._{name}.>", *subscribe[name]],
            "deny": [] if name == "notifier" else api("CONSUMER.MSG.NEXT.{}.notifier CONSUMER.DELETE.{}.notifier", log),
        }
        for name in publish
    }


def _audit_api(subjects: Subjects) -> list[str]:
    readable = [subjects.stream("LOG"), f"OBJ_{subjects.stream('PAYLOADS')}", subjects.stream("ASIDE")]
    endpoints = [
        "INFO",
        f"CONSUMER.INFO.{subjects.stream('LOG')}.notifier",
        f"CONSUMER.INFO.{subjects.stream('CMD')}.*",
    ]
    return (
        endpoints + [f"STREAM.INFO.{it}" for it in stream_names(subjects)] + [f"STREAM.MSG.GET.{it}" for it in readable]
    )


def _variable(user: str) -> str:
    plain = re.fullmatch(r"[a-z0-9_]+", user)
    return f"PASSWORD_{user.upper() if plain else digest(user)[:12].upper() + '_'}"


def server_config(subjects: Subjects, senders: Mapping[str, str | None], channels: list[str]) -> str:
    """It holds no secret: passwords come from the server's environment. `senders` have a public NKey, or None."""
    ns = subjects.namespace

    def user(name: str, permissions: Permissions | None, nkey: str | None = None) -> str:
        who = f"nkey: {nkey}" if nkey else f"user: {json.dumps(name)}, password: ${_variable(name)}"
        if permissions is None:
            return f"{{{who}}}"
        publish = {"allow": permissions["publish"], "deny": permissions.get("deny", [])}
        publish = publish if permissions["publish"] else {"deny": [">"]}
        rules = {"publish": publish, "subscribe": {"allow": permissions["subscribe"]}}
        return f"{{{who}, permissions: {json.dumps(rules)}}}"

    def sending(name: str, *more: str) -> Permissions:
        return {"publish": [*more, f"{ns}.query.{name}.>"], "subscribe": [f"{ns}.reply.{name}.>"]}

    def block(name: str, lines: Iterable[str | Json]) -> str:
        return (
            f"    {name}: [\n"
            + "".join(f"      {it if isinstance(it, str) else json.dumps(it)}\n" for it in lines)
            + "    ]\n"
        )

    inside = [user(name, permissions) for name, permissions in _services(subjects, channels).items()]
    outside = [user(name, sending(name, f"{ns}.cmd.{name}.>"), nkey) for name, nkey in senders.items()]
    outside.append(user("auditor", sending("auditor", f"{ns}.audit.>")))
    outside += [user("listener", {"publish": [], "subscribe": channels})] if channels else []
    services = {f"{ns}.cmd.>": None, f"{ns}.query.>": None} | {
        f"$JS.API.{it}": f"{ns}.audit.{it}" for it in _audit_api(subjects)
    }
    streams = [f"{ns}.reply.>", *channels]
    exports = [{"service": it, "response_type": "stream" if ".query." in it else "singleton"} for it in services]
    imports = [{"service": {"account": "PERDURE", "subject": it}, "to": to or it} for it, to in services.items()]
    return (
        "# Written by `perdure secure`.\naccounts {\n  PERDURE {\n    jetstream: enabled\n"
        + block("users", [*inside, user("admin", None)])
        + block("exports", [*exports, *({"stream": it} for it in streams)])
        + "  }\n  SENDERS {\n"
        + block("users", outside)
        + block("imports", [*imports, *({"stream": {"account": "PERDURE", "subject": it}} for it in streams)])
        + "  }\n}\n"
    )


def write(folder: Path, subjects: Subjects, senders: Iterable[str], channels: list[str]) -> list[str]:
    """Each user has a file with its variables, and keeps its password for as long as that exists. Returns the new."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / ".gitignore").write_text("*\n")
    for given in senders:
        name, equals, nkey = given.rpartition("=") if "=" in given else (given, "", "")
        if (
            not 0 < len(name) <= 64
            or name.startswith("_")
            or name in (*_OURS, "nats")
            or not re.fullmatch(r"[\w@.+-]+", name)
        ):
            raise Refusal(
                "invalid",
                f"{name!r:.80} cannot be a sender: it is reserved, or has more than letters, digits and _@.+-",
            )
        if equals and not _PUBLIC_KEY.fullmatch(nkey):
            raise Refusal("invalid", f"sender {name!r}: after = must come a user's public NKey, which begins with U")
        if equals:
            (folder / f"{escape(name)}.nkey").write_text(nkey)
        elif not (folder / f"{escape(name)}.nkey").exists():
            _touch(folder / f"{escape(name)}.env")
    for name in (*_services(subjects, channels), *_OURS[: 3 if channels else 2]):
        _touch(folder / f"{name}.env")
    files = {path.stem: path for path in sorted(folder.glob("*.env")) if path.stem != "nats"}
    made = [name for name, path in files.items() if _fill(path, name, subjects)]
    passwords = {_variable(name): _value(path, "PERDURE_NATS_PASSWORD") for name, path in files.items()}
    passwords["ROUTE_PASSWORD"] = _value(_touch(folder / "nats.env"), "ROUTE_PASSWORD") or _password()
    for number in (1, 2, 3):
        host = "nats" if number == 1 else f"nats-{number}"
        passwords[f"ROUTE_{number}"] = f"'\"nats://route:{passwords['ROUTE_PASSWORD']}@{host}:6222\"'"
    (folder / "nats.env").write_text("".join(f"{name}={value}\n" for name, value in passwords.items()))
    keys: dict[str, str | None] = {name: None for name in files if not name.startswith("_") and name not in _OURS}
    keys |= {path.stem: path.read_text().strip() for path in sorted(folder.glob("*.nkey"))}
    (folder / "auth.conf").write_text(server_config(subjects, keys, channels))
    for name in ("auth.conf", "console-tokens"):  # neither holds a secret, and containers run as another user
        _touch(folder / name).chmod(0o644)
    return made


def _touch(path: Path) -> Path:
    os.close(private(str(path), os.O_CREAT | os.O_WRONLY))
    return path


def _password() -> str:
    return f"p{secrets.token_hex(24)}"  # a letter first, or NATS would read it as a number


def _value(path: Path, name: str) -> str | None:
    found = re.search(rf"^{name}=(\S+)", path.read_text("utf-8-sig"), re.MULTILINE)
    return found[1] if found else None


def _fill(path: Path, user: str, subjects: Subjects) -> bool:
    if _value(path, "PERDURE_NATS_PASSWORD"):
        return False
    variables = {"NAMESPACE": subjects.namespace, "NATS_PASSWORD": _password()}
    variables |= {} if user.startswith("_") else {"SENDER": unescape(user)}
    variables |= {"NATS_API": f"{subjects.namespace}.audit"} if user == "auditor" else {}
    path.write_text("".join(f"PERDURE_{name}={value}\n" for name, value in variables.items()))
    return True

"""The NATS users of a deployment, and what each may do.

Senders and the auditor are in an account of their own. NATS does not check a reply subject, so within JetStream's
account anyone who may publish at all could have the answer sent to the API that purges the log.
"""

import json
import re
from collections.abc import Iterable, Mapping

from perdure_shared.domain.kinds import KINDS
from perdure_shared.jetstream.streams import stream_names
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.subjects import Subjects

Permissions = dict[str, list[str]]

SERVICE_USERS = ("_agent", "_workflow", "_notifier", "_console")
OUR_USERS = ("admin", "auditor", "listener")
READER = "_reader_"  # and then the name that a channel gives it
READERS_LINE = "# Readers: "

Readers = Mapping[str, list[str]]  # by subject


def _api(endpoints: str, *streams: str) -> list[str]:
    """Each of these endpoints of JetStream's API, for each of these streams."""
    return [f"$JS.API.{endpoint.format(stream)}" for endpoint in endpoints.split() for stream in streams]


def _consuming(streams: list[str]) -> list[str]:
    acks = [f"$JS.ACK.{version}{stream}.>" for stream in streams for version in ("", "*.*.")]
    endpoints = "CONSUMER.DURABLE.CREATE.{}.* CONSUMER.INFO.{}.* CONSUMER.MSG.NEXT.{}.* STREAM.MSG.GET.{}"
    return acks + _api(endpoints, *streams)


def _commanded(service: str) -> list[str]:
    """The kinds whose commands this service takes."""
    return [kind for kind, it in KINDS.items() if it.takes_commands and service in it.writers]


def _services(subjects: Subjects, channels: list[str], readers: Readers) -> dict[str, Permissions]:
    ns = subjects.namespace
    bucket = subjects.stream("PAYLOADS")
    log = subjects.stream("LOG")
    payloads = f"OBJ_{bucket}"
    chunks = subjects.stream("CHUNKS")
    commands = subjects.stream("CMD")

    def consuming(*names: str) -> list[str]:
        return _consuming([subjects.stream(name) for name in names])

    def owning(service: str) -> list[str]:
        own = [f"{ns}.log.{kind}.>" for kind, it in KINDS.items() if service in it.writers]
        own += [f"{ns}.{token}.{kind}.>" for kind in _commanded(service) for token in ("work", "changed")]
        own += _api("STREAM.MSG.GET.{} STREAM.PURGE.{}", subjects.stream("ASIDE")) + _api("STREAM.PURGE.{}", payloads)
        own += _api("STREAM.MSG.DELETE.{} STREAM.PURGE.{}", commands)  # once it has dealt with them
        return [*own, f"{ns}.reply.>", f"{ns}.aside.>", f"$O.{bucket}.>", *consuming("CMD", "WORK")]

    def hearing(service: str) -> list[str]:
        return [it for kind in _commanded(service) for it in (f"{ns}.query.*.{kind}.>", f"{ns}.changed.{kind}.*")]

    everyone = ["_R_.>", "$JS.API.INFO", *_api("STREAM.INFO.{} STREAM.CREATE.{}", *stream_names(subjects))]
    everyone += _api("STREAM.MSG.GET.{} CONSUMER.CREATE.{} CONSUMER.MSG.NEXT.{}.* CONSUMER.DELETE.{}.*", log, payloads)
    relaying = [f"{ns}.cmd._notifier.>", f"{ns}.timer.*", f"{ns}.roll_call"]
    outboxes = [subjects.outbox(subject) for subject in readers]
    relaying += _api("STREAM.INFO.{} STREAM.CREATE.{} CONSUMER.INFO.{}.* CONSUMER.DURABLE.CREATE.{}.*", *outboxes)
    publish = {
        "agent": [
            *owning("agent"),
            f"{ns}.chunks.>",
            f"{ns}.chunked",
            *_api("STREAM.MSG.GET.{}", chunks),
        ],
        "workflow": owning("workflow"),
        "notifier": [*owning("notifier"), *consuming("LOG", "TIMERS"), *channels, *relaying],
        "console": [
            *(f"{ns}.reply.>", f"{ns}.cmd._console.>", f"{ns}.query._console.>", f"{ns}.aside.>"),
            *_api("CONSUMER.INFO.{}.*", commands),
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
            "deny": []
            if name == "notifier"
            else _api("CONSUMER.MSG.NEXT.{}.notifier CONSUMER.DELETE.{}.notifier", log),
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


def _reading(subjects: Subjects, readers: Readers) -> dict[str, dict[str, str]]:
    """What each may ask of JetStream, under which subject. It may make no consumer, which could deliver anywhere."""
    found: dict[str, dict[str, str]] = {}
    for subject, names in readers.items():
        for name in names:
            consumer = f"{subjects.outbox(subject)}.{name}"
            asks = found.setdefault(READER + name, {})
            for endpoint in (f"CONSUMER.INFO.{consumer}", f"CONSUMER.MSG.NEXT.{consumer}"):
                asks[f"$JS.API.{endpoint}"] = f"{subjects.namespace}.read.{endpoint}"
            # The longer form has too many tokens to pass for the shorter form of another consumer.
            for ack in (f"$JS.ACK.{consumer}.>", f"$JS.ACK.*.*.{consumer}.*.*.*.*.>"):
                asks[ack] = ack
    return found


def password_variable(user: str) -> str:
    plain = re.fullmatch(r"[a-z0-9_]+", user)
    return f"PASSWORD_{user.upper() if plain else digest(user)[:12].upper() + '_'}"


def server_config(subjects: Subjects, senders: Mapping[str, str | None], channels: list[str], readers: Readers) -> str:
    """It holds no secret: passwords come from the server's environment. `senders` have a public NKey, or None."""
    ns = subjects.namespace

    def user(name: str, permissions: Permissions | None, nkey: str | None = None) -> str:
        who = f"nkey: {nkey}" if nkey else f"user: {json.dumps(name)}, password: ${password_variable(name)}"
        if permissions is None:
            return f"{{{who}}}"
        publish = {"allow": permissions["publish"], "deny": permissions.get("deny", [])}
        if not permissions["publish"]:  # to NATS, an empty list allows everything
            publish = {"deny": [">"]}
        rules = {"publish": publish, "subscribe": {"allow": permissions["subscribe"]}}
        return f"{{{who}, permissions: {json.dumps(rules)}}}"

    def sending(name: str, *more: str) -> Permissions:
        return {"publish": [*more, f"{ns}.query.{name}.>"], "subscribe": [f"{ns}.reply.{name}.>"]}

    def block(name: str, lines: Iterable[str | Json]) -> str:
        entries = (it if isinstance(it, str) else json.dumps(it) for it in lines)
        return f"    {name}: [\n" + "".join(f"      {entry}\n" for entry in entries) + "    ]\n"

    inside = [user(name, permissions) for name, permissions in _services(subjects, channels, readers).items()]
    outside = [user(name, sending(name, f"{ns}.cmd.{name}.>"), nkey) for name, nkey in senders.items()]
    outside.append(user("auditor", sending("auditor", f"{ns}.audit.>")))
    if channels:
        outside.append(user("listener", {"publish": [], "subscribe": channels}))
    services = {f"{ns}.cmd.>": None, f"{ns}.query.>": None} | {
        f"$JS.API.{it}": f"{ns}.audit.{it}" for it in _audit_api(subjects)
    }
    for name, asks in _reading(subjects, readers).items():
        outside.append(user(name, {"publish": list(asks.values()), "subscribe": [f"{ns}.reply.{name}.>"]}))
        services |= asks
    streams = [f"{ns}.reply.>", *channels]
    many = [it for it in services if ".query." in it or ".MSG.NEXT." in it]
    exports = [{"service": it, "response_type": "stream" if it in many else "singleton"} for it in services]
    imports = [{"service": {"account": "PERDURE", "subject": it}, "to": to or it} for it, to in services.items()]
    return (
        "# Written by `perdure secure`.\naccounts {\n  PERDURE {\n    jetstream: enabled\n"
        + block("users", [*inside, user("admin", None)])
        + block("exports", [*exports, *({"stream": it} for it in streams)])
        + "  }\n  SENDERS {\n"
        + block("users", outside)
        + block("imports", [*imports, *({"stream": {"account": "PERDURE", "subject": it}} for it in streams)])
        + "  }\n}\n"
        + (f"{READERS_LINE}{json.dumps(readers)}\n" if readers else "")
    )

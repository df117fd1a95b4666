"""`perdure doctor`: what is wrong with a deployment, each with its remedy. It only reads."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from pydantic_core import from_json

from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure_shared.aio.threads import in_thread
from perdure_shared.domain.address import ALL, Address, escape
from perdure_shared.domain.kinds import service_of
from perdure_shared.errors import Corrupt, Newer, NoResponders, NotApplied, Refusal, Unavailable
from perdure_shared.jetstream.admin import Admin, queue_state
from perdure_shared.jetstream.connection import ApiError
from perdure_shared.jetstream.streams import (
    HOW_TO_UPGRADE,
    OUTDATED,
    RESTORING,
    UPGRADING,
    info_of,
    outdated,
    stream_names,
)
from perdure_shared.jetstream.writes import LOOK_AT_NATS, MAKE_ROOM
from perdure_shared.store import commits
from perdure_shared.store.aside import NEWER_REPORT_SECONDS, Incident
from perdure_shared.values.json import Json

_LAG_SECONDS = 30
_QUERY_SECONDS = 2
_NAMED = 5
_INCIDENTS = 20
_UNSERVED = 100


class Finding(NamedTuple):
    level: Literal["ok", "unknown", "warning", "problem"]
    check: str
    message: str
    remedy: str | None = None


async def examine(admin: Admin, monitor_url: str | None) -> list[Finding]:
    log = await admin.log_info()
    version = admin.connection.server_version
    server = None if monitor_url is None else await in_thread(lambda: _monitored(monitor_url, "jsz"))
    losses = await _losses(admin)
    syncing = [] if any(it.check == "sync" for it in losses) else [check_sync(version, server)]
    findings = [check_version(version, log), await _health(monitor_url), *syncing, *losses]
    findings.append(await _replicas(admin, log))
    findings.append(check_storage(await admin.connection.api("INFO"), server, log))
    if log["config"].get("description") == RESTORING:
        findings.append(Finding("problem", "restore", "a restore is unfinished", "run `perdure audit restore` again"))
    if log["config"].get("description") == UPGRADING:
        findings.append(Finding("problem", "streams", "an upgrade is unfinished", "run `perdure upgrade` again"))
    elif await outdated(admin.connection):
        findings.append(Finding("warning", "streams", OUTDATED, HOW_TO_UPGRADE))
    findings += [it async for it in _unserved(admin)] or [Finding("ok", "services", "no command waits for one")]
    findings += await _troubles(admin)
    return [*findings, await _notifier(admin), *await _set_aside(admin), *await _needing_a_person(admin)]


def _monitored(url: str, page: str) -> dict[str, Json]:
    try:
        try:
            response = build_opener(ProxyHandler({})).open(f"{url.rstrip('/')}/{page}", timeout=5)
        except HTTPError as error:
            if error.code < 500:
                raise
            response = error  # that is how /healthz says what is wrong
        with response:
            return dict(from_json(response.read(1_000_000)))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal("invalid", f"--monitor: not a NATS monitoring port: {error}") from None


async def _health(monitor_url: str | None) -> Finding:
    if monitor_url is None:
        return Finding("unknown", "server", "a client cannot see its health", "give --monitor with its HTTP port")
    health = await in_thread(lambda: _monitored(monitor_url, "healthz"))
    if health.get("status") == "ok":
        return Finding("ok", "server", "it finds itself healthy")
    return Finding("problem", "server", f"{health.get('error')!s:.500}", LOOK_AT_NATS)


async def _query(admin: Admin, kind: str, name: str, verb: str) -> bytes:
    world = admin.world
    subject = world.subjects.query(escape(world.settings.sender), kind, name, verb)
    return await world.bus.request(subject, b"{}", _QUERY_SECONDS)


async def _troubles(admin: Admin) -> list[Finding]:
    """What one replica of each service says of itself."""

    async def ask(kind: str) -> list[Finding]:
        with suppress(Unavailable):
            troubles = from_json(await _query(admin, kind, ALL, "names")).get("troubles", ())
            who = f"the {service_of(kind)} service"
            return [Finding("problem", "progress", f"{who}: {it['message']}", it["remedy"]) for it in troubles]
        return []

    found = await asyncio.gather(*map(ask, ("agent", "workflow", "channel")))
    return [it for findings in found for it in findings] or [Finding("ok", "progress", "no service reports trouble")]


def _is_cluster(log: dict[str, Json]) -> bool:
    return log["config"]["num_replicas"] > 1 or "name" in log.get("cluster", {})


def check_version(version: tuple[int, ...], log: dict[str, Json]) -> Finding:
    name = f"nats-server {'.'.join(map(str, version))}"
    if version < (2, 9, 10) or (_is_cluster(log) and version < (2, 9, 21)):
        why = "too old" if version < (2, 9, 10) else "unsafe in a cluster: several racing appends can pass its check"
        return Finding("problem", "version", f"{name} is {why}", "upgrade to a current version")
    return Finding("ok", "version", name)


def check_sync(version: tuple[int, ...], server: dict[str, Json] | None) -> Finding:
    remedy = "run 2.10 or later, with `sync_interval: always` in its jetstream block"
    if version >= (2, 10) and server is None:
        return Finding("unknown", "sync", "a client cannot see it", "give --monitor with the server's HTTP port")
    if server is not None and server.get("config", {}).get("sync_always"):
        return Finding("ok", "sync", "every write is synced before it is acknowledged")
    return Finding("warning", "sync", "a power loss can lose acknowledged writes", remedy)


async def _losses(admin: Admin) -> list[Finding]:
    """A stream that was made by hand may let go of what it has acknowledged."""
    subjects = admin.world.subjects
    found: list[Finding] = []
    truth = subjects.stream("LOG"), f"OBJ_{subjects.stream('PAYLOADS')}"
    for name in (*truth, *map(subjects.stream, ("CMD", "WORK", "TIMERS"))):
        if (info := await info_of(admin.connection, name)) is not None:
            found += check_stream(info["config"], is_a_queue=name not in truth)
    return found


def check_stream(config: dict[str, Json], *, is_a_queue: bool) -> Iterator[Finding]:
    name = config["name"]
    edit = f"nats stream edit {name}"
    again = "delete it, and run `perdure recover`" if is_a_queue else "export the log, and restore it into new streams"
    if config.get("persist_mode") == "async" or config["storage"] != "file":
        how = "is kept in memory" if config["storage"] != "file" else "has `persist_mode: async`"
        yield Finding("problem", "sync", f"{name} {how}, so a crash can lose acknowledged writes", again)
    drops = {
        "max_age": (config["max_age"] > 0, f"{edit} --max-age 0"),
        "discard: old": (config["discard"] != "new", f"{edit} --discard new"),
        "max_msgs_per_subject": (config["max_msgs_per_subject"] > 0, f"{edit} --max-msgs-per-subject -1"),
        f"retention: {config['retention']}": (config["retention"] not in ("limits", is_a_queue and "workqueue"), again),
    }
    for setting, (is_set, remedy) in drops.items():
        if is_set:
            yield Finding("problem", "streams", f"{name} has `{setting}`, so it can drop what is still needed", remedy)


async def _replicas(admin: Admin, log: dict[str, Json]) -> Finding:
    counts = {}
    behind = set()
    for name in stream_names(admin.world.subjects):
        try:
            info = await admin.connection.api(f"STREAM.INFO.{name}")
        except ApiError:
            return Finding("problem", "streams", f"{name} is missing", "run `perdure recover`")
        counts[name] = info["config"]["num_replicas"]
        behind |= {
            it["name"] for it in info.get("cluster", {}).get("replicas", ()) if it.get("offline") or not it["current"]
        }
    if behind:
        return Finding(
            "warning", "replicas", f"behind or offline: {', '.join(sorted(behind))}", "look at those servers"
        )
    if few := [name for name, count in counts.items() if count < 3]:
        remedy = f"nats stream edit {few[0]} --replicas 3, and so on" if _is_cluster(log) else "run three servers"
        return Finding("warning", "replicas", f"streams with fewer than three: {len(few)}", remedy)
    return Finding("ok", "replicas", f"each stream has {min(counts.values())} or more")


def check_storage(account: dict[str, Json], server: dict[str, Json] | None, log: dict[str, Json]) -> Finding:
    uses = [(account["storage"], account["limits"]["max_storage"]), (log["state"]["bytes"], log["config"]["max_bytes"])]
    if server and "config" in server:
        uses.append((server["storage"], server["config"]["max_storage"]))
    if not (bounded := [(used / limit, used, limit) for used, limit in uses if limit > 0]):
        message = f"{account['storage'] / 1e6:,.0f} MB are used, of a limit that a client cannot see"
        return Finding("unknown", "storage", message, "give --monitor with the server's HTTP port")
    share, used, limit = max(bounded)
    message = f"{used / 1e6:,.0f} MB of {limit / 1e6:,.0f} MB are used ({share:.0%})"
    if share < 0.8:
        return Finding("ok", "storage", message)
    return Finding("warning" if share < 0.95 else "problem", "storage", message, MAKE_ROOM)


async def _unserved(admin: Admin) -> AsyncIterator[Finding]:
    subjects = admin.world.subjects
    waiting: Counter[tuple[str, str]] = Counter()
    for stream, first in (("CMD", 3), ("WORK", 2)):
        with suppress(ApiError):
            for subject, count in (await admin.world.bus.depths(subjects.stream(stream))).items():
                kind, name = subject.split(".")[first : first + 2]
                if kind != "schedule" or ".cmd._notifier." not in subject:  # a removed schedule leaves those behind
                    waiting[kind, name] += count
    for (kind, name), count in waiting.most_common(_UNSERVED):
        try:
            await _query(admin, kind, name, "describe")
        except Unavailable as error:
            how = "no service has" if isinstance(error, NoResponders) else "no service answers for"
            remedy = f"start the {service_of(kind)} service of its app; if the name is a typo, purge its subjects"
            yield Finding("problem", "services", f"{how} {kind} {name!r}; waiting for it: {count:,}", remedy)


async def _notifier(admin: Admin) -> Finding:
    if await admin.notifier() is None:
        return Finding("problem", "notifier", "it has no position in the log", "start the notifier service")
    waiting, in_flight, age = await queue_state(admin.connection, admin.world.subjects.stream("LOG"), "notifier")
    message = f"{waiting:,} commits behind, by {age:.0f} s; {in_flight:,} in flight"
    if age > _LAG_SECONDS or not await _notifier_answers(admin):
        return Finding("problem", "notifier", message, "start the notifier service, or add replicas of it")
    return Finding("ok", "notifier", message)


async def _notifier_answers(admin: Admin) -> bool:
    with suppress(Unavailable):
        return bool(await _query(admin, "channel", ALL, "names"))
    return False


async def _set_aside(admin: Admin) -> list[Finding]:
    """A report stays after its aggregate is mended, or its replica upgraded, so each is looked into again."""
    corrupt: list[str] = []
    newer: list[str] = []
    not_applied: list[str] = []
    incidents: list[Finding] = []
    with suppress(ApiError):
        async for record in admin.queued("ASIDE"):
            key = record.subject.split(".", 2)[2]
            if set(key) & set("*>"):
                continue
            if key.startswith("_"):
                incidents += _incident(record.data, admin.world.clock.now())
                continue
            if (reason := _recently_left_to_newer(record.data, admin.world.clock.now())) is not None:
                newer.append(reason)
                continue
            try:
                if (log_copy := await LogCopy.of(await Live.of(admin.world, only=key))).has(key):
                    await log_copy.rebuild(key)
            except Corrupt as fault:
                corrupt.append(fault.message)
            except Newer as unknown:
                newer.append(unknown.message)
            except NotApplied as fault:
                not_applied.append(fault.message)
    return [
        _listed("set aside", corrupt, "find the damage with `perdure audit verify`, and restore from a backup"),
        _listed("newer commits", newer, "upgrade every replica, and this command, to the release that wrote them"),
        _listed(
            "not applied", not_applied, "run `perdure audit verify`; if it finds no fault, report a bug in Perdure"
        ),
        *sorted(incidents, key=lambda it: it.level == "problem")[-_INCIDENTS:],
    ]


def _incident(data: bytes, now: datetime) -> list[Finding]:
    with suppress(ValueError, KeyError, TypeError):
        if (incident := Incident.model_validate(from_json(data)["incident"])).until > now:
            return [Finding(incident.level, "incident", incident.message, incident.remedy)]
    return []


def _recently_left_to_newer(data: bytes, now: datetime) -> str | None:
    """A replica repeats that report for as long as it meets such work."""
    with suppress(ValueError, KeyError, TypeError):
        report = from_json(data)
        age = now - datetime.fromisoformat(report["at"])
        if report["newer"] and age.total_seconds() < 2 * NEWER_REPORT_SECONDS:
            return str(report["reason"])
    return None


async def _needing_a_person(admin: Admin) -> list[Finding]:
    """From the log's headers, so that it needs neither the console nor a scope."""
    stalled: dict[str, None] = {}
    doubted: dict[str, None] = {}
    late: dict[str, None] = {}
    held = False
    subjects = admin.world.subjects
    end = await admin.log.end()
    async for record in admin.log.read(subjects.log(">"), 0, end, end):
        key = record.subject.removeprefix(subjects.log(""))
        for topic in commits.topics_in(record.headers):
            if topic == "stalled":
                stalled[key] = None
            elif topic == "doubted":
                doubted[key] = None
            elif topic in ("mended", "restarted", "unwinding", "cancelled", "errored", "attempted", "settled", "freed"):
                stalled.pop(key, None)
                doubted.pop(key, None)
            elif topic == "late_result":
                late[key] = None
            elif topic in ("locked", "unlocked") and key.startswith("ledger._restore."):
                held = topic == "locked"
    findings = [
        _listed(
            "stalled runs", [str(Address.parse(key)) for key in stalled], "`perdure show` names the step; mend the code"
        ),
        _listed("actions in doubt", list(doubted), "`perdure in-doubt` lists them, and `perdure settle` ends each"),
        _listed("effects made twice", await _made_twice(admin, late), "put it right at the receiver; the log keeps it"),
    ]
    if held:
        findings.append(Finding("problem", "hold", "actions are on hold since a restore", "`perdure audit release`"))
    return findings


async def _made_twice(admin: Admin, entries: Iterable[str]) -> list[str]:
    found = []
    for key in entries:
        if not set(key) & set("*>"):
            found += (await Verifier(await Live.of(admin.world, only=key)).run()).repeated_effects
    return found


def _listed(check: str, items: list[str], remedy: str) -> Finding:
    if not items:
        return Finding("ok", check, "none")
    more = f"; and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return Finding("problem", check, "; ".join(items[:_NAMED]) + more, remedy)

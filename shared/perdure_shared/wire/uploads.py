"""A command that is too large for one message. Its body goes ahead in parts, and the command names it by its hash.

The parts wait in the commands' own stream, under the sender's own name and where no consumer looks. So they need no
further permission, and last as long as their command does.
"""

import hashlib
import re

from perdure_shared import limits
from perdure_shared.ports import Bus, Headers, Log
from perdure_shared.values.json import check_size

UPLOAD_HEADER = "Perdure-Upload"  # on the command: the SHA-256 of its body
NUMBER_HEADER = "Perdure-Upload-Part"  # on each part: "2/5"
UPLOAD_GONE = "upload_gone"  # the answer to a probe whose parts have been removed
UPLOADS = "_upload"  # in the place of a kind

_PART_BYTES = 512 * 1024
_READ_AT_MOST = 4_096  # parts, of which some may be repeats
_NUMBER = re.compile(r"([0-9]{1,4})/([0-9]{1,4})")


def checksum_of(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def is_part(subject: str) -> bool:
    return subject.split(".")[3:4] == [UPLOADS]


def parts_subject(command_subject: str, headers: Headers) -> str | None:
    """None unless the command names an upload."""
    namespace, _, sender, kind, name, _ = command_subject.split(".")
    checksum = headers.get(UPLOAD_HEADER, "")
    if not re.fullmatch(r"[0-9a-f]{64}", checksum) or sender in ("*", ">"):
        return None
    return f"{namespace}.cmd.{sender}.{UPLOADS}.{kind}_{name}.{checksum}"


def commands_subject(subject_of_parts: str) -> str:
    """Matches the command that these parts are for."""
    namespace, _, sender, _, queue, _ = subject_of_parts.split(".")
    kind, _, name = queue.partition("_")
    return f"{namespace}.cmd.{sender}.{kind}.{name or '_'}.*"


async def send_parts(bus: Bus, subject: str, body: bytes) -> None:
    size = min(_PART_BYTES, bus.max_bytes)
    starts = range(0, len(body), size)
    for number, start in enumerate(starts, 1):
        await bus.store(subject, body[start : start + size], {NUMBER_HEADER: f"{number}/{len(starts)}"})


async def body_from_parts(commands: Log, subject: str) -> bytes | None:
    """None if a part is missing, or they do not have the hash that names them."""
    parts: dict[int, bytes] = {}
    after = 0
    for _ in range(_READ_AT_MOST):
        if (record := await commands.next(subject, after)) is None:
            break
        after = record.sequence
        if (found := _NUMBER.fullmatch(record.headers.get(NUMBER_HEADER, ""))) is None:
            continue
        parts[int(found[1])] = record.data
        check_size(sum(map(len, parts.values())), "the command", limits.COMMAND_BYTES)
        if len(parts) == int(found[2]):
            body = b"".join(parts[number] for number in sorted(parts))
            return body if subject.endswith(checksum_of(body)) else None
    return None

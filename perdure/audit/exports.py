"""Format 1 of an export: a header, the records, and a seal. A commit stands in its line byte for byte."""

import base64
import codecs
import gzip
import hashlib
import io
import os
import re
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import from_json

from perdure.audit.source import Cut, Payload, Progress, Source, Stored
from perdure_shared import limits
from perdure_shared.errors import Corrupt, Refusal
from perdure_shared.ports import Headers
from perdure_shared.store import commits
from perdure_shared.values.json import dumps

FORMAT = 1

_LINE_BYTES = 2 * commits.EVENT_BYTES
_GZIP = b"\x1f\x8b"
_COMMIT = re.compile(rb'\{"sequence":([0-9]{1,18}),"sha256":"([0-9a-f]{64})","commit":')
_PAYLOAD = re.compile(rb'\{"payload":"([^"\\]+/([0-9a-f]{64}))","event":')
_OPENING = re.compile(rb'\{"format":[0-9]+,"id":"\w+","aggregate":"([\w.%:-]+)"')


class Seal(NamedTuple):
    lines: int
    sha256: str

    @property
    def line(self) -> bytes:
        return dumps({"seal": self._asdict()})


def _line(item: Stored | Payload) -> bytes:
    data = item.data
    plain = data.endswith(b"}") and b"\n" not in data
    if isinstance(item, Payload):
        if plain and item.name.endswith(commits.sha256(data)):
            return b'{"payload":"%b","event":%b}' % (item.name.encode(), data)
        return dumps({"payload": item.name, "base64": base64.b64encode(data).decode()})
    if plain and not item.is_stray and (found := _OPENING.match(data)) and found[1] == item.key.encode():
        return b'{"sequence":%d,"sha256":"%b","commit":%b}' % (item.sequence, commits.sha256(data).encode(), data)
    odd = {"sequence": item.sequence, "aggregate": item.key, "stray": item.is_stray}
    return dumps(odd | {"base64": base64.b64encode(data).decode()})


async def write(source: Source, file: IO[bytes]) -> Seal:
    header = dumps({"perdure": "export", "format": FORMAT, **vars(source.cut)}) + b"\n"
    digest = hashlib.sha256(header)
    count = 1
    file.write(header)
    async for item in source.items():
        line = _line(item) + b"\n"
        digest.update(line)
        file.write(line)
        count += 1
    seal = Seal(count, digest.hexdigest())
    file.write(seal.line + b"\n")
    return seal


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _check_replaceable(path: Path, is_export: bool) -> None:
    """An export may replace an older one, but nothing may replace what can be the only copy."""
    with path.open("rb") as file:
        what = "a key" if file.read(10) == b"-----BEGIN" else None
    with suppress(Corrupt):
        old = Export(str(path))
        old.close()
        if "pruned_before" in (old.cut.filter or ()):
            what = "an archive"
        elif not is_export:
            what = "an export"
    if what is not None:
        raise Refusal("conflict", f"{path} is {what}; choose another name")


@contextmanager
def creating(name: str, *, is_export: bool = False) -> Iterator[IO[bytes]]:
    """The file appears whole and on disk, or not at all. Only its owner may read it."""
    path = Path(name).expanduser()
    try:
        if name == "-" or (path.exists() and not path.is_file()):
            with ExitStack() as stack:
                file = sys.stdout.buffer if name == "-" else stack.enter_context(path.open("wb"))
                yield file
                file.flush()
            return
        if path.exists():
            _check_replaceable(path, is_export)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            with open(draft, "wb", opener=private) as file:
                if path.suffix.lower() == ".gz":
                    zipped = gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1)
                    with io.BufferedWriter(zipped, limits.MIB) as buffered:
                        yield buffered
                else:
                    yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise Refusal("invalid", f"cannot write {name}: {error.strerror}") from None


class Export:
    """Reads an export, however it was saved. Raises `Corrupt`, with the line, at the first that is not as written."""

    def __init__(self, name: str, progress: Progress | None = None) -> None:
        self.name = "standard input" if name == "-" else name
        self._progress = progress
        self._number = 0
        self._stack = ExitStack()
        try:
            self._raw: Any = (
                sys.stdin.buffer if name == "-" else self._stack.enter_context(Path(name).expanduser().open("rb"))
            )
            self._size = os.fstat(self._raw.fileno()).st_size
        except OSError as error:
            raise Refusal("invalid", f"cannot read {name}: {error.strerror}") from None
        self._lines = self._read_lines()
        self._header = next(self._lines, b"")
        self.cut = self._read_header()

    def close(self) -> None:
        self._stack.close()

    def _fault(self, cause: str) -> Corrupt:
        self.close()
        return Corrupt(f"{self.name}, line {max(self._number, 1)}: {cause}")

    def _read_lines(self) -> Iterator[bytes]:
        try:
            file = self._raw
            if file.peek(2)[:2] == _GZIP:
                file = io.BufferedReader(gzip.GzipFile(fileobj=file))
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's > writes it
            text = io.TextIOWrapper(file, "utf-16", newline="\n") if wide else None
            while line := text.readline(_LINE_BYTES).encode() if text else file.readline(_LINE_BYTES):
                self._number += 1
                if self._progress is not None and self._size and self._number % 1_000 == 0:
                    self._progress(self._raw.tell(), self._size)
                if self._number == 1:
                    line = line.removeprefix(codecs.BOM_UTF8)
                line = line.rstrip(b"\r\n")
                if line and not line.isspace():
                    yield line
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise self._fault(f"the file is cut off or damaged after this line ({error})") from None

    def _read_header(self) -> Cut:
        try:
            fields = from_json(self._header)
            if fields["perdure"] != "export":
                raise ValueError
            if fields["format"] != FORMAT:
                raise self._fault(
                    f"the export has format {fields['format']!r:.20}, and this version reads format {FORMAT}"
                )
            filter = fields["filter"] and dict(fields["filter"])
            return Cut(str(fields["namespace"]), datetime.fromisoformat(fields["at"]), int(fields["end"]), filter)
        except (ValueError, KeyError, TypeError, OverflowError):
            raise self._fault("this is not the header of a Perdure export" if self._header else "it is empty") from None

    async def items(self) -> AsyncIterator[Stored | Payload]:
        digest = hashlib.sha256(self._header + b"\n")
        count = 1
        last = 0
        with self._stack:
            for line in self._lines:
                if line.startswith(b'{"seal":'):
                    if line != Seal(count, digest.hexdigest()).line:
                        raise self._fault("the seal does not match: lines before it were changed, added or removed")
                    if next(self._lines, None) is not None:
                        raise self._fault("something follows the seal")
                    return
                item = self._item(line)
                if isinstance(item, Stored):
                    if not last < item.sequence <= self.cut.end:
                        raise self._fault(f"sequence {item.sequence} is out of order, after {last}")
                    last = item.sequence
                digest.update(line + b"\n")
                count += 1
                yield item
            raise self._fault("the file ends here without its seal, so it was cut off")

    def _item(self, line: bytes) -> Stored | Payload:
        if found := _COMMIT.match(line) or _PAYLOAD.match(line):
            data = line[found.end() : -1]
            if commits.sha256(data).encode() != found[2] or not line.endswith(b"}"):
                raise self._fault("the line does not match its own SHA-256, so it was edited or cut off")
            if found.re is _PAYLOAD:
                return Payload(found[1].decode(errors="replace"), data)
            if opening := _OPENING.match(data):
                return Stored(int(found[1]), opening[1].decode(), data, None, self._number)
        try:
            fields = from_json(line)
            data = base64.b64decode(fields["base64"], validate=True)
            if "payload" in fields:
                return Payload(str(fields["payload"]), data)
            headers: Headers | None = {} if fields["stray"] else None
            return Stored(int(fields["sequence"]), str(fields["aggregate"]), data, headers, self._number)
        except (ValueError, KeyError, TypeError, OverflowError):
            raise self._fault(
                "this is not a record as an export writes it; even reformatting changes the hashes"
            ) from None

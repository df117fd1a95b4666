"""Checks a log in one pass: its chains, payloads, gaps and rules. It keeps no commit in memory."""

import hashlib
import heapq
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from pydantic_core import from_json

from perdure.audit.generations import LateBeginnings
from perdure.audit.rule import Broken, Fields, TookEffectTwice
from perdure.audit.rules import Rules
from perdure.audit.source import Payload, Source, Stored
from perdure_shared.errors import Corrupt, Newer
from perdure_shared.events.mapper import MAPPERS
from perdure_shared.store import commits

_LISTED = 1_000  # faults, and strays
_USE_NEWER = "if a newer release wrote it, verify it with that"
_MARK = 40  # bytes: a sequence and a hash


def _mark(sequence: int, key: str, hash: bytes) -> bytes:
    """With the key, so that one aggregate's tombstone cannot vouch for another's commits."""
    return sequence.to_bytes(8) + hashlib.sha256(key.encode() + hash).digest()


@dataclass
class Findings:
    commits: int = 0
    aggregates: int = 0
    fault_count: int = 0
    faults: list[str] = field(default_factory=list)
    stray_count: int = 0
    strays: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repeated_effects: list[str] = field(default_factory=list)  # of the faults

    def fault(self, message: str) -> None:
        self.fault_count += 1
        if len(self.faults) < _LISTED:
            self.faults.append(message)

    def repeated_effect(self, message: str) -> None:
        """Only so many are listed, so that they never crowd out damage."""
        if len(self.repeated_effects) < _LISTED // 2:
            self.repeated_effects.append(message)
            self.faults.append(message)
        self.fault_count += 1

    def require_none(self, consequence: str) -> None:
        """An effect that happened twice is no damage to the log, which can still be anchored, pruned and restored."""
        if damage := [it for it in self.faults if it not in self.repeated_effects]:
            raise Corrupt(f"{damage[0]} ({self.fault_count:,} in all), so {consequence}")


class Verifier:
    """With `upto`, it also works out what an anchor at that sequence signs."""

    def __init__(self, source: Source, upto: int | None = None) -> None:
        self.findings = Findings()
        self._source = source
        self._upto = upto or 0
        self._rules = Rules()
        self._heads: dict[str, tuple[int, bytes]] = {}
        self._payloads: dict[str, bytes] = {}  # of the next commit
        self._last = 0
        self._gaps = array("q")  # first and last of each
        self._removed = array("q")
        self._tombstoned: set[str] = set()
        self._late = LateBeginnings()
        self._removals: Counter[str] = Counter()
        self._marks = bytearray()
        self._removed_marks: list[bytes] = []

    async def run(self) -> Findings:
        async for _ in self.commits():
            pass
        return self.findings

    async def commits(self) -> AsyncIterator[Fields]:
        """Each commit that can be read, with its large events in their place."""
        try:
            async for item in self._source.items():
                if isinstance(item, Payload):
                    self._payloads[item.name] = item.data
                elif (commit := self._take(item)) is not None:
                    yield commit
        except Corrupt as fault:
            self.findings.fault(fault.message)
            self.findings.notes.append("nothing after that line was checked")
        else:
            self._conclude()
        self.findings.aggregates = len(self._heads)

    def fingerprint(self) -> tuple[int, str]:
        """The count and one hash of the commits up to `upto`, with those that only a tombstone remembers."""
        present = (bytes(self._marks[at : at + _MARK]) for at in range(0, len(self._marks), _MARK))
        digest = hashlib.sha256()
        count = 0
        last = b""
        for mark in heapq.merge(present, sorted(self._removed_marks)):
            if mark != last:  # both are there while a removal is unfinished
                digest.update(mark)
                last = mark
                count += 1
        return count, digest.hexdigest()

    def _take(self, stored: Stored) -> Fields | None:
        findings = self.findings
        payloads = self._payloads
        self._payloads = {}
        if stored.sequence > self._last + 1:
            self._gaps.extend((self._last + 1, stored.sequence - 1))
        self._last = stored.sequence
        if stored.is_stray:
            findings.stray_count += 1
            if len(findings.strays) < _LISTED:
                findings.strays.append(stored.place)
            return None
        findings.commits += 1
        hash = hashlib.sha256(stored.data).digest()
        if stored.sequence <= self._upto:
            self._marks += _mark(stored.sequence, stored.key, hash)
        head = self._heads.get(stored.key)
        self._heads[stored.key] = (head[0] + 1 if head else 1), hash
        try:
            commit: Fields = from_json(stored.data)
            self._heads[stored.key] = int(commit["version"]), hash
            for problem in self._problems(stored, commit, head, payloads):
                findings.fault(f"{stored.place}, version {commit['version']}: {problem}")
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            findings.fault(
                f"{stored.place}: not a commit, or one that does not follow from those before ({error!r:.100})"
            )
            return None
        return commit

    def _problems(
        self, stored: Stored, commit: Fields, head: tuple[int, bytes] | None, payloads: dict[str, bytes]
    ) -> Iterator[str]:
        key, events = stored.key, commit["events"]
        if commit["format"] != commits.FORMAT:
            problem = f"it has format {commit['format']!r:.20}, and this version reads format {commits.FORMAT}"
            yield f"{problem}; {_USE_NEWER}"
            return
        yield from self._of_its_place(stored, commit, head)
        kind = key.partition(".")[0]
        if kind != "ledger" and (key in self._tombstoned or (events[0]["type"] == "tombstone" and len(events) > 1)):
            yield "something follows a tombstone"
        if self._rules.acts_after_its_receipt(key, commit):
            yield "a command acts after it was told that it had changed nothing"
        for index, event in enumerate(events):
            if "stored" in event:
                checksum = event["stored"]["sha256"]
                data = payloads.get(commits.payload_name(key, checksum))
                if data is None or commits.sha256(data) != checksum:
                    yield f"payload {checksum} is {'missing' if data is None else 'altered'}"
                    continue
                events[index] = from_json(data)
            yield from self._of_an_event(stored, commit, events[index])

    def _of_its_place(self, stored: Stored, commit: Fields, head: tuple[int, bytes] | None) -> Iterator[str]:
        """`head` is the version and the hash of the aggregate's commit before this one."""
        events, version = commit["events"], commit["version"]
        if commit["aggregate"] != stored.key:
            yield f"it belongs to {commit['aggregate']:.300}"
        if head is None and events[0]["type"] == "restated":
            self._late.runs[stored.key] = version - 1, commit["prev"]
        elif head is not None or events[0]["type"] != "tombstone":
            expected, previous = (head[0] + 1, head[1].hex()) if head else (1, None)
            if version != expected:
                yield f"version {expected} should come here"
            elif commit["prev"] != previous:
                yield "the hash chain breaks: the commit before it was changed, or this one was"
        if stored.headers is not None:
            expected_headers = commits.headers_for(version, (event["type"] for event in events))
            if any(stored.headers.get(name) != value for name, value in expected_headers.items()):
                yield "its headers do not match it"

    def _of_an_event(self, stored: Stored, commit: Fields, event: Fields) -> Iterator[str]:
        kind = stored.key.partition(".")[0]
        try:
            type = MAPPERS[kind].class_of(event).TOPIC
        except Newer as unknown:
            yield f"{unknown}; {_USE_NEWER}"
            return
        if type == "tombstone":
            yield from self._tombstone(stored.key, commit, event)
        elif type == "generations_pruned":
            self._removals[f"times that {commit['by']['principal']} pruned a run's old generations"] += 1
            self._note_removed(event["of"], event)
            yield from self._late.take_record(event)
        for check in self._rules.checks.get(kind, {}).get(type, ()):
            try:
                check(stored.key, commit, event)
            except TookEffectTwice as twice:
                self.findings.repeated_effect(f"{stored.place}, version {commit['version']}: {twice}")
            except Broken as broken:
                yield str(broken)

    def _tombstone(self, key: str, commit: Fields, event: Fields) -> Iterator[str]:
        self._tombstoned.add(key)
        self._removals[f"aggregates {event['how']} by {commit['by']['principal']}"] += 1
        hashes = self._note_removed(key, event)
        pruned = event.get("pruned_before", 0)
        if pruned:
            self._late.runs.setdefault(key, (pruned, None))
        if pruned + len(hashes) != commit["version"] - 1 or (hashes and hashes[-1] != commit["prev"]):
            yield "the tombstone's hashes are not those of the commits before it"

    def _note_removed(self, key: str, event: Fields) -> list[str]:
        """The hashes of the commits among them."""
        self._removed.extend(sequence for sequence, _ in event["removed"])
        kept = [(sequence, hash) for sequence, hash in event["removed"] if hash is not None]
        self._removed_marks += (_mark(at, key, bytes.fromhex(hash)) for at, hash in kept if at <= self._upto)
        return [hash for _, hash in kept]

    def _conclude(self) -> None:
        findings, cut = self.findings, self._source.cut
        whole = self._heads.keys() - self._late.runs.keys() if cut.filter else None
        for message in self._rules.unexplained(_Absent(self._tombstoned, whole), self._late.calls):
            findings.fault(message)
        if cut.filter is None:
            for message in self._late.unaccounted():
                findings.fault(message)
            if cut.end > self._last:
                self._gaps.extend((self._last + 1, cut.end))
            self._check_gaps()
        else:
            findings.notes.append("this is only part of a log, so a missing aggregate does not show")
        findings.notes += (f"{what}: {count:,}" for what, count in (self._removals + self._rules.notes).items())

    def _check_gaps(self) -> None:
        removed = sorted(set(self._removed))
        for first, last in zip(self._gaps[::2], self._gaps[1::2], strict=True):
            if missing := last - first + 1 - (bisect_right(removed, last) - bisect_left(removed, first)):
                span = f"sequence {first}" if first == last else f"sequences {first} to {last}"
                self.findings.fault(f"{span}: {missing:,} missing from the stream, and no tombstone accounts for that")


@dataclass
class _Absent:
    """The aggregates that a log is not expected to have: removed ones, and those left out of a partial export."""

    tombstoned: set[str]
    present: set[str] | None

    def __contains__(self, key: object) -> bool:
        return key in self.tombstoned or (self.present is not None and key not in self.present)

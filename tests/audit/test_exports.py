"""Exports and their verification, with no NATS."""

import asyncio
import copy
import gzip
import json
import re
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from audit.conftest import FIXTURE, faults_in, rewritten
from perdure import PerdureError
from rig.processes import ROOT, perdure

DATA = FIXTURE.read_bytes()
LINES = DATA.splitlines(keepends=True)
ANY_LINE = st.integers(0, len(LINES) - 1)
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def complaint(tmp_path_factory):
    path = tmp_path_factory.mktemp("edited") / "export"

    def check(data):
        path.write_bytes(data)
        try:
            return next(iter(asyncio.run(faults_in(path))), None)
        except PerdureError as error:
            return error.message

    return check


@pytest.mark.parametrize(
    "saved",
    [
        DATA,
        DATA.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + DATA,
        b"\n" + DATA.replace(b"\n", b"\n \n\n"),
        DATA.rstrip(),
        DATA.decode().replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(DATA),
    ],
    ids=["as written", "CRLF", "BOM", "blank lines", "no last newline", "UTF-16", "gzip"],
)
def test_an_export_verifies_however_it_was_saved(complaint, saved):
    assert complaint(saved) is None


@quick
@given(st.integers(0, len(DATA) - 2), st.integers(0, 3), st.binary(max_size=3))
def test_any_edit_is_caught_with_its_line(complaint, at, length, put):
    edited = DATA[:at] + put + DATA[at + length :]
    lines = edited.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    assume([it.rstrip(b"\r") for it in lines if it.strip()] != DATA.split(b"\n")[:-1])  # not just saved another way

    assert re.search(r"line \d+", complaint(edited))


@quick
@given(ANY_LINE, st.integers(1, 30))
def test_any_deletion_is_caught(complaint, first, count):
    assert complaint(b"".join(LINES[:first] + LINES[first + count :]))


@quick
@given(ANY_LINE, ANY_LINE, st.booleans())
def test_any_reordering_or_repeat_is_caught(complaint, source, target, keep):
    lines = list(LINES)
    lines.insert(target, lines[source] if keep else lines.pop(source))
    assume(lines != LINES)

    assert complaint(b"".join(lines))


@quick
@given(st.floats(0, 1), st.booleans())
def test_any_truncation_is_caught(complaint, share, zipped):
    data = gzip.compress(DATA, mtime=0) if zipped else DATA

    assert "line" in complaint(data[: int((len(data) - 2) * share)])


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "line 1: it is empty"),
        (b"id,amount\n1,2\n", "line 1: this is not the header of a Perdure export"),
        (
            DATA.replace(b'"format":1', b'"format":2', 1),
            "line 1: the export has format 2, and this version reads format 1",
        ),
        (b"".join(LINES[:9]), "line 9: the file ends here without its seal"),
        (
            b"".join([*LINES[:4], LINES[4].replace(b'"by"', b'"By"'), *LINES[5:]]),
            "line 5: the line does not match its own",
        ),
        (b"".join(json.dumps(json.loads(it)).encode() + b"\n" for it in LINES), "line 2: this is not a record as"),
        (DATA + DATA, "something follows the seal"),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_its_line_and_cause(complaint, data, says):
    assert says in complaint(data)


def find(commits, type, kind="agent"):
    return next(
        (commit, event)
        for commit in commits
        for event in commit["events"]
        if event["type"] == type and commit["aggregate"].startswith(kind)
    )


def repeating(type, kind):
    def edit(commits):
        commit, event = find(commits, type, kind)
        commit["events"].append(copy.deepcopy(event))

    return edit


def removing(type, kind="agent"):
    def edit(commits):
        commit, event = find(commits, type, kind)
        commit["events"][commit["events"].index(event)] = {"type": "timer_fired", "due": commit["at"]}

    return edit


def changing(type, kind="agent", by=None, **fields):
    def edit(commits):
        commit, event = find(commits, type, kind)
        event |= fields
        commit["by"] = by or commit["by"]

    return edit


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (repeating("completed", "agent"), "has a second terminal event"),
        (repeating("completed", "workflow"), "ends a second time"),
        (removing("completed"), "notified before it has ended"),
        (removing("approved"), "attempted without approval"),
        (removing("action_began"), "was not begun by conversation"),
        (changing("approved", by={"sender": "ana", "principal": "ana"}), "names 'max', but was sent by 'ana'"),
        (lambda it: find(it, "approval_requested")[1].update(requester="max"), "'max' decided their own request"),
        (changing("approved", scope="other"), "without the scope perdure:approve"),
        (changing("approval_requested", input={"amount": 1}), "does not match its id"),
        (changing("attempted", "ledger", input={"amount": 499}), "other input than was asked for"),
        (repeating("settled", "ledger"), "settled twice"),
        (lambda it: find(it, "replied")[1].update(type="gossiped"), "unknown to this version"),
        (changing("replied", stored={"sha256": "0" * 64, "size": 1}), "is missing"),
    ],
)
async def test_a_history_that_breaks_a_rule_is_named_though_its_chains_hold(tmp_path, edit, says):
    assert says in "\n".join(await faults_in(rewritten(tmp_path / "forged", edit)))


async def test_only_an_anchor_shows_a_cut_tail_or_a_rewrite(tmp_path):
    async def verify(file, *more):
        finished = await perdure("audit", "verify", str(file), "--anchor", "anchor.json", *more, cwd=tmp_path)
        return finished.status, finished.out

    await perdure("audit", "anchor", str(FIXTURE), "--key", "key", "-o", "anchor.json", cwd=tmp_path)
    anchor = json.loads((tmp_path / "anchor.json").read_text())
    cut, forged = (
        rewritten(tmp_path / "cut", list.pop),
        rewritten(tmp_path / "forged", changing("approved", reason="x")),
    )
    assert await faults_in(cut) == await faults_in(forged) == []
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0

    good, short, other = await asyncio.gather(
        verify(FIXTURE, "--public-key", anchor["public_key"]), verify(cut), verify(forged)
    )

    assert good[0] == 0 and "those that were anchored" in good[1]
    assert short[0] == 1 and "the tail is missing" in short[1]
    assert other[0] == 1 and "rewritten" in other[1]
    await perdure("audit", "anchor", "forged", "--key", "forgers", "-o", "anchor.json", cwd=tmp_path)
    assert "signature is not valid" in (await verify(forged, "--public-key", anchor["public_key"]))[1]


def test_the_script_in_the_docs_checks_the_chains(tmp_path):
    script = re.search(r"```python\n(import hashlib.*?)```", (ROOT / "docs" / "audit.md").read_text(), re.DOTALL)[1]
    (tmp_path / "edited").write_bytes(DATA.replace(b'"amount":250', b'"amount":499'))
    (tmp_path / "cut").write_bytes(b"".join(LINES[:-1]))

    def run(path):
        return subprocess.run([sys.executable, "-S", "-c", script, path], capture_output=True, text=True)

    assert "chains hold" in run(FIXTURE).stdout
    assert "chain breaks" in run(tmp_path / "edited").stderr and "seal" in run(tmp_path / "cut").stderr

"""mypy and pyright, on a file of planted mistakes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from rig.processes import ROOT, needed

MISTAKES = Path(__file__).with_name("mistakes.py")
LINES = dict(enumerate(MISTAKES.read_text().splitlines(), 1))
PLANTED = {number for number, line in LINES.items() if "  # wrong" in line}
ONLY_FOR_PYRIGHT = {number for number, line in LINES.items() if "only pyright" in line}


def test_mypy_finds_every_planted_mistake_and_no_other():
    argv = [sys.executable, "-m", "mypy", str(MISTAKES)]
    said = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout

    assert {int(line) for line in re.findall(r"mistakes\.py:(\d+): error", said)} == PLANTED - ONLY_FOR_PYRIGHT, said


def test_pyright_finds_every_planted_mistake_and_no_other():
    pyright = ROOT / ".tools/node_modules/pyright/index.js"
    needed(shutil.which("node") and pyright.exists(), "pyright")
    argv = ["node", str(pyright), "--outputjson", "--pythonpath", sys.executable, MISTAKES.name]
    said = json.loads(subprocess.run(argv, cwd=MISTAKES.parent, capture_output=True, text=True).stdout)

    errors = {
        it["range"]["start"]["line"] + 1: it["message"]
        for it in said["generalDiagnostics"]
        if it["severity"] == "error"
    }
    assert errors.keys() == PLANTED, {line: errors.get(line) for line in errors.keys() ^ PLANTED}

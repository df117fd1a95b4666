"""The benchmarks take too long to run here, but they borrow from the source and the tests, which change under them."""

import subprocess
import sys

from rig.processes import ROOT


def test_every_benchmark_loads():
    folder = ROOT / "benchmarks"
    names = ", ".join(path.stem for path in folder.glob("*.py"))
    code = f"import {names}; print(type(turns.messages_api()).__name__)"

    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)

    assert done.stdout == "MessagesApi\n", done.stderr

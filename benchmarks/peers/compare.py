#!/usr/bin/env python3
"""Every engine on `prompt` and `steps`, syncing each write, on the local disk and on a slow one.

They take turns, so that all meet the same noise. Prints the medians as Markdown.
"""

import argparse
import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median

ENGINES = ["perdure:services", "restate:http", "temporal:local", "dbos:embedded", "langgraph:postgres"]
COLUMNS = {
    "workflows/s": lambda run: run["throughput"]["per_s"],
    "CPU-ms each": lambda run: run["throughput"]["cpu_ms"]["total"],
    "median ms, one in flight": lambda run: run["latency"]["p50_ms"],
}


def measure(engine: str, workload: str, options: list[str]) -> dict:
    peer, variant = engine.split(":")
    argv = [sys.executable, Path(__file__).with_name("run.py"), peer, workload, "--variant", variant, *options]
    line = subprocess.check_output(argv, text=True)
    print(line, end="", file=sys.stderr)
    return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to run.py.")
    parser.add_argument("--engines", nargs="+", default=ENGINES, metavar="PEER:VARIANT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-disk", nargs="+", default=["0", "2"], metavar="MS", help="added to each sync")
    args, others = parser.parse_known_args()
    for delay, workload in product(args.slow_disk, ("prompt", "steps")):
        options = ["--seconds", "4", "--slow-disk", delay, *others]
        rounds = [{it: measure(it, workload, options) for it in args.engines} for _ in range(args.rounds)]
        print(f"| `{workload}`, syncs +{delay} ms | {' | '.join(COLUMNS)} |\n|---{'|---:' * len(COLUMNS)}|")
        for engine in args.engines:
            figures = (median(read(runs[engine]) for runs in rounds) for read in COLUMNS.values())
            print(f"| {engine} | {' | '.join(f'{it:.1f}' for it in figures)} |")
        print(flush=True)


if __name__ == "__main__":
    main()

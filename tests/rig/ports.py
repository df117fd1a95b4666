"""Ports that stay free until a test's own program takes them."""

import itertools
import os
import random
import socket
from contextlib import suppress

# Below 32768, where the kernel picks no ports for other tests' connections. Each worker has a band of its own.
BAND = 500
FIRST = 10_000 + BAND * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 40)

_in_turn = itertools.cycle(random.sample(range(FIRST, FIRST + BAND), BAND))  # two test runs may share a machine


def free_ports(count):
    return [_free_port() for _ in range(count)]


def _free_port():
    for port in itertools.islice(_in_turn, BAND):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"all {BAND} ports from {FIRST} are taken")

"""What goes wrong in a simulation, all of it drawn from one seed, and the trace of what happened."""

import random
from collections import Counter
from typing import NamedTuple

from perdure.simulation.loop import VirtualLoop

RATES = {
    "crash": 0.002,  # these three, at each append, effect and acknowledgement
    "freeze": 0.0015,
    "outage": 0.001,
    "duplicate": 0.03,
    "miscount": 0.05,  # of messages that come again
    "drop": 0.03,
    "delay": 0.01,
    "reorder": 0.2,
    "lost reply": 0.02,
    "clock skew": 0.5,
    "provider error": 0.1,
}


class Happening(NamedTuple):
    time: float
    process: str
    what: str
    subject: str
    data: bytes

    def __str__(self) -> str:
        data = self.data[:160].decode(errors="replace")
        return f"{self.time:12.4f} {self.process:12} {self.what} {self.subject} {data}".rstrip()


class Faults:
    def __init__(self, loop: VirtualLoop, seed: int, *, active: bool) -> None:
        self.random = random.Random(seed)
        self.active = active
        self.fired: Counter[str] = Counter()
        self.trace: list[Happening] = []
        self.points = 0
        self.crash_at: int | None = None
        self.crashed: str | None = None
        self._loop = loop

    def note(self, process: str, what: str, subject: str = "", data: bytes = b"") -> None:
        self.trace.append(Happening(self._loop.now, process, what, subject, data))

    def strikes(self, kind: str, process: str) -> bool:
        if not self.active or self.random.random() >= RATES[kind]:
            return False
        self.fired[kind] += 1
        self.note(process, f"FAULT {kind}")
        return True

    def latency(self, process: str, lease: float) -> float:
        if not self.active:
            return 0
        if self.strikes("delay", process):
            return self.random.uniform(0, self.random.choice([0.05, 0.2, 1.5]) * lease)
        return self.random.uniform(0, 0.005)

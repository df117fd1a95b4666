"""The latest idempotency keys and receipts of a run, small enough for a generation to hand them to the next.

A run that is loaded from its latest generation has only these. If a command is known to have come before, and may have
done so earlier than they reach, the whole log is read.
"""

import hashlib
from base64 import b64encode
from collections import OrderedDict
from datetime import datetime
from typing import NamedTuple

from perdure_shared import limits
from perdure_shared.events.runs import Remembered
from perdure_shared.values.json import Json, dumps

_NAME = 11  # letters of base64. Two of 10,000 names are the same once in 10**12 runs
_DIGEST = 6  # enough to tell a mistake from a repeat
_WORD = 1 + _NAME + _DIGEST  # of a key, with the space before it


def _name(parts: tuple[str, str]) -> str:
    return b64encode(hashlib.blake2b(dumps(parts)).digest())[:_NAME].decode()


def short(digest: str | None) -> str:
    return (digest or "")[:_DIGEST].ljust(_DIGEST, "-")


class Answer(NamedTuple):
    digest: str
    receipt: dict[str, Json]
    by: datetime  # it was given no later


class Repeats:
    def __init__(self) -> None:
        self._carried_keys = ""  # searched as they are packed, since unpacking them would slow every load
        self._keys: OrderedDict[str, str] = OrderedDict()
        self._answers: OrderedDict[str, Answer] = OrderedDict()
        self.horizon: datetime | None = None  # it has every receipt that was given later

    def digest_of(self, verb: str, key: str) -> str | None:
        name = _name((verb, key))
        if name in self._keys or (start := self._carried_keys.rfind(f" {name}")) < 0:
            return self._keys.get(name)
        return self._carried_keys[start + _WORD - _DIGEST : start + _WORD]

    def answer_to(self, identity: tuple[str, str]) -> Answer | None:
        return self._answers.get(_name(identity))

    def add_key(self, verb: str, key: str, digest: str | None) -> None:
        self._keys[_name((verb, key))] = short(digest)
        if len(self._keys) > limits.CARRIED_KEYS:
            self._keys.popitem(last=False)

    def add_answer(self, identity: tuple[str, str], digest: str | None, receipt: dict[str, Json], at: datetime) -> None:
        self._answers[_name(identity)] = Answer(short(digest), receipt, at)
        if len(self._answers) > limits.CARRIED_RECEIPTS:
            _, dropped = self._answers.popitem(last=False)
            self.horizon = max(dropped.by, self.horizon or dropped.by)

    def packed(self) -> Remembered:
        """A word for each: its name, its digest, and for a command which of the few different receipts it got."""
        places: dict[bytes, int] = {}
        receipts: list[dict[str, Json]] = []
        commands = []
        for name, answer in self._answers.items():
            place = places.setdefault(dumps(answer.receipt), len(places))
            if place == len(receipts):
                receipts.append(answer.receipt)
            commands.append(f"{name}{answer.digest}{place}")
        keys = self._carried_keys + "".join(f" {name}{digest}" for name, digest in self._keys.items())
        keys = keys[-limits.CARRIED_KEYS * _WORD :]
        return Remembered(keys=keys, commands=" ".join(commands), receipts=receipts, horizon=self.horizon)

    @classmethod
    def unpacked(cls, packed: Remembered, at: datetime) -> "Repeats":
        repeats = cls()
        end = _NAME + _DIGEST
        repeats._carried_keys = packed.keys
        for word in packed.commands.split():
            repeats._answers[word[:_NAME]] = Answer(word[_NAME:end], packed.receipts[int(word[end:])], at)
        repeats.horizon = packed.horizon
        return repeats

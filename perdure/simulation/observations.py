"""What a simulation sees that is not in the log. The checks hold the two against each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure.app import App
from perdure_shared.domain.address import Address
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.json import Json

Receipt = tuple[Address, str, dict[str, Json]]  # what it was sent to, its verb, and its body with the answer


class Answered(NamedTuple):
    """A receipt, also a refusal, and how long the log was when it came."""

    log_end: int
    receipt: dict[str, Json]


class Began(NamedTuple):
    """A call of a step, tool or action, and how long the log was then."""

    fn: Function
    key: str
    log_end: int
    just_thawed: bool


@dataclass
class Observations:
    apps: dict[str, App] = field(default_factory=dict)  # that each process ran
    receipts: list[Receipt] = field(default_factory=list)
    answers: dict[tuple[str, str], list[Answered]] = field(default_factory=dict)  # by sender and request id
    calls: list[Began] = field(default_factory=list)
    late_calls: list[Began] = field(default_factory=list)  # those that began past their deadline
    results: dict[str, list[Any]] = field(default_factory=dict)  # what steps returned, by idempotency key
    stray_generators: list[str] = field(default_factory=list)  # begun by workflow code, and left to another loop
    without_resources: list[str] = field(default_factory=list)  # calls that were made so

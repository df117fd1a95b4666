"""`Limit`: how many at once, and how many in a period."""

import copy
import re
from typing import Literal, Self
from uuid import UUID

from perdure_shared import limits
from perdure_shared.domain.address import Address, check_name
from perdure_shared.domain.shapes import Terms
from perdure_shared.errors import Refusal
from perdure_shared.usercode.options import expect, expect_text
from perdure_shared.values.durations import seconds

LIMITS = "_limit_"  # and its name, in place of an action's name in the ledger

_WHOLE, _OF = "all", "of-"
_KEY_LENGTH = limits.ID_LENGTH - len(_OF)
_RATE = re.compile(r"\s*([0-9]{1,12})\s*(?:/| per )\s*([0-9.]*)(.+)")


class Limit:
    """Caps how many go `at_once`, and how many begin in a period, across all runs, replicas and services.

    `rate` is text such as "10/s" or "500/15min". With `per="tenant"`, each tenant has that much of its own. Give it as
    `limit=` to a step, workflow, agent, tool or action. All that have the same `name` are one limit.
    """

    def __init__(
        self, name: str, *, at_once: int | None = None, rate: str | None = None, per: Literal["tenant"] | None = None
    ) -> None:
        self.name = check_name(name, "limit")
        where = f"limit {name!r}"
        if at_once is None and rate is None:
            raise Refusal("invalid", f"{where}: give at_once=, rate= or both")
        if at_once is not None and (type(at_once) is not int or not 1 <= at_once <= limits.LIMIT_AT_ONCE):
            raise Refusal("invalid", f"{where}: at_once must be a whole number from 1 to {limits.LIMIT_AT_ONCE:,}")
        if per not in (None, "tenant"):
            raise Refusal("invalid", f'{where}: per must be "tenant" or None; for any other key, use .of(key)')
        count, period = (None, None) if rate is None else _parsed(rate, f"{where}: rate")
        self.terms = Terms(at_once=at_once, count=count, seconds=period)
        self.per = per
        self._id = _WHOLE

    def __repr__(self) -> str:
        return f"<{describe(self.address(None))}>"

    def of(self, key: str | int | UUID) -> Self:
        """A limit with the same numbers, of which each value of `key` has its own."""
        where = f"limit {self.name!r}: key"
        expect(key, str | int | UUID, where, "text, a whole number or a UUID")
        expect_text(str(key), where)
        if self._id != _WHOLE or len(str(key)) > _KEY_LENGTH:
            raise Refusal("invalid", f"{where}: give one key, of at most {_KEY_LENGTH} characters")
        keyed = copy.copy(self)
        keyed._id = f"{_OF}{key}"
        return keyed

    def address(self, tenant: str | None) -> Address:
        return Address("ledger", LIMITS + self.name, self._id, tenant if self.per == "tenant" else None)


def _parsed(rate: str, field: str) -> tuple[int, float]:
    expect(rate, str, field, 'text such as "10/s"')
    found = _RATE.fullmatch(rate)
    if found is None or not 1 <= int(found[1]) <= limits.LIMIT_RATE:
        raise Refusal("invalid", f'{field}: {rate!r:.80} must be 1 to {limits.LIMIT_RATE:,} in a period, as in "10/s"')
    if (period := seconds(f"{found[2] or 1}{found[3]}", field)) == 0:
        raise Refusal("invalid", f"{field}: its period cannot be zero")
    return int(found[1]), period


def checked_limit(limit: Limit | None, where: str) -> Limit | None:
    expect(limit, Limit | None, f"{where}: limit", "a Limit")
    return limit


def name_and_key(address: Address) -> tuple[str, str | None]:
    return address.name.removeprefix(LIMITS), None if address.id == _WHOLE else address.id.removeprefix(_OF)


def describe(address: Address) -> str:
    name, key = name_and_key(address)
    return f"limit {name!r}" + ("" if key is None else f" of {key!r}")

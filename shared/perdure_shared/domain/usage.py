"""Tokens: counted per model call, and summed by model so that they can be priced."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from perdure_shared.errors import Failure, Refusal


class Usage(BaseModel):
    """The tokens used by one model call, or by several added together."""

    model_config = ConfigDict(frozen=True)

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """All the tokens: input, output, and those read from or written to the cache."""
        return self.input_tokens + self.output_tokens + self.cache_read_tokens + self.cache_write_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
        )


Spend = Mapping[str, Usage]


def combine(spend: Spend, more: Spend | None) -> dict[str, Usage]:
    combined = dict(spend)
    for model, usage in (more or {}).items():
        combined[model] = combined[model] + usage if model in combined else usage
    return combined


def total(spend: Spend | None) -> Usage:
    return sum((spend or {}).values(), Usage())


class Price(BaseModel):
    """What a model costs per million tokens, in any one currency.

    Cached tokens cost as much as input unless they are priced.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)

    def of(self, usage: Usage) -> float:
        return (
            usage.input_tokens * self.input
            + usage.output_tokens * self.output
            + usage.cache_read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
        ) / 1_000_000


class Budget(BaseModel):
    """A limit on what model calls may spend: `tokens`, or a `cost` with the `prices` of the models by name.

    Once this much is spent, the next model call is refused. On an agent, `per` says over what it is counted.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tokens: int | None = Field(default=None, ge=0)
    cost: float | None = Field(default=None, ge=0)
    prices: dict[str, Price] | None = None
    per: Literal["turn", "conversation"] = "turn"

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.tokens is None and self.cost is None) or (self.cost is not None and not self.prices):
            raise ValueError("a budget needs tokens, or a cost and the prices of its models")
        return self

    @classmethod
    def of(cls, budget: "Budget | int | None") -> "list[Budget]":
        if budget is None:
            return []
        if isinstance(budget, Budget):
            return [budget]
        try:
            return [cls(tokens=budget)]
        except ValidationError:
            raise Refusal("invalid", f"budget: give a number of tokens or a Budget, not {budget!r:.80}") from None

    def less(self, spend: Spend) -> "Budget":
        prices = self.prices or {}
        paid = sum(prices[model].of(usage) for model, usage in spend.items() if model in prices)
        return Budget(
            tokens=None if self.tokens is None else max(0, self.tokens - total(spend).total_tokens),
            cost=None if self.cost is None else max(0, self.cost - paid),
            prices=self.prices,
        )

    def objection(self, model: str) -> Failure | None:
        """Why what is left does not allow a call of this model."""
        if self.tokens == 0 or self.cost == 0:
            return Failure(
                code="budget_exceeded", message=f"the {'token' if self.tokens == 0 else 'cost'} budget is spent"
            )
        if self.cost is not None and model not in (self.prices or {}):
            return Failure(code="budget_exceeded", message=f"the cost budget has no price for model {model!r}")
        return None

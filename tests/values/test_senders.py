"""What becomes of a model that a sender has built, and then perhaps changed, at the receiver's validators."""

import html
from datetime import datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, Base64Bytes, BaseModel, Field, model_validator

from perdure import App, Step, workflow
from rig.waiting import refused
from values.kinds import MOMENTS

Upper = Annotated[str, AfterValidator(str.upper)]
InCents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Price(BaseModel):
    currency: Upper = "usd"
    tags: Annotated[list[str], AfterValidator(sorted)] = []


class Line(BaseModel):
    count: int
    total: int = 0

    @model_validator(mode="after")
    def derive(self):
        self.total = self.count * 3
        return self


class Stamped(BaseModel):
    amount: InCents
    token: UUID | None = None

    @model_validator(mode="after")
    def stamp(self):
        self.token = uuid4()
        return self


class Comment(BaseModel):
    text: Annotated[str, AfterValidator(html.escape)]


class Capped(BaseModel):
    amount: Annotated[int, AfterValidator(lambda dollars: min(dollars, 100) * 100)]


class Flagged(BaseModel):
    amount: InCents
    size: str = ""

    @model_validator(mode="after")
    def derive(self):
        self.size = "large" if self.amount > 1_000 else "small"
        return self


class Discounted(BaseModel):
    rate: Annotated[Decimal, AfterValidator(lambda percent: round(percent / 100, 2))] = Decimal(0)


class Token(BaseModel):
    data: Base64Bytes
    due: datetime = Field(alias="dueAt")

    @model_validator(mode="before")
    @classmethod
    def read_by_alias(cls, given):
        return given if given["dueAt"] else None


def taking(annotation):
    @workflow
    async def flow(step: Step, given: annotation) -> list[annotation]:
        return [given, await step.wait_for_signal("again", output=annotation)]

    return flow


async def arrivals(simulation, annotation, value):
    sim = simulation(App(workflows=[flow := taking(annotation)]))
    run = await sim.client().start(flow, value)
    await run.signal("again", value)
    arrived = await run.result()
    await sim.check()
    return arrived


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (Price(), Price()),
        (Price().model_copy(update={"currency": "jpy"}), Price(currency="JPY")),
        (Price().model_copy(update={"tags": ["b", "a"]}), Price(tags=["a", "b"])),
        (Line(count=1).model_copy(update={"count": 2}), Line(count=2)),
        (Comment(text="plain"), Comment(text="plain")),
        (Token(data=b"/wD+", dueAt=MOMENTS[0]), Token(data=b"/wD+", dueAt=MOMENTS[0])),
    ],
)
async def test_a_default_stands_and_what_was_changed_afterwards_is_tidied(simulation, sent, arrives):
    assert await arrivals(simulation, type(sent), sent) == [arrives, arrives]


async def test_a_sender_cannot_choose_what_a_validator_stamps(simulation):
    sent = Stamped(amount=5)

    for arrived in await arrivals(simulation, Stamped, sent):
        assert arrived.amount == 500 and arrived.token not in (None, sent.token)


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        (Comment.model_construct(text="<b>"), "input.text"),
        (Comment(text="this & that"), "input.text"),
        (Capped(amount=5), "input.amount"),
        (Discounted(rate=15), "input.rate"),
        (Flagged(amount=5), "input.size"),
    ],
)
async def test_what_might_be_converted_twice_or_never_is_refused_by_name(simulation, sent, field):
    client = simulation(App(workflows=[taking(type(sent))])).client()

    await refused(client.start("flow", sent), "invalid", f"{field}: its validator would change it; send a dict")


async def test_a_dict_is_validated_once(simulation):
    assert [it.text for it in await arrivals(simulation, Comment, {"text": "<b>"})] == ["&lt;b&gt;"] * 2

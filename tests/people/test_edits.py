"""An approver's edit is read as an ordinary input would be, and what is carried out is what they wrote."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    StrictInt,
    field_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel

from perdure import App, Approvers, Step, action, workflow
from rig.waiting import refused


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Terms(Camel):
    gross: int
    held_back: int = 0


class Payout(Camel):
    terms: Terms


class Capped(Camel):
    net_amount: int

    @model_validator(mode="before")
    @classmethod
    def cap(cls, given):
        if given.get("netAmount", 0) > 10:
            raise ValueError("over the cap")
        return given


class Strict(BaseModel):
    amount: StrictInt


class Share(BaseModel):
    part: float = Field(gt=0)


class Encoded(BaseModel):
    amount: int
    document: Base64Bytes = b""
    details: Json[dict]


class InCents(BaseModel):
    amount: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    note: str = ""


class Card(BaseModel):
    number: str


class Wallet(BaseModel):
    number: str


class Transfer(BaseModel):
    amount: int
    to: Card | Wallet

    @model_validator(mode="after")
    def cap(self):
        if isinstance(self.to, Wallet) and self.amount > 10:
            raise ValueError("too much for a wallet")
        return self


@dataclass
class Line:
    count: int = 1
    price: int = 0


class Deposit(BaseModel):
    held: int = Field(0, serialization_alias="heldBack")


class Order(BaseModel):
    line: Line = Line()
    deposit: Deposit = Deposit()
    tip: Annotated[int, AfterValidator(lambda tip: min(tip, 10))] = 0
    total: Decimal = Field(Decimal(5), serialization_alias="Total")
    due: datetime | None = None
    tags: set[int] = set()


class Labelled(BaseModel):
    amount: int
    label: str = "fee"

    @field_serializer("label")
    def with_the_amount(self, label):
        return label if self.amount < 100 else f"large {label}"


PAYOUT = Payout(terms=Terms(gross=5, heldBack=1))
TO_A_WALLET = Transfer(amount=5, to=Wallet(number="1"))


async def waiting(simulation, given, changes):
    """The approval of a call with this input, and what has been carried out."""
    paid = []

    @action(approval=Approvers(1, may_change=list(changes)))
    async def pay(it: type(given)) -> None:
        paid.append(it)

    @workflow
    async def paying(step: Step) -> None:
        await step.act("pay", pay, given)

    sim = simulation(App(workflows=[paying], actions=[pay]))
    (approval,) = (await (await sim.client("ana").start(paying)).status()).approvals
    return sim, approval, paid


@pytest.mark.parametrize(
    ("given", "changes", "expected"),
    [
        (PAYOUT, {"terms": {"gross": 5, "heldBack": 4}}, Payout(terms=Terms(gross=5, heldBack=4))),
        (Capped(netAmount=5), {"netAmount": 9}, Capped(netAmount=9)),
        (
            Encoded(amount=5, document="aGk=", details='{"a": 1}'),
            {"amount": 4},
            Encoded(amount=4, document="aGk=", details='{"a": 1}'),
        ),
        (InCents(amount=5), {"note": "fine"}, InCents(amount=5, note="fine")),
        (Order(), {"Total": 4.1}, Order(total=Decimal("4.1"))),
        (Order(), {"due": "2027-01-01T00:00+00:00"}, Order(due=datetime(2027, 1, 1, tzinfo=UTC))),
        (Order(), {"tags": [9, 1]}, Order(tags={1, 9})),
        (TO_A_WALLET, {"amount": 9}, Transfer(amount=9, to=Wallet(number="1"))),
    ],
)
async def test_what_the_approver_wrote_is_carried_out(simulation, given, changes, expected):
    sim, approval, paid = await waiting(simulation, given, changes)

    await sim.client("max").approve(approval, changes=changes)

    assert paid == [expected]
    await sim.check()


@pytest.mark.parametrize(
    ("given", "changes", "says"),
    [
        (PAYOUT, {"terms": {"gross": 5, "heldback": 4}}, "changes.terms.heldback: there is no such field"),
        (Capped(netAmount=5), {"netAmount": 11}, "over the cap"),
        (Strict(amount=5), {"amount": True}, "changes.amount: .*valid integer"),
        (Share(part=0.5), {"part": "inf"}, "changes.part: it would be read as null"),
        (InCents(amount=5), {"amount": 400}, "changes.amount: cannot be edited"),
        (InCents(amount=0), {"amount": 400}, "changes.amount: it would be read as 40000"),
        (Order(), {"line": {"count": 2, "prize": 1}}, "changes.line.prize: there is no such field"),
        (Order(), {"deposit": {"heldBack": 3}}, "changes.deposit.heldBack: it would be read as 0"),
        (Order(), {"tip": 40}, "changes.tip: it would be read as 10"),
        (TO_A_WALLET, {"to": {"number": "2"}}, "changes.to: cannot be edited"),
        (TO_A_WALLET, {"amount": 11}, "too much for a wallet"),
        (Labelled(amount=5), {"amount": 500}, "also change how 'label' is shown"),
    ],
)
async def test_an_edit_that_is_not_valid_or_could_be_misread_changes_nothing(simulation, given, changes, says):
    sim, approval, paid = await waiting(simulation, given, changes)

    await refused(sim.client("max").approve(approval, changes=changes), "invalid", says)

    await sim.client("max").approve(approval)
    assert paid == [given]

"""Ordinary Python and pydantic types, and seeded values of them, nested at random."""

import dataclasses
import enum
import ipaddress
import itertools
import math
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar, Union
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
from pydantic import (
    AliasPath,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    RootModel,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")


class Paid(BaseModel):
    order: str


class Declined(BaseModel):
    order: str


class PaidInPart(Paid):
    rest: Decimal


class Money(BaseModel):
    currency: str = Field("USD", serialization_alias="code")


class Renamed(BaseModel):
    amount: int = Field(serialization_alias="sum")
    city: str = Field(validation_alias=AliasPath("address", "city"))


class Cents(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Taxed(BaseModel):
    net: int

    @model_validator(mode="after")
    def add_tax(self):
        self.net += 19
        return self


class Rounded(BaseModel):
    rate: Decimal

    @field_serializer("rate")
    def shown(self, rate):
        return f"{rate:.1f}"


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, strict=True)

    due_at: datetime
    id: UUID = Field(default_factory=uuid4)

    @computed_field
    @property
    def year(self) -> int:
        return self.due_at.year


class Internal(BaseModel):
    name: str
    rank: int = Field(0, exclude=True)


class Open(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, datetime]


class Tree(BaseModel):
    leaf: Paid | Declined
    branches: list["Tree"] = []


class Box(BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass
class Crate(Generic[T]):
    item: T


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    x: int


@dataclasses.dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


@pydantic.dataclasses.dataclass
class Checked:
    at: datetime


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


class Kind(NamedTuple):
    annotation: object
    make: Callable  # of a `random.Random`
    hashable: bool = True


def one_of(annotation, *values, hashable=True):
    return Kind(annotation, lambda chance: chance.choice(values), hashable)


def record(annotation, make):
    return Kind(annotation, make, hashable=False)


MOMENTS = (
    datetime(2026, 3, 28, 9, tzinfo=BERLIN),
    datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=1),
    datetime(1880, 1, 1, tzinfo=BERLIN),
    datetime(2026, 1, 1, 1, 2, 3, 456, tzinfo=UTC),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))),
    datetime.fromisoformat("2026-01-01T12:00"),
)
LEAVES = [
    one_of(int, 0, 1, -7, 2**70),
    one_of(bool, True, False),
    one_of(float, 1.0, -0.5, 1e300, math.inf),
    one_of(str, "", "1", "1.50", "red", "2026-01-01", "é😀", "null"),
    one_of(None, None),
    one_of(bytes, b"", b"text", b"\xff\x00\xfe"),
    one_of(Decimal, Decimal("1.50"), Decimal(1), Decimal("1E+2")),
    one_of(Fraction, Fraction(1, 3)),
    one_of(UUID, UUID(int=7)),
    one_of(datetime, *MOMENTS),
    one_of(AwareDatetime, *MOMENTS[:-1]),
    one_of(date, date(2026, 1, 1)),
    one_of(time, time(9), time(9, tzinfo=UTC), time(9, tzinfo=BERLIN)),
    one_of(timedelta, timedelta(days=-1, microseconds=1), timedelta(days=400)),
    one_of(Path, Path("a/b")),
    one_of(HttpUrl, HttpUrl("https://example.com/a")),
    one_of(ipaddress.IPv4Address, ipaddress.IPv4Address("127.0.0.1")),
    one_of(Colour, *Colour),
    one_of(Level, *Level),
    one_of(Planet, *Planet),
    one_of(Literal["red", 1], "red", 1),
    one_of(Annotated[int, Field(gt=0)], 5),
    one_of(Point | Size, Point(1), Size(1)),
    one_of(Paid | Declined, Paid(order="A"), Declined(order="A"), hashable=False),
    one_of(Paid, Paid(order="A"), PaidInPart(order="A", rest=Decimal("0.10")), hashable=False),
    record(Money, lambda chance: Money(currency=chance.choice(["USD", "JPY"]))),
    record(Renamed, lambda chance: Renamed.model_validate({"amount": 1, "address": {"city": "Oslo"}})),
    record(Cents, lambda chance: Cents(amount=chance.choice([0, 5]))),
    record(Taxed, lambda chance: Taxed(net=100)),
    record(Rounded, lambda chance: Rounded(rate=Decimal("1.234"))),
    record(Camel, lambda chance: Camel(dueAt=chance.choice(MOMENTS))),
    record(Internal, lambda chance: Internal(name="a", rank=chance.choice([0, 3]))),
    record(Open, lambda chance: Open(due=chance.choice(MOMENTS))),
    record(Tree, lambda chance: Tree(leaf=Declined(order="A"), branches=[Tree(leaf=Declined(order="B"))])),
    record(Doubling, lambda chance: Doubling(2)),
    record(Checked, lambda chance: Checked(chance.choice(MOMENTS))),
]
_numbers = itertools.count()


def some(chance, kind):
    return [kind.make(chance) for _ in range(chance.randrange(3))]


def kind_of(chance, depth=2):
    if depth == 0 or chance.random() < 0.25:
        return chance.choice(LEAVES)
    one, other = kind_of(chance, depth - 1), kind_of(chance, depth - 1)
    key = chance.choice([it for it in LEAVES if it.hashable])
    a, b, k, name = one.annotation, other.annotation, key.annotation, f"Made{next(_numbers)}"

    def mapping(make):
        return lambda chance: make({it: one.make(chance) for it in some(chance, key)[:1]})

    def pair(make):
        return lambda chance: make(one.make(chance), other.make(chance))

    def fields(cls):
        """Without validation, which would change what is in them once more."""
        if issubclass(cls, BaseModel):
            return record(cls, pair(lambda first, second: cls.model_construct(first=first, second=second)))
        return record(cls, pair(lambda first, second: cls(first=first, second=second)))

    def root():
        cls = type(name, (RootModel[list[a]],), {})
        return record(cls, lambda chance: cls.model_construct(some(chance, one)))

    shapes = [
        lambda: record(list[a], lambda chance: some(chance, one)),
        lambda: record(Sequence[a], lambda chance: chance.choice([list, tuple])(some(chance, one))),
        lambda: record(tuple[a, ...], lambda chance: tuple(some(chance, one))),
        lambda: record(tuple[a, b], pair(lambda *both: both)),
        lambda: record(deque[a], lambda chance: deque(some(chance, one))),
        lambda: record(set[k], lambda chance: set(some(chance, key))),
        lambda: record(frozenset[k], lambda chance: frozenset(some(chance, key))),
        lambda: record(dict[str, a], lambda chance: {"key": one.make(chance)}),
        lambda: record(dict[k, a], mapping(dict)),
        lambda: record(Mapping[k, a], mapping(dict)),
        lambda: record(OrderedDict[k, a], mapping(OrderedDict)),
        lambda: record(Counter[k], lambda chance: Counter(some(chance, key)[:1])),
        lambda: record(defaultdict[str, list[a]], lambda chance: defaultdict(list, key=some(chance, one))),
        lambda: record(Union[a, b], lambda chance: chance.choice([one, other]).make(chance)),  # noqa: UP007
        lambda: record(Union[a, b], lambda chance: other.make(chance)),  # noqa: UP007
        lambda: record(Box[a], lambda chance: Box[a].model_construct(item=one.make(chance))),
        lambda: record(Crate[a], lambda chance: Crate(one.make(chance))),
        lambda: fields(create_model(name, first=(a, ...), second=(b, ...))),
        lambda: fields(dataclasses.make_dataclass(name, [("first", a), ("second", b)])),
        lambda: fields(NamedTuple(name, [("first", a), ("second", b)])),
        lambda: fields(typing.TypedDict(name, {"first": a, "second": b})),
        root,
    ]
    return chance.choice(shapes)()


def portrait(value):
    """All that a program could tell about a value, in a form that `==` compares."""
    if isinstance(value, BaseModel):
        return type(value), {name: portrait(item) for name, item in value}
    if dataclasses.is_dataclass(value):
        return type(value), [portrait(getattr(value, it.name)) for it in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return type(value), [(portrait(key), portrait(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(portrait(it)) for it in value)
    if isinstance(value, list | tuple | deque):
        return type(value), [portrait(it) for it in value]
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), getattr(value.tzinfo, "key", None)
    return type(value), repr(value)

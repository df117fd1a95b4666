"""The app whose log is in fixture/. It stands for a user's program, so it stays as it is.

While the fixture is written the world is troubled: calls hang or fail, which leaves work waiting.
"""

import asyncio
import os
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, Field, field_validator

from perdure import (
    ActionFailed,
    Agent,
    App,
    Context,
    NonRetryable,
    Notice,
    Retry,
    Schedule,
    Step,
    WaitTimeout,
    WorkflowReport,
    workflow,
)
from perdure.testing import ScriptedModel, tool_call

# The clock goes on after the fixture is written. So every time in it has either long passed, or is never reached.
SOON = "1 min"
NEVER = timedelta(days=99 * 365)

BERLIN = ZoneInfo("Europe/Berlin")
EVE_OF_SUMMER_TIME = datetime(2026, 3, 28, 9, tzinfo=BERLIN)
LARGE = "All work and no play. " * 30_000


# The outside world


def folder():
    return Path(os.environ["TEST_FOLDER"])


def is_troubled():
    return (folder() / "troubled").exists()


def note(effect, key=""):
    with (folder() / "journal.tsv").open("a") as file:
        file.write(f"{effect}\t{key}\n")


def journal(where):
    """Each effect in order, with the idempotency key that it was given."""
    path = where / "journal.tsv"
    return [tuple(line.split("\t")) for line in path.read_text().splitlines()] if path.exists() else []


async def hang_while_troubled():
    while is_troubled():
        await asyncio.sleep(0.05)


async def effect(name: str, ctx: Context) -> str:
    note(name, ctx.idempotency_key)
    return name


# Payments


class Payment(BaseModel):
    to: str = Field(alias="payee")
    amount: Decimal
    due: datetime
    tags: frozenset[str]


class Verdict(BaseModel):
    sound: bool
    worth: Decimal


async def script(request):
    """Understands "ACTION PAYEE AMOUNT" and "judge THING", and answers with the action's result."""
    last = request.messages[-1]["content"][-1]
    if last["type"] == "tool_result":
        return last["content"]
    verb, *words = last["text"].split()
    if verb == "judge":
        if words == ["slowly"]:
            await hang_while_troubled()
        note(f"model judged {words[0]}")
        return {"sound": True, "worth": "12.50"}
    note(f"model asked to {last['text']}")
    return tool_call(verb, payee=words[0], amount=words[1], due="2026-03-28T09:00:00+01:00", tags=["rent", "march"])


clerk = Agent("clerk", model=ScriptedModel(script))


@clerk.action(
    permissions=["pay"],
    once_per=lambda it: (it.to, it.amount, it.due, it.tags),
    lock=lambda it: it.to,
    approval=lambda it: it.amount > 100,
    approval_timeout=NEVER,
)
async def pay(payment: Payment, ctx: Context) -> str:
    """It has no reconciler, so only the ledger keeps it from paying twice."""
    note(f"paid {payment.to} {payment.amount}", ctx.idempotency_key)
    if payment.amount == 13:
        raise ConnectionResetError
    return f"receipt for {payment.to} {payment.amount}"


@pay.check
def at_most_1000(payment: Payment, ctx: Context) -> None:
    if payment.amount + sum(it.input.amount for it in ctx.settled) > 1000:
        raise ActionFailed("over the limit")


@clerk.action(permissions=["pay"], timeout=SOON)
async def wire(payment: Payment, ctx: Context) -> str:
    note(f"wired {payment.to} {payment.amount}", ctx.idempotency_key)
    await hang_while_troubled()
    return "wired"


@wire.reconcile
def find_wire(payment: Payment, ctx: Context) -> str:
    if (f"wired {payment.to} {payment.amount}", ctx.idempotency_key) not in journal(folder()):
        raise ActionFailed("the bank has no such key")
    return "found at the bank"


@clerk.on_workflow_progress
def heard_progress(report: WorkflowReport) -> None:
    note(f"heard progress {report.data}")


@clerk.on_workflow_complete
def heard_result(report: WorkflowReport) -> None:
    note(f"heard result {report.data}")


@workflow(agent=clerk)
async def payout(step: Step, request: str) -> str:
    return await step.prompt("ask", request, timeout=NEVER)


# Waiting


async def flaky(ctx: Context) -> int:
    note(f"attempt {ctx.attempt}", ctx.idempotency_key)
    if is_troubled():
        raise ConnectionError
    return ctx.attempt


async def slow(ctx: Context) -> int:
    note("slow step began", ctx.idempotency_key)
    await hang_while_troubled()
    return ctx.attempt


async def undo(done: str) -> None:
    note(f"undid {done}")


async def wait(step, kind):
    match kind:
        case "prompt":
            return str((await step.prompt("judge", "judge slowly", output=Verdict)).worth)
        case "signal" | "paused" | "restarted":
            return await step.wait_for_signal("go", timeout=NEVER)
        case "unread":
            await step.wait_for_signal("go")
            return [await step.wait_for_signal("note") for _ in range(3)]
        case "sleep":
            return await step.sleep("nap", SOON)
        case "long sleep":
            return await step.sleep("nap", NEVER)
        case "deadline":
            try:
                return await step.wait_for_signal("go", timeout=SOON)
            except WaitTimeout:
                return "timed out"
        case "retry":
            return await step.do("flaky", flaky, retry=Retry(delay=SOON, backoff="constant"))
        case "running":
            return await step.do("slow", slow)
        case "approval":
            return (await step.wait_for_approval("ship", about={"total": Decimal("9.90")}, timeout=NEVER)).by
        case "child":
            return await step.child("child", helper, timeout=NEVER)
        case "notice":
            return await step.notice("the printer is on fire", channel="pager")
        case "reports":
            await step.report_progress(1)
            await step.update_state({"first": 1})
            await step.wait_for_signal("go")
            await step.report_progress(2)
            await step.update_state({"second": 2})
            return "reported"


@workflow(agent=clerk)
async def chore(step: Step, kind: str):
    await step.do("before", effect, f"before {kind}", undo=undo)
    outcome = await wait(step, kind)
    await step.do("after", effect, f"after {kind}")
    return outcome


@workflow
async def helper(step: Step) -> str:
    await step.do("help", effect, "helped")
    answer: str = await step.wait_for_signal("go")
    return answer


async def shout(text: str) -> str:
    note("shouted")
    return text.upper()


@workflow
async def large(step: Step, text: str) -> bool:
    shouted = await step.do("shout", shout, text)
    await step.wait_for_signal("go")
    return (text, shouted) == (LARGE, LARGE.upper())


@workflow
async def tick(step: Step, name: str) -> None:
    await step.do("tick", effect, f"{name} {step.metadata['tick']}")


async def pager(notice: Notice) -> None:
    if is_troubled():
        note("pager refused", notice.id)
        raise NonRetryable("the pager is off")
    note(f"paged {notice.text}", notice.id)


# Values. Release 0.1 changed some on their way. Its runs have acted on what they saw, so they must see the same again.


class Colour(Enum):
    RED = "red"


class Paid(BaseModel):
    reference: str


class Declined(BaseModel):
    reference: str


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    currency: str = Field("USD", serialization_alias="code")


@dataclass
class Point:
    x: int
    y: float


class Order(BaseModel):
    id: UUID = Field(alias="orderId")
    customer: str
    total: Decimal
    placed: datetime
    day: date
    grace: timedelta
    colour: Colour
    method: Annotated[Card | Cash, Field(discriminator="kind")]
    outcome: Paid | Declined
    code: int | str
    price: Price
    seal: bytes
    tags: set[str]
    size: tuple[int, Decimal]
    stock: dict[int, Point]
    remark: str | None = None

    @field_validator("customer")
    @classmethod
    def tidy(cls, name: str) -> str:
        return name.strip().title()


def an_order() -> Order:
    return Order(
        orderId=UUID(int=7),
        customer=" zoë ng ",
        total=Decimal("19.90"),
        placed=EVE_OF_SUMMER_TIME,
        day=date(2026, 3, 28),
        grace=timedelta(hours=36),
        colour=Colour.RED,
        method=Cash(),
        outcome=Declined(reference="r-1"),
        code="7",
        price=Price(cents=5, currency="JPY"),
        seal="séal".encode(),
        tags={"gift"},
        size=(2, Decimal("0.50")),
        stock={1: Point(1, 2.0)},
    )


RESULTS = {
    "model": (Order, an_order()),
    "union": (Paid | Declined, Declined(reference="r-2")),
    "validated": (Price, Price(cents=5, currency="JPY")),
    "decimal": (Decimal, Decimal("1.10")),
    "zoned": (datetime, EVE_OF_SUMMER_TIME),
    "bytes": (bytes, b"plain"),
    "set": (set[int], {3, 1, 2}),
    "tuple": (tuple[str, int], ("a", 1)),
    "optional": (Point | None, None),
    "untyped": (None, {"pair": (1, 2), "total": Decimal("1.10"), "at": EVE_OF_SUMMER_TIME, "big": 2**70}),
}


def returning(name):
    annotation, value = RESULTS[name]

    async def produce():
        note(f"produced {name}")
        return value

    if annotation is not None:
        produce.__annotations__["return"] = annotation
    return produce


def describe(value):
    """All that code could tell about a value, in words that do not depend on any library's `repr`."""
    kind = type(value).__name__
    if isinstance(value, BaseModel):
        return {kind: {name: describe(item) for name, item in value}}
    if is_dataclass(value):
        return {kind: {field.name: describe(getattr(value, field.name)) for field in fields(value)}}
    if isinstance(value, dict):
        return {describe(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return {kind: [describe(item) for item in (sorted(value) if isinstance(value, set) else value)]}
    if isinstance(value, datetime):  # a day later, a zone and a bare offset differ
        return f"datetime {value.isoformat()}, a day later {(value + timedelta(days=1)).isoformat()}"
    return f"{kind} {value}"


@workflow
async def echo(step: Step, order: Order) -> Order:
    return order


@workflow(agent=clerk)
async def values(step: Step, order: Order) -> dict:
    """Returns what it sees, which is the same whether it goes on at once or is replayed by a later release."""
    seen = {"input": order, "now": await step.now(), "uuid": await step.uuid()}
    for name in RESULTS:
        seen[name] = await step.do(name, returning(name))
    seen["child"] = await step.child("child", echo, an_order())
    seen["answer"] = await step.prompt("judge", "judge values", output=Verdict)
    seen["signal"] = await step.wait_for_signal("order", output=Order)
    described = {name: describe(value) for name, value in seen.items()}
    await step.update_state(described)
    await step.wait_for_signal("go")
    return described


app = App(
    agents=[clerk],
    workflows=[payout, chore, helper, large, tick, echo, values],
    schedules=[
        Schedule("often", SOON, workflow=tick, input="often", principal="ana"),
        Schedule("leap", "0 9 29 2 *", timezone="Europe/Berlin", workflow=tick, input="leap", principal="ana"),
    ],
    channels={"pager": pager},
    scopes={"ana": {"pay"}, "max": {"perdure:approve"}, "ops": {"perdure:operate"}},
)

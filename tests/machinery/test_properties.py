"""Whatever is parsed gives the right value or a refusal, and never another error."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import Agent, App, Step, workflow
from perdure.testing import ScriptedModel, Simulation
from perdure_notifier.schedules import timing
from perdure_shared.domain.address import Address, escape, unescape
from perdure_shared.errors import Corrupt, Newer, Refusal
from perdure_shared.events import runs
from perdure_shared.store import commits
from perdure_shared.values.durations import seconds
from perdure_shared.wire import commands
from perdure_shared.wire.inbound import Envelope

quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=20)
)
VALUES = st.recursive(
    SCALARS, lambda it: st.lists(it, max_size=3) | st.dictionaries(st.text(max_size=5), it, max_size=3), max_leaves=8
)
IDS = st.text(min_size=1, max_size=200)
BODIES = {
    ("workflow", "start"): commands.Start,
    ("workflow", "signal"): commands.Signal,
    ("workflow", "restart"): commands.Restart,
    ("workflow", "approve"): commands.Decide,
    ("agent", "submit"): commands.Submit,
    ("agent", "cancel"): commands.CancelSubmission,
    ("agent", "notice"): commands.SendNotice,
    ("agent", "settle"): commands.Settle,
}


@st.composite
def some_commands(draw):
    target = draw(st.sampled_from(list(BODIES)))
    fields = BODIES[target].model_fields
    plausible = st.sampled_from(["a", "b", "agent.it.a.1-1", "workflow.it.a.1"])
    required = {name: plausible | VALUES for name, it in fields.items() if it.is_required()}
    optional = dict.fromkeys(draw(st.lists(st.sampled_from(sorted(fields)), max_size=2)), plausible | VALUES)
    return target, draw(st.fixed_dictionaries(optional | required))


@settings(quick, max_examples=10)
@given(st.lists(some_commands(), min_size=20, max_size=20))
def test_any_command_gets_a_receipt_and_leaves_a_sound_log(sent):
    @workflow(name="it")
    async def flow(step: Step, input=None) -> None:
        await step.wait_for_signal("a")

    async def send():
        async with Simulation(App(agents=[Agent("it", model=ScriptedModel(["Hi"]))], workflows=[flow])) as sim:
            for (kind, verb), body in sent:
                try:
                    await sim.client()._wire.command(kind, "it", verb, body)
                except Refusal as refusal:
                    assert refusal.code in ("invalid", "not_found", "conflict", "forbidden", "too_large")
            await sim.check()

    asyncio.run(send())


@quick
@given(st.binary(max_size=60) | VALUES.map(lambda it: json.dumps({"id": it}).encode()))
def test_any_bytes_are_a_body_or_invalid(data):
    envelope = Envelope.of("perdure.cmd.ana.workflow.report.cancel")
    try:
        assert envelope.body(commands.Control, envelope.fields(data)).id == json.loads(data)["id"]
    except Refusal as refusal:
        assert refusal.code == "invalid"


@quick
@given(IDS)
def test_any_id_is_one_token_and_comes_back(id):
    address = Address("agent", "a", id)

    assert not set(escape(id)) & set(". *>\r\n\t") and escape(id).isascii()
    assert (unescape(escape(id)), Address.parse(address.key)) == (id, address)


@quick
@given(
    st.lists(st.integers(0, 999), min_size=4, max_size=4),
    st.sampled_from(["", " ", ", "]),
    st.text("0123456789.,-e dhms", max_size=12),
)
def test_durations(parts, between, noise):
    days, hours, minutes, secs = parts

    assert (
        seconds(between.join([f"{days}d", f"{hours} hours", f"{minutes}MIN", f"{secs}s"]))
        == timedelta(days, secs, 0, 0, minutes, hours).total_seconds()
    )
    with suppress(Refusal):
        assert 0 <= seconds(noise) < 4e9


FIELD = st.sampled_from(
    ["*", "*/7", "0", "1", "2", "5", "1-3", "1,2", "30", "L", "5#2", "MON", "61", "-", "*/0", "1L/2", "2-1"]
)
ZONES = st.sampled_from(["UTC", "Europe/London", "America/Sao_Paulo", "Australia/Lord_Howe", "Asia/Kathmandu"])


@quick
@given(
    st.lists(FIELD, min_size=5, max_size=5).map(" ".join)
    | st.text("every dmonaty0:12p", max_size=25).map("every ".__add__)
    | st.sampled_from(["30 2 * * *", "*/15 1-2 * * *", "7h", "hourly"]),
    ZONES,
    st.integers(1_500_000_000, 1_900_000_000).map(lambda it: datetime.fromtimestamp(it, UTC)),
)
def test_a_schedule_is_refused_or_its_ticks_only_move_forward(when, zone, time):
    try:
        parsed = timing.parse(when, zone)
    except Refusal:
        return
    first = timing.after(parsed, time)
    second = timing.after(parsed, first)

    assert time < first < second and timing.after(parsed, first - timedelta(seconds=0.5)) == first
    assert [timing.latest(parsed, first, it) for it in (second - timedelta(seconds=1), second)] == [first, second]


@quick
@given(IDS, VALUES, st.integers(0, 400), st.binary(max_size=2), st.sampled_from([10**6, 0]))
def test_a_commit_comes_back_as_written_and_a_damaged_one_is_corrupt(id, value, at, put, room):
    address, by = Address("workflow", "w", id), commits.By(sender=id, principal=id)
    change = commits.Change([runs.StepCompleted(step=id, output=value)], by, commits.Cause())
    encoded = commits.encode(change, id="c", key=address.key, version=1, at=datetime.now(UTC), prev=None, room=room)

    class Nothing:
        async def get(self, name):
            return None

    def read(data):
        return asyncio.run(commits.events_of(commits.decode(data), address, Nothing(), 0, encoded.payloads))

    assert [(it.step, it.output) for it in read(encoded.data)] == [(id, value)] and b"\n" not in encoded.data
    with suppress(Corrupt, Newer):  # only its successor's hash can tell a damaged type from a newer one
        read(encoded.data[:at] + put + encoded.data[at + 1 :])

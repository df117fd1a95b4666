"""A fixed set of seeds, and proof that the simulation would notice if the machinery were broken."""

import asyncio
import gc
import hashlib
import logging
import os
import re
import subprocess
import sys
import weakref
from collections import Counter
from dataclasses import replace

import pytest

from perdure.simulation import ports
from perdure.simulation.faults import RATES
from perdure.simulation.server import Server
from perdure.web.screen import Screen
from perdure_agent.conversation import decisions
from perdure_shared.actions.ledger import Appended, Ledger
from perdure_shared.engine.suspects import Suspects
from perdure_shared.store.aggregate import Aggregate, Verdict
from perdure_shared.store.forgetting import Table
from perdure_shared.usercode.resources import Resources
from rig.processes import ROOT
from simulation.chats import Chats
from simulation.claims import Claims
from simulation.policies import Policies
from simulation.seeded import all_days, simulate

ONCE_FAILED = [93, 433, 612, 939, 1926, 2866, 3145, 3416, 8166]


@pytest.mark.parametrize("seed", [*range(1, 13), *ONCE_FAILED])
async def test_the_promises_hold(seed):
    await simulate(seed)


@pytest.mark.parametrize("seed", [*range(1, 13), 387, 401, 637, 3935])
async def test_no_limit_is_exceeded_or_leaked_and_nothing_crosses_tenants(seed):
    await simulate(seed, Claims)


@pytest.mark.parametrize("seed", [*range(1, 9), 64, 65, 2082])  # in 64 a probe dies, and its command is long gone
async def test_every_signal_is_read_once_or_accounted_for_and_people_count_once(seed):
    await simulate(seed, Policies)


@pytest.mark.parametrize("seed", [*range(1, 21), 428])
async def test_a_chat_ends_as_it_is_recorded_and_code_has_its_resources(seed):
    await simulate(seed, Chats)


def test_a_seed_leaves_no_simulation_in_memory(caplog):
    """Or a long soak would fill it."""
    caplog.set_level(logging.CRITICAL + 1)  # pytest keeps each record, and with it a traceback's frames
    simulations = [weakref.ref(it) for it in asyncio.run(all_days(1))]

    gc.collect()

    assert [it() for it in simulations] == [None] * 4


def no_reset_of_a_step(patch):
    real = Screen._show_step
    patch.setattr(Screen, "_show_step", lambda *args: (it for it in real(*args) if it["type"] != "reset-step"))


def no_wait_for_the_lifespan(patch):
    real, opening = Resources.open, []

    async def open(*args):
        opening.append(asyncio.create_task(real(*args)))

    patch.setattr(Resources, "open", open)


@pytest.mark.parametrize(
    ("breakage", "says"), [(no_reset_of_a_step, "the chat shows"), (no_wait_for_the_lifespan, "before the lifespan")]
)
async def test_the_day_of_chats_catches(breakage, says, monkeypatch):
    breakage(monkeypatch)

    with pytest.raises(AssertionError, match=says):
        for seed in range(1, 31):
            await simulate(seed, Chats)


async def test_every_kind_of_fault_fires_and_leaves_its_mark():
    marks = {"is killed", "thaws", "reconnects", "taken_over", "model_failed", "restarted", "cancelled", "doubted"}
    fired = Counter()
    for seed in range(21, 31):  # any change to the engine gives a seed another day
        if marks or fired.keys() != RATES.keys():
            sim = await simulate(seed)
            fired += sim._faults.fired
            marks = {mark for mark in marks if mark not in sim.trace}

    assert fired.keys() == RATES.keys() and not marks


@pytest.mark.timeout(600)  # a change to the engine gives each seed another day, and then it has to search
async def test_features_meet_in_the_fixed_seeds():
    marks = {
        "step_reopened",
        "stalled",
        "report_dropped",
        "postponed",
        "reserved",
        "unchanged",
        "approval_withdrawn",
        "undone",
    }
    for seed in (39, 5, 11, *range(1, 101)):  # the first three have the rare marks today
        if marks:
            trace = (await simulate(seed)).trace
            marks = {mark for mark in marks if mark not in trace}

    assert not marks


async def test_a_seed_gives_the_same_trace_in_another_process():
    env = os.environ | {"PYTHONHASHSEED": "4711"}
    argv = [sys.executable, "-m", "simulation.seeded", "7"]
    printed = subprocess.run(argv, cwd=ROOT / "tests", env=env, capture_output=True, check=True).stdout
    here = "".join(f"{it.trace}\n" for it in await all_days(7)).encode()
    other = (await simulate(8)).trace.encode()

    assert hashlib.sha256(printed).digest() == hashlib.sha256(here).digest() and not here.startswith(other)


def no_conditional_append(patch):
    def append(self, stream, subject, after, data, headers):
        return stream.store(subject, data, headers, self.loop.now)

    patch.setattr(Server, "append", append)


def no_new_lease_at_a_takeover(patch):
    def on_taken_over(self, event):
        self.holder = replace(self.holder, message=event.message, delivery=event.delivery)

    patch.setattr(Aggregate, "on_taken_over", on_taken_over)


def no_attempt_before_the_effect(patch):
    real, later = Ledger.append, []

    async def after_a_while(*args):
        await asyncio.sleep(0.5)
        await real(*args)

    async def append(self, address, by, decide):
        entry = await self.read(address)
        if [it.TOPIC for it in decide(entry)] != ["attempted"]:
            return await real(self, address, by, decide)
        later.append(asyncio.create_task(after_a_while(self, address, by, decide)))
        return Appended(True, entry)

    patch.setattr(Ledger, "append", append)


def no_record_of_an_early_cancel(patch):
    real = decisions.cancel

    def cancel(conversation, command, caller):
        return real(conversation, command, caller) if command.submission_id in conversation.submissions else Verdict()

    patch.setattr(decisions, "cancel", cancel)


def acknowledging_before_relaying(patch):
    real, acks = ports.MemoryBus.pull, []

    async def pull(self, queue, count, receive):
        def acknowledged(delivery):
            acks.append(asyncio.create_task(delivery.ack()))
            receive(delivery)

        await real(self, queue, count, acknowledged if queue.name == "notifier" else receive)

    patch.setattr(ports.MemoryBus, "pull", pull)


def no_marks_on_commands(patch):
    patch.setattr(Suspects, "_may_have_killed", lambda *_: False)


def no_mark_taken_back(patch):
    patch.setattr(Suspects, "_take_back", lambda *_: asyncio.sleep(0))


def no_trace_of_what_is_forgotten(patch):
    patch.setattr(Table, "check", lambda *_: None)


@pytest.mark.parametrize(
    ("breakage", "says"),
    [
        (no_conditional_append, "should come here|corrupt|where .* should"),
        (no_new_lease_at_a_takeover, "under the lease that the log gave to"),
        (no_attempt_before_the_effect, "no attempt of its own|paid twice"),
        (no_record_of_an_early_cancel, "though its cancel had been dealt with"),
        (acknowledging_before_relaying, "never reached|has no timer"),
        (no_marks_on_commands, "it killed|no receipt"),
        (no_mark_taken_back, "an innocent command"),
        (no_trace_of_what_is_forgotten, "taken for a new one|has no submission|waits for ever"),
    ],
)
async def test_the_simulation_catches(breakage, says, monkeypatch):
    breakage(monkeypatch)

    failures = []
    for seed in range(1, 21):  # an earlier seed may show the same breakage in another way
        try:
            await simulate(seed)
        except Exception as error:
            assert "its trace ends" in error.__notes__[0]
            if re.search(says, str(error)):
                return
            failures.append(str(error)[:200])

    pytest.fail(f"no seed failed as expected; the failures were {failures}")

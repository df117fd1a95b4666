"""A fixed set of seeds, and proof that the simulation would notice if the machinery were broken."""

import hashlib
import os
import subprocess
import sys
from collections import Counter

import pytest

from perdure.simulation.faults import RATES
from perdure.simulation.server import Server
from perdure_agent.conversation import decisions
from perdure_agent.turns.executor import Follower
from perdure_notifier.relay.relay import Relay
from perdure_shared.engine.work_queue import WorkQueue
from perdure_shared.store.aggregate import Verdict
from rig.processes import ROOT
from simulation.seeded import simulate

ONCE_FAILED = [433]


@pytest.mark.parametrize("seed", [*range(1, 13), *ONCE_FAILED])
async def test_the_promises_hold(seed):
    await simulate(seed)


async def test_every_kind_of_fault_fires_and_leaves_its_mark():
    marks = {"is killed", "thaws", "reconnects", "taken_over", "model_failed", "restarted", "cancelled", "doubted"}
    fired = Counter()
    for seed in range(21, 31):  # any change to the engine gives a seed another day
        if marks or fired.keys() != RATES.keys():
            sim = await simulate(seed)
            fired += sim._faults.fired
            marks = {mark for mark in marks if mark not in sim.trace}

    assert fired.keys() == RATES.keys() and not marks


async def test_features_meet_in_the_fixed_seeds():
    marks = {"step_reopened", "stalled", "report_dropped", "postponed", "reserved", "unchanged", "approval_withdrawn"}
    for seed in range(1, 41):
        if marks:
            trace = (await simulate(seed)).trace
            marks = {mark for mark in marks if mark not in trace}

    assert not marks


async def test_a_seed_gives_the_same_trace_in_another_process():
    env = os.environ | {"PYTHONHASHSEED": "4711"}
    argv = [sys.executable, "-m", "simulation.seeded", "7"]
    printed = subprocess.run(argv, cwd=ROOT / "tests", env=env, capture_output=True, check=True).stdout
    here, other = [f"{(await simulate(seed)).trace}\n".encode() for seed in (7, 8)]

    assert hashlib.sha256(printed).digest() == hashlib.sha256(here).digest() and here != other


def no_conditional_append(patch):
    def append(self, stream, subject, after, data, headers):
        return stream.store(subject, data, headers, self.loop.now)

    patch.setattr(Server, "append", append)


def no_takeover_commit(patch):
    real = WorkQueue._claim

    async def claim(self, entry, message, delivery):
        await self._repository.refresh(entry)
        if (holder := entry.aggregate.holder) and holder.message == delivery.id and not self.holds(entry):
            return await self._hold(self._grant(entry, delivery))
        await real(self, entry, message, delivery)

    patch.setattr(WorkQueue, "_claim", claim)


def no_attempt_before_the_effect(patch):
    async def launch(self, version):
        attempt, count = await self._next_attempt()
        self._effects.launch(self._action, self._request.entry, attempt, self._context(attempt, count))
        await self._swap(self._request.entry, version, attempt)

    patch.setattr(Follower, "_launch", launch)


def no_cancel_tombstone(patch):
    real = decisions.cancel

    def cancel(conversation, command, caller):
        return real(conversation, command, caller) if command.submission_id in conversation.submissions else Verdict()

    patch.setattr(decisions, "cancel", cancel)


def acknowledging_before_relaying(patch):
    real = Relay._handle

    async def handle(self, delivery):
        await delivery.ack()
        await real(self, delivery)

    patch.setattr(Relay, "_handle", handle)


@pytest.mark.parametrize(
    ("breakage", "says"),
    [
        (no_conditional_append, "should come here|corrupt|where .* should"),
        (no_takeover_commit, "under the lease that the log gave to"),
        (no_attempt_before_the_effect, "no attempt of its own|paid twice"),
        (no_cancel_tombstone, "though its cancel had been dealt with"),
        (acknowledging_before_relaying, "never reached|has no timer"),
    ],
)
async def test_the_simulation_catches(breakage, says, monkeypatch):
    breakage(monkeypatch)

    with pytest.raises(Exception, match=says) as caught:
        for seed in range(1, 21):
            await simulate(seed)

    assert "its trace ends" in caught.value.__notes__[0]

"""Random faults can strike three times while one command is being tried. It is then rightly refused as a killer."""

import json
from collections import Counter, defaultdict
from unittest import mock

from perdure_shared.client.wire import Wire
from perdure_shared.engine import suspects
from perdure_shared.errors import Refusal


def unlucky_senders_try_again():
    """Once, as a new request. `judge_blame` asks whether the refusal was deserved."""
    command = Wire._command

    async def send(wire, kind, name, verb, body, request_id):
        try:
            return await command(wire, kind, name, verb, body, request_id)
        except Refusal as refusal:
            if refusal.code != "crash_loop" or body.get("input") == {"is_bomb": True}:
                raise
        return await command(wire, kind, name, verb, body, wire.entropy.new_id())

    return mock.patch.object(Wire, "_command", send)


def _is_a_mark(entry):
    return entry.what == "stores" and ".aside._command." in entry.subject


def _holders_lost(trace, lease):
    """For each command, how often a process died, froze or was cut off while it had that command marked.

    A delay that holds it up for over half a lease is as good as an outage: no other waits longer for its mark to go.
    """
    marked, delayed_at, lost = defaultdict(dict), defaultdict(float), Counter()
    for it in trace:
        if _is_a_mark(it) and not json.loads(it.data)["incident"]:
            marked[it.process][it.subject] = it.time
        elif it.what == "FAULT delay":
            delayed_at[it.process] = it.time
        elif it.what == "purges" and it.subject in marked[it.process]:
            since = marked[it.process].pop(it.subject)
            lost[it.subject] += delayed_at[it.process] >= since and it.time - since > lease / 2
        elif it.what in ("is killed", "FAULT freeze", "FAULT outage"):
            lost.update(marked.pop(it.process, {}).keys())
    return lost


def refused_as_killers(sim):
    commits = (json.loads(it.data) for it, _ in sim._server.log.records.values() if b"crash_loop" in it.data)
    events = (event for commit in commits for event in commit["events"])
    return sum(it["type"] == "unchanged" and it.get("code") == "crash_loop" for it in events)


def judge_blame(sim):
    trace = sim._faults.trace
    lost = _holders_lost(trace, sim._settings.lease)
    killers = {mark for mark, count in lost.items() if count >= suspects.STRIKES}
    blamed = {it.subject for it in filter(_is_a_mark, trace) if json.loads(it.data)["incident"]}
    assert refused_as_killers(sim) <= len(killers), "an innocent command was refused as a killer"
    assert blamed <= killers, "an innocent command was taken for a killer"

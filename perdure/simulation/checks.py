"""The audit's rules and Perdure's promises, held against a simulation that has come to rest."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from pydantic_core import from_json

from perdure.app import App
from perdure.audit.facts import Facts, facts_of
from perdure.audit.log_copy import LogCopy, Moment
from perdure.audit.source import Live
from perdure.audit.verify import Verifier
from perdure.simulation.attempters import Attempters
from perdure.simulation.conduct import Conduct
from perdure.simulation.faults import Happening
from perdure.simulation.listings import disagreements
from perdure.simulation.model_calls import faults_of_model_calls
from perdure.simulation.observations import Observations
from perdure.simulation.places import Locks, Rates, leaks
from perdure.simulation.replays import Replays
from perdure.simulation.server import Server
from perdure.simulation.signals import Signals
from perdure.simulation.tally import Tally
from perdure_agent.conversation.conversation import Conversation
from perdure_shared.actions.ledger import LedgerEntry, key_of, lock_of
from perdure_shared.admission.limiter import Limiter
from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Waits
from perdure_shared.events import actions, common, conversations, ledger, runs
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.usercode.limit import describe
from perdure_shared.usercode.signatures import name_of
from perdure_shared.world import World
from perdure_workflow.run import Run

_SHELVES_WHEN_DEAD = 3  # a move may be under way, and a commit may be relayed late or twice


class Checks:
    def __init__(
        self,
        app: App,
        world: World,
        server: Server,
        trace: list[Happening],
        observations: Observations,
    ) -> None:
        self._world = world
        self._server = server
        self._trace = trace
        self._app = app
        self._observations = observations
        self._actions = app.actions_for_workflows()
        self._authors = {int(it.data.split()[0]): it.process for it in trace if it.what == "appends"}
        self._recorded: dict[str, int] = {}  # by idempotency key, the sequence of the result
        self._tally = Tally()
        self._said: set[tuple[str, str]] = set()  # approvals and questions, with what became of them
        self._attempts: dict[str, list[int]] = {}
        self.facts: dict[str, Facts] = {}

    async def violations(self) -> AsyncIterator[str]:
        source = await Live.of(self._world)
        if faults := (await Verifier(source).run()).faults:
            for fault in faults:
                yield f"the log does not verify: {fault}"
            return
        log_copy = await LogCopy.of(source)
        conduct = Conduct(self._observations)
        replays = Replays(self._observations)
        signals = Signals(self._observations)
        locks = Locks()
        rates = Rates()
        attempters = Attempters()
        for key in log_copy.aggregates():
            granted_to: dict[int, str] = {}
            async for moment in log_copy.moments(key):
                locks.note(moment)
                rates.note(moment)
                author = self._authors[moment.stored.sequence]
                attempters.note(moment, author)
                app = self._observations.apps[author]
                problems = [*self._moment(moment, granted_to), *await conduct.of(moment, app)]
                problems += [*faults_of_model_calls(moment), *signals.of(moment)]
                for problem in (*problems, *await replays.approvals_kept(moment, app)):
                    yield f"{moment.aggregate.address}, version {moment.commit.version}: {problem}"
            self.facts[key] = await facts_of(log_copy, key)
        for problem in (
            *self._kept(),
            *self._observations.without_resources,
            *signals.overall(),
            *locks.breaches(),
            *rates.breaches(),
            *attempters.breaches(),
            *self._shown_waits(),
            *self._once(),
            *self._repeats(),
            *self._cancels(),
            *self._at_rest(),
            *self._dead_timers(),
            *leaks(self.facts, self._world.clock.now()),
            *conduct.overall(self.facts),
        ):
            yield problem
        for problem in (
            *await replays.of_every_run(log_copy, self._app),
            *await disagreements(self._world, self.facts),
        ):
            yield problem

    async def waits(self) -> list[str]:
        """What the first few unfinished runs and conversations wait for."""
        log_copy = await LogCopy.of(await Live.of(self._world))
        self.facts = {key: await facts_of(log_copy, key) for key in log_copy.aggregates()}
        lines = []
        for facts in self.facts.values():
            if facts.aggregate.outcome is None and isinstance(facts.aggregate, Run | Conversation):
                unserved = [f"a service for {it.to.kind} {it.to.name!r}" for _, it in facts.owed]
                reasons = unserved or self.waits_for(facts.aggregate) or ["a service"]
                lines.append(f"{facts.aggregate.address} waits on: {'; '.join(reasons)}")
        return lines[:10]

    def _moment(self, moment: Moment, granted_to: dict[int, str]) -> Iterator[str]:
        aggregate, stored, commit, events = moment
        author = granted_to[commit.version] = self._authors[stored.sequence]
        if (lease := commit.cause.lease) is not None and granted_to[lease] != author:
            yield f"{author} committed under the lease that the log gave to {granted_to[lease]}"
        for event in events:
            if isinstance(event, runs.StepCompleted) and isinstance(aggregate, Run):
                self._recorded[aggregate.ref(event.step)[1:]] = stored.sequence
            elif isinstance(event, conversations.ToolReturned) and isinstance(aggregate, Conversation):
                for call in aggregate.submissions[event.submission_id].open_calls:
                    if call.id == event.call_id and event.error is None:
                        self._recorded[call.ref[1:]] = stored.sequence
            elif isinstance(event, runs.Restarted | runs.Continued) and isinstance(aggregate, Run):
                self._tally.count(aggregate, is_over=isinstance(event, runs.Continued))
            elif isinstance(event, common.Decided | common.Endorsed):
                self._said.add((event.approval, "reject" if isinstance(event, common.Rejected) else "approve"))
            elif isinstance(event, actions.ActionChanged):
                self._said.update((it.approval, "approve") for it in events if isinstance(it, common.ApprovalRequested))
            elif isinstance(event, conversations.QuestionAnswered):
                self._said.add((event.question, "answer"))
            elif isinstance(event, ledger.Attempted) and isinstance(aggregate, LedgerEntry):
                self._attempts.setdefault(aggregate.id, []).append(stored.sequence)
                action = self._actions.get(aggregate.address.name)
                if aggregate.state != "free" and action is not None and not action.idempotent:
                    yield "an action was retried blindly"

    def _kept(self) -> Iterator[str]:
        """Accepted means kept, and one decision wins."""
        for target, verb, body in self._observations.receipts:
            if verb == "start" and target._replace(id=body["id"]).key not in self.facts:
                yield f"run {body['id']!r} got a receipt, and is not in the log"
            elif verb == "submit":
                found = self._aggregate(target._replace(id=body["conversation"]))
                if body["submission_id"] not in getattr(found, "submissions", ()):
                    yield f"submission {body['submission_id']!r} got a receipt, and is not in the log"
            elif verb in ("approve", "reject", "answer"):
                id = body.get("approval") or body["question"]
                if (id, verb) not in self._said:
                    yield f"{verb} of {id} got a receipt, and did not win"

    def _shown_waits(self) -> Iterator[str]:
        """Whoever waits for a prompt, a child or a sub-agent shows what that needs of people, and nothing else."""
        for parent in (it.aggregate for it in self.facts.values()):
            heard: list[tuple[Address | None, str | None, Waits]] = []
            if isinstance(parent, Run):
                heard = [
                    (it.asked, it.ref, parent.history.waits.get(id, Waits())) for id, it in parent.history.open.items()
                ]
            elif isinstance(parent, Conversation):
                heard = [
                    (call.asked, call.ref, call.waits)
                    for it in parent.agenda.begun
                    for call in it.begun_turn.open_calls
                ]
            for address, ref, shown in heard:
                if address is None or not self._open(address, ref):
                    continue
                asked = self._aggregate(address)
                if isinstance(asked, Conversation):
                    waits = asked.waits_of(asked.submissions[ref or ""])
                elif isinstance(asked, Run):
                    waits = asked.waits
                else:
                    continue
                if waits.bounded() != shown:
                    yield f"{parent.address} shows other approvals or questions than {address} has"

    def _once(self) -> Iterator[str]:
        """Recorded once, and no effect without its attempt in the ledger."""
        effects = [it.fn for it in self._actions.values()]
        seen: Counter[str] = Counter()
        for fn, key, log_end, just_thawed in self._observations.calls:
            if fn in effects:
                seen[key] += 1
                if seen[key] > sum(sequence <= log_end for sequence in self._attempts.get(key, ())):
                    yield f"{name_of(fn)} ran for key {key} with no attempt of its own in the ledger"
            elif self._recorded.get(key, log_end + 1) <= log_end and not just_thawed:  # no check can outrun a freeze
                yield f"{name_of(fn)} ran again after its result was recorded"
        for late in self._observations.late_calls:
            if late.fn in effects:
                yield f"{name_of(late.fn)} began for key {late.key} after its deadline"

    def _repeats(self) -> Iterator[str]:
        for run in (it.aggregate for it in self.facts.values() if isinstance(it.aggregate, Run)):
            self._tally.count(run, is_over=True)
        return self._tally.repeats()

    def _cancels(self) -> Iterator[str]:
        """What was cancelled before it arrived never runs."""
        cancelled: set[str] = set()
        for it in self._trace:
            if it.what == "acknowledges" and re.search(r"\._notifier\.\w+\.[\w-]+\.cancel$", it.subject):
                body = from_json(it.data)
                cancelled.add(body.get("submission_id") or body["id"])
            elif it.what == "appends" and it.data.split()[1].startswith((b"submitted", b"started")):
                commit = from_json(self._server.log.records[int(it.data.split()[0])][0].data)
                id = commit["events"][0].get("submission_id") or Address.parse(commit["aggregate"]).id
                if id in cancelled:
                    yield f"{id} began in {it.subject}, though its cancel had been dealt with"

    def _dead_timers(self) -> Iterator[str]:
        """A timer is not carried from shelf to shelf after its run or conversation has come to rest without one."""
        shelves: dict[str, dict[str, set[str]]] = {}  # by aggregate, while it rests; and by when the timer is due
        for it in self._trace:
            if it.what == "appends":
                key = it.subject.split(".", 2)[2]
                shelves.pop(key, None)
                if it.data.endswith(b"idled") and key in self.facts and self.facts[key].aggregate.timer is None:
                    shelves[key] = {}
            elif it.what == "stores" and it.subject.split(".")[1] == "timer":
                timer = from_json(it.data)
                shelves.get(timer["aggregate"], {}).setdefault(timer["due"], set()).add(it.subject)
        for key, timers in shelves.items():
            if any(len(used) > _SHELVES_WHEN_DEAD for used in timers.values()):
                yield f"{Address.parse(key)} waits for no time, and its old timer is still carried on"

    def _at_rest(self) -> Iterator[str]:
        """Everything has ended, or waits for something that it can name, and holds nothing meanwhile."""
        streams = self._server.streams
        subjects = self._world.subjects
        timers = {from_json(it.data)["aggregate"] for it, _ in streams[subjects.stream("TIMERS")].records.values()}
        for record, _ in streams[subjects.stream("ASIDE")].records.values():
            if reason := from_json(record.data).get("reason"):
                yield f"set aside: {reason}"
        for record, _ in streams[subjects.stream("CMD")].records.values():
            if record.subject.endswith(".wake"):  # one that was put off is still its run's timer
                body = from_json(record.data)
                timers.add(Address("workflow", record.subject.split(".")[4], body["id"], body.get("tenant")).key)
        for key, facts in self.facts.items():
            aggregate = facts.aggregate
            for _, outgoing in facts.owed:
                yield f"{aggregate.address}: its {outgoing.verb} never reached {outgoing.to}"
            if aggregate.is_blank:
                continue
            if isinstance(aggregate, Conversation) and aggregate.reports.held_up:
                yield f"{aggregate.address} has reports that wait for one that will never come"
            if aggregate.awake:
                yield f"{aggregate.address} has work that nobody does"
            elif aggregate.idle_until is not None and aggregate.outcome is None and key not in timers:
                yield f"{aggregate.address} waits for a time, and has no timer"
            elif aggregate.outcome is None and aggregate.address.kind != "schedule" and not self.waits_for(aggregate):
                yield f"{aggregate.address} has not ended, and waits for nothing"

    def waits_for(self, aggregate: Aggregate) -> list[str]:
        if isinstance(aggregate, Run) and aggregate.stall is not None:
            return [f"a deploy, as it is stalled: {aggregate.stall.error.message}", *self._waits_of_steps(aggregate)]
        named = [f"a timer, until {aggregate.idle_until}"] if aggregate.idle_until else []
        named += [f"approval of {it.summary}" for it in aggregate.approvals.pending.values()]
        if isinstance(aggregate, Run | Conversation):
            named += self._waits_in_the_ledger(aggregate)
        if isinstance(aggregate, Limiter):
            named.append("those who have its places")
        elif isinstance(aggregate, Run):
            if aggregate.paused:
                named.append("being resumed, as it is paused")
            named += self._waits_of_steps(aggregate)
        elif isinstance(aggregate, Conversation):
            named += [f"an answer to {it.text!r}" for it in aggregate.agenda.questions.values()]
            for call in (call for it in aggregate.agenda.begun for call in it.open_calls):
                if call.asked:
                    named += self._open(call.asked, call.ref)
        elif isinstance(aggregate, LedgerEntry):
            ref = aggregate.locked_by or aggregate.attempts[-1].owner.ref
            callers = (it.aggregate for it in self.facts.values() if isinstance(it.aggregate, Run | Conversation))
            if any(ref in caller.actions.open for caller in callers):
                named.append(f"call {ref}")
        return named

    def _waits_in_the_ledger(self, caller: Run | Conversation) -> Iterator[str]:
        for action in caller.actions.open.values():
            lock = lock_of(action.request) if action.wait and action.wait.on == "lock" else None
            entry = self._aggregate(lock or key_of(action.request))
            if entry is not None and entry.outcome is None:
                yield action.waits_for
        for ticket in caller.tickets.waiting():
            yield f"a place under the {describe(ticket.limit)}"

    def _waits_of_steps(self, run: Run) -> Iterator[str]:
        for step in run.history.open.values():
            if step.signal is not None:
                yield f"the signal {step.signal!r}"
            if step.asked:
                yield from self._open(step.asked, step.ref)

    def _open(self, address: Address, ref: str | None) -> list[str]:
        asked = self._aggregate(address)
        ends = asked.submissions.get(ref or "") if isinstance(asked, Conversation) else asked
        return [str(address)] if ends is not None and getattr(ends, "end", None) is None else []

    def _aggregate(self, address: Address) -> Aggregate | None:
        return self.facts[address.key].aggregate if address.key in self.facts else None

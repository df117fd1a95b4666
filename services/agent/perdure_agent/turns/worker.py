"""What the holder of a conversation does: run its next turn, its actions and its hooks, then go idle."""

import asyncio
import copy
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from perdure_agent import hooks
from perdure_agent.conversation.action_call import ActionCall
from perdure_agent.conversation.conversation import Conversation, OwedHook
from perdure_agent.conversation.turn import Submission
from perdure_agent.ledger import Ledger
from perdure_agent.turns.accounts import Accounts
from perdure_agent.turns.chunks import Chunks, ChunkWriter
from perdure_agent.turns.connected import ConnectedAgent
from perdure_agent.turns.context import HookFailed, TurnContext, run_user_code
from perdure_agent.turns.effects import Effects
from perdure_agent.turns.executor import Follower
from perdure_agent.turns.runner import TurnRunner
from perdure_shared import limits
from perdure_shared.engine.lease import Lease
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event

logger = logging.getLogger("perdure")


@dataclass(frozen=True)
class Workshop:
    """What the holders of one agent service share."""

    chunks: Chunks
    ledger: Ledger
    effects: Effects
    accounts: Accounts


class Worker:
    def __init__(self, connected: ConnectedAgent, workshop: Workshop, lease: Lease[Conversation]) -> None:
        self._connected = connected
        self._workshop = workshop
        self._lease = lease
        self._conversation = lease.aggregate
        self._jobs: dict[str, asyncio.Task[None]] = {}  # "turn", "hook", and each action's ref
        self._turn: TurnContext | None = None
        self._granted_in: int | None = lease.since  # until the first turn, which may have started in that commit

    async def work(self) -> None:
        lease, conversation = self._lease, self._conversation
        try:
            while not lease.idled:
                lease.changed.clear()
                await self._reap()
                if lease.struck_out:
                    await lease.commit(self._give_up)
                    continue
                if "turn" not in self._jobs:
                    await lease.commit(lambda: conversation.park(lease.now()))
                now = lease.now()
                if not lease.closing:
                    self._start_jobs(now)
                if self._jobs:
                    await lease.wait(conversation.next_due(now))
                elif not await lease.commit(self._rest) and lease.closing:
                    return
        finally:
            for job in self._jobs.values():
                job.cancel()

    async def _reap(self) -> None:
        scope = self._turn
        for name, job in list(self._jobs.items()):
            if job.done():
                self._jobs.pop(name).result()
            elif name == "turn" and scope is not None and scope.submission.end is not None:
                self._jobs.pop(name).cancel()  # this also closes a model request in flight
        if scope is not None and "turn" not in self._jobs:
            self._turn = None
            if scope.in_flight and isinstance(scope.submission.end, events.Aborted | events.Errored):
                await self._lease.commit(lambda: [scope.submission.spent(scope.in_flight)])

    def _start_jobs(self, now: datetime) -> None:
        conversation, workshop = self._conversation, self._workshop
        if "turn" not in self._jobs and (submission := conversation.next_up(now)) is not None:
            is_new = submission.turn is None or submission.turn.started_in == self._granted_in
            self._turn, self._granted_in = self._scope(submission), None
            self._spawn("turn", TurnRunner(self._turn, workshop.accounts, is_new=is_new).run())
        if "hook" not in self._jobs and conversation.owed_hooks:
            self._spawn("hook", self._pay(conversation.owed_hooks[0]))
        for action in conversation.actions_to_follow(now):
            if action.ref not in self._jobs and len(self._jobs) < limits.TOOLS_AT_ONCE:
                self._spawn(
                    action.ref,
                    Follower(self._scope(action.submission, action), workshop.ledger, workshop.effects, action).run(),
                )

    def _scope(self, submission: Submission, action: ActionCall | None = None) -> TurnContext:
        conversation, chunks = self._conversation, self._workshop.chunks
        assert conversation.holder is not None
        stream = ChunkWriter(chunks, chunks.subject(conversation.address, submission.id), conversation.holder.since)
        return TurnContext(self._connected, self._lease, submission, stream, action)

    def _spawn(self, name: str, job: Coroutine[Any, Any, None]) -> None:
        self._jobs[name] = asyncio.create_task(job)
        self._jobs[name].add_done_callback(lambda _: self._lease.changed.set())

    def _rest(self) -> list[Event]:
        conversation, now = self._conversation, self._lease.now()
        return [] if conversation.has_work(now) else conversation.rest(conversation.next_due(now))

    def _give_up(self) -> list[Event]:
        conversation, now, failure = self._conversation, self._lease.now(), self._lease.struck_out
        if failure is None:
            return []
        if (submission := conversation.next_up(now)) is not None:
            return conversation.end(submission, events.Errored, failure)
        for action in conversation.actions_to_follow(now):
            if action.submission.end is None:
                return conversation.end(action.submission, events.Errored, failure)
            # It has begun, so it cannot be dropped. It can be kept from killing the process all day.
            place = {"submission_id": action.submission.id, "ref": action.ref}
            return [events.ActionWaits(**place, on="retry", wakes=action.wakes, until=now + timedelta(hours=1))]
        if conversation.owed_hooks:
            return [events.HookRan(hook=conversation.owed_hooks[0].name, error=failure)]
        return conversation.park(now) or self._rest()

    async def _pay(self, owed: OwedHook) -> None:
        """Recorded once done, so that reading the log again repeats no call."""
        fn, failure = self._connected.agent.hooks.get(owed.name), None
        for attempt in range(limits.HOOK_ATTEMPTS if fn else 0):
            await asyncio.sleep(0.5 * attempt**2)
            try:
                await run_user_code(self._lease, owed.name, fn, self._argument(owed))  # type: ignore[arg-type]
                failure = None
                break
            except HookFailed as failed:
                failure = failed.failure
        if failure is not None:
            logger.error("%s: gave up on %s\n%s", self._conversation.address, failure.message, failure.traceback)
        await self._lease.commit(lambda: [events.HookRan(hook=owed.name, error=failure)])

    def _argument(self, owed: OwedHook) -> object:
        conversation, about = self._conversation, owed.about
        if isinstance(about, Submission):
            info = hooks.turn_info(conversation.address.name, conversation.id, about, owed.state)
            view = conversation.view(about, self._lease.now())
            return hooks.TurnEnd(
                info, view.status, copy.deepcopy(view.output), view.stop_reason, view.error, view.usage
            )
        data, state = copy.deepcopy((about.data, owed.state))
        return hooks.WorkflowReport(about.workflow, about.run_id, conversation.id, data, about.error, state)

"""What the holder of a conversation does: run its next turn and the hooks that it owes, then go idle."""

import asyncio
import copy
import logging
from collections.abc import Coroutine
from typing import Any

from perdure_agent import hooks
from perdure_agent.chunks import Chunks, ChunkWriter
from perdure_agent.conversation import Conversation, OwedHook
from perdure_agent.runner import TurnRunner
from perdure_agent.scope import HookFailed, TurnScope, run_user_code
from perdure_agent.served import ServedAgent
from perdure_agent.turn import Submission
from perdure_shared import limits
from perdure_shared.errors import Failure
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.lease import Lease

logger = logging.getLogger("perdure")


class Worker:
    def __init__(self, served: ServedAgent, chunks: Chunks, lease: Lease[Conversation]) -> None:
        self._served = served
        self._chunks = chunks
        self._lease = lease
        self._conversation = lease.aggregate
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._submission: Submission | None = None

    async def work(self) -> None:
        lease = self._lease
        try:
            while not lease.idled:
                lease.changed.clear()
                self._reap()
                if failure := lease.struck_out:
                    await lease.commit(lambda: self._give_up(failure))
                    continue
                if not lease.closing:
                    self._start_jobs()
                if self._jobs:
                    await lease.wait(None if "turn" in self._jobs or lease.closing else self._conversation.next_due())
                elif not await lease.commit(self._rest) and lease.closing:
                    return
        finally:
            for job in self._jobs.values():
                job.cancel()

    def _reap(self) -> None:
        for name, job in list(self._jobs.items()):
            if job.done():
                self._jobs.pop(name).result()
            elif name == "turn" and self._submission is not None and self._submission.end is not None:
                self._jobs.pop(name).cancel()  # this also closes a model request in flight

    def _start_jobs(self) -> None:
        conversation, lease = self._conversation, self._lease
        if "turn" not in self._jobs and (submission := conversation.next_up(lease.now())) is not None:
            assert conversation.holder is not None
            subject = self._chunks.subject(conversation.address, submission.id)
            stream = ChunkWriter(self._chunks, subject, conversation.holder.since)
            self._submission = submission
            self._spawn("turn", TurnRunner(TurnScope(self._served, lease, submission, stream)).run())
        if "hook" not in self._jobs and conversation.owed_hooks:
            self._spawn("hook", self._pay(conversation.owed_hooks[0]))

    def _spawn(self, name: str, job: Coroutine[Any, Any, None]) -> None:
        self._jobs[name] = asyncio.create_task(job)
        self._jobs[name].add_done_callback(lambda _: self._lease.changed.set())

    def _rest(self) -> list[Event]:
        conversation = self._conversation
        if conversation.next_up(self._lease.now()) is not None or conversation.owed_hooks:
            return []
        return conversation.rest(conversation.next_due())

    def _give_up(self, failure: Failure) -> list[Event]:
        conversation = self._conversation
        if self._lease.struck_out is None:
            return []
        if (submission := conversation.next_up(self._lease.now())) is not None:
            return conversation.end(submission, events.Errored, failure)
        if conversation.owed_hooks:
            return [events.HookRan(hook=conversation.owed_hooks[0].name, error=failure)]
        return self._rest()

    async def _pay(self, owed: OwedHook) -> None:
        """Recorded once done, so that reading the log again repeats no call."""
        fn, failure = self._served.agent.hooks.get(owed.name), None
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

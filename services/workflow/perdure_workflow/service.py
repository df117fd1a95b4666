"""The workflow service: the commands and the work of each workflow. Its queries are in app.py."""

import logging
from collections.abc import Collection
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.changes import approve_verb
from perdure_shared.actions.settle import settle, settle_verb
from perdure_shared.actions.shapes import action_query
from perdure_shared.actions.work import Actions
from perdure_shared.admission.limiters import Limiters
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.engine.service import AggregateService
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Refusal
from perdure_shared.events.conversations import claimant
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Verdict
from perdure_shared.values.json import Packed
from perdure_shared.wire.commands import CancelRemovedRun, Settle, Signal, Start, Wake
from perdure_shared.world import World
from perdure_workflow import decisions, stalls
from perdure_workflow.ledger_access import LedgerAccess
from perdure_workflow.predecessors import PredecessorReader
from perdure_workflow.run import Run
from perdure_workflow.work import RunWork, Shared
from perdure_workflow.workflow import Workflow

logger = logging.getLogger("perdure")


class WorkflowService(AggregateService[Run]):
    def __init__(
        self,
        world: World,
        workflows: Collection[Workflow[Any]],
        actions: Actions | None = None,
        *,
        needs_ledger: bool = False,
    ) -> None:
        """Without `needs_ledger`, the actions are the agents', and perhaps no workflow calls them."""
        super().__init__(world, "workflow", Run)
        attempts = Attempts(world)
        limiters = Limiters(world, "_workflow")
        predecessors = PredecessorReader(world, self.repository)
        self._shared = Shared(
            actions or {}, attempts, predecessors, stalls.Stalls(world.clock), limiters, LedgerAccess(attempts.ledger)
        )
        self._needs_ledger = needs_ledger
        self._limits = [it.limit for it in workflows] + [it.limit for it in self._shared.actions.values()]
        for workflow in workflows:
            verbs: dict[str, Verb[Run]] = {
                "start": Verb(Start, partial(_start, workflow), prepare=partial(self._check_start, workflow)),
                **decisions.VERBS,
                "signal": Verb(Signal, partial(_signal, workflow), prepare=partial(self._check_signal, workflow)),
                "approve": approve_verb(self._shared.actions),
                "wake": Verb(Wake, self._shared.stalls.wake, internal=True),
                "settle": settle_verb(partial(self._settle, workflow.name)),
            }
            for word in ("start", "restart"):
                verbs[word] = replace(verbs[word], senders_need=workflow.start_scope)
            self.serve(
                workflow.name, verbs, action_query(self._shared.actions), partial(RunWork, workflow, self._shared)
            )
        self.serve_removed(Verb(CancelRemovedRun, decisions.cancel))

    async def start(self) -> None:
        shared = self._shared
        for action in shared.actions.values():
            action.output.complete()
        if self.queries_of and (shared.actions or self._needs_ledger):
            await shared.ledger_access.find_out()
        if (obstacle := shared.ledger_access.obstacle) is not None:
            if self._needs_ledger:
                raise Refusal("forbidden", obstacle)
            logger.warning("%s. Until then, a run that comes to either stalls", obstacle)
        await super().start()
        if obstacle is None:
            shared.limiters.start(filter(None, self._limits))

    async def finish_effects(self) -> None:
        await self._shared.attempts.finish()

    async def stop(self) -> None:
        await super().stop()
        await self._shared.attempts.stop()
        await self._shared.limiters.stop()

    async def _settle(self, name: str, command: Settle, caller: Caller) -> Verdict:
        run = await self.load(caller.address("workflow", name, command.aggregate_id()), caller)
        return await settle(self._shared.attempts.ledger, self._shared.actions, run.actions, command, caller)

    async def _check_start(self, workflow: Workflow[Any], command: Start, caller: Caller) -> Start:
        await self._check_id_is_new(caller.address("workflow", workflow.name, command.id or caller.derived_id))
        await self._check_origin(command, caller)
        return command

    async def _check_signal(self, workflow: Workflow[Any], command: Signal, caller: Caller) -> Signal:
        if command.start is not None:
            await self._check_id_is_new(caller.address("workflow", workflow.name, command.id))
        return command

    async def _check_id_is_new(self, address: Address) -> None:
        """A start that is repeated must not run again just because its sender has a tenant now."""
        if address.id.startswith("_") or not await self.look_before_tenants(address, lambda _: True):
            return
        if (await self.repository.read_afresh(address, 1)).is_blank:  # or it began before the old one was removed
            raise Refusal("conflict", f"id: {address.id!r} is from before the App had tenants, and stays taken")

    async def _check_origin(self, command: Start, caller: Caller) -> None:
        """The conversation checks again as reports arrive. This is so that the sender is told."""
        if command.origin is not None and not caller.has(OPERATE):
            conversation = caller.address("agent", command.origin.agent, command.origin.conversation)
            if (owner := await self._owner(conversation)) is None:
                caller.check_new_id(conversation.id, "origin.conversation")
            caller.check_access(owner, OPERATE, conversation)

    async def _owner(self, conversation: Address) -> str | None:
        """Whoever the first event with a claimant names."""
        log = self.world.log
        subject = self.world.subjects.log(conversation.key)
        async with aclosing(log.read(subject, 0, await log.end(), 0)) as records:
            async for record in records:
                if commits.is_stray(record):
                    continue
                for event in await commits.events_of(commits.decode(record.data), conversation, self.world.payloads):
                    if event.TOPIC == "tombstone":
                        raise Refusal("conflict", f"origin: {conversation} was pruned or erased")
                    if (principal := claimant(event)) is not None:
                        return principal
        return None


def _start(workflow: Workflow[Any], run: Run, command: Start, caller: Caller) -> Verdict:
    if (repeated := decisions.repeated_start(run, command, caller)) is not None:
        return repeated
    try:
        input = workflow.accept(Packed(command.input, command.exact), trusted=caller.is_the_apps_own)
    except Refusal as refusal:
        return stalls.wait_for_a_deploy(run, refusal, workflow.stall_on, caller)
    return decisions.begin(run, command, caller, input, workflow.limit)


def _signal(workflow: Workflow[Any], run: Run, command: Signal, caller: Caller) -> Verdict:
    if command.start is None:
        return decisions.signal(run, command, caller)
    if workflow.start_scope is not None and not caller.is_the_apps_own:
        caller.require(workflow.start_scope, f"start the workflow {workflow.name!r}")
    if (repeated := decisions.repeated_signal(run, command)) is not None:
        return repeated
    try:
        input = workflow.accept(Packed(command.start, command.start_exact), trusted=caller.is_the_apps_own)
    except Refusal as refusal:
        return stalls.wait_for_a_deploy(run, refusal, workflow.stall_on, caller, "start: ")
    return decisions.signal_with_start(run, command, caller, input, workflow.limit)

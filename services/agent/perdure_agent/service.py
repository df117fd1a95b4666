"""The agent service: the commands and the work of each agent. Its queries are in app.py."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial

from perdure_agent.agent import Agent
from perdure_agent.conversation import decisions, questions
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.models.clients import SharedClients
from perdure_agent.models.schemas import Schemas
from perdure_agent.old_history import OldHistory
from perdure_agent.tools.ask_user import AskUser
from perdure_agent.turns.accounts import Accounts
from perdure_agent.turns.chunks import Chunks
from perdure_agent.turns.connected import ConnectedAgent
from perdure_agent.turns.planner import ConversationWork, first_events
from perdure_agent.turns.work import Shared
from perdure_shared.actions.attempts import Attempts
from perdure_shared.actions.changes import approve_verb
from perdure_shared.actions.settle import call_named, settle, settle_verb
from perdure_shared.actions.shapes import action_query
from perdure_shared.admission.limiters import Limiters
from perdure_shared.aio.allowance import Allowance
from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.engine.service import AggregateService
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import PerdureError, Refusal, Spinning, Unavailable
from perdure_shared.store.aggregate import Verdict
from perdure_shared.wire import commands
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_MCP_RETRY_SECONDS = 2


class AgentService(AggregateService[Conversation]):
    def __init__(self, world: World, agents: Iterable[Agent]) -> None:
        super().__init__(world, "agent", Conversation)
        self.chunks = Chunks(world)
        self.old_history = OldHistory(self.repository)
        self._stop_hearing: Callable[[], Awaitable[None]] | None = None
        clients = SharedClients()
        self._shared = Shared(
            self.chunks, Attempts(world), Accounts(world), Schemas(world.monitor), Limiters(world, "_agent")
        )
        self._held_up: dict[str, PerdureError] = {}
        self._tasks = Tasks()
        self.agents = {agent.name: ConnectedAgent(agent, world.settings, clients) for agent in agents}
        for name, connected in self.agents.items():
            report_hooks = frozenset(hook for hook in connected.agent.hooks if hook.startswith("on_workflow"))
            verbs: dict[str, Verb[Conversation]] = {
                "submit": Verb(commands.Submit, decisions.submit, prepare=partial(self._check_submit, name)),
                **decisions.verbs(world.routing, report_hooks),
                "approve": approve_verb(connected.actions),
                "answer": Verb(commands.Answer, questions.answer, prepare=partial(self._check_answer, connected)),
                "settle": settle_verb(partial(self._settle, connected)),
            }
            for word in ("submit", "add_messages"):
                verbs[word] = replace(verbs[word], senders_need=connected.agent.submit_scope)
            work = partial(ConversationWork, connected, self._shared)
            self.serve(name, verbs, action_query(connected.actions), work, partial(first_events, connected))
        self.serve_removed(Verb(commands.CancelRemovedSubmission, decisions.cancel_if_there))

    async def start(self) -> None:
        for connected in self.agents.values():
            try:
                await connected.start()
            except Unavailable as error:  # an MCP server that is down holds up only its own agent
                self._held_up[connected.agent.name] = error
        if self._held_up and len(self._held_up) == len(self.agents):
            raise next(iter(self._held_up.values()))
        self._stop_hearing = await self.world.bus.subscribe(self.world.subjects.chunked(), self.chunks.hear)
        await super().start()
        agents = [connected.agent for connected in self.agents.values()]
        declared = [it.limit for it in agents] + [tool.limit for it in agents for tool in it.tools.values()]
        self._shared.limiters.start(filter(None, declared))

    async def start_serving(self, name: str) -> None:
        if name not in self._held_up:
            return await super().start_serving(name)
        logger.warning("agent %r is not served yet: %s", name, self._held_up[name])
        self._tasks.spawn(self._serve_when_possible(self.agents[name]))

    async def _serve_when_possible(self, connected: ConnectedAgent) -> None:
        while connected.agent.name in self._held_up:
            await asyncio.sleep(_MCP_RETRY_SECONDS)
            try:
                await connected.start()
                await super().start_serving(connected.agent.name)
            except (Unavailable, Refusal) as error:
                if error.message != self._held_up[connected.agent.name].message:
                    logger.warning("agent %r is not served yet: %s", connected.agent.name, error)
                self._held_up[connected.agent.name] = error
            else:
                del self._held_up[connected.agent.name]

    async def finish_effects(self) -> None:
        await self._shared.attempts.finish()

    async def stop(self) -> None:
        await self._tasks.stop()
        await super().stop()
        await self._shared.attempts.stop()
        await self._shared.accounts.stop()
        await self._shared.limiters.stop()
        await self._shared.schemas.close()
        if self._stop_hearing is not None:
            await self._stop_hearing()
        for connected in self.agents.values():
            await connected.stop()

    async def _check_submit(self, name: str, command: commands.Submit, caller: Caller) -> commands.Submit:
        def has_had_it(old: Conversation) -> bool:
            return command.idempotency_key in old.by_key or command.submission_id in old.submissions

        is_named = command.idempotency_key is not None or (command.submission_id is not None and not caller.is_service)
        if is_named and await self.look_before_tenants(caller.address("agent", name, command.conversation), has_had_it):
            raise Refusal("conflict", "this was submitted before the App had tenants, and is not run again")
        if command.output_schema is not None:
            await self._shared.schemas.check(command.output_schema)
        return command

    async def _check_answer(
        self, connected: ConnectedAgent, command: commands.Answer, caller: Caller
    ) -> questions.CheckedAnswer:
        """By the tool's type, with its validators. If a deploy has changed that, by the schema that was shown."""
        address = caller.address("agent", connected.agent.name, command.aggregate_id())
        with self.repository.open(address) as cached:
            await self.repository.refresh(cached)
            caller.check_access(cached.aggregate.owner, OPERATE, address)
            call = await self.repository.look(cached, lambda it: questions.call_of(it, command.question))
        if call is None or call.question is None:
            raise Refusal("not_found", f"{address} has no such question")
        tool = connected.tools.get(call.name)
        schema = call.question.answer_schema
        if not isinstance(tool, AskUser) or tool.answer_schema != schema:
            problem = await self._shared.schemas.problems(command.answer, schema)
            refusal = None if problem is None else Refusal("invalid", f"answer: {problem}")
            return questions.CheckedAnswer(command, command.answer, refusal)
        try:
            with Allowance():  # for users' validators
                value = tool.output.encode(tool.output.decode(command.answer, "answer"), "answer")
        except (Refusal, Spinning) as error:
            return questions.CheckedAnswer(command, None, Refusal("invalid", error.message))
        return questions.CheckedAnswer(command, value)

    async def _settle(self, connected: ConnectedAgent, command: commands.Settle, caller: Caller) -> Verdict:
        address = caller.address("agent", connected.agent.name, command.aggregate_id())
        conversation = await self.load(address, caller, until=lambda it: call_named(it.actions, command) is not None)
        return await settle(self._shared.attempts.ledger, connected.actions, conversation.actions, command, caller)

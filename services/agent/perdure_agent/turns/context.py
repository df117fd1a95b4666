"""What the parts of one running turn share: its lease, its hooks and its stream."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

from perdure_agent import hooks
from perdure_agent.conversation.action_call import ActionCall
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import Submission
from perdure_agent.turns.chunks import ChunkWriter
from perdure_agent.turns.connected import ConnectedAgent
from perdure_shared import limits
from perdure_shared.domain.shapes import Origin
from perdure_shared.domain.usage import Budget, Spend
from perdure_shared.engine.lease import Lease
from perdure_shared.errors import Failure, PerdureError
from perdure_shared.events.common import Approved, Asked
from perdure_shared.events.event import Event
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.usercode import functions
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.json import Json
from perdure_shared.wire import notices
from perdure_shared.wire.commands import NoticeDraft
from perdure_shared.wire.targets import inside_turn

logger = logging.getLogger("perdure")


class TurnOver(Exception):
    """There is nothing more to do on this submission: it has ended, or was postponed before it began."""


class HookFailed(PerdureError):
    code = "hook_failed"

    def __init__(self, name: str, error: BaseException) -> None:
        cause = Failure.of(error)
        super().__init__(f"{name}: {cause.message}")
        self.failure = cause.model_copy(update={"code": self.code, "message": self.message})


async def run_user_code(lease: Lease[Conversation], name: str, fn: Function, argument: object) -> Any:
    await lease.confirm()
    with lease.timing(limits.HOOK_SECONDS):
        value, error, _ = await functions.attempt(functions.call(fn, [argument]), limits.HOOK_SECONDS)
    if error is not None:
        raise HookFailed(name, error)
    return value


class TurnContext:
    def __init__(
        self,
        connected: ConnectedAgent,
        lease: Lease[Conversation],
        submission: Submission,
        stream: ChunkWriter,
        action: ActionCall | None = None,
    ) -> None:
        self.connected = connected
        self.agent = connected.agent
        self.lease = lease
        self.conversation = lease.aggregate
        self.submission = submission
        self.stream = stream
        self._action = action  # the call that is being followed, if this is not the turn itself
        self.in_flight: Spend = {}  # what the model call that is running has cost so far

    @property
    def info(self) -> hooks.TurnInfo:
        return hooks.turn_info(self.agent.name, self.conversation.id, self.submission, self.conversation.reports.state)

    def enter(self) -> None:
        """The current task works for this submission."""
        inside_turn.set(self.conversation.address)
        log_fields.set({**log_fields.get(), "submission": self.submission.id})

    async def commit(self, decide: Callable[[], Sequence[Event]]) -> None:
        def while_it_lasts() -> Sequence[Event]:
            self._must_last()
            return decide()

        await self.lease.commit(while_it_lasts)

    async def confirm(self) -> None:
        await self.lease.confirm()
        self._must_last()

    def _must_last(self) -> None:
        if self.submission.end is not None:
            raise TurnOver

    async def ask_hook(self, name: str, argument: Callable[[], object]) -> Any:
        fn = self.agent.hooks.get(name)
        return None if fn is None else await run_user_code(self.lease, name, fn, argument())

    async def tell_hook(self, name: str, argument: Callable[[], object]) -> None:
        """For a hook that only watches, and so cannot fail the turn."""
        try:
            await self.ask_hook(name, argument)
        except HookFailed as failed:
            logger.error("%s: %s\n%s", self.conversation.address, failed, failed.failure.traceback)

    def budgets_left(self) -> list[Budget]:
        submission = self.submission
        own = [it.less(submission.spend if it.per == "turn" else self.conversation.spend) for it in self.agent.budgets]
        return [*own, *(budget.less(submission.spend) for budget in submission.lineage.budgets or ())]

    def for_sub_agent(self) -> dict[str, Json]:
        """The sub-agents of one reply share what was left when it came."""
        submission, turn = self.submission, self.submission.turn
        assert turn is not None
        in_turn, in_conversation = turn.spent_by_last_reply
        shared = [it.less(in_turn if it.per == "turn" else in_conversation) for it in self.agent.budgets]
        reply = self.conversation.address.key, submission.id, len(turn.steps)
        return submission.lineage.handed_down(
            budgets=self.budgets_left(),
            allowances=submission.lineage.allowances_with(shared, *reply),
            scopes=self.scope_limit,
            home=self.origin,
        )

    @property
    def scope_limit(self) -> list[str] | None:
        turn = self.submission.turn
        return turn.started.scopes if turn else self.submission.lineage.scopes

    async def scopes(self) -> frozenset[str] | None:
        """What the stored principal has now, within what `authorize_turn` left, here or above."""
        held, limit = await self.lease.world.access.scopes_of(self.submission.principal), self.scope_limit
        return held if held is None or limit is None else held & frozenset(limit)

    # For a tool's Context

    def handed_down(self) -> dict[str, Json]:
        call = self._action
        approved = call is not None and isinstance(call.decision, Approved)
        grants = [call.approval.grant] if call and call.approval and approved else []
        return self.submission.lineage.handed_down(scopes=self.scope_limit, home=self.origin, grants=grants)

    @property
    def origin(self) -> Origin:
        return Origin(agent=self.agent.name, conversation=self.conversation.id)

    @property
    def state(self) -> dict[str, Json]:
        return copy.deepcopy(self.conversation.reports.state)

    async def ask_once(self, asked: Asked) -> None:
        await self.lease.commit(lambda: [] if asked.ref in self.conversation.asked_once else [asked])

    async def notice_once(self, draft: NoticeDraft) -> None:
        self.lease.world.routing.check(draft.channel)
        noticed = notices.noticed(draft, f"agent {self.agent.name}", self.submission.principal)
        await self.lease.commit(lambda: [] if self.conversation.has_notice(draft) else [noticed])

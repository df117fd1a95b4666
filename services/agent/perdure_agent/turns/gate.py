"""What stands between a call and its effect, besides approval: the principal's scopes, and the action's own check."""

import logging
from datetime import timedelta
from typing import Any, NamedTuple

from perdure_agent.action import Action
from perdure_agent.conversation.action_call import ActionCall
from perdure_agent.ledger import Ledger
from perdure_agent.turns.context import TurnContext
from perdure_shared.errors import ActionFailed, Failure, Refusal
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context, Settlement
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.json import Packed

logger = logging.getLogger("perdure")


class Stopped(Exception):
    """The call ends here, with no effect."""

    def __init__(self, code: str, message: str, missing: list[str] | None = None) -> None:
        self.failure = Failure(code=code, message=message)
        self.missing = missing


class Finding(NamedTuple):
    """What a reconciler says: that it happened, or why it did not, or neither. It may also have failed."""

    happened: bool = False
    output: Packed = Packed(None)
    denial: str | None = None
    failed: bool = False


class Gate:
    def __init__(self, scope: TurnContext, ledger: Ledger, action: Action[..., Any], call: ActionCall) -> None:
        self._scope = scope
        self._ledger = ledger
        self._action = action
        self._request = call.request

    async def admit(self) -> None:
        try:
            self._action.check_unchanged(self._request.packed)
        except Refusal as refusal:
            raise Stopped("conflict", f"a deploy has changed the action, so nothing was done: {refusal}") from None
        await self.check_scopes()
        if self._action.checker is None:
            return
        deadline = self._scope.lease.now() + timedelta(seconds=self._action.timeout)
        context = Context(self._request.entry, 1, deadline, self._scope.submission.principal, self._scope)
        context.settled = await self._settled_under_lock()
        verdict, error, _ = await self._call(self._action.checker, context)
        if isinstance(error, ActionFailed):
            raise Stopped("refused", Failure.of(error).message)
        if error is not None:
            raise Stopped("check_failed", f"its check failed, so nothing was done: {Failure.of(error)}")
        if verdict is not None and verdict is not True:
            raise Stopped("refused", Failure.of(Exception(verdict or "its check refused it")).message)

    async def reconcile(self, context: Context) -> Finding:
        action = self._action
        if action.reconciler is None:
            return Finding()
        result, error, _ = await self._call(action.reconciler, context)
        try:
            if error is None:
                return Finding(True, action.stored_result(result)) if action.is_result(result) else Finding()
        except Refusal as refusal:
            error = refusal
        if isinstance(error, ActionFailed):
            return Finding(denial=Failure.of(error).message)
        logger.warning("reconciling %s failed, and will be tried again: %s", action.name, Failure.of(error))
        return Finding(failed=True)

    async def _call(self, fn: Function, context: Context) -> functions.Outcome:
        """A check or a reconciler: it takes the same input as the action."""
        action, lease = self._action, self._scope.lease
        context._series = "check" if fn is action.checker else "reconcile"

        async def invoke() -> Any:
            return await functions.call(fn, [action.value(self._request.packed)], None, context)

        await lease.confirm()
        with lease.timing(action.timeout):
            return await functions.attempt(invoke(), action.timeout)

    def rule(self, name: str) -> Any:
        try:
            if name == "permissions":
                return self._action.permissions(self._request.packed)
            if name == "summary":
                return self._action.summarize(self._request.packed)
            return self._action.rule(name, self._request.packed)
        except Exception as error:
            raise Stopped("rule_failed", f"its {name} failed, so nothing was done: {Failure.of(error)}") from None

    async def check_scopes(self) -> None:
        if not (needed := self.rule("permissions")):
            return
        held = await self._scope.scopes()
        if missing := sorted(needed - (held or frozenset())):
            raise Stopped("forbidden", f"{self._scope.submission.principal} lacks {', '.join(missing)}", missing)

    async def _settled_under_lock(self) -> list[Settlement]:
        """Without this call's own key, so that a repeat is not refused for being counted twice."""
        request, action = self._request, self._action
        if request.lock is None:
            return []
        lock = await self._ledger.read(request.action, request.lock)
        found: dict[str, tuple[Packed, Packed]] = dict(lock.settled_under)
        for id in sorted(lock.freed_under - found.keys()):
            entry = await self._ledger.read(request.action, id)
            if entry.settlement is not None:
                attempt, settlement = entry.attempts[entry.settlement.attempt - 1], entry.settlement
                found[id] = Packed(attempt.input, attempt.exact), Packed(settlement.output, settlement.exact)
        found.pop(request.entry, None)
        if any(input.json is None for input, _ in found.values()):
            raise Stopped("check_failed", "something that settled under its lock was erased, so it cannot be checked")
        try:
            return [Settlement(action.value(input), _typed(action, output)) for input, output in found.values()]
        except Refusal as refusal:
            raise Stopped(
                "check_failed", f"what settled earlier no longer fits the action's input: {refusal}"
            ) from None


def _typed(action: Action[..., Any], output: Packed) -> Any:
    try:
        return action.output.unpack(output, "result")
    except Refusal:
        return output.json

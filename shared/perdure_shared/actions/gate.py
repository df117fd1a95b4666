"""What stands between a call and its effect, besides approval: the principal's scopes, and the action's own rules."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from perdure_shared.actions import asking
from perdure_shared.actions.action import Action
from perdure_shared.actions.before_tenants import old_keys_under_lock
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.findings import Checked, Passed, Proposal, ScopesUnknown, Stop
from perdure_shared.actions.ledger import LedgerEntry, lock_of
from perdure_shared.actions.work import ActionWork
from perdure_shared.engine.plan import Job
from perdure_shared.errors import ActionFailed, Failure, Refusal, ScopesUnavailable
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context, Settlement
from perdure_shared.values.json import Packed

T = TypeVar("T")


class _Stopped(Exception):
    def __init__(self, code: str, message: str, missing: list[str] | None = None, traceback: str | None = None) -> None:
        self.stop = Stop(code, message, missing, traceback)


class Gate:
    def __init__(self, job: Job[ActionWork[Any]], action: Action[..., Any], call: ActionCall) -> None:
        self._job = job
        self._work = job.work
        self._action = action
        self._call = call
        self._input = call.request.packed

    async def check(self, lock: LedgerEntry | None, *, only_scopes: bool) -> Checked:
        """`lock` is the call's lock, if that has just been read."""
        try:
            if not only_scopes:
                self._check_input()
            await self._check_scopes()
            if not only_scopes:
                await self._run_check(lock)
        except _Stopped as stopped:
            return stopped.stop
        except ScopesUnavailable:
            return ScopesUnknown()
        return Passed(self._proposal())

    def _check_input(self) -> None:
        try:
            self._action.check_unchanged(self._input)
        except Refusal as refusal:
            raise _Stopped("conflict", f"a deploy has changed the action, so nothing was done: {refusal}") from None

    async def _check_scopes(self) -> None:
        needed = self._rule("permissions", self._action.permissions)
        requester = self._call.requester
        if not needed:
            return
        access = self._work.world.access
        held = await access.scopes_within(requester.principal, requester.scope_limit, requester.address.tenant)
        if missing := sorted(needed - (held or frozenset())):
            raise _Stopped("forbidden", f"{requester.principal} lacks {', '.join(missing)}", missing)

    async def _run_check(self, lock: LedgerEntry | None) -> None:
        action = self._action
        call = self._call
        checker = self._action.checker
        if checker is None:
            return
        settled = await self._settled_under(lock)

        async def check() -> Any:
            deadline = self._work.lease.now() + timedelta(seconds=action.timeout)
            source = self._work.source_for(self._job, call)
            context = Context(call.request.entry, 1, deadline, call.requester.principal, source, settled, "check")
            return await functions.call(checker, [action.value(self._input)], None, context)

        verdict, error, _ = await self._job.run_user_code(check, action.timeout)
        if isinstance(error, ActionFailed):
            raise _Stopped("refused", Failure.of(error).message)
        if error is not None:
            raise self._broken("check_failed", "check", error)
        if verdict is not None and verdict is not True:
            raise _Stopped("refused", Failure.of(Exception(verdict or "its check refused it")).message)

    def _proposal(self) -> Proposal | Stop | None:
        action, call = self._action, self._call
        if call.state is CallState.BEGUN:
            return None
        try:
            if (terms := self._rule("approval", lambda _: asking.terms_for(call, action))) is None:
                return None
            permissions = self._rule("permissions", action.permissions)
            return Proposal(terms, self._rule("summary", action.summarize), sorted(permissions))
        except _Stopped as stopped:
            return stopped.stop

    def _rule(self, name: str, rule: Callable[[Packed], T]) -> T:
        try:
            return rule(self._input)
        except Exception as error:
            raise self._broken("rule_failed", name, error) from None

    def _broken(self, code: str, name: str, error: BaseException) -> _Stopped:
        failure = Failure.of(error)
        log_failure(f"the {name} of action {self._action.name!r}", failure)
        return _Stopped(code, f"its {name} failed, so nothing was done: {failure}", traceback=failure.traceback)

    async def _settled_under(self, lock: LedgerEntry | None) -> list[Settlement]:
        """Without this call's own key, so that a repeat is not refused for being counted twice."""
        request = self._call.request
        action = self._action
        ledger = self._work.ledger
        if (address := lock_of(request)) is None:
            return []
        lock = lock or await ledger.read(address)
        old = await old_keys_under_lock(ledger, self._work.world.access.before_tenants, request)
        found = {entry.id: _input_and_output(entry) for entry in old} | lock.settled_under
        for id in sorted(lock.freed_under - found.keys()):
            entry = await ledger.read(address._replace(id=id))
            if entry.settlement is not None:
                found[id] = _input_and_output(entry)
        found.pop(request.entry, None)
        if any(input.json is None for input, _ in found.values()):
            raise _Stopped("check_failed", "something that settled under its lock was erased, so it cannot be checked")
        try:
            return [Settlement(action.value(input), _typed(action, output)) for input, output in found.values()]
        except Refusal as refusal:
            message = f"what settled earlier no longer fits the action's input: {refusal}"
            raise _Stopped("check_failed", message) from None


def _input_and_output(entry: LedgerEntry) -> tuple[Packed, Packed]:
    assert entry.settlement is not None
    attempt = entry.attempts[entry.settlement.attempt - 1]
    settlement = entry.settlement
    return Packed(attempt.input, attempt.exact), Packed(settlement.output, settlement.exact)


def _typed(action: Action[..., Any], output: Packed) -> Any:
    try:
        return action.output.unpack(output, "result")
    except Refusal:
        return output.json

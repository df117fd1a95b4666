"""An action: a tool with an effect, and the rules under which it may have it."""

import inspect
from collections.abc import Callable, Collection, Sized
from types import SimpleNamespace
from typing import Any, ParamSpec, TypedDict, TypeVar

from pydantic import BaseModel

from perdure_agent.canonical import fingerprint
from perdure_agent.tools import FunctionTool
from perdure_shared import functions
from perdure_shared.durations import Duration, seconds
from perdure_shared.errors import Refusal
from perdure_shared.identity import APPROVE, scope_set
from perdure_shared.subjects import check_name
from perdure_shared.values import Codec, Json, codec, dumps, to_json

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class ActionOptions(TypedDict, total=False):
    """Each function is given the validated input."""

    name: str
    description: str
    permissions: Collection[str] | Callable[[Any], Collection[str]]
    once_per: Callable[[Any], object]
    lock: Callable[[Any], object]
    approval: bool | Callable[[Any], bool]
    approver_scope: str
    approval_timeout: Duration
    summary: Callable[[Any], str]
    risk: str
    idempotent: bool
    timeout: Duration


class Action(FunctionTool[P, R]):
    def __init__(self, fn: Callable[P, R], options: ActionOptions) -> None:
        timeout = seconds(options.get("timeout", 30), "timeout")
        super().__init__(fn, options.get("name"), options.get("description"), timeout)
        where = f"action {check_name(self.name, 'action')!r}"
        if unknown := options.keys() - ActionOptions.__annotations__.keys():
            raise Refusal("invalid", f"{where}: {min(unknown)} is not an option")
        for rule in ("once_per", "lock", "summary"):
            if options.get(rule) is not None and not callable(options.get(rule)):
                raise Refusal("invalid", f"{where}: {rule} must be a function of the input")
        if "approver_scope" in options and not options.get("approval"):
            raise Refusal("invalid", f"{where}: approver_scope does nothing without approval=")
        self.options = options
        self.idempotent = bool(options.get("idempotent"))
        self.approver_scope = options.get("approver_scope") or APPROVE
        expiry = options.get("approval_timeout")
        self.approval_timeout = None if expiry is None else seconds(expiry, "approval_timeout")
        self.output: Codec[Any] = codec(functions.resolved(functions.signature_of(fn).returns, where))
        self.checker: functions.Function | None = None
        self.reconciler: functions.Function | None = None

    def check(self, fn: F) -> F:
        """Runs before anyone is asked, and again just before the effect. Raise `ActionFailed` to refuse."""
        self.checker = fn
        return fn

    def reconcile(self, fn: F) -> F:
        """Asked when in doubt. Return the result, or None if unsure; raise `ActionFailed` if nothing happened."""
        self.reconciler = fn
        return fn

    @property
    def names_a_scope(self) -> bool:
        return bool(self.options.get("permissions") or self.options.get("approver_scope"))

    @property
    def definition(self) -> dict[str, Json]:
        approval = self.options.get("approval")
        gate = "" if not approval else f" It {'may wait' if callable(approval) else 'waits'} for a person's approval."
        return super().definition | {"description": f"{self.description}\n\nThis has a real effect.{gate}".strip()}

    def validated(self, input: dict[str, Json]) -> dict[str, Json]:
        """What is shown, hashed and acted on is this JSON, so reading it again must give the same value."""
        parsed = self.parse(input)
        stored: dict[str, Json] = self.input.encode(parsed, "input")
        if fingerprint(self.parse(stored)) != fingerprint(parsed):
            raise Refusal("invalid", f"the input of {self.name} changes when it is stored and validated again")
        return stored

    def value(self, input: dict[str, Json]) -> Any:
        """The input as the action's rules see it: its model, or an object with its arguments as attributes."""
        parsed = self.parse(input)
        return parsed if self.takes_model else SimpleNamespace(**self.arguments(parsed))

    def input_hash(self, input: dict[str, Json]) -> str:
        value = self.value(input)
        return fingerprint(value if isinstance(value, BaseModel) else vars(value))

    def rule(self, name: str, input: dict[str, Json]) -> Any:
        given: Any = self.options.get(name)
        result = given(self.value(input)) if callable(given) else given
        if inspect.iscoroutine(result):  # it would count as true, or as a key that never repeats
            result.close()
            raise TypeError(f"{name} must not be async")
        if result is None and callable(given) and name in ("permissions", "approval"):
            raise TypeError("it returned None")  # a missed look-up must not let the call through
        return result

    def permissions(self, input: dict[str, Json]) -> frozenset[str]:
        return scope_set(self.rule("permissions", input), "permissions")

    def entry_id(self, input: dict[str, Json], ref: str) -> str:
        if self.options.get("once_per") is None:
            return fingerprint(self.name, "call", ref)
        return fingerprint(self.name, "key", self.rule("once_per", input))

    def lock_id(self, input: dict[str, Json]) -> str | None:
        return None if self.options.get("lock") is None else f"lock-{fingerprint(self.rule('lock', input))}"

    def summarize(self, input: dict[str, Json]) -> str:
        text = self.rule("summary", input) or f"{self.name} {dumps(input).decode()}"
        return str(to_json(str(text)[:500], "summary"))

    def is_result(self, found: object) -> bool:
        """Of a reconciler. An empty search result, or something of another type, does not show that it happened."""
        if found is None or found is False or (isinstance(found, Sized) and not len(found)):
            return False
        self.output.decode(self.output.encode(found, "its result"), "its result")
        return True

    def stored_result(self, value: object) -> Json:
        """The effect has happened, so a result that cannot be stored must not undo that fact."""
        try:
            return self.output.encode(value, "its result")
        except Refusal as refusal:
            return f"The action succeeded, but {refusal}"

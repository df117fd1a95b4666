"""An action: a tool with an effect, and the rules under which it may have it."""

import inspect
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence, Sized
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel
from typing_extensions import TypeVar as DefaultTypeVar

from perdure_shared.actions.keys import fingerprint, own_key
from perdure_shared.actions.terms import ApprovalTerms, Approvers, Confirm
from perdure_shared.aio.allowance import Allowance
from perdure_shared.domain.address import check_name
from perdure_shared.domain.identity import APPROVE, scope_set
from perdure_shared.errors import Failure, NonRetryable, PerdureError, Refusal
from perdure_shared.events.actions import ActionRequested
from perdure_shared.usercode.functions import is_inside_perdure
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.options import expect_flag, expect_function, expect_text
from perdure_shared.usercode.signatures import Function, resolved, signature_of
from perdure_shared.usercode.tool import FunctionTool
from perdure_shared.values.codec import Codec, codec
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.exact.likeness import Likeness
from perdure_shared.values.json import Json, Packed, digest, dumps, to_json

P = ParamSpec("P")
R = TypeVar("R")
T = DefaultTypeVar("T", default=Any)  # the result, once it is awaited
F = TypeVar("F", bound=Callable[..., Any])

BARE_CALL = "{} is an action, and here it would run with no permissions, approval or ledger; call it with step.act"

_RULES = ("permissions", "once_per", "lock", "approval", "summary")


class ActionOptions(TypedDict, total=False):
    """The options of `@action` and `@agent.action`. Each function among them is sync, and given the validated input.

    `permissions` are the scopes that the principal needs. `once_per` gives the key for which the effect happens once.
    One attempt at a time runs for each value of `lock`. With `approval`, a person who has `approver_scope` decides
    first, and is shown `summary` and `risk`. It may also be `Approvers(n)` or `Confirm()`.
    `idempotent` says that the receiver honours `ctx.idempotency_key`. Each attempt takes a place under `limit`.
    """

    name: str
    description: str
    permissions: Collection[str] | Callable[[Any], Collection[str]]
    once_per: Callable[[Any], object]
    lock: Callable[[Any], object]
    approval: bool | Approvers | Confirm | Callable[[Any], bool | Approvers | Confirm]
    approver_scope: str
    approval_timeout: Duration
    summary: Callable[[Any], str]
    risk: str
    idempotent: bool
    timeout: Duration
    limit: Limit


def _check_options(options: Mapping[str, Any], where: str) -> None:
    if unknown := options.keys() - ActionOptions.__annotations__.keys():
        raise Refusal("invalid", f"{where}: {min(unknown)} is not an option")
    for name, value in options.items():
        field = f"{where}: {name}"
        if value is None:
            continue
        if value is Approvers or value is Confirm:
            raise Refusal("invalid", f"{field}: call it, as in {value.__name__}()")
        if name in ("once_per", "lock", "summary") and not callable(value):
            raise Refusal("invalid", f"{field} must be a function of the input")
        if name in _RULES and callable(value):
            expect_function(value, field, "the input")
        elif name == "permissions":
            scope_set(value, field)
        elif name == "approval" and not isinstance(value, Approvers | Confirm):
            expect_flag(value, field, "True, False or a function of the input, or else Approvers(n) or Confirm()")
        elif name == "idempotent":
            expect_flag(value, field)
        elif name in ("approver_scope", "risk"):
            expect_text(value, field)
    if "approver_scope" in options and not options.get("approval"):
        raise Refusal("invalid", f"{where}: approver_scope does nothing without approval=")


def shown_as(model: type[BaseModel], field: str) -> str:
    """Its key in the JSON that an approver sees."""
    return getattr(model.model_fields.get(field), "serialization_alias", None) or field


def _check_fields(approvers: Approvers, fields: Collection[str], where: str) -> None:
    if unknown := set(approvers.may_change) - set(fields):
        raise Refusal("invalid", f"{where}: may_change names {min(unknown)!r}, and its input has {', '.join(fields)}")


class Action(FunctionTool[P, R], Generic[P, R, T]):
    """What `@action` and `@agent.action` make of a function."""

    def __init__(self, fn: Callable[P, R], options: ActionOptions, *, is_of_an_agent: bool = False) -> None:
        self.is_of_an_agent = is_of_an_agent
        timeout = seconds(options.get("timeout", 30), "timeout")
        super().__init__(fn, options.get("name"), options.get("description"), timeout, options.get("limit"))
        where = f"action {check_name(self.name, 'action')!r}"
        _check_options(options, where)
        self.options = options
        self.idempotent = bool(options.get("idempotent"))
        self.approver_scope = options.get("approver_scope") or APPROVE
        expiry = options.get("approval_timeout")
        self.approval_timeout = None if expiry is None else seconds(expiry, "approval_timeout")
        self.output: Codec[T] = codec(resolved(signature_of(fn).returns, where))
        self.checker: Function | None = None
        self.reconciler: Function | None = None
        if isinstance(approval := options.get("approval"), Approvers):
            _check_fields(approval, [shown_as(self._model, field) for field in self._model.model_fields], where)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """The bare function, for a unit test. Programs for release 0.1 may call an agent's action anywhere."""
        if is_inside_perdure.get() and not self.is_of_an_agent:
            raise NonRetryable(BARE_CALL.format(self.name), code="invalid")
        return self.fn(*args, **kwargs)

    def check(self, fn: F) -> F:
        """Register a function of the input that may refuse a call of this action, by raising `ActionFailed`.

        It runs before anyone is asked to approve, and again just before the effect.
        """
        expect_function(fn, f"action {self.name!r}: check", "the input")
        self.checker = fn
        return fn

    def reconcile(self, fn: F) -> F:
        """Register a function of the input that finds out what became of a call that is in doubt.

        It returns the result, or None if unsure, and raises `ActionFailed` if nothing happened.
        """
        expect_function(fn, f"action {self.name!r}: reconcile", "the input")
        self.reconciler = fn
        return fn

    @property
    def names_a_scope(self) -> bool:
        of_approvers = getattr(self.options.get("approval"), "scope", None)
        return bool(self.options.get("permissions") or self.options.get("approver_scope") or of_approvers)

    @property
    def definition(self) -> dict[str, Json]:
        approval = self.options.get("approval")
        warning = "This has a real effect."
        if callable(approval):
            warning += " It may wait for a person's approval."
        elif approval:
            warning += " It waits for a person's approval."
        return super().definition | {"description": f"{self.description}\n\n{warning}".strip()}

    def validated(self, input: dict[str, Json]) -> Packed:
        """What is shown, hashed and acted on. The model's input is validated here, and never changed again."""
        return self.input.pack(self.parse(input), "input")

    def has_parameter(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self._parameters)

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Packed:
        """As `validated`, of the arguments that a workflow passes."""
        try:
            named = inspect.Signature(self._parameters).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Refusal("invalid", f"action {self.name!r}: {error}") from None
        value = next(iter(named.values()), self._parameters[0].default) if self.takes_model else named
        return self.input.pack(self.input.validate(value, "input"), "input")

    def check_unchanged(self, input: Packed) -> None:
        """A deploy may have given the action a type that makes something else of what was asked for and approved."""
        value = self.input.unpack(input, "input")
        if self.input.pack(value, "input") == input:
            return
        likeness = Likeness.of(value, whole=False)
        for now in (self.input.encode(value, "input"), self.input.encode_by_name(value)):  # it may have new aliases
            if not likeness.agrees(input.json, now):
                raise Refusal("invalid", f"its input would now be read as {dumps(now).decode():.500}")

    def call_arguments(self, input: Packed) -> dict[str, Any]:
        return self.arguments(self.input.unpack(input, "input"))

    def value(self, input: Packed) -> Any:
        """The input as the action's rules see it: its model, or an object with its arguments as attributes."""
        arguments = self.call_arguments(input)
        return next(iter(arguments.values())) if self.takes_model else SimpleNamespace(**arguments)

    def input_hash(self, input: Packed) -> str:
        value = self.value(input)
        return fingerprint(value if isinstance(value, BaseModel) else vars(value))

    def rule(self, name: str, input: Packed) -> Any:
        given: Any = self.options.get(name)
        with Allowance():
            result = given(self.value(input)) if callable(given) else given
        if inspect.iscoroutine(result):  # it would count as true, or as a key that never repeats
            result.close()
            raise TypeError(f"{name} must not be async")
        if result is None and callable(given) and name in ("permissions", "approval"):
            raise TypeError("it returned None")  # a missed look-up must not let the call through
        return result

    def permissions(self, input: Packed) -> frozenset[str]:
        return scope_set(self.rule("permissions", input), "permissions")

    def terms(self, input: Packed) -> ApprovalTerms | None:
        """None if it needs no approval."""
        match self.rule("approval", input):
            case Approvers() as it:
                _check_fields(it, input.json, "Approvers")
                return ApprovalTerms(it.scope or self.approver_scope, it.count, it.may_change)
            case Confirm():
                return ApprovalTerms("", confirm=True)
            case type() as it:
                raise TypeError(f"it returned the class {it.__name__}; call it")
            case [Approvers() | Confirm(), *_]:
                raise TypeError("it returned a list or a tuple; return one Approvers or Confirm")
            case needed:
                return ApprovalTerms(self.approver_scope) if needed else None

    def terms_again(self, input: Packed, asked: ApprovalTerms, *, is_changed: bool) -> ApprovalTerms:
        """For a call that people have been asked about. It stays a question, whatever the rule says now."""
        if (terms := self.terms(input)) is None:
            is_plain = asked.approvers is None and not asked.confirm and self.options.get("approval")
            return asked._replace(scope=self.approver_scope) if is_plain else asked
        return terms.after_a_change(asked) if is_changed else terms

    def request(self, input: Packed, ref: str, tenant: str | None, submission_id: str | None = None) -> ActionRequested:
        """Works out the key and the lock. Without `once_per`, the key is that of the call, `ref`."""
        entry = own_key(self.name, ref)
        bare_entry = lock = None
        try:
            if self.has_shared_keys:
                entry = fingerprint(self.name, "key", self.rule("once_per", input))
                if tenant is not None:  # the receiver is given this key, and may serve every tenant
                    entry, bare_entry = digest(tenant, entry), entry
            if self.options.get("lock") is not None:
                lock = f"lock-{fingerprint(self.rule('lock', input))}"
        except Exception as error:
            message = f"its key failed, so nothing was done: {Failure.of(error)}"
            raise PerdureError(message, code="rule_failed") from None
        return ActionRequested(
            submission_id=submission_id,
            ref=ref,
            action=self.name,
            input=input.json,
            exact=input.exact,
            input_hash=self.input_hash(input),
            entry=entry,
            lock=lock,
            tenant=tenant,
            bare_entry=bare_entry,
        )

    @property
    def has_shared_keys(self) -> bool:
        return self.options.get("once_per") is not None

    def summarize(self, input: Packed) -> str:
        text = self.rule("summary", input) or f"{self.name} {dumps(input.json).decode()}"
        return str(to_json(str(text)[:500], "summary"))

    def is_result(self, found: Any) -> bool:
        """Whether a reconciler found one. An empty search result, or a value of another type, is none."""
        if found is None or found is False or (isinstance(found, Sized) and not len(found)):
            return False
        self.output.pack(found, "its result")
        return True

    def stored_result(self, value: Any) -> Packed:
        """The effect has happened, so a result that does not fit, or cannot be stored, must not undo that fact."""
        with suppress(Refusal):
            return self.output.pack(value, "its result")
        try:
            return Packed(self.output.encode(value, "its result"))
        except Refusal as refusal:
            return Packed(f"The action succeeded, but {refusal}")


class MakesAction(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Action[P, Coroutine[None, None, R], R]: ...

    @overload
    def __call__(self, fn: Callable[P, R], /) -> Action[P, R, R]: ...


@overload
def action(fn: Callable[P, Coroutine[Any, Any, R]], /) -> Action[P, Coroutine[None, None, R], R]: ...


@overload
def action(fn: Callable[P, R], /) -> Action[P, R, R]: ...


@overload
def action(**options: Unpack[ActionOptions]) -> MakesAction: ...


def action(fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
    """Make a function an action: an effect that is authorized, perhaps approved, and never blindly retried.

    List it in `App(actions=)` and call it with `step.act`, or give it to an `Agent` as a tool, or both. The options are
    those of `@agent.action`: `permissions`, `once_per`, `lock`, `approval` and the rest of `ActionOptions`.
    """

    def define(fn: Callable[P, R]) -> Action[P, R]:
        return Action(fn, options)

    return define if fn is None else define(fn)

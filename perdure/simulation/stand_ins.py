"""The app as a simulation runs it: its calls watched, some replaced, and none able to reach a real model or channel."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any

from perdure.app import App
from perdure.simulation import network
from perdure.simulation.loop import current
from perdure.simulation.observations import Began, Observations
from perdure.simulation.process import Process
from perdure_agent.agent import Agent
from perdure_agent.models.model import Emit, Model, ModelError, ModelReply, ModelRequest
from perdure_agent.models.providers import needs_network
from perdure_notifier.channels.channel import Channel
from perdure_shared.domain.shapes import Notice
from perdure_shared.errors import ActionFailed, NonRetryable, NotBegun
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.signatures import Function, name_of, signature_of
from perdure_shared.values.json import Json
from perdure_workflow.history import step_name

THE_APPS_OWN = object()  # in place of `deps`


def _process() -> Process:
    process = current.get()
    assert isinstance(process, Process)
    return process


class StandIns:
    def __init__(self, observations: Observations, deps: object) -> None:
        self._deps = deps
        self._observations = observations
        self.replacements: dict[object, Function] = {}
        self._tools: list[tuple[object, str]] = []
        self._effects: list[Function] = []
        self.notices: list[Notice] = []

    def prepare(self, app: App) -> App:
        prepared = copy.copy(app)
        self._tools += [
            (getattr(it, "fn", None), it.name) for agent in app.agents.values() for it in agent.tools.values()
        ]
        self._tools += [(it.fn, it.name) for it in app.actions.values()]
        self._effects += [it.fn for it in app.actions_for_workflows().values()]
        prepared.agents = {name: _watched(agent) for name, agent in app.agents.items()}
        prepared.channels = {name: self._recording(channel) for name, channel in app.channels.items()}
        prepared.lifespan = app.lifespan if self._deps is THE_APPS_OWN else functools.partial(nullcontext, self._deps)
        return prepared

    def _recording(self, channel: Channel | Callable[[Notice], object]) -> Callable[[Notice], Awaitable[None]]:
        async def send(notice: Notice) -> None:
            if not isinstance(channel, Channel):
                await functions.call(channel, [notice])
            if all(it.id != notice.id for it in self.notices):
                self.notices.append(notice)

        return send

    async def intercept(
        self,
        fn: Function,
        step: str | None,
        context: Context | None,
        call: Callable[[Function], Awaitable[Any]],
    ) -> Any:
        process = _process()
        name = step or name_of(fn)
        began = None
        if context is not None:
            began = Began(fn, context.idempotency_key, process.server.log.end, process.thawed_at == process.loop.now)
            self._observations.calls.append(began)
        chosen = self._stand_in_for(fn, step)
        await process.point(f"before calling {name}")
        process.faults.note(process.name, "calls", name)
        if context is not None and context.deps is not process.resources.deps:
            self._observations.without_resources.append(f"{name} was given other resources than {process.name} opened")
        if process.resources.lifespan is not None and not process.resources.is_open:
            self._observations.without_resources.append(f"{name} ran before the lifespan of {process.name} had opened")
        remedy = f"give it a stand-in, with sim.replace({name_of(fn)}, ...) or Simulation(app, deps=...)"
        with network.watching(name, remedy, ActionFailed if fn in self._effects else NonRetryable):
            if began is not None and context is not None and process.now() >= context.deadline:
                result = await self._call_late(began, call(chosen))
            else:
                result = await call(chosen)
        if began is not None and step is not None:
            with suppress(Exception):  # not everything can be copied
                self._observations.results.setdefault(began.key, []).append(copy.deepcopy(result))
        await process.point(f"after calling {name}")
        return result

    def _stand_in_for(self, fn: Function, step: str | None) -> Function:
        """Or `fn` itself, if nothing replaces it."""
        names = [name for tool, name in self._tools if tool == fn]
        if step is not None:
            names.append(step)
            if not step.endswith("#undo"):  # what replaces a step does not replace its undo
                names.append(step_name(step))
        for what, stand_in in self.replacements.items():
            if what in names or what == fn:
                return _by_position(stand_in, fn)
        return fn

    async def _call_late(self, began: Began, calling: Awaitable[Any]) -> Any:
        self._observations.late_calls.append(began)
        try:
            return await calling
        except NotBegun:
            self._observations.late_calls.remove(began)
            raise


def _by_position(stand_in: Function, fn: Function) -> Function:
    """A lambda can neither annotate its `Context` nor be expected to use the original's names."""
    theirs = signature_of(stand_in)
    original = signature_of(fn)
    plain = all(it.kind == it.POSITIONAL_OR_KEYWORD for it in (*theirs.parameters, *original.parameters))
    more = len(theirs.parameters) - len(original.parameters)
    if theirs.context or not (plain and theirs.parameters) or more not in (0, bool(original.context)):
        return stand_in

    @functools.wraps(fn)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(fn).bind(*args, **kwargs)
        bound.apply_defaults()
        return stand_in(*(it for it in bound.arguments.values() if more or not isinstance(it, Context)))

    return adapted


def _watched(agent: Agent) -> Agent:
    twin = copy.copy(agent)
    twin.model = _offline(agent.model)
    twin.fallback = _offline(agent.fallback)
    twin.mcp_servers = []
    if twin.model is None or agent.mcp_servers:
        advice = f"a Simulation has no network: give agent {agent.name!r} a ScriptedModel, and no MCP server"
        twin.model = _Unscripted(advice)
        twin.fallback = None
    return twin


class _Unscripted:
    """For an agent that the test may never call."""

    name = "unscripted"

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        return True

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        raise ModelError(self._advice, code="invalid")


def _offline(model: Model | str | None) -> "_WatchedModel | None":
    return None if model is None or isinstance(model, str) or needs_network(model) else _WatchedModel(model)


class _WatchedModel:
    def __init__(self, model: Model) -> None:
        self.name = model.name
        self._model = model

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        return self._model.can_enforce(schema)

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        process = _process()
        await process.point("before calling the model")
        if process.faults.strikes("provider error", process.name):
            raise ModelError("simulated", code="overloaded", transient=True)
        reply = await self._model.reply(request, emit)
        await process.point("after calling the model")
        return reply

"""`SyncClient`: the way in from code that is not async."""

import copy
from collections.abc import Mapping
from typing import Any, Self, TypeVar, Unpack, cast, overload

from perdure_shared.client.client import Client, StartOptions
from perdure_shared.client.connecting import FilePath, settings_of
from perdure_shared.client.link import CurrentBus, Link
from perdure_shared.client.sync_handles import SyncConversationHandle, SyncRunHandle, SyncScheduleHandle, blocking
from perdure_shared.client.wire import Wire
from perdure_shared.ports import Bus, Clock, Entropy
from perdure_shared.values.durations import Duration
from perdure_shared.wire.targets import AgentLike, NeedsNoInput, ScheduleLike, Takes, WorkflowLike

R = TypeVar("R")
Input = TypeVar("Input")


class SyncClient:
    """A `Client` whose methods block, for Django, Flask, scripts and notebooks. It takes the same arguments.

    One can serve all threads, and be made before a fork: each process connects when it first needs to. `with` connects
    at once, and closes the connection at its end.
    """

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        sender: str | None = None,
        namespace: str | None = None,
        timeout: Duration | None = None,
        on_behalf_of: str | None = None,
        tenant: str | None = None,
        password: str | None = None,
        creds: FilePath | None = None,
        nkey: FilePath | None = None,
    ) -> None:
        settings = settings_of(nats_url, sender, namespace, timeout, tenant, password, creds, nkey)
        self._link = Link(settings)
        self._async = Client._on(Wire(cast(Bus, CurrentBus()), settings, on_behalf_of, Clock(), Entropy()))
        self._owns_link = True

    def __enter__(self) -> Self:
        if self._owns_link:
            self._link.enter()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._owns_link:
            self._link.leave()

    def close(self) -> None:
        """Close this process's connection. Calls that are under way raise, and a later one connects again."""
        if self._owns_link:
            self._link.close()

    def acting_as(self, principal: str, *, tenant: str | None = None) -> Self:
        """Get a client that acts on behalf of `principal`, over this one's connection. It needs no closing."""
        client = copy.copy(self)
        client._async = self._async.acting_as(principal, tenant=tenant)
        client._owns_link = False
        return client

    @overload
    def start(
        self, workflow: NeedsNoInput[R], input: None = None, **options: Unpack[StartOptions[SyncConversationHandle]]
    ) -> SyncRunHandle[R]: ...

    @overload
    def start(
        self,
        workflow: Takes[Input, R],
        input: Input,
        **options: Unpack[StartOptions[SyncConversationHandle]],
    ) -> SyncRunHandle[R]: ...

    @overload
    def start(
        self,
        workflow: WorkflowLike[R],
        input: Mapping[str, Any],
        **options: Unpack[StartOptions[SyncConversationHandle]],
    ) -> SyncRunHandle[R]: ...

    @overload
    def start(
        self, workflow: str, input: object = None, **options: Unpack[StartOptions[SyncConversationHandle]]
    ) -> SyncRunHandle[Any]: ...

    def start(self, workflow: Any, input: object = None, **options: Any) -> SyncRunHandle[Any]:
        """Start a run, as `Client.start` does, and return a handle on it without waiting for its result."""
        if isinstance(origin := options.get("origin"), SyncConversationHandle):
            options["origin"] = origin._async
        return SyncRunHandle(self._link, self._link.run(lambda: self._async.start(workflow, input, **options)))

    def get_run(self, workflow: WorkflowLike[R] | str, id: str) -> SyncRunHandle[R]:
        """Get a handle on a run by its id. This does not check that the run exists."""
        return SyncRunHandle(self._link, self._async.get_run(workflow, id))

    def conversation(self, agent: AgentLike | str, id: str | None = None) -> SyncConversationHandle:
        """Get a handle on a conversation with an agent. Without an `id`, it is a new one."""
        return SyncConversationHandle(self._link, self._async.conversation(agent, id))

    def put_schedule(self, schedule: ScheduleLike) -> SyncScheduleHandle:
        """Make a `Schedule`, or change the one of its name, as `Client.put_schedule` does."""
        return SyncScheduleHandle(self._link, self._link.run(lambda: self._async.put_schedule(schedule)))

    def schedule(self, name: str) -> SyncScheduleHandle:
        """Get a handle with which to pause, resume, trigger or delete a schedule."""
        return SyncScheduleHandle(self._link, self._async.schedule(name))

    runs = blocking(Client.runs)
    submissions = blocking(Client.submissions)
    approvals = blocking(Client.approvals)
    approve = blocking(Client.approve)
    reject = blocking(Client.reject)
    questions = blocking(Client.questions)
    answer = blocking(Client.answer)
    in_doubt = blocking(Client.in_doubt)
    settle = blocking(Client.settle)
    deliveries = blocking(Client.deliveries)
    resend = blocking(Client.resend)
    limits = blocking(Client.limits)
    schedules = blocking(Client.schedules)

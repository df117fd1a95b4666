"""A service: for each name that it serves, a command loop, a work queue and its queries."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic, Protocol

from pydantic_core import from_json

from perdure_shared import limits
from perdure_shared.aio.tasks import wait_for_event
from perdure_shared.aio.turnstile import Turnstile
from perdure_shared.domain.address import ALL, REMOVED, Address
from perdure_shared.domain.identity import READ, Caller
from perdure_shared.domain.kinds import APP_KINDS, Kind
from perdure_shared.engine.command_loop import Commands, FirstEvents, Shares
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Work
from perdure_shared.engine.query_server import Queries, Query, Reply
from perdure_shared.engine.verbs import Verb
from perdure_shared.engine.work_queue import WorkQueue
from perdure_shared.errors import Corrupt, Refusal
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.cache import Cached
from perdure_shared.store.forgetting import Forgotten
from perdure_shared.store.repository import A, Repository
from perdure_shared.store.tenancy import agree_on_tenants
from perdure_shared.values.json import Json, abridged, dumps
from perdure_shared.wire.commands import Decide, RejectRemoved, Wake, owner_of
from perdure_shared.wire.queries import ApprovalQuery, ConversationPage, Describe, PageQuery, RunPage
from perdure_shared.wire.replies import ApprovalDetail
from perdure_shared.world import World

logger = logging.getLogger("perdure")

PAGE_BYTES = limits.MIB // 2
_RECENT_SECONDS = 1
_TURN_SECONDS = 1
_ABRIDGED_SHARE = 64  # so a page ends once 32 MiB of payloads were read for it


class Service(Protocol):
    @property
    def queries(self) -> Sequence[Queries]: ...

    @property
    def verbs(self) -> Mapping[tuple[Kind, str], Mapping[str, Verb[Any]]]: ...

    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class AggregateService(Generic[A]):
    def __init__(self, world: World, kind: Kind, aggregate_class: type[A]) -> None:
        self.world = world
        self.kind = kind
        self.repository = Repository(world, aggregate_class)
        self.queries = [Queries(world, world.subjects.query("*", kind, ALL, "names"), self._directory())]
        self.queries_of: dict[str, Queries] = {}
        self._served: dict[str, tuple[Commands[A], WorkQueue[A]]] = {}
        self._suspects = asyncio.Lock()
        self._shares = Shares(world, kind)
        self._waiting: dict[asyncio.Event, None] = {}
        # Thousands of queries that read the log at once would keep a holder from confirming its lease in time.
        self._reading = Turnstile(limits.QUERIES_READING, _TURN_SECONDS)
        self._unsubscribe: Callable[[], Awaitable[None]] | None = None
        self.stopping = False

    def serve(
        self,
        name: str,
        verbs: Mapping[str, Verb[A]],
        queries: Mapping[str, Query],
        work: Callable[[Lease[A]], Work[A]] | None,
        first_events: FirstEvents[A] | None = None,
    ) -> None:
        """Without `work`, commands do all that there is to do."""
        common: dict[str, Verb[A]] = {"wake": Verb(Wake, Aggregate.wake, internal=True)}
        if self.kind in APP_KINDS:
            common["reject"] = _reject_verb(Decide)
            page = RunPage if self.kind == "workflow" else ConversationPage
            queries = {
                "commits": Query(page, partial(self._commits, name)),
                "verify": Query(page, partial(self._verify, name)),
                "approval": Query(ApprovalQuery, partial(self._approval, name)),
                **queries,
            }
        self._take_commands(name, common | dict(verbs), work, first_events)
        self.queries_of[name] = Queries(self.world, self.world.subjects.query("*", self.kind, name, "*"), queries)
        self.queries.append(self.queries_of[name])

    def serve_removed(self, cancel: Verb[A]) -> None:
        """Rejecting and cancelling need none of the app's code, so any replica can do them for any name."""
        self._take_commands(REMOVED, {"reject": _reject_verb(RejectRemoved), "cancel": cancel})

    def _take_commands(
        self,
        name: str,
        verbs: Mapping[str, Verb[A]],
        work: Callable[[Lease[A]], Work[A]] | None = None,
        first_events: FirstEvents[A] | None = None,
    ) -> None:
        work_queue = WorkQueue(self.world, self.repository, self.kind, name, work, self._suspects)
        commands = Commands(
            self.world, self.repository, self.kind, name, verbs, work_queue, first_events, self._shares, self.locate
        )
        self._served[name] = commands, work_queue

    @property
    def verbs(self) -> dict[tuple[Kind, str], Mapping[str, Verb[Any]]]:
        return {(self.kind, name): commands.verbs for name, (commands, _) in self._served.items()}

    async def locate(self, name: str, id: str, caller: Caller) -> Address:
        """The aggregate that a sender's command is for, in an app with tenants."""
        return caller.address(self.kind, name, id)

    async def look_before_tenants(self, address: Address, look: Callable[[A], bool]) -> bool:
        """At what had this id before the app had tenants, if that was, or may have been, this tenant's."""
        before = self.world.access.before_tenants
        if before is None or address.tenant is None:
            return False
        with self.repository.open(address._replace(tenant=None)) as cached:
            await self.repository.refresh(cached)
            old = cached.aggregate
            is_unknown = old.tombstone is not None and old.is_from(before)  # which keeps no owner
            is_its_own = old.tenant_before(before) == address.tenant
            return (is_unknown or is_its_own) and await self.repository.look(cached, look)

    async def start(self) -> None:
        if self.kind in APP_KINDS:
            await agree_on_tenants(self.world, commits.by(f"_{self.kind}", f"_{self.kind}"))
        subject = self.world.subjects.changed(self.kind, "*")
        self._unsubscribe = await self.world.bus.subscribe(subject, self.repository.hear)
        for name in self._served:
            await self.start_serving(name)

    async def start_serving(self, name: str) -> None:
        commands, work_queue = self._served[name]
        await work_queue.start()
        await commands.consumer.start()

    async def finish_effects(self) -> None:
        """At shutdown: whatever must run to its end before work is handed back."""

    async def stop(self) -> None:
        self.stopping = True
        for waiter in self._waiting:
            waiter.set()
        for _, work_queue in self._served.values():
            work_queue.close()
        if self.kind != "schedule":
            logger.info("stopping: running work has %g s to finish", self.world.settings.grace)
        await asyncio.gather(*(commands.consumer.stop(2) for commands, _ in self._served.values()))
        await self.finish_effects()
        await asyncio.gather(
            *(work_queue.consumer.stop(self.world.settings.grace) for _, work_queue in self._served.values())
        )
        await self.repository.close()
        if self._unsubscribe is not None:
            await self._unsubscribe()

    @asynccontextmanager
    async def watch(
        self, address: Address, caller: Caller, can_guess: Callable[[Cached[A]], bool] = lambda _: False
    ) -> AsyncIterator[tuple[Cached[A], asyncio.Event]]:
        """The aggregate as the log has it now, and an event that is set when it changes or the service stops."""
        changed = asyncio.Event()
        with self.repository.open(address) as cached, cached.listening(changed.set):
            if not can_guess(cached):
                await self._refresh_in_turn(cached)
            cached.aggregate.check_not_gone("not_found")
            caller.check_access(cached.aggregate.owner, READ, address)
            self._waiting[changed] = None
            try:
                yield cached, changed
            finally:
                del self._waiting[changed]

    async def _refresh_in_turn(self, cached: Cached[A]) -> None:
        """The queries of one aggregate take one turn between them, so that a slow one keeps no other waiting."""
        asked_at = self.world.clock.monotonic()
        async with cached.querying:
            if cached.confirmed_at <= asked_at:
                async with self._reading.turn():
                    await self.repository.refresh(cached)

    async def load(
        self, address: Address, caller: Caller, wait: float = 0, until: Callable[[A], bool] = lambda _: True
    ) -> A:
        """The aggregate as soon as `until` holds, or after `wait` seconds. It has all that `until` looks up."""
        while (aggregate := await self._load_unless_crowded(address, caller, wait, until)) is None:
            await asyncio.sleep(wait)
            wait = 0
        return aggregate

    async def _load_unless_crowded(
        self, address: Address, caller: Caller, wait: float, until: Callable[[A], bool]
    ) -> A | None:
        """None if it is too large to be kept in memory for the wait."""
        asked_at = self.world.clock.monotonic()

        def will_wait(cached: Cached[A]) -> bool:
            """Then the commit that ends the wait confirms the answer, and the tail need not be read first."""
            with suppress(Refusal, Forgotten):
                is_recent = cached.confirmed_at > max(asked_at - _RECENT_SECONDS, cached.heard_at)
                return (
                    wait > 0
                    and is_recent
                    and cached.aggregate.owner == caller.principal
                    and not until(cached.aggregate)
                )
            return False

        async with self.watch(address, caller, will_wait) as (cached, changed):
            while not await self.repository.look(cached, until):
                if (left := asked_at + wait - self.world.clock.monotonic()) <= 0 or self.stopping:
                    if wait:  # an announcement may have been lost
                        await self._refresh_in_turn(cached)
                        await self.repository.look(cached, until)
                    break
                if not self.repository.cache.may_wait_on(cached):
                    return None
                changed.clear()
                with self.repository.cache.waiting_on(cached):
                    await wait_for_event(changed, left)
            return cached.aggregate.blank(address) if cached.aggregate.is_hidden_from(caller) else cached.aggregate

    async def load_at(self, address: Address, caller: Caller, version: int | None) -> A:
        current = await self.load(address, caller)
        if version is None or version >= current.commits:
            return current
        if (earlier := await self.repository.read_afresh(address, version)).commits > version:
            raise Refusal("not_found", f"at: version {version} of {address} was pruned")
        return earlier

    def not_found(self, address: Address) -> Refusal:
        if self.world.access.has_tenants and address.tenant is None:
            return Refusal("not_found", f"there is no {address}; if it is a tenant's, name the tenant")
        return Refusal("not_found", f"there is no {address}")

    async def _verify(self, name: str, page: PageQuery, caller: Caller) -> Reply:
        """A chain that does not hold is answered as `corrupt`."""
        address = caller.address(self.kind, name, page.aggregate_id() or "")
        aggregate = await self.load(address, caller)
        if aggregate.is_blank:
            raise self.not_found(address)
        known = aggregate.commits
        if (stored := (await self.repository.read_afresh(address, keep=set())).commits) < known:
            raise Corrupt(f"{address} had {known} commits, and the log now has {stored}")
        return {"commits": stored}

    async def _approval(self, name: str, query: ApprovalQuery, caller: Caller) -> ApprovalDetail:
        address = caller.address(self.kind, name, owner_of(query.approval, "approval").id)
        with self.repository.open(address) as cached:
            await self.repository.refresh(cached)
            request = await self.repository.look(cached, lambda it: it.approvals.requests.get(query.approval))
            aggregate = cached.aggregate
        if request is None:
            raise Refusal("not_found", f"{address} has no such approval")
        is_to_decide = (caller.principal == request.requester) if request.confirm else caller.has(request.scope)
        if not is_to_decide:
            caller.check_access(aggregate.owner, READ, address)
        approval = aggregate.approvals.view(request)
        outcome = aggregate.approvals.outcomes.get(query.approval)
        readable = caller.has(READ) or caller.principal == aggregate.owner
        if outcome is None:
            return ApprovalDetail(approval=approval, readable=readable, context=aggregate.context_of(request))
        ended = {"status": outcome.TOPIC.removeprefix("approval_"), "decided_by": getattr(outcome, "by", None)}
        return ApprovalDetail(approval=approval.model_copy(update=ended), readable=readable, reason=outcome.reason)

    async def _commits(self, name: str, page: PageQuery, caller: Caller) -> Reply:
        """The commits of one aggregate as they are stored. `after` and `next` are positions in the log."""
        address = caller.address(self.kind, name, page.aggregate_id() or "")
        aggregate = await self.load(address, caller)
        subject = self.world.subjects.log(address.key)
        tail = await self.world.log.last(subject)
        if tail is None or aggregate.is_blank:
            raise self.not_found(address)
        found: list[Json] = []
        size = 0
        after = page.after
        if isinstance(page, RunPage) and page.latest:
            after = max(after, aggregate.snapshot_after or 0)
        async with aclosing(self.world.log.read(subject, after, tail.sequence, aggregate.commits)) as records:
            async for record in records:
                if not commits.is_stray(record):
                    found.append(from_json(record.data))
                    size += len(record.data)
                    if isinstance(page, RunPage) and page.abridged:
                        size += await self._abridge_payloads(found[-1], address)
                if record.sequence < tail.sequence and (len(found) >= page.limit or size > PAGE_BYTES):
                    return {"commits": found, "next": record.sequence, "position": record.sequence}
        return {"commits": found, "next": None, "position": tail.sequence}

    async def _abridge_payloads(self, commit: dict[str, Json], address: Address) -> int:
        """Fills each stub in with its event, less the long values. Returns what that adds to the page's size."""
        size = 0
        for event in commit["events"]:
            if stub := event.get("stored"):
                whole = await commits.load_payload(self.world.payloads, address.key, stub["sha256"])
                event |= abridged(from_json(whole))
                size += len(dumps(event)) + len(whole) // _ABRIDGED_SHARE
        return size

    def names_for(self, caller: Caller) -> list[str]:
        return sorted(self._served.keys() - {REMOVED})

    def _directory(self) -> dict[str, Query]:
        async def names(query: Describe, caller: Caller) -> Reply:
            troubles = self.world.monitor.troubles if caller.tenant is None else []  # they may tell of any tenant
            return {"names": self.names_for(caller), "troubles": [it._asdict() for it in troubles]}

        return {"names": Query(Describe, names)}


def _reject_verb(command: type[Decide]) -> Verb[Any]:
    return Verb(command, Aggregate.reject, scope=None, keeps_duplicates=True)

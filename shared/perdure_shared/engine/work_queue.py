"""The work queue of one agent or workflow: who gets a lease, and what is said to the queue when it ends."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from pydantic import BaseModel, ValidationError

from perdure_shared import limits
from perdure_shared.aio.recent import Recent
from perdure_shared.aio.tasks import ends_within
from perdure_shared.domain.address import Address
from perdure_shared.domain.kinds import Kind
from perdure_shared.domain.shapes import Id, Tenant
from perdure_shared.engine.consumer import Consumer
from perdure_shared.engine.driver import Driver
from perdure_shared.engine.lease import Fenced, Lease, current_lease
from perdure_shared.engine.plan import Work
from perdure_shared.errors import Corrupt, NeedsAnotherRelease, PerdureError, Unavailable, Unreadable
from perdure_shared.events.common import HandedBack
from perdure_shared.ports import Delivery, Queue
from perdure_shared.store.aside import pause_for_newer
from perdure_shared.store.cache import Cached
from perdure_shared.store.commits import Cause, Change
from perdure_shared.store.forgetting import Forgotten
from perdure_shared.store.repository import A, Repository
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.values.json import dumps
from perdure_shared.world import World

logger = logging.getLogger("perdure")

CORRUPT_RETRY_SECONDS = 60
_SUSPECT_STRIKES = 2
_MESSAGES_KNOWN = 10_000


class WorkMessage(BaseModel):
    id: Id
    version: int
    tenant: Tenant = None


async def queue_work(world: World, address: Address, version: int) -> None:
    message = {"id": address.id, "version": version, **address.in_tenant}
    await world.bus.store(world.subjects.work(address.kind, address.name), dumps(message))


class WorkQueue(Generic[A]):
    def __init__(
        self,
        world: World,
        repository: Repository[A],
        kind: Kind,
        name: str,
        work: Callable[[Lease[A]], Work[A]] | None,
        suspects: asyncio.Lock,
    ) -> None:
        self._world = world
        self._repository = repository
        self._kind = kind
        self._name = name
        self._work = work
        self._suspects = suspects
        self._leases: dict[str, Lease[A]] = {}
        self._waiting_for_memory: Recent[str, int] = Recent(_MESSAGES_KNOWN)  # by message, so as not to load it again
        self._gave_way: Recent[str, bool] = Recent(_MESSAGES_KNOWN)
        self._stopping = False
        queue = Queue(world.subjects.stream("WORK"), f"{kind}_{name}", world.subjects.work(kind, name))
        self.consumer = Consumer(world, queue, world.settings.concurrency, self._take)

    @property
    def has_code(self) -> bool:
        return self._work is not None

    async def start(self) -> None:
        if self.has_code:
            await self.consumer.start()

    def close(self) -> None:
        """Holders finish what is running, and then hand their work back."""
        self._stopping = True
        for lease in self._leases.values():
            lease.closing = True
            lease.changed.set()
        self.consumer.close()

    def holds(self, cached: Cached[A]) -> bool:
        holder = cached.aggregate.holder
        lease = self._leases.get(holder.message or "") if holder else None
        return lease is not None and lease.held

    def serve_as_lease(self, cached: Cached[A], delivery: Delivery) -> None:
        """For a command that borrowed a slot, and whose commit names it as the holder."""
        lease = self._grant(cached, delivery)
        self.consumer.occupy(self._hold(lease))

    def _grant(self, cached: Cached[A], delivery: Delivery) -> Lease[A]:
        self._repository.acquire(cached.aggregate.address)
        lease = self._leases[delivery.id] = Lease(self._world, self._repository, cached, delivery)
        self._world.monitor.leases[lease] = None
        cached.workers += 1
        lease.closing = self._stopping
        lease.renew()
        return lease

    async def _take(self, delivery: Delivery) -> None:
        try:
            message = WorkMessage.model_validate_json(delivery.data)
        except ValidationError:
            logger.warning("dropped a message on %s that is not a work message", delivery.subject)
            return await delivery.ack()
        if (weight := self._waiting_for_memory.get(delivery.id)) and not self._repository.cache.has_room_for(weight):
            return  # it comes again after a lease, perhaps to another replica
        delivery.keep_alive(self._world.clock.monotonic() + limits.UNATTENDED_SECONDS)  # loading can be slow
        try:
            with self._repository.open(Address(self._kind, self._name, message.id, message.tenant)) as cached:
                await self._claim(cached, message, delivery)
        except Corrupt:
            await delivery.nak(CORRUPT_RETRY_SECONDS)
        except NeedsAnotherRelease:
            await delivery.nak(pause_for_newer(delivery.count))
        except Unavailable as error:
            logger.debug("work on %r will come again: %s", message.id, error)
        finally:
            delivery.let_go()

    async def _claim(self, cached: Cached[A], message: WorkMessage, delivery: Delivery) -> None:
        def claim() -> Change | None:
            aggregate = cached.aggregate
            if aggregate.woken_by != message.version or self.holds(cached):
                return None
            if not self._repository.cache.may_work_on(cached):
                self._waiting_for_memory[delivery.id] = cached.weight
                raise Unavailable("too many large aggregates are being worked on")
            events = aggregate.claim(delivery.id, delivery.count, after_outage=self._after_outage())
            if not events:
                return None
            if self._gives_way(delivery):
                raise Unavailable("its lease ran out before it was claimed")
            return Change(events, aggregate.by_service, Cause(message=delivery.id))

        alone = await self._wait_if_suspect(cached, message, delivery)
        try:
            claimed = await self._repository.commit(cached, claim)
        except BaseException:
            if alone:
                self._suspects.release()
            raise
        holder = cached.aggregate.holder
        if claimed and holder is not None and (holder.message, holder.delivery) == (delivery.id, delivery.count):
            return await self._hold(self._grant(cached, delivery), alone=alone)
        if alone:
            self._suspects.release()
        if holder is None or holder.message != delivery.id:
            await delivery.ack()  # stale, or a twin of the message that is the lease

    def _gives_way(self, delivery: Delivery) -> bool:
        """If it has lapsed, the next delivery would take the work over at once, and that counts as a crash.

        Only once for a message: on an event loop that is blocked again and again, every delivery may lapse.
        """
        if not delivery.has_lapsed or self._gave_way.get(delivery.id):
            return False
        self._gave_way[delivery.id] = True
        return True

    async def _wait_if_suspect(self, cached: Cached[A], message: WorkMessage, delivery: Delivery) -> bool:
        """What was taken over with its neighbours is retried apart from them, so only the killer is blamed."""
        if delivery.count > 1 or cached.aggregate.woken_by != message.version:
            await self._repository.refresh(cached)
        if cached.aggregate.woken_by != message.version:
            return False
        strikes = cached.aggregate.strikes
        if strikes == 0 or self.holds(cached):
            return False
        await asyncio.sleep(self._world.entropy.between(0, self._world.settings.lease / 2))
        return strikes >= _SUSPECT_STRIKES and await self._suspects.acquire()

    def _after_outage(self) -> bool:
        ended = self._world.bus.reconnected_at
        return ended is not None and self._world.clock.monotonic() - ended < 3 * self._world.settings.lease

    async def _hold(self, lease: Lease[A], *, alone: bool = False) -> None:
        assert self._work is not None
        log_fields.set(lease.aggregate.address.fields)
        current_lease.set(lease)
        work = asyncio.create_task(Driver(self._work(lease)).run())

        def stop_being_alone() -> None:
            nonlocal alone
            if alone:
                alone = False
                self._suspects.release()

        # Having lived for two leases it is not killing its process at once, and the other suspects need not wait.
        probation = (
            asyncio.get_running_loop().call_later(2 * self._world.settings.lease, stop_being_alone) if alone else None
        )

        def on_commit() -> None:
            if lease.aggregate.strikes == 0:
                stop_being_alone()
            lease.changed.set()
            if not lease.held and not lease.idled:
                lease.delivery.let_go()
                work.cancel()

        try:
            with lease.cached.listening(on_commit):
                await self._watch(lease, work)
        finally:
            work.cancel()
            try:
                await self._end(lease, work)
            finally:
                lease.delivery.let_go()
                if self._leases.get(lease.delivery.id) is lease:
                    del self._leases[lease.delivery.id]
                del self._world.monitor.leases[lease]
                lease.cached.workers -= 1
                self._repository.release(lease.cached)
                stop_being_alone()
                if probation is not None:
                    probation.cancel()

    async def _watch(self, lease: Lease[A], work: asyncio.Task[None]) -> None:
        """Announcements can be lost, so a holder also reads the tail once a lease."""
        while not await ends_within(work, self._world.settings.lease):
            lease.renew()
            with suppress(PerdureError):
                await self._repository.refresh(lease.cached)

    async def _end(self, lease: Lease[A], work: asyncio.Task[None]) -> None:
        """A fenced holder says nothing: its ack or NAK would act on its successor's delivery."""
        if not work.done():
            await asyncio.wait([work], timeout=1)
        error = work.exception() if work.done() and not work.cancelled() else None
        if lease.idled:
            await lease.delivery.ack()
        elif error is not None and not isinstance(error, NeedsAnotherRelease | Forgotten):
            if not isinstance(error, Fenced | Corrupt):
                logger.error("work on %s failed, and will be taken over", lease.aggregate.address, exc_info=error)
        elif lease.held:  # it is shutting down, or a successor will do better
            with suppress(Fenced, Unreadable, TimeoutError):
                async with asyncio.timeout(2):
                    await lease.commit(lambda: [HandedBack()])
                await lease.delivery.nak(0 if error is None else pause_for_newer(lease.delivery.count))

"""Reads the earlier children that a run may be a repeat of."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.errors import Unreadable
from perdure_shared.store.repository import A, Repository
from perdure_shared.usercode.retry import growing_pause
from perdure_shared.world import World
from perdure_workflow.earlier import Earlier
from perdure_workflow.run import Run
from perdure_workflow.whole import WholeRun

_FIRST_LOOK_AGAIN = timedelta(seconds=1)
_SHARE_OF_THE_CACHE = 4  # a quarter as much again


class PredecessorReader:
    def __init__(self, world: World, repository: Repository[Run]) -> None:
        smaller = world.settings.model_copy(update={"cache_bytes": world.settings.cache_bytes // _SHARE_OF_THE_CACHE})
        self._runs = repository
        self._whole_runs = Repository(replace(world, settings=smaller), WholeRun)

    async def earlier(self, run: Run, now: datetime) -> Earlier:
        """A predecessor that is still being cancelled may yet undo an action, so it is read again, ever less often."""
        ids = run.lineage.predecessors
        if ids is None or run.start is None or run.counts.life > limits.PREDECESSOR_LIVES:
            return Earlier(run)
        itself = await _read(self._whole_runs, run.address) if run.counts.life > 1 else WholeRun.blank(run.address)
        if itself is None or (run.counts.life > 1 and not itself.has_its_start):
            return Earlier(run)  # nothing shows which of their calls it has already taken over
        groups = [[await self._whole(id, run) for id in it] for it in (ids.same, ids.in_place, ids.others)]
        unsure_until = None
        if any(it is None or it.live for group in groups for it in group):
            unsure_until = now + growing_pause(now - run.start.timestamp, _FIRST_LOOK_AGAIN)
        same, in_place, others = [list(filter(None, group)) for group in groups]
        return Earlier(run, same, in_place, others, unsure_until, itself.past)

    async def _whole(self, id: str, successor: Run) -> Run | None:
        """If its successor has continued, it will have too, so its last generation is not read first."""
        address = successor.address._replace(id=id)
        if successor.counts.life == 1:
            run = await _read(self._runs, address)
            if run is None or run.counts.life == 1:
                return run
        return await _read(self._whole_runs, address)


async def _read(repository: Repository[A], address: Address) -> A | None:
    with repository.open(address) as cached, suppress(Unreadable):
        await repository.insist_on_reading(cached)
        return cached.aggregate
    return None

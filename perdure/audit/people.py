"""Finds one person's runs, conversations and schedules, by the metadata that they were given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from perdure.audit.log_copy import LogCopy
from perdure.audit.whose import Whose
from perdure_shared.domain.address import RUNTIME
from perdure_shared.errors import Unreadable
from perdure_shared.events import conversations, runs, schedules
from perdure_shared.events.common import Tombstone
from perdure_shared.events.event import Event
from perdure_shared.values.json import Json, dumps

_MADE = f"schedule.{RUNTIME}."


@dataclass
class Found:
    theirs: list[str] = field(default_factory=list)
    undecided: dict[str, str] = field(default_factory=dict)  # and why
    erased: list[str] = field(default_factory=list)  # whoever they were of


async def by_metadata(log_copy: LogCopy, wanted: Mapping[str, str], tenant: str | None) -> Found:
    """With nothing wanted, all of the tenant's. The same value in two tenants need not be the same person."""
    found = Found()
    whose = await Whose.of(log_copy)
    for key in (*log_copy.aggregates("workflow."), *log_copy.aggregates("agent."), *log_copy.aggregates(_MADE)):
        its_tenant = await whose.tenant_of(key)
        if its_tenant != tenant and None not in (its_tenant, tenant):
            continue
        given: list[dict[str, Json]] = []
        try:
            async for moment in log_copy.moments(key):
                for event in moment.events:
                    if (metadata := _metadata_in(event)) and metadata not in given[-1:]:
                        given.append(metadata)
                    elif isinstance(event, Tombstone):
                        given = []
                        if event.how == "erased" and event.caused:
                            found.erased.append(key)
        except Unreadable as fault:
            found.undecided[key] = f"it cannot be read, so it may be one of them: {fault.message}"
            continue
        if not wanted:
            if its_tenant == tenant:
                found.theirs.append(key)
            continue
        if not any(wanted.keys() <= metadata.keys() and _agrees(metadata, wanted) for metadata in given):
            continue
        if its_tenant != tenant:
            how = "without --tenant" if its_tenant is None else f"with --tenant {its_tenant!r}"
            found.undecided[key] = f"it has this metadata too; erase {how}, if that is the same person"
        elif all(_agrees(metadata, wanted) for metadata in given):
            found.theirs.append(key)
        else:
            found.undecided[key] = "it also has turns with other metadata; erase it by name, if those may go too"
    return found


def _metadata_in(event: Event) -> dict[str, Json] | None:
    if isinstance(event, schedules.Planned):
        return event.plan.definition.body.get("metadata")
    source = event if isinstance(event, conversations.Submitted) else runs.start_in(event)
    return None if source is None else source.metadata


def _agrees(metadata: dict[str, Json], wanted: Mapping[str, str]) -> bool:
    """`103` is the number and the text alike, since to miss one would leave it unerased."""
    return all(wanted[name] in (it, dumps(it).decode()) for name, it in metadata.items() if name in wanted)

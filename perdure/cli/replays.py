"""What `perdure audit replay` prints."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from perdure import timeline
from perdure.audit import replay
from perdure.audit.log_copy import LogCopy
from perdure.terminal import print_json, print_table, say
from perdure_shared.domain.address import Address
from perdure_shared.errors import Gone, Refusal, Unreadable
from perdure_workflow.workflow import Workflow

_EXACTNESS = {True: "exactly as sent", False: "NOT as sent: this version builds it differently", None: "rebuilt"}


async def show_one(log_copy: LogCopy, address: Address, at: int | datetime | None, as_json: bool) -> None:
    rebuilt = await replay.rebuild(log_copy, address, at)
    status = rebuilt.status()
    if as_json:
        return print_json(status | {"commits": rebuilt.commits, "requests": rebuilt.requests})
    timeline.print_summary(address, status)
    timeline.print_timeline(rebuilt.commits, versions=True)
    for request in rebuilt.requests:
        say(f"\nThe request at version {request.version} ({request.outcome}), {_EXACTNESS[request.exact]}:", "bold")
        print_json(request.body)


async def show_all(log_copy: LogCopy, at: int | datetime | None, as_json: bool) -> bool:
    items = []
    rows = []
    readable = True
    for key in (*log_copy.aggregates("workflow."), *log_copy.aggregates("agent.")):
        address = Address.parse(key)
        try:
            state = timeline.state_of((await replay.rebuild(log_copy, address, at, requests=False)).status())
        except (Unreadable, Gone) as refusal:
            state = refusal.message
            readable &= isinstance(refusal, Gone)
        except Refusal:
            continue  # it did not exist yet
        option = "run" if address.kind == "workflow" else "conversation"
        name = f"{address.name}/{address.id}"
        items.append({option: name, "status": state, **address.in_tenant})
        rows.append([f"--{option}", name + (f" --tenant {address.tenant}" if address.tenant else ""), state])
    if as_json:
        print_json({"ok": readable, "items": items})
    elif rows:
        print_table([""] * 3, rows)
    else:
        say("none")
    return readable


async def check(
    log_copy: LogCopy, workflows: Mapping[str, Workflow[Any]], at: int | datetime | None, as_json: bool
) -> bool:
    checked, found = 0, []
    async for address, problem in replay.divergences(log_copy, workflows, at):
        checked += 1
        if problem is not None:
            found.append({"workflow": address.name, "id": address.id, "message": problem, **address.in_tenant})
            if not as_json:
                say(problem, "red")
    if as_json:
        print_json({"ok": not found, "runs": checked, "divergences": found})
    else:
        say(f"runs replayed: {checked:,}; divergences: {len(found):,}", "bold")
    return not found

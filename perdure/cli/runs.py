"""Commands about runs."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.arguments import (
    JSON_HELP,
    AsJson,
    Priority,
    Reason,
    Tenant,
    deliver,
    find_kind,
    print_receipt,
    read_json,
    send,
    with_wire,
)

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire
    from perdure_shared.domain.kinds import Kind

commands = typer.Typer()


@commands.command()
def start(
    workflow: str,
    input_argument: Annotated[str | None, typer.Argument(metavar="[INPUT]", help="The same as --input.")] = None,
    input: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    id: Annotated[str | None, typer.Option(help="Starting an id again gives the same run.")] = None,
    metadata: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the run to end, and print its result.")] = False,
    priority: Priority = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Start a run of a workflow."""
    from perdure.terminal import print_json, print_value
    from perdure_shared.client.run import RunHandle
    from perdure_shared.values.codec import codec

    if input is not None and input_argument is not None:
        raise typer.BadParameter("give the input once")
    value = read_json(input_argument if input is None else input, "input")
    body = {"id": id, "input": value, "metadata": read_json(metadata, "metadata"), "priority": priority}

    async def run(wire: "Wire") -> None:
        receipt = await wire.command(await find_kind(wire, workflow, "workflow"), workflow, "start", body)
        if not wait:
            done = "already started" if receipt["duplicate"] else "started"
            print_receipt(receipt, as_json, lambda it: f"{done} {workflow} {it['id']}")
            return
        handle = RunHandle(wire, workflow, receipt["id"], codec(Any), duplicate=False)
        await handle.result()
        output = (await handle.status(steps=0)).output  # as JSON, whereas the result may be bytes
        if as_json:
            print_json(receipt | {"status": "completed", "output": output})
        else:
            print_value(output)

    with_wire(run, tenant)


@commands.command()
def show(
    name: Annotated[str, typer.Argument(help="A workflow or an agent.")],
    id: Annotated[str, typer.Argument(help="One of its runs or conversations.")],
    agent: Annotated[bool, typer.Option("--agent", help="NAME is the agent, if a workflow has that name too.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Include leases, timers and old generations.")] = False,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Show a run or a conversation, and its timeline."""
    from perdure import timeline
    from perdure.terminal import print_json
    from perdure_shared.domain.address import Address

    async def run(wire: "Wire") -> None:
        kinds: list[Kind] = ["agent"] if agent else ["workflow", "agent"]
        address = Address(await find_kind(wire, name, *kinds), name, id)
        commits = await timeline.fetch(wire, address, latest=not everything)
        if address.kind == "workflow":
            status = await wire.query("workflow", name, "status", {"id": id})
        else:
            status = await wire.query("agent", name, "state", {"conversation": id})
        if as_json:
            return print_json(status | {"commits": commits})
        timeline.print_summary(address, status)
        await timeline.print_unserved(wire, status)
        timeline.print_timeline(commits, everything=everything)
        timeline.print_tracebacks(commits)

    with_wire(run, tenant)


@commands.command()
def watch(workflow: str, id: str, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Show a run's status, progress and state whenever they change, until it has ended."""
    from perdure import timeline
    from perdure_shared.client.run import RunHandle
    from perdure_shared.domain.address import Address
    from perdure_shared.values.codec import codec
    from perdure_shared.values.json import dumps

    async def run(wire: "Wire") -> None:
        address = Address(await find_kind(wire, workflow, "workflow"), workflow, id)
        shown = None
        async for status in RunHandle(wire, workflow, id, codec(Any)).watch(steps=0):
            summary = status.model_dump(mode="json", exclude={"version", "step_count"})
            if as_json:
                print(dumps(status).decode(), flush=True)  # a line each
            elif summary != shown:
                timeline.print_summary(address, summary)
            shown = summary

    with_wire(run, tenant)


def _send(workflow: str, verb: str, body: dict[str, Any], as_json: bool, done: str, tenant: str | None) -> None:
    send("workflow", workflow, verb, body, as_json, lambda _: f"{done} {workflow} {body['id']}", tenant)


@commands.command()
def signal(
    workflow: str,
    id: str,
    name: str,
    payload_argument: Annotated[str | None, typer.Argument(metavar="[PAYLOAD]", help="The same as --payload.")] = None,
    payload: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    idempotency_key: str | None = None,
    start: Annotated[str | None, typer.Option(help=f"Start the run if need be, with this input: {JSON_HELP}")] = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Send a signal to a run."""
    if payload is not None and payload_argument is not None:
        raise typer.BadParameter("give the payload once")
    value = read_json(payload_argument if payload is None else payload, "payload")
    body = {"id": id, "name": name, "payload": value, "idempotency_key": idempotency_key}
    if start is not None:
        input = read_json(start, "start")
        body["start"] = {} if input is None else input
    _send(workflow, "signal", body, as_json, "signalled", tenant)


@commands.command()
def pause(workflow: str, id: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Let a run's current step finish, and begin no other."""
    _send(workflow, "pause", {"id": id, "reason": reason}, as_json, "paused", tenant)


@commands.command()
def resume(workflow: str, id: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Resume a paused run, or try a stalled one again."""
    _send(workflow, "resume", {"id": id, "reason": reason}, as_json, "resumed", tenant)


@commands.command()
def restart(
    workflow: str,
    id: str,
    from_step: Annotated[str | None, typer.Option(help="Keep the results from before this step.")] = None,
    keep_signals: Annotated[bool, typer.Option("--keep-signals", help="Do not drop the unread signals.")] = False,
    reason: Reason = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Run a run again, from the top or from a step."""

    def done(receipt: dict[str, Any]) -> str:
        dropped = receipt.get("dropped_signals")
        return f"restarted {workflow} {id}" + (f"; unread signals that were dropped: {dropped:,}" if dropped else "")

    body = {"id": id, "from_step": from_step, "reason": reason, "keep_signals": keep_signals or None}
    send("workflow", workflow, "restart", body, as_json, done, tenant)


@commands.command()
def cancel(
    name: Annotated[str, typer.Argument(help="A workflow or an agent.")],
    id: Annotated[str, typer.Argument(help="One of its runs or conversations.")],
    submission: Annotated[str | None, typer.Argument(help="For an agent: which submission.")] = None,
    final: Annotated[bool, typer.Option("--final", help="Let no unread signal start the run again.")] = False,
    reason: Reason = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Cancel a run, or a submission."""

    async def run(wire: "Wire") -> dict[str, Any]:
        if submission is None:
            of_a_run = {"id": id, "reason": reason, "final": final or None}
            return await deliver(wire, "workflow", name, "cancel", of_a_run)
        body = {"conversation": id, "submission_id": submission}
        # A mistyped id would be taken for a cancel that overtook its submit, and leave the real one running.
        await wire.query(await find_kind(wire, name, "agent"), name, "status", body)
        return await wire.command("agent", name, "cancel", body | {"reason": reason})

    def done(receipt: dict[str, Any]) -> str:
        state = "undoing its steps" if receipt["status"] == "running" else receipt["status"]
        return f"{name} {submission or id} is {state}"

    print_receipt(with_wire(run, tenant), as_json, done)

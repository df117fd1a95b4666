"""Commands that talk to an agent."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.arguments import JSON_HELP, AsJson, Priority, Tenant, find_kind, print_receipt, read_json, with_wire

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire

commands = typer.Typer()

Conversation = Annotated[str | None, typer.Option("--conversation", "-c", help="Default: a new one.")]


@commands.command()
def submit(
    agent: str,
    prompt: str,
    conversation: Conversation = None,
    schema: Annotated[str | None, typer.Option(help=f"The answer's JSON Schema: {JSON_HELP}")] = None,
    idempotency_key: str | None = None,
    metadata: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the turn to end, and print its answer.")] = False,
    priority: Priority = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Submit a prompt to an agent."""
    from perdure.terminal import print_json, print_value
    from perdure_shared.client.submission import SubmissionHandle
    from perdure_shared.domain.address import Address
    from perdure_shared.values.codec import codec
    from perdure_shared.values.json import digest

    body = {
        "prompt": prompt,
        "output_schema": read_json(schema, "schema"),
        "idempotency_key": idempotency_key,
        "metadata": read_json(metadata, "metadata"),
        "priority": priority,
    }

    async def run(wire: "Wire") -> None:
        # A key holds within one conversation, so a repeat must find the same one.
        fresh = wire.entropy.new_id() if idempotency_key is None else digest(idempotency_key)
        address = Address(await find_kind(wire, agent, "agent"), agent, fresh if conversation is None else conversation)
        receipt = await wire.command("agent", agent, "submit", body | {"conversation": address.id})
        receipt["conversation"] = address.id
        if not wait:
            done = "already submitted" if receipt["duplicate"] else "submitted"
            print_receipt(receipt, as_json, lambda it: f"{done} {it['submission_id']} to {agent} {address.id}")
            return
        handle = SubmissionHandle(wire, address, receipt["submission_id"], codec(Any), duplicate=False)
        result = await handle.result()
        if as_json:
            print_json(receipt | {"status": "completed"} | vars(result))
        else:
            print_value(result.output)

    with_wire(run, tenant)


@commands.command()
def chat(agent: str, conversation: Conversation = None, tenant: Tenant = None) -> None:
    """Talk to an agent, and watch its replies stream."""
    from perdure.cli.chat import run_chat

    with_wire(lambda wire: run_chat(wire, agent, conversation), tenant)

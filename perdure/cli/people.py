"""What people say: approvals, answers, and the outcomes of actions in doubt."""

from typing import Annotated, Any

import typer

from perdure.cli.arguments import JSON_HELP, AsJson, Reason, Tenant, read_json, send

commands = typer.Typer()


@commands.command()
def approve(
    approval: str,
    reason: Reason = None,
    changes: Annotated[str | None, typer.Option(help=f"New values for the fields that may change: {JSON_HELP}")] = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Approve or confirm, by the id that `approvals` or `show` gives."""
    from perdure_shared.wire.commands import owner_of

    def done(receipt: dict[str, Any]) -> str:
        words = "already approved" if receipt["duplicate"] else "approved"
        if receipt["approval"] != approval:
            words = f"changed, and it is now {receipt['approval']}"
        return words + (f"; it needs {receipt['needs']} more" if receipt.get("needs") else "")

    owner = owner_of(approval, "approval")
    body = {"approval": approval, "reason": reason, "changes": read_json(changes, "changes")}
    send(owner.kind, owner.name, "approve", body, as_json, done, tenant)


@commands.command()
def reject(approval: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Reject, by the id that `approvals` or `show` gives."""
    from perdure_shared.wire.commands import owner_of

    owner = owner_of(approval, "approval")
    body = {"approval": approval, "reason": reason}
    send(owner.kind, owner.name, "reject", body, as_json, lambda it: _once("rejected", it), tenant)


@commands.command()
def answer(
    question: Annotated[str, typer.Argument(help="The id that `questions` or `show` gives.")],
    value: Annotated[str | None, typer.Argument(metavar="[ANSWER]", help=JSON_HELP)] = None,
    text: Annotated[str | None, typer.Option(help="An answer that is plain text.")] = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Answer a question that a model has asked."""
    from perdure_shared.wire.commands import owner_of

    if (value is None) == (text is None):
        raise typer.BadParameter("give the answer once: as JSON, or with --text")
    body = {"question": question, "answer": read_json(value, "answer") if text is None else text}
    send(
        "agent", owner_of(question, "question").name, "answer", body, as_json, lambda it: _once("answered", it), tenant
    )


def _once(done: str, receipt: dict[str, Any]) -> str:
    return f"already {done}" if receipt["duplicate"] else done


@commands.command()
def settle(
    action: Annotated[str, typer.Argument(help="The id that `in-doubt` gives.")],
    happened: Annotated[
        bool | None, typer.Option("--happened/--did-not-happen", help="What the receiver says.")
    ] = None,
    result: Annotated[str | None, typer.Option(help=f"If it happened, its result: {JSON_HELP}")] = None,
    reason: Reason = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Say what became of an action in doubt."""
    from perdure.terminal import warning_about
    from perdure_shared.wire.commands import owner_of

    def done(receipt: dict[str, Any]) -> str:
        return _once("settled", receipt) + warning_about(receipt)

    if happened is None:
        raise typer.BadParameter("look at the receiver, and give --happened or --did-not-happen")
    owner = owner_of(action, "action")
    body = {"action": action, "happened": happened, "result": read_json(result, "result"), "reason": reason}
    send(owner.kind, owner.name, "settle", body, as_json, done, tenant)

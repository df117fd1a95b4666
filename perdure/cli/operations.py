"""Commands for setting a deployment up, and for looking after it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.arguments import AsJson, run_async
from perdure.cli.deployments import AppReference
from perdure.cli.logs import Yes, deployment

if TYPE_CHECKING:
    from perdure.operations.secret_files import Written

commands = typer.Typer()


@commands.command()
def init(folder: Path) -> None:
    """Write a small app, its test and its compose file into a new folder."""
    from perdure.local import scaffold
    from perdure.terminal import say
    from perdure_shared.errors import Refusal

    try:
        say(f"wrote {', '.join(scaffold.write(folder))}\n{folder / 'README.md'} says how to go on")
    except OSError as error:
        raise Refusal("invalid", f"cannot write {folder}: {error.strerror}") from None


@commands.command()
def secure(
    app: Annotated[str | None, typer.Argument(metavar="[APP]", help="Gives senders from its scopes.")] = None,
    sender: Annotated[list[str] | None, typer.Option(metavar="NAME[=NKEY]", help="May be repeated.")] = None,
    folder: Path = Path("deploy/secrets"),
) -> None:
    """Write the NATS users and permissions, a password for each user that has none yet, and at first a key."""
    from perdure.operations import secret_files
    from perdure.terminal import say
    from perdure_shared.errors import Refusal

    try:
        written = _secure(app, list(sender or ()), folder)
    except OSError as error:
        raise Refusal("invalid", f"cannot write {error.filename or folder}: {error.strerror}") from None
    say(f"wrote {folder / 'auth.conf'}; new passwords: {', '.join(f'{it}.env' for it in written.new_users) or 'none'}")
    if written.has_new_key:
        say(f"NATS encrypts its store with the key in {folder / secret_files.KEY_FILE}.", "bold")
        say("Copy that file to a safe place now, apart from the volume and its backups: nothing else can read them.")


def _secure(reference: str | None, senders: list[str], folder: Path) -> "Written":
    import os
    from collections.abc import Mapping

    from dotenv import load_dotenv

    from perdure.hosting.loading import load_app
    from perdure.operations import secret_files
    from perdure_notifier.channels.channel import NatsSubject
    from perdure_shared.errors import Refusal
    from perdure_shared.settings import Settings
    from perdure_shared.wire.subjects import Subjects

    of_the_services = secret_files.namespace_in(folder)
    asked_for = os.environ.get("PERDURE_NAMESPACE")
    if of_the_services and asked_for not in (None, "", of_the_services):
        raise Refusal("conflict", f"PERDURE_NAMESPACE is {asked_for!r}, but {folder} is for {of_the_services!r}")
    in_dotenv = secret_files.variables(Path(".env")).get("PERDURE_NAMESPACE")
    namespace = of_the_services or asked_for or in_dotenv or None
    subjects = Subjects(Settings.load(namespace=namespace).namespace)
    load_dotenv(".env", encoding="utf-8-sig")  # the app gets these in its containers
    app = None if reference is None else load_app(reference)
    given = [it for it in app.channels.values() if isinstance(it, NatsSubject)] if app else []
    channels: dict[str, list[str]] = {}
    for it in sorted(given, key=lambda it: it.subject):
        channels[it.subject] = sorted({*channels.get(it.subject, ()), *it.readers})
    if not (senders or (folder / "auth.conf").exists()):  # only at first, so that a sender who was removed stays so
        named = app.scopes if app and isinstance(app.scopes, Mapping) else ["local"]
        senders = list(filter(secret_files.can_be_a_sender, named))
    return secret_files.write(folder, subjects, senders, channels if app else None)


@commands.command()
def token(
    name: Annotated[str, typer.Argument(help="The person, as the app's scopes name them.")],
    revoke: Annotated[bool, typer.Option("--revoke", help="End all of their tokens instead.")] = False,
) -> None:
    """Make a token for the console and its API. It is shown once, and only its hash is kept."""
    import sys

    from perdure_console.web.tokens import Tokens
    from perdure_shared.settings import Settings

    composed = Path("deploy/secrets/console-tokens")
    tokens = Tokens(
        Settings.load().console_tokens or (composed if composed.exists() else Path(".perdure/console-tokens"))
    )
    print(f"tokens revoked: {tokens.revoke(name)}" if revoke else tokens.issue(name))
    print(f"recorded in {tokens.path}", file=sys.stderr)


@commands.command()
@run_async
async def doctor(
    monitor: Annotated[str | None, typer.Option(metavar="URL", help="The HTTP port of nats-server.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a deployment. Exits with 1 on a problem."""
    from perdure.operations.doctor import examine
    from perdure.terminal import print_json, print_table

    async with deployment() as (admin, _):
        findings = await examine(admin, monitor)
    ok = all(it.level != "problem" for it in findings)
    if as_json:
        print_json({"ok": ok, "findings": [it._asdict() for it in findings]})
    else:
        print_table(
            [""] * 3, ([it.level, it.check, it.message + (f"\n-> {it.remedy}" if it.remedy else "")] for it in findings)
        )
    raise typer.Exit(0 if ok else 1)


@commands.command()
@run_async
async def upgrade() -> None:
    """Give older streams the settings of new ones, with all that they hold. Stop the services first."""
    from perdure.operations import upgrade
    from perdure.terminal import say

    async with deployment() as (admin, _):
        changed = await upgrade.upgrade(admin)
    say(f"upgraded {', '.join(changed)}" if changed else "the streams are up to date")


@commands.command()
@run_async
async def adopt_tenants(app: AppReference, yes: Yes = False) -> None:
    """Prepare a log that has had no tenants for an App with tenant=. Stop the services first."""
    from perdure.hosting.loading import load_app
    from perdure.operations.adoption import adopt
    from perdure.terminal import print_table, say

    async with deployment() as (admin, progress):
        tenants = await adopt(admin, load_app(app), acting=yes, progress=progress)
    unknown = "none: the keys that it settled stay taken in every tenant"
    print_table(["principal", "tenant"], ([name, tenant or unknown] for name, tenant in tenants.items()))
    say("The log has tenants now. Start the services." if yes else "Add --yes to record this, for good.", "bold")


@commands.command()
def asyncapi(app: AppReference) -> None:
    """Print the app's commands and queries as an AsyncAPI document."""
    from perdure.asyncapi import describe
    from perdure.hosting.loading import load_app
    from perdure.terminal import print_json
    from perdure_shared.settings import Settings

    print_json(describe(load_app(app), Settings.load(), app))

"""Commands for setting a deployment up, and for looking after it."""

from pathlib import Path
from typing import Annotated

import typer

from perdure.cli.arguments import AsJson, run_async
from perdure.cli.deployments import AppReference
from perdure.cli.logs import deployment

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
    """Write the NATS users and permissions, and a password for each user that has none yet."""
    from collections.abc import Mapping

    from perdure.hosting.loading import load_app
    from perdure.operations import securing
    from perdure.terminal import say
    from perdure_notifier.channels.channel import NatsSubject
    from perdure_shared.errors import Refusal
    from perdure_shared.settings import Settings
    from perdure_shared.wire.subjects import Subjects

    loaded, senders = None if app is None else load_app(app), list(sender or ())
    channels = sorted({it.subject for it in loaded.channels.values() if isinstance(it, NatsSubject)} if loaded else ())
    if not (senders or (folder / "auth.conf").exists()):  # only at first, so that a sender who was removed stays so
        named = loaded.scopes if loaded and isinstance(loaded.scopes, Mapping) else ["local"]
        senders = [name for name in named if name not in ("admin", "auditor")]
    try:
        made = securing.write(folder, Subjects(Settings.load().namespace), senders, channels)
    except OSError as error:
        raise Refusal("invalid", f"cannot write {folder}: {error.strerror}") from None
    say(f"wrote {folder / 'auth.conf'}; new passwords: {', '.join(f'{it}.env' for it in made) or 'none'}")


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
def asyncapi(app: AppReference) -> None:
    """Print the app's commands and queries as an AsyncAPI document."""
    from perdure.asyncapi import describe
    from perdure.hosting.loading import load_app
    from perdure.terminal import print_json
    from perdure_shared.settings import Settings

    print_json(describe(load_app(app), Settings.load(), app))

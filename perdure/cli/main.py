"""`perdure`."""

import io
import sys

import typer

from perdure.cli import (
    audit,
    conversations,
    deployments,
    lists,
    maintenance,
    notices,
    operations,
    people,
    runs,
    schedules,
)
from perdure.hosting.collector import collect_seldom

cli = typer.Typer(
    help="Durable AI agents and workflows, on NATS JetStream. Settings are PERDURE_* variables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (deployments, runs, people, conversations, lists, notices, schedules, audit, maintenance, operations):
    cli.add_typer(group.commands)


def main() -> None:
    collect_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale
    try:
        cli(prog_name="perdure")
    except Exception as error:
        from perdure.terminal import print_error
        from perdure_shared.errors import PerdureError

        if not isinstance(error, PerdureError):
            raise
        print_error(error, as_json="--json" in sys.argv)
        sys.exit(1)

"""`perdure audit`: the commands that only read."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import maintenance
from perdure.cli.arguments import AsJson, read_json, read_time, read_window, run_async
from perdure.cli.lists import Time
from perdure.cli.logs import Conversation, File, OfTenant, Run, chosen, opened

if TYPE_CHECKING:
    from perdure.audit.report import Report
    from perdure.audit.verify import Findings

commands = typer.Typer(
    name="audit", help="Export, verify, replay, prune and restore the log.", no_args_is_help=True, rich_markup_mode=None
)


@commands.command()
@run_async
async def export(
    file: Annotated[str, typer.Argument(help="JSON Lines; compressed if it ends in .gz; - for standard output.")],
    since: Time = None,
    until: Time = None,
    run: Run = None,
    conversation: Conversation = None,
    tenant: OfTenant = None,
) -> None:
    """Write the log to a file: all of it, what was active in a period, or one thing and all that it caused."""
    from perdure.audit import exports
    from perdure.terminal import harmless

    root = chosen(run, conversation, tenant)
    window = read_window(since, until)
    async with opened(None) as source:
        if root or tenant or any(window):
            from perdure.audit.facts import select

            source = await select(source, root, *window, tenant)
        with exports.creating(file, is_export=True) as output:
            seal = await exports.write(source, output)
    print(harmless(f"exported {seal.lines - 1:,} records, sealed as {seal.sha256}"), file=sys.stderr)


@commands.command()
@run_async
async def verify(
    file: File = None,
    anchor: Annotated[str | None, typer.Option(metavar="FILE", help="Also show a cut tail or a rewrite.")] = None,
    public_key: Annotated[str | None, typer.Option(help="Whose anchor it must be.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the chains, the payloads, the gaps and the rules. Exits with 1 on a fault."""
    from perdure.audit.verify import Verifier

    if public_key is not None and anchor is None:
        raise typer.BadParameter("--public-key needs --anchor")
    async with opened(file) as source:
        if anchor is None:
            findings = await Verifier(source).run()
            findings.notes.append("without --anchor, a cut tail or a wholesale rewrite does not show")
        else:
            from perdure.audit import anchors

            findings = await anchors.verify(
                source, anchors.Anchor.read(read_json(f"@{anchor}", "--anchor")), public_key
            )
    _print_findings(findings, as_json)
    raise typer.Exit(1 if findings.faults else 0)


def _print_findings(findings: "Findings", as_json: bool) -> None:
    from perdure.terminal import print_json, say

    if as_json:
        return print_json({"ok": not findings.faults, **vars(findings)})
    for label, lines in (("fault", findings.faults), ("stray", findings.strays), ("note", findings.notes)):
        for line in lines:
            say(f"{label}: {' '.join(line.split())}", "red" if label == "fault" else "")
    counts = f"{findings.commits:,} commits in {findings.aggregates:,} aggregates"
    say(f"FAILED: {counts}; faults: {findings.fault_count:,}" if findings.faults else f"verified: {counts}", "bold")


@commands.command()
@run_async
async def anchor(
    file: File = None,
    key: Annotated[Path, typer.Option(help="An Ed25519 key; made if it is missing.")] = Path("~/.perdure/anchor.key"),
    output: Annotated[str, typer.Option("--output", "-o")] = "-",
) -> None:
    """Verify the log, and write a signed checkpoint of it, to keep elsewhere."""
    from perdure.audit import anchors, exports

    async with opened(file) as source:
        private_key, made = anchors.load_key(key.expanduser())
        signed = await anchors.make(source, private_key)
    with exports.creating(output) as target:
        target.write(signed.model_dump_json(indent=2).encode() + b"\n")
    new = f", a new one in {key}" if made else ""
    print(f"anchored {signed.commits:,} commits with the key {signed.public_key}{new}", file=sys.stderr)


@commands.command()
@run_async
async def replay(
    file: File = None,
    run: Run = None,
    conversation: Conversation = None,
    at: Annotated[str | None, typer.Option(help="A version, or a time.")] = None,
    app: Annotated[str | None, typer.Option("--app", help="Hold this app's workflows against the runs.")] = None,
    as_json: AsJson = False,
    tenant: OfTenant = None,
) -> None:
    """Rebuild a run or conversation, with each request to the model; or check new code against every run."""
    from perdure.audit.facts import select
    from perdure.audit.log_copy import LogCopy
    from perdure.cli import replays
    from perdure.hosting.loading import load_app

    address = chosen(run, conversation, tenant)
    if app is not None and conversation is not None:
        raise typer.BadParameter("--app checks runs, not conversations")
    when = int(at) if at is not None and at.isascii() and at.isdecimal() else read_time(at, "--at")
    workflows = None if app is None else load_app(app).workflows
    is_one_tenant = tenant is not None and address is None
    key = address.key if address else None
    only_runs = app is not None and not is_one_tenant  # the ledger says which older runs are a tenant's
    async with opened(file, key or ("workflow.>" if only_runs else None)) as source:
        chosen_part = await select(source, None, None, None, tenant) if is_one_tenant else source
        log_copy = await LogCopy.of(chosen_part, key)
    if address is not None and (workflows is None or not log_copy.has(address.key)):
        await replays.show_one(log_copy, address, when, as_json)
        return
    if workflows is None:
        is_fine = await replays.show_all(log_copy, when, as_json)
    else:
        is_fine = await replays.check(log_copy, workflows, when, as_json)
    if not is_fine:
        raise typer.Exit(1)


@commands.command()
@run_async
async def rerun(
    conversation: Annotated[
        list[str], typer.Option(metavar="AGENT/ID", help="Or AGENT alone, for all of its own. May be repeated.")
    ],
    app: Annotated[str, typer.Option("--app", help="With the prompt or model to try.")],
    file: File = None,
    limit: Annotated[int, typer.Option(min=1, help="The most turns to run, since each costs tokens.")] = 100,
    hooks: Annotated[bool, typer.Option("--hooks", help="Run the lifespan, before_turn and stop conditions.")] = False,
    as_json: AsJson = False,
    tenant: OfTenant = None,
) -> None:
    """Put recorded turns to a changed agent, with tools' results from the log. Exits with 1 if any differs."""
    from perdure.audit.conversations import Choice
    from perdure.cli import reruns
    from perdure.hosting.loading import load_app

    choices = [Choice.of(it, tenant) for it in conversation]
    if not await reruns.rerun(file, choices, load_app(app), limit=limit, hooks=hooks, as_json=as_json):
        raise typer.Exit(1)


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    html = "html"


class Section(StrEnum):
    actions = "actions"
    approvals = "approvals"
    denials = "denials"
    questions = "questions"
    signals = "signals"
    schedules = "schedules"
    doubts = "doubts"
    usage = "usage"


@commands.command()
@run_async
async def report(
    file: File = None,
    format: Annotated[Format | None, typer.Option(help="Default: by the name of --output, or a table.")] = None,
    section: Annotated[Section | None, typer.Option(help="Default: all; in CSV, actions.")] = None,
    since: Time = None,
    until: Time = None,
    output: Annotated[str, typer.Option("--output", "-o")] = "-",
    as_json: AsJson = False,
    tenant: OfTenant = None,
) -> None:
    """Actions, approvals, denials, doubts, usage and more. Exits with 1 if the log does not verify."""
    from perdure.audit import exports, formats
    from perdure.audit.facts import select
    from perdure.audit.report import make

    window = read_window(since, until)
    format = format or Format.__members__.get("json" if as_json else Path(output).suffix[1:].lower(), Format.table)
    async with opened(file) as source:
        made = await make(source if tenant is None else await select(source, None, None, None, tenant), *window)
    with exports.creating(output) as target:
        target.write(_render(made, format, section).encode())
    if made.findings.faults:
        print(formats.cell(formats.verdict(made)), file=sys.stderr)
        raise typer.Exit(1)


def _render(report: "Report", format: Format, section: Section | None) -> str:
    from perdure.audit import formats
    from perdure.audit.report import COLUMNS
    from perdure.terminal import json_text, table_text

    names = [section.value] if section else list(COLUMNS)
    if format == "csv":
        return formats.as_csv(report, names[0])
    if format == "html":
        return formats.as_html(report, names)
    if format == "json":
        return json_text({"verified": not report.findings.faults} | {it: report.sections[it] for it in names}) + "\n"
    parts = [formats.cell(formats.verdict(report))]
    for name in names:
        rows = [[" ".join(formats.cell(it).split()) for it in row.values()] for row in report.sections[name]]
        parts.append(f"{name.capitalize()}\n{table_text(report.columns[name], rows) if rows else 'none'}")
    return "\n\n".join(parts) + "\n"


commands.add_typer(maintenance.audit_commands)

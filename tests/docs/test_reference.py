"""The reference keeps in step with the code."""

import re

import typer.main

from perdure.cli.main import cli
from perdure_shared import limits
from perdure_shared.settings import Settings
from rig.processes import ROOT

PAGE = (ROOT / "docs" / "reference.md").read_text()


def value_of(cell):
    if number := re.match(r"([\d,]+) ?(KiB|MiB)?", cell):
        return int(number[1].replace(",", "")) * {"KiB": 1024, "MiB": limits.MIB}.get(number[2], 1)
    return {"none": None, "`false`": False}.get(cell, cell.strip("`"))


def test_every_setting_is_there_with_its_default():
    listed = {name.lower(): value_of(cell) for name, cell in re.findall(r"^\| `PERDURE_(\w+)` \| (.*?) \|", PAGE, re.M)}

    assert listed == {name: field.default for name, field in Settings.model_fields.items()}


def test_every_limit_is_there_with_its_value():
    listed = {name: value_of(cell) for cell, name in re.findall(r"\| ([^|]*) \| `([A-Z_]+)` \|$", PAGE, re.M)}

    assert listed == {name: value for name, value in vars(limits).items() if name.isupper() and name != "MIB"}


def test_every_command_is_there():
    table = PAGE.partition("## Settings")[0]
    commands = typer.main.get_command(cli).commands
    names = [*commands, *(name for group in commands.values() for name in getattr(group, "commands", ()))]

    assert [name for name in names if not re.search(rf"`(\w+ )?{name}\b", table)] == []

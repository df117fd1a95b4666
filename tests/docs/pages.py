"""The fenced examples of the README and the docs."""

import re
import sys
import types

from rig.processes import ROOT

PAGES = {it.stem: it for it in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md"))}


def fenced(page):
    """Each with its language. One without is a diagram."""
    return [it for it in re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S) if it[0]]


def examples(page, language="python"):
    """Unpack all of them, so that one that is added needs a test."""
    return [code for its_language, code in fenced(page) if its_language == language]


def run(*codes, **given):
    """As one module, which the examples of a page add up to."""
    module = sys.modules["example"] = types.ModuleType("example")
    vars(module).update(given)
    for code in codes:
        exec(code, vars(module))
    return module

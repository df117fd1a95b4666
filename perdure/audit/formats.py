"""A report as CSV or as one HTML page. Users' text stays text in both."""

import csv
import html
import io

from perdure.audit.report import Report
from perdure.terminal import harmless
from perdure_shared.values.json import Json, dumps

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { margin: 2rem; }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid #8885; padding: .35rem .6rem; text-align: left; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 5rem; unicode-bidi: isolate }
.fault { border-left: 4px solid #d33; padding-left: .75rem }
"""


def cell(value: Json) -> str:
    if value is None:
        return ""
    return harmless(value if isinstance(value, str) else dumps(value).decode())


def verdict(report: Report) -> str:
    findings, cut = report.findings, report.cut
    what = f"{'Part of the' if cut.filter else 'The'} log of {cut.namespace} at {cut.at:%Y-%m-%d %H:%M:%S %Z}"
    if findings.faults:
        return f"{what} DOES NOT VERIFY. Faults: {findings.fault_count:,}. The first: {findings.faults[0]}"
    return "; ".join([f"{what} verifies: {findings.commits:,} commits", *findings.notes]) + "."


def as_csv(report: Report, section: str) -> str:
    """With a byte order mark, by which Excel knows UTF-8. All is quoted, since some locales split on semicolons."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(report.columns[section])
    for row in report.sections[section]:
        cells = map(cell, row.values())
        writer.writerow(f"'{it}" if it.lstrip().startswith(_FORMULA_STARTS) else it for it in cells)
    return f"\ufeff{text.getvalue()}"


def as_html(report: Report, sections: list[str]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>Perdure audit report</title><style>{_STYLE}</style><h1>Audit report</h1>",
        f'<p class="{"fault" if report.findings.faults else ""}">{html.escape(cell(verdict(report)))}</p>',
    ]
    for name in sections:
        head = "".join(f"<th>{column.replace('_', ' ')}</th>" for column in report.columns[name])
        rows = ["".join(f"<td>{html.escape(cell(it))}</td>" for it in row.values()) for row in report.sections[name]]
        table = "<div><table>" + "\n".join(f"<tr>{row}</tr>" for row in (head, *rows)) + "</table></div>"
        parts.append(f"<h2>{name.capitalize()}</h2>{table if rows else '<p>None.</p>'}")
    return "\n".join([*parts, "</html>\n"])

"""What runs report to a conversation, put back in order. The relay delivers it in any order, and perhaps twice."""

from dataclasses import dataclass, field

from perdure_shared.events.conversations import Report, ReportReceived
from perdure_shared.store.forgetting import Table
from perdure_shared.values.json import Json
from perdure_shared.wire import commands


@dataclass
class _Line:
    generation: int
    next: int = 1
    early: dict[int, Report] = field(default_factory=dict)


class Reports:
    def __init__(self) -> None:
        self.state: dict[str, Json] = {}  # replaced, never changed, so a hook can be shown it as it was
        self.lines: Table[tuple[str, str], _Line] = Table()

    @property
    def held_up(self) -> int:
        """How many wait for an earlier one."""
        return sum(len(line.early) for line in self.lines.values())

    def is_news(self, report: commands.Report) -> bool:
        line = self.lines.get((report.workflow, report.run_id))
        if line is None or report.generation == 0 or report.generation > line.generation:
            return True
        return report.generation == line.generation and report.number >= line.next and report.number not in line.early

    def receive(self, report: Report) -> list[tuple[ReportReceived, dict[str, Json]]]:
        """The reports that are now in order, each with the state that it leaves."""
        if report.generation == 0:
            return [(report, self.state)] if isinstance(report, ReportReceived) else []
        line = self.lines.get((report.workflow, report.run_id))
        if line is None or report.generation > line.generation:
            line = self.lines[report.workflow, report.run_id] = _Line(report.generation)
        line.early[report.number] = report
        released = []
        while (due := line.early.pop(line.next, None)) is not None:
            line.next += 1
            if not isinstance(due, ReportReceived):
                continue
            if due.kind == "state":
                self.state = (self.state if due.mode == "merge" else {}) | (due.data or {})
            released.append((due, self.state))
        return released

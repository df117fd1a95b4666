"""What is wrong with the answers in a turn's last reply. An effect finds that out, and the planner reads it here."""

from typing import NamedTuple

from perdure_agent.conversation.turn import Submission
from perdure_agent.models import output
from perdure_agent.models.blocks import Block, final_text
from perdure_agent.models.schemas import Schemas
from perdure_agent.models.tool_schemas import Schema
from perdure_shared.errors import Refusal
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json


class Reading(NamedTuple):
    answer: Json
    problem: str | None


class Checked(NamedTuple):
    step: int
    in_text: Reading | None  # None if the turn goes on from this reply
    problems: dict[str, str | None]  # of each call of the output tool, by its id


def goes_on(stop_reason: str, *, has_calls: bool) -> bool:
    return stop_reason == "pause_turn" or (stop_reason == "tool_use" and has_calls)


class Answers:
    """Only in memory: a successor checks again."""

    def __init__(self) -> None:
        self._checked: dict[str, Checked] = {}

    def of(self, submission: Submission) -> Checked | None:
        checked = self._checked.get(submission.id)
        return checked if checked is not None and checked.step == len(submission.begun_turn.steps) else None

    def forget(self, submission_id: str) -> None:
        self._checked.pop(submission_id, None)

    async def check(
        self, schemas: Schemas, submission: Submission, step: int, content: list[Block], stop_reason: str
    ) -> None:
        if (schema := submission.schema) is None:
            return
        calls = [block for block in content if block["type"] == "tool_use"]
        problems = {
            call["id"]: await schemas.problems(output.from_tool_input(call["input"], schema), schema)
            for call in calls
            if call["name"] == OUTPUT_TOOL
        }
        is_last = not goes_on(stop_reason, has_calls=bool(calls))
        in_text = await _read(schemas, final_text(content), schema) if is_last else None
        self._checked[submission.id] = Checked(step, in_text, problems)


async def _read(schemas: Schemas, text: str, schema: Schema) -> Reading:
    try:
        answer = output.from_text(text)
    except Refusal as refusal:
        return Reading(None, refusal.message)
    return Reading(answer, await schemas.problems(answer, schema))

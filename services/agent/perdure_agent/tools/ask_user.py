"""A tool with which the model asks the person that it works for."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from perdure_shared import limits
from perdure_shared.usercode.options import expect_text
from perdure_shared.usercode.tool import Tool
from perdure_shared.values.codec import Codec, codec
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json, dumps

_DESCRIPTION = "Ask the user for something that only they can tell you, and wait for the answer."


class Asking(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: Annotated[str, Field(pattern=r"\S", max_length=limits.QUESTION_CHARACTERS)]


class AskUser(Tool):
    """Lets the model ask a question in mid-turn. The turn waits, at no cost, until `client.answer` is given one.

    The answer is text, or of type `output`. After `timeout` the model is told that none came, and goes on.
    """

    def __init__(
        self,
        output: Any = str,
        *,
        timeout: Duration | None = None,
        name: str = "ask_user",
        description: str = _DESCRIPTION,
    ) -> None:
        expect_text(name, "AskUser: name")
        expect_text(description, "AskUser: description")
        self.output: Codec[Any] = codec(output or str)
        self.answer_schema = self.output.schema()
        self.patience = None if timeout is None else seconds(timeout, "AskUser: timeout")
        if output not in (None, str):
            description += f" They answer in a form with this JSON Schema: {dumps(self.answer_schema).decode()}"
        schema = {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}
        super().__init__(name, description, schema | {"additionalProperties": False}, 0)


def question_in(input: dict[str, Json]) -> str:
    asking: Asking = codec(Asking).decode(input, "input")
    return asking.question

"""Another agent, as a tool."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from perdure_shared.usercode.tool import Tool
from perdure_shared.values.codec import codec
from perdure_shared.values.json import Json


@dataclass(eq=False)
class AgentTool(Tool):
    """Another agent, asked in a conversation of its own. The turn holds no slot while it waits."""

    agent: str
    output_schema: dict[str, Json] | None

    @classmethod
    def of(cls, agent: str, name: str, description: str, output: Any) -> "AgentTool":
        schema = codec(Delegation).schema()
        return cls(name, description, schema, 0, agent, None if output in (None, str) else codec(output).schema())

    def submit_body(self, input: dict[str, Json]) -> dict[str, Json]:
        prompt = codec(Delegation).decode(input, "input").prompt
        return {"prompt": prompt} | ({"output_schema": self.output_schema} if self.output_schema else {})


class Delegation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str = Field(description="The whole task. The other agent sees nothing of this conversation.")

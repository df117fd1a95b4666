"""A tool that the model's provider runs itself."""

from collections.abc import Mapping

from perdure_shared.errors import Refusal
from perdure_shared.usercode.options import expect, expect_text
from perdure_shared.usercode.tool import Tool
from perdure_shared.values.json import Json, to_json


class ServerTool(Tool):
    """One of the provider's own tools, such as web search. Give its definition, with at least `type` and `name`.

    The provider runs it within a reply, so no hook sees its calls. Streams and the history show them.
    """

    def __init__(self, definition: Mapping[str, Json]) -> None:
        expect(definition, Mapping, "ServerTool", "the provider's definition of the tool, as a mapping")
        for field in ("type", "name"):
            expect_text(definition.get(field), f"ServerTool: {field}")
        if "input_schema" in definition:
            raise Refusal("invalid", "ServerTool: a tool with an input_schema is your own; make it a function")
        self._definition: dict[str, Json] = to_json(dict(definition), "ServerTool")
        super().__init__(definition["name"], "", {}, 0)

    @property
    def definition(self) -> dict[str, Json]:
        return self._definition

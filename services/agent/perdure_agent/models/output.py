"""Typed output: how a sender's JSON Schema is offered to the model, and where the answer is. schemas.py checks both."""

from pydantic_core import from_json

from perdure_agent.models.tool_schemas import Schema, in_current_dialect, own_parts
from perdure_shared.usercode.tool import OUTPUT_TOOL, as_object
from perdure_shared.values.json import Json, dumps, parse

_WRAPPED = "The answer, under `value`."


def from_text(text: str) -> Json:
    return parse(_unfenced(text).encode(), "the answer")


def _unfenced(text: str) -> str:
    """From the first line that opens a fence to the last that closes one."""
    if text.lstrip().startswith(("{", "[", '"')):
        return text
    lines = text.split("\n")
    first = next((place for place, line in enumerate(lines) if line.rstrip().endswith(("```", "```json"))), len(lines))
    closing = [place for place in range(first + 1, len(lines)) if lines[place].lstrip().startswith("```")]
    return "\n".join(lines[first + 1 : closing[-1]]) if closing else text


def output_tool(schema: Schema) -> dict[str, Json]:
    """A tool's input must be a plain object, so any other answer goes under `value`."""
    description = "Give your final answer. Call this once, when you are done, instead of answering in text."
    if (root := as_object(schema)) is not None:
        return {"name": OUTPUT_TOOL, "description": description, "input_schema": in_current_dialect(root)}
    moved = from_json(dumps(in_current_dialect(schema)))
    definitions = {"$defs": moved.pop("$defs")} if "$defs" in moved and "$id" not in moved else {}
    for part in own_parts({"not": moved, **definitions}):
        reference = part.get("$ref", "")
        if (reference == "#" or reference.startswith("#/")) and not reference.startswith("#/$defs/"):
            part["$ref"] = f"#/properties/value{reference[1:]}"
    wrapper = {"type": "object", "description": _WRAPPED, "properties": {"value": moved}, "required": ["value"]}
    return {"name": OUTPUT_TOOL, "description": description, "input_schema": wrapper | definitions}


def from_tool_input(input: dict[str, Json], schema: Schema) -> Json:
    return input if as_object(schema) is not None else input.get("value", input)


def as_tool_input(answer: Json, tool: dict[str, Json]) -> Json:
    return {"value": answer} if tool["input_schema"].get("description") == _WRAPPED else answer

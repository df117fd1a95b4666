"""An MCP tool's schema, which may be in any dialect or in none. One odd tool must not spoil every request."""

from contextlib import suppress
from typing import NamedTuple

from perdure_agent.models.schema_helper import Finding, examine, is_of_the_current_dialect
from perdure_agent.models.tool_schemas import Schema, in_current_dialect, with_its_fields
from perdure_shared.values.json import dumps

_UNDECLARED = ("http://json-schema.org/draft-07/schema#", "http://json-schema.org/draft-04/schema#")


class ToolSchemas(NamedTuple):
    told: Schema  # to the model
    checked: Schema  # before a call. It is empty if only the server can judge the input


def read(given: Schema) -> ToolSchemas:
    for schema in (given, *(given | {"$schema": dialect} for dialect in _UNDECLARED)):
        with suppress(AttributeError, KeyError, TypeError, RecursionError):  # it is malformed in that dialect
            if is_of_the_current_dialect(told := with_its_fields(in_current_dialect(schema))):
                return ToolSchemas(told, schema if examine(dumps(schema), b"") == Finding() else {})
    return ToolSchemas({"type": "object", "description": f"Its JSON Schema is: {dumps(given).decode()}"}, {})

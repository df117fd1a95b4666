"""An app's wire contract as AsyncAPI 3, read off the verbs and queries that its services really have."""

import copy
import typing
from typing import Any

from pydantic import BaseModel

from perdure.app import App
from perdure.hosting.serving import build_service
from perdure.local.deployment import SERVICES
from perdure.simulation.ports import idle_world
from perdure.simulation.scripted import ScriptedModel
from perdure_shared.domain.kinds import APP_KINDS
from perdure_shared.engine.query_server import Query
from perdure_shared.errors import Refusal, RefusalCode
from perdure_shared.settings import Settings
from perdure_shared.values.json import Json, Packed
from perdure_shared.wire.commands import Body
from perdure_workflow.workflow import Workflow

Schema = dict[str, Json]

_ERROR = {
    "type": "object",
    "required": ["code", "message"],
    "properties": {"code": {"enum": list(typing.get_args(RefusalCode))}, "message": {"type": "string"}},
}
_REFUSAL = {"type": "object", "required": ["ok", "error"], "properties": {"ok": {"const": False}, "error": _ERROR}}
_ACCEPTED = {"type": "object", "required": ["ok"], "properties": {"ok": {"const": True}}}
_SENDER = {"sender": {"description": "The NATS user's name."}}


def describe(app: App, settings: Settings, title: str) -> dict[str, Json]:
    document = _Document(settings.namespace)
    world = idle_world(settings)
    offline = copy.copy(app)
    offline.agents = {name: copy.copy(agent) for name, agent in app.agents.items()}
    for agent in offline.agents.values():
        agent.model, agent.fallback = ScriptedModel([]), None  # so that no key is needed
    for service in (build_service(name, offline, world, simulated=True) for name in SERVICES):
        for (kind, name), verbs in service.verbs.items():
            for word, verb in verbs.items():
                if not verb.internal:
                    body = document.body(verb.body)
                    if word == "start":
                        document.type_input(body, app.workflows[name])
                    document.add("cmd", f"{kind}.{name}.{word}", body, _ACCEPTED)
        for queries in service.queries:
            token, name, _ = queries.subject.split(".")[3:]
            kinds = APP_KINDS if token == "*" else (token,)
            for word, query in queries.verbs.items():
                for each in kinds:
                    document.add("query", f"{each}.{name}.{word}", document.body(query.body), document.answer(query))
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": "1", "description": "Commands and queries, as the services receive them."},
        "defaultContentType": "application/json",
        "servers": {"nats": {"host": settings.printable_url.split(",")[0].rpartition("/")[2], "protocol": "nats"}},
        "channels": document.channels,
        "operations": document.operations,
        "components": {"schemas": document.schemas},
    }


class _Document:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.schemas: dict[str, Schema] = {"Refusal": _REFUSAL}
        self.operations: dict[str, Json] = {}
        self.channels: dict[str, Json] = {}

    def add(self, group: str, target: str, body: Schema, answer: Schema) -> None:
        id = f"{group}.{target}"
        replies = {"payload": {"oneOf": [answer, {"$ref": "#/components/schemas/Refusal"}]}}
        address = f"{self._namespace}.{group}.{{sender}}.{target}"
        self.channels[id] = {"address": address, "parameters": _SENDER, "messages": {"body": {"payload": body}}}
        reply: Schema = {
            "address": None,
            "description": f"The request's inbox, under {self._namespace}.reply.<sender>.",
        }
        if group == "cmd":
            request_id = {"request_id": {"location": "$message.payload#/request_id"}}
            reply = {
                "address": f"{self._namespace}.reply.{{sender}}.{{request_id}}",
                "parameters": _SENDER | request_id,
            }
        self.channels[f"{id}.reply"] = reply | {"messages": {"body": replies}}
        self.operations[id] = {
            "action": "receive",
            "channel": {"$ref": f"#/channels/{id}"},
            "reply": {"channel": {"$ref": f"#/channels/{id}.reply"}},
        }

    def body(self, shape: type[Body]) -> Schema:
        schema = shape.model_json_schema()
        schema["properties"] = {k: v for k, v in schema["properties"].items() if k not in shape.SERVICE_FIELDS}
        return self._hoisted(schema, "perdure")

    def type_input(self, body: Schema, workflow: Workflow[Any]) -> None:
        try:
            body["properties"]["input"] = self._hoisted(workflow.input.schema(), workflow.name)
            workflow.accept(Packed(None), trusted=True)
        except Refusal:
            body["required"] = ["input"]
        body["description"] = workflow.__doc__ or f"Starts a run of {workflow.name}."

    def answer(self, query: Query) -> Schema:
        view = typing.get_type_hints(getattr(query.answer, "func", query.answer)).get("return")
        if not (isinstance(view, type) and issubclass(view, BaseModel)):
            return _ACCEPTED
        return {"allOf": [_ACCEPTED, self._hoisted(view.model_json_schema(mode="serialization"), "perdure.view")]}

    def _hoisted(self, schema: Schema, owner: str) -> Schema:
        """With the definitions that it uses moved to the components, under their owner's name."""
        definitions = schema.get("$defs", {})

        def moved(part: Json) -> Json:
            if not isinstance(part, dict):
                return [moved(it) for it in part] if isinstance(part, list) else part
            if isinstance(part.get("$ref"), str) and (local := part["$ref"].removeprefix("#/$defs/")) in definitions:
                if (name := f"{owner}.{local}") not in self.schemas:
                    self.schemas[name] = {}  # it may refer to itself
                    self.schemas[name] = moved(definitions[local])
                part = part | {"$ref": f"#/components/schemas/{name}"}
            if "oneOf" in part and isinstance(mapping := part.get("discriminator"), dict):
                part = part | {"discriminator": mapping["propertyName"]}
            return {key: moved(value) for key, value in part.items() if key != "$defs"}

        return dict(moved(schema))

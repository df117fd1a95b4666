"""What the rest of Perdure may ask about a model, so that only this folder knows one provider from another."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from perdure_agent.models import claude_request, openai_request
from perdure_agent.models.claude import Claude
from perdure_agent.models.clients import SharedClients
from perdure_agent.models.model import Model, ModelRequest, as_sent
from perdure_agent.models.openai_compatible import OpenAICompatible
from perdure_agent.models.tool_schemas import Schema, in_current_dialect
from perdure_shared.values.json import Json

Options = dict[str, Json]

_OPENAI = "openai"
_NOT_FOR_A_SUMMARY = {
    *("tools", "tool_choice", "parallel_tool_calls", "mcp_servers", "web_search_options", "container"),
    *("stop", "stop_sequences"),
    *("output_format", "response_format"),
}


def connect(model: Model | str, clients: SharedClients, beside: Model | None = None) -> Model:
    """A name means that Claude model, through the client of the model `beside` it if that is one too."""
    if isinstance(model, str):
        if isinstance(beside, Claude):
            return beside.renamed(model)
        model = beside if beside is not None and beside.name == model else Claude(model)
    if isinstance(model, Claude):
        model.use(clients)
    elif isinstance(model, OpenAICompatible):
        model._use(clients)
    return model


def needs_network(model: Model) -> bool:
    return isinstance(model, Claude | OpenAICompatible)


def provider_name(model: Model) -> str:
    """As OpenTelemetry has them."""
    return "anthropic" if isinstance(model, Claude) else api_of(model) or type(model).__name__


def api_of(model: Model) -> str | None:
    """Options, thinking and server tools mean nothing in another API. None is that of Claude and of users' models."""
    return _OPENAI if isinstance(model, OpenAICompatible) else None


def takes_server_tools(model: Model) -> bool:
    return api_of(model) is None


def own_options(model: Model) -> Options:
    return model._options if isinstance(model, OpenAICompatible) else {}


def summary_options(options: Options) -> Options:
    """All but those that would keep a summary from being plain, whole text."""
    kept = {name: value for name, value in options.items() if name not in _NOT_FOR_A_SUMMARY}
    if isinstance(config := kept.pop("output_config", None), dict) and config.keys() - {"format"}:
        kept["output_config"] = {name: value for name, value in config.items() if name != "format"}
    return kept


def has_native_output(model: Model, schema: Schema, has_tools: bool) -> bool:
    """Most servers with OpenAI's API hold the whole reply to the schema, so that the model could call no tool."""
    return not (has_tools and api_of(model) == _OPENAI) and model.can_enforce(in_current_dialect(schema))


def forms_of(request: ModelRequest, api: str | None) -> Iterator[dict[str, Json]]:
    """Each body that a model with this API may have made of it."""
    if api == _OPENAI:
        yield openai_request.body(request)
        return
    yield as_sent(None, request)
    with suppress(Exception):  # the SDK cannot express its schema, so another kind of model was asked
        for renames, cache in product((True, False), repeat=2):
            yield claude_request.body(request, cache=cache, renames=renames)

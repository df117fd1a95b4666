"""The agent's spans, by OpenTelemetry's conventions for generative AI. Content is left out unless it is asked for."""

from contextlib import AbstractContextManager

from perdure_agent.conversation.turn import Submission, ToolUse
from perdure_agent.models.blocks import Block, as_words, parts_of
from perdure_agent.models.model import Model, ModelReply, ModelRequest
from perdure_agent.models.providers import provider_name
from perdure_shared.domain.address import Address
from perdure_shared.telemetry import tracing
from perdure_shared.values.json import Json


def turn(conversation: Address, submission: Submission) -> tracing.Span:
    about = {"gen_ai.agent.name": conversation.name, "gen_ai.conversation.id": conversation.id}
    about |= {"gen_ai.operation.name": "invoke_agent", "perdure.submission.id": submission.id}
    return tracing.begin(f"invoke_agent {conversation.name}", submission.trace, about)


def tool(call: ToolUse, parent: str | None = None) -> tracing.Span:
    about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
    return tracing.begin(f"execute_tool {call.name}", parent, about)


def describe_call(span: tracing.Span, input: Json, output: Json, error_code: str | None) -> None:
    span.content("gen_ai.tool.call.arguments", input)
    span.content("gen_ai.tool.call.result", output)
    if error_code is not None:
        span.fail(error_code)


def chat(model: Model, request: ModelRequest) -> AbstractContextManager[tracing.Span]:
    about = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider_name(model),
        "gen_ai.request.model": request.model,
        "gen_ai.request.max_tokens": request.max_tokens,
    }
    return tracing.span(f"chat {request.model}", None, about, "CLIENT")


def describe_reply(span: tracing.Span, request: ModelRequest, reply: ModelReply) -> None:
    usage = reply.usage
    span.set(
        {
            "gen_ai.response.finish_reasons": [reply.stop_reason],
            "gen_ai.usage.input_tokens": usage.total_tokens - usage.output_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        }
    )
    if span.wants_content:
        sent = [{"role": it["role"], "parts": list(map(_part, it["content"]))} for it in request.messages]
        answer = {"role": "assistant", "parts": list(map(_part, reply.content)), "finish_reason": reply.stop_reason}
        span.content("gen_ai.system_instructions", [{"type": "text", "content": request.system}])
        span.content("gen_ai.input.messages", sent)
        span.content("gen_ai.output.messages", [answer])


def _part(block: Block) -> Block:
    match block["type"]:
        case "text":
            return {"type": "text", "content": block["text"]}
        case "tool_use":
            return {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block["input"]}
        case "tool_result":
            response = "\n".join(map(as_words, parts_of(block)))
            return {"type": "tool_call_response", "id": block["tool_use_id"], "response": response}
    return {"type": block["type"]}

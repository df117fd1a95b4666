"""Traces and structured logs, from real processes."""

import asyncio
import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rig.messages_api import use
from rig.processes import perdure
from rig.waiting import until


@pytest.mark.parametrize("content", [False, True])
async def test_one_trace_runs_from_the_client_through_every_service_and_back(cluster, api, content):
    spans = {}

    async def collect(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        body = await reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            spans.update({span.span_id: span for scope in resource.scope_spans for span in scope.spans})
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        writer.close()

    def lineage(name):
        span, names = next(it for it in spans.values() if it.name == name), []
        while span is not None:
            names.append(span.name)
            span = spans.get(span.parent_span_id)
        return names[::-1]

    api.script([use("look", word="PRIVATE word"), use("pay")], "PRIVATE answer")
    async with await asyncio.start_server(collect, "127.0.0.1", 0) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.sockets[0].getsockname()[1]}"}
        env |= {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": str(content), "PERDURE_MODEL": "claude-x"}
        await cluster.serve("traced", **env, PERDURE_LOG_FORMAT="json")
        await perdure(
            "start", "flow", '"PRIVATE question"', "--id", "r 1", "--wait", env=env | {"PERDURE_NATS_URL": cluster.url}
        )
        services = [cluster.alive(name)[0] for name in ("agent", "workflow", "notifier")]
        await asyncio.gather(*(child.stop(grace=30) for child in services))
        await until(lambda: any(it.name == "step save" for it in spans.values()))

    there = [
        "send start flow",
        "process start flow",
        "invoke_workflow flow",
        "send submit bot",
        "process submit bot",
        "invoke_agent bot",
    ]
    for name in ("chat claude-x", "execute_tool look", "execute_tool pay"):
        assert lineage(name) == [*there, name]
    assert lineage("step save") == [
        *there,
        "send resolve flow",
        "process resolve flow",
        "invoke_workflow flow",
        "step save",
    ]
    counted = [span.name for span in spans.values() if any("usage.input_tokens" in it.key for it in span.attributes)]
    assert counted == ["chat claude-x"] * len(api.requests)
    chat = {it.key: it.value for span in spans.values() if span.name == "chat claude-x" for it in span.attributes}
    assert (chat["gen_ai.provider.name"].string_value, chat["gen_ai.usage.input_tokens"].int_value) == ("anthropic", 10)
    assert [f"PRIVATE {it}" in str(spans) for it in ("question", "word", "result", "answer", "cause")] == [
        content
    ] * 4 + [False]
    lines = [json.loads(line) for child in services for line in child.lines]
    assert next(it for it in lines if it["message"] == "looking").keys() >= {
        "agent",
        "conversation",
        "submission",
        "trace",
    }
    assert next(it for it in lines if it["message"] == "errored: ValueError")["run"] == "r 1"

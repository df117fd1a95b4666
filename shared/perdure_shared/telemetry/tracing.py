"""OpenTelemetry spans, if the process has a tracer provider. Otherwise this costs nothing, and imports nothing.

A commit records the span that made it, so a trace goes on through the notifier, across waits and crashes.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from perdure_shared.values.json import Json, dumps

HEADER = "traceparent"

_PARENT = re.compile(r"00-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")
_CONTENT_CHARACTERS = 100_000


class Span:
    def __init__(self, real: Any = None) -> None:
        self._real = real

    def set(self, attributes: Mapping[str, Json]) -> None:
        if self._real is not None:
            self._real.set_attributes(attributes)

    def fail(self, type: str) -> None:
        """Only the type: a message may hold users' text."""
        if self._real is not None:
            self._real.set_attribute("error.type", type)
            self._real.set_status(_api().StatusCode.ERROR)

    @property
    def traceparent(self) -> str | None:
        return None if self._real is None else _traceparent(self._real)

    def current(self) -> AbstractContextManager[object]:
        """Makes it the parent of what begins meanwhile, and leaves it open."""
        if self._real is None:
            return _NOTHING
        within: AbstractContextManager[object] = _api().use_span(self._real, False, False, False)
        return within

    def end(self) -> None:
        if self._real is not None:
            self._real.end()

    @property
    def wants_content(self) -> bool:
        asked = self._real is not None and os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
        return bool(asked) and str(asked).lower() in ("true", "span_only", "span_and_event")

    def content(self, name: str, value: Json) -> None:
        if self.wants_content:
            self.set({name: dumps(value).decode()[:_CONTENT_CHARACTERS]})


_NOTHING = nullcontext(Span())


def _api() -> Any:
    if (api := sys.modules.get("opentelemetry.trace")) is None or "opentelemetry.sdk.trace" not in sys.modules:
        return None
    return None if isinstance(api.get_tracer_provider(), api.ProxyTracerProvider | api.NoOpTracerProvider) else api


def span(
    name: str, parent: str | None = None, attributes: Mapping[str, Json] | None = None, kind: str = "INTERNAL"
) -> AbstractContextManager[Span]:
    return _NOTHING if _api() is None else _ending(begin(name, parent, attributes, kind))


def begin(
    name: str, parent: str | None = None, attributes: Mapping[str, Json] | None = None, kind: str = "INTERNAL"
) -> Span:
    """For a span that covers several tasks. Its caller must end it."""
    if (api := _api()) is None:
        return Span()
    context = None
    if found := _PARENT.fullmatch(parent or ""):
        trace_id, span_id, flags = (int(part, 16) for part in found.groups())
        context = api.set_span_in_context(
            api.NonRecordingSpan(api.SpanContext(trace_id, span_id, True, api.TraceFlags(flags)))
        )
    return Span(api.get_tracer("perdure").start_span(name, context, api.SpanKind[kind], attributes))


@contextmanager
def _ending(span: Span) -> Iterator[Span]:
    try:
        with span.current():
            yield span
    except Exception as error:
        span.fail(getattr(error, "code", None) or type(error).__name__)
        raise
    finally:
        span.end()


def current() -> str | None:
    return None if (api := _api()) is None else _traceparent(api.get_current_span())


def _traceparent(real: Any) -> str | None:
    if not (it := real.get_span_context()).is_valid:
        return None
    return f"00-{it.trace_id:032x}-{it.span_id:016x}-{it.trace_flags:02x}"


def headers() -> dict[str, str]:
    return {} if (parent := current()) is None else {HEADER: parent}


def same_trace(one: str, other: str) -> bool:
    return one[:35] == other[:35]

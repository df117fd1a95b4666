"""A process's own log and traces. Nothing leaves it unless an OTLP endpoint is set."""

import logging
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from perdure.terminal import harmless
from perdure_shared.domain.address import Address
from perdure_shared.events import runs
from perdure_shared.events.event import Event
from perdure_shared.settings import Settings
from perdure_shared.telemetry import tracing
from perdure_shared.telemetry.monitor import log_failure, log_fields
from perdure_shared.values.json import dumps

logger = logging.getLogger("perdure")

_LEVELS = dict.fromkeys(("errored", "stalled", "taken_over", "action_in_doubt", "denied"), logging.WARNING)
_LEVELS |= dict.fromkeys(("started", "submitted", "completed", "cancelled", "aborted", "settled"), logging.DEBUG)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._service = service
        self._as_json = as_json

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={dumps(value).decode()}" for name, value in _fields(record).items())
        return super().formatMessage(record) + fields

    def format(self, record: logging.LogRecord) -> str:
        if not self._as_json:
            return harmless(super().format(record))
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "service": self._service,
        }
        line |= {"message": harmless(record.getMessage()), **_fields(record)}
        exception = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        if exception:
            line["exception"] = harmless(textwrap.dedent(exception))
        return dumps(line).decode()


def _fields(record: logging.LogRecord) -> dict[str, str]:
    trace = tracing.current()
    return {**log_fields.get(), **getattr(record, "about", {}), **({"trace": trace[3:35]} if trace else {})}


def set_up_logging(service: str, settings: Settings) -> None:
    """For the app's own loggers too, unless it has set up a handler itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, settings.log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logger.setLevel(settings.log_level.upper())


def log_commit(address: Address, events: Sequence[Event]) -> None:
    for event in events:
        if (level := _LEVELS.get(event.TOPIC)) is not None and logger.isEnabledFor(level):
            about = address.fields
            error = getattr(event, "error", None)
            if (submission := getattr(event, "submission_id", None)) is not None:
                about["submission"] = submission
            cause = f": {error.type or error.code}" if error else ""
            if isinstance(event, runs.Errored | runs.Stalled) and error and error.traceback and not error.step:
                log_failure(f"workflow {address.name!r}", error)  # a step's own was logged as it failed
            logger.log(level, "%s%s", event.TOPIC.replace("_", " "), cause, extra={"about": about})


@contextmanager
def exporting_traces(service: str) -> Iterator[None]:
    if not (os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        yield
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        logger.warning("an OTLP endpoint is set, but no traces are sent: install Perdure with its otel extra")
        yield
        return
    provider = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", service)}))
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):  # otherwise the app has set up its own
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()

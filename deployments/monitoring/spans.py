"""Turns the times of a finished request into OpenTelemetry spans, which a thread sends."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.metadata import version

from opentelemetry import propagate
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from deployments.contract.errors import HTTP_STATUS
from deployments.monitoring.trace import Trace

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 3
_NANOSECONDS = 10**9


class _Watched(SpanExporter):
    """Says in our log when the collector starts to fail. OpenTelemetry's own lines go only to Ray's."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter, self._last = exporter, SpanExportResult.SUCCESS

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        before, self._last = self._last, self._exporter.export(spans)
        if before != self._last == SpanExportResult.FAILURE:
            logger.warning("The trace collector takes no spans. Check it, and OTEL_EXPORTER_OTLP_ENDPOINT.")
        return self._last

    def shutdown(self) -> None:
        self._exporter.shutdown()


class Spans:
    def __init__(self, over_grpc: bool) -> None:
        exporter = import_module(
            f"opentelemetry.exporter.otlp.proto.{'grpc' if over_grpc else 'http'}.trace_exporter"
        )
        resource = Resource.create({SERVICE_NAME: "tagserve"}).merge(OTELResourceDetector().detect())
        # Not the global provider, which Ray and users' modules may set.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Watched(exporter.OTLPSpanExporter())))
        self._tracer = self._provider.get_tracer("tagserve", version("tagserve"))

    def record(self, trace: Trace, seconds: float) -> None:
        end = time.time_ns()
        start, result = end - round(seconds * _NANOSECONDS), trace.result
        carrier = {
            (name.decode("latin-1") if isinstance(name, bytes) else name): value.decode("latin-1")
            for name, value in (trace.headers or {}).items()
        }
        name = f"predict {trace.tag}" if trace.tag else "predict"
        span = self._tracer.start_span(name, propagate.extract(carrier), SpanKind.SERVER, start_time=start)
        if not span.is_recording():
            return
        facts = {
            "model": trace.tag,
            "version": trace.version,
            "protocol": trace.protocol,
            "request_id": trace.id,
            "outcome": trace.outcome,
            "images": result.rows if result else None,
            "batch_size": result.batch_rows if result else None,
        }
        span.set_attributes({f"tagserve.{key}": each for key, each in facts.items() if each is not None})
        if HTTP_STATUS.get(trace.outcome, 0) >= 500:
            span.set_status(StatusCode.ERROR, trace.outcome)
        if result:
            steps = [(f"step {at}: {step}", took) for at, (step, took) in enumerate(result.steps, 1)]
            *_, (engine, began) = self._lay_out(span, start, end, result.seconds.items())
            self._lay_out(engine, began, end, steps)
        span.end(end)

    def flush(self) -> None:
        """Sends what waits, but lets no dead collector hold up a stop."""
        (sender := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        sender.join(_FLUSH_SECONDS)

    def _lay_out(
        self, parent: Span, start: int, limit: int, stages: Iterable[tuple[str, float]]
    ) -> list[tuple[Span, int]]:
        """Lays spans end to end, since only their lengths are known. Returns each with its start."""
        spans, context = [], set_span_in_context(parent)
        for name, seconds in stages:
            spans.append((span := self._tracer.start_span(name, context, start_time=start), start))
            span.end(start := min(limit, start + round(seconds * _NANOSECONDS)))
        return spans

"""OpenTelemetry spans, made when a request ends and sent in batches from another thread."""

import os
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_CONVENTIONAL_NAMES = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}
_EXPORT_SECONDS = 2  # So that a collector which is down does not hold up the server's exit.


class Traces:
    def __init__(self, endpoint: str) -> None:
        name = {} if "OTEL_SERVICE_NAME" in os.environ else {"service.name": "stoker"}
        self._provider = TracerProvider(resource=Resource.create(name))
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("stoker")

    def add(
        self, parent: str | None, phases: dict[str, tuple[float, float]], fields: dict[str, Any]
    ) -> None:
        offset = time.time() - time.perf_counter()
        spans = {name: [int((t + offset) * 1e9) for t in times] for name, times in phases.items()}
        root = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract({"traceparent": parent} if parent else {}),
            trace.SpanKind.SERVER,
            {_CONVENTIONAL_NAMES.get(name, f"stoker.{name}"): v for name, v in fields.items()},
            start_time=min(start for start, _ in spans.values()),
        )
        if fields["outcome"] == "error":
            root.set_status(trace.StatusCode.ERROR)
        for name, (start, end) in spans.items():
            if end > start:
                context = trace.set_span_in_context(root)
                self._tracer.start_span(name, context, start_time=start).end(end)
        root.end(max(end for _, end in spans.values()))

    def close(self) -> None:
        self._provider.shutdown()

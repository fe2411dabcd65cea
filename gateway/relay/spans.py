"""A server span for each request, and under it a client span for each call to the engines.

Spans hold names and numbers. They never hold a prompt, a reply or a key.
"""

import re
import threading
from collections.abc import Callable, Mapping

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from prefixgate.config.settings import TracingSettings
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.routes import Kind

_PATH = "/v1/traces"
_THEIR_CONTEXT = re.compile(rb"^trace(?:parent|state):.*\n", re.IGNORECASE | re.MULTILINE)
_OPERATIONS = {
    Kind.CHAT: "chat",
    Kind.MESSAGES: "chat",
    Kind.RESPONSES: "chat",
    Kind.COMPLETION: "text_completion",
    Kind.EMBEDDING: "embeddings",
}
_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, settings: TracingSettings) -> None:
        self.flushed = threading.Event()
        endpoint = settings.endpoint and settings.endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        name = Resource({"service.name": "prefixgate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(
            sampler=None if settings.sample is None else ParentBasedTraceIdRatio(settings.sample),
            resource=Resource.create(name.attributes),
            shutdown_on_exit=False,
        )
        # Its queue is bounded, and a thread empties it.
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=endpoint)))
        self._tracer = self._provider.get_tracer("prefixgate")
        self._users = 1  # The open requests, and the gateway until it retires us.

    def begin(self, request: Request, headers: Mapping[str, str]) -> "Trace":
        attributes = {
            "http.request.method": "POST",
            "http.route": request.path,
            "prefixgate.request_id": request.request_id,
        }
        span = self._tracer.start_span(
            f"POST {request.path}", _W3C.extract(headers), SpanKind.SERVER, attributes
        )
        self._users += 1
        return Trace(self._tracer, span, self.retire)

    def retire(self) -> None:
        """Open requests still get their spans sent."""
        self._users -= 1
        if not self._users:
            threading.Thread(target=self._flush, name="last-spans", daemon=True).start()

    def _flush(self) -> None:
        self._provider.shutdown()
        self.flushed.set()


class Trace:
    """The spans of one request."""

    def __init__(self, tracer: trace.Tracer, span: Span, on_end: Callable[[], None]) -> None:
        self._tracer = tracer
        self._span = span
        self._on_end = on_end
        self._children: list[tuple[Progress, Span]] = []

    def follow(self, request: Request) -> Progress:
        """Start a client span for the request, and make that span the parent of the engine's."""
        parent = set_span_in_context(self._span)
        span = self._tracer.start_span(request.path, parent, SpanKind.CLIENT)
        context: dict[str, str] = {}
        _W3C.inject(context, set_span_in_context(span))
        lines = "".join(f"{name}: {value}\r\n" for name, value in context.items())
        headers = _THEIR_CONTEXT.sub(b"", request.headers) + lines.encode()
        progress = Progress(replace(request, headers=headers))
        self._children.append((progress, span))
        return progress

    def end(self, status: int) -> None:
        """End all the spans. `status` is the one that the client got."""
        for progress, span in self._children:
            if span.is_recording():
                _describe(span, progress)
            _end(span, progress.result.status if progress.model else status, errors_from=400)
        _end(self._span, status, errors_from=500)
        self._on_end()


def _describe(span: Span, progress: Progress) -> None:
    reply_state, grant = progress.reply_state, progress.report.grant if progress.report else None
    operation, model = _OPERATIONS.get(progress.request.route.kind), progress.model
    if operation and model:
        span.update_name(f"{operation} {model}")
    attributes = {
        "gen_ai.provider.name": "vllm",
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": reply_state.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply_state.cached_tokens,
        "gen_ai.usage.output_tokens": reply_state.output_tokens,
        "gen_ai.conversation.id": progress.session,
        "prefixgate.replica": grant.replica if grant else None,
        "prefixgate.policy": grant.decision.get("policy") if grant else None,
        "prefixgate.expected_cached_tokens": grant.expected_cached_tokens if grant else None,
        "prefixgate.attempts": progress.attempts,
        "prefixgate.queue_s": progress.queue_s,
        "prefixgate.first_token_s": progress.first_token_s,
        "prefixgate.warnings": tuple(progress.all_warnings()) or None,
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _end(span: Span, status: int, *, errors_from: int) -> None:
    """By OpenTelemetry's conventions, a 4xx is an error for a client span only."""
    span.set_attribute("http.response.status_code", status)
    if status >= errors_from:
        span.set_attribute("error.type", str(status))
        span.set_status(StatusCode.ERROR)
    span.end()

"""A server span for each request, and under it a client span for each call to the engines.

Spans hold names and numbers. They never hold a prompt, a reply or a key.
"""

import re
import threading
from collections.abc import Callable, Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from prefixgate.config.settings import TracingSettings
from prefixgate.gateway.relay.request import Call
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

    def begin(self, call: Call, headers: Mapping[str, str]) -> "Trace":
        attributes = {
            "http.request.method": "POST",
            "http.route": call.path,
            "prefixgate.request_id": call.request_id,
        }
        span = self._tracer.start_span(
            f"POST {call.path}", _W3C.extract(headers), SpanKind.SERVER, attributes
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
        self._children: list[tuple[Call, Span]] = []

    def pass_on(self, call: Call) -> None:
        """Starts the call's span, and makes it the parent of the engine's."""
        span = self._tracer.start_span(call.path, set_span_in_context(self._span), SpanKind.CLIENT)
        self._children.append((call, span))
        context: dict[str, str] = {}
        _W3C.inject(context, set_span_in_context(span))
        lines = "".join(f"{name}: {value}\r\n" for name, value in context.items())
        call.headers = _THEIR_CONTEXT.sub(b"", call.headers) + lines.encode()

    def end(self, status: int) -> None:
        """`status` is the one that the client got."""
        for call, span in self._children:
            if span.is_recording():
                _describe(span, call)
            _end(span, call.status if call.model else status)
        _end(self._span, status)
        self._on_end()


def _describe(span: Span, call: Call) -> None:
    reply_state, grant = call.reply_state, call.grant
    operation, model = _OPERATIONS.get(call.route.kind), call.model
    if operation and model:
        span.update_name(f"{operation} {model}")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": reply_state.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply_state.cached_tokens,
        "gen_ai.usage.output_tokens": reply_state.output_tokens,
        "prefixgate.replica": grant.replica if grant else None,
        "prefixgate.policy": grant.decision.get("policy") if grant else None,
        "prefixgate.expected_cached_tokens": grant.expected_cached_tokens if grant else None,
        "prefixgate.attempts": call.attempts,
        "prefixgate.queue_s": call.queue_s,
        "prefixgate.first_token_s": call.first_token_s,
        "prefixgate.warnings": tuple(call.warnings) or None,
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _end(span: Span, status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= 500:
        span.set_attribute("error.type", str(status))
        span.set_status(StatusCode.ERROR)
    span.end()

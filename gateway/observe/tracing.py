"""One OpenTelemetry span for each admitted request, on the GenAI conventions and without its text."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.errors import SetupError
from gateway.relay.exchange import Exchange
from gateway.relay.relay import Relay

_NAME = "llm-vendor-gateway"
_HEADERS = (b"traceparent", b"tracestate")
# The conventions' names. An endpoint that they do not cover keeps ours.
_OPERATIONS = {"completions": "text_completion", "responses": "chat", "messages": "chat"}


@asynccontextmanager
async def tracing(relay: Relay) -> AsyncIterator[None]:
    """The SDK reads the OTEL_* variables itself, and sends from a thread of its own."""
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes clients' bad `tracestate`
    ours = Resource.create({"service.name": _NAME, "service.version": version(_NAME)})
    try:
        provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise SetupError(f"an OTEL_* variable is not usable: {error}") from None
    spans = _Spans(provider.get_tracer(_NAME))
    relay.on_admit.append(spans.begin)
    relay.on_settle.append(spans.end)
    try:
        yield
    finally:
        await asyncio.to_thread(provider.shutdown)


class _Spans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._propagator = TraceContextTextMapPropagator()
        self._open: dict[Exchange, Span] = {}

    def begin(self, exchange: Exchange) -> None:
        """Puts our span in the client's place in the headers, from where the relay copies it to the engine."""
        headers, feature = exchange.request.headers, exchange.call.endpoint.feature
        theirs = {name.decode(): headers.pop(name).decode("latin-1") for name in _HEADERS if name in headers}
        operation = _OPERATIONS.get(feature, feature)
        span = self._tracer.start_span(
            f"{operation} {exchange.model.name}",
            self._propagator.extract(theirs),
            SpanKind.CLIENT,
            {"gen_ai.operation.name": operation, "gen_ai.request.model": exchange.model.name},
            start_time=time.time_ns() - round((time.monotonic() - exchange.arrived_at) * 1e9),
        )
        ours: dict[str, str] = {}
        self._propagator.inject(ours, set_span_in_context(span))
        headers.update((name.encode(), value.encode()) for name, value in ours.items())
        if span.is_recording():
            self._open[exchange] = span

    def end(self, exchange: Exchange) -> None:
        if span := self._open.pop(exchange, None):
            span.set_attributes({name: value for name, value in _attributes(exchange).items() if value is not None})
            if exchange.status >= 400 and exchange.outcome != "cancelled":
                span.set_attribute("error.type", str(exchange.status))
                span.set_status(StatusCode.ERROR)
            span.end()


def _attributes(exchange: Exchange) -> dict[str, str | float | None]:
    attributes: dict[str, str | float | None] = {
        "gen_ai.provider.name": "anthropic" if exchange.call.endpoint.feature == "messages" else "openai",
        "gen_ai.request.max_tokens": exchange.max_tokens,
        "gen_ai.request.stream": exchange.streaming,
        "gen_ai.response.time_to_first_chunk": exchange.ttft_s,
        "gen_ai.usage.input_tokens": exchange.tokens_in,
        "gen_ai.usage.output_tokens": exchange.tokens_out,
        "http.response.status_code": exchange.status,
        "gateway.request_id": exchange.request.id.decode(),
        "gateway.key_name": exchange.caller.name,
        "gateway.outcome": exchange.outcome,
        "gateway.failed_attempts": len(exchange.failures),
    }
    if backend := exchange.backend:
        attributes |= {
            "gen_ai.response.model": backend.public_checkpoint or None,
            "gateway.backend": backend.name,
            "gateway.vendor": backend.place.vendor,
            "gateway.arm": backend.arm,
            "gateway.simulated": backend.card.simulated,
        }
    return attributes

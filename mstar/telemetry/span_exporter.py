"""`python -m mstar.telemetry.span_exporter EXPORTER`, which reads requests from standard input.

The SDK reads the OTEL_* variables itself.
"""

import logging
import os
import signal
import sys
from importlib import import_module

import msgspec
from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from mstar import __version__
from mstar.telemetry.logs import configure_logging
from mstar.telemetry.spans import FLUSH_SECONDS, FinishedRequest

# The fields that OpenTelemetry's conventions have a name for. vLLM has the first.
_STANDARD_NAMES = {
    "request_id": "gen_ai.request.id",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "route": "http.route",
}


def record(tracer: trace.Tracer, request: FinishedRequest) -> None:
    def nanoseconds(moment: float) -> int:
        return int(request.epoch * 1e9) + int(moment * 1e9)

    fields = request.fields
    root = tracer.start_span(
        "mstar.request",
        propagate.extract(request.trace_context),
        trace.SpanKind.SERVER,
        {_STANDARD_NAMES.get(name, f"mstar.{name}"): value for name, value in fields.items()},
        start_time=nanoseconds(request.start),
    )
    # By the conventions, a client's own mistake is not an error of the server's span.
    if fields["status"] >= 500:
        root.set_status(trace.StatusCode.ERROR, fields["outcome"])
    parent = trace.set_span_in_context(root)
    for stage in request.stages:
        attributes = {f"mstar.{name}": value for name, value in stage.attributes.items()}
        attributes[_STANDARD_NAMES["request_id"]] = fields["request_id"]
        start, end = nanoseconds(stage.start), nanoseconds(stage.end)
        tracer.start_span(stage.name, parent, attributes=attributes, start_time=start).end(end)
    root.end(nanoseconds(request.end))


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    protocol = name.removesuffix("/protobuf")
    module = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    return module.OTLPSpanExporter()


def main() -> None:
    # A supervisor may signal all our processes. This one must outlast the server's last requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging("WARNING")
    # It would quote a malformed tracestate header.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    # With the default of 2,048, a burst of requests with many choices would lose spans.
    os.environ.setdefault("OTEL_BSP_MAX_QUEUE_SIZE", "16384")
    ours = Resource.create({"service.name": "mstar", "service.version": __version__})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(_exporter(sys.argv[1])))
    tracer, decoder = provider.get_tracer("mstar"), msgspec.json.Decoder(FinishedRequest)
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            record(tracer, decoder.decode(line))
    # Ends us even if the server was killed and the collector does not answer.
    signal.alarm(FLUSH_SECONDS)
    provider.shutdown()


if __name__ == "__main__":
    main()

"""An OpenTelemetry collector on loopback, for both of OTLP's protocols."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def _plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.variables = [], {}

    def Export(self, request, context=None):
        for group in request.resource_spans:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano / 1e9,
                    end=span.end_time_unix_nano / 1e9,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_plain(span.attributes),
                    service=_plain(group.resource.attributes)["service.name"],
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return messages.ExportTraceServiceResponse()

    def of(self, request_id):
        return [s for s in self.spans if s.attributes.get("gen_ai.request.id") == request_id]


@contextlib.contextmanager
def collecting(protocol="http/protobuf"):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            # Triton sends its own spans as JSON.
            if self.path == "/v1/traces" and "protobuf" in self.headers["content-type"]:
                collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with contextlib.ExitStack() as stack:
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            service.add_TraceServiceServicer_to_server(collector, server)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(server.stop, None)
            collector.variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        else:
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            port = server.server_port
        collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
        yield collector
